"""Paged attention with an online softmax, on tensor cores, for prefill, decode and mixed batches.

The queries that read one KV head of a sequence, row by row and within a row by head, are cut into tiles, so keys
and values are fetched once for a whole group. Decodes get a short tile and prompts a tall one, in a launch each.

A long context is split among several programs, so that it neither leaves the GPU idle nor holds up a batch. The
grid has room for any batch, and each program finds its tile and split from the lengths. The last split of a tile to
finish merges them all, in a fixed order.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from jumar.backends.cuda.kernels.launcher import Launcher, as_rows, cdiv, dense, padded
from jumar.ops.batch import Batch
from jumar.ops.types import AttentionSpec, CacheSpec, KVCache

_ANY = 2**30
_SHORT_TILE = 16
_MOST_SPLITS = tl.constexpr(64)
_SEQUENCES_AT_ONCE = tl.constexpr(512)
_LOG2_E = tl.constexpr(math.log2(math.e))
_LOWEST = tl.constexpr(-1e30)  # finite, so that a row that has seen nothing yet gives no NaN


class Tiling(NamedTuple):
    """The shape of a program's work, and how far contexts are split."""

    queries: int
    positions: int
    warps: int
    stages: int
    filling: int
    """Contexts are split until each processor has this many programs."""
    most: int
    """Those longer than `span` are split further, up to this many programs a processor."""
    span: int


@triton.jit
def _extent(batch, sequence):
    """A sequence's first row, its rows and its length. The padding rows are one more, with nothing to see."""
    starts, lengths, sequences, rows = batch
    first_row = tl.load(starts + sequence, sequence <= sequences, other=rows)
    count = tl.load(starts + sequence + 1, sequence < sequences, other=rows) - first_row
    return first_row, count, tl.load(lengths + sequence, sequence < sequences, other=0)


@triton.jit
def _work(batch, sequence, served, window, GROUP: tl.constexpr, QUERIES: tl.constexpr):
    """The tiles that this launch gives a sequence, and the most positions that one of them sees."""
    _, count, length = _extent(batch, sequence)
    tiles = tl.where((count >= served[0]) & (count <= served[1]), tl.cdiv(count * GROUP, QUERIES), 0)
    return tiles, tl.minimum(length, window + QUERIES)


@triton.jit
def _splits(visible, span):
    return tl.minimum(tl.maximum(tl.cdiv(visible, span), 1), _MOST_SPLITS)


