"""Chooses the kernel that multiplies by a matrix, from how the matrix is stored."""

import torch
from torch import Tensor

from jumar.backends.cuda.kernels import matmul, packed
from jumar.backends.cuda.kernels.launcher import Launcher
from jumar.backends.cuda.kernels.matmul import Choices
from jumar.ops.packed import MixedMatrix, PackedMatrix
from jumar.ops.types import Matrix


def linear(
    launcher: Launcher,
    x: Tensor,
    matrix: Matrix,
    bias: Tensor | None,
    choices: Choices | None = None,
    gated: bool = False,
) -> Tensor:
    """Like `matmul.multiply`, for a matrix of any kind."""
    if isinstance(matrix, MixedMatrix):
        widths = [part.out_features for part in matrix.parts]
        biases = [None] * len(widths) if bias is None else bias.split(widths, -1)
        parts = zip(matrix.parts, biases, strict=True)
        return torch.cat([linear(launcher, x, *part, choices, gated) for part in parts], -1)
    if isinstance(matrix, PackedMatrix):
        return packed.multiply(launcher, x, matrix, bias, choices, gated)
    return matmul.multiply(launcher, x, matrix, bias, choices, gated)
