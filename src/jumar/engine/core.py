"""The engine's loop: plans go from the scheduler to the executor, and results come back as updates."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.config.speculation import SpeculativeConfig
from jumar.engine.grammar_gate import GrammarGate
from jumar.engine.messages import EngineStats, SequenceRequest, SequenceUpdate
from jumar.engine.scheduler import PipelineScheduler, Scheduler
from jumar.engine.speculation import Speculation
from jumar.errors import EngineError
from jumar.executor.executor import Executor
from jumar.steps import StepPlan, StepResult

_OWN_CONTROLS = {"reset_prefix_cache"}


class EngineCore:
    """Runs sequences to their ends. One thread drives it, and calls `step` while `has_work`."""

    def __init__(
        self,
        executor: Executor,
        enable_prefix_caching: bool = True,
        speculation: SpeculativeConfig | None = None,
        longest_chunk: int = 0,
    ) -> None:
        self.capacity = executor.capacity
        self.executor = executor
        load_adapter = partial(executor.control, "load_adapter")
        self.scheduler = (
            PipelineScheduler(
                self.capacity, enable_prefix_caching, longest_chunk, executor.stages, load_adapter
            )
            if executor.stages > 1
            else Scheduler(self.capacity, enable_prefix_caching, longest_chunk, load_adapter)
        )
        self._speculation = speculation and Speculation(speculation, self.scheduler)
        self._gate = GrammarGate(self.capacity.max_num_seqs)
        self.in_flight: deque[tuple[StepPlan, float]] = deque()  # each with the time of its submission
        self._last_result = 0.0
        self._closed = False

    def add(self, request: SequenceRequest) -> None:
        self._check_open()
        constraint = request.sampling.constraint
        if (
            constraint is None
            or constraint.grammar is None
            or not self._gate.holds(request, constraint.grammar)
        ):
            self.scheduler.add(request)

    def abort(self, seq_ids: Iterable[int]) -> None:
        """Drop these sequences; no update follows for them. Unknown and finished ids are ignored."""
        for seq_id in seq_ids:
            self.scheduler.abort(seq_id)
            if self._gate.busy:
                self._gate.forget(seq_id)

    def has_work(self) -> bool:
        return bool(self.in_flight) or self.scheduler.has_work() or self._gate.busy

    def step(self, on_plan: Callable[[StepPlan], object] | None = None) -> list[SequenceUpdate]:
        """Fill the executor's queue, then wait for one result. `on_plan` sees each plan that is submitted.

        After any exception, Ctrl-C included, the engine stays usable, with an empty prefix cache. The caller
        should abort its sequences, since this step's updates may have been lost on their way out.
        """
        self._check_open()
        try:
            self._submit_plans(on_plan)
            if not self.in_flight:
                return []
            plan, submitted = self.in_flight.popleft()
            result = self.executor.collect()
            # A step that was launched behind another has had the device only since that one's result.
            began, self._last_result = max(submitted, self._last_result), perf_counter()
            seconds = self._last_result - began
            self.scheduler.record_time(plan, seconds)
            updates = self.scheduler.fail(result.failures) if result.failures else []
            updates += self.scheduler.update(plan, result)
            if self._gate.busy:
                self._follow_constraints(result, updates)
            if self._speculation:
                self._speculation.update(plan, result, updates, seconds)
            return updates
        except BaseException:
            self.executor.abandon()
            self.in_flight.clear()
            self.scheduler.recover()
            raise

    def stats(self) -> EngineStats:
        stats = self.scheduler.stats()
        if self._gate.busy:
            stats = replace(stats, waiting=stats.waiting + self._gate.holding)
        return replace(stats, drafts=self._speculation.stats()) if self._speculation else stats

    def reset_prefix_cache(self) -> None:
        """Forget every cached block. Running sequences keep theirs."""
        self.scheduler.reset_prefix_cache()

    def control(self, name: str, *args: Any) -> Any:
        """Call a method by its name: one of the core's own, or else that of every worker."""
        self._check_open()
        if name in _OWN_CONTROLS:
            return getattr(self, name)(*args)
        return self.executor.control(name, *args)

    def close(self) -> None:
        self._closed = True
        self.executor.close()

    def _submit_plans(self, on_plan: Callable[[StepPlan], object] | None) -> None:
        while len(self.in_flight) < self.executor.max_in_flight:
            drafting = self.in_flight and self._speculation and self._speculation.drafting
            if drafting and self.executor.stages == 1:  # a pipeline's plans never build on one another
                return
            plan = self.scheduler.schedule()
            if self._gate.busy:
                plan.grammars = self._gate.awaited()
            if not (plan.chunks or plan.released or plan.grammars):
                return
            if self._speculation:
                self._speculation.prepare(plan)
            submitted = perf_counter()
            self.executor.submit(plan)
            self.in_flight.append((plan, submitted))
            if on_plan:
                on_plan(plan)

    def _follow_constraints(self, result: StepResult, updates: list[SequenceUpdate]) -> None:
        for update in updates:
            if update.finish_reason:
                self._gate.forget(update.seq_id)
        for request in self._gate.open(result.grammars):
            self.scheduler.add(request)

    def _check_open(self) -> None:
        if self._closed:
            raise EngineError("The engine is closed; create a new one.")


def make_core(executor: Executor, options: EngineOptions, model: ModelConfig) -> EngineCore:
    # Blocks that nothing will read again would only fill memory.
    reads_cache = model.pooling is None or (model.is_causal and model.pooling.defaults.method == "LAST")
    caching = options.enable_prefix_caching and reads_cache
    return EngineCore(executor, caching, options.speculation, options.long_prefill_token_threshold)
