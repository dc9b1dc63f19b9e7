"""4-bit integer weights, which an A2 or A3 multiplies by 16-bit inputs without expanding them in memory.

They load in the reference's packed layout, and are then turned into the operators' own.
"""

import torch
import torch_npu
from torch import Tensor

from jumar.backends.ascend.matrices import Packed
from jumar.ops.packed import PackedMatrix
from jumar.ops.types import Matrix, WeightInt8

_ROWS_AT_ONCE = 2048


def _codes(pairs: Tensor) -> Tensor:
    """uint8 [rows, n] as int32 [rows, 2 * n], without a shift, which would run on the control CPU."""
    wide = pairs.int()
    return torch.stack([wide & 15, ((wide & 240).float() / 16).int()], -1).flatten(1)


def _zero_points(matrix: PackedMatrix, rows: slice | Tensor = slice(None)) -> Tensor:
    own = matrix.rows.select(rows)
    if own.offsets is None:
        return torch.full_like(own.scales, matrix.packing.zero, dtype=torch.float32)
    return own.offsets.float()


def weights_of(matrix: PackedMatrix, rows: slice | Tensor) -> Tensor:
    """Some rows in fp32, from a matrix that is still as it was loaded."""
    own = matrix.rows.select(rows)
    codes = _codes(own.planes[0].data).float().unflatten(1, (-1, matrix.packing.group_size))
    return ((codes - _zero_points(matrix, rows).unsqueeze(-1)) * own.scales.float().unsqueeze(-1)).flatten(1)


def pack(matrix: PackedMatrix, dtype: torch.dtype) -> Packed:
    """Signed codes [in, out], eight to an int32 from its lowest bits up, with scales and offsets [groups, out].

    A stack keeps its first axis. The operators compute (code + offset) * scale.
    """
    loaded, height, depth = matrix.data, matrix.out_features, matrix.in_features
    data = loaded.new_empty(*loaded.shape[:-2], depth, height // 8, dtype=torch.int32)
    for source, target in zip(
        loaded.view(-1, height, depth // 2), data.view(-1, depth, height // 8), strict=True
    ):
        for first in range(0, height, _ROWS_AT_ONCE):
            signed = _codes(source[first : first + _ROWS_AT_ONCE]).T ^ 8
            pairs = (signed[:, ::2] + signed[:, 1::2] * 16).to(torch.uint8).contiguous()
            target[:, first // 8 : (first + _ROWS_AT_ONCE) // 8].copy_(pairs.view(torch.int32))
    tables = matrix.rows.scales, -_zero_points(matrix) + 8
    return Packed(data, height, depth, WeightInt8(*(table.to(dtype).mT.contiguous() for table in tables)))


def product(x: Tensor, matrix: Matrix) -> Tensor:
    """`x` is [rows, in_features]."""
    assert isinstance(matrix.scaling, WeightInt8)
    groups = len(matrix.scaling.scale)
    size = matrix.in_features // groups if groups > 1 else 0
    return torch_npu.npu_weight_quant_batchmatmul(x, matrix.data, *matrix.scaling, antiquant_group_size=size)
