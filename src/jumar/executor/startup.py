"""From options to running workers. Whatever can fail is tried before the weights are fetched."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from jumar.config.compilation import parse_compilation_config
from jumar.config.graphs import CaptureFailure, Fallback, GraphMode
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.errors import GraphError
from jumar.executor.groups import (
    ChildWorkers,
    InlineWorker,
    WorkerGroup,
    WorkerLost,
    seconds_from_environment,
)
from jumar.executor.probe import probe
from jumar.graphs.findings import Findings, merge_findings
from jumar.graphs.plan import GraphPlan, Planner
from jumar.models.registry import ModelRegistry
from jumar.ops.backend import Memory, find_backend
from jumar.steps import Capacity
from jumar.worker.sizing import Sizing, fit
from jumar.worker.worker import Survey, WorkerSpec


def make_spec(options: EngineOptions, model: ModelConfig) -> WorkerSpec:
    # The overrides are already in `model`, and a function among them might not reach a child.
    options = replace(options, hf_overrides=None)
    return WorkerSpec(options, model, ModelRegistry.resolve(model), find_backend(options.device))


class Startup:
    """The stages in order: `survey`, `probe`, `load`, `capture`. The caller closes `workers`."""

    def __init__(self, spec: WorkerSpec) -> None:
        self.spec = spec
        self.compilation = parse_compilation_config(
            spec.options.compilation_config, spec.options.enforce_eager
        )
        self._deadline = seconds_from_environment("JUMAR_CAPTURE_TIMEOUT_SECONDS", 600)
        self._no_graphs: Fallback | None = None
        self.workers = self._start_workers()

    def _start_workers(self) -> WorkerGroup:
        return ChildWorkers(self.spec, 1) if self.spec.backend.isolated else InlineWorker(self.spec)

    def survey(self) -> Survey:
        surveys: list[Survey] = self.workers.call("survey", timeout=self._deadline)
        memory = Memory(min(s.memory.total for s in surveys), min(s.memory.free for s in surveys))
        self._attention = surveys[0].attention
        return replace(surveys[0], memory=memory)

    def fit(self, survey: Survey) -> Sizing:
        return fit(self.spec.options, self.spec.model, self.spec.backend, survey.memory, survey.footprint)

    def probe(self) -> Fallback | None:
        if self.spec.backend.isolated and self.compilation.mode is not GraphMode.NONE:
            self._no_graphs = probe(self.spec.backend)
            self._refuse([self._no_graphs] if self._no_graphs else [])
        return self._no_graphs

    def load(self, files: list[Path] | None, capacity: Capacity) -> None:
        self._files, self._capacity = files, capacity
        self.workers.call("load", files, capacity)

    def capture(self, amend: Callable[[Findings], Findings] = lambda findings: findings) -> GraphPlan:
        """Audit, then plan, capture and verify, stepping down until something works. Eager always does."""
        if self._no_graphs or self.compilation.mode is GraphMode.NONE:
            plan = GraphPlan(fallbacks=(self._no_graphs,) if self._no_graphs else ())
            self.workers.call("capture", plan, None)
            return plan
        findings = amend(merge_findings(self.workers.call("audit", timeout=self._deadline)))
        support = self.workers.call("graph_support", findings)[0]
        planner = Planner(self.compilation, support, self._capacity, findings, self._attention)
        while True:
            plan = planner.plan()
            self._refuse(list(plan.fallbacks))
            failure = self._attempt(plan, findings)
            if failure is None:
                return plan
            planner.step_down(plan, failure)
            if self.workers.replaceable and not failure.harmless:
                self._refuse(list(planner.plan().fallbacks))
                self.workers.close()
                self.workers = self._start_workers()
                self.load(self._files, self._capacity)

    def _attempt(self, plan: GraphPlan, findings: Findings) -> CaptureFailure | None:
        try:
            failures = self.workers.call("capture", plan, findings, timeout=self._deadline)
        except WorkerLost as error:
            if not plan.graphs:
                raise
            return CaptureFailure(str(error))
        return next((failure for failure in failures if failure), None)

    def _refuse(self, fallbacks: list[Fallback]) -> None:
        if fallbacks and self.spec.options.graph_fallback == "error":
            lost, reason, remedy = fallbacks[0].lost, fallbacks[0].reason.rstrip("."), fallbacks[0].remedy
            raise GraphError(
                f"graph_fallback is 'error', and starting would give up {lost}: {reason}. {remedy}"
            )
