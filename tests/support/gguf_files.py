"""GGUF files of transformers' models, written with the gguf package under its own names for tensors."""

import json
import os
import re
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

FUZZ_ROUNDS = int(os.environ.get("JUMAR_FUZZ_ROUNDS", 150))
ARCHITECTURES = {"qwen3_moe": "qwen3moe", "deepseek_v2": "deepseek2", "deepseek_v3": "deepseek2"}
ARCHITECTURES |= {"mixtral": "llama", "ministral3": "mistral3", "glm4_moe": "glm4moe"}
QUANTIZED = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()  # noqa: SIM905
# The package cannot quantize to these. Where a block has fp16 scales, and how large its values are with 1 there.
_SCALES = {"Q2_K": ((80, 82), 15), "Q3_K": ((108,), 45), "Q4_K": ((0, 2), 300), "Q5_K": ((0, 2), 600)}
_SCALES |= {"Q6_K": ((208,), 1400), "IQ4_NL": ((0,), 70), "IQ4_XS": ((0,), 1300)}
_MEAN_CODES = {"Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}


def quantized(values, name, seed=0):
    """Blocks for these values, or random ones of their shape and size."""
    if name not in _SCALES:
        return gguf.quantize(values, Type[name])
    (places, size), (length, nbytes) = _SCALES[name], gguf.GGML_QUANT_SIZES[Type[name]]
    generator = np.random.default_rng(seed)
    blocks = generator.integers(0, 256, (values.size // length, nbytes), np.uint8)
    for place, factor in zip(places, (1, _MEAN_CODES.get(name)), strict=False):
        scales = generator.uniform(0.5, 1.5, (len(blocks), 1)) * values.std() / size * factor
        blocks[:, place : place + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def architecture_of(model):
    return ARCHITECTURES.get(model.config.model_type, model.config.model_type)


def views(model, legacy=False):
    """For each tensor of the model's file: its name, its shape, and a view of the parameter in that order."""
    config, architecture = model.config, architecture_of(model)
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for name, values in model.state_dict().items():
        block = "blk." + "".join(re.findall(r"layers\.(\d+\.)", name))
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate", "up"), values.chunk(2, 1), strict=True):
                yield f"{block}ffn_{part}_exps.weight", half.shape, half
        elif name.endswith("experts.down_proj"):
            yield f"{block}ffn_down_exps.weight", values.shape, values
        elif architecture == "glm4moe" and "post_attention_layernorm" in name:
            yield f"{block}post_attention_norm.weight", values.shape, values
        elif name.endswith("router.weight"):
            yield f"{block}ffn_gate_inp.weight", values.shape, values
        elif name.endswith("kv_b_proj.weight") and not legacy:
            by_head = values.unflatten(0, (config.num_attention_heads, -1))
            keys, rest = by_head.split([config.qk_nope_head_dim, config.v_head_dim], 1)
            yield f"{block}attn_k_b.weight", keys.mT.shape, keys.mT
            yield f"{block}attn_v_b.weight", rest.shape, rest
        else:
            stored = names.get_name(name.replace("correction_bias", "correction.bias"), (".weight", ".bias"))
            shape = values.shape
            if architecture in ("llama", "granitemoe", "mistral3") and re.search(r"attn_[qk]\.", stored):
                values = values.unflatten(0, (-1, 2, head_dim(config) // 2)).transpose(1, 2)
            yield stored, shape, values


def head_dim(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def describe(writer, model, legacy):
    config, rope = model.config, model.config.rope_parameters
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, head_dim(config), 2) / head_dim(config))
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())
    if "partial_rotary_factor" in rope and config.model_type in ("phi3", "glm4_moe"):
        writer.add_rope_dimension_count(int(head_dim(config) * rope["partial_rotary_factor"]))
    if config.model_type == "phi3":
        writer.add_rope_scaling_orig_ctx_len(config.original_max_position_embeddings)
        writer.add_sliding_window(config.sliding_window or 0)
    if rope["rope_type"] == "longrope":
        writer.add_rope_scaling_attn_factors(model.model.rotary_emb.attention_scaling)
        for kind in ("long", "short"):
            writer.add_tensor(f"rope_factors_{kind}.weight", np.float32(rope[f"{kind}_factor"]))
    if config.model_type == "ministral3":
        writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"])
        writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])
    if config.model_type == "glm4_moe":
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        writer.add_expert_weights_norm(config.norm_topk_prob)
    optional = {
        "num_local_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
        "first_k_dense_replace": writer.add_leading_dense_block_count,
        "q_lora_rank": writer.add_q_lora_rank,
        "kv_lora_rank": writer.add_kv_lora_rank,
        "n_shared_experts": writer.add_expert_shared_count,
        "routed_scaling_factor": writer.add_expert_weights_scale,
        "n_group": writer.add_expert_group_count,
        "topk_group": writer.add_expert_group_used_count,
    }
    for key, add in optional.items():
        if getattr(config, key, None):
            add(getattr(config, key))
    if architecture_of(model) != "deepseek2":
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(head_dim(config))
        writer.add_value_length(head_dim(config))
        return
    if not hasattr(config, "num_local_experts"):
        writer.add_expert_count(config.n_routed_experts)
    rotary = config.qk_rope_head_dim
    writer.add_rope_dimension_count(rotary)
    writer.add_head_count_kv(config.num_attention_heads if legacy else 1)
    writer.add_key_length(rotary + (config.qk_nope_head_dim if legacy else config.kv_lora_rank))
    writer.add_value_length(config.v_head_dim if legacy else config.kv_lora_rank)
    if not legacy:
        writer.add_key_length_mla(rotary + config.qk_nope_head_dim)
        writer.add_value_length_mla(config.v_head_dim)
    if "mscale_all_dim" in rope:
        writer.add_rope_scaling_yarn_log_mul(0.1 * rope["mscale_all_dim"])
    if config.model_type == "deepseek_v3":
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        writer.add_expert_weights_norm(config.norm_topk_prob)


def add_tokenizer(writer, folder, size, pre):
    saved = json.loads((folder / "tokenizer.json").read_text())
    texts = {id_: text for text, id_ in saved["model"]["vocab"].items()}
    kinds = dict.fromkeys(texts, gguf.TokenType.NORMAL)
    for token in saved["added_tokens"]:
        texts[token["id"]] = token["content"]
        kinds[token["id"]] = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
    if not saved["model"]["merges"]:  # a file needs one; no text has these two bytes
        texts[len(texts)] = "ÿþ"
        kinds[len(kinds)] = gguf.TokenType.NORMAL
        writer.add_token_merges(["ÿ þ"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([texts.get(id_, f"[PAD{id_}]") for id_ in range(size)])
    writer.add_token_types([kinds.get(id_, gguf.TokenType.UNUSED) for id_ in range(size)])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write(path, model, types="F32", tokenizer=None, pre="qwen2", legacy=False, edit=None, parts=0):
    """`types` names the matrices' type, or gives it for a tensor's name. `edit` changes the writer and the tensors.

    `legacy` is DeepSeek's older layout, and `parts` the most tensors in one file.
    """
    writer = gguf.GGUFWriter(path, architecture_of(model), split_max_tensors=parts)
    describe(writer, model, legacy)
    if tokenizer:
        add_tokenizer(writer, tokenizer, model.config.vocab_size, pre)
    tensors = {name: view.reshape(shape) for name, shape, view in views(model, legacy)}
    if edit:
        edit(writer, tensors)
    for seed, (name, values) in enumerate(tensors.items()):
        kind = "F32" if values.dim() == 1 or "gate_inp" in name else types(name) if callable(types) else types
        writer.add_tensor(name, quantized(values.float().numpy(), kind, seed), raw_dtype=Type[kind])
    finish(writer)
    return writer.format_shard_names(path)[0]


def load_dequantized(model, path, legacy=False):
    """Gives the model the file's weights, as the gguf package reads them."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, _, view in views(model, legacy):
        values = gguf.dequantize(stored[name].data, stored[name].tensor_type)
        view.copy_(torch.tensor(values).view(view.shape))
    return model


def set_value(writer, key, value):
    writer.kv_data[0].pop(key, None)
    if value is not None:
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def llama_cpp(program):
    """One of llama.cpp's programs, from PATH."""
    return shutil.which(program) or pytest.skip(f"{program} is not on PATH; conda-forge's llama.cpp has it")


def run_llama_cpp(program, *arguments):
    command = [llama_cpp(program), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@contextmanager
def llama_server(path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    # One thread, as several would wait for each other on a busy machine.
    flags = "-m", path, "--host", "127.0.0.1", "--port", port, "--offline", "-c", 512, "-np", 1, "-t", 1

    def ask(route, body=None):
        with opener.open(f"http://127.0.0.1:{port}/{route}", body and json.dumps(body).encode()) as answer:
            return json.load(answer)

    command = [llama_cpp("llama-server"), *map(str, flags)]
    quiet, environment = subprocess.DEVNULL, os.environ | {"MKL_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdout=quiet, stderr=quiet, env=environment) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    ask("health")
                    break
                time.sleep(0.2)
            yield ask
        finally:
            process.kill()
