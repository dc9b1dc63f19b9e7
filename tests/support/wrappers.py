"""Tiny checkpoints of any multimodal wrapper, saved by transformers."""

import json
from copy import deepcopy
from functools import reduce
from operator import getitem

import torch
import transformers
from torch import nn

from jumar.loading.model_loader import empty_parameters
from jumar.models.transformers.checks import from_config
from jumar.models.transformers.wrappers import optional_towers
from tests.support.architectures import EXPERTS, WINDOWS
from tests.support.checkpoints import DATA, TINY

_SMALL = TINY | EXPERTS | {"pad_token_id": 257, "sliding_window": 21, "num_hidden_layers": 4}
_SMALL |= {"kv_lora_rank": 16, "q_lora_rank": 16, "moe_topk": 2, "moe_k": 2, "moe_num_experts": 4}
_SMALL |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_SMALL |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_LARGEST = 100_000
_CUT_TO = 4


_CODES = {"<image>": 259, "IMGIMGAZ": 260, "<|extra_200|>": 261, "<|visual token 000000|>": 262}
_M_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
_GEMMA3N = {"vocab_size_per_layer_input": 264, "hidden_size_per_layer_input": 8, "laurel_rank": 8}
_GEMMA3N |= {
    "intermediate_size": [96] * 4,
    "num_kv_shared_layers": 2,
    "layer_types": WINDOWS["layer_types"] * 2,
}
_TEXT = {
    "apertus1p5": {"vocab_size": 266752},
    "chameleon": {"num_key_value_heads": 4},
    "cohere_compass": {"rope_parameters": {"full_attention": _M_ROPE}},
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse"] * 2, "num_experts_per_tok": 2},
    "diffusion_gemma": EXPERTS | {"top_k_experts": 2},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [32, 16], "rope_parameters": _M_ROPE},
    "fun_asr_nano": {"hidden_size": 1024},
    "gemma3n": _GEMMA3N,
    "mistral4": {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "head_dim": 32},
    "paddleocr_vl": {"rope_parameters": _M_ROPE},
    "step3p7": {"sliding_window": 21},
    "unlimited_ocr": {"num_key_value_heads": 4},
}
"""What a language model's default config lacks, or has that does not fit a tiny one."""
_OUTER = {
    "aya_vision": {"vision_config": {"num_attention_heads": 16}},
    "chameleon": {"vocabulary_map": _CODES},
    "emu3": {"vocabulary_map": _CODES},
    "gemma3n": {
        "vision_config": {"hidden_size": 16, "vocab_offset": 264, "vocab_size": 4},
        "audio_config": {"hidden_size": 16, "vocab_offset": 268, "vocab_size": 4},
    },
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "perception_lm": {"vision_config": {"model_args": {"embed_dim": 16}}},
    "qwen3_omni_moe": {"talker_config": {"text_config": EXPERTS, "spatial_merge_size": 2}},
}


def wrapper_classes():
    """By `model_type`, the name of each class that writes text about images or sound."""
    names = transformers.models.auto.modeling_auto
    extra = {
        kind: names.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES[kind]
        for kind in ("audioflamingo3", "musicflamingo")
    }
    return dict(names.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES) | extra


def _text_place(config):
    if (text := config.get_text_config()) is config:
        return ()
    name = next(
        n for n in config.sub_configs if getattr(config, n) and getattr(config, n).get_text_config() is text
    )
    return (name, *_text_place(getattr(config, name)))


def tiny_config(kind, **changes):
    """The default config with a tiny language model. The towers keep their sizes."""
    default = transformers.AutoConfig.for_model(kind, **deepcopy(_OUTER.get(kind, {})))
    whole = json.loads(default.to_json_string(use_diff=False))
    text = reduce(getitem, _text_place(default), whole)
    small = _SMALL | {"num_key_value_heads": 4} if text.get("kv_lora_rank") else _SMALL
    layers = text.get("num_hidden_layers")
    for key, value in text.items():
        if key in small and (value is not None or key in ("head_dim", "pad_token_id")):
            text[key] = small[key]
        elif isinstance(value, list) and len(value) == layers:
            text[key] = [*value[:3], value[-1]]
    if "qk_rope_head_dim" in text and "head_dim" in text:
        text["head_dim"] = text["qk_rope_head_dim"]
    if rope := text.get("rope_parameters"):
        pairs = int(16 * rope.get("partial_rotary_factor", 1)) // 2
        if "mrope_section" in rope or "mrope_section" in getattr(
            default.get_text_config(), "ignore_keys_at_rope_validation", ()
        ):
            rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    text.pop("per_layer_config", None)
    text.update(deepcopy(_TEXT.get(kind, {})) | changes)
    for part in whole.values():
        if part is not text and isinstance(part, dict):  # what a tower hands over is as wide as an embedding
            part |= dict.fromkeys(part.keys() & {"out_hidden_size", "text_hidden_size"}, TINY["hidden_size"])
    return type(default).from_dict(type(default)._decode_special_floats(whole))


@torch.no_grad()
def save_wrapper(folder, kind, **changes):
    """Returns transformers' model. Only a tower's tensors are large, and those are cut down, as nothing reads them."""
    with empty_parameters(), optional_towers():
        model = from_config(getattr(transformers, wrapper_classes()[kind]), tiny_config(kind, **changes))
    generator, made = torch.Generator().manual_seed(0), {}
    for path, module in model.named_modules():
        for name, empty in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            is_cut = empty.numel() > _LARGEST and "language_model" not in path and "lm_head" not in path
            shape = [min(size, _CUT_TO) if is_cut and axis else size for axis, size in enumerate(empty.shape)]
            noise = torch.randn(shape, generator=generator)
            values = (
                noise * 1.2 * shape[-1] ** -0.5 if len(shape) > 1 else noise * 0.3 + 0.7 * (name == "weight")
            )
            if name == "A_log":  # a delta rule's heads remember from a few tokens to hundreds
                values = torch.linspace(-6, -1, len(values))
            setattr(module, name, made.setdefault(empty, nn.Parameter(values)))
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((DATA / "tiny-qwen3-moe" / name).read_bytes())
    return getattr(model, "thinker", model)
