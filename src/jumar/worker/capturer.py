"""One rank's share of the graph pipeline: audit, capture and verify its step."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from jumar.config.graphs import CaptureFailure, GraphKind, GraphSupport, Hazard
from jumar.graphs.findings import Excuse, Findings, Stack, audit_pass, merge_findings
from jumar.graphs.guard import Guard
from jumar.graphs.plan import GraphKey, GraphPlan
from jumar.graphs.recorder import LateHazard, PieceChanged, Recorder
from jumar.graphs.verify import Mismatch
from jumar.ops.backend import Backend
from jumar.steps import Capacity
from jumar.worker.dispatcher import Captured, Dispatcher, replay
from jumar.worker.trials import Trials

_CAPTURE_SHAPE = [(1, 1)]  # unlike every batch that verifies
_ROOM_FOR_A_TRIAL = 8
_MISMATCH_REMEDY = (
    "Look for a Python value that changes from step to step, a tensor that is replaced instead of written "
    "in place, or padding rows that reach real ones (docs/graphs.md)."
)


class Capturer:
    def __init__(self, backend: Backend, dispatcher: Dispatcher, capacity: Capacity, vocab_size: int) -> None:
        self._backend = backend
        self._dispatcher = dispatcher
        self._step, self._buffers = dispatcher.step, dispatcher.buffers
        self._capacity = capacity
        self._trials = Trials(self._step, self._buffers, capacity, vocab_size)

    def audit(self) -> Findings:
        """Two real passes, as a back end may take other operators for decoding."""
        support, passes = self._backend.graph_support(False), []
        for one_row_each in (False, True):
            trial = self._trials.make(
                self._trials.shapes(one_row_each)[0], self._capacity.max_num_batched_tokens
            )
            self._trials.stage(trial)
            inputs = self._buffers.cut(trial.rows, len(trial.segments), len(trial.draws), one_row_each)
            excuse = self._excuse(support, one_row_each)
            passes.append(
                audit_pass(partial(self._step, inputs), self._step.modules, self._backend.device, excuse)
            )
        self._trials.clear_cache()
        return merge_findings(passes)

    def _excuse(self, support: GraphSupport, one_row_each: bool) -> Excuse:
        attention = self._step.attention
        captured = support.attention == "any" or (support.attention == "decode" and one_row_each)

        def declared(hazard: Hazard, stack: Stack) -> bool:
            refreshed = support.refresh_host_arguments and hazard.kind == "host_value"
            return (refreshed or not captured) and any(name in attention for name in stack)

        return declared

    def capture(self, plan: GraphPlan, findings: Findings | None, verify: bool) -> CaptureFailure | None:
        """Install the plan's graphs, or leave the rank eager and say why they failed."""
        self._dispatcher.install(plan if not plan.graphs else GraphPlan(), {}, Guard({}), verified=False)
        self._step.skips_padding = plan.support.skips_padding
        if not plan.graphs or findings is None:
            self._trials.clear_cache()  # of what an earlier attempt left
            return None
        recorder = Recorder(self._backend.graph_pool(), self._step.modules, self._backend.device)
        graphs: dict[GraphKey, Captured] = {}
        try:
            for key in plan.graphs:
                graphs[key] = self._capture_one(recorder, plan, key)
            guard = Guard(self._step.modules)
            # Only now, as a later capture may have damaged an earlier graph's memory.
            for key, shapes in self._to_verify(plan) if verify else []:
                self._verify(plan, key, graphs[key], shapes)
            if unsteady := guard.changed():
                # The model replaces these as it runs. Verification has shown that no graph depends on them.
                guard = Guard(self._step.modules, skip=unsteady if verify else ())
        except LateHazard as error:
            pieces = frozenset([findings.enclose(error.stack)])
            failure = CaptureFailure(str(error), hazards=(error.hazard,), more_pieces=pieces, harmless=True)
        except PieceChanged as error:
            failure = CaptureFailure(str(error), more_pieces=findings.widen(error.piece), harmless=True)
        except Mismatch as error:
            reason = f"the {key.kind.value} graph of size {key.size} failed verification: {error}"
            failure = CaptureFailure(reason, _MISMATCH_REMEDY, harmless=True)
        except Exception as error:
            failure = self._backend.explain(error)
            # What worked at a larger size and fails at a smaller one has most likely used something up.
            repeated = key not in graphs and any(done.kind is key.kind for done in graphs)
            return replace(
                failure,
                exhausted=failure.exhausted or repeated,
                captured_runs=recorder.captured_runs,
                kind=key.kind,
            )
        else:
            self._trials.clear_cache()
            self._dispatcher.install(plan, graphs, guard, verify)
            return None
        return replace(failure, kind=key.kind)

    def _capture_one(self, recorder: Recorder, plan: GraphPlan, key: GraphKey) -> Captured:
        one_row_each = key.kind is GraphKind.DECODE
        inputs = self._buffers.cut_padded(key.size, one_row_each)
        self._trials.stage(self._trials.make(_CAPTURE_SHAPE, key.size))
        run: Callable[[], object] = partial(self._step, inputs)
        for _ in range(plan.warmups):
            run()
        return Captured(
            recorder.capture(run, plan.pieces[key.kind], self._excuse(plan.support, one_row_each)), inputs
        )

    def _to_verify(self, plan: GraphPlan) -> list[tuple[GraphKey, list[list[tuple[int, int]]]]]:
        chosen = []
        for kind in plan.pieces:
            shapes = self._trials.shapes(kind is GraphKind.DECODE)
            keys = sorted(key for key in plan.graphs if key.kind is kind)
            if plan.support.verify_every_size:
                chosen += [(key, shapes) for key in keys]
            else:
                roomy = next((key for key in keys if key.size >= _ROOM_FOR_A_TRIAL), keys[-1])
                chosen += [
                    (roomy, shapes[:1]),
                    (keys[-1] if plan.support.skips_padding else keys[0], shapes[1:]),
                ]
        return chosen

    def _verify(
        self, plan: GraphPlan, key: GraphKey, captured: Captured, shapes: list[list[tuple[int, int]]]
    ) -> None:
        for index, shape in enumerate(shapes):
            # The first batch leaves room for padding; a later one may fill the graph.
            trial = self._trials.make(shape, key.size if index else max(1, key.size - 1))
            self._trials.verify(
                trial, captured.inputs, partial(replay, self._step, captured, plan), plan.support.tolerance
            )
