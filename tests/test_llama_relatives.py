"""Mistral, Mixtral, Phi-3 and GLM-4 MoE against transformers, and what runs where they lack a setting."""

import json
import shutil

import pytest
import torch

from jumar import LLM, ConfigError, ModelError, SamplingParams
from jumar.models.phi3 import stored_fused
from jumar.models.qwen3 import Qwen3ForCausalLM
from tests.support import deepseek
from tests.support.architectures import EXPERTS, PROMPTS, QUICK, SCORED, WINDOWS, run, save
from tests.support.ascend import graphs, run_engine
from tests.support.batch_invariance import answers, answers_alone
from tests.support.checkpoints import DATA
from tests.support.engine import model_of
from tests.support.gguf_files import load_dequantized, write
from tests.support.parallel import assert_all_replayed, on
from tests.support.parity import (
    ODD,
    YARN,
    assert_as_close_as_transformers,
    assert_parity,
    assert_parity_in_triton,
    load_oracle,
)
from tests.support.speculation import stats, whimsical_drafts

pytestmark = pytest.mark.usefixtures("forked_ranks")
heavy = pytest.mark.heavy

LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1, 1.1, 1.3, 1.5, 2, 2.5], "long_factor": [1.2, 2, 3, 5, 8, 13]}
LONGROPE |= {"original_max_position_embeddings": 128}
TEMPERED = YARN | {"original_max_position_embeddings": 24, "factor": 64.0, "llama_4_scaling_beta": 0.3}
TEMPERED |= {"mscale": 1.0, "mscale_all_dim": 1.0}
GLM = EXPERTS | {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5}
MODELS = {
    "mistral": {"sliding_window": 21},
    "ministral": WINDOWS,
    "ministral3": {"rope_parameters": TEMPERED, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 128, "sliding_window": 21},
    "glm4_moe": GLM,
}
NO_CHOICE = {"num_experts_per_tok": 4}  # so that rounding sends no token to another expert
IN_GGUF = ["ministral3", "mixtral", "phi3", "glm4_moe"]


def saved(folder, kind, **changes):
    return save(folder, kind, **MODELS[kind] | changes)


def native(model, prompts=PROMPTS, **options):
    outputs, report = run(model, prompts, model_impl="jumar", **options)
    assert_all_replayed(report)
    return outputs


@pytest.mark.parametrize("kind", MODELS)
def test_odd_widths(tmp_path, kind):
    widths = ODD | ({"head_dim": 16, "hidden_size": 48} if kind == "phi3" else {"head_dim": 12})
    folder = saved(tmp_path, kind, **widths)
    oracle = load_oracle(folder)
    oracle.set_experts_implementation("eager")  # the others need aligned rows
    assert_parity(oracle, native(folder))


@heavy
@pytest.mark.parametrize("kind", MODELS)
def test_two_ranks(tmp_path, kind):
    folder = saved(tmp_path, kind, num_key_value_heads=1)
    assert_parity(load_oracle(folder), native(folder, **on(2, whole_experts=kind == "mixtral")))


@heavy
@pytest.mark.parametrize("kind", MODELS)
def test_conversion_to_int8(tmp_path, kind):
    folder = saved(tmp_path, kind, **NO_CHOICE)
    assert assert_parity(load_oracle(folder), native(folder, quantization="int8"), 0.06) > 1e-3


@heavy
@pytest.mark.parametrize("kind", ["ministral3", "mixtral", "phi3", "glm4_moe"])
def test_on_the_ascend_stand_in(npu_host, tmp_path, kind):
    folder = saved(tmp_path, kind, dtype=torch.bfloat16)
    outcome = npu_host.call(run_engine, folder, PROMPTS, SCORED, npu={"chip": "a2"}, **graphs())
    assert outcome.report["verified"]
    assert_as_close_as_transformers(folder, outcome.outputs, torch.bfloat16)


@heavy
@pytest.mark.parametrize("kind", ["ministral3", "mixtral", "phi3", "glm4_moe"])
def test_among_the_triton_kernels(tmp_path, kind):
    assert_parity_in_triton(saved(tmp_path, kind))


def test_mixtral_under_the_names_of_its_modules(tmp_path):
    oracle = load_oracle(saved(tmp_path, "mixtral"))
    oracle.save_pretrained(tmp_path, save_original_format=False)
    assert_parity(oracle, native(tmp_path))


def always_long(folder):
    """transformers' model with the long factors at every length."""
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"]["short_factor"] = LONGROPE["long_factor"]
    shutil.copytree(folder, folder / "long")
    (folder / "long/config.json").write_text(json.dumps(config))
    return load_oracle(folder / "long")


