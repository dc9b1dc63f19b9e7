"""Matrices that stay packed in memory, and their reference operators. `Packing` defines their values."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from jumar.config.quantization import Packing
from jumar.ops.operators import Operators
from jumar.ops.types import Matrix

_VALUES_AT_ONCE = 2**24


class Plane(NamedTuple):
    """Some bits of each code of some rows, as a file has them.

    Every `run` bytes hold 8 / bits * run codes: the first `run` in their lowest bits, the next `run` above
    those, and so on. So with a run of 1, codes are in order, lowest bits first.
    """

    data: Tensor  # uint8 [rows, bytes] or [rows, blocks, bytes], with any strides but the last
    bits: int  # 1, 2, 4 or 8
    run: int = 1

    def unpack(self) -> Tensor:
        """uint8 [rows, columns]"""
        runs = self.data.flatten(1).unflatten(1, (-1, self.run))
        fields = [runs >> shift & 2**self.bits - 1 for shift in range(0, 8, self.bits)]
        return torch.stack(fields, 2).flatten(1)

    @classmethod
    def pack(cls, codes: Tensor, bits: int) -> "Plane":
        """The lowest `bits` of uint8 [rows, columns], in order."""
        fields = (codes & 2**bits - 1).unflatten(1, (-1, 8 // bits))
        data = fields[..., 0]
        for index in range(1, 8 // bits):
            data = data | fields[..., index] << index * bits
        return cls(data, bits)


class PackedRows(NamedTuple):
    """Some rows of a packed matrix. Each tensor has the type that `Packing.tables` gives, or is None."""

    planes: tuple[Plane, ...]
    """The codes' low bits, then any high bits: see `Packing.planes`. One plane of 8 bits may hold any codes."""
    scales: Tensor  # [rows, groups]
    offsets: Tensor | None = None  # [rows, groups]
    block_scales: Tensor | None = None  # [rows, blocks]
    block_offsets: Tensor | None = None  # [rows, blocks]

    def codes(self) -> Tensor:
        """uint8 [rows, columns]"""
        low, *high = self.planes
        return low.unpack() | high[0].unpack() << low.bits if high else low.unpack()

    def tables(self) -> tuple[Tensor | None, ...]:
        return self.scales, self.offsets, self.block_scales, self.block_offsets

    def fit(self, packing: Packing, columns: int) -> bool:
        """Whether every tensor has the shape and the type that it should."""
        count, widths = len(self.scales), tuple(plane.bits for plane in self.planes)
        expected = [spec and ((count, spec[0]), getattr(torch, spec[1])) for spec in packing.tables(columns)]
        return (
            expected == [None if table is None else (table.shape, table.dtype) for table in self.tables()]
            and widths in (packing.planes, (8,))
            and all(
                len(p.data) == count and p.data.numel() * 8 == count * columns * p.bits for p in self.planes
            )
        )

    def select(self, rows: slice | Tensor | int) -> "PackedRows":
        """Index every tensor along its first axis."""
        planes = tuple(plane._replace(data=plane.data[rows]) for plane in self.planes)
        return PackedRows(
            planes, self.scales[rows], *(t if t is None else t[rows] for t in self.tables()[1:])
        )


class PackedMatrix(Matrix):
    """A matrix of codes. In a stack, every tensor has one more axis in front."""

    packing: Packing
    rows: PackedRows
    """In the reference layout only: all the rows, with runs of 1. `data` is the first plane's."""
    order: Tensor | None = None
    """int32 [in_features], if the packing is `permuted`: column k of the codes multiplies input order[k]."""

    def expert(self, index: int) -> "PackedMatrix":
        one = PackedMatrix(self.data[index], self.out_features, self.in_features)
        one.packing, one.order = self.packing, None if self.order is None else self.order[index]
        if hasattr(self, "rows"):
            one.rows = self.rows.select(index)
        return one


class MixedMatrix(Matrix):
    """Fused layers that are stored differently: packed or float matrices, whose outputs lie side by side."""

    parts: tuple[Matrix, ...]

    @classmethod
    def of(cls, parts: list[Matrix]) -> "MixedMatrix":
        whole = cls(parts[0].data, sum(part.out_features for part in parts), parts[0].in_features)
        whole.parts = tuple(parts)
        return whole

    def expert(self, index: int) -> "MixedMatrix":
        return self.of([part.expert(index) for part in self.parts])


def code_values(packing: Packing) -> Tensor:
    """What each code stands for: fp32 [2 ** bits]."""
    codes = torch.arange(2**packing.bits, device="cpu")
    if packing.fp8:
        return codes.to(torch.uint8).view(torch.float8_e4m3fn).float()
    return (
        torch.tensor(packing.table, device="cpu").float() if packing.table else codes.float() - packing.zero
    )


