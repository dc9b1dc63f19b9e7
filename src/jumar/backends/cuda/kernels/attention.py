"""Paged attention with an online softmax, on tensor cores: one kernel for prefill, decode and mixed batches.

The queries that read one KV head of a sequence, row by row and within a row by head, are cut into tiles, so keys
and values are fetched once for a whole group. The grid has room for any division of the rows among the sequences,
and each program finds its own. Where the tiles are too few to fill the GPU, each one's context is split among
several programs, and a second kernel merges their parts.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from jumar.backends.cuda.kernels.launcher import Launcher, as_rows, cdiv, dense, padded
from jumar.ops.batch import Batch
from jumar.ops.types import KVCache

_MOST_SPLITS = 32
_NO_WINDOW = 2**30
_LOWEST = tl.constexpr(-1e30)  # finite, so that a row that has seen nothing yet gives no NaN


@triton.jit
def _first_tile(sequence, first_row, GROUP: tl.constexpr, QUERIES: tl.constexpr, ONE_ROW: tl.constexpr):
    """Leaves each earlier sequence enough tiles, however its rows fall."""
    return (
        first_row * ((GROUP + QUERIES - 1) // QUERIES) if ONE_ROW else first_row * GROUP // QUERIES + sequence
    )


@triton.jit
def _normalized(sums, total, out):
    total = tl.where(total == 0, 1.0, total)
    return tl.div_rn(sums, total) if out.dtype.element_ty == tl.float32 else sums * (1 / total)


@triton.jit(do_not_specialize=["starts", "lengths", "tables", "table_stride", "sequences", "rows", "window"])
def _attend(
    query, query_stride, keys, values, starts, lengths, tables, table_stride, sequences, rows, scale, window,
    out, parts, peaks, totals,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, V_HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr, ONE_ROW: tl.constexpr,
    QUERIES: tl.constexpr, POSITIONS: tl.constexpr, KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr,
):  # fmt: skip
    tile, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)

    # The padding rows count as one more sequence, with nothing to see.
    sequence = tl.full([], 0, tl.int32)
    for base in range(1, sequences + 1, 256):
        later = base + tl.arange(0, 256)
        first_rows = tl.load(starts + later, later <= sequences, other=0)
        begun = (later <= sequences) & (_first_tile(later, first_rows, GROUP, QUERIES, ONE_ROW) <= tile)
        sequence += tl.sum(begun.to(tl.int32), 0)
    first_row = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1, sequence < sequences, other=rows) - first_row
    length = tl.load(lengths + sequence, sequence < sequences, other=0)
    first_query = (tile - _first_tile(sequence, first_row, GROUP, QUERIES, ONE_ROW)) * QUERIES
    if first_query >= count * GROUP:
        return

    index = first_query + tl.arange(0, QUERIES)
    asking = index < count * GROUP
    row, head = (first_row + index // GROUP).to(tl.int64), kv_head * GROUP + index % GROUP
    own_position = length - count + index // GROUP
    key_column, value_column = tl.arange(0, KEY_TILE)[None, :], tl.arange(0, VALUE_TILE)[None, :]
    q = tl.load(
        query + (row * query_stride + head * HEAD_DIM)[:, None] + key_column,
        asking[:, None] & (key_column < HEAD_DIM),
        other=0.0,
    )

    # Nothing outside [begin, end) is loaded, as a free slot may hold NaN.
    begin = tl.maximum(length - count + first_query // GROUP - window + 1, 0)
    end = tl.maximum(tl.minimum(length - count + (first_query + QUERIES - 1) // GROUP + 1, length), begin)
    share = tl.cdiv(end - begin, splits * POSITIONS) * POSITIONS
    begin += split * share
    end = tl.minimum(end, begin + share)

    table = tables + sequence.to(tl.int64) * table_stride
    peak = tl.full([QUERIES], _LOWEST, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    sums = tl.zeros([QUERIES, VALUE_TILE], tl.float32)
    for start in range(begin, end, POSITIONS):
        position = start + tl.arange(0, POSITIONS)
        cached = position < end
        block = tl.load(table + position // BLOCK, cached, other=0).to(tl.int64)
        record = ((block * BLOCK + position % BLOCK) * KV_HEADS + kv_head)[:, None]
        k = tl.load(
            keys + record * HEAD_DIM + key_column, cached[:, None] & (key_column < HEAD_DIM), other=0.0
        )
        v = tl.load(
            values + record * V_HEAD_DIM + value_column,
            cached[:, None] & (value_column < V_HEAD_DIM),
            other=0.0,
        )
        scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee") * scale
        # A position after the query's own wraps round to a great distance. Only the last split can pass `end`.
        distance = (own_position[:, None] - position[None, :]).to(tl.uint32, bitcast=True)
        scores = tl.where(distance < window, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        sums = tl.dot(weights.to(q.dtype), v.to(q.dtype), sums * decay[:, None], input_precision="ieee")
        peak = new_peak

    place, mask = row * (KV_HEADS * GROUP) + head, asking[:, None] & (value_column < V_HEAD_DIM)
    if splits == 1:
        tl.store(
            out + place[:, None] * V_HEAD_DIM + value_column, _normalized(sums, total[:, None], out), mask
        )
    else:
        part = place * splits + split
        tl.store(parts + part[:, None] * V_HEAD_DIM + value_column, sums, mask)
        tl.store(peaks + part, peak, asking)
        tl.store(totals + part, total, asking)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts, peaks, totals, splits, out, V_HEAD_DIM: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr
):
    place = tl.program_id(0).to(tl.int64)
    split, column = tl.arange(0, SPLITS), tl.arange(0, COLUMNS)
    part, used = place * splits + split, split < splits
    peak = tl.load(peaks + part, used, other=_LOWEST)
    total = tl.load(totals + part, used, other=0.0)
    sums = tl.load(
        parts + part[:, None] * V_HEAD_DIM + column[None, :], used[:, None] & (column < V_HEAD_DIM), other=0.0
    )
    weight = tl.exp2(peak - tl.max(peak, 0))
    merged = _normalized(tl.sum(sums * weight[:, None], 0), tl.sum(total * weight, 0), out)
    tl.store(out + place * V_HEAD_DIM + column, merged, column < V_HEAD_DIM)


def attention(launcher: Launcher, query: Tensor, cache: KVCache, batch: Batch, scale: float) -> Tensor:
    query, spec, tables = as_rows(query), cache.spec, as_rows(batch.block_tables)
    rows, heads, sequences = query.shape[0], query.shape[1] // spec.head_dim, batch.lengths.shape[0]
    group, window = heads // spec.num_kv_heads, min(spec.window or _NO_WINDOW, _NO_WINDOW)
    key_tile, value_tile = padded(spec.head_dim, 16), padded(spec.v_head_dim, 16)
    # Keys and values come 32 KiB at a time at most, which leaves room for several programs on a processor.
    positions = min(64, padded(2**15 // (2 * max(key_tile, value_tile) * query.itemsize), 16))

    # Decode waits on memory, and needs more programs in flight than prefill to hide that.
    if batch.one_row_each:
        queries = 16
        tiles = rows * cdiv(group, queries)
        splits = cdiv(4 * launcher.processors, max(1, tiles * spec.num_kv_heads))
    else:
        if launcher.capability == 90 and query.itemsize == 2:
            queries = 64
        else:
            # Only those products read straight from shared memory. These need registers for keys and values too.
            queries = 64 if query.itemsize == 2 and value_tile <= 128 else 32
            positions = max(16, positions // 2)
        tiles = rows * group // queries + sequences + 1
        splits = launcher.processors // max(1, cdiv(rows * group, queries) * spec.num_kv_heads)
    longest = min(tables.shape[1] * cache.block_size, window + queries)
    splits = max(1, min(splits, _MOST_SPLITS, cdiv(longest, positions)))

    out = launcher.empty(rows, heads * spec.v_head_dim, dtype=query.dtype)
    count = rows * heads * splits if splits > 1 else 1
    parts = launcher.empty(count, spec.v_head_dim), launcher.empty(count), launcher.empty(count)
    launcher.launch(
        _attend,
        (tiles * spec.num_kv_heads, splits),
        *(query, query.stride(0), *cache.data, dense(batch.query_starts), dense(batch.lengths)),
        *(tables, tables.stride(0), sequences, rows, scale * math.log2(math.e), window, out, *parts),
        KV_HEADS=spec.num_kv_heads,
        GROUP=group,
        HEAD_DIM=spec.head_dim,
        V_HEAD_DIM=spec.v_head_dim,
        BLOCK=cache.block_size,
        ONE_ROW=batch.one_row_each,
        QUERIES=queries,
        POSITIONS=positions,
        KEY_TILE=key_tile,
        VALUE_TILE=value_tile,
        num_warps=4,
        num_stages=3,
    )
    if splits > 1:
        constants = {"V_HEAD_DIM": spec.v_head_dim, "SPLITS": _MOST_SPLITS, "COLUMNS": value_tile}
        launcher.launch(_merge, (rows * heads,), *parts, splits, out, **constants)
    return out
