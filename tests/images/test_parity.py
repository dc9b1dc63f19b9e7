"""Each tower against transformers on each kind of device, and the forms that Qwen2.5-VL's checkpoints take."""

import json

import pytest
import torch

from jumar import LLM, ModelError, RequestError
from tests.support import ascend
from tests.support.cli import modules_after, verdict
from tests.support.images import (
    ANSWERED,
    MARKER,
    PROMPTS,
    SCORED,
    TOWERS,
    Oracle,
    copy_with,
    generate,
    noise,
    prompt,
    save_vl,
)
from tests.support.modelslim import WRITERS, Int8Linear
from tests.support.parity import MEAN_ERROR, MEAN_ERROR_IN_FP32

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def as_on_the_hub(config):
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    config["vision_config"].pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    return text | config | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}


def as_transformers_4_52_writes(config):
    """The outer copy of the language model's settings is stale."""
    return as_on_the_hub(json.loads(json.dumps(config))) | {"rms_norm_eps": 0.5} | config


@pytest.fixture(scope="module")
def qwen2_vl(tmp_path_factory):
    return save_vl(tmp_path_factory.mktemp("qwen2_vl"), "qwen2_vl", tied=True)


def test_qwen2_vl(qwen2_vl):
    Oracle(qwen2_vl).assert_parity(PROMPTS, generate(qwen2_vl))


def test_qwen2_5_vl_in_slices(folder, oracle, monkeypatch):
    monkeypatch.setattr("jumar.layers.vision.ROWS_AT_ONCE", 25)
    monkeypatch.setattr("jumar.layers.vision.SCORES_AT_ONCE", 1000)
    oracle.assert_parity(PROMPTS, generate(folder))


def test_greedy_tokens_are_those_of_generate(llm, oracle):
    inputs = oracle.inputs(PROMPTS[1])
    expected = oracle.model.generate(**inputs, do_sample=False, max_new_tokens=8, eos_token_id=None)
    greedy = ANSWERED.clone()
    greedy.temperature = 0
    assert (
        llm.generate(PROMPTS[1], greedy, use_tqdm=False)[0].outputs[0].token_ids == expected[0, -8:].tolist()
    )


@pytest.mark.parametrize("layout", [as_on_the_hub, as_transformers_4_52_writes])
def test_config_layouts_and_tensor_names(folder, oracle, tmp_path, layout):
    in_memory = oracle.model.state_dict()
    on_the_hub = {
        k.replace("model.visual", "visual").replace(".language_model", ""): v for k, v in in_memory.items()
    }
    copy_with(folder, tmp_path, layout, lambda _: on_the_hub if layout is as_on_the_hub else in_memory)
    oracle.assert_parity(PROMPTS[:1], generate(tmp_path, PROMPTS[:1]))


@pytest.mark.parametrize("overrides", [{"rope_scaling": YARN}, {"text_config": {"rope_parameters": YARN}}])
def test_overrides_reach_the_language_model_and_keep_its_sections(folder, tmp_path, overrides):
    def with_yarn(config):
        config["text_config"]["rope_parameters"] |= YARN
        return config

    outputs = generate(folder, PROMPTS[:1], hf_overrides=overrides)
    Oracle(copy_with(folder, tmp_path, with_yarn)).assert_parity(PROMPTS[:1], outputs)


def test_bf16_weights(tmp_path):
    save_vl(tmp_path, "qwen2_5_vl", torch.bfloat16)
    Oracle(tmp_path).assert_parity(PROMPTS, generate(tmp_path), MEAN_ERROR)


@pytest.mark.parametrize("nested", [False, True])
def test_a_w8a8_tower(folder, tmp_path, nested):
    """The description always has the names in memory, whichever the tensors have."""
    oracle = Oracle(folder)
    tensors, description = dict(oracle.model.state_dict()), {}
    for name, module in list(oracle.model.named_modules()):
        if isinstance(module, torch.nn.Linear) and ".visual." in name:
            oracle.model.set_submodule(name, quantized := Int8Linear(module, "W8A8_DYNAMIC", WRITERS["v1"]))
            tensors |= {f"{name}.{suffix}": values for suffix, values in quantized.stored.items()}
            description[f"{name}.weight"] = "W8A8_DYNAMIC"
    if not nested:
        tensors = {
            k.replace("model.visual", "visual").replace(".language_model", ""): v for k, v in tensors.items()
        }
    copy_with(folder, tmp_path, tensors=lambda _: tensors)
    (tmp_path / "quant_model_description.json").write_text(json.dumps(description))
    prompts = [prompt("#?", noise(56, 56, seed)) for seed in range(5)]
    outputs = generate(tmp_path, prompts)
    errors = sorted(
        oracle.mean_error([given], [output]) for given, output in zip(prompts, outputs, strict=True)
    )
    # In some images a rounding tips one input to the next level, and attention spreads that to all patches.
    assert errors[1] < MEAN_ERROR_IN_FP32 and errors[-1] < MEAN_ERROR


@pytest.mark.heavy
@pytest.mark.parametrize("model_type", TOWERS)
def test_two_ranks(forked_ranks, tmp_path, model_type):
    outputs = generate(save_vl(tmp_path, model_type), tensor_parallel_size=2, max_num_batched_tokens=32)
    Oracle(tmp_path).assert_parity(PROMPTS, outputs)


