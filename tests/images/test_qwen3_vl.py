"""What Qwen3-VL adds: deepstack, learned positions, interleaved M-RoPE and transposed experts."""

from pathlib import Path

import pytest
import torch

from jumar import LLM, ConfigError, ModelError, RequestError
from jumar.config.options import EngineOptions
from jumar.executor.spec import make_spec
from jumar.executor.startup import load_chosen_config, model_source
from jumar.frontend.images.pictures import Picture
from jumar.loading.image_config import with_images
from tests.support.cli import verdict
from tests.support.engine import engine_of
from tests.support.images import (
    MARKER,
    PROMPTS,
    SCORED,
    Oracle,
    asking,
    copy_with,
    data_url,
    generate,
    noise,
    prompt,
    save_vl,
    saved,
)
from tests.support.packed import expand_on_all_ranks

SAMPLES = Path(__file__).parents[3] / "shared/samples"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the published configs and templates")
# One row and one column of tokens, which are wider than the grid of positions along their other side.
ODD = [*PROMPTS, prompt("# or #", noise(700, 33, 4), noise(31, 333, 5))]
STACKS = ("experts.gate_up_proj", "experts.down_proj")


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_vl(tmp_path_factory.mktemp("dense"), "qwen3_vl", tied=True)


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    return save_vl(tmp_path_factory.mktemp("sparse"), "qwen3_vl_moe")


def spec_of(folder, **settings):
    options = EngineOptions(str(folder), **settings)
    source = model_source(options)
    return make_spec(options, with_images(load_chosen_config(options, source), source, options))


def as_published(tensors):
    return {name: t.mT.contiguous() if name.endswith(STACKS) else t for name, t in tensors.items()}


def test_deepstack_is_native_in_the_graphs(dense, monkeypatch):
    monkeypatch.setattr("jumar.layers.vision.ROWS_AT_ONCE", 25)
    with LLM(dense, max_num_batched_tokens=24) as llm:
        Oracle(dense).assert_parity(ODD, llm.generate(ODD, SCORED, use_tqdm=False))
        report = llm.graph_report()
        with pytest.raises(RequestError, match="video is not supported"):
            llm.generate("<|vision_start|><|video_pad|><|vision_end|>")
    assert (report["mode"], report["verified"], report["hazards"]) == ("FULL", True, [])
    assert report["steps"]["eager"] == 0


@pytest.mark.parametrize("model_type", ["qwen3_5", pytest.param("qwen3_5_moe", marks=pytest.mark.heavy)])
def test_qwen3_5_has_the_same_tower(tmp_path, model_type):
    outputs = generate(save_vl(tmp_path, model_type), ODD, max_num_batched_tokens=24)
    Oracle(tmp_path).assert_parity(ODD, outputs)


@pytest.mark.parametrize("layout", [pytest.param(dict, marks=pytest.mark.heavy), as_published])
def test_experts_lie_either_way(sparse, tmp_path, layout, caplog):
    oracle = Oracle(sparse)
    copy_with(sparse, tmp_path, tensors=lambda _: layout(oracle.model.state_dict()))
    oracle.assert_parity(ODD, generate(tmp_path, ODD))
    assert "tie_word_embeddings" not in caplog.text


def test_what_a_config_leaves_out_is_as_in_transformers(dense, tmp_path):
    def without_rope(config):
        del config["text_config"]["rope_parameters"], config["vision_config"]["rope_parameters"]
        del config["vision_config"]["patch_size"], config["vision_config"]["hidden_act"]
        return config

    copy_with(dense, tmp_path, without_rope)
    Oracle(tmp_path).assert_parity(PROMPTS[:1], generate(tmp_path, PROMPTS[:1]))


@pytest.mark.parametrize(
    "change",
    [
        {"deepstack_visual_indexes": [2, 0]},
        {"deepstack_visual_indexes": [1, 1]},
        {"deepstack_visual_indexes": [3]},
        {"deepstack_visual_indexes": "all"},
        {"deepstack_visual_indexes": [0, 1, 2, 3, 4], "depth": 5},
        {"num_position_embeddings": 50},
        {"hidden_act": "relu"},
    ],
)
def test_a_tower_that_cannot_run_is_refused(dense, change):
    with pytest.raises(ModelError, match=f"{next(iter(change))} in .* must be"):
        LLM(dense, hf_overrides={"vision_config": change})


def test_the_first_stage_holds_all_deepstack_layers(dense, monkeypatch):
    def counts(stages, **options):
        return [len(s.layers) for s in spec_of(dense, pipeline_parallel_size=stages, **options).stages]

    assert counts(3) == [2, 1, 1]
    assert counts(4, limit_mm_per_prompt={"image": 0}) == [1, 1, 1, 1]
    with pytest.raises(ConfigError, match="feeds the first 2 layers"):
        counts(4)
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "1,3")
    with pytest.raises(ConfigError, match="feeds the first 2 layers"):
        counts(2)


