"""Compress an OpenVINO export's weights to int8: python openvino_int8.py FP16_FOLDER OUT_FOLDER

Runs in the peers' environment. It uses the settings of `optimum-cli export openvino --weight-format int8`, and
spares tracing the model a second time.
"""

import shutil
import sys
from pathlib import Path

import nncf
import openvino


def main(source, target):
    model = openvino.Core().read_model(source / "openvino_model.xml")
    model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)
    # Only a 16-bit export asks for a 16-bit KV cache.
    options = model.get_rt_info("runtime_options").value
    options.pop("KV_CACHE_PRECISION", None)
    model.set_rt_info(options, "runtime_options")
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("openvino_model.*"), dirs_exist_ok=True)
    openvino.save_model(model, target / "openvino_model.xml", compress_to_fp16=False)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
