"""From a step's hidden states to embeddings, class probabilities and rewards.

The graph ends at the hidden states. The rows that matter are then reduced and sent through the task's head on
the device, without a wait, and the host finishes each result once its last chunk has arrived. No stage lets the
chunks or the rest of the batch change the order of a sum, which keeps batch invariance.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jumar.config.pooling import PoolingSpec
from jumar.models.conversions import HEAD
from jumar.models.decoder import CausalLM
from jumar.ops.transfers import Transfers
from jumar.steps import Chunk, Pooled, StepPlan

PendingPools = Callable[[], dict[int, Pooled]]
"""Waits for the device, and gives by seq_id the results that a step completes. Call once, in order of steps."""

_FOLDED = ("MEAN", "WEIGHTED_MEAN", "MAX")


@dataclass(slots=True)
class _PoolingState:
    """One sequence's result in the making."""

    seq_id: int
    tokens: Sequence[int]
    spec: PoolingSpec
    total: Tensor | None = None
    """What its earlier chunks have been folded into."""
    parts: list[Pooled] = field(default_factory=list)


class _Rows(NamedTuple):
    """Some positions of a sequence, and where the step has them."""

    pool: _PoolingState
    span: range
    rows: slice


class Pooler:
    def __init__(self, model: CausalLM, transfers: Transfers) -> None:
        self._ops = model.context.ops
        self._head = model.get_submodule(HEAD)
        self._transfers = transfers
        self._pools: dict[int, _PoolingState] = {}

    def follow(self, plan: StepPlan) -> None:
        """Track the plan's sequences. One that is admitted again starts afresh."""
        for seq_id in plan.released:
            self._pools.pop(seq_id, None)
        for new in plan.admitted:
            if new.sampling.pooling:
                self._pools[new.seq_id] = _PoolingState(new.seq_id, new.tokens, new.sampling.pooling)

    def pool(self, chunks: Sequence[Chunk], hidden: Tensor) -> PendingPools:
        rows: list[int] = []
        folding: list[_Rows] = []
        # Who owns how many rows of the head's input, and whether they are its last. Picked rows come first.
        owners: list[tuple[_PoolingState, int, bool]] = []
        row = 0
        for chunk in chunks:
            pool, end = self._pools[chunk.seq_id], chunk.start + chunk.count
            span = range(max(chunk.start, pool.spec.first_position), end)
            if pool.spec.method not in _FOLDED:
                positions = _picked_positions(pool, span)
                rows += [row + position - chunk.start for position in positions]
                owners.append((pool, len(positions), end == len(pool.tokens)))
            elif span:
                folding.append(_Rows(pool, span, slice(row + span.start - chunk.start, row + chunk.count)))
            row += chunk.count

        ended = [index for index, own in enumerate(folding) if own.span.stop == len(own.pool.tokens)]
        totals = self._fold(folding, hidden[:row]) if folding else hidden
        if not (rows or ended):
            if not any(ends for *_, ends in owners):
                return dict
            rows = [0]  # a dummy row, so that an empty result still has the head's output size
        inputs = [
            self._ops.take_rows(source, self._transfers.upload(np.array(taken, np.int32))).to(hidden.dtype)
            for source, taken in ((hidden, rows), (totals, ended))
            if taken
        ]
        owners += [(folding[index].pool, 1, True) for index in ended]
        download = self._transfers.download_floats(self._head(torch.cat(inputs) if inputs[1:] else inputs[0]))
        return lambda: _share_out(download(), owners)

    def _fold(self, folding: Sequence[_Rows], hidden: Tensor) -> Tensor:
        """A row for each sequence: its mean or its maximum so far. All means take one operator between them."""
        spare = len(folding)  # the total of the rows that no mean wants
        index, weights = np.full(len(hidden), spare, np.int32), np.zeros(len(hidden), np.float32)
        totals = self._transfers.upload(np.zeros((spare + 1, hidden.shape[1]), np.float32))
        for place, (pool, span, rows) in enumerate(folding):
            if pool.spec.method == "MAX":
                peak = hidden[rows].amax(0).float()
                totals[place] = peak if pool.total is None else torch.maximum(pool.total, peak)
            else:
                index[rows], weights[rows] = place, _mean_weights(pool, span)
                if pool.total is not None:
                    totals[place] = pool.total
            pool.total = totals[place] if span.stop < len(pool.tokens) else None
        self._ops.add_rows(totals, self._transfers.upload(index), hidden, self._transfers.upload(weights))
        return totals


def _picked_positions(pool: _PoolingState, span: range) -> Sequence[int]:
    spec = pool.spec
    if not spec.per_token:
        position = spec.first_position if spec.method == "CLS" else len(pool.tokens) - 1
        return [position] if position in span else []
    if spec.step_tag_id is None:
        return span
    return [position for position in span if pool.tokens[position] == spec.step_tag_id]


def _mean_weights(pool: _PoolingState, span: range) -> Any:
    """Each position's share of the whole mean. In a weighted one, position p counts p + 1 times."""
    first, length = pool.spec.first_position, len(pool.tokens)
    if pool.spec.method == "MEAN":
        return 1 / (length - first)
    return np.arange(span.start + 1, span.stop + 1) / ((length - first) * (first + length + 1) / 2)


def _share_out(values: Pooled, owners: Sequence[tuple[_PoolingState, int, bool]]) -> dict[int, Pooled]:
    results, row = {}, 0
    for pool, count, ends in owners:
        pool.parts.append(values[row : row + count])
        row += count
        if ends:
            results[pool.seq_id] = _finish(np.concatenate(pool.parts), pool.spec)
            pool.parts = []
    return results


def _finish(values: Pooled, spec: PoolingSpec) -> Pooled:
    if spec.columns:
        values = values[:, spec.columns]
    values = values[:, : spec.dimensions]
    with np.errstate(all="ignore"):  # what is not finite shows in the result
        if spec.normalize:
            values = values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-12)
        if spec.probabilities and values.shape[1] == 1:
            values = 1 / (1 + np.exp(-values))
        elif spec.probabilities:
            values = np.exp(values - values.max(axis=1, keepdims=True))
            values /= values.sum(axis=1, keepdims=True)
    return np.ascontiguousarray(values if spec.per_token else values[0], np.float32)
