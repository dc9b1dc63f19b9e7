"""Biases and penalties, in one pass that also widens the logits to fp32."""

import triton
import triton.language as tl
from torch import Tensor

from jumar.backends.cuda.kernels.launcher import Launcher, as_rows, cdiv, padded
from jumar.ops.types import GENERATED, IN_PROMPT, STOP, PenaltyInputs
from jumar.steps import HUGE

_CHUNK = 2048
_IN_PROMPT, _STOP = tl.constexpr(IN_PROMPT), tl.constexpr(STOP)
_GENERATED, _HUGE = tl.constexpr(GENERATED), tl.constexpr(HUGE)


@triton.jit(do_not_specialize=PenaltyInputs._fields[:-1])
def _penalize(
    logits, stride, vocabulary, table, mark_rows, bias_rows, bans_stops, repetition, presence, frequency,
    tokens, recent_starts, recent_counts, out, CHUNK: tl.constexpr,
):  # fmt: skip
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    inside = token < vocabulary
    mark_row, bias_row = tl.load(mark_rows + row).to(tl.int64), tl.load(bias_rows + row).to(tl.int64)
    value = tl.load(logits + row * stride + token, inside, other=0.0).to(tl.float32)
    value += tl.load(table + bias_row * vocabulary + token, inside, other=0.0)
    marks = tl.load(table + mark_row * vocabulary + token, inside, other=0.0).to(tl.int32)
    recent = tokens + tl.load(recent_starts + row)
    for index in range(tl.load(recent_counts + row)):
        marks += tl.where(token == tl.load(recent + index), _GENERATED, 0)

    count, factor = marks // _GENERATED, tl.load(repetition + row)
    finite = tl.abs(value) < float("inf")
    seen = (count > 0) | ((marks & _IN_PROMPT) != 0)
    scaled = tl.minimum(tl.maximum(tl.where(value > 0, value / factor, value * factor), -_HUGE), _HUGE)
    value = tl.where(seen & (factor != 1) & finite, scaled, value)
    amount = tl.load(presence + row) + tl.load(frequency + row) * count.to(tl.float32)
    value = tl.where(count > 0, value - amount, value)
    banned = finite & ((marks & _STOP) != 0) & (tl.load(bans_stops + row) != 0)
    tl.store(out + row * vocabulary + token, tl.where(banned, -float("inf"), value), inside)


def penalize(launcher: Launcher, logits: Tensor, table: Tensor, inputs: PenaltyInputs) -> Tensor:
    logits = as_rows(logits)
    rows, vocabulary = logits.shape
    chunk, out = min(padded(vocabulary, 16), _CHUNK), launcher.empty(rows, vocabulary)
    columns = (column.contiguous() for column in inputs[:-1])
    arguments = logits, logits.stride(0), vocabulary, table, *columns, out
    launcher.launch(_penalize, (rows, cdiv(vocabulary, chunk)), *arguments, CHUNK=chunk, num_warps=8)
    return out
