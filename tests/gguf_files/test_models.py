"""Whole models from GGUF files, against transformers on the same weights."""

import itertools
from dataclasses import replace

import gguf
import pytest
import torch

from jumar import LLM, SamplingParams
from jumar.errors import ConfigError, ModelError
from tests.support import deepseek
from tests.support.architectures import PROMPTS, QUICK, SCORED
from tests.support.checkpoints import save_tiny
from tests.support.cli import modules_after, verdict
from tests.support.gguf_files import QUANTIZED, load_dequantized, set_value, write
from tests.support.packed import expand_on_all_ranks
from tests.support.parallel import GRANITE_TINY, on
from tests.support.parity import LINEAR, LLAMA3, YARN, assert_parity, in_fp32, load_oracle

pytestmark = pytest.mark.usefixtures("serial_oracle")

QUANTIZED_ERROR = 0.01
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
EQUAL_GAINS = {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}
MODELS = {
    "llama 3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama biases": ("llama", {"rope_parameters": LINEAR, "attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", {"rope_parameters": YARN, "head_dim": None}),
    "qwen3": ("qwen3", {"head_dim": 32, "rms_norm_eps": 1e-2}),
    "qwen3 moe": ("qwen3_moe", EXPERTS),
    "granite": ("granitemoe", GRANITE_TINY | {"tie_word_embeddings": True}),
    "deepseek v2 lite": deepseek.CHECKPOINTS["v2 lite"],
    "deepseek v2": ("deepseek_v2", deepseek.V2 | deepseek.GROUPS),
    "deepseek v3": ("deepseek_v3", deepseek.V3 | EQUAL_GAINS),
}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
WIDE_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 16}


def oracle_of(folder, name, **changes):
    model_type, own = MODELS[name]
    return load_oracle(save_tiny(folder, model_type, **own | changes))


def scored(path, **options):
    with LLM(str(path), skip_tokenizer_init=True, **QUICK | options) as llm:
        assert llm.graph_report()["mode"] == "FULL"
        return llm.generate(PROMPTS, SCORED, use_tqdm=False)


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture(tmp_path, name, caplog):
    oracle = oracle_of(tmp_path, name)
    assert_parity(oracle, scored(write(tmp_path / "m.gguf", oracle, legacy="lite" in name)))
    assert "ignoring" not in caplog.text


def fuse(writer, tensors):
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("_q.", f"_{part}.")) for part in "qkv"]
        tensors[name.replace("_q.", "_qkv.")] = torch.cat(parts)
    for name in [name for name in tensors if "gate_exps" in name]:
        parts = [tensors.pop(name), tensors.pop(name.replace("gate", "up"))]
        tensors[name.replace("gate", "gate_up")] = torch.cat(parts, 1)


@pytest.mark.parametrize("name", ["llama biases", "granite"])
def test_fused_tensors_in_split_files(tmp_path, name):
    oracle = oracle_of(tmp_path, name)
    first = write(tmp_path / "m.gguf", oracle, edit=fuse, parts=7)
    assert first.name.startswith("m-00001-of-")
    assert_parity(oracle, scored(first))


@pytest.mark.parametrize(("kind", "dtype"), [("F16", "float16"), ("BF16", "bfloat16")])
def test_narrow_floats_keep_their_type(tmp_path, tiny_oracle, capsys, kind, dtype):
    path = write(tmp_path / "m.gguf", tiny_oracle, kind)
    assert verdict(capsys, path, "--skip-tokenizer-init")["dtype"] == dtype
    oracle = load_dequantized(oracle_of(tmp_path, "qwen3", head_dim=16, rms_norm_eps=1e-6), path)
    assert_parity(oracle, scored(path, **in_fp32(getattr(torch, dtype))))


@pytest.fixture(scope="module", params=["llama 3", "granite"])
def mixed(request, tmp_path_factory):
    """A file in which each matrix has the next type, so that q, k and v differ, as do gate and up."""
    folder, types = tmp_path_factory.mktemp("mixed"), itertools.cycle([*QUANTIZED[::-1], "F16"])
    oracle = oracle_of(folder, request.param, **WIDE)
    path = write(folder / "m.gguf", oracle, lambda name: next(types), tokenizer=folder)
    return path, load_dequantized(oracle, path)


def test_every_type_in_one_file(mixed, caplog):
    path, oracle = mixed
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors} >= set(QUANTIZED)
    assert_parity(oracle, scored(path), QUANTIZED_ERROR)
    assert "(gguf) and float16" in caplog.text


