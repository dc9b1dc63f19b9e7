"""Layers that are one matrix."""

import torch
from torch import Tensor

from jumar.layers.base import Layer, LayerContext, Weights
from jumar.ops.types import Matrix


def _load_matrix(context: LayerContext, weights: Weights, parts: dict[str, int], in_features: int) -> Matrix:
    matrix = context.ops.new_matrix(sum(parts.values()), in_features, context.dtype)
    row = 0
    for name, out_features in parts.items():
        for chunk in weights.row_chunks(f"{name}.weight", (out_features, in_features)):
            context.ops.write_matrix(matrix, row, chunk)
            row += len(chunk)
    return matrix


class Linear(Layer):
    """`out_features` may be a dict of sibling layers in the checkpoint, which are then fused in that order."""

    weight: Matrix

    def __init__(
        self, context: LayerContext, in_features: int, out_features: int | dict[str, int], bias: bool = False
    ) -> None:
        super().__init__(context)
        self.in_features = in_features
        self.siblings = out_features if isinstance(out_features, dict) else None
        self.widths = list(out_features.values()) if isinstance(out_features, dict) else [out_features]
        self.has_bias = bias
        self.bias: Tensor | None = None

    def weight_bytes(self) -> int:
        return sum(self.widths) * self.in_features * self.context.dtype.itemsize

    def load(self, weights: Weights, name: str) -> None:
        parent = name[: name.rfind(".") + 1]
        names = [parent + sibling for sibling in self.siblings] if self.siblings else [name]
        parts = dict(zip(names, self.widths, strict=True))
        self.weight = _load_matrix(self.context, weights, parts, self.in_features)
        if self.has_bias:
            biases = [weights.read(f"{part}.bias", (width,)) for part, width in parts.items()]
            self.bias = self.context.vector(torch.cat(biases))

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.weight, self.bias)


class Embedding(Layer):
    weight: Matrix

    def __init__(
        self, context: LayerContext, vocab_size: int, width: int, tied_to: str | None = None
    ) -> None:
        """`tied_to` names an output head that shares the matrix. A checkpoint may keep it under either name."""
        super().__init__(context)
        self.vocab_size = vocab_size
        self.width = width
        self.tied_to = tied_to

    def weight_bytes(self) -> int:
        return self.vocab_size * self.width * self.context.dtype.itemsize

    def load(self, weights: Weights, name: str) -> None:
        if self.tied_to and weights.has(f"{self.tied_to}.weight") and not weights.has(f"{name}.weight"):
            name = self.tied_to
        self.weight = _load_matrix(self.context, weights, {name: self.vocab_size}, self.width)

    def forward(self, ids: Tensor) -> Tensor:
        return self.ops.embed(ids, self.weight)

    def project(self, hidden: Tensor) -> Tensor:
        """The matrix as an output head."""
        return self.ops.linear(hidden, self.weight)
