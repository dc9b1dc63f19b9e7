"""The int8 and int4 checkpoints of msModelSlim, Huawei's quantizer."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jumar.config.quantization import Packing, Quantization, Scheme
from jumar.errors import ModelError
from jumar.quantization.base import FLOAT_ROUTERS, Int8Format, ModelFiles, quantization_config, unsupported
from jumar.quantization.encoded import EncodedFormat, Encoding, Rules

if TYPE_CHECKING:
    from torch import Tensor

    from jumar.ops.packed import PackedRows
    from jumar.ops.types import Int8Scaling
    from jumar.quantization.shards import ShardLoader, Weights
    from jumar.quantization.stored_layer import StoredLayer

# A mixed layer holds the tensors of both schemes, and the dynamic one is the more accurate.
_TAGS = {
    "FLOAT": Scheme.FLOAT,
    "W8A8": Scheme.STATIC,
    "W8A8_DYNAMIC": Scheme.DYNAMIC,
    "W8A8_MIX": Scheme.DYNAMIC,
    "W8A16": Scheme.WEIGHTS,
}
_INT4_TAG = "W4A8_DYNAMIC"
_NORM_READERS = {
    "input_layernorm": (".q_proj", ".k_proj", ".v_proj", ".q_a_proj", ".kv_a_proj_with_mqa"),
    "q_a_layernorm": (".q_b_proj",),
    "kv_a_layernorm": (".kv_b_proj",),
    "post_attention_layernorm": (".gate_proj", ".up_proj", ".gate"),
}


@dataclass(frozen=True)
class PairedRows(Encoding):
    """Two rows of int4 in two's complement share a row of bytes, the even one in the low bits."""

    bits = 4

    def __str__(self) -> str:
        return "int4"

    def packing(self, columns: int, layer: StoredLayer | None) -> Packing:
        return Packing(4, columns, "float32", zero=8)

    def rows(self, layer: StoredLayer, packing: Packing) -> Iterator[PackedRows]:
        import numpy as np
        import torch

        from jumar.ops.packed import Plane

        def planes() -> Iterator[Plane]:
            own, shape = layer.shard.stored_rows, (layer.outputs // 2, layer.inputs)
            pairs, first = range(own.start // 2, -(-own.stop // 2)), own.start // 2 * 2
            for chunk in layer.weights.row_chunks(
                layer.name("weight"), shape, pairs, range(layer.inputs), torch.int8
            ):
                both = chunk.numpy().view(np.uint8) ^ 0x88
                codes = np.stack([both & 15, both >> 4], 1).reshape(-1, layer.inputs)
                yield Plane(torch.from_numpy(codes[max(0, own.start - first) : own.stop - first]), 8)
                first += len(codes)

        layer.require_zero("weight_offset")
        layer.discard("scale_bias")  # row sums for the NPU's kernel, and no bias of the layer
        return layer.rows(packing, planes(), None, layer.scales("weight_scale", (1, None)))


class ModelSlim(EncodedFormat, Int8Format):
    name = "ascend"
    # ModelSlim's own, for Qwen3-30B-A3B.
    recipe = (FLOAT_ROUTERS, (r".*\.self_attn\.", Scheme.STATIC), (r".*\.layers\.", Scheme.DYNAMIC))

    @classmethod
    def detect(cls, files: ModelFiles, hf: dict[str, Any]) -> Quantization | None:
        # config.json may say nothing; the description file is what tells.
        names = [n for n in files.filenames() if re.fullmatch(r"quant_model_description(_\w+)?\.json", n)]
        description = files.read_json(min(names, key=len)) if names else None
        if description is None:
            if not quantization_config(hf) and hf.get("quantize"):
                raise files.lacks(
                    "quant_model_description.json", "Copy it from where the model was quantized."
                )
            return None
        for key in ("kv_cache_type", "kv_quant_type", "fa_quant_type"):
            if description.get(key):
                raise unsupported(files.name, f"{key}={description[key]!r}")
        layers, packed = {}, {}
        for name, tag in description.items():
            if "." not in name:  # a setting; the other keys are tensors
                continue
            if tag not in (*_TAGS, _INT4_TAG):
                raise unsupported(files.name, f"{tag!r} (in {name})")
            if tag == _INT4_TAG and name.endswith(".weight_scale_second"):
                raise unsupported(files.name, f"{tag!r} in groups (in {name})")
            if tag == _INT4_TAG and description.get("version") != "1.0.0":
                raise unsupported(
                    files.name, f"{tag!r} in the layout of version {description.get('version')}"
                )
            if name.endswith(".weight") and tag == _INT4_TAG:
                packed[name.removesuffix(".weight")] = PairedRows()
            elif name.endswith(".weight"):
                layers[name.removesuffix(".weight")] = _TAGS[tag]
        return Quantization(cls.name, layers, details=Rules(layers=packed))

    def load_int8(self, loader: ShardLoader) -> Int8Scaling:
        import torch

        from jumar.ops.types import DynamicInt8, StaticInt8
        from jumar.quantization.shards import require_finite

        for chunk in loader.chunks(torch.int8):
            loader.write(chunk)
        if loader.scheme is Scheme.WEIGHTS:
            return loader.weight_only_scaling()
        if loader.scheme is Scheme.DYNAMIC:
            loader.discard("input_scale", "input_offset", "deq_scale", "quant_bias")  # a W8A8_MIX layer's
            return DynamicInt8(loader.symmetric_scale(), 127.0)
        loader.discard("weight_scale", "weight_offset")
        # quant_bias corrects for the whole row, so one rank adds it.
        sum_bias = loader.by_row("quant_bias").int() * (loader.columns.own.start == 0)
        stored = loader.by_row("deq_scale")
        # An int64 scale is no number: its low half holds a float's bits.
        scale = stored.int().view(torch.float32) if stored.dtype == torch.int64 else stored.float()
        require_finite(f"{loader.shard.layer}.deq_scale", scale)
        return StaticInt8(scale, sum_bias, loader.number("input_scale"), loader.number("input_offset"))

    def read_bias(self, loader: ShardLoader, declared: bool) -> Tensor | None:
        if loader.scheme is not Scheme.STATIC:
            return super().read_bias(loader, declared)
        loader.discard("bias")  # it is folded into quant_bias
        return None

    def read_norm(self, weights: Weights, name: str, size: int) -> tuple[Tensor, Tensor | None]:
        """Smoothing can add a bias. Older files keep the smoothed pair under `.module`, for quantized layers,
        beside the original, for layers left in float."""

        def read_pair(name: str) -> tuple[Tensor, Tensor | None]:
            bias = weights.read(f"{name}.bias", (size,)) if weights.has(f"{name}.bias") else None
            return weights.read(f"{name}.weight", (size,)), bias

        original = read_pair(name)
        if not weights.has(f"{name}.module.weight"):
            return original
        smoothed = read_pair(f"{name}.module")
        block, _, own_name = name.rpartition(".")
        readers = _NORM_READERS.get(own_name, ("lm_head",))
        quantized = {
            kind is not Scheme.FLOAT
            for layer, kind in (*self.quantization.layers.items(), *self.rules.layers.items())
            if layer.endswith(readers) and (layer.startswith(f"{block}.") or own_name not in _NORM_READERS)
        }
        if len(quantized) > 1 and not original[0].equal(smoothed[0]):
            raise ModelError(
                f"{name} has one weight for float layers and another for quantized ones, and feeds both. "
                "Quantize the model again with a current ModelSlim."
            )
        return smoothed if True in quantized else original
