"""Layers that are one matrix, and the loading of a rank's share of any matrix."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from jumar.config.quantization import Packing, Scheme
from jumar.errors import ModelError
from jumar.layers.base import Layer, LayerContext
from jumar.ops.group import Share
from jumar.ops.packed import MixedMatrix, PackedOperators
from jumar.ops.types import Matrix, join_scalings
from jumar.quantization.packed import load_packed, own_packing
from jumar.quantization.shards import Shard, ShardLoader, Weights, fuse_scalings

Size = int | Share
Stack = Sequence[Sequence[Shard]]
"""For each matrix of a stack, the layers that read one input and are fused into it, in order."""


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


def _parts(
    context: LayerContext, weights: Weights | None, stack: Stack
) -> list[tuple[Packing | None, Stack]]:
    """The runs of fused layers that are stored alike, each with its packing. Most stacks are one run."""
    runs: list[tuple[Packing | None, list[list[Shard]]]] = []
    for shards in zip(*stack, strict=True):
        packing, *others = (context.weight_format.packing(shard, weights) for shard in shards)
        for shard, other in zip(shards[1:], others, strict=True):
            if other != packing:
                raise ModelError(
                    f"{shards[0].layer} is stored as {packing or 'floats'} but {shard.layer} as "
                    f"{other or 'floats'}. Jumar runs them as one stack, so quantize them alike."
                )
        if not runs or runs[-1][0] != packing or (packing and packing.permuted):
            runs.append((packing, [[] for _ in stack]))
        for fused, shard in zip(runs[-1][1], shards, strict=True):
            fused.append(shard)
    return list(runs)


def matrix_bytes(context: LayerContext, stack: Stack, columns: Share) -> int:
    ops, format, depth, total = context.ops, context.weight_format, len(columns.own), 0
    for packing, part in _parts(context, None, stack):
        rows = sum(len(shard.rows) for shard in part[0])
        if packing is None:
            scheme = format.scheme([shard.layer for fused in part for shard in fused])
            total += rows * format.row_bytes(scheme, depth, context.dtype)
            continue
        own = own_packing(packing, part[0][0], columns)
        stays_packed = isinstance(ops, PackedOperators) and ops.packed_bytes(own, rows, depth)
        total += stays_packed or rows * depth * context.dtype.itemsize
    return total * len(stack)


def _load_packed(
    context: LayerContext, weights: Weights, stack: Stack, columns: Share, bias: bool, packing: Packing | None
) -> tuple[Matrix, list[list[Tensor | None]]]:
    """Without `packing` the layers differ, and are expanded into one matrix of floats."""
    ops, format, depth = context.ops, context.weight_format, len(columns.own)
    rows = sum(len(shard.rows) for shard in stack[0])
    own = packing and own_packing(packing, stack[0][0], columns)
    matrices: Matrix
    if own and isinstance(ops, PackedOperators) and ops.packed_bytes(own, rows, depth):
        matrices = ops.new_packed(own, rows, depth, len(stack))
        if own.permuted:
            matrices.order = torch.empty(len(stack), depth, dtype=torch.int32, device=ops.device)
    else:
        matrices = ops.new_matrix(rows, depth, context.dtype, len(stack))
    biases: list[list[Tensor | None]] = [[] for _ in stack]
    for index, fused in enumerate(stack):
        matrix, row = matrices.expert(index), 0
        for shard in fused:
            loader = ShardLoader(ops, context.dtype, weights, Scheme.FLOAT, shard, columns, matrix, row)
            if stored := packing or format.packing(shard, weights):
                load_packed(format, loader, stored)
            else:
                loader.copy_floats()
                loader.write_padding()
            biases[index].append(format.read_bias(loader, bias))
            row += len(shard.rows)
    return matrices, biases


def _load_by_scheme(
    context: LayerContext, weights: Weights, stack: Stack, columns: Share, bias: bool
) -> tuple[Matrix, list[list[Tensor | None]]]:
    ops, format, shards = context.ops, context.weight_format, [shard for fused in stack for shard in fused]
    described = format.scheme([shard.layer for shard in shards])
    scheme, dtype = format.storage(described, weights.is_float(shards[0].tensor), context.dtype)
    out_features = sum(len(shard.rows) for shard in stack[0])
    matrices = ops.new_matrix(out_features, len(columns.own), dtype, experts=len(stack))
    scalings = []
    biases: list[list[Tensor | None]] = [[] for _ in stack]
    for index, fused in enumerate(stack):
        matrix, row, parts = matrices.expert(index), 0, []
        for shard in fused:
            loader = ShardLoader(ops, context.dtype, weights, scheme, shard, columns, matrix, row)
            if scaling := format.load(loader):
                parts.append(scaling)
            loader.write_padding()
            biases[index].append(format.read_bias(loader, bias))
            row += len(shard.rows)
        if parts:
            scalings.append(fuse_scalings(parts, fused))

    if scalings:
        stacked = join_scalings(scalings, lambda each: torch.stack(each).to(ops.device))
        matrices = matrices._replace(scaling=stacked)
    return matrices, biases


def load_matrices(
    context: LayerContext, weights: Weights, stack: Stack, columns: Share, bias: bool = False
) -> tuple[Matrix, Tensor | None]:
    """A stack of matrices in the back end's layout, and their biases if any has one."""
    parts = _parts(context, weights, stack)
    if len(parts) > 1 and not isinstance(context.ops, PackedOperators):  # which alone know a MixedMatrix
        loaded = [_load_packed(context, weights, stack, columns, bias, None)]
    else:
        loaded = [
            _load_packed(context, weights, part, columns, bias, packing)
            if packing
            else _load_by_scheme(context, weights, part, columns, bias)
            for packing, part in parts
        ]
    matrices = loaded[0][0] if len(loaded) == 1 else MixedMatrix.of([part for part, _ in loaded])
    shards = [shard for fused in stack for shard in fused]
    biases = [values for index in range(len(stack)) for _, part in loaded for values in part[index]]
    if all(values is None for values in biases):
        return matrices, None
    filled = [
        torch.zeros(len(shard.rows)) if values is None else values.float()
        for shard, values in zip(shards, biases, strict=True)
    ]
    return matrices, context.vector(torch.cat(filled).view(len(stack), -1))


