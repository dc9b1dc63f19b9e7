"""Write random bfloat16 weights for a Qwen3 config: python random_weights.py CONFIG_JSON OUT_FILE"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file


def tensor_shapes(config):
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.q_norm": (head,),
        "self_attn.k_norm": (head,),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    return shapes


def main(config_path, target):
    torch.manual_seed(0)
    # At a trained model's scale, so that nothing overflows or goes subnormal.
    weights = {
        name: (torch.ones(shape) if "norm" in name else 0.02 * torch.randn(shape)).bfloat16()
        for name, shape in tensor_shapes(json.loads(config_path.read_text())).items()
    }
    save_file(weights, target, metadata={"format": "pt"})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
