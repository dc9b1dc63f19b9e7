"""Rotary angles, and one launch that normalizes and rotates queries and keys and writes the cache."""

import triton
import triton.language as tl
from torch import Tensor

from jumar.backends.cuda.kernels.launcher import Launcher, as_rows, cdiv, dense, padded, row_tile
from jumar.backends.cuda.kernels.rowwise import tile_grid, tile_of, weighted
from jumar.ops.types import KVCache, Norm


@triton.jit(do_not_specialize=["positions", "axis_stride", "row_stride", "rows"])
def _angles(
    positions, axis_stride, row_stride, frequencies, axes, scale, out, rows, pairs,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, pair, mask = tile_of(rows, pairs, ROWS, COLUMNS)
    axis = tl.load(axes + pair, pair < pairs, other=0)
    position = tl.load(positions + axis * axis_stride + row * row_stride, mask, other=0)
    angle = position.to(tl.float32) * tl.load(frequencies + pair, pair < pairs, other=0.0)
    cosines = out + row * 2 * pairs + pair
    tl.store(cosines, tl.cos(angle) * scale, mask)
    tl.store(cosines + pairs, tl.sin(angle) * scale, mask)


def angles(launcher: Launcher, positions: Tensor, frequencies: Tensor, axes: Tensor, scale: float) -> Tensor:
    rows, pairs = positions.shape[-1], frequencies.shape[0]
    # One value a thread, as an exact cosine is a long routine.
    out, tile = launcher.empty(rows, 2 * pairs), {"ROWS": launcher.height(rows, 4, 32), "COLUMNS": 32}
    launcher.launch(
        _angles,
        tile_grid(rows, pairs, tile),
        *(positions, positions.stride(0) if positions.dim() == 2 else 0, positions.stride(-1)),
        *(dense(frequencies), dense(axes), float(scale), out, rows, pairs),
        **tile,
    )
    return out


@triton.jit
def _store(targets, values, mask, CACHED: tl.constexpr):
    if CACHED and targets.dtype.element_ty == tl.float16:
        values = tl.where(values > 65504.0, 65504.0, tl.where(values < -65504.0, -65504.0, values))
    tl.store(targets, values, mask)


@triton.jit
def _rotate(
    source, target, cosines, live, weight, bias, eps,
    HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr, PAIR_TILE: tl.constexpr, REST_TILE: tl.constexpr,
    CACHED: tl.constexpr,
):  # fmt: skip
    """One head of some rows. A head is the pairs' first values, their second values, and an unrotated rest."""
    pair, kept = tl.arange(0, PAIR_TILE)[None, :], 2 * PAIRS + tl.arange(0, REST_TILE)[None, :]
    in_rope, in_rest = live & (pair < PAIRS), live & (kept < HEAD_DIM)
    first = tl.load(source + pair, in_rope, other=0.0).to(tl.float32)
    second = tl.load(source + PAIRS + pair, in_rope, other=0.0).to(tl.float32)
    rest = tl.load(source + kept, in_rest, other=0.0).to(tl.float32)
    cos = tl.load(cosines + pair, in_rope, other=0.0).to(tl.float32)
    sin = tl.load(cosines + PAIRS + pair, in_rope, other=0.0).to(tl.float32)
    if weight is not None:
        squares = tl.sum(first * first + second * second, 1)
        if 2 * PAIRS < HEAD_DIM:
            squares += tl.sum(rest * rest, 1)
        factor = tl.rsqrt(squares[:, None] / HEAD_DIM + eps)
        first = weighted(first * factor, weight, bias, pair, pair < PAIRS)
        second = weighted(second * factor, weight, bias, PAIRS + pair, pair < PAIRS)
        rest = weighted(rest * factor, weight, bias, kept, kept < HEAD_DIM)
    _store(target + pair, first * cos - second * sin, in_rope, CACHED)
    _store(target + PAIRS + pair, second * cos + first * sin, in_rope, CACHED)
    if 2 * PAIRS < HEAD_DIM:
        _store(target + kept, rest, in_rest, CACHED)


@triton.jit(do_not_specialize=["slots", "rows", "capacity"])
def _rotate_and_cache(
    query, query_stride, key, key_stride, value, value_stride, angles,
    query_weight, query_bias, query_eps, key_weight, key_bias, key_eps,
    out, keys, values, slots, rows, capacity,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, V_HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr, ROWS: tl.constexpr, PAIR_TILE: tl.constexpr, REST_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    cosines = angles + row * (2 * PAIRS)
    if head < HEADS:
        _rotate(
            query + row * query_stride + head * HEAD_DIM, out + (row * HEADS + head) * HEAD_DIM, cosines, row < rows,
            query_weight, query_bias, query_eps, HEAD_DIM, PAIRS, PAIR_TILE, REST_TILE, False,
        )  # fmt: skip
    else:
        own = head - HEADS
        slot = tl.load(slots + row, row < rows, other=-1).to(tl.int64)
        live, record = (slot >= 0) & (slot < capacity), slot * KV_HEADS + own
        column = tl.arange(0, VALUE_TILE)[None, :]
        mask = live & (column < V_HEAD_DIM)
        copied = tl.load(value + row * value_stride + own * V_HEAD_DIM + column, mask, other=0.0)
        _rotate(
            key + row * key_stride + own * HEAD_DIM, keys + record * HEAD_DIM, cosines, live,
            key_weight, key_bias, key_eps, HEAD_DIM, PAIRS, PAIR_TILE, REST_TILE, True,
        )  # fmt: skip
        _store(values + record * V_HEAD_DIM + column, copied.to(tl.float32), mask, True)


def _norm_arguments(norm: Norm | None) -> tuple[Tensor | None, Tensor | None, float]:
    return (None, None, 0.0) if norm is None else (dense(norm.weight), dense(norm.bias), float(norm.eps))


def rotate_and_cache(
    launcher: Launcher,
    inputs: tuple[Tensor, Tensor, Tensor],
    angles: Tensor,
    norms: tuple[Norm | None, Norm | None],
    cache: KVCache,
    slots: Tensor,
) -> Tensor:
    query, key, value = map(as_rows, inputs)
    spec, rows, pairs = cache.spec, query.shape[0], angles.shape[-1] // 2
    heads, height = query.shape[1] // spec.head_dim, row_tile(max(spec.head_dim, spec.v_head_dim))["ROWS"]
    out = launcher.empty(*query.shape, dtype=query.dtype)
    launcher.launch(
        _rotate_and_cache,
        (cdiv(rows, height), heads + spec.num_kv_heads),
        *(query, query.stride(0), key, key.stride(0), value, value.stride(0), dense(angles)),
        *(*_norm_arguments(norms[0]), *_norm_arguments(norms[1])),
        *(out, *cache.data, dense(slots), rows, cache.num_blocks * cache.block_size),
        HEADS=heads,
        KV_HEADS=spec.num_kv_heads,
        HEAD_DIM=spec.head_dim,
        V_HEAD_DIM=spec.v_head_dim,
        PAIRS=pairs,
        ROWS=height,
        PAIR_TILE=padded(pairs),
        REST_TILE=padded(spec.head_dim - 2 * pairs),
        VALUE_TILE=padded(spec.v_head_dim),
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _rotate_query(
    query, stride, angles, weight, bias, eps, out, rows,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr, ROWS: tl.constexpr,
    PAIR_TILE: tl.constexpr, REST_TILE: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    _rotate(
        query + row * stride + head * HEAD_DIM, out + (row * HEADS + head) * HEAD_DIM, angles + row * (2 * PAIRS),
        row < rows, weight, bias, eps, HEAD_DIM, PAIRS, PAIR_TILE, REST_TILE, False,
    )  # fmt: skip


def rotate_query(
    launcher: Launcher, query: Tensor, angles: Tensor, norm: Norm | None, head_dim: int
) -> Tensor:
    query, pairs, height = as_rows(query), angles.shape[-1] // 2, row_tile(head_dim)["ROWS"]
    out, heads = launcher.empty(*query.shape, dtype=query.dtype), query.shape[1] // head_dim
    launcher.launch(
        _rotate_query,
        (cdiv(len(query), height), heads),
        *(query, query.stride(0), dense(angles), *_norm_arguments(norm), out, len(query)),
        HEADS=heads,
        HEAD_DIM=head_dim,
        PAIRS=pairs,
        ROWS=height,
        PAIR_TILE=padded(pairs),
        REST_TILE=padded(head_dim - 2 * pairs),
    )
    return out
