"""A mixture of experts at fixed shapes: sort the rows by expert, multiply in groups, and sum them back.

How many rows each expert has stays on the device throughout, so all of it can be captured.
"""

from collections.abc import Callable

import torch
import torch_npu
from torch import Tensor

from jumar.backends.ascend import int4
from jumar.backends.ascend.chips import LONGEST_AXIS, Chip
from jumar.backends.ascend.matrices import Packed, int8_obstacle, tiled, whole_tiles
from jumar.ops.operators import finite
from jumar.ops.packed import MixedMatrix, PackedMatrix
from jumar.ops.types import Activation, DynamicInt8, ExpertWeights, Matrix, Routing, WeightInt8

_MOST_GROUPS = 1024
_ROWS_A_310P_ROUTES = 1024
_RUNNING_TOTALS, _COUNTS = 0, 1


def route(chip: Chip, logits: Tensor, top_k: int, renormalize: bool) -> Routing:
    # Padding rows may hold NaN, for which the operator promises no real expert.
    logits = (finite(logits) if chip.is_310p else logits.float().nan_to_num()).contiguous()
    parts = logits.split(_ROWS_A_310P_ROUTES) if chip.is_310p else [logits]
    results = [torch_npu.npu_moe_gating_top_k_softmax(part, None, top_k)[:2] for part in parts]
    weights, experts = results[0] if len(results) == 1 else map(torch.cat, zip(*results, strict=True))
    weights = weights.float()
    return Routing(weights / weights.sum(-1, keepdim=True) if renormalize else weights, experts)


def obstacle(chip: Chip, stacks: ExpertWeights, dtype: torch.dtype) -> str | None:
    if stacks.gate_up_bias is not None or stacks.down_bias is not None:
        return "these experts have biases"
    if len(stacks.down.data) > _MOST_GROUPS:
        return f"it takes at most {_MOST_GROUPS:,} experts a rank"
    if chip.is_310p and (dtype != torch.float16 or stacks.down.out_features % 16):
        return "it needs float16, and a hidden size that is a multiple of 16"
    for matrix in (stacks.gate_up, stacks.down):
        if isinstance(matrix, MixedMatrix):
            return "these experts' gate_proj and up_proj are stored differently"
        if max(matrix.in_features, matrix.out_features) > LONGEST_AXIS:
            return f"it takes at most {LONGEST_AXIS:,} rows and columns"
        if matrix.scaling and not isinstance(matrix.scaling, DynamicInt8):
            return "it takes float experts, 4-bit ones and W8A8_DYNAMIC ones"
        if matrix.scaling and (reason := int8_obstacle(chip, matrix, dtype)):
            return reason
    return None


def pack(chip: Chip, stacks: ExpertWeights, dtype: torch.dtype) -> ExpertWeights:
    def one(matrix: Matrix) -> Packed:
        if isinstance(matrix, PackedMatrix):
            return int4.pack(matrix, dtype)
        data, scaling = matrix.data, matrix.scaling
        if not isinstance(scaling, DynamicInt8):
            data = data.to(dtype).mT
            data = tiled(data) if chip.is_310p else data.contiguous()
        elif chip.is_310p:
            data = tiled(data)
        else:
            data = tiled(data.mT) if whole_tiles(matrix) else data.mT.contiguous()
            scaling = scaling._replace(scale=scaling.scale.to(dtype)) if dtype == torch.bfloat16 else scaling
        return Packed(data, matrix.out_features, matrix.in_features, scaling)

    return stacks._replace(gate_up=one(stacks.gate_up), down=one(stacks.down))


def mix(
    chip: Chip,
    fused: Callable[[str, str | None], bool],
    x: Tensor,
    routing: Routing,
    stacks: ExpertWeights,
    activate: Callable[[Tensor, Activation], Tensor],
) -> Tensor:
    held, ids = len(stacks.down.data), routing.experts.contiguous()
    first, end, total, has_all = stacks.first, stacks.first + held, stacks.total, stacks.total == held
    absent = None
    if not has_all and (chip.is_310p or not total):
        # A 310P sorts the rows of every expert, whatever range it is given. So ours are numbered from 0, and
        # all others count as one more, whose rows come last and join no group.
        elsewhere = (ids < first) | (ids >= end)
        ids, absent = (ids - first).masked_fill(elsewhere, held), elsewhere.flatten()
        first, end, total = 0, held + 1, held + 1
    # A 310P's product quantizes for itself.
    quantized = isinstance(stacks.gate_up.scaling, DynamicInt8) and not chip.is_310p
    rows, places, groups, steps = torch_npu.npu_moe_init_routing_v2(
        x.contiguous(),
        ids,
        active_num=ids.numel(),
        expert_num=total,
        expert_tokens_num_type=_RUNNING_TOTALS if chip.is_310p else _COUNTS,
        expert_tokens_num_flag=True,
        quant_mode=1 if quantized else -1,
        active_expert_range=[first, end],
    )
    groups = groups[:held].long()
    inner = _grouped(chip, rows, steps if quantized else None, stacks.gate_up, groups, x.dtype)
    results = _grouped(chip, activate(inner, stacks.activation), None, stacks.down, groups, x.dtype)
    if not has_all:
        # Another rank's choice leaves a row at the end unwritten. A weight of 0 would not hide a NaN there,
        # so the last row becomes zeros, and all such choices read it.
        absent = places < 0 if absent is None else absent
        results[-1].masked_fill_(absent.any(), 0)
        places = places.masked_fill(absent, len(results) - 1)
    weights, width = routing.weights.to(x.dtype), x.shape[1]
    unfit = chip.is_310p and (width % 128 or width >= 10240)
    reason = "it needs a hidden size that is a multiple of 128, below 10,240" if unfit else None
    if fused("npu_moe_token_unpermute", reason):
        return torch_npu.npu_moe_token_unpermute(results, places, weights)
    return (results.index_select(0, places).view(*weights.shape, width) * weights.unsqueeze(-1)).sum(1)


def _grouped(
    chip: Chip, rows: Tensor, steps: Tensor | None, stack: Matrix, groups: Tensor, dtype: torch.dtype
) -> Tensor:
    """With `steps`, the rows are int8 already."""
    scales: dict[str, object] = {}
    if stack.scaling and chip.is_310p:
        return torch_npu.npu_quant_grouped_matmul_dequant(rows, stack.data, stack.scaling.scale, groups)
    if isinstance(stack.scaling, WeightInt8):
        scale, offset = (table.squeeze(1) for table in stack.scaling)  # one group a row has no axis
        scales = {"antiquant_scale": [scale], "antiquant_offset": [offset]}
    elif stack.scaling:
        rows, steps = torch_npu.npu_dynamic_quant(rows) if steps is None else (rows, steps)
        scales = {"scale": [stack.scaling.scale], "per_token_scale": [steps], "output_dtype": dtype}
    # A list of counts may not have just one entry, but one count is a running total too.
    form = _RUNNING_TOTALS if chip.is_310p or len(groups) == 1 else _COUNTS
    return torch_npu.npu_grouped_matmul(
        [rows], [stack.data], group_list=groups, group_list_type=form, group_type=0, split_item=2, **scales
    )[0]
