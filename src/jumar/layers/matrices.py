"""Sizing and loading a rank's share of any matrix, in the back end's layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jumar.config.quantization import Packing, Scheme
from jumar.errors import ModelError
from jumar.layers.base import LayerContext
from jumar.ops.group import Share
from jumar.ops.packed import MixedMatrix, PackedOperators
from jumar.ops.types import Matrix, join_scalings
from jumar.quantization.packed import is_scattered, load_packed, own_packing
from jumar.quantization.shards import Shard, ShardLoader, Weights, fuse_scalings

Stack = Sequence[Sequence[Shard]]
"""For each matrix of a stack, the layers that read one input and are fused into it, in order."""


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


def _packed_bytes(context: LayerContext, own: Packing, rows: int, columns: Share) -> int:
    """0 if the weights are expanded as they load."""
    if not isinstance(ops := context.ops, PackedOperators):
        return 0
    if is_scattered(own, columns):
        return ops.expand("desc_act scatters the groups of row-parallel layers among the ranks")
    return ops.packed_bytes(own, rows, len(columns.own))


def matrix_bytes(context: LayerContext, stack: Stack, columns: Share) -> int:
    format, depth, total = context.weight_format, len(columns.own), 0
    for packing, part in _parts(context, None, stack):
        rows = sum(len(shard.rows) for shard in part[0])
        if packing is None:
            scheme = format.scheme([shard.layer for fused in part for shard in fused])
            total += rows * format.row_bytes(scheme, depth, context.dtype)
            continue
        own = own_packing(packing, part[0][0], columns)
        total += _packed_bytes(context, own, rows, columns) or rows * depth * context.dtype.itemsize
    return total * len(stack)


def _load_packed(
    context: LayerContext, weights: Weights, stack: Stack, columns: Share, bias: bool, packing: Packing | None
) -> tuple[Matrix, list[list[Tensor | None]]]:
    """Without `packing` the layers differ, and are expanded into one matrix of floats."""
    ops, format, depth = context.ops, context.weight_format, len(columns.own)
    rows = sum(len(shard.rows) for shard in stack[0])
    own = packing and own_packing(packing, stack[0][0], columns)
    matrices: Matrix
    if own and isinstance(ops, PackedOperators) and _packed_bytes(context, own, rows, columns):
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
