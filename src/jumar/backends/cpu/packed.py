"""The CPU's operators for packed matrices. csrc/kernels/packing.h has the layout."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from jumar.backends.cpu.launcher import as_dense, as_rows, unobserved
from jumar.backends.cpu.recurrent import RecurrentCpuOperators
from jumar.config.quantization import Packing
from jumar.ops.packed import MixedMatrix, PackedMatrix, PackedOperators, PackedRows, Plane
from jumar.ops.types import Matrix

_SCALE_TYPES = ("float32", "float16", "bfloat16", "int8")


@cache
def describe(packing: Packing) -> Tensor:
    """The kernels' `Packing`."""
    values = 2 if packing.fp8 else 1 if packing.table else 0
    sizes = packing.bits, packing.group_size, packing.block_size, packing.zero
    kinds = (
        _SCALE_TYPES.index(packing.scale_dtype),
        values,
        (None, "zeros", "minimums").index(packing.offsets),
    )
    with unobserved():
        return torch.tensor([*sizes, *kinds, *(packing.table or [0] * 16)], device="cpu")


def _as_plane(plane: Plane) -> tuple[Tensor | int, ...]:
    data = plane.data if plane.data.dim() == 3 else plane.data.unsqueeze(1)
    if data.dtype != torch.uint8 or data.shape[2] % plane.run or plane.bits not in (1, 2, 4, 8):
        raise ValueError(f"{data.dtype} {tuple(data.shape)} is not whole runs of {plane.run} bytes.")
    data = data if data.stride(2) == 1 else data.contiguous()
    return data, *data.stride()[:2], data.shape[2], plane.bits, plane.run


class PackedCpuOperators(RecurrentCpuOperators, PackedOperators):
    def _panel_bytes(self, packing: Packing, depth: int) -> int:
        if not packing.fits(depth):
            raise ValueError(f"{packing!r} does not fit rows of {depth}.")
        size = torch.empty(1, dtype=torch.int64, device="cpu")
        self._launch("packed_panel_bytes", (), describe(packing), depth, size)
        return int(size)

    def packed_bytes(self, packing: Packing, out_features: int, in_features: int) -> int:
        return self._panels(out_features) * self._panel_bytes(packing, in_features)

    def new_packed(
        self, packing: Packing, out_features: int, in_features: int, experts: int | None = None
    ) -> PackedMatrix:
        stack = () if experts is None else (experts,)
        data = self._weights.take(
            (*stack, self.packed_bytes(packing, out_features, in_features)), torch.uint8
        )
        matrix = PackedMatrix(data, out_features, in_features)
        matrix.packing = packing
        return matrix

    def write_packed(self, matrix: PackedMatrix, first_row: int, rows: PackedRows) -> None:
        count, depth = len(rows.scales), matrix.in_features
        if not (rows.fit(matrix.packing, depth) and 0 <= first_row <= matrix.out_features - count):
            raise ValueError(f"{count} rows at row {first_row} do not fit {matrix[1:3]} of {matrix.packing}.")
        low, high, *_ = *map(_as_plane, rows.planes), (0,) * 6
        tables = (None if table is None else table.contiguous() for table in rows.tables())
        target = describe(matrix.packing), depth, matrix.data, first_row
        self._launch("pack_codes", (count,), *target, *low, *high, *tables)

    def embed(self, ids: Tensor, matrix: Matrix, first_id: int = 0) -> Tensor:
        if not isinstance(matrix, PackedMatrix):
            return super().embed(ids, matrix, first_id)
        columns, depth = matrix.out_features, matrix.in_features
        out, dense = self._empty((*ids.shape, depth)), as_dense(ids, ids.numel(), torch.int32)
        weights = describe(matrix.packing), matrix.data, as_dense(matrix.order, depth, torch.int32)
        self._launch("embed_packed", ids.shape, dense, *weights, first_id, columns, depth, out)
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
        if not isinstance(matrix, PackedMatrix | MixedMatrix):
            return super()._multiply(x, rows, matrix, bias, starts, sources)
        parts = matrix.parts if isinstance(matrix, MixedMatrix) else (matrix,)
        packed = [part for part in parts if isinstance(part, PackedMatrix)]
        if len(packed) < len(parts):
            return self._multiply_and_join(x, rows, parts, bias, starts, sources)
        count = 1 if starts is None else len(matrix.data)
        width, depth, first = matrix.out_features, matrix.in_features, 0
        out, bias = self._empty((*rows, width)), as_dense(bias, count * width)
        inputs = *as_rows(x, depth), starts, count, sources
        for part in packed:
            own = part.data, None if bias is None else bias[..., first:], part.out_features, depth
            order = as_dense(part.order, count * depth, torch.int32)
            self._launch(
                "linear_packed", rows, *inputs, *own, out[..., first:], width, describe(part.packing), order
            )
            first += part.out_features
        return out

    def _multiply_and_join(
        self,
        x: Tensor,
        rows: Sequence[int],
        parts: Sequence[Matrix],
        bias: Tensor | None,
        starts: Tensor | None,
        sources: Tensor | None,
    ) -> Tensor:
        """For parts of which some are not packed, as only packed ones can be written side by side."""
        widths = [part.out_features for part in parts]
        biases = [None] * len(parts) if bias is None else bias.split(widths, -1)
        out, *others = (
            self._multiply(x, rows, part, own, starts, sources)
            for part, own in zip(parts, biases, strict=True)
        )
        for right in others:
            left, (a, b) = out, (out.shape[-1], right.shape[-1])
            out = self._empty((*rows, a + b))
            self._launch("join", rows, left, a, a, right, b, b, out)
        return out