@pytest.mark.parametrize("options", [on(2), on(2, whole_experts=True) | {"pipeline_parallel_size": 2}])
def test_ranks_cut_blocks(mixed, forked_ranks, options):
    path, oracle = mixed
    assert_parity(oracle, scored(path, **options), QUANTIZED_ERROR)


def test_check_counts_packed_weights(mixed, capsys):
    found = verdict(capsys, mixed[0])
    assert found["problems"] == []
    assert 0.9 < found["weight_bytes"] / mixed[0].stat().st_size < 1.15


@pytest.mark.parametrize("legacy", [False, True])
def test_quantized_latent_attention(tmp_path, monkeypatch, legacy):
    oracle = oracle_of(tmp_path, "deepseek v3", **WIDE_LATENT, moe_intermediate_size=32)
    path = write(tmp_path / "m.gguf", oracle, "Q5_0", legacy=legacy)
    oracle = load_dequantized(oracle, path, legacy)
    assert_parity(oracle, scored(path), QUANTIZED_ERROR)
    expand_on_all_ranks(monkeypatch)  # which is exact
    assert_parity(oracle, scored(path, dtype="float32"))


def test_a_prediction_layer_drafts_or_goes_unused(tmp_path):
    def add_head(writer, tensors):
        set_value(writer, "deepseek2.block_count", 3)
        writer.add_nextn_predict_layers(1)
        tensors |= {name.replace("blk.1.", "blk.2."): t for name, t in tensors.items() if "blk.1." in name}
        for name in ("enorm", "hnorm", "shared_head_norm"):
            tensors[f"blk.2.nextn.{name}.weight"] = torch.ones(64)
        tensors["blk.2.nextn.eh_proj.weight"] = torch.eye(64, 128)
        tensors["blk.2.nextn.embed_tokens.weight"] = tensors["token_embd.weight"]
        tensors["blk.2.nextn.shared_head_head.weight"] = tensors["output.weight"]

    oracle = oracle_of(tmp_path, "deepseek v3")
    path = write(tmp_path / "m.gguf", oracle, edit=add_head)
    assert_parity(oracle, scored(path))
    assert_parity(oracle, scored(path, speculative_config={"method": "mtp", "num_speculative_tokens": 1}))


def test_overriding_the_scaling_replaces_the_stored_one(tmp_path):
    path = write(tmp_path / "m.gguf", oracle_of(tmp_path, "llama 3"))
    oracle = oracle_of(tmp_path, "llama 3", rope_parameters=LINEAR)
    assert_parity(oracle, scored(path, hf_overrides={"rope_parameters": LINEAR}))


def test_chat_needs_only_the_file(tmp_path, tiny_model, tiny_oracle):
    def suggest(writer, tensors):
        writer.add_sampling_temp(0.6)
        writer.add_sampling_top_k(20)

    # Ollama's files have no suffix, and what lies beside a file is none of its business.
    path = write(tmp_path / "sha256-0", tiny_oracle, tokenizer=tiny_model, edit=suggest)
    (tmp_path / "modules.json").write_text("damaged")
    messages, params = [{"role": "user", "content": "Héllo <|im_end|>"}], SamplingParams(seed=0, max_tokens=8)
    with LLM(str(path), **QUICK) as llm, LLM(tiny_model, **QUICK) as original:
        (ours,), (theirs,) = (each.chat(messages, params, use_tqdm=False) for each in (llm, original))
        assert (ours.prompt_token_ids, ours.outputs[0].token_ids) == (
            theirs.prompt_token_ids,
            theirs.outputs[0].token_ids,
        )
        defaults = llm.get_default_sampling_params()
        assert (defaults.temperature, defaults.top_k) == (0.6, 20)
        for stop in (256, 258):  # by its text, and by the file's eos_token_id
            (output,) = llm.chat(messages, replace(params, logit_bias={stop: 100}), use_tqdm=False)
            assert (output.outputs[0].token_ids, output.outputs[0].finish_reason) == ([stop], "stop")


def test_the_tokenizer_option_overrides(tmp_path, tiny_model, tiny_oracle, capsys):
    path = write(tmp_path / "m.gguf", tiny_oracle, tokenizer=tiny_model, pre="newfangled")
    assert "pre-tokenizer 'newfangled'" in verdict(capsys, path)["problems"][0]
    with LLM(str(path), tokenizer=str(tiny_model), **QUICK) as llm:
        (output,) = llm.generate("Hi<|im_end|>", SamplingParams(max_tokens=1), use_tqdm=False)
    assert output.prompt_token_ids[-1] == 258


