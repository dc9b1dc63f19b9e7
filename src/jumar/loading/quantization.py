"""Recognizing an int8 checkpoint by its small files, so that any other scheme is refused before a download."""

import re
from collections.abc import Iterator
from typing import Any

from jumar.config.quantization import Quantization, Scheme
from jumar.errors import ConfigError, ModelError
from jumar.loading.files import read_json
from jumar.loading.hub import ModelSource

# A mixed layer holds the tensors of both schemes, and the dynamic one is the more accurate.
_ASCEND_TAGS = {
    "FLOAT": Scheme.FLOAT,
    "W8A8": Scheme.STATIC,
    "W8A8_DYNAMIC": Scheme.DYNAMIC,
    "W8A8_MIX": Scheme.DYNAMIC,
    "W8A16": Scheme.WEIGHTS,
}
_ASCEND_CACHE_KEYS = ("kv_cache_type", "kv_quant_type", "fa_quant_type")
_ROUTERS = (r".*\.(gate|router\.layer)$", Scheme.FLOAT)
# ModelSlim's recipe for Qwen3-30B-A3B, for random weights.
_DUMMY_PATTERNS = {
    "ascend": (_ROUTERS, (r".*\.self_attn\.", Scheme.STATIC), (r".*\.layers\.", Scheme.DYNAMIC)),
    "compressed-tensors": (_ROUTERS, (r".*\.layers\.", Scheme.DYNAMIC)),
}


def _unsupported(model: str, what: str) -> ModelError:
    return ModelError(
        f"{model} is quantized with {what}, which Jumar does not run. Use a float checkpoint, or an int8 one "
        "from ModelSlim (W8A8, W8A8_DYNAMIC, W8A8_MIX, W8A16) or compressed-tensors."
    )


def detect_quantization(source: ModelSource, hf: dict[str, Any]) -> Quantization:
    # ModelSlim's config.json may say nothing; its description file is what tells.
    descriptions = [n for n in source.filenames() if re.fullmatch(r"quant_model_description(_\w+)?\.json", n)]
    if descriptions and (path := source.file(min(descriptions, key=len))):
        return _from_description(source.name, read_json(path))
    config = hf.get("quantization_config") or hf.get("compression_config")
    if not config:
        if hf.get("quantize"):
            raise source.lacks("quant_model_description.json", "Copy it from where the model was quantized.")
        return Quantization()
    method = config.get("quant_method") if isinstance(config, dict) else config
    if method == "fp8" and isinstance(config, dict) and config.get("weight_block_size"):
        raise _unsupported(source.name, f"block FP8 ('fp8' in blocks of {config['weight_block_size']})")
    if method != "compressed-tensors":
        raise _unsupported(source.name, repr(method or "an unnamed method"))
    try:
        return Quantization("compressed-tensors", patterns=tuple(_compressed_tensors(source.name, config)))
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ModelError(
            f"quantization_config in {source.name}'s config.json is malformed: {error!r}."
        ) from error


def choose_quantization(detected: Quantization, named: str | None, random_weights: bool) -> Quantization:
    """A quantized checkpoint decides. The option can convert a float one, or describe made-up weights."""
    if named is None or named == detected.format:
        return detected
    if named == "int8" and detected.format is None:
        # A router is tiny, and its near ties decide which experts run.
        return Quantization("int8", {}, (_ROUTERS, ("", Scheme.CONVERTED)))
    if random_weights and detected.format is None:
        return Quantization(
            "ascend" if named == "ascend" else "compressed-tensors", {}, _DUMMY_PATTERNS[named]
        )
    found = f"is in the {detected.format} format" if detected.format else "is not quantized"
    raise ConfigError(f"quantization is {named!r}, but the checkpoint {found}. Leave the option out.")


def _from_description(model: str, description: dict[str, Any]) -> Quantization:
    for key in _ASCEND_CACHE_KEYS:
        if description.get(key):
            raise _unsupported(model, f"{key}={description[key]!r}")
    layers = {}
    for name, tag in description.items():
        if "." in name:  # a tensor's; the other keys are settings
            if not isinstance(tag, str) or tag not in _ASCEND_TAGS:
                raise _unsupported(model, f"{tag!r} (in {name})")
            if name.endswith(".weight"):
                layers[name.removesuffix(".weight")] = _ASCEND_TAGS[tag]
    return Quantization("ascend", layers)


def _compressed_tensors(model: str, config: dict[str, Any]) -> Iterator[tuple[str, Scheme]]:
    for key in ("kv_cache_scheme", "transform_config"):
        if config.get(key):
            raise _unsupported(model, f"compressed-tensors and a {key}")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _unsupported(model, f"compressed-tensors' {config['sparsity_config']['format']}")
    targets = [(target, Scheme.FLOAT) for target in config.get("ignore") or ()]
    for group in config["config_groups"].values():
        scheme = _group_scheme(model, group, group.get("format") or config.get("format"))
        targets += [(target, scheme) for target in group["targets"]]
    # A name or pattern wins over the class that stands for all the rest.
    for target, scheme in sorted(targets, key=lambda entry: entry[0] == "Linear"):
        pattern = (
            "" if target == "Linear" else target[3:] if target.startswith("re:") else re.escape(target) + "$"
        )
        yield re.compile(pattern).pattern, scheme


def _group_scheme(model: str, group: dict[str, Any], stored_as: str | None) -> Scheme:
    weights, inputs = group["weights"], group.get("input_activations")
    for what, part in (("weights", weights), ("activations", inputs)):
        if part and (part["num_bits"], part["type"]) != (8, "int"):
            raise _unsupported(model, f"compressed-tensors' {part['type']}{part['num_bits']} {what}")
    if stored_as not in ("int-quantized", "naive-quantized"):
        raise _unsupported(model, f"compressed-tensors' {stored_as} format")
    if weights["strategy"] not in ("channel", "tensor") or not weights.get("symmetric", True):
        symmetry = "symmetric" if weights.get("symmetric", True) else "asymmetric"
        raise _unsupported(model, f"compressed-tensors' {symmetry} weights by {weights['strategy']}")
    if group.get("output_activations"):
        raise _unsupported(model, "compressed-tensors' output_activations")
    if not inputs:
        return Scheme.WEIGHTS
    kind = inputs["strategy"], inputs.get("dynamic", False)
    if kind == ("tensor", False):
        return Scheme.STATIC
    if kind == ("token", True) and inputs.get("symmetric", True):
        return Scheme.DYNAMIC
    symmetry = "symmetric" if inputs.get("symmetric", True) else "asymmetric"
    timing = "dynamic" if kind[1] else "static"
    raise _unsupported(model, f"compressed-tensors' {timing} {symmetry} activations by {kind[0]}")
