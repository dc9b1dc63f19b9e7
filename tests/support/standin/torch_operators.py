"""What each of torch's own operators does on each chip. One that is not listed here is refused.

The facts are from the source of op-plugin (8b9c8534, which torch-npu 2.10.0.post4 pins), and of CANN 9.1.0's
ops-math (165d41f02) and ops-nn (90ec49278). To add one, find its aclnn call in op-plugin's `op_plugin/ops/opapi` or
`op_plugin_functions.yaml`. Then, in that operator's `op_api` folder, `aclnn_*.cpp` says which chips and dtypes are
accepted, and the other file which of those run on the AI Core. The rest run on the control CPU ("AI CPU").

An operator's page is no evidence for a 310P: it marks even `aclnnAdd` unsupported there. The kernels themselves
were not read, so nothing here says how they treat NaN, or integers that overflow.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_NAMES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
}
FLOATS = "f16 bf16 f32"  # a 310P's lack of bfloat16 is checked for all operators at once
WIDE = f"{FLOATS} i32 i64"
NUMBERS = f"{WIDE} i8 u8"
ALL = f"{NUMBERS} bool"
NONE = ""


class Facts(NamedTuple):
    source: str
    """The operator's folder in ops-math (math/, conversion/) or in ops-nn."""
    a2: str | None
    """The dtypes that an A2 or A3 computes on the AI Core. None: the chip refuses the operator."""
    p310: str | None = "same"
    promotes: bool = False
    """Whether operands are cast to one dtype. Otherwise the first tensor's counts."""
    uploads: tuple[int, ...] = ()
    """The arguments for which a Python number or a host tensor is sent through a pinned block that is freed
    at once. Before torch-npu 2.11 a graph does not keep that block, and its replays read what lies there then."""
    limit: Callable[..., str | None] | None = None
    """Takes is_310p and the arguments, and returns any further objection."""
    unknown: str = ""
    """What the source did not show. The operator is then let through."""


def _elementwise(source, a2, p310="same", **more):
    return Facts(source, a2, p310, promotes=True, **more)


def _shift(is_310p, x, by, **_):
    if isinstance(by, Tensor) and torch.broadcast_shapes(x.shape, by.shape) != x.shape:
        return "is refused, as op-plugin gives its result the left operand's shape"
    return None


def _sum(is_310p, x, *_, dtype=None, **__):
    if is_310p and x.dtype == torch.bool and dtype is None:
        return "adds booleans as floats, which a 310P casts to int64 on its control CPU"
    return None


def _gather(is_310p, x, dim, index, **_):
    long_rows = x.shape[dim] * x.element_size() > 128 << 10  # half of the on-chip buffer
    if is_310p and long_rows and x.numel() * x.element_size() > 3000 << 10 and index.numel() > 2000:
        return "runs on the control CPU for over 2,000 indices into long rows"
    return None


def _scatter(is_310p, x, dim, index, *_, **__):
    last_axis = x.dim() == 2 and dim in (1, -1)
    if not last_axis or (is_310p and (x.shape[1] >= 48000 or len(index) < 3)):
        return "may run on the control CPU: a 310P needs the last of two axes, under 48,000 long, and 3 rows"
    return None


def _sort(is_310p, x, *_, **__):
    return "runs on the control CPU for rows of one value" if x.shape[-1] == 1 else None


def _index(is_310p, x, indices):
    given = [index for index in indices if index is not None]
    if any(index.dtype == torch.bool or index.shape != given[0].shape for index in given):
        return "runs on the control CPU for a mask, or for indices that broadcast"
    return None


_PRODUCT = Facts("matmul/mat_mul_v3", FLOATS, unknown="the limits on shapes and layouts")
_SHIFT = _elementwise("math/right_shift", NONE, uploads=(1,), limit=_shift)
_SCATTER = Facts("index/scatter_elements_v2", f"{FLOATS} i32 i8 u8", limit=_scatter)

