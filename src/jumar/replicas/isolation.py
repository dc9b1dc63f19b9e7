"""Runs suspects alone, to find which one crashes a replica. It announces each first, as a dead process cannot."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from jumar.executor.executor import Executor
from jumar.replicas.channel import Add, Admitted, Alone
from jumar.steps import Chunk, StepPlan, StepResult


class IsolatingExecutor(Executor):
    """A plan with suspects is run in parts, one for each. The scheduler sees only the plan and its result."""

    def __init__(self, executor: Executor, announce: Callable[[Admitted | Alone], None]) -> None:
        self.capacity = executor.capacity
        self.max_in_flight = executor.max_in_flight
        self.stages = executor.stages
        self._executor = executor
        self._announce = announce
        self._suspects: dict[int, range] = {}  # the positions to run alone
        self._uncollected = 0
        self._results: deque[StepResult] = deque()

    def note(self, command: Add) -> None:
        """Remember which positions of the command's suspects must run alone."""
        for request in command.sequences if command.suspects else ():
            if (first := command.suspects.get(request.seq_id)) is not None:
                # Where steps overlap, the fatal one may have run a token that was never delivered.
                steps = self.max_in_flight if self.stages == 1 else 1
                end = len(request.prompt) + len(request.generated) - 1 + steps
                self._suspects[request.seq_id] = range(first, end)

    def forget(self, seq_ids: Iterable[int]) -> None:
        for seq_id in seq_ids if self._suspects else ():
            self._suspects.pop(seq_id, None)

    def submit(self, plan: StepPlan) -> None:
        if plan.admitted:
            self._announce(Admitted([admission.seq_id for admission in plan.admitted], time.monotonic()))
        shared, solo_plans = self._divide(plan) if self._suspects else (plan, {})
        if not solo_plans:
            self._executor.submit(plan)
            self._uncollected += 1
            return
        while self._uncollected:
            self._results.append(self._collect())
        parts = [(shared, self._run(shared))] if shared != StepPlan() else []
        for seq_id, solo in solo_plans.items():
            self._announce(Alone(seq_id))
            parts.append((solo, self._run(solo)))
        self._announce(Alone(None))
        self._results.append(_joined(plan, parts))

    def collect(self) -> StepResult:
        return self._results.popleft() if self._results else self._collect()

    def abandon(self) -> None:
        self._uncollected = 0
        self._results.clear()
        self._executor.abandon()

    def control(self, name: str, *args: Any) -> Any:
        return self._executor.control(name, *args)

    def close(self) -> None:
        self._executor.close()

    def _collect(self) -> StepResult:
        self._uncollected -= 1
        return self._executor.collect()

    def _run(self, plan: StepPlan) -> StepResult:
        self._executor.submit(plan)
        return self._executor.collect()

    def _divide(self, plan: StepPlan) -> tuple[StepPlan, dict[int, StepPlan]]:
        """A plan of the positions that are not suspect, and by seq_id the plans that must then run alone."""
        shared: dict[int, Chunk] = {}
        solo_plans: dict[int, StepPlan] = {}
        for chunk in plan.chunks:
            seq_id, suspect = chunk.seq_id, self._suspects.get(chunk.seq_id, range(0))
            if chunk.start >= suspect.stop:
                self._suspects.pop(seq_id, None)
                shared[seq_id] = chunk
            elif (sound := suspect.start - chunk.start) >= chunk.count:
                shared[seq_id] = chunk
            elif (
                sound >= self.capacity.least_chunk and not self.capacity.num_states
            ):  # a cut would need a state slot of its own
                shared[seq_id] = replace(chunk, count=sound, samples=0, draft=(), num_draft_tokens=0)
                rest = replace(
                    chunk, start=suspect.start, count=chunk.count - sound, new_blocks=(), new_tokens=()
                )
                solo_plans[seq_id] = StepPlan([rest])
            else:
                solo_plans[seq_id] = StepPlan([chunk], [new for new in plan.admitted if new.seq_id == seq_id])
        admitted = [new for new in plan.admitted if new.seq_id in shared]
        return replace(plan, chunks=list(shared.values()), admitted=admitted), solo_plans


def _joined(plan: StepPlan, parts: list[tuple[StepPlan, StepResult]]) -> StepResult:
    whole = StepResult([])
    sampled: dict[int, list[int]] = {}
    for part, result in parts:
        sampled.update(zip((chunk.seq_id for chunk in part.chunks), result.tokens, strict=True))
        whole.scores |= result.scores
        whole.prompt_scores |= result.prompt_scores
        whole.pooled |= result.pooled
        whole.drafts |= result.drafts
        whole.failures |= result.failures
        whole.drafting_seconds += result.drafting_seconds
        whole.grammars = whole.grammars or result.grammars
    whole.tokens = [sampled[chunk.seq_id] for chunk in plan.chunks]
    return whole
