"""Weight formats, with one `WeightFormat` class each. No other package tells them apart.

A format is detected from a model's small files, before any weights are fetched and before torch is imported.
So only `shards.py`, `stored_layer.py` and `packed.py` import torch at the top.
"""

from typing import Any

from jumar.config.quantization import Quantization
from jumar.errors import ConfigError
from jumar.quantization.base import (
    ConvertedInt8,
    FloatFormat,
    ModelFiles,
    WeightFormat,
    quantization_config,
    unsupported,
)
from jumar.quantization.compressed_tensors import CompressedTensors
from jumar.quantization.encoded import method_of
from jumar.quantization.floats import FP8, MXFP4
from jumar.quantization.gguf import GGUF
from jumar.quantization.gptq import AWQ, GPTQ
from jumar.quantization.modelopt import ModelOpt
from jumar.quantization.modelslim import ModelSlim

FORMATS: dict[str | None, type[WeightFormat]] = {
    kind.name: kind
    for kind in (
        ModelSlim,
        CompressedTensors,
        ModelOpt,
        GPTQ,
        AWQ,
        FP8,
        MXFP4,
        GGUF,
        ConvertedInt8,
        FloatFormat,
    )
}
"""By the name that the `quantization` option takes, in the order of detection."""


def detect_quantization(files: ModelFiles, hf: dict[str, Any]) -> Quantization:
    """How a checkpoint is quantized. A method that no format recognizes is refused by name."""
    for kind in FORMATS.values():
        if detected := kind.detect(files, hf):
            return detected
    if not (config := quantization_config(hf)):
        return Quantization()
    raise unsupported(files.name, repr(method_of(config) or "an unnamed method"))


def choose_quantization(detected: Quantization, named: str | None, random_weights: bool) -> Quantization:
    """Apply the `quantization` option, which can convert a float checkpoint or describe random weights."""
    if named is None or named == detected.format:
        return detected
    if detected.format is None and (random_weights or not FORMATS[named].prequantized):
        chosen = Quantization(named, patterns=FORMATS[named].recipe)
        if chosen.patterns or format_of(chosen).has_packed_layers():
            return chosen
        raise ConfigError(
            f"quantization={named!r} does not say how to lay out random weights. Give a model that is in "
            "that format, or choose another, such as 'gptq'."
        )
    found = f"is in the {detected.format} format" if detected.format else "is not quantized"
    remedy = "Leave the option out" + ("" if detected.format else ", or convert the weights with 'int8'")
    raise ConfigError(f"quantization is {named!r}, but the checkpoint {found}. {remedy}.")


def format_of(quantization: Quantization) -> WeightFormat:
    return FORMATS[quantization.format](quantization)
