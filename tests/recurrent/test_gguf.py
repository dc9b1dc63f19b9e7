"""Models with recurrent layers from GGUF files, which are laid out as llama.cpp's converter does."""

import re

import gguf
import pytest
import torch
from safetensors.torch import load_file

from jumar import LLM, SamplingParams
from tests.support.architectures import PROMPTS, QUICK, SCORED
from tests.support.gguf_files import add_tokenizer, finish, llama_server, quantized
from tests.support.packed import expand_on_all_ranks
from tests.support.parallel import on
from tests.support.parity import MEAN_ERROR, assert_parity, assert_small, load_oracle, logits_of
from tests.support.recurrent import head_drafts, save, save_with_head

pytestmark = pytest.mark.usefixtures("serial_oracle")

QUANTIZED_ERROR = 0.06
ARCHITECTURES = {"qwen3.5": "qwen35", "qwen3.5 moe": "qwen35moe", "qwen3-next": "qwen3next", "lfm2": "lfm2"}
# llama.cpp needs keys as wide as values, and experts in every layer.
SQUARE = {"linear_key_head_dim": 32, "head_dim": 32}
CHANGES = {"qwen3.5": SQUARE, "qwen3.5 moe": SQUARE, "lfm2": {}}
CHANGES["qwen3-next"] = SQUARE | {"mlp_only_layers": [], "norm_topk_prob": True}
HEAD_NAMES = {"fc": "eh_proj", "norm": "shared_head_norm"}
HEAD_NAMES |= {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}


def describe(writer, config, tensors):
    rope = config.rope_parameters
    writer.add_block_count(config.num_hidden_layers + ("mtp.fc.weight" in tensors))
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_rope_freq_base(rope["rope_theta"])
    if writer.arch == "lfm2":
        writer.add_feed_forward_length(len(tensors["model.layers.0.feed_forward.w1.weight"]))
        writer.add_head_count_kv(
            [config.num_key_value_heads * (kind != "conv") for kind in config.layer_types]
        )
        writer.add_layer_norm_rms_eps(config.norm_eps)
        writer.add_shortconv_l_cache(config.conv_L_cache)
        return
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim // 4)
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    writer.add_full_attention_interval(2)
    if writer.arch != "qwen3next":
        writer.add_rope_dimension_sections([2, 1, 1, 0])
    if "mtp.fc.weight" in tensors:
        writer.add_nextn_predict_layers(1)
    if writer.arch == "qwen35":
        writer.add_feed_forward_length(config.intermediate_size)
        return
    writer.add_expert_count(config.num_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)


