"""The definitions of the recurrent operators: a causal convolution, and the gated delta rule.

Each takes a `state`, fp32 [slots, ...], which it reads and writes where `batch.states` says. Every shape is fixed
and nothing is read on the host, so a graph can hold them.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from jumar.ops.batch import Batch, StateSlots
from jumar.ops.types import Norm

L2_EPS = 1e-6
_STATES_AT_ONCE = 32


class Convolution(NamedTuple):
    """A causal depthwise convolution. Its state is a sequence's last inputs, [taps - 1, channels]."""

    weight: Tensor  # fp32 [taps, channels]; the last tap takes the row's own input
    bias: Tensor | None  # fp32 [channels]
    silu: bool


class DeltaRule(NamedTuple):
    """The gated delta rule. Its state is a matrix S for each value head, [heads, key_dim, value_dim].

    With q and k of unit length, beta = sigmoid(b) and g = rate * softplus(a + dt_bias), each token does
    S = exp(g) S, then S += outer(k, beta (v - S'k)), and gives norm(S'q / sqrt(key_dim)) * silu(z).
    """

    key_heads: Tensor  # int32 [heads]: whose query and key each value head takes
    rate: Tensor  # fp32 [heads]: -exp(A_log)
    dt_bias: Tensor  # fp32 [heads]
    norm: Norm


def slots_of(batch: Batch) -> StateSlots:
    if batch.states is None:
        raise ValueError("A recurrent operator needs a batch with state slots.")
    return batch.states


def count_key_heads(qkv: Tensor, state: Tensor) -> int:
    heads, key_dim, value_dim = state.shape[1:]
    count, rest = divmod(qkv.shape[1] - heads * value_dim, 2 * key_dim)
    if rest or count < 1:
        raise ValueError(f"Rows of {qkv.shape[1]} do not fit a state of shape {tuple(state.shape)}.")
    return count


def _locate(batch: Batch, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: its sequence, how many rows of that come before it, and whether it is padding."""
    starts = batch.query_starts
    row = torch.arange(rows, dtype=torch.int32, device=starts.device)
    sequence = (row[:, None] >= starts).int().sum(-1, dtype=torch.int32).clamp(max=len(starts) - 1) - 1
    return sequence, row - starts.index_select(0, sequence), row >= starts[-1:]


def _choose(mask: Tensor, chosen: Tensor, others: Tensor) -> Tensor:
    return torch.where(mask.view(-1, *[1] * (chosen.dim() - 1)), chosen, others)


def _read(state: Tensor, slots: Tensor) -> Tensor:
    values = state.index_select(0, slots.clamp(min=0))
    return values.masked_fill((slots < 0).view(-1, *[1] * (state.dim() - 1)), 0)


def _write(state: Tensor, slots: Tensor, values: Tensor) -> None:
    """A row with no slot repeats the write of one that has. If none has, all give slot 0 what it holds."""
    row = torch.arange(len(slots), dtype=torch.int32, device=slots.device)
    source = torch.where(slots >= 0, row, row.masked_fill(slots < 0, 0).amax(0, keepdim=True))
    slots = slots.index_select(0, source)
    state.index_copy_(
        0, slots.clamp(min=0).long(), _choose(slots >= 0, values.index_select(0, source), state[:1])
    )


def causal_conv(x: Tensor, conv: Convolution, state: Tensor, batch: Batch) -> Tensor:
    (reads, writes), kept = slots_of(batch), len(conv.weight) - 1
    sequence, offset, padding = _locate(batch, len(x))
    inputs = torch.cat([_read(state, reads).flatten(0, 1), x.float()])
    # [rows, taps]: a place among the sequence's stored inputs, followed by its rows.
    place = offset[:, None] + torch.arange(kept + 1, dtype=torch.int32, device=x.device)
    first_row = batch.query_starts.index_select(0, sequence) + (len(reads) - 1) * kept
    index = place + torch.where(place < kept, (sequence * kept)[:, None], first_row[:, None])
    windows = inputs.index_select(0, index.flatten()).unflatten(0, index.shape)
    _write(state, writes, windows[:, 1:])
    out = (windows * conv.weight).sum(1)
    out = out if conv.bias is None else out + conv.bias
    return (F.silu(out) if conv.silu else out).masked_fill(padding[:, None], 0).to(x.dtype)


def _update(matrices: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    matrices = matrices * decay
    return matrices + key * (beta * (value - (matrices * key).sum(-2, keepdim=True)))


def delta_rule(qkv: Tensor, z: Tensor, ba: Tensor, rule: DeltaRule, state: Tensor, batch: Batch) -> Tensor:
    (reads, writes), (heads, key_dim, value_dim) = slots_of(batch), state.shape[1:]
    sequence, offset, padding = _locate(batch, len(qkv))
    *parts, value = qkv.float().split([count_key_heads(qkv, state) * key_dim] * 2 + [heads * value_dim], -1)

    def unit(x: Tensor) -> Tensor:
        x = x.unflatten(-1, (-1, key_dim, 1)).index_select(1, rule.key_heads)
        return x * torch.rsqrt((x * x).sum(-2, keepdim=True) + L2_EPS)

    query, key = map(unit, parts)
    b, a = ba.float().chunk(2, -1)
    a = a + rule.dt_bias
    softplus = a.clamp(min=0) + torch.log1p(torch.exp(-a.abs()))
    gates = torch.exp(rule.rate * softplus)[..., None, None], b.sigmoid()[..., None, None]
    inputs = key, value.unflatten(-1, (heads, 1, value_dim)), *gates

    reads, begins, results, carried = reads.index_select(0, sequence), offset == 0, [], state[:1]
    for first in range(0, len(qkv), _STATES_AT_ONCE):
        rows = slice(first, first + _STATES_AT_ONCE)
        matrices, own = _read(state, reads[rows]), [x[rows] for x in inputs]
        if batch.one_row_each:
            matrices = _update(matrices, *own)
        else:
            each = []
            for fresh, stored, *token in zip(
                *(x.split(1) for x in (begins[rows], matrices, *own)), strict=True
            ):
                each.append(carried := _update(_choose(fresh, stored, carried), *token))
            matrices = torch.cat(each)
        _write(state, writes[rows], matrices)
        results.append((matrices * query[rows]).sum(-2))

    out = torch.cat(results) * key_dim**-0.5
    out = out * torch.rsqrt(out.square().mean(-1, keepdim=True) + rule.norm.eps) * rule.norm.weight
    out = out if rule.norm.bias is None else out + rule.norm.bias
    return (out.flatten(1) * F.silu(z.float())).masked_fill(padding[:, None], 0).to(qkv.dtype)
