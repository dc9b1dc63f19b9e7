"""One rank's part of a model: how it is built and loaded, and the step that its graphs hold."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from jumar.errors import ConfigError
from jumar.layers import PagedAttention
from jumar.layers.recurrent import RecurrentLayer
from jumar.loading.model_loader import load_weights, refuse_unread_tensors
from jumar.loading.weights import DummyWeights
from jumar.models.conversions import Stage, decoder_of
from jumar.models.decoder import CausalLM
from jumar.models.mtp import PredictionHead
from jumar.ops.backend import Backend
from jumar.ops.group import Group
from jumar.ops.operators import Operators
from jumar.ops.types import KVCache, SamplingInputs
from jumar.steps import Capacity
from jumar.worker.buffers import StepInputs
from jumar.worker.spec import DTYPES, WorkerSpec

_NOTHING = torch.empty(0, device="cpu")


class StepOutputs(NamedTuple):
    hidden: Tensor  # [rows, hidden_size]
    logits: Tensor = _NOTHING  # [samples, vocab_size]
    tokens: Tensor = _NOTHING  # [samples]
    residual: Tensor | None = None  # like `hidden`, from a pipeline's earlier stages


# The work around the model's `forward` is in modules, so that a hazard there has an eager piece to go in.


class _Embed(nn.Module):
    def forward(self, model: CausalLM, inputs: StepInputs) -> Tensor:
        ops, embeddings = model.context.ops, model.embed(inputs.tokens)
        if not isinstance(model, PredictionHead):
            return ops.replace_rows(embeddings, inputs.replaced, inputs.replacements)
        # The target's hidden states come as replacements. In a dummy batch, which has none, embeddings stand in.
        copy = ops.scale(embeddings, 1.0)  # as `replace_rows` may overwrite it
        return model.combine(embeddings, ops.replace_rows(copy, inputs.replaced, inputs.replacements))


class _Logits(nn.Module):
    def forward(self, model: CausalLM, hidden: Tensor, rows: Tensor) -> Tensor:
        return model.logits(model.context.ops.take_rows(hidden, rows))


class _SampleTokens(nn.Module):
    def forward(self, ops: Operators, logits: Tensor, sampling: SamplingInputs) -> Tensor:
        return ops.greedy(logits) if ops.draws_after_step else ops.sample(logits, sampling)


class ModelStep:
    """The device work of one step, from token ids to sampled tokens.

    A pooling model's ends at the hidden states. A pipeline stage's starts from the stage before it, which it
    reads from fixed buffers, so that its graphs hold no message.
    """

    def __init__(
        self, model: CausalLM, name: str = "", stage: Stage | None = None, pools: bool = False
    ) -> None:
        """`name` goes before the names of its modules, to tell them from another model's."""
        self.model = model
        self.ops = model.context.ops
        self.is_first_stage = stage is None or stage.is_first
        self.is_last_stage = stage is None or stage.is_last
        self.skips_padding = False
        """Set only when no torch operator would meet the unwritten rows."""
        self._decoder = decoder_of(model) if stage else None
        self.samples = self.is_last_stage and not pools
        if self.samples:
            model.skip_unread_rows()
        self._embed, self._logits, self._sample = _Embed(), _Logits(), _SampleTokens()
        around = {"<embed>": self._embed, "<logits>": self._logits, "<sampler>": self._sample}
        self.modules: dict[str, nn.Module] = dict(model.named_modules(prefix=name))
        self.modules |= {f"{name}.{label}".lstrip("."): module for label, module in around.items()}
        self.attention = {name: m for name, m in self.modules.items() if isinstance(m, PagedAttention)}
        self.recurrent = {name: m for name, m in self.modules.items() if isinstance(m, RecurrentLayer)}

    def __call__(self, inputs: StepInputs) -> StepOutputs:
        with self.live_rows(inputs):
            hidden, residual = self._hidden_states(inputs)
        if not self.samples:
            return StepOutputs(hidden, residual=residual)
        with self.ops.live_rows(self._live(inputs.live_samples), len(inputs.sample_rows)):
            logits = self._logits(self.model, hidden, inputs.sample_rows)
            return StepOutputs(hidden, logits, self._sample(self.ops, logits, inputs.sampling))

    def live_rows(self, inputs: StepInputs) -> AbstractContextManager[None]:
        """Within this, operators that can skip the padding rows do."""
        return self.ops.live_rows(self._live(inputs.live_rows), inputs.tokens.shape[0])

    def _live(self, count: Tensor) -> Tensor | None:
        return count if self.skips_padding or self.model.keeps_rows_apart else None

    def _hidden_states(self, inputs: StepInputs) -> tuple[Tensor, Tensor | None]:
        """Run the layers. An early pipeline stage also returns the residual, for the next one's first norm."""
        if self._decoder is None:
            return self.model(self._embed(self.model, inputs), inputs.batch), None
        x, residual = inputs.received or (self._embed(self.model, inputs), None)
        x, residual = self._decoder.run_layers(x, residual, inputs.batch)
        return (self._decoder.norm(x, residual)[0], None) if self.is_last_stage else (x, residual)