@triton.jit
def _find_task(
    batch, task, served, window, aims, GROUP: tl.constexpr, QUERIES: tl.constexpr, POSITIONS: tl.constexpr
):
    """A task's sequence, tile and split, that tile's number of splits, and the place of its first partial result.

    No span is shorter than the whole work over `most`. So splitting adds at most `most` tasks, and the tiles that
    are split have at most twice that many between them.
    """
    filling, most, wanted = aims
    each, sequences = tl.arange(0, _SEQUENCES_AT_ONCE), batch[2]
    work = tl.full([], 0, tl.int64)
    for base in range(0, sequences, _SEQUENCES_AT_ONCE):
        tiles, visible = _work(batch, base + each, served, window, GROUP, QUERIES)
        work += tl.sum(tiles.to(tl.int64) * visible, 0)
    span = tl.maximum(tl.minimum(work // filling, wanted), work // most)
    span = (tl.minimum(span, 2**30).to(tl.int32) // POSITIONS + 1) * POSITIONS

    sequence, first_task, first_part = (
        tl.full([], 0, tl.int32),
        tl.full([], 0, tl.int32),
        tl.full([], 0, tl.int32),
    )
    for base in range(0, sequences, _SEQUENCES_AT_ONCE):
        if sequence == base:
            tiles, visible = _work(batch, base + each, served, window, GROUP, QUERIES)
            tasks = tiles * _splits(visible, span)
            earlier = (first_task + tl.cumsum(tasks, 0) <= task) & (base + each < sequences)
            sequence += tl.sum(earlier.to(tl.int32), 0)
            first_task += tl.sum(tl.where(earlier, tasks, 0), 0)
            first_part += tl.sum(tl.where(earlier & (visible > span), tasks, 0), 0)
    own_tiles, own_visible = _work(batch, sequence, served, window, GROUP, QUERIES)
    splits, task = _splits(own_visible, span), task - first_task
    # The last tile sees the most, so it goes first. A task past the end gets a negative tile.
    return sequence, own_tiles - 1 - task // splits, task % splits, splits, first_part + task - task % splits


@triton.jit
def _load_rows(rows, mask, WIDTH: tl.constexpr, TILE: tl.constexpr):
    column = tl.arange(0, TILE)[None, :]
    return tl.load(rows[:, None] + column, mask[:, None] & (column < WIDTH), other=0.0)


@triton.jit
def _fold(
    state, q, q_rope, own_position, cache, start, stop, bounds, scale, cap, bias, reach, window,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, V_HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr,
    POSITIONS: tl.constexpr, CAUSAL: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Add positions [start, stop) to the softmax. Unless MASKED, every query sees all of them."""
    peak, total, sums = state
    keys, values, table, kv_head = cache
    begin, end = bounds
    for first in range(start, stop, POSITIONS):
        position = tl.multiple_of(first, POSITIONS) + tl.arange(0, POSITIONS)
        # Nothing outside the bounds is loaded, as a free slot may hold NaN.
        cached = (position >= begin) & (position < end) if MASKED else tl.full([POSITIONS], True, tl.int1)
        unsigned = position.to(tl.uint32)
        block = tl.load(table + unsigned // BLOCK, cached, other=0).to(tl.int64)
        record = (block * BLOCK + unsigned % BLOCK) * KV_HEADS + kv_head
        if q_rope is None:
            k = _load_rows(keys + record * HEAD_DIM, cached, HEAD_DIM, q.shape[1]).to(q.dtype)
            v = _load_rows(values + record * V_HEAD_DIM, cached, V_HEAD_DIM, sums.shape[1]).to(q.dtype)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        else:
            v = _load_rows(keys + record * HEAD_DIM, cached, V_HEAD_DIM, q.shape[1]).to(q.dtype)
            k = _load_rows(
                keys + record * HEAD_DIM + V_HEAD_DIM, cached, HEAD_DIM - V_HEAD_DIM, q_rope.shape[1]
            )
            scores = tl.dot(q_rope, tl.trans(k.to(q.dtype)), input_precision="ieee")
            scores = tl.dot(q, tl.trans(v), scores, input_precision="ieee")
        scores *= scale
        if bias is not None:
            offset = tl.minimum(tl.maximum(position[None, :] - own_position[:, None], -reach), reach)
            scores += tl.load(bias[:, None] + offset) * _LOG2_E
        if cap is not None:
            scores = cap * libdevice.tanh(scores * (1 / cap))
        if MASKED and CAUSAL:
            # A position after the query's own wraps round to a great distance.
            distance = (own_position[:, None] - position[None, :]).to(tl.uint32, bitcast=True)
            scores = tl.where(distance < window, scores, -float("inf"))
        elif MASKED:
            near = tl.abs(own_position[:, None] - position[None, :]) < window
            scores = tl.where(near & cached[None, :], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        sums = tl.dot(weights.to(q.dtype), v, sums * decay[:, None], input_precision="ieee")
        peak = new_peak
    return peak, total, sums


@triton.jit
def _merge(parts, first_place, splits, asking, KV_HEADS: tl.constexpr, VALUE_TILE: tl.constexpr):
    """The peak, total and sums of a tile's splits together. They are read past this processor's own cache."""
    QUERIES: tl.constexpr = asking.shape[0]
    column = tl.arange(0, VALUE_TILE)[None, :]
    peak = tl.full([QUERIES], _LOWEST, tl.float32)
    total, sums = tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, VALUE_TILE], tl.float32)
    UNROLLED: tl.constexpr = 4 if QUERIES * VALUE_TILE <= 2048 else 1
    for split in tl.range(splits, loop_unroll_factor=UNROLLED):
        place = first_place + split * (KV_HEADS * QUERIES)
        own_peak = tl.load(parts[0] + place, asking, other=_LOWEST, cache_modifier=".cg")
        own_total = tl.load(parts[1] + place, asking, other=0.0, cache_modifier=".cg")
        own_sums = tl.load(
            parts[2] + place[:, None] * VALUE_TILE + column, asking[:, None], other=0.0, cache_modifier=".cg"
        )
        new_peak = tl.maximum(peak, own_peak)
        decay, weight = tl.exp2(peak - new_peak), tl.exp2(own_peak - new_peak)
        total = total * decay + own_total * weight
        sums = sums * decay[:, None] + own_sums * weight[:, None]
        peak = new_peak
    return peak, total, sums


@triton.jit(
    do_not_specialize=[
        "starts", "lengths", "tables", "table_stride", "sequences", "rows", "window",
        "fewest_rows", "most_rows", "filling", "most", "span",
    ]
)  # fmt: skip
def _attend(
    query, query_stride, keys, values, starts, lengths, tables, table_stride, sequences, rows, scale, cap, sinks,
    bias, reach, window, fewest_rows, most_rows, filling, most, span, out, peaks, totals, partial_sums, arrivals,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, V_HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr, QUERIES: tl.constexpr, POSITIONS: tl.constexpr,
    KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr, TALL: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    task, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    batch = starts, lengths, sequences, rows
    sequence, tile, split, splits, first_part = _find_task(
        batch, task, (fewest_rows, most_rows), window, (filling, most, span), GROUP, QUERIES, POSITIONS
    )
    if tile < 0:
        return
    first_row, count, length = _extent(batch, sequence)

    index = tile * QUERIES + tl.arange(0, QUERIES)
    asking = index < count * GROUP
    row, head = (first_row + index // GROUP).to(tl.int64), kv_head * GROUP + index % GROUP
    own_position = length - count + index // GROUP
    own = query + row * query_stride + head * HEAD_DIM
    if values is None:  # latent: a key is its value, and then the rotary part
        q = _load_rows(own, asking, V_HEAD_DIM, VALUE_TILE)
        q_rope = _load_rows(own + V_HEAD_DIM, asking, HEAD_DIM - V_HEAD_DIM, KEY_TILE)
    else:
        q = _load_rows(own, asking, HEAD_DIM, KEY_TILE)
        q_rope = None

    lowest = length - count + tile * QUERIES // GROUP
    highest = tl.minimum(length - count + (tile * QUERIES + QUERIES - 1) // GROUP, length - 1)
    begin = tl.maximum(lowest - window + 1, 0)
    end = tl.maximum(highest + 1 if CAUSAL else tl.minimum(highest + window, length), begin)
    start = begin // POSITIONS * POSITIONS
    share = tl.cdiv(end - start, splits * POSITIONS) * POSITIONS
    start += split * share
    stop = tl.minimum(end, start + share)

    cache = keys, keys if values is None else values, tables + sequence.to(tl.int64) * table_stride, kv_head
    if bias is not None:
        bias += head * (2 * reach + 1) + reach
    state = (
        tl.full([QUERIES], _LOWEST, tl.float32),
        tl.zeros([QUERIES], tl.float32),
        tl.zeros([QUERIES, VALUE_TILE], tl.float32),
    )
    if TALL:
        # Masks are needed only near the diagonal, and wherever the window cuts.
        shared = lowest + 1 if CAUSAL else tl.minimum(lowest + window, length)
        clear = tl.where(highest < window, tl.maximum(shared, 0) // POSITIONS * POSITIONS, 0)
        clear = tl.maximum(start, tl.minimum(clear, start + share))
        state = _fold(
            state, q, q_rope, own_position, cache, start, clear, (begin, end), scale, cap, bias, reach, window,
            KV_HEADS, HEAD_DIM, V_HEAD_DIM, BLOCK, POSITIONS, CAUSAL, False,
        )  # fmt: skip
        start = clear
    peak, total, sums = _fold(
        state, q, q_rope, own_position, cache, start, stop, (begin, end), scale, cap, bias, reach, window,
        KV_HEADS, HEAD_DIM, V_HEAD_DIM, BLOCK, POSITIONS, CAUSAL, True,
    )  # fmt: skip

    column = tl.arange(0, VALUE_TILE)[None, :]
    if splits > 1:
        first_place = (first_part * KV_HEADS + kv_head) * QUERIES + tl.arange(0, QUERIES)
        place = first_place + split * (KV_HEADS * QUERIES)
        tl.store(peaks + place, peak, asking)
        tl.store(totals + place, total, asking)
        tl.store(partial_sums + place[:, None] * VALUE_TILE + column, sums, asking[:, None])
        tl.debug_barrier()
        counter = arrivals + first_part * KV_HEADS + kv_head
        if tl.atomic_add(counter, 1) < splits - 1:
            return
        tl.store(counter, 0)
        peak, total, sums = _merge(
            (peaks, totals, partial_sums), first_place, splits, asking, KV_HEADS, VALUE_TILE
        )

    if sinks is not None:
        total += tl.exp2(tl.minimum(tl.load(sinks + head) * _LOG2_E - peak, 126.0))
    total = tl.where(total == 0, 1.0, total)[:, None]
    result = tl.div_rn(sums, total) if out.dtype.element_ty == tl.float32 else sums * (1 / total)
    target = out + (row * (KV_HEADS * GROUP) + head)[:, None] * V_HEAD_DIM + column
    tl.store(target, result, asking[:, None] & (column < V_HEAD_DIM))


def _tiling(launcher: Launcher, spec: CacheSpec, itemsize: int, short: bool) -> Tiling:
    row_bytes = padded(max(spec.v_head_dim, 0 if spec.latent else spec.head_dim), 16) * itemsize
    # Keys and values come 32 KiB at a time at most, which leaves room for several programs on a processor.
    positions = max(16, min(128 // itemsize, 2**14 // row_bytes))
    if short or row_bytes > 1024:
        # Decode waits on memory, and needs more programs in flight than prefill to hide that.
        return Tiling(_SHORT_TILE, positions, warps=4, stages=3, filling=4, most=16, span=512)
    wide = spec.latent or row_bytes > 512  # the sums alone take half of a thread's registers in a larger tile
    if launcher.capability == 90 and itemsize == 2 and not wide:
        queries, warps = 64, 4 if row_bytes <= 256 else 8
    else:
        # Only those products read straight from shared memory. These need registers for keys and values too.
        queries, warps = 64 if itemsize == 2 and row_bytes <= 256 else 32, 8 if wide else 4
        positions = max(16, positions // 2)
    return Tiling(queries, positions, warps, stages=3, filling=1, most=2, span=_ANY)


def attention(
    launcher: Launcher, query: Tensor, cache: KVCache, batch: Batch, options: AttentionSpec
) -> Tensor:
    query, spec, tables = as_rows(query), cache.spec, as_rows(batch.block_tables)
    rows, heads, sequences = query.shape[0], query.shape[1] // spec.head_dim, batch.lengths.shape[0]
    kv_heads, window = spec.num_kv_heads, min(spec.window or _ANY, _ANY)
    group, value_tile = heads // kv_heads, padded(spec.v_head_dim, 16)
    out = launcher.empty(rows, heads * spec.v_head_dim, dtype=query.dtype)
    # Scores are in base 2.
    scale, cap = options.scale * _LOG2_E.value, options.soft_cap * _LOG2_E.value if options.soft_cap else None

    def launch(tiling: Tiling, fewest_rows: int, most_rows: int, tiles: int) -> None:
        """For the sequences with that many rows, which have at most `tiles` tiles between them."""
        filling, most = (max(1, n * launcher.processors // kv_heads) for n in (tiling.filling, tiling.most))
        splits = min(_MOST_SPLITS.value, cdiv(tables.shape[1] * cache.block_size, tiling.positions))
        places = min(2 * most, tiles * splits) * kv_heads * tiling.queries
        parts = launcher.empty(places), launcher.empty(places), launcher.empty(places, value_tile)
        launcher.launch(
            _attend,
            (min(tiles + most, tiles * splits) * kv_heads,),
            *(query, query.stride(0), cache.data[0], None if spec.latent else cache.data[1]),
            *(dense(batch.query_starts), dense(batch.lengths), tables, tables.stride(0), sequences, rows),
            *(scale, cap, dense(options.sinks), dense(options.relative_bias), options.reach),
            *(window, fewest_rows, most_rows, filling, most, tiling.span),
            *(out, *parts, launcher.arrivals),
            KV_HEADS=kv_heads,
            GROUP=group,
            HEAD_DIM=spec.head_dim,
            V_HEAD_DIM=spec.v_head_dim,
            BLOCK=cache.block_size,
            QUERIES=tiling.queries,
            POSITIONS=tiling.positions,
            KEY_TILE=padded(spec.head_dim - spec.latent * spec.v_head_dim, 16),
            VALUE_TILE=value_tile,
            TALL=tiling.queries > _SHORT_TILE,
            CAUSAL=options.causal,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )

    short = _tiling(launcher, spec, query.itemsize, short=True)
    if batch.one_row_each:
        launch(short, 1, _ANY, rows * cdiv(group, short.queries))
        return out
    tall, few = _tiling(launcher, spec, query.itemsize, short=False), max(1, short.queries // group)
    launch(short, 1, few, min(rows, sequences + 1) * cdiv(group, short.queries))
    if rows > few:
        launch(tall, few + 1, _ANY, rows * group // tall.queries + min(rows // (few + 1), sequences + 1))
    return out
