"""What llama.cpp calls each architecture's own settings and tensors. `translation.py` has those that all share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jumar.config.reader import ConfigReader
from jumar.loading.gguf import gemma, recurrent
from jumar.loading.gguf.model import Contents
from jumar.quantization.gguf import EXPERT

Config = dict[str, Any]

PROJECTIONS = ("gate", "up", "down")
_SIGMOID_GATING = 2


@dataclass(frozen=True)
class Architecture:
    model_type: str
    family: str
    """The start of transformers' class names."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """Beyond those that all have: config.json's key for each of llama.cpp's."""
    tensors: Mapping[str, str] = field(default_factory=dict)
    """Likewise, the module within a layer. A name that ends in .bias gives a whole tensor's, as does
    that of a tensor outside the layers."""
    interleaved: bool = False
    """Whether the rows of q and k were permuted, so that rotary pairs are neighbours."""
    partial_rotary: bool = False
    """Whether the model reads `partial_rotary_factor`."""
    derived: Callable[[ConfigReader, Contents], Config] = lambda settings, contents: {}
    """The keys of config.json that are no copy of one setting. Its `rope_parameters` join the usual ones."""
    runs: Callable[[str, int, ConfigReader], dict[str, int]] = lambda name, rows, config: {}
    """For a tensor whose name does not tell all, the tensors that it stands for, with the rows of each."""
    moved: Callable[[str, Config], str] = lambda name, config: name
    """Corrects transformers' name for a tensor that it keeps outside the layers, and llama.cpp within."""


def has_tensor(contents: Contents, ending: str) -> bool:
    return any(name.endswith(ending) for name in contents.tensors)


def _qwen3_moe(settings: ConfigReader, contents: Contents) -> Config:
    return {"norm_topk_prob": True}


def _text_only(settings: ConfigReader, contents: Contents) -> Config:
    """On text, a Qwen with a vision tower is its language model, whatever M-RoPE's axes and deepstack are."""
    for key in ("rope.dimension_sections", "n_deepstack_layers"):
        settings.get(key)  # so that it counts as read
    return {}


def _qwen3_vl_moe(settings: ConfigReader, contents: Contents) -> Config:
    return _text_only(settings, contents) | _qwen3_moe(settings, contents)


def _deepseek(settings: ConfigReader, contents: Contents) -> Config:
    # Newer files keep the heads' sizes under _mla, and give the latent's as those of a single head.
    suffix = "_mla" if settings.has("attention.key_length_mla") else ""
    rotary_dim, groups = (
        settings.size("rope.dimension_count"),
        settings.size("expert_group_count", 1, least=0),
    )
    gating = settings.size("expert_gating_func", 0, least=0, most=_SIGMOID_GATING)
    corrected = has_tensor(contents, "exp_probs_b.bias")
    return {
        "head_dim": rotary_dim,
        "num_key_value_heads": None,
        "qk_rope_head_dim": rotary_dim,
        "qk_nope_head_dim": settings.size(f"attention.key_length{suffix}") - rotary_dim,
        "v_head_dim": settings.size(f"attention.value_length{suffix}"),
        "q_lora_rank": settings.get("attention.q_lora_rank") or None,
        # The first files of GLM-4.7-Flash name no function. Only sigmoid routers have the bias.
        "scoring_func": "sigmoid" if gating == _SIGMOID_GATING or (corrected and not gating) else "softmax",
        "topk_method": "noaux_tc" if corrected else "group_limited_greedy" if groups > 1 else "greedy",
        "n_group": groups or 1,
        "topk_group": settings.get("expert_group_used_count") or 1,
    }


def _gpt_oss(settings: ConfigReader, contents: Contents) -> Config:
    return {
        "layer_types": gemma.layer_types(settings, 2),
        "intermediate_size": settings.size("expert_feed_forward_length"),
        "rope_parameters": {"truncate": settings.flag("rope.scaling.yarn_truncate")},
    }


