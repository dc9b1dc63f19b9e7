"""Activations as int8, for the integer tensor cores."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from jumar.backends.cuda.kernels.launcher import Launcher, dense, row_tile
from jumar.backends.cuda.kernels.rowwise import load_gated, tile_grid, tile_of
from jumar.ops.types import DynamicInt8, StaticInt8


class Quantized(NamedTuple):
    """A row is (low + 256 * high) * step."""

    low: Tensor
    high: Tensor | None  # only where eight bits do not hold the levels
    steps: Tensor | None  # 1 where the scheme is static; NaN for a row that holds NaN


@triton.jit(do_not_specialize=["rows", "repeats", "first", "held"])
def _quantize(
    x, stride, low, high, steps, levels, most, scales, offsets, experts, repeats, first, held, rows, width,
    GATED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, mask = tile_of(rows, width, ROWS, COLUMNS)
    source = x + (row.to(tl.int32) // repeats).to(tl.int64) * stride + column
    values = (load_gated(source, width, mask) if GATED else tl.load(source, mask, other=0.0)).to(tl.float32)
    # Integers have no NaN, so the step carries it. `tl.max` would pass over it, so it counts as infinity.
    sizes = tl.abs(values) if scales is None else tl.zeros_like(values)
    peak = tl.max(tl.where(values == values, sizes, float("inf")), 1)[:, None]
    step = tl.div_rn(peak, levels) if scales is None else 1.0
    tl.store(steps + row, step + (peak - peak), row < rows)
    if scales is None:
        values = tl.div_rn(values, tl.where(step > 0, step, 1.0))
    elif experts is not None:
        expert = tl.load(experts + row, row < rows, other=-1) - first
        ours = (expert >= 0) & (expert < held)
        values = tl.div_rn(values, tl.load(scales + expert, ours, other=1.0))
        values += tl.load(offsets + expert, ours, other=0.0)
    else:
        values = tl.div_rn(values, tl.load(scales)) + tl.load(offsets)
    level = libdevice.rint(tl.minimum(tl.maximum(values, -most - 1), most)).to(tl.int32)
    tl.store(low + row * width + column, level.to(tl.int8), mask)
    if high is not None:
        tl.store(high + row * width + column, ((level + 128) >> 8).to(tl.int8), mask)


def quantize(
    launcher: Launcher,
    x: Tensor,
    scaling: StaticInt8 | DynamicInt8,
    gated: bool,
    experts: Tensor | None = None,
    first: int = 0,
) -> Quantized:
    """Quantize each row to int8. `gated` applies the activation first.

    Each expert has a static scale of its own, so with `experts` such a scheme gives one row for each choice.
    """
    rows, width, static = x.shape[0], x.shape[1] // (1 + gated), isinstance(scaling, StaticInt8)
    experts = experts if static else None
    count = rows if experts is None else experts.numel()
    if isinstance(scaling, StaticInt8):
        levels, fixed = 127.0, (dense(scaling.input_scale), dense(scaling.input_offset))
    else:
        levels, fixed = float(scaling.levels), (None, None)
    out = Quantized(
        launcher.empty(count, width, dtype=torch.int8),
        launcher.empty(count, width, dtype=torch.int8) if levels >= 128 else None,
        launcher.empty(count),
    )
    tile = row_tile(width)  # a step needs the whole row in one program
    launcher.launch(
        _quantize,
        tile_grid(count, width, tile),
        *(x, x.stride(0), *out, levels, float(int(levels)), *fixed),
        *(experts, count // max(rows, 1), first, scaling.scale.shape[0], count, width),
        GATED=gated,
        **tile,
    )
    return out
