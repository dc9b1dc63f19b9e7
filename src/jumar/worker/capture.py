"""One rank's share of making graphs: audit, capture and verify its step, with dummy batches on scratch blocks."""

import traceback
from dataclasses import replace
from functools import partial

from torch import nn

from jumar.config.graphs import GraphKind, GraphSupport
from jumar.errors import ModelError
from jumar.graph_reports import CaptureFailure, Hazard
from jumar.graphs.findings import AllowedHazard, Findings, Stack, audit_pass, merge_findings
from jumar.graphs.guard import Guard
from jumar.graphs.plan import GraphKey, GraphPlan
from jumar.graphs.recorder import LateHazard, Mismatch, PieceChanged, Recorder
from jumar.ops.backend import Backend
from jumar.ops.operators import Operators
from jumar.worker.buffers import StepInputs
from jumar.worker.dummy_batches import DummyBatches, Shapes
from jumar.worker.model_runner import CapturedStep, ModelRunner

_CAPTURE_SHAPE = [(1, 1)]  # unlike every batch that verifies
_ROOM_FOR_A_DUMMY = 8
_MISMATCH_REMEDY = (
    "Look for a Python value that changes from step to step, a tensor that is replaced instead of written "
    "in place, or padding rows that reach real ones (docs/graphs.md)."
)


def _refused_operator(error: Exception, module: str, reason: str) -> Hazard:
    """Names the last line of an operator or a module that ran before the device refused."""
    *_, (frame, line) = (
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if isinstance(frame.f_locals.get("self"), Operators | nn.Module)
    )
    advice = f"The device refused a call that the audit cannot see into: {reason.rstrip('.')}."
    return Hazard("host_read", frame.f_code.co_name, module, frame.f_code.co_filename, line, advice)


