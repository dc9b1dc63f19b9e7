"""Write random bfloat16 weights for a Qwen3 or Qwen3.5 config: python random_weights.py CONFIG_JSON OUT_FILE"""

import json
import math
import struct
import sys
from pathlib import Path

import torch


def attention_shapes(config):
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    gates = queries if "full_attention_interval" in config else 0
    return {
        "self_attn.q_proj.weight": (queries + gates, hidden),
        "self_attn.k_proj.weight": (keys, hidden),
        "self_attn.v_proj.weight": (keys, hidden),
        "self_attn.q_norm.weight": (head,),
        "self_attn.k_norm.weight": (head,),
        "self_attn.o_proj.weight": (hidden, queries),
    }


def delta_net_shapes(config):
    hidden, heads, head = (
        config["hidden_size"],
        config["linear_num_value_heads"],
        config["linear_value_head_dim"],
    )
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * head
    return {
        "linear_attn.in_proj_qkv.weight": (channels, hidden),
        "linear_attn.in_proj_z.weight": (heads * head, hidden),
        "linear_attn.in_proj_b.weight": (heads, hidden),
        "linear_attn.in_proj_a.weight": (heads, hidden),
        "linear_attn.conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"]),
        "linear_attn.A_log": (heads,),
        "linear_attn.dt_bias": (heads,),
        "linear_attn.norm.weight": (head,),
        "linear_attn.out_proj.weight": (hidden, heads * head),
    }


def tensor_shapes(config):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        is_linear = (index + 1) % config.get("full_attention_interval", 1)
        layer = {
            "input_layernorm.weight": (hidden,),
            **(delta_net_shapes(config) if is_linear else attention_shapes(config)),
            "post_attention_layernorm.weight": (hidden,),
            "mlp.gate_proj.weight": (inner, hidden),
            "mlp.up_proj.weight": (inner, hidden),
            "mlp.down_proj.weight": (hidden, inner),
        }
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def main(config_path, target):
    """One tensor at a time, as the safetensors package needs them all in memory."""
    torch.manual_seed(0)
    shapes, header, end = tensor_shapes(json.loads(config_path.read_text())), {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    with target.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, shape in shapes.items():
            # At a trained model's scale, so that nothing overflows or goes subnormal.
            values = torch.ones(shape) if "norm" in name else torch.randn(shape).mul_(0.02)
            file.write(values.bfloat16().view(torch.uint8).numpy())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
