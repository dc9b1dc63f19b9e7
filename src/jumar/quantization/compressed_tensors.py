"""The int8 checkpoints of llm-compressor, in the compressed-tensors format."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from jumar.config.quantization import Quantization, Scheme
from jumar.errors import ModelError
from jumar.quantization.base import FLOAT_ROUTERS, Int8Format, ModelFiles, quantization_config, unsupported

if TYPE_CHECKING:
    from jumar.ops.types import Int8Scaling
    from jumar.quantization.shards import ShardLoader


class CompressedTensors(Int8Format):
    name = "compressed-tensors"
    recipe = (FLOAT_ROUTERS, (r".*\.layers\.", Scheme.DYNAMIC))

    @classmethod
    def detect(cls, files: ModelFiles, hf: dict[str, Any]) -> Quantization | None:
        config = quantization_config(hf)
        if (config.get("quant_method") if isinstance(config, dict) else config) != cls.name:
            return None
        try:
            return Quantization(cls.name, patterns=tuple(_patterns(files.name, config)))
        except (AttributeError, KeyError, TypeError, re.error) as error:
            raise ModelError(
                f"quantization_config in {files.name}'s config.json is malformed: {error!r}."
            ) from error

    def load_int8(self, loader: ShardLoader) -> Int8Scaling:
        import torch

        from jumar.ops.types import DynamicInt8, StaticInt8

        row_sums = []  # with which the static scheme corrects for its inputs' zero point
        for chunk in loader.chunks(torch.int8):
            loader.write(chunk)
            if loader.scheme is Scheme.STATIC:
                row_sums.append(chunk.sum(1, dtype=torch.int32))
        if loader.scheme is Scheme.WEIGHTS:
            return loader.weight_only_scaling()
        scale = loader.symmetric_scale()
        if loader.scheme is Scheme.DYNAMIC:
            return DynamicInt8(scale, 127.5)
        input_scale = loader.number("input_scale")
        zero = loader.number("input_zero_point") if loader.has("input_zero_point") else torch.zeros(())
        return StaticInt8(input_scale * scale, -int(zero) * loader.padded(row_sums), input_scale, zero)


def _patterns(model: str, config: dict[str, Any]) -> Iterator[tuple[str, Scheme]]:
    for key in ("kv_cache_scheme", "transform_config"):
        if config.get(key):
            raise unsupported(model, f"compressed-tensors and a {key}")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise unsupported(model, f"compressed-tensors' {config['sparsity_config']['format']}")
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
            raise unsupported(model, f"compressed-tensors' {part['type']}{part['num_bits']} {what}")
    if stored_as not in ("int-quantized", "naive-quantized"):
        raise unsupported(model, f"compressed-tensors' {stored_as} format")
    if weights["strategy"] not in ("channel", "tensor") or not weights.get("symmetric", True):
        symmetry = "symmetric" if weights.get("symmetric", True) else "asymmetric"
        raise unsupported(model, f"compressed-tensors' {symmetry} weights by {weights['strategy']}")
    if group.get("output_activations"):
        raise unsupported(model, "compressed-tensors' output_activations")
    if not inputs:
        return Scheme.WEIGHTS
    kind = inputs["strategy"], inputs.get("dynamic", False)
    if kind == ("tensor", False):
        return Scheme.STATIC
    if kind == ("token", True) and inputs.get("symmetric", True):
        return Scheme.DYNAMIC
    symmetry = "symmetric" if inputs.get("symmetric", True) else "asymmetric"
    timing = "dynamic" if kind[1] else "static"
    raise unsupported(model, f"compressed-tensors' {timing} {symmetry} activations by {kind[0]}")
