"""The `quantization` option."""

from jumar.config.quantization import Quantization
from jumar.errors import ConfigError
from jumar.quantization import FORMATS


def choose_quantization(detected: Quantization, named: str | None, random_weights: bool) -> Quantization:
    """Apply the `quantization` option, which can convert a float checkpoint or describe random weights."""
    if named is None or named == detected.format:
        return detected
    if detected.format is None and (random_weights or not FORMATS[named].prequantized):
        return Quantization(named, patterns=FORMATS[named].recipe)
    found = f"is in the {detected.format} format" if detected.format else "is not quantized"
    raise ConfigError(f"quantization is {named!r}, but the checkpoint {found}. Leave the option out.")
