"""One step on the device, from token ids to drawn tokens. This is what a graph holds."""

from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from jumar.layers import PagedAttention
from jumar.models.decoder import CausalLM
from jumar.ops.operators import Operators
from jumar.ops.types import SamplingInputs
from jumar.worker.buffers import StepInputs


class StepOutputs(NamedTuple):
    hidden: Tensor  # [rows, hidden_size]
    logits: Tensor  # [samples, vocabulary]
    tokens: Tensor  # [samples]
    residual: Tensor | None = None  # like `hidden`, from a pipeline's earlier stages


# The stages around the model's `forward` are modules, so that a hazard in one of them has a piece to go in.


class _Feed(nn.Module):
    def forward(self, model: CausalLM, inputs: StepInputs) -> Tensor:
        return model.context.ops.replace_rows(
            model.embed(inputs.tokens), inputs.replaced, inputs.replacements
        )


class _Head(nn.Module):
    def forward(self, model: CausalLM, hidden: Tensor, rows: Tensor) -> Tensor:
        return model.logits(model.context.ops.take_rows(hidden, rows))


class _Sampler(nn.Module):
    def forward(self, ops: Operators, logits: Tensor, draws: SamplingInputs) -> Tensor:
        return ops.sample(logits, draws)


class Step:
    def __init__(self, model: CausalLM, name: str = "", feed: nn.Module | None = None) -> None:
        """`name` goes before the names of its modules, to tell them from another model's."""
        self.model = model
        self.ops = model.context.ops
        self.skips_padding = False
        """Set only when no torch operator would meet the unwritten rows."""
        self._feed, self._head, self._sampler = feed or _Feed(), _Head(), _Sampler()
        stages = {"<embed>": self._feed, "<logits>": self._head, "<sampler>": self._sampler}
        self.modules: dict[str, nn.Module] = dict(model.named_modules(prefix=name))
        self.modules |= {f"{name}.{label}".lstrip("."): stage for label, stage in stages.items()}
        self.attention = {name: m for name, m in self.modules.items() if isinstance(m, PagedAttention)}

    def _live(self, count: Tensor) -> Tensor | None:
        return count if self.skips_padding or self.model.keeps_rows_apart else None

    def live_rows(self, inputs: StepInputs) -> AbstractContextManager[None]:
        return self.ops.live_rows(self._live(inputs.live_rows), inputs.tokens.shape[0])

    def _hidden_states(self, inputs: StepInputs) -> Tensor:
        return self.model(self._feed(self.model, inputs), inputs.batch)

    def __call__(self, inputs: StepInputs) -> StepOutputs:
        ops, model = self.ops, self.model
        with self.live_rows(inputs):
            hidden = self._hidden_states(inputs)
        with ops.live_rows(self._live(inputs.live_samples), len(inputs.sample_rows)):
            logits = self._head(model, hidden, inputs.sample_rows)
            return StepOutputs(hidden, logits, self._sampler(ops, logits, inputs.draws))


class PoolingStep(Step):
    """Ends at the hidden states, with no logits and no tokens."""

    def __init__(self, model: CausalLM, name: str = "") -> None:
        super().__init__(model, name)
        self._nothing = torch.empty(0, device="cpu")

    def __call__(self, inputs: StepInputs) -> StepOutputs:
        with self.live_rows(inputs):
            hidden = self._hidden_states(inputs)
        return StepOutputs(hidden, self._nothing, self._nothing)
