"""The tensors beside an int8 matrix, as ModelSlim and compressed-tensors store them."""

import math

import torch
from torch import Tensor

from jumar.config.quantization import Quantization, Scheme
from jumar.errors import ModelError
from jumar.layers.base import Part, Weights, require_finite
from jumar.ops.group import Share
from jumar.ops.types import DynamicInt8, Int8Scaling, StaticInt8, WeightInt8

_STATIC_ONLY = ("input_scale", "input_offset", "deq_scale", "quant_bias")


def read_scaling(
    quantization: Quantization, weights: Weights, scheme: Scheme, part: Part, columns: Share, row_sums: Tensor
) -> Int8Scaling:
    tensors = _Companions(weights, part)
    ascend = quantization.format == "ascend"
    if scheme is Scheme.WEIGHTS:
        return _weights_only(tensors, columns)
    if scheme is Scheme.STATIC and ascend:
        tensors.discard("weight_scale", "weight_offset")
        # quant_bias corrects for the whole row, so one rank adds it.
        sum_bias = tensors.by_row("quant_bias").int() * (columns.own.start == 0)
        scale = _decode_scale(tensors.by_row("deq_scale"))
        require_finite(f"{part.layer}.deq_scale", scale)
        return StaticInt8(scale, sum_bias, tensors.number("input_scale"), tensors.number("input_offset"))

    scale = tensors.by_row("weight_scale").float()
    for name in ("weight_offset", "weight_zero_point"):
        if tensors.has(name) and bool(tensors.by_row(name).any()):
            raise ModelError(f"{part.layer}.{name} is not zero, and {scheme.value} needs symmetric weights.")
    if scheme is Scheme.DYNAMIC:
        tensors.discard(*_STATIC_ONLY if ascend else ())  # a W8A8_MIX layer has both sets
        return DynamicInt8(scale, 127.0 if ascend else 127.5)
    input_scale = tensors.number("input_scale")
    zero = tensors.number("input_zero_point") if tensors.has("input_zero_point") else torch.zeros(())
    return StaticInt8(input_scale * scale, -int(zero) * row_sums, input_scale, zero)


def _decode_scale(stored: Tensor) -> Tensor:
    """An int64 scale is no number: its low half holds a float's bits."""
    return stored.int().view(torch.float32) if stored.dtype == torch.int64 else stored.float()


def _weights_only(tensors: "_Companions", columns: Share) -> WeightInt8:
    scale = tensors.table("weight_scale").float()
    offset = tensors.table("weight_offset").float() if tensors.has("weight_offset") else torch.zeros(1)
    if columns.total % scale.shape[1] or offset.shape[-1] not in (1, scale.shape[1]):
        raise ModelError(
            f"The {scale.shape[1]} scales a row of {tensors.layer} do not fit its {columns.total} inputs."
        )
    # A rank's columns may begin inside a span, so spans are cut to a length that both agree on.
    span = columns.total // scale.shape[1]
    step = len(columns.own) if span == columns.total else math.gcd(span, len(columns.own))
    spans = torch.arange(columns.own.start, columns.own.stop, step) // span
    return WeightInt8(scale[:, spans], offset.expand_as(scale)[:, spans])


class _Companions:
    def __init__(self, weights: Weights, part: Part) -> None:
        self.layer = part.layer
        self._weights = weights
        self._part = part

    def has(self, suffix: str) -> bool:
        return self._weights.has(f"{self.layer}.{suffix}")

    def discard(self, *suffixes: str) -> None:
        for suffix in suffixes:
            self._weights.discard(f"{self.layer}.{suffix}")

    def number(self, suffix: str) -> Tensor:
        values = self._weights.read(f"{self.layer}.{suffix}")
        if (
            values.numel() != 1
            or not math.isfinite(values)
            or (suffix == "input_scale" and float(values) <= 0)
        ):
            raise ModelError(
                f"{self.layer}.{suffix} must be one usable number, but is {values.flatten()[:4].tolist()}."
            )
        return values.float().reshape(())

    def table(self, suffix: str) -> Tensor:
        """[this rank's rows, spans], from a value a tensor, a row or a span of a row."""
        values, total = self._weights.read(f"{self.layer}.{suffix}"), self._part.total_rows
        require_finite(f"{self.layer}.{suffix}", values)
        if values.numel() == 1:
            values = values.reshape(1).expand(total)
        if len(values) != total or values.dim() > 2:
            raise ModelError(
                f"{self.layer}.{suffix} has shape {tuple(values.shape)}, but the layer has {total} rows."
            )
        return self._part.select(values.reshape(total, -1))

    def by_row(self, suffix: str) -> Tensor:
        table = self.table(suffix)
        if table.shape[1] != 1:
            raise ModelError(
                f"{self.layer}.{suffix} has several values a row, which only W8A16 layers may have."
            )
        return table[:, 0].contiguous()