def in_fp8(weight):
    """Blocks of 16 by 16, as Qwen stores those of 128. The last is what the codes and scales stand for."""
    scales = torch.max_pool2d(weight.abs().view(-1, *weight.shape[-2:]), 16) / 448
    scales = scales.view(*weight.shape[:-2], *scales.shape[1:])
    spread = scales.repeat_interleave(16, -2).repeat_interleave(16, -1)
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"": codes, "_scale_inv": scales}, codes.float() * spread


def in_awq(weight):
    """Groups of 16, with random zero points."""

    def words(codes):
        return (codes.T.unflatten(1, (-1, 8)) << 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])).sum(-1).int()

    groups = weight.unflatten(1, (-1, 16))
    scales = (groups.abs().amax(-1, True) / 7).half()
    zeros = torch.randint(7, 9, scales.shape, generator=torch.Generator().manual_seed(0))
    codes = ((groups / scales).round().long() + zeros).clamp(0, 15)
    stored = {"qweight": words(codes.flatten(1)), "qzeros": words(zeros[..., 0]), "scales": scales[..., 0].T}
    return stored, ((codes - zeros) * scales.float()).flatten(1)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.heavy)])
@pytest.mark.parametrize("method", ["fp8", "awq"])
def test_a_quantized_language_model_beside_a_float_tower(
    dense, sparse, forked_ranks, tmp_path, monkeypatch, method, ranks
):
    folder = sparse if method == "fp8" else dense
    oracle, tensors = Oracle(folder), {}
    for name, weight in oracle.model.state_dict().items():
        weight = weight.mT if name.endswith(STACKS) else weight
        if not ("language_model" in name and "_proj" in name):
            tensors[name] = weight.clone()
            continue
        stored, rounded = (in_fp8 if method == "fp8" else in_awq)(weight.contiguous())
        stem = name if method == "fp8" else name.removesuffix("weight")
        tensors |= {stem + suffix: values.contiguous() for suffix, values in stored.items()}
        weight.copy_(rounded)
    settings = {
        "fp8": {"weight_block_size": [16, 16], "ignored_layers": ["lm_head", "model.visual.merger"]},
        "awq": {"bits": 4, "group_size": 16, "version": "gemm", "modules_to_not_convert": ["visual"]},
    }
    described = {"quantization_config": {"quant_method": method, **settings[method]}}
    copy_with(folder, tmp_path, lambda config: config | described, lambda _: tensors)
    expand_on_all_ranks(monkeypatch)
    oracle.assert_parity(PROMPTS, generate(tmp_path, tensor_parallel_size=ranks))


def test_without_a_processors_file_images_are_read_as_by_the_published_models(dense, tmp_path):
    (copy_with(dense, tmp_path) / "preprocessor_config.json").unlink()
    images = spec_of(tmp_path).model.images
    assert (images.gain, images.offset) == ((pytest.approx(2 / 255),) * 3, (-1,) * 3)
    assert Picture(noise(9, 9), images, images.pixels).tokens == 64


@needs_samples
@pytest.mark.parametrize("template", ["trl-qwen3_vl", "Qwen3.5-4B"])
def test_published_templates_write_one_marker_an_image(dense, template):
    messages = asking(data_url(saved(noise(64, 64))), data_url(saved(noise(96, 64))))
    text = (SAMPLES / f"templates/{template}.jinja").read_text()
    with LLM(dense, enforce_eager=True) as llm:
        encoded = engine_of(llm).inputs.encode_chat(messages, chat_template=text)
    assert f"user\n{MARKER}{MARKER}What is it?<|im_end|>" in encoded.text
    assert [(image.rows, image.columns) for image in encoded.images] == [(2, 2), (2, 3)]


@needs_samples
@pytest.mark.heavy
@pytest.mark.parametrize("name", ["Qwen3-VL-2B-Instruct", "Qwen3-VL-30B-A3B-Instruct", "Qwen3.5-27B"])
def test_check_counts_the_published_towers(capsys, name):
    from transformers import AutoConfig, AutoModel

    folder = SAMPLES / f"configs/Qwen--{name}"
    with torch.device("meta"):
        tower = AutoModel.from_config(AutoConfig.from_pretrained(folder).vision_config)
    found, without = (verdict(capsys, folder, "--limit-mm-per-prompt", f"image={n}") for n in (1, 0))
    assert found["graphs"]["verified"]
    assert found["weight_bytes"] - without["weight_bytes"] == pytest.approx(2 * tower.num_parameters(), 0.02)