FACTS = {
    "add": _elementwise("math/add", ALL, uploads=(0,)),
    "sub": _elementwise("math/sub", ALL, uploads=(0,)),
    "mul": _elementwise("math/mul", ALL, uploads=(0,)),
    "div": _elementwise("math/real_div", FLOATS, uploads=(0,)),
    "floor_divide": _elementwise(
        "math/floor_div",
        NUMBERS,
        f"{FLOATS} i32 i8 u8",
        uploads=(0,),
        unknown="whether large integers stay exact",
    ),
    "remainder": _elementwise("math/floor_mod", WIDE, unknown="whether large integers stay exact"),
    "pow": _elementwise("math/pow", f"{FLOATS} i32 i8 u8", uploads=(0,)),
    "maximum": _elementwise("math/maximum", f"{WIDE} i8", uploads=(0, 1)),
    "where": _elementwise("math/select", ALL, uploads=(0, 1, 2)),
    "eq": _elementwise("math/equal", ALL),
    "ne": _elementwise("math/not_equal", ALL),
    "lt": _elementwise("math/less", ALL),
    "le": _elementwise("math/less_equal", NUMBERS),
    "gt": _elementwise("math/greater", NUMBERS),
    "ge": _elementwise("math/greater_equal", NUMBERS),
    "bitwise_and": _elementwise("math/bitwise_and", "bool i32 i64", "bool i32"),
    "bitwise_or": _elementwise("math/bitwise_or", "bool i32 i64", "bool i32"),
    "bitwise_xor": _elementwise("math/bitwise_xor", "i32 i64", "i32"),
    "bitwise_not": Facts("math/bitwise_not", "bool"),
    "rshift": _SHIFT,
    "abs": Facts("math/abs", WIDE, f"{FLOATS} i32"),
    "neg": Facts("math/neg", f"{WIDE} i8", f"{FLOATS} i32 i8"),
    "clamp": Facts("conversion/clip_by_value_v2", WIDE),
    "round": Facts("math/round", f"{FLOATS} i32"),
    **{
        name: Facts(f"math/{name}", FLOATS)
        for name in ("cos", "exp", "floor", "log1p", "reciprocal", "rsqrt", "sin", "tanh")
    },
    "isneginf": Facts("math/is_neg_inf", ALL),
    "nan_to_num": Facts("math/nan_to_num", ALL, None),
    "sigmoid": Facts("activation/sigmoid", FLOATS),
    "silu": Facts("activation/swish", FLOATS),
    "gelu": Facts("activation/gelu", FLOATS),
    "softmax": Facts("activation/softmax_v2", FLOATS),
    "log_softmax": Facts("activation/log_softmax_v2", FLOATS),
    "native_layer_norm": Facts("norm/layer_norm_v4", FLOATS),
    "sum": Facts("math/reduce_sum", f"{WIDE} bool", limit=_sum),
    "mean": Facts("math/reduce_mean", FLOATS),
    "amax": Facts("math/reduce_max", NUMBERS, f"{FLOATS} i32 u8"),
    "any": Facts("math/reduce_any", ALL),
    "all": Facts("math/reduce_all", ALL),
    "argmax": Facts("math/arg_max_v2", WIDE, FLOATS, unknown="which of equal values it chooses"),
    "cumsum": Facts("math/cumsum", FLOATS),  # torch widens integers to int64, which the AI Core lacks here
    "sort": Facts("math/sort", FLOATS, limit=_sort),
    "topk": Facts("math/topk", FLOATS),
    "mm": _PRODUCT,
    "addmm": _PRODUCT,
    "bmm": _PRODUCT._replace(source="matmul/batch_mat_mul_v3"),
    "arange": Facts("math/range", WIDE),
    "fill": Facts("conversion/fill", f"{WIDE} i8 bool"),
    "zero": Facts("math/zero_op", ALL),
    "masked_fill": Facts("conversion/masked_fill", f"{FLOATS} i32 i8 bool"),
    "cat": Facts("conversion/concat_d", ALL),
    "constant_pad_nd": Facts("conversion/pad_v3", f"{FLOATS} i32 i8", f"{FLOATS} i32"),
    "repeat": Facts("math/tile", ALL),
    "embedding": Facts("index/embedding", ALL),
    "index_select": Facts("index/gather_v2", ALL),
    "index": Facts("index/index", ALL, limit=_index),
    "gather": Facts("index/gather_elements", NUMBERS, limit=_gather, unknown="when an A2 leaves the AI Core"),
    "scatter": _SCATTER,
    "scatter_add": _SCATTER,
    "index_add": Facts("index/inplace_scatter_add", f"{FLOATS} i32", FLOATS),
    "index_copy": Facts("index/scatter_update", WIDE, f"{FLOATS} i32"),
    "index_fill": Facts("index/index_fill_d", f"{WIDE} bool", None),
    # These two read the device from the host, which the simulated driver refuses under capture.
    "local_scalar_dense": Facts("torch_npu", ALL),
    "bincount": Facts("math/bincount", ALL, unknown="where it runs"),
}

