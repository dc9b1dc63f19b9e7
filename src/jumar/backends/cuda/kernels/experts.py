"""A mixture of experts in fixed shapes: route, sort the choices by expert, two grouped products, and a sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from jumar.backends.cuda.kernels.launcher import Launcher, as_rows, cdiv, padded, row_tile
from jumar.backends.cuda.kernels.linear import linear
from jumar.backends.cuda.kernels.matmul import Choices
from jumar.backends.cuda.kernels.rowwise import act_mul, tile_grid, tile_of
from jumar.ops.types import SILU, ExpertWeights, Routing


@triton.jit(do_not_specialize=["rows"])
def _route(
    logits, stride, weights, experts, rows, count,
    TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, mask = tile_of(rows, count, ROWS, COLUMNS)
    values = tl.load(logits + row * stride + column, mask, other=-float("inf")).to(tl.float32)
    # Even a row of NaN must choose different experts that exist.
    ordered = tl.where(values == values, values, -float("inf"))
    places = tl.full([ROWS, COLUMNS], TOP_K, tl.int32)
    for place in range(TOP_K):
        free = (places == TOP_K) & (column < count)
        best = tl.max(tl.where(free, ordered, -float("inf")), 1)[:, None]
        winner = tl.min(tl.where(free & (ordered == best), column, COLUMNS), 1)[:, None]
        places = tl.where(column == winner, place, places)
    taken = places < TOP_K
    shares = tl.exp(values - tl.max(ordered, 1)[:, None])
    total = tl.sum(tl.where(taken, shares, 0.0) if RENORMALIZE else shares, 1)[:, None]
    tl.store(weights + row * TOP_K + places, shares / total, mask & taken)
    tl.store(experts + row * TOP_K + places, column, mask & taken)


def route(launcher: Launcher, logits: Tensor, top_k: int, renormalize: bool) -> Routing:
    logits = as_rows(logits)
    rows, count = logits.shape
    if not 0 < top_k <= count:
        raise ValueError(f"Cannot choose {top_k} of {count} experts.")
    out = Routing(launcher.empty(rows, top_k), launcher.empty(rows, top_k, dtype=torch.int32))
    # In one warp, the many small reductions need no barrier.
    tile = {
        "ROWS": launcher.height(rows, max(1, 128 // padded(count)), padded(count)),
        "COLUMNS": padded(count),
        "num_warps": 1,
    }
    arguments = logits, logits.stride(0), *out, rows, count
    launcher.launch(
        _route, (cdiv(rows, tile["ROWS"]),), *arguments, TOP_K=top_k, RENORMALIZE=renormalize, **tile
    )
    return out


@triton.jit(do_not_specialize=["choices", "first"])
def _sort(experts, choices, first, order, starts, counts, CHOICES: tl.constexpr):
    """One program an expert. It needs nothing of the others, so there are no atomics and the order is fixed."""
    own = first + tl.program_id(0)
    earlier = tl.zeros([CHOICES], tl.int32)
    for base in range(0, choices, CHOICES):
        choice = base + tl.arange(0, CHOICES)
        earlier += (tl.load(experts + choice, choice < choices, other=own) < own).to(tl.int32)
    start = tl.sum(earlier, 0)
    end = start
    for base in range(0, choices, CHOICES):
        choice = base + tl.arange(0, CHOICES)
        ours = tl.load(experts + choice, choice < choices, other=-1) == own
        tl.store(order + end + tl.cumsum(ours.to(tl.int32), 0) - 1, choice, ours)
        end += tl.sum(ours.to(tl.int32), 0)
    tl.store(starts + tl.program_id(0), start)
    tl.store(counts + tl.program_id(0), end - start)


@triton.jit(do_not_specialize=["rows", "first", "held"])
def _combine(
    results, weights, experts, first, held, out, rows, width,
    TOP_K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, mask = tile_of(rows, width, ROWS, COLUMNS)
    if ROWS == 1:
        row = tl.program_id(0).to(tl.int64)  # or a choice's weight is loaded again for every column
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for place in tl.static_range(TOP_K):
        choice = row * TOP_K + place
        expert = tl.load(experts + choice, row < rows, other=-1) - first
        ours = (expert >= 0) & (expert < held)
        result = tl.load(results + choice * width + column, mask & ours, other=0.0).to(tl.float32)
        total += result * tl.load(weights + choice, ours, other=0.0)
    tl.store(out + row * width + column, total, mask)


def experts(launcher: Launcher, x: Tensor, routing: Routing, stacks: ExpertWeights) -> Tensor:
    weights, ids = (part.contiguous() for part in routing)
    (rows, top_k), held, width = ids.shape, stacks.down.data.shape[0], stacks.down.out_features
    lists = [launcher.empty(size, dtype=torch.int32) for size in (rows * top_k, held, held)]
    launcher.launch(_sort, (held,), ids, rows * top_k, stacks.first, *lists, CHOICES=2048, num_warps=8)
    choices = Choices(ids, stacks.first, *lists)
    inner = linear(launcher, as_rows(x), stacks.gate_up, stacks.gate_up_bias, choices)
    if not (fused := stacks.activation == SILU):
        inner = act_mul(launcher, inner, stacks.activation)
    results = linear(launcher, inner, stacks.down, stacks.down_bias, choices, gated=fused)
    out, tile = launcher.empty(rows, width, dtype=x.dtype), row_tile(width, 1024)
    arguments = results, weights, ids, stacks.first, held, out, rows, width
    launcher.launch(_combine, tile_grid(rows, width, tile), *arguments, TOP_K=top_k, **tile)
    return out
