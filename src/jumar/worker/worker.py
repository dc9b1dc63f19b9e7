"""One rank: assembles its parts through the stages of start-up, and then runs plans with them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from jumar.config.graphs import GraphSupport
from jumar.errors import ConfigError, EngineError
from jumar.graph_reports import CaptureFailure
from jumar.graphs.findings import Findings, merge_findings
from jumar.graphs.plan import GraphKey, GraphPlan
from jumar.models.conversions import layer_kinds
from jumar.ops.group import Group, Rendezvous
from jumar.steps import Adapter, AdapterTarget, Capacity, StepPlan, StepResult
from jumar.worker import memory
from jumar.worker.capture import Capturer
from jumar.worker.dummy_batches import DummyBatches
from jumar.worker.images import ImageFeed
from jumar.worker.masks import Grammars
from jumar.worker.model_runner import ModelRunner
from jumar.worker.pipeline import StageLinks
from jumar.worker.pooler import Pooler
from jumar.worker.runner import InputFeed, PlanRunner
from jumar.worker.shard import ModelShard
from jumar.worker.sizing import MemoryProfile
from jumar.worker.spec import WorkerSpec
from jumar.worker.speculation.draft_model import DraftModelProposer, HeadProposer
from jumar.worker.speculation.ngram import NgramProposer
from jumar.worker.speculation.proposer import Proposer
from jumar.worker.token_types import TokenTypeFeed

if TYPE_CHECKING:
    from jumar.worker.adapters import AdapterSlots

DRAFT = "draft"
"""What reports call the draft model."""

_FEW_SIZES = 6  # enough where only torch's light operators compute padding
_MORE_DEVICES = "Raise tensor_parallel_size or pipeline_parallel_size, or choose a smaller or quantized model"
_SMALLER_STEPS = "Lower max_num_batched_tokens and max_num_seqs"
_SMALLER_CACHE = "Lower gpu_memory_utilization, or the cache size if you named one"


class Worker:
    """Runs one rank's share of the model, and of any draft model, on one device.

    Call `profile_memory`, `load`, optionally `measure` and `allocate`, optionally `audit`, then `capture`. From
    then on it runs plans as a `PlanRunner` does. A draft model goes through each stage beside the target: the two
    share one graph plan, and step down together. Its `load_draft` comes before `load`.
    """

    def __init__(self, spec: WorkerSpec, rendezvous: Rendezvous | None = None) -> None:
        self._spec = spec
        self.backend = backend = spec.backend(*spec.slot)
        self._links = StageLinks(spec, backend, rendezvous) if spec.stages and rendezvous else None
        if self._links:
            self.target = ModelShard(spec, backend, self._links.group, self._links.stage)
        else:
            self.target = ModelShard(spec, backend, backend.join(rendezvous) if rendezvous else Group())
        self._uses_mtp = bool(spec.options.speculation and spec.options.speculation.method == "mtp")
        self.draft: ModelShard | None = None
        if spec.draft:
            model = self.target.model
            group = model.context.group if spec.draft.options.tensor_parallel_size > 1 else Group()
            head_of = model if self._uses_mtp else None
            self.draft = ModelShard(spec.draft, backend, group, name=DRAFT, head_of=head_of)
            if self.draft.step.recurrent:
                raise ConfigError(
                    f"speculative_config: {spec.draft.model.name} has recurrent layers, so it cannot be the draft "
                    "model. Choose method mtp or ngram, or a draft model with attention only."
                )
        self._draft_has_graphs = bool(spec.draft and not spec.draft.options.enforce_eager)
        self._adapters: AdapterSlots | None = None
        if spec.options.enable_lora:
            from jumar.worker import adapters

            self._adapters = adapters.AdapterSlots(self.target.model, spec.options)

    def profile_memory(self) -> MemoryProfile:
        """What this rank has and will need, before it has any weights."""
        profile = memory.profile_shard(self.target, self.backend)
        if self._adapters:
            weights = profile.footprint.weights + self._adapters.most_bytes()
            profile = replace(profile, footprint=replace(profile.footprint, weights=weights))
        if self.draft:
            profile = profile.with_draft(memory.profile_shard(self.draft, self.backend))
        if self._links:
            step = self.target.step
            profile = profile.as_stage(step.modules, step.is_last_stage, self._links.bytes_per_row(step))
        self.memory_profile = profile
        return profile

    def layer_kinds(self) -> dict[str, int]:
        draft = layer_kinds(self.draft.model) if self.draft else {}
        return layer_kinds(self.target.model) | {f"{DRAFT}.{name}": count for name, count in draft.items()}

    def must_untie(self, files: Iterable[Path]) -> bool:
        return self.target.model.must_untie(self.target.spec.open_checkpoint(files))

    def must_untie_draft(self, files: Iterable[Path]) -> bool:
        assert self.draft
        return self.draft.model.must_untie(self.draft.spec.open_checkpoint(files))

    def load_draft(self, files: Iterable[Path] | None) -> None:
        assert self.draft
        with self._memory_for("the weights", _MORE_DEVICES):
            self.draft.load(files)

    def load(self, files: Iterable[Path] | None, capacity: Capacity) -> None:
        """Read the weights, or make random ones without files, and `allocate`."""
        with self._memory_for("the weights", _MORE_DEVICES):
            self.target.load(files)
        self.allocate(capacity)

    @torch.inference_mode(False)
    @torch.no_grad()
    def allocate(self, capacity: Capacity) -> None:
        """Make the KV caches and all that runs on them, in place of any earlier ones."""
        spec, backend = self._spec, self.backend

        def model_runner(shard: ModelShard, capacity: Capacity) -> ModelRunner:
            with self._memory_for("the KV cache", _SMALLER_CACHE):
                return ModelRunner(shard, capacity, backend.transfers())

        draft_capacity = replace(
            capacity,
            max_samples=capacity.max_num_seqs,
            window=0,
            num_window_blocks=0,
            num_states=0,
            max_loras=0,
        )
        self._draft_model = model_runner(self.draft, draft_capacity) if self.draft else None
        self.model_runner = model_runner(self.target, capacity)
        if self._links:
            self._links.received = self.model_runner.buffers.received
        if self._adapters:
            self._adapters.row_slots = self.model_runner.buffers.adapter_slots
        self._draft_capturer = Capturer(backend, self._draft_model) if self._draft_model else None
        self._capturer = Capturer(backend, self.model_runner)
        last = self.model_runner.is_last_stage
        leads = self.target.model.context.group.rank == 0
        self._grammars = Grammars(spec.options, spec.model, capacity.max_num_seqs, leads) if last else None
        self._runner = self._make_runner(self._links)

    @torch.inference_mode(False)
    @torch.no_grad()
    def attach_adapters(self) -> None:
        """With `enable_lora`, this follows `load`."""
        assert self._adapters
        dummies = DummyBatches(self.model_runner)
        dummy = dummies.make(dummies.shapes(False)[0], self.model_runner.capacity.max_num_batched_tokens)
        with self._memory_for("the adapters' slots", "Lower max_loras or max_lora_rank"):
            self._adapters.attach(partial(dummies.run, dummy), dummy.rows)
        dummies.clear_cache()

    def _make_runner(self, links: StageLinks | None) -> PlanRunner:
        config, model, last = self._spec.model, self.target.model, self.model_runner.is_last_stage
        pools = config.pooling and last and model.context.group.rank == 0  # all have the same hidden states
        return PlanRunner(
            self.model_runner,
            proposer=self._make_proposer() if last else None,
            grammars=self._grammars,
            pooler=Pooler(model, self.model_runner.transfers) if pools else None,
            feed=self._make_feed(),
            links=links,
        )

    def _make_feed(self) -> InputFeed | None:
        model = self.target.model
        if self._spec.model.images:
            return ImageFeed(model)
        return TokenTypeFeed(model.token_types) if model.token_types else None

    def _make_proposer(self) -> Proposer | None:
        if draft := self._draft_model:
            return (
                HeadProposer(draft)
                if self._uses_mtp
                else DraftModelProposer(draft, self._spec.model.vocab_size)
            )
        config = self._spec.options.speculation
        return NgramProposer(config.prompt_lookup_min, config.prompt_lookup_max) if config else None

    @torch.inference_mode(False)
    @torch.no_grad()
    def measure(self, graph_rows: int) -> int:
        """Measure `Footprint.measured_work`, for graphs of up to that many rows. `allocate` must follow."""
        backend, capacity = self.backend, self.model_runner.capacity
        with self._memory_for("the largest step", _SMALLER_STEPS):
            alone = self._make_runner(links=None)
            work = memory.peak_work(backend, alone.execute, self._spec.model, capacity, graph_rows)
            del alone  # or its table of counts would count again, as a workspace
            if draft := self._draft_model:
                rows = graph_rows if self._draft_has_graphs else 0
                work += memory.peak_work(
                    backend, PlanRunner(draft).execute, draft.spec.model, draft.capacity, rows, is_draft=True
                )
        if self._links:
            work += capacity.max_num_batched_tokens * self._links.bytes_per_row(self.target.step)
        return work + self.memory_profile.workspaces(backend.memory(), capacity)

    @torch.inference_mode(False)
    @torch.no_grad()
    def audit(self, graph: GraphKey | None = None) -> Findings:
        with self._memory_for("the audit", _SMALLER_CACHE):
            findings = self._capturer.audit(graph)
            if self._draft_capturer and self._draft_has_graphs:
                return merge_findings([findings, self._draft_capturer.audit(graph)])
            return findings

    def graph_support(self, findings: Findings) -> GraphSupport:
        support = self.backend.graph_support(not findings.operators and not findings.hazards)
        if self.target.model.keeps_rows_apart and self.backend.graph_support(True).skips_padding:
            return replace(
                support, max_default_sizes=min(support.max_default_sizes or _FEW_SIZES, _FEW_SIZES)
            )
        return support

    @torch.inference_mode(False)
    @torch.no_grad()
    def capture(self, plan: GraphPlan, findings: Findings | None) -> CaptureFailure | None:
        if self._grammars:
            self._grammars.index_if_expected()
        if (failure := self._capturer.capture(plan, findings)) or not self._draft_capturer:
            return failure
        if not self._draft_has_graphs:
            return self._draft_capturer.capture(GraphPlan(), None)
        if failure := self._draft_capturer.capture(plan, findings):
            runs = failure.captured_runs + self._capturer.captured_runs
            return replace(failure, reason=f"in the draft model, {failure.reason}", captured_runs=runs)
        return None

    def execute(self, plan: StepPlan) -> StepResult:
        recording = torch.is_grad_enabled()
        try:
            torch._C._set_grad_enabled(False)  # no_grad() is several Python calls, each with cold caches
            return self._runner.execute(plan)
        except Exception as error:
            failure = self._out_of_memory(error, "a step", _SMALLER_CACHE) or error
            if self._links:
                failure = self._links.fail(failure)
            if failure is error:
                del failure  # or its traceback would hold the step's tensors in a cycle
                raise
            raise failure from None
        finally:
            torch._C._set_grad_enabled(recording)

    def launch(self, plan: StepPlan) -> None:
        with torch.no_grad():
            self._runner.launch(plan)

    def finish(self) -> StepResult:
        with self._memory_for("a step", _SMALLER_CACHE):
            return self._runner.finish()

    def abandon(self) -> None:
        self._runner.abandon()

    def adapter_targets(self) -> dict[str, AdapterTarget]:
        assert self._adapters
        return self._adapters.targets()

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        assert self._adapters
        self._adapters.load(slot, adapter)

    def graph_report(self) -> dict[str, Any]:
        report = self.model_runner.report()
        if self._draft_model:
            draft = self._draft_model.report()
            report[DRAFT] = {key: draft[key] for key in ("mode", "verified", "steps")}
        return report

    def profile(self, keep_measuring: bool) -> dict[str, float]:
        return self.backend.profile(keep_measuring)

    @contextmanager
    def _memory_for(self, what: str, remedy: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if explained := self._out_of_memory(error, what, remedy):
                raise explained from None
            raise

    def _out_of_memory(self, error: Exception, what: str, remedy: str) -> EngineError | None:
        """The same error with a remedy, if it says that the device is out of memory."""
        if not self.backend.is_out_of_memory(error):
            return None
        return EngineError(
            f"The {self.backend.device} device ran out of memory for {what}. {remedy}. "
            f"Another process may have taken some since start-up began. ({str(error).partition('. If ')[0]})"
        )
