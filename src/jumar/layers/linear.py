"""Layers that are one matrix."""

from collections.abc import Callable, Sequence
from itertools import accumulate

from torch import Tensor

from jumar.layers.base import Layer, LayerContext
from jumar.layers.matrices import load_matrix, matrix_bytes
from jumar.ops.group import Share
from jumar.ops.types import Matrix
from jumar.quantization.shards import Shard, Weights

Size = int | Share


def as_share(size: Size) -> Share:
    return size if isinstance(size, Share) else Share(size, range(size))


def block_rows(rows: Share, block: int) -> range:
    """This rank's rows of one block, in a tensor that holds several blocks of `rows.total` rows."""
    return range(block * rows.total + rows.own.start, block * rows.total + rows.own.stop)


def sections_of(shares: Sequence[Share]) -> list[Share]:
    """The same shares, of a tensor that holds their axes end to end."""
    *starts, total = accumulate((share.total for share in shares), initial=0)
    return [
        Share(total, range(at + own.start, at + own.stop))
        for at, (_, own) in zip(starts, shares, strict=True)
    ]


class Linear(Layer):
    """A linear layer, which is column-parallel given a `Share` of the outputs and row-parallel given one of the inputs.

    A row-parallel layer sums the ranks' results, unless `reduce_results` is false and the caller does that.
    `out_features` may be a dict of sibling layers in the checkpoint, which are then fused in that order.
    """

    weight: Matrix
    takes_adapters = True
    """False where its rows or columns do not lie as in transformers' layer of the same name."""
    add_adapters: Callable[[Tensor, Tensor], Tensor] | None = None
    """With `enable_lora`, adds each row's update to the product, given that and the input. The worker sets it."""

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

    def shards(self, name: str) -> list[Shard]:
        """This rank's rows of the checkpoint's layers, in the order of the outputs."""
        parent = name[: name.rfind(".") + 1]
        return [
            Shard.of(parent + sibling if sibling else name, share, self.columns.total)
            for sibling, share in self.outputs.items()
        ]

    def weight_bytes(self, name: str) -> int:
        return matrix_bytes(self.context, [self.shards(name)], self.columns)

    def load(self, weights: Weights, name: str) -> None:
        matrix, self.bias = load_matrix(self.context, weights, self.shards(name), self.columns, self.has_bias)
        self.weight = self.ops.finish_matrix(matrix)

    def forward(self, x: Tensor) -> Tensor:
        out = self.ops.linear(x, self.weight, self.bias)
        if self.add_adapters:
            out = self.add_adapters(out, x)
        return self.context.group.all_reduce(out) if self.reduce_results else out


class SlicedLinear(Linear):
    """A column-parallel layer of which a rank takes several runs of rows, as where one tensor holds q, k and v."""

    def __init__(
        self, context: LayerContext, in_features: int, runs: dict[str, list[Share]], bias: bool = False
    ) -> None:
        super().__init__(context, in_features, {name: own[0] for name, own in runs.items()}, bias)
        self.runs = list(runs.values())
        self.output_sizes = [len(run.own) for own in self.runs for run in own]

    def shards(self, name: str) -> list[Shard]:
        tensors = zip(super().shards(name), self.runs, strict=True)
        return [shard._replace(rows=run.own) for shard, own in tensors for run in own]


def fused_linear(
    context: LayerContext, in_features: int, names: Sequence[str], outputs: Sequence[Share], bias: bool
) -> Linear:
    """Several projections of one input. A checkpoint has a name for each, or one for them all end to end."""
    if len(names) == 1:
        return SlicedLinear(context, in_features, {names[0]: sections_of(outputs)}, bias)
    return Linear(context, in_features, dict(zip(names, outputs, strict=True)), bias)


class OutputHead(Linear):
    """The column-parallel projection to logits, which every rank then gathers."""

    def __init__(self, context: LayerContext, hidden_size: int, vocab_size: int) -> None:
        super().__init__(context, hidden_size, context.group.padded_share(vocab_size))
        self.vocab_size = vocab_size

    def forward(self, x: Tensor) -> Tensor:
        return self.context.group.all_gather(super().forward(x), self.vocab_size)


class Embedding(Layer):
    """A vocabulary-parallel embedding."""

    weight: Matrix
    first_row = 0
    """The row that id 0 takes."""

    def __init__(
        self, context: LayerContext, vocab_size: int, hidden_size: int, tied_to: str | None = None
    ) -> None:
        """`tied_to` names an output head that shares the matrix. A checkpoint may keep it under either name."""
        super().__init__(context.with_format(context.weight_format.for_embedding(bool(tied_to))))
        self.vocabulary = context.group.padded_share(vocab_size)
        self.columns = as_share(hidden_size)
        self.tied_to = tied_to

    def _shards(self, name: str) -> list[Shard]:
        return [Shard.of(name, self.vocabulary, self.columns.total)._replace(is_lookup=not self.tied_to)]

    def weight_bytes(self, name: str) -> int:
        return matrix_bytes(self.context, [self._shards(name)], self.columns)

    def load(self, weights: Weights, name: str) -> None:
        if self.tied_to and weights.has(f"{self.tied_to}.weight") and not weights.has(f"{name}.weight"):
            name = self.tied_to
        matrix, _ = load_matrix(self.context, weights, self._shards(name), self.columns)
        self.weight = self.ops.finish_tied(matrix) if self.tied_to else matrix

    def forward(self, ids: Tensor) -> Tensor:
        # All ranks but the one that holds a token add zeros.
        rows = self.ops.embed(ids, self.weight, self.vocabulary.own.start - self.first_row)
        return self.context.group.all_reduce(rows)

    def project(self, hidden: Tensor) -> Tensor:
        """The matrix as an output head."""
        return self.context.group.all_gather(self.ops.linear(hidden, self.weight), self.vocabulary.total)
