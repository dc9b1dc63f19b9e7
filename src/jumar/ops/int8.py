"""The reference for products with an int8 matrix."""

from collections.abc import Callable

import torch
from torch import Tensor

from jumar.ops.types import DynamicInt8, Int8Scaling, StaticInt8


def _exact_product(levels: Tensor, weight: Tensor) -> Tensor:
    """An integer product in doubles, which hold every int32, where floats are exact only to 2**24."""
    return levels.double() @ weight.double().T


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
        return weight * scaling.scale.unsqueeze(-1), None
    spans = weight.float().unflatten(-1, (scaling.scale.shape[-1], -1))
    return ((spans - scaling.offset.unsqueeze(-1)) * scaling.scale.unsqueeze(-1)).flatten(-2), None
