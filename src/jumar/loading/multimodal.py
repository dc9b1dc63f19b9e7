"""Presents a multimodal checkpoint as its language model's, with a flat config and the plain names of tensors.

So the class of the language model runs it, and only a tower needs code of its own.
"""

import re
from typing import Any

from jumar.loading.hf_config import Config, Overrides, apply_overrides

WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "internvl": "qwen2",
    "kimi_k25": "deepseek_v3",
    "lfm2_vl": "lfm2",
    "llama4": "llama4_text",
    "llava": "llama",
    "llava_next": "llama",
    "llava_onevision": "qwen2",
    "mistral3": "mistral",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen2_vl": "qwen2_vl_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "smolvlm": "llama",
}
"""Each `model_type` that computes, on text, just what its language model does, and that model's default type.

These need no transformers. Any other wrapper is read in `wrapper_config.py`, and tried before it runs.
"""

TOWER = "tower"
"""What any other wrapper's unused parts are put under."""

TOWERS = (
    TOWER,
    "audio_tower",
    "connector",
    "embed_audio",
    "embed_vision",
    "image_newline",
    "mm_projector",
    "multi_modal_projector",
    "vision_embedder",
    "vision_model",
    "vision_tower",
    "visual",
)
"""The parts beside the language model. A model that has no module of such a name leaves its tensors unread."""

_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
_QWEN2_VL = {"rms_norm_eps": 1e-5, "rope_parameters": {"rope_theta": 1e6, "mrope_section": [16, 24, 24]}}
_QWEN3_VL = {"rope_parameters": {"rope_theta": 5e5, "mrope_section": [24, 20, 20]}}
_QWEN3_5 = {"rope_parameters": {"mrope_section": [11, 11, 10]}}
# transformers saves a nested config without the values that are its class's defaults.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma3_text": _GEMMA | {"vocab_size": 262208, "num_hidden_layers": 26},
    "gemma4_text": _GEMMA | {"vocab_size": 262144, "num_hidden_layers": 30},
    "llama": _LLAMA,
    "mistral": _LLAMA
    | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072},
    "qwen2": _LLAMA | {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768},
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen2_vl_text": _QWEN2_VL,
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_vl_moe_text": _QWEN3_VL | {"norm_topk_prob": True},
    "qwen3_vl_text": _QWEN3_VL,
}
_OUTER_ONLY = ("model_type", "architectures", "vision_config", "text_config")
_LANGUAGE_MODEL = re.compile(r"^(model\.)?language_model(\.model)?(\.(?=lm_head\b))?")
_NESTED_TOWER = re.compile(rf"^model\.(?=({'|'.join(TOWERS)})\b)")


def _text_part(hf: Config) -> Config:
    return hf["text_config"] if isinstance(hf.get("text_config"), dict) else hf


def text_type(hf: Config) -> str | None:
    """The `model_type` of a wrapper's language model. None for any other config."""
    default, text = WRAPPERS.get(str(hf.get("model_type"))), _text_part(hf)
    kind = default and str((text is not hf and text.get("model_type")) or default)
    # Kimi's is DeepSeek V3 under another name, and older files repeat the outer type.
    return default if kind in ("kimi_k2", hf.get("model_type")) else kind


def flat_config(hf: Config, overrides: Overrides | None = None) -> Config:
    """The language model's settings at the top level, whether the file and the overrides nest them or not."""
    stored, defaults = _text_part(hf), _DEFAULTS.get(text_type(hf) or "", {})
    # A nested config repeats some of the outer one's keys as null.
    text = {
        key: value
        for key, value in stored.items()
        if key not in _OUTER_ONLY and (value is not None or key not in hf)
    }
    ties = [part["tie_word_embeddings"] for part in (hf, text) if part.get("tie_word_embeddings") is not None]
    if hf.get("model_type") == "qwen3_vl_moe":
        ties = ties[:1]  # its nested config says true by default, and transformers heeds the outer one
    flat = hf | defaults | text | ({"tie_word_embeddings": any(ties)} if ties else {})
    if stored is not hf and "eos_token_id" in text and hf.get("eos_token_id") is not None:
        ends = hf["eos_token_id"], text["eos_token_id"]
        flat["eos_token_id"] = [token for ids in ends for token in (ids if type(ids) is list else [ids])]
    text["dtype"] = flat["dtype"]
    flat = apply_overrides(flat | {"text_config": text}, overrides or {})
    flat |= {key: value for key, value in (flat.pop("text_config") or {}).items() if value != text.get(key)}

    # An override of the scaling keeps the axes of M-RoPE.
    axes = {key: value for key, value in text["rope_parameters"].items() if key.startswith("mrope_")}
    rope = defaults.get("rope_parameters", {}) | axes | flat["rope_parameters"]
    if rope["rope_type"] == "mrope":  # the older name for no scaling
        rope["rope_type"] = "default"
    return flat | {"rope_parameters": rope}


def flat_name(name: str) -> str:
    """A tensor's or a layer's name with the language model under `model` and `lm_head`, and towers beside those."""
    name = name.replace("language_model.model.blocks.", "model.layers.")  # as transformers saves Kimi K2.5
    name = name.replace("model.text_model.", "model.")  # Idefics 3 and SmolVLM
    name = _LANGUAGE_MODEL.sub(lambda match: "" if match[3] else "model", name)
    return _NESTED_TOWER.sub("", name)


def _in_memory(name: str) -> str:
    name = re.sub(r"^model\.", "model.language_model.", name)
    return f"model.{name}" if name.startswith(TOWERS) else name


def _as_submodel(name: str) -> str:
    return name if name.startswith(TOWERS) else f"language_model.{name}"


def _without_head(name: str) -> str:
    return re.sub(r"^model\.", "language_model.", name)


NAMINGS = (str, _in_memory, _as_submodel, _without_head)
"""From a flat name to each that a quantizer may have used. transformers renames layers as it loads and saves."""
