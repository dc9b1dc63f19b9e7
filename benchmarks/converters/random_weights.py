"""Write random bfloat16 weights for a Qwen3 config: python random_weights.py CONFIG_JSON OUT_FILE"""

import json
import math
import struct
import sys
from pathlib import Path

import torch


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
