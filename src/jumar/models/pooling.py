"""Any language model as a pooling model: its output head goes, and the task's own head comes."""

import re

import torch
from torch import Tensor, nn

from jumar.config.pooling import Pooling, Projection
from jumar.layers import LayerContext, Linear, OutputHead, Weights
from jumar.loading.weights import Checkpoint
from jumar.models.decoder import CausalLM
from jumar.quantization.base import FloatFormat

HEAD = "pooling_head"
"""Where a converted model keeps the module that takes hidden states to results."""


class _Projection(Linear):
    """Whole on every rank: it is small, and so the rank that pools needs no other."""

    def __init__(self, context: LayerContext, inputs: int, projection: Projection) -> None:
        format = context.weight_format.unconverted() if projection.file is None else FloatFormat()
        super().__init__(context.with_format(format), inputs, projection.width, projection.bias)
        self.projection = projection
        self.activation = getattr(nn, projection.activation)()

    def weight_bytes(self, name: str) -> int:
        return super().weight_bytes(self.projection.name)

    def load(self, weights: Weights, name: str) -> None:
        file = self.projection.file
        super().load(Checkpoint([file]) if file else weights, self.projection.name)

    def forward(self, x: Tensor) -> Tensor:
        out = super().forward(x)
        if isinstance(self.activation, nn.Identity | nn.ReLU):
            return self.activation(out)
        # torch takes a tensor's last few values through scalar code, which rounds in its own way. Which
        # row those belong to would depend on the batch.
        return torch.stack([self.activation(row) for row in out])


def convert_for_pooling(model: CausalLM, pooling: Pooling) -> None:
    """Before any weights are loaded. `model.logits` cannot be called afterwards."""
    unused = ["lm_head"] if pooling.head and not pooling.head[0].file else ["lm_head", "score"]
    for path, module in list(model.named_modules()):
        if isinstance(module, OutputHead):
            parent, _, name = path.rpartition(".")
            setattr(model.get_submodule(parent), name, None)
            unused.append(model.checkpoint_name(path))
    model.unused_tensors = (*model.unused_tensors, *(rf"^{re.escape(name)}\." for name in unused))
    widths = [model.hidden_size, *(projection.width for projection in pooling.head)]
    layers = [_Projection(model.context, *pair) for pair in zip(widths, pooling.head, strict=False)]
    model.add_module(HEAD, nn.Sequential(*layers))
