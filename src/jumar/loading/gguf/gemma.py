"""The settings and tensors of Gemma in GGUF files."""

from typing import Any

from jumar.config.reader import ConfigReader
from jumar.loading.gguf.header import Array
from jumar.loading.gguf.model import Contents
from jumar.quantization.gguf import EXPERT

_FULL, _SLIDING = "full_attention", "sliding_attention"
_PATTERN = "attention.sliding_window_pattern"
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}

SETTINGS = {
    "attention.sliding_window": "sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
    "hidden_activation": "hidden_activation",
}
SETTINGS_4 = SETTINGS | {
    "attention.key_length_swa": "head_dim",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "expert_count": "num_experts",
    "expert_used_count": "top_k_experts",
}
TENSORS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
TENSORS_4 = TENSORS | {
    "rope_freqs.weight": f"model.rotary_emb.{_FULL}.divisors",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{part}_exps": f"experts.{EXPERT}.{part}_proj" for part in ("gate", "up", "down")},
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "per_layer_token_embd.weight": "model.embed_tokens_per_layer.weight",
    "per_layer_model_proj.weight": "model.per_layer_model_projection.weight",
    "per_layer_proj_norm.weight": "model.per_layer_projection_norm.weight",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}


def _by_layer(settings: ConfigReader, key: str) -> list[Any]:
    """A setting that is one number, or an array with one for each layer."""
    value, layers = settings.get(key), settings.size("block_count")
    if not isinstance(value, Array):
        return [settings.size(key)] * layers
    if value.length != layers or not all(isinstance(item, int) for item in value.items()):
        raise settings.refuse(key, f"a whole number, or one for each of the {layers} layers")
    return value.items()


def layer_types(settings: ConfigReader, period: int) -> list[str]:
    """The pattern is a period, or says of each layer whether it slides."""
    if isinstance(settings.get(_PATTERN), Array):
        slides = _by_layer(settings, _PATTERN)
    else:
        period = settings.size(_PATTERN, period)
        slides = [(index + 1) % period for index in range(settings.size("block_count"))]
    return [_SLIDING if each else _FULL for each in slides]


def _query_scalar(settings: ConfigReader, contents: Contents) -> float:
    """No file states it. As llama.cpp does, this knows the models in which it is not head_dim by their depth."""
    if settings.size("block_count") == _LAYERS_OF_27B[contents.text("general.architecture")]:
        return settings.size("embedding_length") // settings.size("attention.head_count")
    return settings.size("attention.key_length")


def gemma2(settings: ConfigReader, contents: Contents) -> dict[str, Any]:
    return {
        "layer_types": layer_types(settings, 2),
        "query_pre_attn_scalar": _query_scalar(settings, contents),
        "attn_logit_softcapping": settings.get("attn_logit_softcapping", 50),
    }


def _sliding_rope(settings: ConfigReader) -> dict[str, Any]:
    return {_SLIDING: {"rope_theta": settings.number("rope.freq_base_swa", 1e4, positive=True)}}


def gemma3(settings: ConfigReader, contents: Contents) -> dict[str, Any]:
    return {
        "layer_types": layer_types(settings, 6 if settings.get("attention.sliding_window") else 1),
        "query_pre_attn_scalar": _query_scalar(settings, contents),
        "rope_parameters": _sliding_rope(settings),
    }


def gemma4(settings: ConfigReader, contents: Contents) -> dict[str, Any]:
    kinds, widths = layer_types(settings, 6), _by_layer(settings, "feed_forward_length")
    head_dims = {}
    for kind, ending in ((_FULL, ""), (_SLIDING, "_swa")):
        head_dims[kind] = settings.size(f"attention.key_length{ending}", most=1 << 16)
        for key in (f"rope.dimension_count{ending}", f"attention.value_length{ending}"):
            if settings.size(key, head_dims[kind]) != head_dims[kind]:
                raise settings.refuse(key, f"the {head_dims[kind]} values of a head")
    kv_heads = _by_layer(settings, "attention.head_count_kv")
    table = contents.tensors.get("per_layer_token_embd.weight")
    return {
        "layer_types": kinds,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(index): {"head_dim": head_dims[kind], "num_key_value_heads": count}
            for index, (kind, count) in enumerate(zip(kinds, kv_heads, strict=True))
        },
        "attention_k_eq_v": f"blk.{[*kinds, _FULL].index(_FULL)}.attn_v.weight" not in contents.tensors,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] == 2 * widths[0],
        "enable_moe_block": bool(settings.get("expert_count")),
        "hidden_size_per_layer_input": settings.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": table and table.shape[0],
        # The full layers take the file's plain settings, and its divisors stop the pairs that do not turn.
        "rope_parameters": {_FULL: {}} | _sliding_rope(settings),
    }
