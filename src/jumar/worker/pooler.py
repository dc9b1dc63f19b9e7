"""From a step's hidden states to embeddings, class probabilities and rewards.

The graph ends at the hidden states. The rows that matter are then reduced and sent through the task's head on
the device, without a wait, and the host finishes each result once its last chunk has arrived. No stage lets the
chunks or the rest of the batch change the order of a sum, which keeps batch invariance.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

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

_LANES = 64
_FOLDED = ("MEAN", "WEIGHTED_MEAN", "MAX")


@dataclass(slots=True)
class _PoolingState:
    """One sequence's result in the making."""

    seq_id: int
    tokens: Sequence[int]
    spec: PoolingSpec
    lanes: Tensor | None = None
    """Position p is folded into row p % _LANES, so each row meets its positions in order however they come."""
    parts: list[Pooled] = field(default_factory=list)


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
        folded: list[Tensor] = []
        # Who owns how many rows of the head's input, and whether they are its last. Picked rows come first.
        picked_for: list[tuple[_PoolingState, int, bool]] = []
        folded_for: list[tuple[_PoolingState, int, bool]] = []
        row = 0
        for chunk in chunks:
            pool = self._pools[chunk.seq_id]
            ends = chunk.start + chunk.count == len(pool.tokens)
            if pool.spec.method in _FOLDED:
                lanes = self._fold(pool, chunk.start, hidden[row : row + chunk.count])
                if ends:
                    folded.append(_reduce(lanes, pool).to(hidden.dtype))
                    folded_for.append((pool, 1, True))
                    pool.lanes = None
            else:
                positions = _picked_positions(pool, range(chunk.start, chunk.start + chunk.count))
                rows += [row + position - chunk.start for position in positions]
                picked_for.append((pool, len(positions), ends))
            row += chunk.count

        if not (rows or folded):
            if not any(ends for *_, ends in picked_for):
                return dict
            rows = [0]  # a dummy row, so that an empty result still has the head's output size
        inputs = [torch.stack(folded)] if folded else []
        if rows:
            inputs.insert(0, self._ops.take_rows(hidden, self._transfers.upload(np.array(rows, np.int32))))
        download = self._transfers.download_floats(self._head(torch.cat(inputs) if inputs[1:] else inputs[0]))
        return lambda: _share_out(download(), picked_for + folded_for)

    def _fold(self, pool: _PoolingState, start: int, rows: Tensor) -> Tensor:
        method = pool.spec.method
        if pool.lanes is None:
            shape = min(_LANES, len(pool.tokens)), rows.shape[1]
            pool.lanes = rows.new_full(shape, -torch.inf if method == "MAX" else 0, dtype=torch.float32)
        rows = rows.float()
        if method == "WEIGHTED_MEAN":
            weights = np.arange(start + 1, start + 1 + len(rows), dtype=np.float32)
            rows = rows * self._transfers.upload(weights).unsqueeze(1)
        done = 0
        while done < len(rows):
            first = (start + done) % _LANES
            part = rows[done : done + _LANES - first]
            lanes = pool.lanes[first : first + len(part)]
            if method == "MAX":
                lanes.copy_(torch.maximum(lanes, part))
            else:
                lanes.add_(part)
            done += len(part)
        return pool.lanes


def _picked_positions(pool: _PoolingState, span: range) -> Sequence[int]:
    spec = pool.spec
    if not spec.per_token:
        position = 0 if spec.method == "CLS" else len(pool.tokens) - 1
        return [position] if position in span else []
    if spec.step_tag_id is None:
        return span
    return [position for position in span if pool.tokens[position] == spec.step_tag_id]


def _reduce(lanes: Tensor, pool: _PoolingState) -> Tensor:
    if pool.spec.method == "MAX":
        return lanes.amax(0)
    count = len(pool.tokens)
    total = lanes.cumsum(0)[-1]  # the order of `sum` depends on the number of threads
    return total / (count if pool.spec.method == "MEAN" else count * (count + 1) / 2)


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
