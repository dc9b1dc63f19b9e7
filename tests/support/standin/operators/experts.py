"""Routing to experts, their products, and the way back. Rows that the contract calls invalid hold NaN."""

from itertools import pairwise

import torch

from tests.support.standin.operators.quantized import (
    antiquantize,
    expect_int4,
    integer_product,
    quantize_rows,
)
from tests.support.standin.registry import (
    DTYPES,
    FLOATS,
    HALVES,
    compute,
    expect,
    fault_unless,
    new,
    operator,
    require,
)
from tests.support.standin.runtime import runtime


def _best(scores, k):
    return scores.sort(descending=True, stable=True).indices[:, :k]


@operator(
    "npu_moe_gating_top_k_softmax(Tensor x, Tensor? finished=None, int k=1) -> (Tensor, Tensor, Tensor)"
)
def gating_top_k_softmax(x, finished, k):
    def kernel(x):
        scores = x.float().softmax(-1)
        ids = _best(scores, k)
        return scores.gather(1, ids), ids, torch.arange(ids.numel()).view(k, -1).T

    expect("x", x, torch.float16 if runtime.is_310p else FLOATS, None, None)
    require(finished is None, "the stand-in does not take `finished`")
    require(0 < k <= min(x.shape[1], 1024), "k is out of range")
    require(not runtime.is_310p or len(x) <= 1024, "a 310P takes at most 1024 tokens a call")
    return compute(kernel, (x,), *(new((len(x), k), dtype) for dtype in (x.dtype, torch.int32, torch.int32)))