@pytest.mark.heavy
@pytest.mark.parametrize("model_type", TOWERS)
def test_overlapped_steps_on_an_accelerator(device_process, tmp_path, model_type):
    options = {"dtype": "float32", "max_num_batched_tokens": 32, "max_num_seqs": 4}
    options["compilation_config"] = {"cudagraph_capture_sizes": [4, 32]}
    late = {"asynchronous": True, "queues_operators": True}
    outputs = device_process.call(generate, save_vl(tmp_path, model_type), device=late, **options)
    Oracle(tmp_path).assert_parity(PROMPTS, outputs)


@pytest.mark.heavy
def test_the_last_block_may_overflow_fp16(device_process, folder, tmp_path):
    def with_an_outlier(tensors):
        for name, values in tensors.items():
            if name.endswith(("blocks.2.attn.proj.bias", "blocks.2.mlp.down_proj.bias")):
                values[0] = 50000
        return tensors

    copy_with(folder, tmp_path, tensors=with_an_outlier)
    options = {"dtype": "float16", "compilation_config": {"cudagraph_capture_sizes": [64]}}
    outputs = device_process.call(generate, tmp_path, PROMPTS[:1], **options)
    Oracle(tmp_path).assert_parity(PROMPTS[:1], outputs, MEAN_ERROR)


@pytest.mark.heavy
@pytest.mark.parametrize("model_type", TOWERS)
def test_on_the_npu_stand_in(npu_host, tmp_path, model_type):
    """Within twice transformers' own error in bfloat16. Every expert runs, as rounding can tip a choice."""
    experts = {"num_experts_per_tok": 4} if "moe" in model_type else {}
    save_vl(tmp_path, model_type, torch.bfloat16, **experts)
    outcome = npu_host.call(ascend.run_engine, tmp_path, PROMPTS[:2], SCORED, npu={"asynchronous": True})
    assert outcome.report["verified"]
    oracles, own = (Oracle(tmp_path), Oracle(tmp_path, torch.bfloat16)), []
    for given, output in zip(PROMPTS, outcome.outputs, strict=False):
        exact, rounded = (oracle.logprobs(given, output.outputs[0].token_ids)[1] for oracle in oracles)
        own.append((exact - rounded).abs().mean())
    oracles[0].assert_parity(PROMPTS[:2], outcome.outputs, 2 * max(own))


def test_an_image_can_be_embedded(folder, oracle):
    with LLM(folder, task="embed") as llm:
        (output,) = llm.embed(PROMPTS[0], use_tqdm=False)
    with torch.no_grad():
        last = oracle.model.model(**oracle.inputs(PROMPTS[0])).last_hidden_state[0, -1]
    assert output.outputs.embedding == pytest.approx((last / last.norm()).tolist(), abs=1e-5)


def test_the_towers_tensors_are_checked_unless_no_image_is_allowed(folder, oracle, tmp_path):
    copy_with(folder, tmp_path, tensors=lambda tensors: tensors | {"visual.extra.weight": torch.ones(1)})
    with pytest.raises(ModelError, match=r"unexpected tensors: visual\.extra"):
        LLM(tmp_path)
    with LLM(tmp_path, limit_mm_per_prompt={"image": 0}) as llm:
        oracle.assert_parity(PROMPTS[2:], llm.generate(PROMPTS[2:], SCORED, use_tqdm=False))
        with pytest.raises(RequestError, match="allows no images"):
            llm.generate(prompt(MARKER, noise(9, 9)))


def test_a_checkpoint_without_its_tower_runs_on_text(folder, oracle, tmp_path):
    copy_with(folder, tmp_path, tensors=lambda whole: {k: v for k, v in whole.items() if "visual." not in k})
    with pytest.raises(ModelError, match=r"no vision tower\. Set language_model_only"):
        LLM(tmp_path)
    oracle.assert_parity(PROMPTS[2:], generate(tmp_path, PROMPTS[2:], language_model_only=True))


def test_check_counts_the_tower(capsys, folder, oracle):
    found = verdict(capsys, folder)
    assert (found["problems"], found["graphs"]["mode"], found["graphs"]["verified"]) == ([], "FULL", True)
    tower = 4 * sum(parameter.numel() for parameter in oracle.model.model.visual.parameters())
    without = verdict(capsys, folder, "--limit-mm-per-prompt", "image=0")
    assert found["weight_bytes"] - without["weight_bytes"] == pytest.approx(tower, rel=0.02)
    huge = (
        "--mm-processor-kwargs",
        '{"max_pixels": 2000000000}',
        "--hf-overrides.max_position_embeddings",
        2**30,
    )
    assert (
        "lower max_pixels" in verdict(capsys, folder, *huge, "--gpu-memory-utilization", 0.01)["problems"][0]
    )


@pytest.mark.heavy
def test_text_needs_no_image_library(folder):
    code = f"import jumar\njumar.LLM({str(folder)!r}).chat([dict(role='user', content='a')])"
    assert not modules_after(code) & {"transformers", "PIL"}
