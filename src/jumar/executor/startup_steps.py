"""The steps of start-up that involve the workers. `startup.py` has their order, and `dry_run.py` reuses them."""

import gc
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from jumar.config.compilation import parse_compilation_config
from jumar.config.environment import load_deadline, seconds_from_environment
from jumar.config.graphs import GraphMode, GraphSupport
from jumar.errors import GraphError
from jumar.executor.placement import Placement
from jumar.executor.probe import probe
from jumar.executor.spec import draft_source
from jumar.executor.summary import describe_stages, log_memory
from jumar.executor.workers import WorkerGroup, WorkerHung, WorkerLost
from jumar.graph_reports import CaptureFailure, Fallback
from jumar.graphs.findings import Findings, merge_findings
from jumar.graphs.plan import GraphKey, GraphPlan, GraphPlanner, largest_size
from jumar.logs import log
from jumar.ops.backend import Memory
from jumar.ops.group import DeviceSlot
from jumar.steps import Capacity
from jumar.worker.memory import with_scratch_cache
from jumar.worker.sizing import MemoryProfile, Sizing, fit_stages
from jumar.worker.spec import WorkerSpec


class StartupSteps:
    """Starts one replica's workers and prepares them. A step may replace them, so do not keep `workers`."""

    def __init__(self, spec: WorkerSpec, replica: int = 0, placement: Placement | None = None) -> None:
        self.spec = spec
        self.compilation = parse_compilation_config(
            spec.options.compilation_config, spec.options.enforce_eager
        )
        self._deadline = seconds_from_environment("JUMAR_CAPTURE_TIMEOUT_SECONDS", 600)
        self._load_deadline = load_deadline()
        self._no_graphs: Fallback | None = None
        self.placement = placement or _find_placement(spec, replica)
        try:
            self.workers = self.placement.start_workers(spec)
        except BaseException:
            self.placement.close()
            raise

    def close(self) -> None:
        with closing(self.placement):
            self.workers.close()

    def profile_memory(self, restart: bool = False) -> list[MemoryProfile]:
        """For each pipeline stage, what its weights and steps need, and what its tightest rank has.

        At a restart the other replicas have their shares already, so all that is free is this one's.
        """
        profiles = []
        sharing = min(slot.sharing for slot in self.placement.slots)
        gain = max(sharing / self.spec.options.ranks, 1) if restart and self.spec.backend.shares_memory else 1
        for ranks in self._call_stages("profile_memory"):
            total, free = min(s.memory.total for s in ranks), min(s.memory.free for s in ranks)
            memory = Memory(total, max(free, min(int(free * gain), total)))
            profiles.append(replace(ranks[0], memory=memory))
        self._attention = frozenset().union(*(profile.attention for profile in profiles))
        self._stage_modules = [profile.modules for profile in profiles if profile.modules]
        return profiles

    def _call_stages(self, method: str, *args: Any) -> list[list[Any]]:
        replies = self.workers.call(method, *args, timeout=self._deadline)
        per_stage = self.spec.options.tensor_parallel_size
        return [replies[first : first + per_stage] for first in range(0, len(replies), per_stage)]

    def fit(self, profiles: list[MemoryProfile]) -> Sizing:
        """Size the KV cache and the context, or refuse a model that does not fit."""
        stages = [(profile.memory, profile.footprint) for profile in profiles]
        options = self.spec.options
        # On a cluster, a host's other slots may be other jobs'.
        ours = min(
            max(slot.sharing for slot in self.placement.slots), options.ranks * options.data_parallel_size
        )
        return fit_stages(options, self.spec.model, self.spec.backend, stages, ours)

    def estimate(self, restart: bool) -> tuple[list[MemoryProfile], Sizing]:
        """Profile and fit without the weights. The sizes are logged now, unless they will be measured."""
        profiles = self.profile_memory(restart)
        sizing = self.fit(profiles)
        if not self.measures_memory:
            self._log_memory(profiles, sizing)
        return profiles, sizing

    def _log_memory(self, profiles: list[MemoryProfile], sizing: Sizing) -> None:
        spec = self.spec
        log_memory(profiles[sizing.stage], sizing, spec.options, spec.model, self.compilation)
        if spec.stages:
            log.info("pipeline: %s", describe_stages(spec, sizing))
        if spec.draft:
            log.info("draft model: %s, counted in the weights and the KV cache", spec.draft.model.name)

    def probe(self) -> None:
        """Find out whether the driver can capture graphs at all."""
        if self.spec.backend.isolated and self.compilation.mode is not GraphMode.NONE:
            self._no_graphs = probe(self.spec.backend, self.placement)
            self._refuse([self._no_graphs] if self._no_graphs else [])

    def untie(self, files: Iterable[Path], draft_files: Iterable[Path] | None = None) -> bool:
        """Lay the model out again if its checkpoint has a head that config.json ties away, as transformers does.

        If so, or if the draft model's has, earlier memory profiles are out of date.
        """
        original = self.spec
        while True:
            spec = self.spec
            if self._must_untie("must_untie", files, spec):
                self.spec = self.spec.untied()
            if spec.draft and draft_files and self._must_untie("must_untie_draft", draft_files, spec.draft):
                self.spec = replace(self.spec, draft=spec.draft.untied())
            if self.spec is spec:
                return spec is not original
            self._restart_workers()

    def _must_untie(self, method: str, files: Iterable[Path], spec: WorkerSpec) -> bool:
        if differs := any(self.workers.call(method, files, timeout=self._load_deadline)):
            log.warning(
                "%s sets tie_word_embeddings, but its checkpoint has a different output head. Both are loaded.",
                spec.model.name,
            )
        return differs

    @cached_property
    def draft_files(self) -> Iterable[Path] | None:
        draft = self.spec.draft
        return self.placement.weight_files(draft.options, draft_source(draft.options)) if draft else None

    def load(self, files: Iterable[Path] | None, capacity: Capacity) -> None:
        self._files, self._capacity = files, capacity
        if self.spec.draft:
            own = None if files is None else self.draft_files
            self.workers.call("load_draft", own, timeout=self._load_deadline)
        self.workers.call("load", files, capacity, timeout=self._load_deadline)
        if capacity.max_loras:  # a call of its own, as it runs a step, and ranks may finish loading far apart
            self.workers.call("attach_adapters", timeout=self._deadline)

    @property
    def measures_memory(self) -> bool:
        options = self.spec.options
        named = options.kv_cache_memory_bytes or options.num_gpu_blocks_override
        return self.spec.backend.measures_memory and not named

    def load_and_fit(
        self, files: Iterable[Path] | None, profiles: list[MemoryProfile], estimate: Capacity
    ) -> Sizing:
        """Load, measure the largest step on the device, and give the KV cache what that leaves."""
        self.load(files, with_scratch_cache(estimate))
        graph_rows = 0 if self._no_graphs else largest_size(self.compilation, estimate)
        measured = [
            replace(profile, footprint=replace(profile.footprint, measured_work=max(work)))
            for profile, work in zip(profiles, self._call_stages("measure", graph_rows), strict=True)
        ]
        sizing = self.fit(measured)
        self._capacity = sizing.capacity
        self.workers.call("allocate", sizing.capacity, timeout=self._deadline)
        self._log_memory(profiles, sizing)
        return sizing

    def capture(self, amend: Callable[[Findings], Findings] = lambda findings: findings) -> GraphPlan:
        """Audit, then plan, capture and verify, stepping down until something works. Eager always does."""
        if self._no_graphs or self.compilation.mode is GraphMode.NONE:
            plan = GraphPlan(fallbacks=(self._no_graphs,) if self._no_graphs else ())
            self.workers.call("capture", plan, None, timeout=self._deadline)
            return plan
        findings = amend(self._audit())
        planner = self._planner(self._support(findings), findings)
        plan = planner.plan()
        self._refuse(list(plan.fallbacks))
        while failure := self._attempt(plan, findings):
            planner.step_down(plan, failure)
            if failure.harmless and self.workers.stopped:
                self._replace_workers()
            if failure.harmless and failure.hazards and failure.size and failure.kind:
                # This size takes a branch that the audit did not. One pass there finds all of its hazards.
                more = amend(self._audit(GraphKey(failure.size, failure.kind)))
                findings = merge_findings([findings, more])
                planner.learn(findings, self._support(findings))
            plan = planner.plan()
            self._refuse(list(plan.fallbacks))
            if not failure.harmless:
                self._replace_workers()
        return plan

    def plan_for(self, other: WorkerGroup, amend: Callable[[Findings], Findings]) -> GraphPlan:
        """Audit here, and plan for what the workers of another device declare. Nothing is captured."""
        if self.compilation.mode is GraphMode.NONE:
            return GraphPlan()
        findings = amend(self._audit())
        support = other.call("graph_support", findings, timeout=self._deadline)[0]
        plan = self._planner(support, findings).plan()
        self._refuse(list(plan.fallbacks))
        return plan

    def _planner(self, support: GraphSupport, findings: Findings) -> GraphPlanner:
        models = 2 if self.spec.draft and not self.spec.draft.options.enforce_eager else 1
        return GraphPlanner(
            self.compilation, support, self._capacity, findings, self._attention, models, self._stage_modules
        )

    def _audit(self, graph: GraphKey | None = None) -> Findings:
        return merge_findings(self.workers.call("audit", graph, timeout=self._deadline))

    def _support(self, findings: Findings) -> GraphSupport:
        return self.workers.call("graph_support", findings, timeout=self._deadline)[0]

    def _replace_workers(self) -> None:
        self._restart_workers()
        self.load(self._files, self._capacity)

    def _restart_workers(self) -> None:
        self.workers.close()
        gc.collect()  # a worker inside this process must give up its weights before the next one loads them
        self.workers = self.placement.start_workers(self.spec)

    def _attempt(self, plan: GraphPlan, findings: Findings) -> CaptureFailure | None:
        try:
            failures = self.workers.call("capture", plan, findings, timeout=self._deadline)
        except WorkerLost as error:
            if not plan.graphs:
                raise
            return CaptureFailure(str(error), hung=isinstance(error, WorkerHung))
        return next((failure for failure in failures if failure), None)

    def _refuse(self, fallbacks: list[Fallback]) -> None:
        if fallbacks and self.spec.options.graph_fallback == "error":
            lost, reason, remedy = fallbacks[0].lost, fallbacks[0].reason.rstrip("."), fallbacks[0].remedy
            raise GraphError(
                f"graph_fallback is 'error', and starting would give up {lost}: {reason}. {remedy}"
            )


def _find_placement(spec: WorkerSpec, replica: int) -> Placement:
    options = spec.options
    if options.distributed_executor_backend == "ray":
        from jumar.executor.ray.workers import RayPlacement

        return RayPlacement(spec, replica)
    first, sharing = replica * options.ranks, options.data_parallel_size * options.ranks
    return Placement([DeviceSlot(first + rank, sharing) for rank in range(options.ranks)])
