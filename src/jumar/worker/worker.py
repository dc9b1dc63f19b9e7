"""One rank, through the stages of start-up and then step by step."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from jumar.config.graphs import CaptureFailure, GraphSupport
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.errors import ModelError
from jumar.graphs.findings import Findings
from jumar.graphs.plan import GraphKey, GraphPlan
from jumar.layers import LayerContext, Linear, OutputHead, SparseMLP
from jumar.loading.model_loader import empty_parameters, load_weights, refuse_unread_tensors, weight_bytes
from jumar.loading.weights import Checkpoint, DummyWeights
from jumar.models.decoder import CausalLM
from jumar.models.settings import Settings
from jumar.models.shrink import layer_kinds
from jumar.ops.backend import Backend, Memory
from jumar.ops.group import Group, Rendezvous
from jumar.ops.operators import Operators
from jumar.steps import Capacity, StepPlan, StepResult
from jumar.worker.buffers import InputBuffers
from jumar.worker.capturer import Capturer
from jumar.worker.dispatcher import Dispatcher
from jumar.worker.runner import Runner
from jumar.worker.sizing import Footprint
from jumar.worker.step import Step

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass(frozen=True)
class WorkerSpec:
    options: EngineOptions
    model: ModelConfig
    model_class: type[CausalLM]
    backend: type[Backend]

    def build(self, ops: Operators, dtype: torch.dtype, group: Group) -> CausalLM:
        """One rank's model, without weights."""
        context = LayerContext(
            ops, dtype, group, self.options.enable_expert_parallel, self.model.quantization
        )
        with empty_parameters():
            return self.model_class(Settings(self.model.hf), context).eval()


@dataclass(frozen=True)
class Survey:
    """What a rank knows before it has any weights."""

    device: str
    dtype: str
    cache_dtype: str
    memory: Memory
    footprint: Footprint
    attention: frozenset[str]
    notes: tuple[str, ...]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Worker:
    """Call `survey`, `load`, optionally `audit`, then `capture`, and from then on `execute`."""

    def __init__(self, spec: WorkerSpec, rendezvous: Rendezvous | None = None) -> None:
        options = spec.options
        self._spec = spec
        self._backend = spec.backend(rendezvous.rank, rendezvous.size) if rendezvous else spec.backend()
        group = self._backend.join(rendezvous) if rendezvous else Group()
        self._stored_as = _DTYPES.get(spec.model.hf["dtype"], torch.float32)
        dtype = _DTYPES.get(options.dtype) or self._backend.storage_dtype(self._stored_as)
        self._cache_dtype = _DTYPES.get(options.kv_cache_dtype, dtype)
        self._step = Step(spec.build(self._backend.operators(dtype), dtype, group))
        self._context = self._step.model.context

    def survey(self) -> Survey:
        ops, model, vocabulary = self._context.ops, self._step.model, self._spec.model.vocab_size
        cache = sum(
            ops.cache_bytes_per_token(a.spec, self._cache_dtype) for a in self._step.attention.values()
        )
        if not cache:
            raise ModelError(f"{type(model).__name__} has no PagedAttention layer, so it keeps no KV cache.")
        layers = [m for m in model.modules() if not isinstance(m, OutputHead)]
        # A row's peak: the widest product, as much again for what is made from it, and a few hidden states.
        widest = max(
            [0]
            + [2 * sum(layer.widths) for layer in layers if isinstance(layer, Linear)]
            + [layer.values_per_row() for layer in layers if isinstance(layer, SparseMLP)]
        )
        row = (widest + 6 * model.hidden_size) * ops.activation_dtype.itemsize
        footprint = Footprint(
            weight_bytes(model, self._context, model.checkpoint_name), cache, row, 4 * vocabulary
        )
        dtype, notes = self._context.dtype, []
        if self._spec.options.dtype == "auto" and dtype != self._stored_as:
            notes.append(
                f"The checkpoint is in {_name(self._stored_as)}; this device runs it in {_name(dtype)}."
            )
        names = _name(dtype), _name(self._cache_dtype)
        attention = frozenset(self._step.attention)
        return Survey(
            self._backend.describe(), *names, self._backend.memory(), footprint, attention, tuple(notes)
        )

    def layer_kinds(self) -> dict[str, int]:
        return layer_kinds(self._step.model)

    @torch.inference_mode(False)
    @torch.no_grad()
    def load(self, files: list[Path] | None, capacity: Capacity) -> None:
        """Without files, the weights are random."""
        ops, model = self._context.ops, self._step.model
        if files is None:
            load_weights(model, self._context, DummyWeights(self._context.dtype), model.checkpoint_name)
        else:
            checkpoint = Checkpoint(files)
            load_weights(model, self._context, checkpoint, model.checkpoint_name)
            refuse_unread_tensors(checkpoint, model.unused_tensors)
        for layer in self._step.attention.values():
            layer.cache = ops.new_cache(
                layer.spec, capacity.num_blocks, capacity.block_size, self._cache_dtype
            )
        buffers = InputBuffers(ops, capacity, model.hidden_size, model.position_axes)
        self._dispatcher = Dispatcher(self._step, buffers, self._spec.options.graph_fallback != "error")
        self._capturer = Capturer(self._backend, self._dispatcher, capacity, self._spec.model.vocab_size)
        self._runner = Runner(self._dispatcher)

    @torch.inference_mode(False)
    @torch.no_grad()
    def audit(self, graph: GraphKey | None = None) -> Findings:
        return self._capturer.audit(graph)

    def graph_support(self, findings: Findings) -> GraphSupport:
        return self._backend.graph_support(not findings.operators and not findings.hazards)

    @torch.inference_mode(False)
    @torch.no_grad()
    def capture(self, plan: GraphPlan, findings: Findings | None) -> CaptureFailure | None:
        return self._capturer.capture(plan, findings, self._spec.options.verify_graphs)

    def execute(self, plan: StepPlan) -> StepResult:
        with torch.no_grad():
            return self._runner.execute(plan)

    def graph_report(self) -> dict[str, Any]:
        return self._dispatcher.report()

    def profile(self, keep_measuring: bool) -> dict[str, float]:
        return self._backend.profile(keep_measuring)
