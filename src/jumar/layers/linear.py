"""Layers that are one matrix. Wherever a size may be a `Share`, the matrix is split among the ranks."""

from torch import Tensor

from jumar.layers.base import Layer, LayerContext, Part, Weights
from jumar.layers.matrices import load_matrix, matrix_bytes
from jumar.ops.group import Share
from jumar.ops.types import Matrix

Size = int | Share


def as_share(size: Size) -> Share:
    return size if isinstance(size, Share) else Share(size, range(size))


class Linear(Layer):
    """`out_features` may be a dict of sibling layers in the checkpoint, which are then fused in that order.

    With a share of the outputs, each rank keeps its own. With a share of the inputs, the ranks' results are added,
    unless `reduce_results` is false and the caller does that.
    """

    weight: Matrix

    def __init__(
        self,
        context: LayerContext,
        in_features: Size,
        out_features: Size | dict[str, Size],
        bias: bool = False,
        reduce_results: bool = True,
    ) -> None:
        super().__init__(context)
        self.columns = as_share(in_features)
        self.reduce_results = reduce_results and len(self.columns.own) < self.columns.total
        named = out_features if isinstance(out_features, dict) else {"": out_features}
        self.outputs = {name: as_share(size) for name, size in named.items()}
        self.output_sizes = [len(share.own) for share in self.outputs.values()]
        self.has_bias = bias
        self.bias: Tensor | None = None

    def _parts(self, name: str) -> list[Part]:
        parent = name[: name.rfind(".") + 1]
        return [
            Part.of(parent + sibling if sibling else name, share, self.columns.total)
            for sibling, share in self.outputs.items()
        ]

    def weight_bytes(self, name: str) -> int:
        return matrix_bytes(self.context, [self._parts(name)], self.columns)

    def load(self, weights: Weights, name: str) -> None:
        matrix, self.bias = load_matrix(self.context, weights, self._parts(name), self.columns, self.has_bias)
        self.weight = self.ops.finish_matrix(matrix)

    def forward(self, x: Tensor) -> Tensor:
        out = self.ops.linear(x, self.weight, self.bias)
        return self.context.group.all_reduce(out) if self.reduce_results else out


class OutputHead(Linear):
    """Each rank computes a share of the vocabulary, and all get the whole."""

    def __init__(self, context: LayerContext, hidden_size: int, vocab_size: int) -> None:
        super().__init__(context, hidden_size, context.group.padded_share(vocab_size))
        self.vocab_size = vocab_size

    def forward(self, x: Tensor) -> Tensor:
        return self.context.group.all_gather(super().forward(x), self.vocab_size)


class Embedding(Layer):
    weight: Matrix

    def __init__(
        self, context: LayerContext, vocab_size: int, hidden_size: int, tied_to: str | None = None
    ) -> None:
        """`tied_to` names an output head that shares the matrix. A checkpoint may keep it under either name."""
        super().__init__(context)
        self.vocabulary = context.group.padded_share(vocab_size)
        self.columns = as_share(hidden_size)
        self.tied_to = tied_to
        # Looking rows up costs no bandwidth, so only a matrix that is also the head is worth converting.
        self._storage = (
            context if tied_to and context.quantization.format == "int8" else context.unquantized()
        )

    def weight_bytes(self, name: str) -> int:
        return matrix_bytes(
            self._storage, [[Part.of(name, self.vocabulary, self.columns.total)]], self.columns
        )

    def load(self, weights: Weights, name: str) -> None:
        if self.tied_to and weights.has(f"{self.tied_to}.weight") and not weights.has(f"{name}.weight"):
            name = self.tied_to
        part = Part.of(name, self.vocabulary, self.columns.total)._replace(is_lookup=not self.tied_to)
        self.weight = load_matrix(self._storage, weights, [part], self.columns).matrix

    def forward(self, ids: Tensor) -> Tensor:
        """All ranks but the one that holds a token add zeros."""
        return self.context.group.all_reduce(self.ops.embed(ids, self.weight, self.vocabulary.own.start))

    def project(self, hidden: Tensor) -> Tensor:
        """The matrix as an output head."""
        return self.context.group.all_gather(self.ops.linear(hidden, self.weight), self.vocabulary.total)
