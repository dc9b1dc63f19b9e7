"""Tensors as kernels take them. Shapes are checked here, because a kernel trusts its arguments."""

import torch
from torch import Tensor

from jumar.ops.types import Norm

STORAGE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def as_rows(x: Tensor, width: int, count: int | None = None) -> tuple[Tensor, int]:
    """x as evenly spaced fp32 rows, and their stride. Only a foreign module's tensor needs a copy."""
    if x.shape[-1] != width or (count is not None and x.numel() != count * width):
        raise ValueError(
            f"Expected {count or 'some'} rows of {width} values, but got shape {tuple(x.shape)}."
        )
    if x.dtype != torch.float32:
        x = x.float()
    if x.dim() == 2 and x.stride(1) == 1:
        return x, x.stride(0)
    return x.contiguous(), width


def as_heads(x: Tensor, count: int, heads: int, width: int) -> tuple[Tensor, int, int]:
    """x as fp32 rows of heads, and the strides of both."""
    if x.shape != (count, heads, width):
        raise ValueError(f"Expected shape {(count, heads, width)}, but got {tuple(x.shape)}.")
    if x.dtype != torch.float32 or x.stride(2) != 1:
        x = x.float().contiguous()
    return x, x.stride(0), x.stride(1)


def as_dense(x: Tensor | None, count: int, dtype: torch.dtype = torch.float32) -> Tensor | None:
    if x is None:
        return None
    if x.numel() != count:
        raise ValueError(f"Expected {count} values, but got shape {tuple(x.shape)}.")
    return x if x.dtype == dtype and x.is_contiguous() else x.to(dtype).contiguous()


def as_norm(norm: Norm | None, width: int) -> tuple[Tensor | None, Tensor | None, float]:
    return (as_dense(norm.weight, width), as_dense(norm.bias, width), norm.eps) if norm else (None, None, 0.0)
