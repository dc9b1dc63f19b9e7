"""Weights in the layouts that the NPU multiplies, and products with int8 ones."""

import torch
import torch_npu
from torch import Tensor

from jumar.backends.ascend.chips import LONGEST_AXIS, Chip
from jumar.ops.types import DynamicInt8, Matrix, StaticInt8, WeightInt8

PLAIN, TILED = 2, 29
"""CANN's numbers for the layouts ND and FRACTAL_NZ. A tensor in the second keeps its logical shape."""


class Packed(Matrix):
    """A quantized matrix, or a stack of any kind, whose data and scaling are as its fused operator takes them."""

    __slots__ = ()


def tiled(weight: Tensor) -> Tensor:
    # A view would be converted together with its base.
    return torch_npu.npu_format_cast(weight.clone(memory_format=torch.contiguous_format), TILED)


def whole_tiles(matrix: Matrix) -> bool:
    """A tile is 16 rows of 32 bytes, in either direction."""
    return not (matrix.in_features % 32 or matrix.out_features % 32)


def int8_obstacle(chip: Chip, matrix: Matrix, dtype: torch.dtype) -> str | None:
    scaling = matrix.scaling
    if isinstance(scaling, WeightInt8) or (isinstance(scaling, DynamicInt8) and scaling.levels >= 128):
        return "it takes inputs of eight bits, and this scheme's are finer"
    if dtype.itemsize != 2:
        return "it needs a 16-bit dtype"
    if max(matrix.in_features, matrix.out_features) > LONGEST_AXIS:
        return f"it takes at most {LONGEST_AXIS:,} rows and columns"
    if chip.is_310p and (matrix.in_features % 16 or matrix.out_features % 16):
        return "it needs rows and columns in multiples of 16"
    return None


def pack_int8(chip: Chip, matrix: Matrix, dtype: torch.dtype) -> Packed:
    data, scaling = matrix.data, matrix.scaling
    if not chip.is_310p:
        data = tiled(data.T) if whole_tiles(matrix) else data.T.contiguous()
    elif isinstance(scaling, StaticInt8):
        data = tiled(data).T
    else:
        data = tiled(data.unsqueeze(0))
    if isinstance(scaling, StaticInt8):
        # For fp16 the operator takes each scale's bits in an int64. Its quantizer multiplies, by a vector.
        scale = scaling.scale.view(torch.int32).long() if dtype == torch.float16 else scaling.scale
        factor, offset = (
            number.to(dtype).repeat(matrix.in_features)
            for number in (1 / scaling.input_scale, scaling.input_offset)
        )
        scaling = StaticInt8(scale, scaling.sum_bias, factor, offset)
    return Packed(data, matrix.out_features, matrix.in_features, scaling)


def int8_product(chip: Chip, x: Tensor, matrix: Packed) -> Tensor:
    """`x` is [rows, in_features]."""
    data, scaling = matrix.data, matrix.scaling
    if isinstance(scaling, StaticInt8):
        levels = torch_npu.npu_quantize(x, scaling.input_scale, scaling.input_offset, torch.qint8, -1, False)
        return torch_npu.npu_quant_matmul(
            levels, data, scaling.scale, bias=scaling.sum_bias, output_dtype=x.dtype
        )
    assert isinstance(scaling, DynamicInt8)
    if chip.is_310p:
        # Its plain product is documented without a scale for each row, so the rows go as one expert's.
        ends = torch.full((1,), len(x), dtype=torch.int64, device=x.device)
        return torch_npu.npu_quant_grouped_matmul_dequant(x, data, scaling.scale.unsqueeze(0), ends)
    levels, steps = torch_npu.npu_dynamic_quant(x)
    return torch_npu.npu_quant_matmul(levels, data, scaling.scale, pertoken_scale=steps, output_dtype=x.dtype)
