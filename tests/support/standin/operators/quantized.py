"""Rounding to int8, and products of int8."""

import torch

from tests.support.standin.registry import (
    DTYPES,
    FLOATS,
    HALVES,
    NZ,
    compute,
    expect,
    format_of,
    new,
    operator,
    require,
)
from tests.support.standin.runtime import runtime


def to_int8(x):
    return x.nan_to_num().round().clamp(-128, 127).to(torch.int8)


def quantize_rows(x):
    scale = x.float().abs().amax(-1) / 127
    return to_int8(x.float() / scale[..., None]), scale


def integer_product(x, weight):
    return x.double() @ weight.double()  # exact, as the sums are far below 2 ** 53


@operator(
    "npu_quantize(Tensor self, Tensor scales, Tensor? zero_points, int dtype, int axis=1, "
    "bool div_mode=True) -> Tensor"
)
def quantize(x, scales, zero_points, dtype, axis, div_mode):
    def kernel(x, scales, zero_points):
        scaled = x.float() / scales.float() if div_mode else x.float() * scales.float()
        return to_int8(scaled if zero_points is None else scaled + zero_points.float())

    expect("x", x, FLOATS, nz=None)
    require(DTYPES.get(dtype) == torch.qint8, "the stand-in makes torch.qint8 only")
    require(axis % x.dim() == x.dim() - 1, "the stand-in scales along the last axis only")
    expect("scales", scales, (torch.float32, torch.bfloat16) if div_mode else (x.dtype, torch.float32), None)
    require(len(scales) in (1, x.shape[-1]), "scales must have one value, or one for each column")
    if zero_points is not None:
        dtypes = (torch.int8, torch.uint8, torch.int32, torch.bfloat16) if div_mode else scales.dtype
        expect("zero_points", zero_points, dtypes, len(scales))
    return compute(kernel, (x, scales, zero_points), new(x.shape, torch.int8))


@operator("npu_dynamic_quant(Tensor input) -> (Tensor, Tensor)")
def dynamic_quant(x):
    expect("input", x, HALVES)
    require(x.dim() >= 2, "the input needs two axes")
    return compute(quantize_rows, (x,), new(x.shape, torch.int8), new(x.shape[:-1], torch.float32))


@operator("npu_trans_quant_param(Tensor scale) -> Tensor")
def trans_quant_param(scale):
    """The hardware's form of a scale: its upper 19 bits, and a flag."""
    expect("scale", scale, torch.float32, None)
    pack = lambda scale: scale.contiguous().view(torch.int32).long() & 0xFFFFE000 | 1 << 46  # noqa: E731
    return compute(pack, (scale,), new(scale.shape, torch.int64))


@operator(
    "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? pertoken_scale=None, Tensor? bias=None, "
    "int? output_dtype=None) -> Tensor"
)
def quant_matmul(x, weight, scale, pertoken_scale, bias, output_dtype):
    def kernel(x, weight, scale, pertoken_scale, bias):
        scale = scale.int().view(torch.float32) if scale.dtype == torch.int64 else scale
        early = bias is not None and bias.dtype == torch.int32
        y = (integer_product(x, weight) + (bias if early else 0)).float() * scale.float()
        y = y if pertoken_scale is None else y * pertoken_scale[:, None]
        y = y if early or bias is None else y + bias.float()
        return to_int8(y) if dtype == torch.int8 else y

    dtype = DTYPES.get(1 if output_dtype is None else output_dtype)
    require(
        dtype in (torch.int8, torch.float16, *([] if runtime.is_310p else HALVES)), f"no output in {dtype}"
    )
    expect("x1", x, torch.int8, None, None)
    expect("x2", weight, torch.int8, x.shape[1], None, nz=None)
    require(max(weight.shape) <= 65535, "a last axis may be at most 65535")
    if format_of(weight) == NZ:
        fits = weight.T.is_contiguous() if runtime.is_310p else weight.is_contiguous()
        require(fits, "an NZ weight is cast as [n, k] and transposed on a 310P, and cast as [k, n] elsewhere")
    if dtype == torch.bfloat16:
        expect("scale", scale, (torch.float32, torch.bfloat16), None)
    else:
        expect(
            "scale", scale, (torch.float32, torch.int64) if pertoken_scale is None else torch.float32, None
        )
    require(len(scale) in (1, weight.shape[1]), "scale must have one value, or one for each column")
    if pertoken_scale is not None:
        require(dtype != torch.int8, "pertoken_scale needs a floating output")
        expect("pertoken_scale", pertoken_scale, torch.float32, len(x))
    if bias is not None:
        floats = not runtime.is_310p and (dtype == torch.bfloat16 or pertoken_scale is not None)
        expect("bias", bias, (torch.int32, dtype, torch.float32) if floats else torch.int32, weight.shape[1])
    return compute(kernel, (x, weight, scale, pertoken_scale, bias), new((len(x), weight.shape[1]), dtype))


def expect_int4(weight, scale, offset, dtype, *shape):
    """`shape` is [..., k], of a weight that is not transposed. Returns n."""
    require(not runtime.is_310p, "a 310P has no 4-bit weights")
    expect("weight", weight, torch.int32, *shape, None)
    width = 8 * weight.shape[-1]
    expect("antiquant_scale", scale, dtype, *scale.shape[:-1], width)
    expect("antiquant_offset", offset, dtype, *scale.shape)
    require(all(t.is_contiguous() for t in (weight, scale, offset)), "all three must be contiguous")
    require(max(shape[-1], width) <= 65535, "k and n are at most 65535")
    return width


def antiquantize(weight, scale, offset):
    """Each int32 holds eight signed values from its lowest bits up, as npu_convert_weight_to_int4pack makes it."""
    values = (weight.unsqueeze(-1) << torch.arange(28, -1, -4, dtype=torch.int32) >> 28).flatten(1)
    scale, offset = (table.view(-1, 1, values.shape[1]) for table in (scale, offset))
    return ((values.unflatten(0, (len(scale), -1)) + offset) * scale).flatten(0, 1).float()


@operator(
    "npu_weight_quant_batchmatmul(Tensor x, Tensor weight, Tensor antiquant_scale, Tensor? antiquant_offset=None, "
    "Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? bias=None, int antiquant_group_size=0) -> Tensor"
)
def weight_quant_batchmatmul(x, weight, scale, offset, quant_scale, quant_offset, bias, group_size):
    expect("x", x, HALVES, None, None)
    depth = x.shape[1]
    width = expect_int4(weight, scale, offset, x.dtype, depth)
    require(group_size % 32 == 0 and group_size < depth, "a group is a multiple of 32, and less than k")
    expect("antiquant_scale", scale, x.dtype, depth // group_size if group_size else 1, width)
    require(quant_scale is quant_offset is bias is None, "the stand-in has no bias, and no quantized output")
    out = new((len(x), width), x.dtype)
    return compute(lambda x, *packed: x.float() @ antiquantize(*packed), (x, weight, scale, offset), out)
