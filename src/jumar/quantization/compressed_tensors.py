"""The checkpoints of llm-compressor, in the compressed-tensors format. One may mix int8 and packed layers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jumar.config.quantization import Packing, Quantization, Scheme
from jumar.quantization.base import FLOAT_ROUTERS, Int8Format, ModelFiles, quantization_config, unsupported
from jumar.quantization.encoded import (
    EncodedFormat,
    Encoding,
    Rules,
    any_of,
    group_size_of,
    method_of,
    reading_settings,
    whole,
)
from jumar.quantization.floats import BY_ROW, BY_TENSOR, NVFP4, FP8Blocks, MXFP4Groups
from jumar.quantization.gptq import GroupedIntegers

if TYPE_CHECKING:
    from jumar.ops.packed import PackedRows
    from jumar.ops.types import Int8Scaling
    from jumar.quantization.shards import ShardLoader
    from jumar.quantization.stored_layer import StoredLayer

_FP4 = {
    ("nvfp4-pack-quantized", 16): NVFP4("weight_packed", "weight_global_scale", divides=True),
    ("mxfp4-pack-quantized", 32): MXFP4Groups("weight_packed"),
}


@dataclass(frozen=True)
class PackQuantized(GroupedIntegers):
    """Codes are packed along the inputs, and zero points along the outputs. Both have half their range added."""

    scales_name = "weight_scale"
    groups_name = "weight_g_idx"

    def rows(self, layer: StoredLayer, packing: Packing) -> Iterator[PackedRows]:
        from jumar.quantization.stored_layer import fields, transposed

        layer.discard("weight_shape")
        zeros, order, groups = None, self.checked_order(layer), self.groups(layer)
        if self.symmetric:
            layer.require_zero("weight_zero_point")
        else:
            stored = layer.words("weight_zero_point", -(-layer.outputs * self.bits // 32), groups, 32)
            zeros = transposed(fields(transposed(stored), self.bits)[:, layer.own])
        chunks = layer.chunks("weight_packed", "int32", -(-layer.inputs * self.bits // 32))
        planes = (layer.plane(chunk, self.bits, order) for chunk in chunks)
        scales = layer.scales(self.scales_name, (1, self.group_size))
        return layer.rows(packing, planes, self.group_size, scales, zeros)


class CompressedTensors(EncodedFormat, Int8Format):
    name = "compressed-tensors"
    recipe = (FLOAT_ROUTERS, (r".*\.layers\.", Scheme.DYNAMIC))

    @classmethod
    def detect(cls, files: ModelFiles, hf: dict[str, Any]) -> Quantization | None:
        if method_of(config := quantization_config(hf)) != cls.name:
            return None
        with reading_settings(files.name):
            targets = list(_targets(files.name, config))
            schemes = tuple((p.pattern, k if isinstance(k, Scheme) else Scheme.FLOAT) for p, k in targets)
            encodings = tuple((p, k if isinstance(k, Encoding) else None) for p, k in targets)
            rules = Rules(encodings, floats=re.compile(FLOAT_ROUTERS[0]))
            return Quantization(cls.name, patterns=schemes, details=rules)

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


def _targets(model: str, config: dict[str, Any]) -> Iterator[tuple[re.Pattern[str], Scheme | Encoding]]:
    if config.get("transform_config"):
        raise unsupported(model, "compressed-tensors and a transform_config")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise unsupported(model, f"compressed-tensors' {config['sparsity_config']['format']}")
    ignored = config.get("ignore") or ()
    # A model may list thousands of names, which are tried on each of its layers.
    yield any_of(_pattern(name) for name in ignored if "re:" not in name), Scheme.FLOAT
    yield from ((re.compile(_pattern(target)), Scheme.FLOAT) for target in ignored if "re:" in target)
    targets = []
    for group in config["config_groups"].values():
        kind = _group_kind(model, group, group.get("format") or config.get("format"))
        targets += [(target, kind) for target in group["targets"]]
    # As in the library, a name wins over a pattern, and both over the class that stands for all the rest.
    for target, kind in sorted(
        targets, key=lambda entry: (entry[0] == "Linear", "re:" in entry[0], entry[0])
    ):
        if target == "Embedding":
            raise unsupported(model, "compressed-tensors' quantized embeddings")
        yield re.compile(_pattern(target)), kind


def _pattern(target: str) -> str:
    return "" if target == "Linear" else target[3:] if target.startswith("re:") else re.escape(target) + "$"


def _group_kind(model: str, group: dict[str, Any], stored_as: str | None) -> Scheme | Encoding:
    weights = group["weights"]
    kind, bits, strategy = weights["type"], whole(weights, "num_bits"), weights["strategy"]
    symmetric, is_plain = (
        bool(weights.get("symmetric", True)),
        stored_as in (f"{kind}-quantized", "naive-quantized"),
    )
    if group.get("output_activations"):
        raise unsupported(model, "compressed-tensors' output_activations")
    if (kind, stored_as) == ("int", "pack-quantized") and bits in (2, 3, 4, 5, 6, 8):
        if strategy == "channel":
            return PackQuantized(bits, None, symmetric)
        if strategy == "group":
            permuted = weights.get("actorder") in ("group", "dynamic", True)
            return PackQuantized(bits, group_size_of(weights), symmetric, permuted)
    if (kind, bits) == ("float", 4) and symmetric and (stored_as, weights.get("group_size")) in _FP4:
        return _FP4[str(stored_as), weights["group_size"]]
    if (kind, bits) == ("float", 8) and symmetric and is_plain:
        if strategy == "block":
            return FP8Blocks.of(weights["block_structure"])
        if strategy in ("channel", "tensor"):
            return FP8Blocks(BY_ROW if strategy == "channel" else BY_TENSOR)
    if (kind, bits) == ("int", 8) and symmetric and is_plain and strategy in ("channel", "tensor"):
        return _int8_scheme(model, group.get("input_activations"))
    symmetry = "symmetric" if symmetric else "asymmetric"
    raise unsupported(
        model, f"compressed-tensors' {symmetry} {kind}{bits} weights by {strategy}, as {stored_as}"
    )


def _int8_scheme(model: str, inputs: dict[str, Any] | None) -> Scheme:
    if not inputs:
        return Scheme.WEIGHTS
    if (inputs["num_bits"], inputs["type"]) != (8, "int"):
        raise unsupported(model, f"compressed-tensors' {inputs['type']}{inputs['num_bits']} activations")
    kind = inputs["strategy"], inputs.get("dynamic", False)
    if kind == ("tensor", False):
        return Scheme.STATIC
    if kind == ("token", True) and inputs.get("symmetric", True):
        return Scheme.DYNAMIC
    symmetry = "symmetric" if inputs.get("symmetric", True) else "asymmetric"
    timing = "dynamic" if kind[1] else "static"
    raise unsupported(model, f"compressed-tensors' {timing} {symmetry} activations by {kind[0]}")
