"""Sends each batch to the smallest graph that serves it, or runs it eagerly."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from jumar.config.graphs import GraphKind
from jumar.errors import GraphError
from jumar.graph_reports import Fallback, graph_report
from jumar.graphs.guard import Guard
from jumar.graphs.plan import GraphKey, GraphPlan
from jumar.graphs.recorder import Graph, PieceChanged
from jumar.logs import log
from jumar.worker.buffers import Carried, Draw, InputBuffers, Segment, StepInputs
from jumar.worker.step import Step, StepOutputs


class Captured(NamedTuple):
    graph: Graph
    inputs: StepInputs
    held: Sequence[Tensor] = ()
    """The model's tensors as they were at capture. The graph has only their addresses."""


class Dispatcher:
    def __init__(self, step: Step, buffers: InputBuffers, may_fall_back: bool) -> None:
        self.step = step
        self.buffers = buffers
        self._may_fall_back = may_fall_back
        self._steps = {"replayed": 0, "eager": 0}
        self.install(GraphPlan(), {}, Guard({}), verified=False)

    def install(
        self, plan: GraphPlan, graphs: dict[GraphKey, Captured], guard: Guard, verified: bool
    ) -> None:
        self._plan = plan
        self._guard = guard
        self._verified = verified
        ordered = sorted(graphs, key=lambda key: key.size)
        decode = [key for key in ordered if key.kind is GraphKind.DECODE]
        self._decode_graphs, self._mixed_graphs = (
            ([key.size for key in keys], [graphs[key] for key in keys])
            for keys in (decode, [key for key in ordered if key not in decode])
        )

    def report(self) -> dict[str, Any]:
        plan = self._plan
        sizes = (key.size for key in plan.graphs)
        return graph_report(
            plan.mode, sizes, self._verified, plan.hazards, plan.hazard_pieces, plan.fallbacks, self._steps
        )

    def run(
        self,
        segments: Sequence[Segment],
        draws: Sequence[Draw],
        carried: Carried | None = None,
        admits: bool = True,
        amend: Callable[[InputBuffers], None] | None = None,
    ) -> StepOutputs:
        """The outputs may have padding rows, and are valid until the next step. `admits`: a sequence is new."""
        self.buffers.fill(segments, draws)
        if amend:
            amend(self.buffers)
        if carried:
            self.buffers.carry(carried)
        rows = sum([len(segment.tokens) for segment in segments])
        one_row_each = rows == len(segments)
        if captured := self._find(rows, one_row_each):
            if moved := self._guard.changed(in_passing=not admits):
                self._abandon_graphs(
                    f"{moved[0]} is no longer where the graphs read it", "Update weights in place."
                )
            else:
                try:
                    outputs = replay(self.step, captured, self._plan)
                except PieceChanged as error:
                    # A step only overwrites its own slots, so it can be run again.
                    self._abandon_graphs(str(error), "Have that module return tensors of fixed shape.")
                else:
                    self._steps["replayed"] += 1
                    return outputs
        self._steps["eager"] += 1
        return self.step(self.buffers.cut(rows, len(segments), max(1, len(draws)), one_row_each))

    def _find(self, rows: int, one_row_each: bool) -> Captured | None:
        for sizes, graphs in (
            (self._decode_graphs, self._mixed_graphs) if one_row_each else (self._mixed_graphs,)
        ):
            if (index := bisect_left(sizes, rows)) < len(sizes):
                return graphs[index]
        return None

    def _abandon_graphs(self, reason: str, remedy: str) -> None:
        if not self._may_fall_back:
            raise GraphError(f"The graphs cannot be replayed: {reason}. {remedy}")
        fallback = Fallback(self._plan.mode.value, reason, remedy)
        log.warning("SequenceState eagerly from now on. %s", fallback)
        eager = replace(GraphPlan(), hazards=self._plan.hazards, fallbacks=(*self._plan.fallbacks, fallback))
        self.install(eager, {}, Guard({}), verified=False)


def replay(step: Step, captured: Captured, plan: GraphPlan) -> StepOutputs:
    if plan.support.refresh_host_arguments:
        captured.graph.refresh(captured.inputs.batch)
    if not (captured.graph.has_pieces or step.model.keeps_rows_apart):
        return captured.graph.replay()
    with step.live_rows(captured.inputs):
        return captured.graph.replay()
