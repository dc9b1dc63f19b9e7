"""Checkpoints in AWQ, GPTQ, FP8 and FP4: their answers, how they are recognized, and what is refused."""

import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import torch

from jumar import LLM, ConfigError, ModelError, SamplingParams
from jumar.loading.hub import ModelSource
from jumar.loading.model_config import load_model_config
from jumar.ops.packed import PackedMatrix
from tests.support.checkpoints import DATA, save_tiny
from tests.support.cli import verdict
from tests.support.deepseek import V3, add_good_head, rewrite
from tests.support.engine import model_of
from tests.support.packed import expand_on_all_ranks
from tests.support.parity import MEAN_ERROR_IN_FP32, PROMPTS, assert_parity, generate, load_oracle, mean_error
from tests.support.speculation import stats

pytestmark = pytest.mark.usefixtures("forked_ranks")

WRITTEN = DATA / "quantized"
NAMES = sorted(path.parent.name for path in WRITTEN.glob("*/expected.json"))
SAMPLES = Path(__file__).parents[2] / "shared/samples/configs"
PACKED_ERROR = 0.001
"""The kernels round their inputs."""
LAYER = "model.layers.0"


@pytest.fixture
def expanded(forked_ranks, monkeypatch):
    """In fp32, expanded weights are exact."""
    expand_on_all_ranks(monkeypatch)


def error_of(folder, **options):
    expected = json.loads((folder / "expected.json").read_text())
    tokens, params = expected["prompt_token_ids"], SamplingParams(max_tokens=1, prompt_logprobs=0)
    (output,) = generate(folder, [tokens], params, skip_tokenizer_init=True, dtype="float32", **options)
    found = [
        table[token].logprob for token, table in zip(tokens[1:], output.prompt_logprobs[1:], strict=True)
    ]
    return fmean(abs(ours - theirs) for ours, theirs in zip(found, expected["logprobs"], strict=True))


@pytest.mark.parametrize("name", NAMES)
def test_what_its_own_tool_wrote(name, record_property):
    record_property("error", error := error_of(WRITTEN / name))
    assert error < PACKED_ERROR


@pytest.mark.parametrize("name", NAMES)
def test_no_weight_is_changed_on_any_rank(name, expanded):
    assert error_of(WRITTEN / name, tensor_parallel_size=2) < MEAN_ERROR_IN_FP32


@pytest.mark.parametrize("name", ["awq", "modelopt-mixed"])
def test_packed_experts_on_two_ranks(name):
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": name == "awq"}
    assert error_of(WRITTEN / name, **options) < PACKED_ERROR


@pytest.fixture
def edited(tmp_path):
    """A copy of a checkpoint, with some settings of its quantization changed, and some tensors of its layer."""

    def edited(name, settings=(), tensors=None):
        folder = Path(shutil.copytree(WRITTEN / name, tmp_path / name))
        files = [
            folder / file for file in ("hf_quant_config.json", "quant_model_description.json", "config.json")
        ]
        path = next(path for path in files if path.exists())
        content = json.loads(path.read_text())
        config = content.get("quantization_config") or content.get("quantization") or content
        settings(config) if callable(settings) else config.update(settings)
        path.write_text(json.dumps(content))

        def edit(stored):
            for key, change in tensors.items():
                stored[f"{LAYER}.{key}"] = change(stored.get(f"{LAYER}.{key}")).contiguous()

        return rewrite(folder, edit) if tensors else folder

    return edited


