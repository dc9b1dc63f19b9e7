"""Tiny DeepSeek checkpoints, and prediction heads for them, which transformers does not save."""

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import TINY, save_tiny
from tests.support.parity import YARN

ATTENTION = {"head_dim": None, "num_key_value_heads": None, "q_lora_rank": 24, "kv_lora_rank": 38}
ATTENTION |= {"qk_nope_head_dim": 10, "qk_rope_head_dim": 6, "v_head_dim": 13}
V2 = ATTENTION | {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
V2 |= {"n_shared_experts": 2, "first_k_dense_replace": 1}
V3 = V2 | {"n_group": 4, "topk_group": 2, "num_key_value_heads": 4}

WIDTH = TINY["hidden_size"]
LAST, HEAD = "model.layers.1.", "model.layers.2."


def rewrite(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    copies = {name: values.clone() for name, values in tensors.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})
    return folder


def add_head(tensors):
    """Its decoder layer is a copy of the last, and the rest is random."""
    generator = torch.Generator().manual_seed(0)
    tensors |= {name.replace(LAST, HEAD): values for name, values in tensors.items() if LAST in name}
    for name in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"{HEAD}{name}.weight"] = 1 + 0.3 * torch.randn(WIDTH, generator=generator)
    tensors[f"{HEAD}eh_proj.weight"] = 0.1 * torch.randn(WIDTH, 2 * WIDTH, generator=generator)
    tensors[f"{HEAD}embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    tensors[f"{HEAD}shared_head.head.weight"] = tensors["lm_head.weight"]


def add_good_head(tensors):
    """Makes the target's next token depend mostly on its last, through one layer that the head then repeats."""
    for name, values in tensors.items():
        if name.endswith("o_proj.weight") or (name.endswith("down_proj.weight") and LAST not in name):
            values *= 0.002
    embeddings = tensors["model.embed_tokens.weight"]
    embeddings /= embeddings.square().mean(-1, keepdim=True).sqrt()
    add_head(tensors)
    tensors[f"{HEAD}enorm.weight"] = torch.ones(WIDTH)
    tensors[f"{HEAD}eh_proj.weight"] = torch.eye(WIDTH, 2 * WIDTH)
    tensors[f"{HEAD}shared_head.norm.weight"] = tensors["model.norm.weight"]


NO_QUERY_RANK = {"nulls": ["q_lora_rank"]}
GROUPS = {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2, "routed_scaling_factor": 4.0}
CHECKPOINTS = {
    "v2 lite": (
        "deepseek_v2",
        V2 | NO_QUERY_RANK | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    ),
    "v2 groups and biases": ("deepseek_v2", V2 | GROUPS | {"attention_bias": True, "mlp_bias": True}),
    "v3 yarn": ("deepseek_v3", V3 | {"rope_parameters": YARN | {"mscale": 1.3, "mscale_all_dim": 0.8}}),
    "v3 by halves": (
        "deepseek_v3",
        V3 | NO_QUERY_RANK | {"rope_interleave": False, "norm_topk_prob": False, "tie_word_embeddings": True},
    ),
}


def save(folder, name, **changes):
    model_type, own = CHECKPOINTS[name]
    return save_tiny(folder, model_type, **own | changes)