def dequantize(packing: Packing, rows: PackedRows, values: Tensor | None = None) -> Tensor:
    """The fp32 weights, in the order of the codes. `values` is `code_values`, on the rows' device."""

    def by_group(groups: Tensor, blocks: Tensor | None) -> Tensor:
        wide = groups.float()
        if blocks is not None:
            wide = (wide.unflatten(1, (blocks.shape[1], -1)) * blocks.float().unsqueeze(-1)).flatten(1)
        return wide.unsqueeze(-1)

    codes = rows.codes().int().unflatten(1, (-1, packing.group_size))
    weights = (code_values(packing) if values is None else values)[codes]
    scales = by_group(rows.scales, rows.block_scales)
    if rows.offsets is None:
        return (weights * scales).flatten(1)
    offsets = by_group(rows.offsets, rows.block_offsets)
    return (
        (weights - offsets) * scales if packing.offsets == "zeros" else weights * scales - offsets
    ).flatten(1)


class PackedOperators(Operators):
    """The operators of a back end that keeps such weights packed. For any other, they are expanded as they load."""

    expansions: tuple[str, ...] = ()
    """Why some weights are expanded all the same, for the start-up log."""
    _code_values: dict[Packing, Tensor]

    def expand(self, why: str) -> int:
        """Note a reason to expand a matrix, and give `packed_bytes` its answer."""
        self.expansions = tuple(dict.fromkeys([*self.expansions, why]))
        return 0

    def packed_bytes(self, packing: Packing, out_features: int, in_features: int) -> int:
        """What such a matrix takes, or 0 to have it expanded as it loads."""
        return out_features * packing.row_bytes(in_features)

    def new_packed(
        self, packing: Packing, out_features: int, in_features: int, experts: int | None = None
    ) -> PackedMatrix:
        """Like `new_matrix`. The caller sets `order`."""

        def table(count: int, dtype: str) -> Tensor:
            shape = *(() if experts is None else (experts,)), out_features, count
            return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

        planes = tuple(Plane(table(in_features * bits // 8, "uint8"), bits) for bits in packing.planes)
        scales, *others = (spec and table(*spec) for spec in packing.tables(in_features))
        assert scales is not None
        matrix = PackedMatrix(planes[0].data, out_features, in_features)
        matrix.packing, matrix.rows = packing, PackedRows(planes, scales, *others)
        # Now, as a graph cannot hold a copy from the host.
        if packing not in vars(self).setdefault("_code_values", {}):
            self._code_values[packing] = code_values(packing).to(self.device)
        return matrix

    def write_packed(self, matrix: PackedMatrix, first_row: int, rows: PackedRows) -> None:
        """Like `write_matrix`."""
        target = matrix.rows.select(slice(first_row, first_row + len(rows.scales)))
        planes = tuple(plane._replace(data=plane.data.to(self.device)) for plane in rows.planes)
        if [plane[1:] for plane in planes] != [plane[1:] for plane in target.planes]:
            codes, low = rows._replace(planes=planes).codes(), target.planes[0].bits
            planes = tuple(Plane.pack(codes >> i * low, p.bits) for i, p in enumerate(target.planes))
        for plane, source in zip(target.planes, planes, strict=True):
            plane.data.copy_(source.data.flatten(1))
        for table, values in zip(target.tables(), rows.tables(), strict=True):
            if table is not None and values is not None:
                table.copy_(values)

    def _weights_of(self, matrix: PackedMatrix, rows: slice | Tensor) -> Tensor:
        return dequantize(matrix.packing, matrix.rows.select(rows), self._code_values[matrix.packing])

    def embed(self, ids: Tensor, matrix: Matrix, first_id: int = 0) -> Tensor:
        if not isinstance(matrix, PackedMatrix):
            return super().embed(ids, matrix, first_id)
        index = ids.long().flatten() - first_id
        inside = (index >= 0) & (index < matrix.out_features)
        rows = self._weights_of(matrix, index * inside).to(self.activation_dtype)
        if matrix.order is not None:
            rows = torch.empty_like(rows).index_copy_(1, matrix.order.long(), rows)
        return rows.masked_fill(~inside.unsqueeze(-1), 0).view(*ids.shape, matrix.in_features)

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if isinstance(matrix, MixedMatrix):
            parts = [self.linear(x, part) for part in matrix.parts]
        elif isinstance(matrix, PackedMatrix):
            inputs = (x if matrix.order is None else x.index_select(-1, matrix.order)).float()
            step = max(1, _VALUES_AT_ONCE // matrix.in_features)
            spans = (slice(first, first + step) for first in range(0, matrix.out_features, step))
            parts = [F.linear(inputs, self._weights_of(matrix, span)).to(x.dtype) for span in spans]
        else:
            return super().linear(x, matrix, bias)
        out = torch.cat(parts, -1)
        return out if bias is None else out + bias