def _default_dtype(spec: WorkerSpec, backend: Backend) -> torch.dtype:
    """The checkpoint's as the device holds it, unless the model would then overflow. A CPU computes in fp32."""
    dtype = backend.storage_dtype(spec.stored_as)
    at_risk = dtype == torch.float16 and spec.model_class.overflows_float16
    if at_risk and backend.operators(dtype).activation_dtype == dtype:
        return torch.bfloat16 if backend.storage_dtype(torch.bfloat16) == torch.bfloat16 else torch.float32
    return dtype


class ModelShard:
    """The layers and slices of a model that one rank holds. It has no weights until `load`."""

    def __init__(
        self,
        spec: WorkerSpec,
        backend: Backend,
        group: Group,
        stage: Stage | None = None,
        name: str = "",
        head_of: CausalLM | None = None,
    ) -> None:
        """With `head_of`, this is that model's multi-token prediction head."""
        dtype = DTYPES.get(spec.options.dtype) or _default_dtype(spec, backend)
        self.spec = spec
        self.model = (
            PredictionHead(head_of) if head_of else spec.build(backend.operators(dtype), dtype, group, stage)
        )
        self.step = ModelStep(self.model, name, stage, pools=bool(spec.model.pooling))
        self.cache_dtype = self._choose_cache_dtype(backend, dtype)

    def _choose_cache_dtype(self, backend: Backend, dtype: torch.dtype) -> torch.dtype:
        if self.spec.options.kv_cache_dtype != "int8":
            return DTYPES.get(self.spec.options.kv_cache_dtype, dtype)
        if not backend.has_int8_cache:
            obstacle = f"on {backend.describe()}, whose back end has no such cache"
        elif any(layer.spec.latent for layer in self.step.attention.values()):
            obstacle = "for a model with latent attention (MLA)"
        else:
            return torch.int8
        raise ConfigError(f"kv_cache_dtype='int8' is not supported {obstacle}. Leave kv_cache_dtype out.")

    @torch.inference_mode(False)
    @torch.no_grad()
    def load(self, files: Iterable[Path] | None) -> None:
        """Read the weights. Without files, they are random."""
        model = self.model
        if files is None:
            load_weights(model, model.context, DummyWeights(model.context.dtype), model.checkpoint_name)
            return
        checkpoint = self.spec.open_checkpoint(files)
        rename = model.names_in(checkpoint) if model.other_stages else str
        model.load_checkpoint(checkpoint)
        for path in model.other_stages:  # each stage checks its own
            checkpoint.discard_under(f"{rename(path)}.")
        refuse_unread_tensors(
            checkpoint, (*model.unused_tensors, *model.context.weight_format.unused_tensors)
        )

    def allocate_caches(self, capacity: Capacity) -> None:
        """Give each layer its KV cache or its states. Any earlier ones are freed first, to make room."""
        ops, attention, recurrent = self.step.ops, self.step.attention.values(), self.step.recurrent.values()
        for layer in attention:
            vars(layer).pop("cache", None)
        for stateful in recurrent:
            vars(stateful).pop("state", None)
        caches: dict[object, KVCache] = {}
        for layer in attention:
            blocks = (
                capacity.num_window_blocks
                if capacity.window and layer.spec.frees_blocks
                else capacity.num_blocks
            )
            if layer.cache_key not in caches:
                caches[layer.cache_key] = ops.new_cache(
                    layer.spec, blocks, capacity.block_size, self.cache_dtype
                )
            layer.cache = caches[layer.cache_key]
        for stateful in recurrent:
            stateful.state = ops.new_states(capacity.num_states, stateful.state_shape)
