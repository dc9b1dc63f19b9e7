"""Qwen3.5, Qwen3-Next and LFM2 on a CPU, against transformers."""

import json

import pytest
import torch

from jumar import LLM, ModelError
from jumar.backends.cpu.operators import CpuOperators
from tests.support.checkpoints import TINY
from tests.support.modelslim import save_modelslim
from tests.support.parallel import assert_all_replayed, on
from tests.support.parity import MEAN_ERROR, PROMPTS, SCORED, assert_parity, generate, load_oracle, mean_error
from tests.support.recurrent import CHECKPOINTS, DELTA, save

pytestmark = pytest.mark.usefixtures("serial_oracle")


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_tiny_checkpoints_on_one_tape(tmp_path, name, record_property):
    oracle = load_oracle(save(tmp_path, name))
    with LLM(tmp_path, max_num_batched_tokens=128) as llm:
        record_property("error", assert_parity(oracle, llm.generate(PROMPTS, SCORED, use_tqdm=False)))
        report = llm.graph_report()
    assert_all_replayed(report)
    assert len(report["sizes"]) == 1  # one torch operator would have called for several


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3.5", on(2)),
        ("lfm2", on(2)),
        ("qwen3.5", {"pipeline_parallel_size": 3}),  # two of whose stages have no attention
        pytest.param("qwen3.5", on(4), marks=pytest.mark.heavy),  # more ranks than key heads
        pytest.param("qwen3.5 moe", on(2) | {"pipeline_parallel_size": 2}, marks=pytest.mark.heavy),
        pytest.param("qwen3-next", on(2, whole_experts=True), marks=pytest.mark.heavy),
        pytest.param("lfm2", {"pipeline_parallel_size": 2}, marks=pytest.mark.heavy),
    ],
    ids=str,
)
def test_ranks_and_stages(tmp_path, forked_ranks, name, options):
    folder = save(tmp_path, name, **({"conv_bias": True} if name == "lfm2" else {}))
    assert_parity(load_oracle(folder), generate(folder, PROMPTS[:2], **options))


def test_the_text_part_of_a_multimodal_checkpoint(tmp_path):
    from transformers import AutoConfig, AutoModelForImageTextToText

    oracle = load_oracle(save(tmp_path, "qwen3.5 moe"))
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    tower |= {"out_hidden_size": TINY["hidden_size"], "num_position_embeddings": 16}
    config = AutoConfig.for_model("qwen3_5_moe", text_config=oracle.config.to_dict(), vision_config=tower)
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model, whole.lm_head = oracle.model, oracle.lm_head
    whole.save_pretrained(tmp_path, save_original_format=False)  # with its experts stacked, as published
    assert_parity(oracle, generate(tmp_path, PROMPTS[:2], limit_mm_per_prompt={"image": 0}))


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("qwen3.5", {"full_attention_interval": 2}),
        ("lfm2", {"full_attn_idxs": [1], "block_ff_dim": 96, "intermediate_size": 7}),
    ],
)
def test_configs_that_do_not_list_their_layers_types(tmp_path, name, older):
    oracle = load_oracle(save(tmp_path, name))
    config = json.loads((tmp_path / "config.json").read_text())
    for key in ("layer_types", "rope_parameters", "partial_rotary_factor"):
        config.pop(key, None)
    (tmp_path / "config.json").write_text(json.dumps(config | older))
    assert_parity(oracle, generate(tmp_path, PROMPTS[:2]))


def test_conversion_to_int8(tmp_path, monkeypatch):
    monkeypatch.setattr(CpuOperators, "rotates_int8", False)  # the scheme that the oracle is given
    oracle = load_oracle(save(tmp_path))
    for name, weight in oracle.named_parameters():
        if weight.dim() == 2 and not any(kept in name for kept in ("embed_tokens", "in_proj_a", "in_proj_b")):
            step = weight.data.abs().amax(-1, keepdim=True) / 127
            weight.data = (weight.data / step).round() * step
    outputs = generate(tmp_path, PROMPTS[:2], quantization="int8")
    assert_parity(oracle, outputs, MEAN_ERROR / 10)
    assert mean_error(load_oracle(tmp_path), outputs) > MEAN_ERROR / 10


def test_modelslim_with_smoothed_norms(tmp_path):
    tags = {"in_proj_qkv": "W8A16", "in_proj_z": "W8A16", "out_proj": "W8A16", "self_attn": "W8A16"}
    oracle = save_modelslim(tmp_path, "qwen3_5_text", "v1", tags, **DELTA)
    for layer in oracle.model.layers[
        ::2
    ]:  # the bias goes before the gate, and the writer's hook put it after
        norm = layer.linear_attn.norm
        bias = norm(torch.zeros_like(norm.weight), torch.zeros(1))
        norm.register_forward_hook(lambda _, x, out, b=bias: out + b * (torch.nn.functional.silu(x[1]) - 1))
    assert_parity(oracle, generate(tmp_path, PROMPTS[:2]))


@pytest.mark.parametrize(
    "change",
    [
        {"linear_num_value_heads": 3},
        {"linear_conv_kernel_dim": 1},
        {"layer_types": ["linear_attention", "mamba", "full_attention"]},
        {"attn_output_gate": False},
        {"output_gate_type": "sigmoid"},
    ],
    ids=str,
)
def test_a_config_that_cannot_be_is_refused_by_its_key(tmp_path, change):
    config = TINY | DELTA | {"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text"}
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(ModelError, match=f"{next(iter(change))} in config.json must be"):
        LLM(tmp_path, skip_tokenizer_init=True, load_format="dummy")
