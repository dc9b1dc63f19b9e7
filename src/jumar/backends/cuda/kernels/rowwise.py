"""Embeddings, norms, activations and soft caps: one read and one write of each row, computed in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from jumar.backends.cuda.kernels.launcher import Launcher, as_rows, cdiv, dense, row_tile
from jumar.ops.types import Activation, Matrix, Norm


@triton.jit
def tile_of(rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows [ROWS, 1] and columns [1, COLUMNS], and which of their crossings exist."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < width)


def tile_grid(rows: int, width: int, tile: dict[str, int]) -> tuple[int, int]:
    return cdiv(rows, tile["ROWS"]), cdiv(width, tile["COLUMNS"])


@triton.jit(do_not_specialize=["ids", "rows", "first_id"])
def _embed(ids, table, scales, out, rows, first_id, held, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, mask = tile_of(rows, width, ROWS, COLUMNS)
    index = tl.load(ids + row, row < rows, other=0).to(tl.int64) - first_id
    inside = (index >= 0) & (index < held)
    values = tl.load(table + index * width + column, mask & inside, other=0.0).to(tl.float32)
    if scales is not None:
        values *= tl.load(scales + index, inside, other=0.0)
    tl.store(out + row * width + column, values, mask)


def embed(launcher: Launcher, ids: Tensor, matrix: Matrix, first_id: int, dtype: torch.dtype) -> Tensor:
    data, held, width, scaling = matrix
    out, rows, tile = launcher.empty(*ids.shape, width, dtype=dtype), ids.numel(), row_tile(width, 1024)
    arguments = dense(ids), data, dense(scaling.scale) if scaling else None, out, rows, first_id, held, width
    launcher.launch(_embed, tile_grid(rows, width, tile), *arguments, **tile)
    return out


@triton.jit
def weighted(x, weight, bias, column, mask):
    """Apply a norm's weight, and its bias if it has one."""
    x *= tl.load(weight + column, mask, other=0.0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + column, mask, other=0.0).to(tl.float32)
    return x


@triton.jit(do_not_specialize=["rows"])
def _rms_norm(
    x, x_stride, residual, residual_stride, weight, bias, eps, out, total, rows, width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, mask = tile_of(rows, width, ROWS, COLUMNS)
    values = tl.load(x + row * x_stride + column, mask, other=0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + row * residual_stride + column, mask, other=0.0).to(tl.float32)
        rounded = values.to(total.dtype.element_ty)
        tl.store(total + row * width + column, rounded, mask)
        values = rounded.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + eps)
    tl.store(out + row * width + column, weighted(values, weight, bias, column, column < width), mask)


def rms_norm(launcher: Launcher, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """The norm of x + residual, and that sum."""
    flat, out = as_rows(x), launcher.empty(*x.shape, dtype=x.dtype)
    (rows, width), tile = flat.shape, row_tile(x.shape[-1])
    total = None if residual is None else launcher.empty(*x.shape, dtype=x.dtype)
    residual = None if residual is None else as_rows(residual)
    launcher.launch(
        _rms_norm,
        tile_grid(rows, width, tile),
        *(flat, flat.stride(0), residual, 0 if residual is None else residual.stride(0)),
        *(dense(norm.weight), dense(norm.bias), float(norm.eps), out, total, rows, width),
        **tile,
    )
    return out, x if total is None else total


@triton.jit
def load_gated(gates, width, mask):
    """silu(gate) * value, where each value lies `width` after its gate. Rounded to their type."""
    gate = tl.load(gates, mask, other=0.0).to(tl.float32)
    value = tl.load(gates + width, mask, other=0.0).to(tl.float32)
    return (tl.div_rn(gate, 1 + libdevice.exp(-gate)) * value).to(gates.dtype.element_ty)


@triton.jit(do_not_specialize=["rows"])
def _silu_mul(x, stride, out, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, mask = tile_of(rows, width, ROWS, COLUMNS)
    tl.store(out + row * width + column, load_gated(x + row * stride + column, width, mask), mask)


def silu_mul(launcher: Launcher, x: Tensor) -> Tensor:
    flat, width = as_rows(x), x.shape[-1] // 2
    out, tile = launcher.empty(*x.shape[:-1], width, dtype=x.dtype), row_tile(width, 1024)
    rows = flat.shape[0]
    launcher.launch(_silu_mul, tile_grid(rows, width, tile), flat, flat.stride(0), out, rows, width, **tile)
    return out


@triton.jit(do_not_specialize=["rows"])
def _act_mul(
    x, stride, out, rows, width, alpha, limit,
    FUNCTION: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, mask = tile_of(rows, width, ROWS, COLUMNS)
    gates = x + row * stride + (2 * column if INTERLEAVED else column)
    gate = tl.load(gates, mask, other=0.0).to(tl.float32)
    value = tl.load(gates + (1 if INTERLEAVED else width), mask, other=0.0).to(tl.float32)
    if FUNCTION == "gelu":
        gate *= 0.5 + 0.5 * tl.erf(gate * 0.70710678)
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(y)) / 2 = sigmoid(2y)
        gate = tl.div_rn(gate, 1 + libdevice.exp(-1.59576912 * gate * (1 + 0.044715 * gate * gate)))
    else:
        gate = tl.where(gate > limit, limit, gate)
        gate = tl.div_rn(gate, 1 + libdevice.exp(-alpha * gate))
        value = tl.where(value > limit, limit, tl.where(value < -limit, -limit, value)) + 1
    tl.store(out + row * width + column, gate * value, mask)


def act_mul(launcher: Launcher, x: Tensor, activation: Activation) -> Tensor:
    """For the activations other than SiLU."""
    flat, width = as_rows(x), x.shape[-1] // 2
    out, tile = launcher.empty(*x.shape[:-1], width, dtype=x.dtype), row_tile(width, 1024)
    launcher.launch(
        _act_mul,
        tile_grid(len(flat), width, tile),
        *(flat, flat.stride(0), out, len(flat), width, float(activation.alpha), float(activation.limit)),
        FUNCTION=activation.function,
        INTERLEAVED=activation.interleaved,
        **tile,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _soft_cap(x, stride, cap, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, mask = tile_of(rows, width, ROWS, COLUMNS)
    values = tl.load(x + row * stride + column, mask, other=0.0).to(tl.float32)
    tl.store(x + row * stride + column, cap * libdevice.tanh(values / cap), mask)


def soft_cap(launcher: Launcher, x: Tensor, cap: float) -> Tensor:
    flat, tile = as_rows(x), row_tile(x.shape[-1], 1024)
    rows, width = flat.shape
    arguments = flat, flat.stride(0), float(cap), rows, width
    launcher.launch(_soft_cap, tile_grid(rows, width, tile), *arguments, **tile)
    return flat.view(x.shape)
