"""A rank that also makes drafts. A draft model goes through each stage of start-up beside the target."""

from collections.abc import Iterable
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import torch

from jumar.graph_reports import CaptureFailure
from jumar.graphs.findings import Findings, merge_findings
from jumar.graphs.plan import GraphKey, GraphPlan
from jumar.ops.group import Group, Rendezvous
from jumar.steps import Capacity
from jumar.worker.measure import with_scratch_cache
from jumar.worker.pipeline.worker import StageWorker
from jumar.worker.sizing import Footprint
from jumar.worker.spec import WorkerSpec
from jumar.worker.speculation.draft_model import DraftModelProposer
from jumar.worker.speculation.mtp import HeadProposer, head_step
from jumar.worker.speculation.ngram import NgramProposer
from jumar.worker.speculation.proposer import Proposer
from jumar.worker.step import Step
from jumar.worker.survey import MemoryProfile
from jumar.worker.worker import DRAFT, Worker


def make_worker(spec: WorkerSpec, rendezvous: Rendezvous | None = None) -> Worker:
    if spec.stages:
        return (NgramStageWorker if spec.options.speculation else StageWorker)(spec, rendezvous)
    if spec.options.speculation and spec.options.speculation.method == "mtp":
        return MtpWorker(spec, rendezvous)
    if spec.draft:
        return DraftModelWorker(spec, rendezvous)
    return (NgramWorker if spec.options.speculation else Worker)(spec, rendezvous)


class NgramWorker(Worker):
    def _make_proposer(self) -> Proposer:
        config = self._spec.options.speculation
        assert config
        return NgramProposer(config.prompt_lookup_min, config.prompt_lookup_max)


class NgramStageWorker(NgramWorker, StageWorker):
    """The last stage makes the drafts."""


class DraftModelWorker(Worker):
    """`load_draft` comes before `load`. The two models share one graph plan, and step down together."""

    drafter: type[Worker] = Worker

    def __init__(self, spec: WorkerSpec, rendezvous: Rendezvous | None = None) -> None:
        super().__init__(spec, rendezvous)
        assert spec.draft
        self._draft_spec = spec.draft
        self._draft = self.drafter(spec.draft, target=self)
        self._draft_is_eager = spec.draft.options.enforce_eager

    def profile_memory(self) -> MemoryProfile:
        own, draft = super().profile_memory(), self._draft.profile_memory()
        needs = zip(astuple(own.footprint), astuple(draft.footprint), strict=True)
        footprint = Footprint(*(first and first + second for first, second in needs))
        self._surveyed = own.memory, footprint
        notes = own.notes + tuple(f"The draft model: {note}" for note in draft.notes if note not in own.notes)
        return replace(own, footprint=footprint, attention=own.attention | draft.attention, notes=notes)

    def layer_kinds(self) -> dict[str, int]:
        draft = {f"{DRAFT}.{name}": count for name, count in self._draft.layer_kinds().items()}
        return super().layer_kinds() | draft

    def must_untie_draft(self, files: Iterable[Path]) -> bool:
        return self._draft.must_untie(files)

    def load_draft(self, files: Iterable[Path] | None, capacity: Capacity) -> None:
        self._draft.load(files, with_scratch_cache(capacity))

    def allocate(self, capacity: Capacity) -> None:
        self._draft.allocate(replace(capacity, max_samples=capacity.max_num_seqs))
        super().allocate(capacity)

    def audit(self, graph: GraphKey | None = None) -> Findings:
        own = super().audit(graph)
        return own if self._draft_is_eager else merge_findings([own, self._draft.audit(graph)])

    def capture(self, plan: GraphPlan, findings: Findings | None) -> CaptureFailure | None:
        if self._draft_is_eager:
            return super().capture(plan, findings) or self._draft.capture(GraphPlan(), None)
        if failure := super().capture(plan, findings):
            return failure
        if failure := self._draft.capture(plan, findings):
            runs = failure.captured_runs + self._capturer.captured_runs
            return replace(failure, reason=f"in the draft model, {failure.reason}", captured_runs=runs)
        return None

    def graph_report(self) -> dict[str, Any]:
        draft = self._draft.graph_report()
        return super().graph_report() | {DRAFT: {key: draft[key] for key in ("mode", "verified", "steps")}}

    def _make_proposer(self) -> Proposer:
        draft, model = self._draft, self._draft_spec.model
        context = min(model.max_model_len, self._draft_spec.options.max_model_len or model.max_model_len)
        vocabulary = min(model.vocab_size, self._spec.model.vocab_size)
        transfers = self._backend.transfers()
        return DraftModelProposer(draft._dispatcher, transfers, draft._capacity, context, vocabulary)

    def _peak_work(self, graph_rows: int) -> int:
        return super()._peak_work(graph_rows) + self._draft._peak_work(
            0 if self._draft_is_eager else graph_rows
        )


class _Head(Worker):
    def _build_step(self, dtype: torch.dtype, group: Group, target: Worker | None) -> Step:
        assert target
        return head_step(target._step, DRAFT)


class MtpWorker(DraftModelWorker):
    """Its draft model is the target's own prediction head."""

    drafter = _Head

    def _make_proposer(self) -> Proposer:
        return HeadProposer(self._draft._dispatcher, self._backend.transfers())
