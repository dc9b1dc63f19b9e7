"""A worker that holds some of the layers, between the stage before it and the stage after it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from jumar.errors import EngineError
from jumar.ops.group import Group, PeerLost, Rendezvous
from jumar.ops.link import Link
from jumar.steps import Capacity, StepPlan, StepResult
from jumar.worker.pipeline.relay import Relay
from jumar.worker.pipeline.steps import EarlyStep, LastPoolingStep, LastStep
from jumar.worker.spec import WorkerSpec
from jumar.worker.step import Step
from jumar.worker.survey import MemoryProfile
from jumar.worker.worker import Worker


class StageWorker(Worker):
    """Start-up involves no other stage. Plans come to `execute`, and only the last stage's results count.

    All ranks of a stage have the same hidden states, so each is linked to its counterpart in the next stage.
    """

    def __init__(self, spec: WorkerSpec, rendezvous: Rendezvous | None = None) -> None:
        assert rendezvous
        self._number = rendezvous.rank // spec.options.tensor_parallel_size
        self._stage = spec.stages[self._number]
        self._receives = not self._stage.is_first
        self._failure: Exception | None = None
        super().__init__(spec, rendezvous)

    def _join(self, rendezvous: Rendezvous) -> Group:
        rank, width = rendezvous.rank, self._spec.options.tensor_parallel_size

        def link(sender: int) -> Link:
            return self._backend.link(rendezvous.among([sender, sender + width], f"link {sender}"))

        self._inlet = None if self._stage.is_first else link(rank - width)
        self._outlet = None if self._stage.is_last else link(rank)
        if width == 1:
            return Group()
        first = self._number * width
        return super()._join(rendezvous.among(range(first, first + width), f"stage {self._number}"))

    def _build_step(self, dtype: torch.dtype, group: Group, target: Worker | None) -> Step:
        last = LastPoolingStep if self._spec.model.pooling else LastStep
        model = self._spec.build(self._backend.operators(dtype), dtype, group, self._stage)
        return last(model) if self._stage.is_last else EarlyStep(model)

    def profile_memory(self) -> MemoryProfile:
        survey = super().profile_memory()
        footprint = replace(
            survey.footprint,
            work_per_row=survey.footprint.work_per_row + self._bytes_in_transit_per_row(),
            work_per_sample=survey.footprint.work_per_sample * self._stage.is_last,
        )
        return replace(survey, footprint=footprint, modules=frozenset(self._step.modules))

    def measure(self, graph_rows: int) -> int:
        in_transit = self._capacity.max_num_batched_tokens * self._bytes_in_transit_per_row()
        return super().measure(graph_rows) + in_transit

    def _bytes_in_transit_per_row(self) -> int:
        pairs = 1 if self._stage.is_last else 1 + len(self._spec.stages)
        return 2 * pairs * self._step.model.hidden_size * self._step.ops.activation_dtype.itemsize

    def _prepare_to_run(self, capacity: Capacity) -> None:
        if self._stage.is_last:
            super()._prepare_to_run(capacity)
        else:
            self._relay = Relay(self._dispatcher, self._image_feed())

    def _run_alone(self, plan: StepPlan) -> object:
        return super()._run_alone(plan) if self._stage.is_last else self._relay.run(plan)

    def execute(self, plan: StepPlan) -> StepResult:
        """After one failure every plan fails, or the next stage would take one plan's rows for another's."""
        if not self._failure:
            try:
                return self._pass_on(plan)
            except Exception as error:
                own = type(error) is EngineError  # these number the ranks within the stage
                self._failure = EngineError(f"In pipeline stage {self._number}: {error}") if own else error
        raise self._failure

    def _pass_on(self, plan: StepPlan) -> StepResult:
        rows = sum([chunk.count for chunk in plan.chunks])
        if self._inlet and rows:
            with self._depending_on(self._number - 1):
                self._inlet.receive([buffer[:rows] for buffer in self._dispatcher.buffers.received])
        if not self._outlet:
            return super().execute(plan)
        with torch.no_grad(), self._memory_for_a_step():
            if outputs := self._relay.run(plan):
                assert outputs.residual is not None
                with self._depending_on(self._number + 1):
                    # No more plans are in flight than there are stages, so this never waits for the next one.
                    self._outlet.send(
                        [outputs.hidden[:rows], outputs.residual[:rows]], len(self._spec.stages)
                    )
        return StepResult([])

    @contextmanager
    def _depending_on(self, stage: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if self._backend.is_out_of_memory(error) or self._backend.recognize(error):
                raise
            raise PeerLost(f"Pipeline stage {stage} died or hangs: {error}") from None
