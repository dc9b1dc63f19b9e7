"""Gemma and gpt-oss against transformers, which computes in fp32 from the same files."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from jumar import LLM, ConfigError, ModelError
from tests.support.architectures import run
from tests.support.batch_invariance import answers, answers_alone
from tests.support.engine import model_of
from tests.support.gemma import CHECKPOINTS, FULL, GEMMA3, SLIDING, load_eager, save
from tests.support.parallel import assert_all_replayed, on
from tests.support.parity import MEAN_ERROR, MEAN_ERROR_IN_FP32, PROMPTS, SCORED, assert_parity, generate

pytestmark = pytest.mark.usefixtures("serial_oracle")

QUICK = ("gemma 2 odd", "gemma 3", "gemma 4 odd", "gpt-oss odd")


def some(names, quick=()):
    return [pytest.param(name, marks=[] if name in quick else [pytest.mark.heavy]) for name in names]


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in drop}
    (folder / "config.json").write_text(json.dumps(kept | changes))
    return folder


@pytest.mark.parametrize("name", some(CHECKPOINTS, QUICK))
def test_tiny_checkpoints(tmp_path, name):
    with LLM(save(tmp_path, name)) as llm:
        assert_parity(load_eager(tmp_path), llm.generate(PROMPTS, SCORED, use_tqdm=False))
        assert_all_replayed(llm.graph_report())
        assert llm.graph_report()["pieces"] == []
        assert not hasattr(model_of(llm), "transformers")


@pytest.mark.parametrize("name", some(["gemma 2", "gemma 4 odd", "gpt-oss"]))
def test_answers_do_not_depend_on_the_batch(tmp_path, name):
    with LLM(save(tmp_path, name)) as llm:
        alone = answers_alone(llm)
    with LLM(tmp_path, max_num_batched_tokens=37, block_size=8) as llm:
        assert answers(llm) == alone
        assert answers(llm) == alone  # from the prefix cache


@pytest.mark.parametrize("whole_experts", [False, True])
@pytest.mark.parametrize("name", some(["gemma 2", "gemma 3", "gemma 4 mixture", "gemma 4 edge", "gpt-oss"]))
def test_two_ranks(tmp_path, name, whole_experts):
    if whole_experts and name not in ("gemma 4 mixture", "gpt-oss"):
        pytest.skip("it has no experts")
    assert_parity(load_eager(save(tmp_path, name)), generate(tmp_path, **on(2, whole_experts)))


@pytest.mark.parametrize("name", some(["gemma 3", "gemma 4 mixture", "gemma 4 edge", "gpt-oss"]))
def test_bfloat16_and_int8(tmp_path, name):
    oracle = load_eager(save(tmp_path, name, torch.bfloat16))
    assert_parity(oracle, generate(tmp_path), MEAN_ERROR)
    if (
        name == "gpt-oss"
    ):  # eight-bit inputs tip so many of its routers' ties that those would be all the error
        oracle = load_eager(save(tmp_path, name, torch.bfloat16, num_experts_per_tok=6))
    assert assert_parity(oracle, generate(tmp_path, quantization="int8"), 0.05) > MEAN_ERROR_IN_FP32


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.heavy)])
def test_gpt_oss_in_mxfp4(tmp_path, ranks):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    from jumar.ops.packed import PackedMatrix

    oracle, generator = (
        load_eager(save(tmp_path, "gpt-oss", intermediate_size=64)),
        torch.Generator().manual_seed(0),
    )
    tensors = load_file(tmp_path / "model.safetensors")
    for name, stack in oracle.named_parameters():
        if stack.dim() == 3:
            shape = len(stack), stack.shape[2], stack.shape[1] // 32
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=generator).byte()
            scales = tensors[f"{name}_scales"] = torch.randint(120, 124, shape, generator=generator).byte()
            stack.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            del tensors[name]
    save_file(tensors, tmp_path / "model.safetensors")
    floats = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": floats})
    with LLM(tmp_path, **on(ranks)) as llm:
        assert_parity(oracle, llm.generate(PROMPTS, SCORED, use_tqdm=False), MEAN_ERROR)
        if ranks == 1:
            assert isinstance(model_of(llm).model.layers[0].mlp.experts.weight.down, PackedMatrix)


def test_gemma_3_as_it_was_published(tmp_path):
    """Nested beside a tower, with its rotary settings and its pattern of layers in the older spelling."""
    oracle = load_eager(save(tmp_path))
    ropes = GEMMA3["rope_parameters"]
    older = {
        "rope_scaling": {"rope_type": "linear", "factor": ropes[FULL]["factor"]},
        "sliding_window_pattern": 2,
    }
    older |= {"rope_theta": ropes[FULL]["rope_theta"], "rope_local_base_freq": ropes[SLIDING]["rope_theta"]}
    dropped = "rope_parameters", "layer_types", "architectures", "tie_word_embeddings", "hidden_activation"
    text = json.loads((edit_config(tmp_path, dropped, **older) / "config.json").read_text())
    outer = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "vision_config": {}}
    edit_config(tmp_path, text, text_config=text, **outer)
    tensors = {
        f"language_model.{name}": each for name, each in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(tensors | {"vision_tower.post_layernorm.bias": torch.ones(3)}, tmp_path / "model.safetensors")
    assert_parity(oracle, generate(tmp_path))


@pytest.mark.heavy
def test_gemma_4_as_it_was_published(tmp_path):
    """With the full layers' heads in keys of their own, and unread tensors in the layers that share KV."""
    oracle = load_eager(save(tmp_path, "gemma 4 shared", attention_k_eq_v=True, num_global_key_value_heads=1))
    edit_config(tmp_path, ["per_layer_config"], global_head_dim=32, num_global_key_value_heads=1)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(
        tensors | {"model.layers.6.self_attn.k_norm.weight": torch.ones(32)}, tmp_path / "model.safetensors"
    )
    assert_parity(oracle, generate(tmp_path))