class Capturer:
    """Gives a `ModelRunner` its graphs."""

    def __init__(self, backend: Backend, model: ModelRunner) -> None:
        self._backend = backend
        self._model = model
        self._step, self._buffers = model.step, model.buffers
        self._max_rows = model.capacity.max_num_batched_tokens
        self._dummies = DummyBatches(model)
        self.captured_runs = 0
        """The number of device runs in the graphs that were last installed."""

    def audit(self, graph: GraphKey | None = None) -> Findings:
        """Find the step's hazards, in one pass at that graph's size.

        With no graph it takes two small passes, as a back end may use other operators for decoding.
        """
        passes = []
        for one_row_each in [graph.kind is GraphKind.DECODE] if graph else [False, True]:
            shape = self._dummies.shapes(one_row_each)[0]
            dummy = self._dummies.make(shape, graph.size if graph else self._max_rows)
            self._dummies.stage(dummy)
            passes.append(
                self._audit_pass(
                    self._buffers.cut_padded(graph.size, one_row_each)
                    if graph
                    else self._buffers.cut(dummy.rows, len(dummy.segments), len(dummy.samples), one_row_each)
                )
            )
        return merge_findings(passes)

    def _audit_pass(self, inputs: StepInputs) -> Findings:
        run = partial(self._step, inputs)
        allowed = self._allowed_hazards(self._backend.graph_support(False), inputs.batch.one_row_each)
        try:
            return audit_pass(run, self._step.modules, self._backend.device, allowed)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
        run()  # if this raises too, the fault is the model's, and no mode would serve
        return Findings((), frozenset(), (), frozenset(), frozenset(), error=reason)

    def _allowed_hazards(self, support: GraphSupport, one_row_each: bool) -> AllowedHazard:
        attention = self._step.attention
        captured = support.attention == "any" or (support.attention == "decode" and one_row_each)

        def declared(hazard: Hazard, stack: Stack) -> bool:
            refreshed = support.refresh_host_arguments and hazard.kind == "host_value"
            return (refreshed or not captured) and any(name in attention for name in stack)

        return declared

    def capture(self, plan: GraphPlan, findings: Findings | None) -> CaptureFailure | None:
        """Install the plan's graphs, or leave the rank eager and say why they failed."""
        verify = self._model.spec.options.verify_graphs
        self._model.install(plan if not plan.graphs else GraphPlan(), {}, Guard({}), verified=False)
        self._step.skips_padding = plan.support.skips_padding
        if not (plan.graphs and verify):  # verification does this on its way
            shape = self._dummies.shapes(False)[0]
            self._dummies.require_finite(self._dummies.make(shape, self._max_rows))
        if not plan.graphs or findings is None:
            self._dummies.clear_cache()  # of what the audit or an earlier attempt left
            return None
        recorder = Recorder(self._backend.graph_pool(), self._step.modules, self._backend.device)
        graphs: dict[GraphKey, CapturedStep] = {}
        try:
            for key in plan.graphs:
                graphs[key] = self._capture_one(recorder, plan, key)
            guard = Guard(self._step.modules)
            # Only now, as a later capture may have damaged an earlier graph's memory.
            for key, shapes, reads_cache in self._to_verify(plan) if verify else []:
                self._verify(plan, key, graphs[key], shapes, reads_cache)
        except ModelError:
            raise  # no graph mode would help
        except Exception as error:
            failure = self._diagnose(error, key, findings, recorder.failed_in)
            # What worked at a larger size and fails at a smaller one has most likely used something up.
            repeated = key not in graphs and any(done.kind is key.kind for done in graphs)
            return replace(
                failure,
                exhausted=failure.exhausted or repeated,
                captured_runs=recorder.captured_runs,
                kind=key.kind,
                size=key.size,
            )
        if unsteady := guard.changed():
            # The model replaces these as it runs. Verification has shown that the graphs do not mind.
            guard = Guard(self._step.modules, skip=unsteady)
        self._dummies.clear_cache()
        self._model.install(plan, graphs, guard, verify)
        self.captured_runs = recorder.captured_runs
        return None

    def _diagnose(self, error: Exception, key: GraphKey, findings: Findings, stack: Stack) -> CaptureFailure:
        if isinstance(error, LateHazard):
            pieces = frozenset([findings.enclose(error.stack)])
            return CaptureFailure(str(error), hazards=(error.hazard,), more_pieces=pieces, harmless=True)
        if isinstance(error, PieceChanged):
            return CaptureFailure(str(error), more_pieces=findings.widen(error.piece), harmless=True)
        if isinstance(error, Mismatch):
            # Not harmless: the wrong graph, or the NaN that it let through, may have damaged the model.
            reason = f"the {key.kind.value} graph of size {key.size} failed verification: {error}"
            return CaptureFailure(reason, _MISMATCH_REMEDY)
        failure = self._backend.explain(error)
        if not (failure.uncapturable and stack):
            return failure
        # Each further refusal would cost a new worker, so all modules of the culprit's class go together.
        modules = self._step.modules
        alike = (call for call in findings.calls if type(modules.get(call[-1])) is type(modules[stack[-1]]))
        hazard = _refused_operator(error, stack[-1], failure.reason)
        return replace(
            failure, hazards=(hazard,), more_pieces=frozenset(map(findings.enclose, (stack, *alike)))
        )

    def _capture_one(self, recorder: Recorder, plan: GraphPlan, key: GraphKey) -> CapturedStep:
        one_row_each = key.kind is GraphKind.DECODE
        inputs = self._buffers.cut_padded(key.size, one_row_each)
        self._dummies.stage(self._dummies.make(_CAPTURE_SHAPE, key.size))
        run = partial(self._step, inputs)
        for _ in range(plan.warmups):
            run()
        allowed = self._allowed_hazards(plan.support, one_row_each)
        refresh_from = inputs.batch if plan.support.refresh_host_arguments else None
        graph = recorder.capture(run, plan.pieces[key.kind], allowed, refresh_from)
        return CapturedStep(graph, inputs, Guard(self._step.modules).held)

    def _to_verify(self, plan: GraphPlan) -> list[tuple[GraphKey, Shapes, bool]]:
        """Graphs, each with its batches and with whether what it writes to the cache is checked too."""
        chosen = []
        for kind in plan.pieces:
            shapes = self._dummies.shapes(kind is GraphKind.DECODE)
            keys = sorted(key for key in plan.graphs if key.kind is kind)
            roomy = next((key for key in keys if key.size >= _ROOM_FOR_A_DUMMY), keys[-1])
            if plan.support.verify_every_size:
                watched = keys if plan.support.verify_cache_at_every_size else (roomy, keys[-1])
                chosen += [(key, shapes, key in watched) for key in keys]
            else:
                chosen += [
                    (roomy, shapes[:1], True),
                    (keys[-1] if plan.support.skips_padding else keys[0], shapes[1:], True),
                ]
        return chosen

    def _verify(
        self, plan: GraphPlan, key: GraphKey, captured: CapturedStep, shapes: Shapes, reads_cache: bool
    ) -> None:
        for index, shape in enumerate(shapes):
            # The first batch leaves room for padding; a later one may fill the graph.
            dummy = self._dummies.make(shape, key.size if index else max(1, key.size - 1))
            replay = partial(self._model.replay, captured, plan, dummy.samples)
            self._dummies.verify(dummy, captured.inputs, replay, plan.support.tolerance, reads_cache)
