"""The products that cuBLAS does not do: by int8 matrices, and by a stack of experts in one launch."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from jumar.backends.cuda.kernels.launcher import Launcher, cdiv, dense, padded
from jumar.backends.cuda.kernels.quantize import Quantized, quantize
from jumar.backends.cuda.kernels.rowwise import silu_mul
from jumar.ops.types import DynamicInt8, Matrix, StaticInt8, WeightInt8

_BAND = tl.constexpr(8)  # row tiles that run together, so that they find each other's weights in the L2 cache


class Choices(NamedTuple):
    """Choice c is row c // top_k's. Expert e has those in order[starts[e] : starts[e] + counts[e]]."""

    experts: Tensor  # [rows, top_k], numbered across all ranks
    first: int
    order: Tensor
    starts: Tensor
    counts: Tensor


@triton.jit
def find_tile(tiles, columns, COLUMNS: tl.constexpr):
    """This program's tile of rows, and its columns."""
    band_size = _BAND * tl.cdiv(columns, COLUMNS)
    first_tile, within = tl.program_id(0) // band_size * _BAND, tl.program_id(0) % band_size
    height = tl.minimum(tiles - first_tile, _BAND)
    return first_tile + within % height, within // height * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def find_rows(tile, order, starts, counts, held, repeats, rows, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """A tile's expert, its rows of the result and of the input, and which exist. A spare tile has no held expert."""
    if order is not None:
        each = tl.arange(0, EXPERTS)
        needed = tl.cdiv(tl.load(counts + each, each < held, other=0), ROWS)
        before = tl.cumsum(needed, 0) <= tile
        expert = tl.sum(before.to(tl.int32), 0)
        rank = (tile - tl.sum(tl.where(before, needed, 0), 0)) * ROWS + tl.arange(0, ROWS)
        live = rank < tl.load(counts + expert, expert < held, other=0)
        row = tl.load(order + tl.load(starts + expert, expert < held, other=0) + rank, live, other=0)
        source = row // repeats
    else:
        expert = tl.full([], 0, tl.int32)
        row = tile * ROWS + tl.arange(0, ROWS)
        live, source = row < rows, row
    return expert.to(tl.int64), row.to(tl.int64), source.to(tl.int64), live