@pytest.mark.heavy
def test_an_override_scales_the_full_layers_and_keeps_both_bases(tmp_path):
    save(tmp_path)
    ropes = GEMMA3["rope_parameters"] | {FULL: GEMMA3["rope_parameters"][FULL] | {"factor": 7.0}}
    outputs = generate(tmp_path, hf_overrides={"rope_scaling": {"rope_type": "linear", "factor": 7.0}})
    assert_parity(load_eager(edit_config(tmp_path, rope_parameters=ropes)), outputs)


@pytest.mark.heavy
def test_a_pipeline_may_be_cut_before_the_shared_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "3,4")
    assert_parity(load_eager(save(tmp_path, "gemma 4 shared")), generate(tmp_path, pipeline_parallel_size=2))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return save(tmp_path_factory.mktemp("gemma4"), "gemma 4 shared")


def test_pipelines_that_cannot_work_are_refused(shared, monkeypatch):
    with pytest.raises(ConfigError, match="gives each layer an input"):
        LLM(shared, pipeline_parallel_size=2, hf_overrides={"hidden_size_per_layer_input": 8})
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "4,3")
    with pytest.raises(ConfigError, match=r"layer 5 reads the KV cache of layer 3.*from 3 on"):
        LLM(shared, pipeline_parallel_size=2)


@pytest.mark.parametrize(
    "overrides",
    [
        {"num_kv_shared_layers": 6},
        {"per_layer_config": {"1": {"intermediate_size": 8}}},
        {"per_layer_config": {"1": {"head_dim": 8}}},
        {"layer_types": ["linear_attention"] * 7},
        {"final_logit_softcapping": 0},
    ],
    ids=str,
)
def test_settings_that_do_not_run_are_refused_by_name(shared, overrides):
    with pytest.raises(ModelError, match=f"{next(iter(overrides))} in config.json must be"):
        LLM(shared, hf_overrides=overrides, model_impl="jumar")


@pytest.mark.parametrize("name", some(["gemma 2", "gpt-oss"], ["gemma 2"]))
def test_caps_and_sinks_through_transformers(tmp_path, name):
    outputs, report = run(save(tmp_path, name), model_impl="transformers")
    assert_parity(load_eager(tmp_path), outputs)
    assert report["verified"]


@pytest.mark.heavy
def test_gemma_4_in_fp8_with_each_expert_apart(tmp_path):
    oracle = load_eager(save(tmp_path, "gemma 4 mixture", hidden_size_per_layer_input=32))
    tensors, matrices = load_file(tmp_path / "model.safetensors"), {}
    for name, values in oracle.state_dict().items():
        if values.dim() == 3:
            del tensors[name]
            parent, parts = name.rpartition(".")[0], ["down"] if "down" in name else ["gate", "up"]
            for index, expert in enumerate(values):
                pairs = zip(parts, expert.chunk(len(parts)), strict=True)
                matrices |= {f"{parent}.{index}.{part}_proj.weight": rows for part, rows in pairs}
        elif values.dim() == 2 and ".layers." in name and "router" not in name:
            matrices[name] = values
    for name, values in matrices.items():
        scale = tensors[f"{name}_scale"] = values.abs().max() / 448
        tensors[name] = (values / scale).to(torch.float8_e4m3fn)
        values.copy_(tensors[name].float() * scale)
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config={"quant_method": "fp8"})
    assert_parity(oracle, generate(tmp_path, **on(2)), MEAN_ERROR)