def test_activation_order_in_compressed_tensors(edited, expanded):
    """The library no longer writes it. Shuffling the experts' channels and their groups alike changes nothing."""
    order = torch.randperm(8, generator=torch.Generator().manual_seed(0))  # of the words in a row
    channels = torch.arange(64).view(8, 8)[order].flatten()
    changes = {}
    for expert in ("mlp.experts.0", "mlp.experts.1"):
        for suffix in ("gate_proj.weight_packed", "gate_proj.weight_scale", "up_proj.weight_packed"):
            changes[f"{expert}.{suffix}"] = lambda values: values[channels]
        changes[f"{expert}.up_proj.weight_scale"] = lambda values: values[channels]
        changes[f"{expert}.down_proj.weight_packed"] = lambda words: words[:, order]
        changes[f"{expert}.down_proj.weight_g_idx"] = lambda _: (channels // 32).int()

    def settings(config):
        (group,) = config["config_groups"].values()
        weights = group["weights"] | {"actorder": "group"}
        config["config_groups"]["down"] = group | {"targets": ["re:.*.down_proj"], "weights": weights}

    assert error_of(edited("ct-w4a16", settings, changes)) < MEAN_ERROR_IN_FP32


def test_what_older_gptq_tools_wrote(edited, expanded):
    """A file of settings, biases of zero, groups in order, and symmetric zero points under the wrong version."""
    changes = {
        "mlp.gate_proj.bias": lambda _: torch.zeros(64),
        "mlp.gate_proj.g_idx": lambda _: torch.arange(64).int() // 32,
        "mlp.gate_proj.qzeros": lambda words: words + 0x11111111,
    }
    folder = edited("gptq-symmetric-widths", tensors=changes)
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]["quant_method"]
    (folder / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
    (folder / "config.json").write_text(json.dumps(config))
    assert error_of(folder) < MEAN_ERROR_IN_FP32


def test_settings_in_their_other_places(edited, expanded):
    folder = edited("awq")
    describe(folder, None)
    older = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    (folder / "quant_config.json").write_text(json.dumps(older))
    assert error_of(folder) < MEAN_ERROR_IN_FP32
    folder = edited("modelopt-mixed")
    (folder / "hf_quant_config.json").unlink()
    assert error_of(folder) < MEAN_ERROR_IN_FP32
    folder = edited("modelopt-nvfp4")
    describe(folder, None)
    assert error_of(folder) < MEAN_ERROR_IN_FP32


def test_the_scales_of_an_fp8_cache_go_unused(edited, expanded):
    scales = dict.fromkeys(("self_attn.k_scale", "self_attn.v_proj.v_scale"), lambda _: torch.ones(1))
    folder = edited("ct-fp8-tensor", {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}, scales)
    assert error_of(folder) < MEAN_ERROR_IN_FP32


def save_fp8(folder, block, suffix="weight_scale_inv"):
    """Quantizes a float checkpoint in place, and returns transformers' model with the weights that it stands for."""
    quantized = {}

    def round_weights(tensors):
        for name, weight in tensors.items():
            if ".layers." in name and "_proj" in name and name.endswith("weight") and "eh_proj" not in name:
                height, width = block or weight.shape
                peaks = torch.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0]
                scales = peaks.repeat_interleave(height, 0).repeat_interleave(width, 1) / 448
                scales = scales[: len(weight), : weight.shape[1]]
                quantized[name] = (weight / scales).to(torch.float8_e4m3fn)
                quantized[name.removesuffix("weight") + suffix] = peaks / 448 if block else peaks.max() / 448
                tensors[name] = quantized[name].float() * scales

    oracle = load_oracle(shutil.copytree(rewrite(folder, round_weights), f"{folder}-floats"))
    rewrite(folder, lambda tensors: tensors.update(quantized))
    describe(folder, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block})
    return oracle


def describe(folder, config):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))


# As in the published model, kv_a_proj_with_mqa ends inside a block. Here others do too, and ranks divide blocks.
DEEPSEEK = V3 | {"q_lora_rank": 48, "kv_lora_rank": 32, "v_head_dim": 16, "moe_intermediate_size": 32}
DEEPSEEK |= {"num_experts_per_tok": 6}  # all that the chosen groups have


@pytest.mark.parametrize(("block", "suffix"), [([32, 32], "weight_scale_inv"), (None, "weight_scale")])
def test_deepseek_in_fp8(tmp_path, expanded, block, suffix):
    oracle = save_fp8(save_tiny(tmp_path / "model", "deepseek_v3", **DEEPSEEK), block, suffix)
    assert_parity(oracle, generate(tmp_path / "model", PROMPTS[:2], tensor_parallel_size=2))


def test_deepseek_drafts_with_its_fp8_head(tmp_path):
    folder = rewrite(save_tiny(tmp_path / "model", "deepseek_v3", **DEEPSEEK), add_good_head)
    oracle, params = save_fp8(folder, [32, 32]), SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    assert mean_error(oracle, generate(folder, PROMPTS[:2])) < PACKED_ERROR
    with LLM(folder, speculative_config={"method": "mtp", "num_speculative_tokens": 1}) as llm:
        llm.generate(PROMPTS[:2], params, use_tqdm=False)
        drafts = stats(llm).drafts
    assert sum(drafts.accepted) > 0.8 * drafts.tokens > 0