COMPOSITES = ("constant_pad_nd", "embedding", "repeat")
"""torch builds these from other operators, but op-plugin has a kernel for each."""

# From math/cast: what the AI Core casts each dtype to. Any other cast runs on the control CPU.
_CASTS_ON_310P = {
    "bool": "f16 f32 i32 i64 i8 u8",
    "u8": "f16 f32 i32 i64",
    "i8": "f16 f32 i32 bool",
    "i32": "f16 f32 i64 i8 u8 bool",
    "i64": "f16 i32 u8 bool",
    "f16": "f32 i32 i8 u8 bool",
    "f32": "f16 i32 i8 bool",
}
_CASTS_ON_A2 = dict.fromkeys(_NAMES.values(), ALL) | {"u8": NUMBERS}


def cast_objection(is_310p, source, target):
    source, target = (_NAMES.get(dtype, str(dtype)) for dtype in (source, target))
    casts = _CASTS_ON_310P if is_310p else _CASTS_ON_A2
    if source != target and target not in casts.get(source, NONE).split():
        return f"casts {source} to {target} on the control CPU"
    return None


def _on_device(value):
    return isinstance(value, Tensor) and value.device.type == "npu"


def _promoted(operands):
    def pair(first, second):
        is_scalar = all(not isinstance(x, Tensor) or not x.dim() for x in (first, second))
        return torch.empty(() if is_scalar else 1, dtype=torch.result_type(first, second), device="cpu")

    return reduce(pair, operands).dtype


def objection(is_310p, capturing, name, args, kwargs):
    """Why this call of an aten operator must not be made, if it must not."""
    facts = FACTS.get(name.strip("_"))
    if facts is None:
        return "is not listed in torch_operators.py"
    dtypes = facts.p310 if is_310p and facts.p310 != "same" else facts.a2
    if dtypes is None:
        return "is absent on this chip"
    if facts.limit and (reason := facts.limit(is_310p, *args, **kwargs)):
        return reason
    if capturing and not all(_on_device(args[index]) for index in facts.uploads):
        return "is unsafe under capture with an operand from the host"
    operands = args[1:3] if name == "where" else args[:2]
    dtype = (
        _promoted(operands) if facts.promotes else next(filter(_on_device, tree_leaves((args, kwargs)))).dtype
    )
    if name == "div" and not dtype.is_floating_point and not kwargs.get("rounding_mode"):
        dtype = torch.float32
    for operand in filter(_on_device, operands) if facts.promotes else ():
        if reason := cast_objection(is_310p, operand.dtype, dtype):
            return reason
    if _NAMES.get(dtype) not in dtypes.split():
        return f"does not run on the AI Core for {dtype}"
    return None