def load_matrix(
    context: LayerContext, weights: Weights, fused: Sequence[Shard], columns: Share, bias: bool = False
) -> tuple[Matrix, Tensor | None]:
    matrices, biases = load_matrices(context, weights, [fused], columns, bias)
    return matrices.expert(0), None if biases is None else biases[0]


class Linear(Layer):
    """A linear layer, which is column-parallel given a `Share` of the outputs and row-parallel given one of the inputs.

    A row-parallel layer sums the ranks' results, unless `reduce_results` is false and the caller does that.
    `out_features` may be a dict of sibling layers in the checkpoint, which are then fused in that order.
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

    def _shards(self, name: str) -> list[Shard]:
        parent = name[: name.rfind(".") + 1]
        return [
            Shard.of(parent + sibling if sibling else name, share, self.columns.total)
            for sibling, share in self.outputs.items()
        ]

    def weight_bytes(self, name: str) -> int:
        return matrix_bytes(self.context, [self._shards(name)], self.columns)

    def load(self, weights: Weights, name: str) -> None:
        matrix, self.bias = load_matrix(
            self.context, weights, self._shards(name), self.columns, self.has_bias
        )
        self.weight = self.ops.finish_matrix(matrix)

    def forward(self, x: Tensor) -> Tensor:
        out = self.ops.linear(x, self.weight, self.bias)
        return self.context.group.all_reduce(out) if self.reduce_results else out


class SlicedLinear(Linear):
    """A column-parallel layer of which a rank takes several runs of rows, as where one tensor holds q, k and v."""

    def __init__(
        self, context: LayerContext, in_features: int, runs: dict[str, list[Share]], bias: bool = False
    ) -> None:
        super().__init__(context, in_features, {name: own[0] for name, own in runs.items()}, bias)
        self.runs = list(runs.values())
        self.output_sizes = [len(run.own) for own in self.runs for run in own]

    def _shards(self, name: str) -> list[Shard]:
        tensors = zip(super()._shards(name), self.runs, strict=True)
        return [shard._replace(rows=run.own) for shard, own in tensors for run in own]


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
        self.weight, _ = load_matrix(self.context, weights, self._shards(name), self.columns)

    def forward(self, ids: Tensor) -> Tensor:
        # All ranks but the one that holds a token add zeros.
        return self.context.group.all_reduce(self.ops.embed(ids, self.weight, self.vocabulary.own.start))

    def project(self, hidden: Tensor) -> Tensor:
        """The matrix as an output head."""
        return self.context.group.all_gather(self.ops.linear(hidden, self.weight), self.vocabulary.total)
