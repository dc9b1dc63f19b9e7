"""Convert a bfloat16 checkpoint for llama.cpp: python to_gguf.py FOLDER f16|q8_0 OUT_FILE [TOKENIZER_FOLDER]

Runs in the peers' environment. Only a server needs a tokenizer, and only SmolLM2's is known here.
"""

import json
import struct
import sys
from pathlib import Path

import gguf
import numpy as np

ARCHITECTURES = {
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
    "llama": gguf.MODEL_ARCH.LLAMA,
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
}
# llama.cpp rotates neighbouring values in these, where transformers pairs the two halves of a head.
ROTATES_NEIGHBOURS = {"llama", "granitemoe"}


def head_size(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def read_safetensors(path):
    """Each tensor's name, and its values in float32."""
    data = np.memmap(path, np.uint8, "r")
    (header_bytes,) = struct.unpack("<Q", data[:8])
    header, body = json.loads(bytes(data[8 : 8 + header_bytes])), data[8 + header_bytes :]
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] != "BF16":
            sys.exit(f"{name} is {entry['dtype']}, not BF16")
        bits = np.asarray(body[slice(*entry["data_offsets"])]).view(np.uint16).reshape(entry["shape"])
        yield name, (bits.astype(np.uint32) << 16).view(np.float32)


def as_qwen35(name, values):
    """Value heads would also change places if there were more of them than key heads."""
    if name.endswith("A_log"):
        return name, -np.exp(values)
    if name.endswith("norm.weight") and "linear_attn" not in name:
        return name, values + 1
    return name.replace("dt_bias", "dt_proj.bias"), values[:, 0] if "conv1d" in name else values


def gguf_tensors(folder, config):
    """The checkpoint under llama.cpp's names and in its layout."""
    names = gguf.get_tensor_name_map(ARCHITECTURES[config["model_type"]], config["num_hidden_layers"])
    for name, values in read_safetensors(folder / "model.safetensors"):
        if name.endswith("input_linear.weight"):
            layer = name.split(".")[2]
            for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                yield f"blk.{layer}.ffn_{part}_exps.weight", np.ascontiguousarray(half)
            continue
        if name.endswith(("q_proj.weight", "k_proj.weight")) and config["model_type"] in ROTATES_NEIGHBOURS:
            halves = values.reshape(-1, 2, head_size(config) // 2, values.shape[1])
            values = halves.transpose(0, 2, 1, 3).reshape(values.shape)
        if config["model_type"] == "qwen3_5_text":
            name, values = as_qwen35(name, values)
        yield names.get_name(name, try_suffixes=(".weight", ".bias")), values


def describe(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    if config["model_type"] == "qwen3_5_text":
        assert config["linear_num_value_heads"] == config["linear_num_key_heads"]
        writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
        writer.add_ssm_state_size(config["linear_key_head_dim"])
        writer.add_ssm_group_count(config["linear_num_key_heads"])
        writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
        writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])
        writer.add_full_attention_interval(config["full_attention_interval"])
        writer.add_rope_dimension_count(int(head_size(config) * config["partial_rotary_factor"]))
        writer.add_rope_dimension_sections([11, 11, 10, 0])
    if config["model_type"] == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def add_tokenizer(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids, added = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL if token in added else kinds.NORMAL for token in range(len(ids))])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def main(folder, storage, target, tokenizer=None):
    config = json.loads((folder / "config.json").read_text())
    matrix_type = gguf.GGMLQuantizationType[storage.upper()]
    architecture = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config["model_type"]]]
    writer = gguf.GGUFWriter(target, architecture, use_temp_file=True)
    describe(writer, config)
    if tokenizer:
        add_tokenizer(writer, tokenizer)
    else:
        writer.add_tokenizer_model("none")
    for name, values in gguf_tensors(folder, config):
        # llama.cpp's own tools also leave norms, routers and convolutions in float32.
        if values.ndim == 1 or "ffn_gate_inp" in name or "conv1d" in name:
            writer.add_tensor(name, values)
        else:
            writer.add_tensor(name, gguf.quantize(values, matrix_type), raw_dtype=matrix_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], *map(Path, sys.argv[3:]))
