"""One rank, through the stages of start-up and then step by step."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from jumar.config.graphs import GraphSupport
from jumar.errors import EngineError
from jumar.graph_reports import CaptureFailure
from jumar.graphs.findings import Findings
from jumar.graphs.plan import GraphKey, GraphPlan
from jumar.layers import LayerContext
from jumar.loading.model_loader import load_weights, refuse_unread_tensors
from jumar.loading.weights import Checkpoint, DummyWeights
from jumar.models.shrink import layer_kinds
from jumar.models.tower import Tower
from jumar.ops.backend import Backend
from jumar.ops.group import Group, Rendezvous
from jumar.steps import Capacity, SamplingSpec, StepPlan, StepResult
from jumar.worker.buffers import InputBuffers
from jumar.worker.capture import Capturer
from jumar.worker.dispatcher import Dispatcher
from jumar.worker.images import ImageFeed
from jumar.worker.masks.batch import Masks
from jumar.worker.masks.grammars import Grammars
from jumar.worker.measure import COSTLIEST, PLAIN, POOLED, fullest_plan
from jumar.worker.pooler import Pooler
from jumar.worker.runner import Runner
from jumar.worker.spec import DTYPES, WorkerSpec
from jumar.worker.speculation.proposer import Proposer
from jumar.worker.step import PoolingStep, Step
from jumar.worker.survey import MemoryProfile, take_survey

DRAFT = "draft"
"""What reports call the draft model."""

_FEW_SIZES = 6  # enough where only torch's light operators compute padding
_SMALLER_STEPS = "Lower max_num_batched_tokens and max_num_seqs"
_SMALLER_CACHE = "Lower gpu_memory_utilization, or the cache size if you named one"


class Worker:
    """Call `profile_memory`, `load`, optionally `measure` and `allocate`, optionally `audit`, then `capture`.

    From then on it runs plans as a `Runner` does.
    """

    _receives = False
    """Whether its input comes from an earlier stage of a pipeline."""

    def __init__(
        self, spec: WorkerSpec, rendezvous: Rendezvous | None = None, target: "Worker | None" = None
    ) -> None:
        """With `target`, this is that rank's draft model, on the same device."""
        options = spec.options
        self._spec = spec
        self._is_draft = target is not None
        if target:
            self._backend: Backend = target._backend
            group = target._context.group if options.tensor_parallel_size > 1 else Group()
        else:
            self._backend = spec.backend(*spec.seat)
            group = self._join(rendezvous) if rendezvous else Group()
        dtype = DTYPES.get(options.dtype) or self._backend.storage_dtype(spec.stored_as)
        self._cache_dtype = DTYPES.get(options.kv_cache_dtype, dtype)
        self._step = self._build_step(dtype, group, target)
        self._context: LayerContext = self._step.model.context
        self._grammars: Grammars | None = None

    def _join(self, rendezvous: Rendezvous) -> Group:
        return self._backend.join(rendezvous)

    def _build_step(self, dtype: torch.dtype, group: Group, target: "Worker | None") -> Step:
        step = PoolingStep if self._spec.model.pooling else Step
        return step(self._spec.build(self._backend.operators(dtype), dtype, group), DRAFT if target else "")

    def profile_memory(self) -> MemoryProfile:
        survey = take_survey(self._spec, self._backend, self._step, self._cache_dtype)
        self._surveyed = survey.memory, survey.footprint
        return survey

    def layer_kinds(self) -> dict[str, int]:
        return layer_kinds(self._step.model)

    def must_untie(self, files: Iterable[Path]) -> bool:
        return self._step.model.must_untie(Checkpoint(files))

    @torch.inference_mode(False)
    @torch.no_grad()
    def load(self, files: Iterable[Path] | None, capacity: Capacity) -> None:
        """Without files, the weights are random."""
        model = self._step.model
        with self._memory_for(
            "the weights",
            "Raise tensor_parallel_size or pipeline_parallel_size, or choose a smaller or quantized model",
        ):
            if files is None:
                load_weights(model, self._context, DummyWeights(self._context.dtype), model.checkpoint_name)
            else:
                checkpoint = Checkpoint(files)
                rename = model.names_in(checkpoint) if model.other_stages else str
                model.load_checkpoint(checkpoint)
                for path in model.other_stages:  # each stage checks its own
                    checkpoint.discard_under(f"{rename(path)}.")
                refuse_unread_tensors(checkpoint, model.unused_tensors)
        self.allocate(capacity)

    @torch.inference_mode(False)
    @torch.no_grad()
    def allocate(self, capacity: Capacity) -> None:
        """The KV cache and the input buffers, in place of any earlier ones."""
        ops, model, transfers = self._context.ops, self._step.model, self._backend.transfers()
        with self._memory_for("the KV cache", _SMALLER_CACHE):
            for layer in self._step.attention.values():
                layer.cache = ops.new_cache(
                    layer.spec, capacity.num_blocks, capacity.block_size, self._cache_dtype
                )
            buffers = InputBuffers(
                ops, transfers, capacity, model.hidden_size, model.position_axes, self._receives
            )
        self._capacity = capacity
        self._dispatcher = Dispatcher(self._step, buffers, self._spec.options.graph_fallback != "error")
        self._capturer = Capturer(self._backend, self._dispatcher, capacity, self._spec.model.vocab_size)
        self._prepare_to_run(capacity)

    def _prepare_to_run(self, capacity: Capacity) -> None:
        model, transfers = self._step.model, self._backend.transfers()
        self._runner = Runner(self._dispatcher, transfers, self._make_proposer())
        self._runner.images = self._image_feed()
        self._grammars = Grammars(self._spec.options, self._spec.model, capacity.max_num_seqs)
        self._runner.masks = Masks(self._grammars)
        if self._spec.model.pooling and self._context.group.rank == 0:  # all have the same hidden states
            self._runner.pooler = Pooler(model, transfers)

    def _image_feed(self) -> ImageFeed | None:
        towers = (module for module in self._step.model.children() if isinstance(module, Tower))
        return ImageFeed(next(towers, None)) if self._spec.model.images else None

    def _make_proposer(self) -> Proposer | None:
        return None

    @torch.inference_mode(False)
    @torch.no_grad()
    def measure(self, graph_rows: int) -> int:
        """`Footprint.measured_work`, if the largest graph has that many rows. `allocate` must follow."""
        work = self._peak_work(graph_rows)
        before, footprint = self._surveyed
        cache = self._capacity.num_blocks * self._capacity.block_size * footprint.cache_per_token
        workspaces = before.free - self._backend.memory().free - footprint.weights - cache
        return work + max(0, workspaces)

    def _peak_work(self, graph_rows: int) -> int:
        backend, capacity = self._backend, self._capacity

        def peak(rows: int, sampling: SamplingSpec) -> int:
            sampling = POOLED if self._spec.model.pooling else sampling
            plan = fullest_plan(capacity, rows, sampling, self._spec.model.vocab_size)
            return backend.peak_memory(partial(self._run_alone, plan))

        with self._memory_for("the largest step", _SMALLER_STEPS):
            step = peak(capacity.max_num_batched_tokens, COSTLIEST)
            # The graphs' pool stays beside what eager steps take, and is as large as its largest graph needs.
            graphs = peak(graph_rows, PLAIN) + backend.graph_overhead if graph_rows else 0
        return step + graphs

    def _run_alone(self, plan: StepPlan) -> object:
        return self._runner.execute(plan)

    @torch.inference_mode(False)
    @torch.no_grad()
    def audit(self, graph: GraphKey | None = None) -> Findings:
        with self._memory_for("the audit", _SMALLER_CACHE):
            return self._capturer.audit(graph)

    def graph_support(self, findings: Findings) -> GraphSupport:
        support = self._backend.graph_support(not findings.operators and not findings.hazards)
        if self._step.model.keeps_rows_apart and self._backend.graph_support(True).skips_padding:
            return replace(
                support, max_default_sizes=min(support.max_default_sizes or _FEW_SIZES, _FEW_SIZES)
            )
        return support

    @torch.inference_mode(False)
    @torch.no_grad()
    def capture(self, plan: GraphPlan, findings: Findings | None) -> CaptureFailure | None:
        if self._grammars and not self._is_draft:
            self._grammars.index_if_expected()
        return self._capturer.capture(plan, findings, self._spec.options.verify_graphs)

    def execute(self, plan: StepPlan) -> StepResult:
        recording = torch.is_grad_enabled()
        try:
            torch._C._set_grad_enabled(False)  # no_grad() is several Python calls, each with cold caches
            return self._runner.execute(plan)
        except Exception:
            with self._memory_for_a_step():  # entered only now, as it costs microseconds
                raise
        finally:
            torch._C._set_grad_enabled(recording)

    def launch(self, plan: StepPlan) -> None:
        with torch.no_grad():
            self._runner.launch(plan)

    def finish(self) -> StepResult:
        with self._memory_for_a_step():
            return self._runner.finish()

    def abandon(self) -> None:
        self._runner.abandon()

    def graph_report(self) -> dict[str, Any]:
        return self._dispatcher.report()

    def profile(self, keep_measuring: bool) -> dict[str, float]:
        return self._backend.profile(keep_measuring)

    def _memory_for_a_step(self) -> AbstractContextManager[None]:
        return self._memory_for("a step", _SMALLER_CACHE)

    @contextmanager
    def _memory_for(self, what: str, remedy: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._backend.is_out_of_memory(error):
                raise
            raise EngineError(
                f"The {self._backend.device} device ran out of memory for {what}. {remedy}. "
                f"Another process may have taken some since start-up began. ({str(error).partition('. If ')[0]})"
            ) from None
