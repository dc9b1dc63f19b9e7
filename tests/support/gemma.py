"""Tiny checkpoints of Gemma and gpt-oss, whose windows are shorter than the tests' prompts."""

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import save_tiny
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
GEMMA4 |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 277}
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
        | {"global_head_dim": 18, "hidden_size_per_layer_input": 7, "attention_bias": True},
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