@operator(
    "npu_moe_gating_top_k(Tensor x, int k, *, Tensor? bias=None, int k_group=1, int group_count=1, "
    "int group_select_mode=0, int renorm=0, int norm_type=0, float routed_scaling_factor=1.0, float eps=1e-20) "
    "-> (Tensor, Tensor, Tensor)",
    on_310p=False,
)
def gating_top_k(
    x, k, bias, k_group, group_count, group_select_mode, renorm, norm_type, routed_scaling_factor, eps
):
    def kernel(x, bias):
        scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
        groups = (scores if bias is None else scores + bias.float()).unflatten(1, (group_count, -1))
        merit = groups.topk(1 + group_select_mode).values.sum(-1)
        dropped = torch.ones_like(merit, dtype=torch.bool).scatter(1, _best(merit, k_group), False)
        ids = _best(groups.masked_fill(dropped[..., None], -torch.inf).flatten(1), k)
        weights = scores.gather(1, ids)
        weights = weights / (weights.sum(-1, keepdim=True) + eps) if norm_type else weights
        return weights * routed_scaling_factor, ids, scores * torch.nan

    expect("x", x, FLOATS, None, None)
    experts = x.shape[1]
    require(experts <= 2048 and experts % group_count == 0, "at most 2048 experts, in equal groups")
    require(0 < k_group <= group_count and 0 < k <= experts // group_count * k_group, "k is out of range")
    require(renorm == 0 and {norm_type, group_select_mode} <= {0, 1}, "a mode is not documented")
    if bias is not None:
        expect("bias", bias, x.dtype, experts)
    outputs = new((len(x), k), x.dtype), new((len(x), k), torch.int32), new(x.shape, torch.float32)
    return compute(kernel, (x, bias), *outputs)


@operator(
    "npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale=None, int active_num=-1, "
    "int expert_capacity=-1, int expert_num=-1, int drop_pad_mode=0, int expert_tokens_num_type=0, "
    "bool expert_tokens_num_flag=False, int quant_mode=-1, int[2] active_expert_range=[], int row_idx_type=0) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
def init_routing(
    x, ids, *, scale, active_num, expert_capacity, expert_num, drop_pad_mode, expert_tokens_num_type,
    expert_tokens_num_flag, quant_mode, active_expert_range, row_idx_type,
):  # fmt: skip
    def kernel(x, ids, scale):
        k, ids = ids.shape[1], ids.flatten().long()
        fault_unless(0 <= ids.min() <= ids.max() < expert_num, "An expert's number is out of range.")
        own = (ids >= first) & (ids < end)
        order = ids.where(own, expert_num).argsort(stable=True)
        valid = torch.arange(total) < own.sum()
        rows, scales = x[order // k], torch.full((total,), torch.nan) if scale is None else scale[order // k]
        if quant_mode == 1:
            rows, scales = quantize_rows(rows)
        rows = rows.where(valid[:, None], torch.nan if rows.is_floating_point() else 77)
        counts = ids[own].bincount(minlength=end)[first:]
        counts = counts.cumsum(0) if runtime.is_310p or expert_tokens_num_type == 0 else counts
        return rows, order.argsort().where(own, -1), counts, scales.where(valid, torch.nan)

    expect("x", x, (*FLOATS, torch.int8), None, None)
    expect("expert_idx", ids, torch.int32, len(x), None)
    total, (first, end) = ids.numel(), active_expert_range or (0, expert_num)
    require(0 <= first < end <= expert_num <= 10240, "expert_num or active_expert_range is out of range")
    require(active_num in (-1, 0, total) and drop_pad_mode == row_idx_type == 0, "the stand-in drops no rows")
    require(expert_tokens_num_flag and expert_tokens_num_type in (0, 1), "ask for counts or running totals")
    require(quant_mode == -1 or (quant_mode == 1 and x.dtype != torch.int8), "quant_mode must be -1 or 1")
    if scale is not None:
        require(quant_mode == -1, "the stand-in has no smoothing scales")
        expect("scale", scale, torch.float32, len(x))
    if runtime.is_310p:
        require(quant_mode == -1 and scale is None, "a 310P returns no scales")
        require((first, end) == (0, expert_num), "a 310P's kernel takes no range of experts")
        require(x.shape[1] % 16 == 0, "a 310P needs a width that is a multiple of 16")
    rows = new((total, x.shape[1]), torch.int8 if quant_mode == 1 else x.dtype)
    others = new((total,), torch.int32), new((end - first,), torch.int64), new((total,), torch.float32)
    return compute(kernel, (x, ids, scale), rows, *others)


def _by_group(rows, totals, width, product):
    """product(group, slice of rows) for each group."""
    spans = list(pairwise([0, *totals.tolist()]))
    fault_unless(all(a <= b <= rows for a, b in spans), "group_list does not fit the rows.")
    y = torch.full((rows, width), torch.nan)
    for group, (start, end) in enumerate(spans):
        if end > start:
            y[start:end] = product(group, slice(start, end))
    return y


def _only(name, tensors):
    require(not tensors or len(tensors) == 1, f"{name} must be a list of one tensor")
    return tensors[0] if tensors else None


@operator(
    "npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, "
    "Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, "
    "Tensor[]? per_token_scale=None, Tensor? group_list=None, int? split_item=0, int? group_type=None, "
    "int? group_list_type=0, int? output_dtype=None) -> Tensor[]"
)
def grouped_matmul(
    x,
    weight,
    bias,
    scale,
    antiquant_scale,
    antiquant_offset,
    per_token_scale,
    group_list,
    split_item,
    group_type,
    group_list_type,
    output_dtype,
):
    def kernel(x, weight, bias, scale, per_token_scale, group_list, *tables):
        def product(group, rows):
            added = 0 if bias is None else bias[group]
            if tables:
                return x[rows].float() @ antiquantize(*(t[group] for t in (weight, *tables))) + added
            if scale is None:
                return x[rows].float() @ weight[group].float() + added
            y = (integer_product(x[rows], weight[group]) + added).float() * scale[group].float()
            return y if per_token_scale is None else y * per_token_scale[rows, None]

        return _by_group(len(x), group_list.cumsum(0) if group_list_type else group_list, width, product)

    x, weight, bias = _only("x", x), _only("weight", weight), _only("bias", bias)
    scale, per_token_scale = _only("scale", scale), _only("per_token_scale", per_token_scale)
    require(split_item in (2, 3) and group_type == 0, "pass split_item=2 and group_type=0")
    require(group_list_type in (0, 1), "group_list_type must be 0 or 1")
    expect("x", x, torch.float16 if runtime.is_310p else (*FLOATS, torch.int8), None, None)
    tables, (groups, _, width) = (), weight.shape
    if antiquant_scale is None:
        expect("weight", weight, x.dtype, None, x.shape[1], None, nz=None)
    else:
        tables = _only("antiquant_scale", antiquant_scale), _only("antiquant_offset", antiquant_offset)
        width, (count, *per_group, _) = (
            expect_int4(weight, *tables, x.dtype, groups, x.shape[1]),
            tables[0].shape,
        )
        require(x.dtype in HALVES and count == groups, "4-bit weights need 16-bit inputs, and a scale each")
        require(all(x.shape[1] % n == 0 for n in per_group), "the groups must divide k")
    require(groups <= 1024, "at most 1024 groups")
    expect("group_list", group_list, torch.int64, groups)
    dtype = x.dtype if output_dtype is None else DTYPES.get(output_dtype)
    if x.dtype == torch.int8:
        require(dtype in HALVES, "int8 inputs need a 16-bit output_dtype")
        expect("scale", scale, dtype if dtype == torch.bfloat16 else torch.float32, groups, width)
        if per_token_scale is not None:
            expect("per_token_scale", per_token_scale, torch.float32, len(x))
    else:
        require(dtype == x.dtype and scale is None and per_token_scale is None, "only int8 is scaled")
    if bias is not None:
        bias_dtypes = {torch.int8: torch.int32, torch.bfloat16: torch.float32}
        expect("bias", bias, bias_dtypes.get(x.dtype, x.dtype), groups, width)
    return [
        compute(
            kernel,
            (x, weight, bias, scale, per_token_scale, group_list, *tables),
            new((len(x), width), dtype),
        )
    ]


@operator(
    "npu_quant_grouped_matmul_dequant(Tensor x, Tensor quantized_weight, Tensor weight_scale, Tensor group_list, "
    "*, str? quant_mode='pertoken') -> Tensor"
)
def quant_grouped_matmul_dequant(x, weight, scale, totals, quant_mode):
    def kernel(x, weight, scale, totals):
        def product(group, rows):
            return integer_product(levels[rows], weight[group].T).float() * scale[group] * steps[rows, None]

        levels, steps = quantize_rows(x)
        return _by_group(len(x), totals, weight.shape[1], product)

    require(runtime.is_310p and quant_mode == "pertoken", "it is known on a 310P only, per token")
    expect("x", x, torch.float16, None, None)
    expect("quantized_weight", weight, torch.int8, None, None, x.shape[1], nz=True)
    require(weight.is_contiguous(), "quantized_weight must be cast as [experts, n, k]")
    expect("weight_scale", scale, torch.float32, *weight.shape[:2])
    expect("group_list", totals, torch.int64, len(weight))
    return compute(kernel, (x, weight, scale, totals), new((len(x), weight.shape[1]), x.dtype))


def _weighted_sum(rows, indices, weights):
    """`indices` and `weights` are [tokens, k]. A zero weight does not hide a NaN."""
    fault_unless(0 <= indices.min() <= indices.max() < len(rows), "A row's index is out of range.")
    return (rows[indices.long()].float() * weights.float()[..., None]).sum(1)


@operator(
    "npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None) -> Tensor"
)
def token_unpermute(rows, indices, probs):
    def kernel(rows, indices, probs):
        probs = torch.ones(len(rows), 1) if probs is None else probs
        return _weighted_sum(rows, indices.view(probs.shape), probs)

    expect("permuted_tokens", rows, FLOATS, None, None)
    expect("sorted_indices", indices, torch.int32, len(rows))
    width = rows.shape[1]
    require(not runtime.is_310p or (width % 128 == 0 and width < 10240), "the width does not suit a 310P")
    if probs is not None:
        expect("probs", probs, (rows.dtype, torch.float32), None, None)
        require(probs.numel() == len(rows), "probs must have one value a row")
    return compute(
        kernel, (rows, indices, probs), new((len(rows if probs is None else probs), width), rows.dtype)
    )


@operator(
    "npu_moe_finalize_routing(Tensor expanded_permuted_rows, Tensor? skip1, Tensor? skip2, Tensor? bias, "
    "Tensor? scales, Tensor expanded_src_to_dst_row, Tensor? export_for_source_row, int? drop_pad_mode=0) -> Tensor",
    on_310p=False,
)
def finalize_routing(rows, skip1, skip2, bias, scales, indices, experts, drop_pad_mode):
    def kernel(rows, indices, scales):
        by_token = indices.view(scales.shape) if drop_pad_mode else indices.view(scales.shape[::-1]).T
        return _weighted_sum(rows, by_token, scales)

    require(skip1 is None and skip2 is None and bias is None, "the stand-in adds no skip and no bias")
    require(drop_pad_mode in (0, 2), "the stand-in drops no rows")
    expect("expanded_permuted_rows", rows, FLOATS, None, None)
    expect("scales", scales, (rows.dtype, torch.float32), None, None)
    expect("expanded_src_to_dst_row", indices, torch.int32, scales.numel())
    return compute(kernel, (rows, indices, scales), new((len(scales), rows.shape[1]), rows.dtype))
