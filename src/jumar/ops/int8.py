"""The reference for products with an int8 matrix, and for an int8 KV cache."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from jumar.ops.types import HADAMARD_SIZE, DynamicInt8, Int8Scaling, StaticInt8

_LEAST_HEAD_BLOCK = 16
_LARGEST_BLOCK = 256


def _exact_product(levels: Tensor, weight: Tensor) -> Tensor:
    """An integer product in doubles, which hold every int32, where floats are exact only to 2**24."""
    return levels.double() @ weight.double().T


def hadamard(rows: Tensor, largest_block: int = _LARGEST_BLOCK) -> Tensor:
    """The orthonormal Hadamard transform of each block of a row, which is its own inverse.

    It spreads an outlier over its block, so that eight bits and one scale a row lose little. Blocks are
    the largest that divide the row.
    """
    values, half, size = rows.float(), 1, math.gcd(rows.shape[-1], largest_block)
    while half < size:
        a, b = values.unflatten(-1, (-1, 2, half)).unbind(-2)
        values, half = torch.stack([a + b, a - b], -2).flatten(-3), 2 * half
    return values * size**-0.5


def hadamard_heads(heads: Tensor) -> Tensor:
    """Rotates an int8 cache's keys, which have outlier channels, and their queries, which keeps the scores."""
    return heads.float() if heads.shape[-1] % _LEAST_HEAD_BLOCK else hadamard(heads, HADAMARD_SIZE)


def quantize_heads(heads: Tensor) -> tuple[Tensor, Tensor]:
    """Levels, and a scale [..., 1] that takes each head's peak to 127. The scale carries any NaN or infinity."""
    scale = heads.float().abs().amax(-1, keepdim=True) / 127
    levels = heads.float() / torch.where(scale > 0, scale, 1)
    return levels.nan_to_num().clamp(-127, 127).round().to(torch.int8), scale


def linear(
    x: Tensor,
    weight: Tensor,
    scaling: Int8Scaling,
    product: Callable[[Tensor, Tensor], Tensor] = _exact_product,
) -> Tensor:
    wide = x.float()
    if isinstance(scaling, StaticInt8):
        levels = (wide / scaling.input_scale + scaling.input_offset).round().clamp(-128, 127)
        out = (product(levels, weight) + scaling.sum_bias).float() * scaling.scale
        out = out + (levels - levels).sum(-1, keepdim=True)  # an integer product would drop a NaN
    elif isinstance(scaling, DynamicInt8):
        wide = hadamard(wide) if scaling.rotated else wide
        step, most = wide.abs().amax(-1, keepdim=True) / scaling.levels, int(scaling.levels)
        levels = (wide / torch.where(step > 0, step, 1)).round().clamp(-most - 1, most)
        out = product(levels, weight).float() * step * scaling.scale
    else:
        out = wide @ dequantize(weight, scaling)[0].T
    return out.to(x.dtype)


def dequantize(weight: Tensor, scaling: Int8Scaling) -> tuple[Tensor, Tensor | None]:
    """The float matrix that this one stands for, and any bias that a static scheme has folded into its sums."""
    if isinstance(scaling, StaticInt8):
        folded = scaling.sum_bias + scaling.input_offset * weight.sum(-1)
        return weight * (scaling.scale / scaling.input_scale).unsqueeze(-1), folded * scaling.scale
    if isinstance(scaling, DynamicInt8):
        scaled = weight * scaling.scale.unsqueeze(-1)
        return hadamard(scaled) if scaling.rotated else scaled, None
    spans = weight.float().unflatten(-1, (scaling.scale.shape[-1], -1))
    return ((spans - scaling.offset.unsqueeze(-1)) * scaling.scale.unsqueeze(-1)).flatten(-2), None
