"""DeepSeek V2 and V3 on a CPU, against transformers."""

import json

import pytest
import torch

from jumar import LLM, ModelError
from jumar.backends.cpu.native import runnable_builds
from jumar.backends.cpu.operators import CpuOperators
from tests.support.batch_invariance import answers, answers_alone
from tests.support.checkpoints import DATA
from tests.support.cli import verdict
from tests.support.deepseek import CHECKPOINTS, V3, save
from tests.support.modelslim import save_modelslim
from tests.support.parallel import on
from tests.support.parity import (
    MEAN_ERROR,
    PROMPTS,
    SCORED,
    assert_parity,
    generate,
    load_oracle,
    mean_error,
    rounds_bfloat16,
)

REAL = DATA / "deepseek-v3"


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_tiny_checkpoints_on_one_tape(tmp_path, name, record_property):
    oracle = load_oracle(save(tmp_path, name))
    with LLM(tmp_path) as llm:
        record_property("error", assert_parity(oracle, llm.generate(PROMPTS, SCORED, use_tqdm=False)))
        report = llm.graph_report()
    assert (report["mode"], report["verified"], report["steps"]["eager"]) == ("FULL", True, 0)
    assert len(report["sizes"]) == 1  # one torch operator would have called for several


@pytest.mark.parametrize("build", runnable_builds())
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.heavy)])
def test_a_16_bit_cache_gives_the_same_bits_in_any_batch(v3, monkeypatch, build, dtype):
    monkeypatch.setenv("JUMAR_CPU_ISA", build)
    params = [SCORED] * len(PROMPTS)
    with LLM(v3, kv_cache_dtype=dtype, enforce_eager=True) as llm:
        alone = answers_alone(llm, PROMPTS, params)
        assert_parity(load_oracle(v3), llm.generate(PROMPTS, SCORED, use_tqdm=False), MEAN_ERROR)
    with LLM(v3, kv_cache_dtype=dtype, block_size=5, max_num_batched_tokens=23) as llm:
        assert answers(llm, PROMPTS, params) == alone


@pytest.mark.heavy
@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize("name", ["v2 groups and biases", "v3 by halves"])
def test_on_several_ranks(tmp_path, name):
    oracle = load_oracle(save(tmp_path, name))
    for layout in (on(2), on(2, whole_experts=True)):
        assert_parity(oracle, generate(tmp_path, **layout))


def test_w8a8_follows_the_formats_formulas(tmp_path, record_property):
    tags = {"kv_b_proj": "FLOAT", "self_attn": "W8A8", "mlp": "W8A8_DYNAMIC"}
    oracle = save_modelslim(tmp_path, "deepseek_v3", "v1", tags, **V3)
    record_property("error", assert_parity(oracle, generate(tmp_path, PROMPTS[:2]), MEAN_ERROR))


@pytest.mark.parametrize("tag", ["W8A8", "W8A8_DYNAMIC", "W8A16"])
def test_an_int8_expansion_runs_as_the_floats_that_it_stands_for(tmp_path, tag):
    shift = torch.arange(4 * (10 + 13)) * 40

    def fold_in_a_bias(tensors, description):
        for name in tensors:
            if name.endswith("quant_bias"):
                tensors[name] = tensors[name] + shift.int()

    oracle = save_modelslim(tmp_path, "deepseek_v3", "v1", {"kv_b_proj": tag}, edit=fold_in_a_bias, **V3)
    for layer in oracle.model.layers:
        expansion = layer.self_attn.kv_b_proj
        expansion.tag = "W8A16"
        if tag == "W8A8":
            expansion.bias, scale = shift * expansion.deq_scale, 32 * expansion.deq_scale[:, None]
            expansion.stored |= {"weight_scale": scale, "weight_offset": 0 * scale}
    assert_parity(oracle, generate(tmp_path, PROMPTS[:2]))


def test_conversion_to_int8(v3, record_property, monkeypatch):
    """Every expert is chosen, so that no rounding changes which run."""
    monkeypatch.setattr(CpuOperators, "rotates_int8", False)  # the scheme that the oracle is given
    every_expert = {"num_experts_per_tok": 12, "topk_group": 4}
    oracle = load_oracle(v3)
    for layer in oracle.model.layers[1:]:
        layer.mlp.gate.top_k, layer.mlp.gate.topk_group = every_expert.values()
    for name, weight in oracle.named_parameters():
        if weight.dim() > 1 and not any(kept in name for kept in ("embed_tokens", ".gate.", "kv_b_proj")):
            step = weight.data.abs().amax(-1, keepdim=True) / 127
            weight.data = (weight.data / step).round() * step
    outputs = generate(v3, PROMPTS[:2], quantization="int8", hf_overrides=every_expert)
    record_property("error", assert_parity(oracle, outputs, MEAN_ERROR / 10))
    assert mean_error(load_oracle(v3), outputs) > MEAN_ERROR / 10


@pytest.mark.parametrize(
    "change",
    [
        {"n_group": 5},
        {"topk_group": 5},
        {"num_experts_per_tok": 7},
        {"qk_rope_head_dim": 5},
        {"topk_method": "all"},
    ],
    ids=str,
)
def test_a_config_that_cannot_be_is_refused_by_its_key(v3, change):
    with pytest.raises(ModelError, match=f"{next(iter(change))} in config.json must be"):
        LLM(v3, hf_overrides=change)


def test_a_layer_that_the_config_does_not_explain_is_not_skipped(v3):
    with pytest.raises(ModelError, match=r"unexpected tensors: model\.layers\.2\."):
        LLM(v3, hf_overrides={"num_nextn_predict_layers": 0})


@pytest.mark.heavy
def test_check_plans_the_real_model_in_fp8(capsys):
    # A byte for each weight, and a scale for each 128 of a row. The embedding, head and kv_b_proj are floats.
    assert verdict(capsys, REAL)["weight_bytes"] == pytest.approx(671e9 * 132 / 128 + 2.9e9, rel=1e-3)


@pytest.mark.heavy
def test_check_plans_the_real_model(capsys):
    in_bf16 = "--hf-overrides", json.dumps({"quantization_config": None})
    found = verdict(capsys, REAL, *in_bf16)
    wider_routers = rounds_bfloat16() * 58 * 256 * 7168 * 2
    assert found["weight_bytes"] == pytest.approx(2 * 671.03e9 + wider_routers, rel=1e-4)
    assert "does not fit" in found["problems"][0]
    assert (found["graphs"]["mode"], found["graphs"]["verified"]) == ("FULL", True)


@pytest.mark.heavy
def test_check_plans_the_real_model_with_its_head_on_npus(capsys):
    flags = (
        "--hf-overrides",
        '{"quantization_config": null}',
        "--device",
        "ascend-a3",
        "--device-memory",
        "1000G",
    )
    head = "--speculative-config", '{"method": "deepseek_mtp", "num_speculative_tokens": 1}'
    found = verdict(capsys, REAL, *flags, *head, "--load-format", "dummy", "--quantization", "ascend")
    assert (found["problems"], found["graphs"]["mode"]) == ([], "PIECEWISE")
    assert found["kv_cache_bytes"] == found["kv_cache_tokens"] * 62 * (512 + 64) * 2