def test_fp8_as_transformers_reads_it(tmp_path, expanded):
    folder = save_tiny(tmp_path / "model")
    save_fp8(folder, [16, 32])

    def as_exponents(tensors):
        for name in [name for name in tensors if "mlp" in name and name.endswith("scale_inv")]:
            tensors[name] = (tensors[name].log2().ceil() + 127).byte()

    assert_parity(load_oracle(rewrite(folder, as_exponents)), generate(folder, PROMPTS[:2]))


def test_stacked_experts_in_mxfp4(tmp_path, expanded):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = save_tiny(tmp_path, "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=96)
    oracle, generator, stacks = load_oracle(folder), torch.Generator().manual_seed(0), {}
    for name, stack in oracle.named_parameters():
        if ".experts." in name:
            shape = *stack.shape[:2], stack.shape[2] // 32
            blocks = stacks[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=generator).byte()
            scales = stacks[f"{name}_scales"] = torch.randint(120, 124, shape, generator=generator).byte()
            stack.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT

    def swap(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            del tensors[name]
        tensors |= stacks

    describe(
        rewrite(folder, swap),
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
    )
    assert_parity(oracle, generate(folder, PROMPTS[:2], tensor_parallel_size=2))


def packed_layers(llm):
    found = {}
    for name, module in model_of(llm).named_modules():
        weight = getattr(module, "weight", None)
        if isinstance(matrix := getattr(weight, "down", weight), PackedMatrix):
            found[name.removeprefix(f"{LAYER}.")] = matrix.packing.bits
    return found


@pytest.mark.parametrize(
    ("name", "option", "attention"),
    [("awq", "awq_marlin", 4), ("modelopt-mixed", "modelopt_mixed", 8), ("modelslim-w4a8", "ascend", None)],
)
def test_weights_stay_packed_and_random_ones_are_planned_alike(name, option, attention):
    expected = {"mlp.experts": 4} | (
        {"self_attn.qkv_proj": attention, "self_attn.o_proj": attention} if attention else {}
    )
    for load_format in ("auto", "dummy"):
        with LLM(
            WRITTEN / name, skip_tokenizer_init=True, quantization=option, load_format=load_format
        ) as llm:
            assert packed_layers(llm) == expected


def test_a_quantized_output_head(edited):
    """The config ties it to the embedding, as a quantizer may leave it."""

    def add_head(tensors):
        for suffix in ("qweight", "qzeros", "scales"):
            tensors[f"lm_head.{suffix}"] = tensors[f"{LAYER}.self_attn.q_proj.{suffix}"]

    folder, untied = rewrite(edited("gptq", {"lm_head": True}), add_head), {"tie_word_embeddings": False}
    assert json.loads((folder / "config.json").read_text())["tie_word_embeddings"]
    for options in ({}, {"load_format": "dummy", "hf_overrides": untied}):
        with LLM(folder, skip_tokenizer_init=True, **options) as llm:
            assert packed_layers(llm)["lm_head"] == 4


@pytest.mark.parametrize(("option", "bits"), [("awq", 4), ("gptq", 4), ("fp8", 8), ("modelopt", 4)])
def test_the_option_chooses_the_layout_of_random_weights(tiny_model, option, bits):
    with LLM(tiny_model, quantization=option, load_format="dummy") as llm:
        layers = packed_layers(llm)
    assert list(layers.values()) == [bits] * 8
    with pytest.raises(ConfigError, match="is not quantized"):
        LLM(tiny_model, quantization=option)


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("awq", {"version": "GEMV"}, "AWQ in the 'GEMV' layout"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"bits": 8}, "AWQ of 8 bits"),
        ("awq", {"group_size": 0}, "group_size is 0"),
        ("awq", {"bits": "4"}, "bits is '4'"),
        ("awq", {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("awq", {"quant_method": None, "quant_algo": "W4A8_AWQ"}, "ModelOpt's W4A8_AWQ"),
        ("awq", {"quant_method": "fp8", "fmt": "e5m2"}, "fmt is 'e5m2'"),
        ("awq", {"quant_method": "fp8", "weight_block_size": [0, 128]}, "height is 0"),
        ("awq", {"quant_method": "fp8", "weight_block_size": 128}, "malformed"),
        ("gptq", {"checkpoint_format": "marlin"}, "GPTQ in the 'marlin' format"),
        ("gptq", {"adapter": {"name": "lora"}}, "GPTQ and adapter"),
        ("gptq", {"pack_dtype": "int16"}, "packed in int16"),
        ("gptq", {"dynamic": {"+:.*q_proj": {"bits": 5}}}, "GPTQ of 5 bits"),
        ("gptq", {"dynamic": {"-:(": {}}}, "malformed"),
        ("gptq", {"bits": 3}, "asymmetric 3-bit"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
        ("modelopt-nvfp4", {"group_size": 32}, "NVFP4 in groups of 32"),
        ("modelopt-mixed", {"quantized_layers": {"lm_head": {"quant_algo": "W4A16_AWQ"}}}, "W4A16_AWQ"),
        ("modelslim-w4a8", {"version": None}, "in the layout of version None"),
        (
            "modelslim-w4a8",
            {f"{LAYER}.mlp.experts.0.up_proj.weight_scale_second": "W4A8_DYNAMIC"},
            "in groups",
        ),
    ],
    ids=str,
)
def test_other_variants_are_refused_by_name_from_the_config(edited, name, settings, named):
    with pytest.raises(ModelError, match=named):
        load_model_config(ModelSource(edited(name, settings)))


@pytest.mark.parametrize(
    ("name", "settings", "tensor", "change", "message"),
    [
        ("gptq", {"sym": True}, "qzeros", torch.clone, "zero points off the middle"),
        ("gptq", {"group_size": 16}, "qzeros", torch.clone, "but the config implies"),
        ("gptq", {}, "scales", torch.Tensor.int, "not as floats"),
        ("gptq-v2-desc-act", {"desc_act": False}, "g_idx", torch.clone, "reorders the inputs"),
        ("gptq-v2-desc-act", {}, "g_idx", torch.zeros_like, "does not make groups of 32"),
        ("ct-w4a16", {}, "weight_zero_point", lambda _: torch.ones(8, 2), "described as symmetric"),
        ("ct-w4a16", {}, "weight_scale", torch.t, "but the config implies"),
        ("ct-nvfp4", {}, "weight_scale", lambda scales: scales.view(torch.uint8), "not as float8_e4m3fn"),
        ("ct-nvfp4", {}, "weight_global_scale", torch.zeros_like, "NaN or infinity"),
        ("ct-mxfp4", {}, "weight_scale", lambda scales: scales | 255, "NaN or infinity"),
        ("modelopt-nvfp4", {}, "pre_quant_scale", lambda _: torch.ones(64), "unexpected tensors"),
    ],
)
def test_tensors_that_contradict_their_config(edited, name, settings, tensor, change, message):
    with pytest.raises(ModelError, match=message):
        LLM(edited(name, settings, {f"self_attn.q_proj.{tensor}": change}), skip_tokenizer_init=True)


def test_fp8_weights_without_their_description():
    with pytest.raises(ModelError, match="stored as F8_E4M3, but nothing"):
        LLM(WRITTEN / "ct-fp8-tensor", skip_tokenizer_init=True, hf_overrides={"quantization_config": None})


def test_check_names_the_format(capsys):
    found = verdict(capsys, WRITTEN / "modelopt-mixed", "--skip-tokenizer-init")
    assert (found["weight_format"], found["problems"]) == ("FP8, NVFP4 (modelopt) and float32", [])


def test_activation_order_on_two_ranks(caplog):
    assert error_of(WRITTEN / "gptq-v2-desc-act", tensor_parallel_size=2) < PACKED_ERROR
    assert "expanded to float32: desc_act" in caplog.text


@pytest.mark.heavy
@pytest.mark.skipif(not SAMPLES.exists(), reason="needs the published configs")
@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [
        ("deepseek-ai--DeepSeek-R1", 695),
        ("nvidia--DeepSeek-V3.1-NVFP4", 437),
        ("Qwen--Qwen3-30B-A3B-FP8", 32),
        ("Qwen--Qwen3-32B-FP8-Static-PerTensor", 34.3),
    ],
)
def test_check_plans_published_models(capsys, name, gigabytes):
    found = verdict(capsys, SAMPLES / name, "--skip-tokenizer-init")
    assert found["weight_bytes"] == pytest.approx(gigabytes * 1e9, rel=0.02)