def count_tiles(rows: int, experts: int, height: int) -> int:
    """The most that the rows can need, as each expert may end in a tile that is not full."""
    return min(rows, (rows + experts * (height - 1)) // height)


@triton.jit(do_not_specialize=["rows", "repeats", "tiles", "held"])
def _multiply(
    x, high, steps, stride, weight, scales, offsets, sum_bias, bias, out,
    order, starts, counts, held, repeats, rows, tiles, columns, depth,
    SPAN: tl.constexpr, EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    tile, column = find_tile(tiles, columns, COLUMNS)
    expert, row, source, live = find_rows(tile, order, starts, counts, held, repeats, rows, EXPERTS, ROWS)
    if expert >= held:
        return
    channel = expert * columns + column
    real = column < columns

    INTEGER: tl.constexpr = x.dtype.element_ty == tl.int8
    sums = tl.zeros([ROWS, COLUMNS], tl.int32 if INTEGER else tl.float32)
    high_sums = tl.zeros([ROWS, COLUMNS], tl.int32)
    inner = tl.arange(0, DEPTH)
    left = source[:, None] * stride + inner[None, :]
    right = weight + channel[None, :] * depth + inner[:, None]
    for start in range(0, depth, DEPTH):
        inside = inner < depth - start
        a = tl.load(x + left + start, live[:, None] & inside[None, :], other=0.0)
        b = tl.load(right + start, inside[:, None] & real[None, :], other=0.0)
        if INTEGER:
            sums = tl.dot(a, b, sums, out_dtype=tl.int32)
            if high is not None:
                a = tl.load(high + left + start, live[:, None] & inside[None, :], other=0.0)
                high_sums = tl.dot(a, b, high_sums, out_dtype=tl.int32)
        else:
            if offsets is not None:
                if SPAN % DEPTH == 0:
                    span, known = (channel * tl.cdiv(depth, SPAN) + start // SPAN)[None, :], real[None, :]
                else:
                    span = channel[None, :] * (depth // SPAN) + ((start + inner) // SPAN)[:, None]
                    known = inside[:, None] & real[None, :]
                b = b.to(tl.float32) - tl.load(offsets + span, known, other=0.0)
                b *= tl.load(scales + span, known, other=0.0)
            sums = tl.dot(a, b.to(a.dtype), sums, input_precision="ieee")

    if high is not None:
        sums += high_sums * 256
    if sum_bias is not None:
        sums += tl.load(sum_bias + channel, real, other=0)[None, :]
    result = sums.to(tl.float32)
    if steps is not None:
        result *= tl.load(steps + source, live, other=0.0)[:, None]
    if INTEGER:
        result *= tl.load(scales + channel, real, other=0.0)[None, :]
    if bias is not None:
        result += tl.load(bias + channel, real, other=0.0).to(tl.float32)[None, :]
    tl.store(out + row[:, None] * columns + column[None, :], result, live[:, None] & real[None, :])


def _tile(rows: int, itemsize: int, plain: bool) -> dict[str, int]:
    """For `rows` to a matrix. Few rows are bound by reading the weights, which takes many narrow, deep tiles.

    The largest has no registers to spare for a second sum or for widening weights, so it is for `plain` products.
    """
    if rows <= 16 or itemsize == 4:
        return {"ROWS": 16, "COLUMNS": 32, "DEPTH": 256 // itemsize, "num_warps": 4, "num_stages": 4}
    if rows <= 256 or not plain:
        return {"ROWS": 64, "COLUMNS": 64, "DEPTH": 128 // itemsize, "num_warps": 4, "num_stages": 4}
    return {"ROWS": 128, "COLUMNS": 128, "DEPTH": 128 // itemsize, "num_warps": 8, "num_stages": 3}


def multiply(
    launcher: Launcher,
    x: Tensor,
    matrix: Matrix,
    bias: Tensor | None,
    choices: Choices | None = None,
    gated: bool = False,
) -> Tensor:
    """[rows, out_features], or with `choices` a row for each; those of another rank's experts stay unwritten.

    x has a row for each row or for each choice. `gated` applies the activation to it first.
    """
    data, columns, depth, scaling = matrix
    if x.shape[1] != depth * (1 + gated):
        raise ValueError(f"Rows of {x.shape[1]} values do not fit a matrix of {depth} inputs.")
    if isinstance(scaling, StaticInt8 | DynamicInt8):
        inputs = quantize(launcher, x, scaling, gated, *choices[:2] if choices else ())
    else:
        inputs = Quantized(silu_mul(launcher, x) if gated else x, None, None)
    rows, held = (choices.experts.numel(), data.shape[0]) if choices else (x.shape[0], 1)
    offsets = scaling.offset if isinstance(scaling, WeightInt8) else None
    tile = _tile(rows // held, inputs.low.itemsize, plain=inputs.high is None and offsets is None)
    tiles = count_tiles(rows, held, tile["ROWS"])
    spans = 1 if offsets is None else offsets.shape[-1]
    out = launcher.empty(rows, columns, dtype=x.dtype)
    launcher.launch(
        _multiply,
        (tiles * cdiv(columns, tile["COLUMNS"]),),
        *(*inputs, inputs.low.stride(0), data, dense(scaling.scale) if scaling else None, dense(offsets)),
        *(dense(scaling.sum_bias) if isinstance(scaling, StaticInt8) else None, dense(bias), out),
        *(choices[2:] if choices else (None, None, None)),
        *(held, rows // max(inputs.low.shape[0], 1), rows, tiles, columns, depth),
        SPAN=depth // spans if spans > 1 else 2**30,
        EXPERTS=padded(held),
        **tile,
    )
    return out