def tiled(name, values, config):
    """Qwen3.5's value heads, in the order in which they take the key heads in turn."""
    axis, heads = int("out_proj" in name), config.linear_num_key_heads
    keys = 2 * heads * config.linear_key_head_dim * ("qkv" in name or "conv1d" in name)
    before, rest = values.tensor_split([keys], axis)
    rest = rest.unflatten(axis, (heads, config.linear_num_value_heads // heads, -1)).transpose(axis, axis + 1)
    return torch.cat([before, rest.flatten(axis, axis + 2)], axis)


def converted(architecture, config, tensors):
    """Each tensor, under llama.cpp's name or one that the gguf package knows."""
    for name, values in tensors.items():
        name = name.replace("language_model.", "")
        if architecture.startswith("qwen35") and re.search(r"linear_attn\.(?!norm)", name):
            values = tiled(name, values, config)
        if architecture != "lfm2" and re.search(r"(?<!linear_attn\.)norm(_\w+)?\.weight", name):
            values = values + 1
        name = name.replace("mtp.layers.0", f"model.layers.{config.num_hidden_layers}")
        if name.startswith("mtp."):
            name = f"blk.{config.num_hidden_layers}.nextn.{HEAD_NAMES[name.split('.')[1]]}.weight"
        if "in_proj_qkvz" in name:
            widths = [config.linear_key_head_dim] * 2 + [2 * config.linear_value_head_dim] * 2
            *qkv, z = (part.flatten(0, 1) for part in values.unflatten(0, (-1, sum(widths))).split(widths, 1))
            yield name.replace("qkvz", "qkv"), torch.cat(qkv)
            yield name.replace("qkvz", "z"), z
        elif ".experts.0." in name:
            each = [
                tensors[key]
                for key in sorted(tensors)
                if re.sub(r"experts\.\d", "experts.0", key).endswith(name[6:])
            ]
            yield name.replace("experts.0", "experts"), torch.stack(each)
        elif ".experts." not in name:
            yield (
                name.replace("dt_bias", "dt_proj.bias"),
                -values.exp() if "A_log" in name else values.squeeze(),
            )


def merge(tensors):
    """As the newest converter does."""
    for parts, whole in (
        (("attn_qkv", "attn_gate"), "attn_qkv_gate"),
        (("ssm_beta", "ssm_alpha"), "ssm_beta_alpha"),
    ):
        for layer in (0, 2):
            tensors[f"blk.{layer}.{whole}.weight"] = torch.cat(
                [tensors.pop(f"blk.{layer}.{p}.weight") for p in parts]
            )
    tensors["blk.1.attn_qkv.weight"] = torch.cat([tensors.pop(f"blk.1.attn_{part}.weight") for part in "qkv"])


def is_quantized(name, values):
    return values.dim() > 1 and not re.search(r"conv1d|conv\.conv|gate_inp|mlp\.gate\.|expert_gate", name)


def write(folder, name, kind="F32", edit=None):
    """Returns the file of the checkpoint in `folder`, and transformers' model with that file's weights."""
    oracle, stored, architecture = (
        load_oracle(folder),
        load_file(folder / "model.safetensors"),
        ARCHITECTURES[name],
    )
    writer, storage = gguf.GGUFWriter(folder / "m.gguf", architecture), gguf.GGMLQuantizationType[kind]
    describe(writer, oracle.config, stored)
    add_tokenizer(writer, folder, oracle.config.vocab_size, "lfm2" if name == "lfm2" else "qwen35")
    known = next(known for known, text in gguf.MODEL_ARCH_NAMES.items() if text == architecture)
    names = gguf.get_tensor_name_map(known, oracle.config.num_hidden_layers + 1)
    tensors = {
        names.get_name(key, (".weight", ".bias")) or key: values
        for key, values in converted(architecture, oracle.config, stored)
    }
    if edit:
        edit(tensors)
    for key, values in tensors.items():
        own = kind if is_quantized(key, values) else "F32"
        writer.add_tensor(key, quantized(values.numpy(), own), raw_dtype=gguf.GGMLQuantizationType[own])
    finish(writer)
    for key, values in oracle.named_parameters():
        if is_quantized(key, values):
            values.data = torch.tensor(gguf.dequantize(quantized(values.data.numpy(), kind), storage))
    return folder / "m.gguf", oracle


def scored(path, **options):
    with LLM(str(path), **QUICK | options) as llm:
        return llm.generate(PROMPTS, SCORED, use_tqdm=False)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture(tmp_path, name, caplog):
    path, oracle = write(save(tmp_path, name, **CHANGES[name]), name)
    assert_parity(oracle, scored(path))
    assert "ignoring" not in caplog.text


def test_merged_and_quantized_tensors(tmp_path):
    path, oracle = write(save(tmp_path, **SQUARE), "qwen3.5", "Q5_0", merge)
    assert_parity(oracle, scored(path), QUANTIZED_ERROR)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next", "lfm2"])
def test_quantized_on_two_ranks(tmp_path, forked_ranks, monkeypatch, name):
    """Every expert is chosen, so that no rounding changes which run."""
    path, oracle = write(save(tmp_path, name, **CHANGES[name], num_experts_per_tok=6), name, "Q5_0")
    assert_parity(oracle, scored(path, **on(2)), QUANTIZED_ERROR)
    expand_on_all_ranks(monkeypatch)  # which is exact: rounded inputs could hide a misread weight
    assert_parity(oracle, scored(path, dtype="float32", **on(2)))


def test_the_prediction_layer_drafts_as_from_safetensors(tmp_path):
    path, _ = write(save_with_head(tmp_path, **SQUARE), "qwen3.5")
    params, head = SamplingParams(temperature=0, max_tokens=8), {"method": "mtp", "num_speculative_tokens": 2}

    def drafts(model):
        with head_drafts() as made, LLM(str(model), speculative_config=head, **QUICK) as llm:
            llm.generate(PROMPTS, params, use_tqdm=False)
        return made

    assert drafts(path) == drafts(tmp_path) != []


@pytest.mark.heavy
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_llama_cpp_reads_these_files_as_the_same_models(tmp_path, name):
    path, oracle = write(save(tmp_path, name, **CHANGES[name]), name)
    with llama_server(path) as ask:
        steps = [
            ask(
                "completion",
                {"prompt": PROMPTS[-1][:length], "n_predict": 1, "n_probs": 5, "grammar": 'root ::= "a"'},
            )
            for length in (1, 2, 30, 90)
        ]
    expected = logits_of(oracle, PROMPTS[-1]).log_softmax(-1)[[0, 1, 29, 89]]
    errors = [
        abs(entry["logprob"] - row[entry["id"]].item())
        for row, step in zip(expected, steps, strict=True)
        for entry in step["completion_probabilities"][0]["top_logprobs"]
    ]
    assert_small(errors, MEAN_ERROR)