def test_longrope_follows_the_engines_context(tmp_path):
    folder, prompts = saved(tmp_path, "phi3"), [PROMPTS[1], PROMPTS[2] * 2]
    short, long = native(folder, prompts, max_model_len=2048)
    assert_parity(load_oracle(folder), [long])
    assert_parity(always_long(folder), [short])
    with pytest.raises(ConfigError, match="Use max_model_len=2048"):
        LLM(folder, max_model_len=2049)


@pytest.mark.parametrize("kind", ["ministral3", pytest.param("phi3", marks=heavy)])
def test_what_depends_on_position_does_not_depend_on_the_batch(tmp_path, kind):
    folder = saved(tmp_path, kind)
    with LLM(folder, max_model_len=1024, **QUICK) as llm:
        expected = answers(llm)
    with LLM(folder, max_model_len=1024, max_num_batched_tokens=37, enforce_eager=True) as llm:
        assert answers_alone(llm) == expected


def test_glms_prediction_layer_drafts(tmp_path):
    folder = deepseek.rewrite(saved(tmp_path, "glm4_moe"), deepseek.add_good_head)
    greedy = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
    with LLM(folder, **QUICK) as llm:
        expected = answers(llm, PROMPTS, greedy)
    mtp = {"method": "mtp", "num_speculative_tokens": 2}
    with whimsical_drafts(), LLM(folder, speculative_config=mtp, **QUICK) as llm:
        assert answers(llm, PROMPTS, greedy) == expected
        drafts = stats(llm).drafts
    assert sum(drafts.accepted) > 0.8 * drafts.tokens > 10


@pytest.mark.parametrize("kind", IN_GGUF)
def test_gguf(tmp_path, kind, caplog):
    oracle = load_oracle(saved(tmp_path, kind))
    path = str(write(tmp_path / "m.gguf", oracle))
    assert_parity(oracle, native(path, skip_tokenizer_init=True))
    assert "ignoring" not in caplog.text
    if kind == "phi3":
        assert_parity(always_long(tmp_path), native(path, skip_tokenizer_init=True, max_model_len=256))


@heavy
@pytest.mark.parametrize("kind", IN_GGUF)
def test_quantized_gguf_on_two_ranks(tmp_path, kind):
    oracle = load_oracle(saved(tmp_path, kind, **NO_CHOICE))
    path = write(tmp_path / "m.gguf", oracle, "Q4_0")
    assert_parity(load_dequantized(oracle, path), native(str(path), skip_tokenizer_init=True, **on(2)), 0.06)


@heavy
@pytest.mark.parametrize("name", ["awq", "gptq", "ct-w4a16", "ct-mxfp4"])
def test_packed_matrices_that_are_stored_fused(tmp_path, monkeypatch, name):
    """What the formats' own tools wrote, joined as Phi-3's checkpoints have it."""

    def fuse(tensors):
        for first in [key for key in tensors if ".q_proj." in key]:
            parts = [tensors.pop(first.replace("q_proj", f"{part}_proj")) for part in "qkv"]
            if first.endswith("g_idx"):
                joined = parts[0]
            elif first.endswith("weight_shape"):
                joined = torch.stack([sum(part[0] for part in parts), parts[0][1]])
            else:
                joined = torch.cat(parts, int(first.endswith(("qweight", "qzeros", ".scales"))))
            tensors[first.replace("q_proj", "qkv_proj")] = joined

    def build_attention(model, index, plain=Qwen3ForCausalLM.build_attention):
        attention = plain(model, index)
        attention.qkv_proj = stored_fused(attention.qkv_proj)
        return attention

    def logprobs(folder):
        outputs = native(folder, [list(range(30))], skip_tokenizer_init=True)
        return outputs[0].prompt_logprobs

    expected = logprobs(DATA / "quantized" / name)
    monkeypatch.setattr(Qwen3ForCausalLM, "build_attention", build_attention)
    folder = shutil.copytree(DATA / "quantized" / name, tmp_path / name)
    assert logprobs(deepseek.rewrite(folder, fuse)) == expected


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}


@pytest.mark.parametrize("changes", [{"hidden_act": "gelu"}, pytest.param(DYNAMIC, marks=heavy)])
def test_a_setting_that_our_class_lacks_takes_the_transformers_path(tmp_path, changes):
    folder = save(tmp_path, "llama", **changes)
    with LLM(folder, max_model_len=256, **QUICK) as llm:
        assert hasattr(model_of(llm), "transformers")
        assert_parity(load_oracle(folder), llm.generate(PROMPTS, SCORED, use_tqdm=False))
    with pytest.raises(ModelError, match=r"'gelu'|'dynamic'") as refusal:
        LLM(folder, model_impl="jumar")
    assert "hf_overrides" not in str(refusal.value)


def test_where_neither_path_runs_it_both_reasons_are_given(tmp_path):
    with pytest.raises(ModelError, match=r"'dynamic' is not supported.* Lower max_model_len"):
        LLM(save(tmp_path, "llama", **DYNAMIC))