def _qwen3_5(model_type: str, family: str, **experts: str) -> Architecture:
    return Architecture(
        model_type,
        family,
        settings={
            "ssm.conv_kernel": "linear_conv_kernel_dim",
            "ssm.state_size": "linear_key_head_dim",
            "ssm.group_count": "linear_num_key_heads",
            "ssm.time_step_rank": "linear_num_value_heads",
            **experts,
        },
        tensors={
            **{stored: f"linear_attn.{own}" for stored, own in recurrent.DELTA_NET_TENSORS.items()},
            "post_attention_norm": "post_attention_layernorm",
            "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
            **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in PROJECTIONS},
            "nextn.eh_proj": "mtp.fc",
            "nextn.enorm": "mtp.pre_fc_norm_embedding",
            "nextn.hnorm": "mtp.pre_fc_norm_hidden",
            "nextn.shared_head_norm": "mtp.norm",
        },
        partial_rotary=True,
        derived=recurrent.delta_nets,
        runs=recurrent.delta_net_runs,
        moved=recurrent.into_mtp,
    )


_QWEN3_5_EXPERTS = {
    "expert_count": "num_experts",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}


def _mistral3(settings: ConfigReader, contents: Contents) -> Config:
    # Unlike DeepSeek's, this gain is stored as it is.
    gains = {"mscale": 1, "mscale_all_dim": settings.number("rope.scaling.yarn_log_multiplier", 0)}
    beta = settings.number("attention.temperature_scale", 0)
    return {"rope_parameters": gains | {"llama_4_scaling_beta": beta}}


def _phi3(settings: ConfigReader, contents: Contents) -> Config:
    settings.get("rope.scaling.original_context_length")  # also written where nothing is scaled
    return {"sliding_window": settings.get("attention.sliding_window") or None}


def _glm4_moe(settings: ConfigReader, contents: Contents) -> Config:
    settings.size("expert_gating_func", _SIGMOID_GATING, least=_SIGMOID_GATING, most=_SIGMOID_GATING)
    return {
        "attention_bias": has_tensor(contents, "attn_q.bias") or has_tensor(contents, "attn_qkv.bias"),
        "use_qk_norm": has_tensor(contents, "attn_q_norm.weight"),
        "first_k_dense_replace": settings.get("leading_dense_block_count", 0),
        "norm_topk_prob": settings.flag("expert_weights_norm"),
        "n_group": settings.get("expert_group_count") or 1,
        "topk_group": settings.get("expert_group_used_count") or 1,
    }


_DEEPSEEK_MOE_SETTINGS = {
    "expert_count": "n_routed_experts",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "leading_dense_block_count": "first_k_dense_replace",
}
_DEEPSEEK_MOE_TENSORS = {
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in PROJECTIONS},
    **{f"nextn.{name}": name for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    "nextn.shared_head_norm": "shared_head.norm",
    "nextn.shared_head_head": "shared_head.head",
}

