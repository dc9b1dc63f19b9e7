"""The causal convolution, the gated delta rule, and the product with a gate. All compute in fp32."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from jumar.backends.cuda.kernels.launcher import Launcher, as_rows, cdiv, dense, padded, row_tile
from jumar.backends.cuda.kernels.rowwise import tile_grid, tile_of, weighted
from jumar.ops.batch import Batch
from jumar.ops.recurrent import L2_EPS, Convolution, DeltaRule, count_key_heads, slots_of

_STATE_VALUES = 4096
"""How much of a head's matrix one program keeps in registers."""


@triton.jit
def _times_sigmoid(x, gate):
    return tl.div_rn(x, 1 + libdevice.exp(-gate))


@triton.jit(do_not_specialize=["rows"])
def _mul(
    x, x_stride, y, y_stride, y_step, out, rows, width,
    SIGMOID: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, mask = tile_of(rows, width, ROWS, COLUMNS)
    values = tl.load(x + row * x_stride + column, mask, other=0.0).to(tl.float32)
    factors = tl.load(y + row * y_stride + column * y_step, mask, other=0.0).to(tl.float32)
    tl.store(
        out + row * width + column, _times_sigmoid(values, factors) if SIGMOID else values * factors, mask
    )


def mul(launcher: Launcher, x: Tensor, y: Tensor, sigmoid: bool) -> Tensor:
    x, y, out = as_rows(x), as_rows(y), launcher.empty(*x.shape, dtype=x.dtype)
    (rows, width), tile = x.shape, row_tile(x.shape[1], 1024)
    arguments = x, x.stride(0), y, y.stride(0), int(y.shape[1] > 1), out, rows, width
    launcher.launch(_mul, tile_grid(rows, width, tile), *arguments, SIGMOID=sigmoid, **tile)
    return out


@triton.jit(do_not_specialize=["starts", "sequences", "halvings", "reads", "writes", "rows"])
def _causal_conv(
    x, stride, starts, sequences, halvings, reads, writes, state, weight, bias, out, rows, width,
    TAPS: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, mask = tile_of(rows, width, ROWS, COLUMNS)
    # A binary search for the last sequence that starts at or before the row. Padding rows find `sequences`.
    sequence = tl.zeros((ROWS, 1), tl.int32)
    for step in range(halvings):
        probe = tl.minimum(sequence + (1 << (halvings - 1 - step)), sequences)
        sequence = tl.where(tl.load(starts + probe) <= row, probe, sequence)
    live = sequence < sequences
    offset = row - tl.load(starts + sequence)
    read = tl.load(reads + sequence, live, other=-1).to(tl.int64)
    write = tl.load(writes + row, live, other=-1).to(tl.int64)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tap in tl.static_range(TAPS):
        place = offset + tap  # among the stored inputs, followed by the rows
        new = tl.load(
            x + (row + (tap + 1 - TAPS)) * stride + column, mask & live & (place >= TAPS - 1), other=0.0
        )
        stored = mask & (read >= 0) & (place < TAPS - 1)
        inputs = new.to(tl.float32) + tl.load(
            state + (read * (TAPS - 1) + place) * width + column, stored, other=0.0
        )
        total += inputs * tl.load(weight + tap * width + column, column < width, other=0.0)
        if tap > 0:
            tl.store(state + (write * (TAPS - 1) + (tap - 1)) * width + column, inputs, mask & (write >= 0))
    if bias is not None:
        total += tl.load(bias + column, column < width, other=0.0)
    if SILU:
        total = _times_sigmoid(total, total)
    tl.store(out + row * width + column, tl.where(live, total, 0.0), mask)


def causal_conv(launcher: Launcher, x: Tensor, conv: Convolution, state: Tensor, batch: Batch) -> Tensor:
    x, out, (reads, writes) = as_rows(x), launcher.empty(*x.shape, dtype=x.dtype), slots_of(batch)
    (rows, width), tile = x.shape, row_tile(x.shape[1], 1024)
    launcher.launch(
        _causal_conv,
        tile_grid(rows, width, tile),
        *(x, x.stride(0), batch.query_starts, len(reads), len(reads).bit_length(), reads, writes, state),
        *(dense(conv.weight), dense(conv.bias), out, rows, width),
        TAPS=len(conv.weight),
        SILU=conv.silu,
        **tile,
    )
    return out


@triton.jit
def _load_token(query, key, value, b, a, write, in_key, in_value, wanted):
    return (
        tl.load(query, in_key & wanted, other=0.0).to(tl.float32),
        tl.load(key, in_key & wanted, other=0.0).to(tl.float32),
        tl.load(value, in_value & wanted, other=0.0).to(tl.float32),
        tl.load(b, wanted, other=0.0).to(tl.float32),
        tl.load(a, wanted, other=0.0).to(tl.float32),
        tl.load(write, wanted, other=-1).to(tl.int64),
    )


@triton.jit(do_not_specialize=["starts", "reads", "writes"])
def _delta_scan(
    qkv, stride, ba, ba_stride, starts, reads, writes, state, key_heads, rates, dt_biases, out,
    l2_eps, scale, keys_width, heads, key_dim, value_dim, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes some columns of one head's matrix through all of one sequence's rows."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if start < end:
        i, column = tl.arange(0, KEYS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
        in_key, in_value = i < key_dim, column < value_dim
        entries = state + (head * key_dim + i[:, None]) * value_dim + column[None, :]
        inside, slot_values = in_key[:, None] & in_value[None, :], heads * key_dim * value_dim
        read = tl.load(reads + sequence).to(tl.int64)
        matrix = tl.load(entries + read * slot_values, inside & (read >= 0), other=0.0)
        rate, dt_bias = tl.load(rates + head), tl.load(dt_biases + head)

        first = start.to(tl.int64)
        queries = qkv + first * stride + tl.load(key_heads + head) * key_dim + i
        values = qkv + first * stride + 2 * keys_width + head * value_dim + column
        gates, results = ba + first * ba_stride + head, out + (first * heads + head) * value_dim + column
        query, key, value, b, a, write = _load_token(
            queries,
            queries + keys_width,
            values,
            gates,
            gates + heads,
            writes + start,
            in_key,
            in_value,
            start < end,
        )
        for row in range(start + 1, end + 1):
            # Each token waits for the last, so the next one's inputs are asked for a token ahead.
            queries, values, gates = queries + stride, values + stride, gates + ba_stride
            next_query, next_key, next_value, next_b, next_a, next_write = _load_token(
                queries,
                queries + keys_width,
                values,
                gates,
                gates + heads,
                writes + row,
                in_key,
                in_value,
                row < end,
            )
            key *= tl.rsqrt(tl.sum(key * key, 0) + l2_eps)
            query *= tl.rsqrt(tl.sum(query * query, 0) + l2_eps) * scale
            a += dt_bias
            matrix *= libdevice.exp(rate * (tl.maximum(a, 0.0) + libdevice.log1p(libdevice.exp(-tl.abs(a)))))
            delta = (value - tl.sum(matrix * key[:, None], 0)) / (1 + libdevice.exp(-b))
            matrix += key[:, None] * delta[None, :]
            tl.store(results, tl.sum(matrix * query[:, None], 0), in_value)
            if write >= 0:
                tl.store(entries + write * slot_values, matrix, inside)
            results += heads * value_dim
            query, key, value, b, a, write = next_query, next_key, next_value, next_b, next_a, next_write


@triton.jit(do_not_specialize=["live_rows", "rows"])
def _gated_norm(
    x, z, z_stride, live_rows, weight, bias, eps, out, rows, heads, width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Here a row is one head of a token."""
    row, column, mask = tile_of(rows, width, ROWS, COLUMNS)
    live = mask & (row // heads < tl.load(live_rows))
    values = tl.load(x + row * width + column, live, other=0.0)
    gates = tl.load(z + row // heads * z_stride + row % heads * width + column, live, other=0.0).to(
        tl.float32
    )
    values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + eps)
    values = weighted(values, weight, bias, column, column < width) * _times_sigmoid(gates, gates)
    tl.store(out + row * width + column, tl.where(live, values, 0.0), mask)


def delta_rule(
    launcher: Launcher, qkv: Tensor, z: Tensor, ba: Tensor, rule: DeltaRule, state: Tensor, batch: Batch
) -> Tensor:
    qkv, z, ba, (reads, writes) = as_rows(qkv), as_rows(z), as_rows(ba), slots_of(batch)
    heads, key_dim, value_dim = state.shape[1:]
    raw, out = launcher.empty(*z.shape), launcher.empty(*z.shape, dtype=qkv.dtype)
    columns = min(padded(value_dim), max(1, _STATE_VALUES // padded(key_dim)))
    launcher.launch(
        _delta_scan,
        (len(reads), heads, cdiv(value_dim, columns)),
        *(qkv, qkv.stride(0), ba, ba.stride(0), batch.query_starts, reads, writes, state),
        *(rule.key_heads, rule.rate, rule.dt_bias, raw, L2_EPS, key_dim**-0.5),
        *(count_key_heads(qkv, state) * key_dim, heads, key_dim, value_dim),
        KEYS=padded(key_dim),
        COLUMNS=columns,
        num_warps=4,
    )
    rows, tile = len(z) * heads, row_tile(value_dim)
    launcher.launch(
        _gated_norm,
        tile_grid(rows, value_dim, tile),
        *(raw, z, z.stride(0), batch.query_starts[-1:], dense(rule.norm.weight), dense(rule.norm.bias)),
        *(float(rule.norm.eps), out, rows, heads, value_dim),
        **tile,
    )
    return out
