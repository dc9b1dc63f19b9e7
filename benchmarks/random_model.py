"""Write a config's model with random weights: as safetensors for Jumar, and as F16 and BF16 GGUF.

Runs in the peers' environment, which has `gguf`: python random_model.py CONFIG_JSON OUT_FOLDER
"""

import json
import math
import struct
import sys
from pathlib import Path

import gguf
import numpy as np

ARCHITECTURES = {
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "llama": gguf.MODEL_ARCH.LLAMA,
}


def head_size(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def tensor_shapes(config):
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], head_size(config)
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {
        "input_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (queries, hidden),
        "self_attn.k_proj.weight": (keys, hidden),
        "self_attn.v_proj.weight": (keys, hidden),
        "self_attn.o_proj.weight": (hidden, queries),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
    }
    if config["model_type"] == "qwen3":
        layer |= {"self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,)}
    if config["model_type"] == "qwen2":
        layer |= {f"self_attn.{part}_proj.bias": (queries if part == "q" else keys,) for part in "qkv"}
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def random_weights(config):
    """bfloat16 bit patterns at a trained model's scale, so that nothing overflows or goes subnormal."""
    rng = np.random.default_rng(0)
    weights = {}
    for name, shape in tensor_shapes(config).items():
        values = (
            np.ones(shape, np.float32) if "norm" in name else 0.02 * rng.standard_normal(shape, np.float32)
        )
        weights[name] = (values.view(np.uint32) >> 16).astype(np.uint16)
    return weights


def to_float32(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def write_safetensors(path, weights):
    header, offset = {}, 0
    for name, bits in weights.items():
        header[name] = {"dtype": "BF16", "shape": bits.shape, "data_offsets": (offset, offset + bits.nbytes)}
        offset += bits.nbytes
    text = json.dumps(header).encode()
    text = text.ljust(8 * math.ceil(len(text) / 8))
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for bits in weights.values():
            bits.tofile(file)


def write_gguf(path, config, weights, storage):
    writer = gguf.GGUFWriter(path, config["model_type"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base((config.get("rope_parameters") or config).get("rope_theta", 10000))
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(ARCHITECTURES[config["model_type"]], config["num_hidden_layers"])
    for name, bits in weights.items():
        target = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if bits.ndim == 1:
            writer.add_tensor(target, to_float32(bits))
        elif storage == "f16":
            writer.add_tensor(target, to_float32(bits).astype(np.float16))
        else:
            writer.add_tensor(target, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(config_path, folder):
    config = json.loads(config_path.read_text())
    if config.get("model_type") not in ARCHITECTURES:
        sys.exit(f"model_type must be one of {', '.join(ARCHITECTURES)}")
    folder.mkdir(parents=True, exist_ok=True)
    weights = random_weights(config)
    write_safetensors(folder / "model.safetensors", weights)
    for storage in ("f16", "bf16"):
        write_gguf(folder / f"{storage}.gguf", config, weights, storage)
    # Written last: its presence says that the folder is complete.
    (folder / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
