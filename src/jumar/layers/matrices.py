"""Loading one rank's share of a matrix, or of a matrix for each expert, in whatever scheme it is stored."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from jumar.config.quantization import Scheme
from jumar.errors import ModelError
from jumar.layers.base import LayerContext, Part, Weights, require_finite
from jumar.layers.scalings import read_scaling
from jumar.ops.group import Share
from jumar.ops.types import MOST_INPUT_LEVELS, DynamicInt8, Int8Scaling, Matrix, StaticInt8, join_scalings

Parts = Sequence[Part]
"""Layers that read the same input, and are fused into one matrix in this order."""


class Loaded(NamedTuple):
    matrix: Matrix
    bias: Tensor | None


def _scheme(context: LayerContext, parts: Parts) -> Scheme:
    scheme = context.quantization.scheme(parts[0].layer)
    for part in parts[1:]:
        if (other := context.quantization.scheme(part.layer)) is not scheme:
            raise ModelError(
                f"{parts[0].layer} is {scheme.value} but {part.layer} is {other.value}. Jumar runs them as one "
                "matrix, so quantize them alike."
            )
    return scheme


def matrix_bytes(context: LayerContext, stack: Sequence[Parts], columns: Share) -> int:
    rows = sum(len(part.rows) for parts in stack for part in parts)
    if _scheme(context, [part for parts in stack for part in parts]) is Scheme.FLOAT:
        return rows * len(columns.own) * context.dtype.itemsize
    return rows * (len(columns.own) + 4)  # a scale a row


def load_matrix(
    context: LayerContext, weights: Weights, parts: Parts, columns: Share, bias: bool = False
) -> Loaded:
    matrices, biases = load_matrices(context, weights, [parts], columns, bias)
    return Loaded(matrices.expert(0), None if biases is None else biases[0])


def load_matrices(
    context: LayerContext, weights: Weights, stack: Sequence[Parts], columns: Share, bias: bool = False
) -> Loaded:
    scheme = _scheme(context, [part for parts in stack for part in parts])
    # A rule for "all linear layers" also matches those that the quantizer did not take for one.
    if scheme is not Scheme.CONVERTED and weights.is_float(stack[0][0].tensor):
        scheme = Scheme.FLOAT
    dtype = context.dtype if scheme is Scheme.FLOAT else torch.int8
    ops, height = context.ops, sum(len(part.rows) for part in stack[0])
    matrices = ops.new_matrix(height, len(columns.own), dtype, experts=len(stack))
    scalings, biases = [], []
    for index, parts in enumerate(stack):
        row, part_scalings = 0, []
        for part in parts:
            if scaling := _load_part(context, weights, part, columns, matrices.expert(index), row, scheme):
                part_scalings.append(scaling)
            row += len(part.rows)
        scalings += [_fuse(part_scalings, parts)] if part_scalings else []
        biases.append([_read_bias(context, weights, scheme, part, columns, bias) for part in parts])

    if scalings:
        matrices = matrices._replace(
            scaling=join_scalings(scalings, lambda each: torch.stack(each).to(ops.device))
        )
    if all(values is None for row_of_parts in biases for values in row_of_parts):
        return Loaded(matrices, None)
    filled = [
        torch.zeros(len(part.rows)) if values is None else values.float()
        for parts, row_of_parts in zip(stack, biases, strict=True)
        for part, values in zip(parts, row_of_parts, strict=True)
    ]
    return Loaded(matrices, context.vector(torch.cat(filled).view(len(stack), height)))


def _load_part(
    context: LayerContext,
    weights: Weights,
    part: Part,
    columns: Share,
    matrix: Matrix,
    row: int,
    scheme: Scheme,
) -> Int8Scaling | None:
    ops, depth, end = context.ops, len(columns.own), row + len(part.rows)
    stored_as_int8 = scheme not in (Scheme.FLOAT, Scheme.CONVERTED)
    by_row = []  # scales, or the sums with which a static scheme corrects for its inputs' zero point
    for chunk in weights.row_chunks(part.tensor, part.shape, part.stored_rows, columns.own, stored_as_int8):
        if scheme is Scheme.FLOAT and not part.is_lookup:
            require_finite(part.tensor, chunk, context.dtype)
        elif scheme is Scheme.CONVERTED:
            chunk, scales = ops.quantize_rows(chunk)
            require_finite(part.tensor, scales)  # a row's scale is finite only if all of the row is
            by_row.append(scales)
        elif scheme is Scheme.STATIC and context.quantization.format != "ascend":
            by_row.append(chunk.sum(1, dtype=torch.int32))
        ops.write_matrix(matrix, row, chunk)
        row += len(chunk)
    if row < end:
        ops.write_matrix(matrix, row, torch.zeros(end - row, depth, dtype=matrix.data.dtype))
    if scheme is Scheme.FLOAT:
        return None
    padded = torch.cat([*by_row, torch.zeros(end - row, dtype=torch.int32)])
    if scheme is Scheme.CONVERTED:
        # Outliers would swamp eight-bit inputs. These are as fine as the kernels and an int32 sum allow.
        return DynamicInt8(padded.float(), float(min(MOST_INPUT_LEVELS, (2**31 - 1) // (127 * depth))))
    return read_scaling(context.quantization, weights, scheme, part, columns, padded)


def _fuse(scalings: list[Int8Scaling], parts: Parts) -> Int8Scaling:
    first = scalings[0]
    for part, other in zip(parts, scalings, strict=True):
        if isinstance(first, StaticInt8) and tuple(map(float, other[2:])) != tuple(map(float, first[2:])):
            raise ModelError(
                f"{parts[0].layer} and {part.layer} read the same input but quantize it differently. "
                "Quantize the model again, calibrating them together."
            )
    return join_scalings(scalings, lambda each: torch.cat(each) if each[0].dim() else each[0])


def _read_bias(
    context: LayerContext, weights: Weights, scheme: Scheme, part: Part, columns: Share, declared: bool
) -> Tensor | None:
    name, format = f"{part.layer}.bias", context.quantization.format
    # Smoothing may give a bias to a layer that had none. ModelSlim folds a static layer's into quant_bias.
    if not (declared or (format not in (None, "int8") and weights.has(name))):
        return None
    # A sum over ranks must count the bias once.
    if (format == "ascend" and scheme is Scheme.STATIC) or columns.own.start > 0:
        weights.discard(name)
        return None
    return part.select(weights.read(name, (part.total_rows,)))
