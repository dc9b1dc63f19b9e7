"""The FP8 and FP4 checkpoints of NVIDIA's Model Optimizer."""

from __future__ import annotations

from typing import Any

from jumar.config.quantization import Quantization
from jumar.quantization.base import ModelFiles, quantization_config, unsupported
from jumar.quantization.encoded import (
    LEFT_IN_FLOATS,
    EncodedFormat,
    Encoding,
    Rules,
    method_of,
    modules,
    reading_settings,
)
from jumar.quantization.floats import BY_ROW, BY_TENSOR, NVFP4, FP8Blocks, MXFP4Groups

_FILE = "hf_quant_config.json"
_NVFP4, _MXFP4 = NVFP4("weight", "weight_scale_2", divides=False), MXFP4Groups("weight")
_ALGORITHMS: dict[str, tuple[Encoding, int | None]] = {
    "FP8": (FP8Blocks(BY_TENSOR), None),
    "FP8_PER_CHANNEL_PER_TOKEN": (FP8Blocks(BY_ROW), None),
    "FP8_PB_WO": (FP8Blocks((128, 128)), 128),
    "NVFP4": (_NVFP4, 16),
    "W4A16_NVFP4": (_NVFP4, 16),
    "W4A8_MXFP4_FP8": (_MXFP4, 32),
}
"""Each `quant_algo`'s encoding, and its `group_size` if it has one."""


class ModelOpt(EncodedFormat):
    name = "modelopt"
    random_rules = Rules.of(_NVFP4, LEFT_IN_FLOATS)

    @classmethod
    def detect(cls, files: ModelFiles, hf: dict[str, Any]) -> Quantization | None:
        config = quantization_config(hf)
        method = method_of(config) or None
        is_named = str(method).startswith(cls.name)
        with reading_settings(files.name):
            # config.json may say nothing, or repeat the file in the words of compressed-tensors.
            if _FILE in files.filenames():
                config = files.read_json(_FILE)
            elif not (is_named or (method is None and config and "quant_algo" in config)):
                return None
            if method and not is_named:
                raise unsupported(files.name, f"both {method!r} and ModelOpt ({_FILE})")
            config = config.get("quantization", config)
            if config["quant_algo"] == "MIXED_PRECISION":
                layers = {
                    name: _encoding(files.name, own) for name, own in config["quantized_layers"].items()
                }
                return Quantization(cls.name, details=Rules(layers=layers))
            encoding = _encoding(files.name, config) if config["quant_algo"] else None
            floats = LEFT_IN_FLOATS, modules(config.get("exclude_modules") or config.get("ignore"))
            return Quantization(cls.name, details=Rules.of(encoding, *floats))


def _encoding(model: str, settings: dict[str, Any]) -> Encoding:
    if (algorithm := settings["quant_algo"]).upper() not in _ALGORITHMS:
        raise unsupported(model, f"ModelOpt's {algorithm}")
    encoding, group_size = _ALGORITHMS[algorithm.upper()]
    if group_size and settings.get("group_size") not in (None, group_size):
        raise unsupported(model, f"ModelOpt's {algorithm} in groups of {settings['group_size']}")
    return encoding
