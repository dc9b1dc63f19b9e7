"""Tiny checkpoints of Gemma and gpt-oss, whose windows are shorter than the tests' prompts."""

import re

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import save_tiny
from tests.support.gguf_files import add_tokenizer, finish
from tests.support.parity import LINEAR, ODD, YARN

SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = {"sliding_window": 21, "pad_token_id": 257}
GEMMA2 = GEMMA | {"query_pre_attn_scalar": 7, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}
GEMMA3 = GEMMA | {
    "query_pre_attn_scalar": 30,
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, FULL, SLIDING],
}
GEMMA3 |= {"rope_parameters": {FULL: LINEAR, SLIDING: {"rope_type": "default", "rope_theta": 90.0}}}
GEMMA4 = GEMMA | {"layer_types": [SLIDING, FULL], "global_head_dim": 32, "final_logit_softcapping": 4.0}
GEMMA4 |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 272}
MIXTURE = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
MIXTURE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SHARED = {"num_hidden_layers": 7, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL, SLIDING, FULL]}
SHARED |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
EDGE = SHARED | {"hidden_size_per_layer_input": 32}
GPT_OSS = {"sliding_window": 21, "num_local_experts": 6, "num_experts_per_tok": 2, "swiglu_limit": 1.5}
GPT_OSS |= {"rope_parameters": YARN | {"truncate": False}}

CHECKPOINTS = {
    "gemma 2": ("gemma2", GEMMA2),
    "gemma 2 odd": ("gemma2", GEMMA2 | ODD | {"hidden_activation": "gelu", "attention_bias": True}),
    "gemma 3": ("gemma3_text", GEMMA3),
    "gemma 3 odd": ("gemma3_text", GEMMA3 | ODD | {"tie_word_embeddings": False}),
    "gemma 4": ("gemma4_text", GEMMA4),
    "gemma 4 mixture": ("gemma4_text", GEMMA4 | MIXTURE),
    "gemma 4 shared": ("gemma4_text", GEMMA4 | SHARED),
    "gemma 4 edge": ("gemma4_text", GEMMA4 | EDGE),
    "gemma 4 odd": (
        "gemma4_text",
        GEMMA4
        | MIXTURE
        | EDGE
        | ODD
        | {
            "global_head_dim": 18,
            "vocab_size_per_layer_input": 277,
            "hidden_size_per_layer_input": 7,
            "attention_bias": True,
        },
    ),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "gpt-oss odd": ("gpt_oss", GPT_OSS | ODD),
}


def save(folder, name="gemma 3", dtype=torch.float32, **changes):
    """`save_tiny`, with every vector at a size at which it matters and leaves the logits a few units wide."""
    model_type, settings = CHECKPOINTS[name]
    path = save_tiny(folder, model_type, dtype, **settings | changes) / "model.safetensors"
    tensors, generator = load_file(path), torch.Generator().manual_seed(0)
    for key, values in tensors.items():
        if key.endswith("norm.weight") and model_type in ("gemma2", "gemma3_text"):
            values -= 1
        elif key.endswith("q_norm.weight"):  # Gemma 4 has no other scale on its scores
            values *= 0.3
        elif key.endswith(("scale", "layer_scalar")):
            values.uniform_(0.6, 1.4, generator=generator)
        elif key.endswith("sinks"):
            values.uniform_(-1, 4, generator=generator)
    tensors["model.embed_tokens.weight"] *= 0.5
    save_file(tensors, path, {"format": "pt"})
    return path.parent


def load_eager(folder):
    """The oracle, with the one form of transformers' attention that applies caps and sinks."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


_GGUF_NAMES = {"gemma2": "gemma2", "gemma3_text": "gemma3", "gemma4_text": "gemma4", "gpt_oss": "gpt-oss"}


def _gguf_tensors(model):
    """Each tensor's name in the file, and a view of the parameter in the file's order."""
    config = model.config
    kind = next(
        kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == _GGUF_NAMES[config.model_type]
    )
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for name, values in model.state_dict().items():
        block = "blk." + "".join(re.findall(r"layers\.(\d+\.)", name))
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if config.model_type == "gpt_oss" and ".experts." in name:
            ending, values = ("bias", values) if name.endswith("bias") else ("weight", values.mT)
            parts = {"down": values} if "down" in name else {"gate": values[:, ::2], "up": values[:, 1::2]}
            yield from ((f"{block}ffn_{part}_exps.{ending}", each) for part, each in parts.items())
        elif name.endswith("scale"):
            yield block + ("ffn_down_exps.scale" if "per_expert" in name else "ffn_gate_inp.scale"), values
        else:
            suffixed = name if name.endswith(("weight", "bias")) else f"{name}.weight"
            yield names.get_name(suffixed, (".weight", ".bias")), values


def _describe_gemma4(writer, config):
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    sliding, full = (layers[config.layer_types.index(kind)].head_dim for kind in (SLIDING, FULL))
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(full)
    for add in (writer.add_key_length_swa, writer.add_value_length_swa, writer.add_rope_dimension_count_swa):
        add(sliding)
    writer.add_head_count_kv([layer.num_key_value_heads for layer in layers])
    writer.add_shared_kv_layers(config.num_kv_shared_layers)
    writer.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input)
    if config.enable_moe_block:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.top_k_experts)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    divisors = np.where(np.arange(full // 2) < full // 8, 1, 1e30).astype(np.float32)
    writer.add_tensor("rope_freqs.weight", divisors)


def write_gguf(folder, kind="F32"):
    """The checkpoint as llama.cpp's converter lays it out, and the oracle with the weights that the file has."""
    model = load_eager(folder)
    config, path = model.config, folder / "model.gguf"
    writer, ropes = gguf.GGUFWriter(path, _GGUF_NAMES[config.model_type]), config.rope_parameters
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    widths = [
        getattr(layer.mlp, "intermediate_size", config.intermediate_size) for layer in model.model.layers
    ]
    writer.add_feed_forward_length(widths if len(set(widths)) > 1 else widths[0])
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_sliding_window(config.sliding_window)
    rope = ropes.get(FULL, ropes)
    writer.add_rope_freq_base(rope["rope_theta"])
    if "factor" in rope:
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if SLIDING in ropes:
        writer.add_rope_freq_base_swa(ropes[SLIDING]["rope_theta"])
        slides = [each == SLIDING for each in config.layer_types]
        writer.add_sliding_window_pattern(
            slides if config.model_type == "gemma4_text" else slides.index(False) + 1
        )
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        if getattr(config, key, None):
            getattr(writer, f"add_{key}")(getattr(config, key))
    if config.model_type == "gemma4_text":
        _describe_gemma4(writer, config)
    else:
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
    if config.model_type == "gpt_oss":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.intermediate_size)
    add_tokenizer(writer, folder, config.vocab_size, "gpt-2")
    for name, view in _gguf_tensors(model):
        is_matrix = view.dim() > 1 and name.endswith("weight") and "gate_inp" not in name
        stored = gguf.GGMLQuantizationType[kind if is_matrix else "F32"]
        shift = name.endswith("norm.weight") and config.model_type in ("gemma2", "gemma3_text")
        data = gguf.quantize((view + shift).contiguous().numpy(), stored)
        writer.add_tensor(name, data, raw_dtype=stored)
        if is_matrix:
            view.copy_(torch.tensor(gguf.dequantize(data, stored)))
    finish(writer)
    return path, model