ARCHITECTURES = {
    "llama": Architecture("llama", "Llama", interleaved=True),
    "llama with experts": Architecture(
        "mixtral",
        "Mixtral",
        settings={"expert_count": "num_local_experts"},
        tensors={
            "ffn_gate_inp": "block_sparse_moe.gate",
            **{
                f"ffn_{part}_exps": f"block_sparse_moe.experts.{EXPERT}.{name}"
                for part, name in zip(PROJECTIONS, ("w1", "w3", "w2"), strict=True)
            },
        },
        interleaved=True,
    ),
    "mistral3": Architecture("ministral3", "Ministral3", interleaved=True, derived=_mistral3),
    "phi3": Architecture(
        "phi3",
        "Phi3",
        tensors={"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
        partial_rotary=True,
        derived=_phi3,
    ),
    "qwen2": Architecture("qwen2", "Qwen2"),
    "qwen2vl": Architecture("qwen2", "Qwen2", derived=_text_only),
    "qwen3": Architecture("qwen3", "Qwen3"),
    "qwen3moe": Architecture("qwen3_moe", "Qwen3Moe", {"expert_count": "num_experts"}, derived=_qwen3_moe),
    "qwen3vl": Architecture("qwen3", "Qwen3", derived=_text_only),
    "qwen3vlmoe": Architecture(
        "qwen3_moe", "Qwen3Moe", {"expert_count": "num_experts"}, derived=_qwen3_vl_moe
    ),
    "gemma2": Architecture("gemma2", "Gemma2", gemma.SETTINGS, gemma.TENSORS, derived=gemma.gemma2),
    "gemma3": Architecture("gemma3_text", "Gemma3", gemma.SETTINGS, gemma.TENSORS, derived=gemma.gemma3),
    "gemma4": Architecture("gemma4_text", "Gemma4", gemma.SETTINGS_4, gemma.TENSORS_4, derived=gemma.gemma4),
    "gpt-oss": Architecture(
        "gpt_oss",
        "GptOss",
        settings={"expert_count": "num_local_experts", "attention.sliding_window": "sliding_window"},
        tensors={
            "post_attention_norm": "post_attention_layernorm",
            "attn_sinks.weight": "self_attn.sinks",
            "ffn_gate_inp": "mlp.router",
        },
        derived=_gpt_oss,
    ),
    "granitemoe": Architecture(
        "granitemoe",
        "GraniteMoe",
        settings={
            "expert_count": "num_local_experts",
            "attention.scale": "attention_multiplier",
            "embedding_scale": "embedding_multiplier",
            "residual_scale": "residual_multiplier",
            "logit_scale": "logits_scaling",
        },
        tensors={
            "ffn_gate_inp": "block_sparse_moe.router.layer",
            **{f"ffn_{part}_exps": f"block_sparse_moe.{EXPERT}.{part}_proj" for part in PROJECTIONS},
        },
        interleaved=True,
    ),
    "deepseek2": Architecture(
        "deepseek_v2",
        "DeepseekV2",  # the class runs V3 too, given its settings
        settings=_DEEPSEEK_MOE_SETTINGS | {"attention.kv_lora_rank": "kv_lora_rank"},
        tensors={
            "attn_q_a": "self_attn.q_a_proj",
            "attn_q_a_norm": "self_attn.q_a_layernorm",
            "attn_q_b": "self_attn.q_b_proj",
            "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
            "attn_kv_a_norm": "self_attn.kv_a_layernorm",
            **{f"attn_{part}_b": f"self_attn.{part}_b_proj" for part in ("kv", "k", "v")},
            **_DEEPSEEK_MOE_TENSORS,
        },
        derived=_deepseek,
    ),
    "qwen35": _qwen3_5("qwen3_5_text", "Qwen3_5"),
    "qwen35moe": _qwen3_5("qwen3_5_moe_text", "Qwen3_5Moe", **_QWEN3_5_EXPERTS),
    "qwen3next": _qwen3_5("qwen3_next", "Qwen3Next", **_QWEN3_5_EXPERTS),
    "lfm2": Architecture(
        "lfm2",
        "Lfm2",
        settings={"shortconv.l_cache": "conv_L_cache"},
        tensors={
            "token_embd_norm.weight": "model.embedding_norm.weight",
            "attn_norm": "operator_norm",
            "ffn_norm": "ffn_norm",
            "attn_output": "self_attn.out_proj",
            **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in "qk"},
            **{f"shortconv.{part}": f"conv.{part}" for part in ("in_proj", "conv", "out_proj")},
            **{f"ffn_{part}": f"feed_forward.w{n}" for part, n in zip(PROJECTIONS, "132", strict=True)},
        },
        derived=recurrent.lfm2,
    ),
    "glm4moe": Architecture(
        "glm4_moe",
        "Glm4Moe",
        settings=_DEEPSEEK_MOE_SETTINGS,
        tensors=_DEEPSEEK_MOE_TENSORS | {"post_attention_norm": "post_attention_layernorm"},
        partial_rotary=True,
        derived=_glm4_moe,
    ),
}
"""By `general.architecture`."""
