"""The CPU's operators for bfloat16 matrices that it compresses without loss. See csrc/kernels/compressed.h."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jumar.backends.cpu.launcher import as_dense, as_rows
from jumar.backends.cpu.operators import CpuOperators
from jumar.ops.types import ExpertWeights, Matrix


class CompressedMatrix(Matrix):
    """Its data is uint8 [panels, a panel's bytes]."""


class CompressedCpuOperators(CpuOperators):
    def finish_matrix(self, matrix: Matrix) -> Matrix:
        data, columns, depth, _ = matrix
        if type(matrix) is not Matrix or self.input_dtype(data.dtype) != torch.bfloat16:
            return matrix
        panels, size = data.shape[:-3], torch.zeros(1, dtype=torch.int64, device="cpu")
        self._launch("compress_matrix", panels, data, depth, size)
        if not size:
            return matrix
        return CompressedMatrix(self._weights.shrink(data, (*panels, int(size))), columns, depth)

    finish_tied = finish_matrix

    def finish_experts(self, stacks: ExpertWeights) -> ExpertWeights:
        return stacks._replace(
            gate_up=self.finish_matrix(stacks.gate_up), down=self.finish_matrix(stacks.down)
        )

    def embed(self, ids: Tensor, matrix: Matrix, first_id: int = 0) -> Tensor:
        if not isinstance(matrix, CompressedMatrix):
            return super().embed(ids, matrix, first_id)
        data, columns, depth, _ = matrix
        out, dense = self._empty((*ids.shape, depth)), as_dense(ids, ids.numel(), torch.int32)
        self._launch(
            "embed_compressed", ids.shape, dense, data, data.shape[-1], first_id, columns, depth, out
        )
        return out

    def _multiply(
        self,
        x: Tensor,
        rows: Sequence[int],
        matrix: Matrix,
        bias: Tensor | None,
        starts: Tensor | None = None,
        sources: Tensor | None = None,
    ) -> Tensor:
        if not isinstance(matrix, CompressedMatrix):
            return super()._multiply(x, rows, matrix, bias, starts, sources)
        data, columns, depth, _ = matrix
        count, out = 1 if starts is None else len(data), self._empty((*rows, columns))
        inputs, weights = (
            (*as_rows(x, depth), starts, count, sources),
            (data, as_dense(bias, count * columns)),
        )
        self._launch("linear_compressed", rows, *inputs, *weights, columns, depth, out, data.shape[-1])
        return out