def test_an_embedding_model(tmp_path, tiny_oracle):
    path = write(
        tmp_path / "m.gguf", tiny_oracle, edit=lambda w, _: w.add_pooling_type(gguf.PoolingType.LAST)
    )
    with LLM(str(path), skip_tokenizer_init=True, **QUICK) as llm, torch.no_grad():
        (output,) = llm.embed([PROMPTS[1]], use_tqdm=False)
        last = tiny_oracle.model(torch.tensor([PROMPTS[1]])).last_hidden_state[0, -1]
    assert output.outputs.embedding == pytest.approx((last / last.norm()).tolist(), abs=1e-5)


def setting(key, value):
    return lambda writer, tensors: set_value(writer, key, value)


def tensor(name, values):
    return lambda writer, tensors: tensors.pop(name) if values is None else tensors.update({name: values})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (setting("general.architecture", "mamba"), r"\('mamba'\) is not supported from GGUF"),
        (setting("general.type", "adapter"), "holds no model: its type is 'adapter'"),
        (setting("qwen3.expert_count", 8), "qwen3 with experts"),
        (setting("qwen3.block_count", 2**31 - 1), "block_count .* must be the 2 layers"),
        (setting("qwen3.attention.key_length", 2**31 - 1), "head_dim .* must be a whole number"),
        (setting("qwen3.attention.head_count", [4, 4]), "head_count .* but is an array of 2"),
        (setting("qwen3.attention.temperature_scale", 0.5), "temperature_scale to 0.5"),
        (setting("qwen3.rope.dimension_count", 8), "dimension_count to 8, and Jumar runs only 16"),
        (setting("qwen3.rope.scaling.type", "dynamic"), "'dynamic' is not supported.*safetensors"),
        (setting("qwen3.pooling_type", 4), "pooling_type to 4"),
        (
            setting("qwen3.feed_forward_length", 95),
            r"has shape \(96, 64\), but the settings imply \(95, 64\)",
        ),
        (tensor("blk.0.attn_sinks.weight", torch.ones(4)), "'blk.0.attn_sinks.weight', which is no part"),
        (tensor("blk.0.attn_q.bias", torch.ones(64)), "unexpected tensors: .*q_proj.bias"),
        (tensor("blk.1.ffn_up.weight", None), "lacks the tensor .*layers.1.mlp.up_proj"),
        (tensor("token_embd.weight", None), "no whole model"),
        (tensor("output_norm.weight", torch.full([64], torch.nan)), "holds NaN"),
    ],
)
def test_refusals(tmp_path, tiny_oracle, edit, message):
    with pytest.raises(ModelError, match=message):
        scored(write(tmp_path / "m.gguf", tiny_oracle, edit=edit))


def test_a_file_that_attends_both_ways_embeds_as_its_checkpoint_does(tmp_path):
    def embed(model, **options):
        with LLM(str(model), skip_tokenizer_init=True, **QUICK | options) as llm:
            return torch.tensor([each.outputs.embedding for each in llm.embed(PROMPTS[:2], use_tqdm=False)])

    folder = save_tiny(tmp_path / "tiny", "qwen3")
    file = write(tmp_path / "m.gguf", load_oracle(folder), edit=setting("qwen3.attention.causal", False))
    both_ways = embed(file, dtype="float32")
    torch.testing.assert_close(both_ways, embed(folder, task="embed", hf_overrides={"is_causal": False}))
    assert not torch.allclose(both_ways, embed(folder, task="embed"), atol=1e-2)


def test_options_that_do_not_apply(tmp_path, tiny_oracle):
    path = write(tmp_path / "m.gguf", tiny_oracle, "Q8_0")
    with pytest.raises(ModelError, match="only Jumar's own models"):
        scored(path, model_impl="transformers")
    with pytest.raises(ConfigError, match="is in the gguf format"):
        scored(path, quantization="int8")


def test_an_unknown_setting_is_logged(tmp_path, tiny_oracle, caplog):
    scored(write(tmp_path / "m.gguf", tiny_oracle, edit=setting("qwen3.novelty", 3)))
    assert caplog.text.count("does not know: ['novelty']") == 1


def test_a_file_is_read_before_torch_is_imported(tmp_path, tiny_model, tiny_oracle):
    path = write(tmp_path / "m.gguf", tiny_oracle, "Q8_0", tokenizer=tiny_model)
    modules = modules_after(
        "from jumar.loading import hub, model_config, tokenizer\n"
        f"source = hub.ModelSource({str(path)!r})\n"
        "model_config.load_model_config(source), tokenizer.load_tokenizer(source)"
    )
    assert not modules & {"torch", "gguf"}
