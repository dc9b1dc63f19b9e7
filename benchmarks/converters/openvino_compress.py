"""Compress an OpenVINO export's weights: python openvino_compress.py FP16_FOLDER 8|4 OUT_FOLDER

Runs in the peers' environment. It uses the settings of `optimum-cli export openvino --weight-format int8` or
`int4`, and spares tracing the model a second time.
"""

import shutil
import sys
from pathlib import Path

import nncf
import openvino

SETTINGS = {
    "8": {"mode": nncf.CompressWeightsMode.INT8_ASYM},
    "4": {"mode": nncf.CompressWeightsMode.INT4_ASYM, "group_size": 128, "ratio": 1.0},
}


def main(source, bits, target):
    model = openvino.Core().read_model(source / "openvino_model.xml")
    model = nncf.compress_weights(model, **SETTINGS[bits])
    # Only a 16-bit export asks for a 16-bit KV cache.
    options = model.get_rt_info("runtime_options").value
    options.pop("KV_CACHE_PRECISION", None)
    model.set_rt_info(options, "runtime_options")
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("openvino_model.*"), dirs_exist_ok=True)
    openvino.save_model(model, target / "openvino_model.xml", compress_to_fp16=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
