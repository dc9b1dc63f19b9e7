"""Refuses a torch_npu that would fail only at the first step, after the weights are loaded."""

import torch
import torch_npu

from jumar.backends.ascend.chips import Chip
from jumar.errors import ConfigError

_NEWER_ARGUMENTS = {
    "npu_scatter_pa_kv_cache": {"cache_mode"},
    "npu_fused_infer_attention_score": {"block_table", "sparse_mode"},
    "npu_moe_init_routing_v2": {"active_expert_range", "expert_tokens_num_type", "quant_mode"},
    "npu_grouped_matmul": {"antiquant_scale", "group_list_type", "per_token_scale"},
    "npu_quant_matmul": {"pertoken_scale"},
    "npu_weight_quant_batchmatmul": {"antiquant_group_size"},
    "npu_apply_rotary_pos_emb": set(),
}
# The ATB operators get their schemas only when NNAL loads, at the first call.
_ON_A_310P = ("_npu_paged_attention_splitfuse_v2", "npu_quant_grouped_matmul_dequant")


def _lacking(chip: Chip) -> list[str]:
    lacking = [name for name in _ON_A_310P if chip.is_310p and not hasattr(torch_npu, name)]
    for name, wanted in _NEWER_ARGUMENTS.items():
        if operator := getattr(torch.ops.npu, name, None):
            declared = {argument.name for argument in operator.default._schema.arguments}
            lacking += [f"{name}'s {argument}" for argument in sorted(wanted - declared)]
        else:
            lacking.append(name)
    return lacking


def require_working_version(chip: Chip) -> None:
    version = torch_npu.__version__
    if version.split(".")[:2] != torch.__version__.split(".")[:2]:
        problem = f"was not built for torch {torch.__version__}"
    elif lacking := _lacking(chip):
        problem = f"lacks what Jumar calls on the {chip.name}: {', '.join(lacking)}"
    else:
        return
    raise ConfigError(
        f"torch_npu {version} {problem}. Install torch 2.12.0 and torch-npu 2.12.0 with CANN 9.1.0, or another "
        "row of the table in docs/ascend.md."
    )
