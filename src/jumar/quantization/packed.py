"""Loading the rows of a packed matrix: a rank's columns of them, padding, and random ones."""

import math
import zlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from jumar.config.quantization import Packing
from jumar.errors import ModelError
from jumar.ops.group import Share
from jumar.ops.packed import PackedMatrix, PackedOperators, PackedRows, Plane, code_values, dequantize
from jumar.quantization.base import WeightFormat
from jumar.quantization.shards import Shard, ShardLoader, require_finite

_VALUES_AT_ONCE = 2**21


def is_scattered(packing: Packing, columns: Share) -> bool:
    """Whether this rank's columns are a few of every group. They must then be expanded."""
    return packing.permuted and len(columns.own) < columns.total


def own_packing(packing: Packing, shard: Shard, columns: Share) -> Packing:
    """How this rank holds its columns. Where they cut a group or a block, each piece repeats its scale."""
    (total, own), size = columns, packing.group_size
    if total % size or total % (packing.block_size or size):
        raise ModelError(f"The {total} inputs of {shard.layer} are not whole groups of {packing}.")
    if is_scattered(packing, columns):
        return packing
    cut = packing.cut(math.gcd(own.start, len(own)))
    if cut.group_size % 16:
        remedy = "a smaller tensor_parallel_size" if len(own) < total else "another quantization of the model"
        raise ModelError(
            f"{shard.layer} is quantized in groups of {size}, and {len(own)} of its {total} inputs lie on this "
            f"rank. Both must be multiples of 16. Use {remedy}."
        )
    return cut


def own_columns(rows: PackedRows, packing: Packing, cut: Packing, own: range) -> PackedRows:
    def plane_of(plane: Plane) -> Plane:
        data = plane.data if plane.data.dim() == 3 else plane.data.unflatten(1, (-1, plane.run))
        unit = data.shape[2] * 8 // plane.bits
        if own.start % unit or own.stop % unit:
            return Plane.pack(plane.unpack()[:, own.start : own.stop], plane.bits)
        data = data[:, own.start // unit : own.stop // unit]
        return plane._replace(data=data if plane.data.dim() == 3 else data.flatten(1))

    def table_of(table: Tensor | None, size: int, step: int) -> Tensor | None:
        return None if table is None else table[:, torch.arange(own.start, own.stop, step) // size]

    groups, blocks = (packing.group_size, cut.group_size), (packing.block_size, cut.block_size)
    scales, *others = (
        table_of(t, *s) for t, s in zip(rows.tables(), (groups, groups, blocks, blocks), strict=True)
    )
    assert scales is not None
    return PackedRows(tuple(map(plane_of, rows.planes)), scales, *others)


def random_rows(packing: Packing, count: int, columns: int, seed: int = 0, peak: float = 0.035) -> PackedRows:
    """Rows whose weights are of either sign, and at most about `peak`."""
    generator = np.random.default_rng(seed)

    def plane(bits: int) -> Plane:
        size = count * columns * bits // 8
        data = torch.from_numpy(generator.bit_generator.random_raw(-(-size // 8)).view(np.uint8)[:size])
        return Plane((data - ((data & 127) == 127).byte() if packing.fp8 else data).view(count, -1), bits)

    def table(spec: tuple[int, str] | None, most: float) -> Tensor | None:
        if spec is None:
            return None
        values = (generator.random((count, spec[0]), np.float32) + 1) * (most / 2)
        return torch.from_numpy(values).to(getattr(torch, spec[1]))

    top = float(code_values(packing).nan_to_num().abs().max())
    step = peak / top * (2 if packing.offsets else 1)
    inner = 63 if packing.block_size else step
    middle = (top + 1) * 2 / 3 if packing.offsets == "zeros" else inner if packing.block_size else peak
    largest = inner, middle, step / 63, peak / 63
    scales, *others = map(table, packing.tables(columns), largest)
    assert scales is not None
    return PackedRows(tuple(map(plane, packing.planes)), scales, *others)


def _random_chunks(packing: Packing, shard: Shard, columns: int) -> Iterator[PackedRows]:
    count, step = len(shard.stored_rows), max(1, _VALUES_AT_ONCE // columns)
    rows = random_rows(packing, min(count, step) or 1, columns, zlib.crc32(f"{shard}".encode()))
    return (rows.select(slice(count - first)) for first in range(0, count, step))


def _zero_rows(packing: Packing, count: int, columns: int) -> PackedRows:
    rows = random_rows(packing, count, columns)
    for table in rows.tables():
        if table is not None:
            table.zero_()
    return rows


def load_packed(format: WeightFormat, loader: ShardLoader, packing: Packing) -> None:
    """Write a shard into its matrix, which is packed, or of floats where the back end must expand it."""
    ops, matrix, shard, (total, own) = loader.ops, loader.matrix, loader.shard, loader.columns
    cut = own_packing(packing, shard, loader.columns)
    order, wanted = None, slice(None)
    if is_scattered(packing, loader.columns):  # so whole rows are expanded, and then cut
        own, wanted = range(total), slice(own.start, own.stop)
    if loader.weights.is_random:
        chunks = _random_chunks(cut, shard, len(own))
        order = torch.arange(total).flip(0) if packing.permuted else None
    else:
        order = format.column_order(loader) if packing.permuted else None
        chunks = format.packed_rows(loader, packing)
        if len(own) < total:
            chunks = (own_columns(rows, packing, cut, own) for rows in chunks)

    def write(rows: PackedRows) -> None:
        if isinstance(matrix, PackedMatrix) and isinstance(ops, PackedOperators):
            ops.write_packed(matrix, loader.next_row, rows)
            loader.next_row += len(rows.scales)
            return
        step = max(1, _VALUES_AT_ONCE // len(own))
        for first in range(0, len(rows.scales), step):
            weights = dequantize(cut, rows.select(slice(first, first + step)))
            require_finite(shard.tensor, weights, loader.dtype)
            loader.write(weights if order is None else weights[:, order.argsort()[wanted]])

    for rows in chunks:
        _check(shard, cut, rows, len(own))
        write(rows)
    if shard.padding:
        write(_zero_rows(cut, shard.padding, len(own)))
    if isinstance(matrix, PackedMatrix) and matrix.order is not None and order is not None:
        matrix.order.copy_(order)


def _check(shard: Shard, packing: Packing, rows: PackedRows, columns: int) -> None:
    if not rows.fit(packing, columns):
        raise ModelError(
            f"The codes and scales of {shard.layer} do not fit {columns} inputs as {packing}. Check that the "
            "description of the quantization and the weights belong together."
        )
    for table in rows.tables():
        if table is not None:
            require_finite(shard.tensor, table)
    if packing.fp8:
        codes = rows.planes[0].data.numpy()
        if codes.size and (codes.max() == 255 or codes.view(np.int8).max() == 127):
            raise ModelError(f"Tensor {shard.tensor!r} holds NaN. Download or export the checkpoint again.")
