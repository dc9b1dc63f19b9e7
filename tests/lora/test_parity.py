"""Adapters that PEFT has written, against PEFT, each in one batch with its base."""

import pytest
import torch

from jumar import LLM, ConfigError, RequestError
from tests.support import architectures, deepseek, encoders, gemma, gguf_files, images, recurrent
from tests.support.architectures import PROMPTS
from tests.support.checkpoints import SMOLLM, save_tiny
from tests.support.lora import LORA, assert_matches_peft, beside_the_base, linear_layers, save_adapter
from tests.support.parallel import on
from tests.support.parity import MEAN_ERROR, ODD, assert_parity, load_oracle, mean_error

pytestmark = pytest.mark.usefixtures("serial_oracle")

heavy = pytest.mark.heavy
QUANTIZED_ERROR = 0.01
PATTERNS = {
    "rank_pattern": {r"layers\.1\..*v_proj": 2, "v_proj": 9, "proj": 1},
    "alpha_pattern": {r"^model\.layers\.0\.mlp\.up_proj": 11, "up_proj": 1.5},
}
FAMILIES = {
    "llama odd": lambda folder: save_tiny(folder, "llama", **ODD, attention_bias=True, mlp_bias=True),
    "qwen3 moe": lambda folder: save_tiny(folder, "qwen3_moe", **architectures.EXPERTS),
    "qwen3.5": recurrent.save,
    "qwen3-next": lambda folder: recurrent.save(folder, "qwen3-next"),
    "lfm2": lambda folder: recurrent.save(folder, "lfm2"),
    "gemma 3": gemma.save,
    "gemma 4": lambda folder: gemma.save(folder, "gemma 4 edge"),
    "gpt-oss": lambda folder: gemma.save(folder, "gpt-oss"),
    "deepseek": lambda folder: deepseek.save(folder, "v3 yarn"),
    "phi3, through transformers": lambda folder: architectures.save(folder, "phi3"),
}
QUICK_FAMILIES = "llama odd", "qwen3.5", "phi3, through transformers"


@pytest.mark.parametrize(
    "settings",
    [{"use_rslora": True, "dtype": torch.float16}, PATTERNS | {"dtype": torch.bfloat16}],
    ids=["rslora", "patterns"],
)
def test_scales_and_stored_types(tiny_model, base, tmp_path, settings):
    assert_matches_peft(tiny_model, base, *save_adapter(tmp_path, base, **settings))


def family(tmp_path, name):
    base = gemma.load_eager(folder := FAMILIES[name](tmp_path / "base"))
    # PEFT takes some MLPs' names for those of routed experts.
    but = ["kv_b_proj", *["mlp"] * (name in ("deepseek", "qwen3-next"))]
    return folder, base, *save_adapter(tmp_path / "lora", base, target_modules=linear_layers(base, but))


@pytest.mark.parametrize(
    "name", [n if n in QUICK_FAMILIES else pytest.param(n, marks=heavy) for n in FAMILIES]
)
def test_each_family(tmp_path, name):
    assert_matches_peft(*family(tmp_path, name))


@pytest.mark.parametrize(
    "layout", [on(4), on(2) | {"pipeline_parallel_size": 2}], ids=["4 ranks, 2 KV heads", "2 stages of 2"]
)
def test_ranks_and_stages(tiny_model, base, adapters, forked_ranks, layout):
    assert_matches_peft(tiny_model, base, *adapters[0], **layout)


@heavy
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next", "lfm2", "deepseek"])
def test_layers_of_which_a_rank_takes_several_runs(tmp_path, forked_ranks, name):
    assert_matches_peft(*family(tmp_path, name), **on(2))


def test_a_quantized_gguf_base_whose_queries_and_keys_are_permuted(tmp_path):
    base, path = load_oracle(save_tiny(tmp_path / "base", "llama")), tmp_path / "model.gguf"
    gguf_files.write(path, base, "Q4_0")
    gguf_files.load_dequantized(base, path)
    adapter = save_adapter(tmp_path / "lora", base)
    assert_matches_peft(path, base, *adapter, QUANTIZED_ERROR, skip_tokenizer_init=True)


def test_a_gguf_base_refuses_adapters_for_heads_in_another_order(tmp_path):
    base = load_oracle(folder := recurrent.save(tmp_path / "base"))
    request, _ = save_adapter(tmp_path / "lora", base)
    with (
        LLM(folder, **LORA, hf_overrides={"linear_tiled_heads": True}) as llm,
        pytest.raises(RequestError, match=r"changes model\.layers\.0\.linear_attn\."),
    ):
        beside_the_base(llm, request)


def test_bfloat16(tiny_model, base, tmp_path):
    assert_matches_peft(
        tiny_model, base, *save_adapter(tmp_path, base, lora_alpha=8), MEAN_ERROR, dtype="bfloat16"
    )


def test_on_int8_an_adapter_has_about_the_error_of_its_base(tiny_model, base, adapters):
    request, adapted = adapters[0]
    with LLM(tiny_model, **LORA, quantization="int8") as llm:
        with_it, without = beside_the_base(llm, request)
    assert mean_error(adapted, with_it) < 1.5 * mean_error(base, without) < mean_error(base, with_it) / 3


def test_one_trained_in_a_multimodal_wrapper_or_on_its_text_class(tmp_path):
    from transformers import AutoModelForImageTextToText

    folder = images.save_vl(tmp_path / "base", "qwen3_vl")
    wrapper = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    inside, adapted = save_adapter(tmp_path / "a", wrapper, target_modules=["q_proj", "down_proj"])
    bare, _ = save_adapter(
        tmp_path / "b", wrapper.model.language_model, target_modules=["q_proj", "down_proj"]
    )
    with_tower, _ = save_adapter(tmp_path / "c", wrapper)
    with LLM(folder, **LORA) as llm:
        for request in inside, bare:
            assert_parity(adapted, beside_the_base(llm, request)[0])
        with pytest.raises(RequestError, match=r"changes model\.visual\."):
            beside_the_base(llm, with_tower)


def test_embeddings(tiny_model, base, tmp_path):
    request, adapted = save_adapter(tmp_path, base.model)
    with LLM(tiny_model, task="embed", **LORA) as llm:
        outputs = llm.encode([PROMPTS[1]] * 2, lora_request=[request, None], use_tqdm=False)
    for output, oracle in zip(outputs, (adapted, base.model), strict=True):
        with torch.no_grad():
            last = oracle(torch.tensor([PROMPTS[1]])).last_hidden_state[0, -1]
        torch.testing.assert_close(output.outputs.data, last / last.norm())


@pytest.mark.parametrize(
    ("kind", "layers"),
    [("bert", ["query", "value", "intermediate.dense"]), ("modernbert", ["Wqkv", "Wi", "Wo"])],
)
def test_an_encoder_that_was_trained_under_a_head(tmp_path, kind, layers):
    from transformers import AutoModelForMaskedLM

    base = AutoModelForMaskedLM.from_pretrained(
        folder := encoders.save_encoder(tmp_path / "base", kind, "ForMaskedLM")
    )
    request, adapted = save_adapter(tmp_path / "lora", base, target_modules=layers)
    with LLM(
        folder, task="embed", pooler_config={"pooling_type": "MEAN"}, enable_lora=True, **encoders.SIZES
    ) as llm:
        outputs = llm.encode([PROMPTS[1]] * 2, lora_request=[request, None], use_tqdm=False)
    for output, oracle in zip(outputs, (adapted.get_base_model(), base), strict=True):
        with torch.no_grad():
            mean = oracle.base_model(torch.tensor([PROMPTS[1]])).last_hidden_state[0].mean(0)
        torch.testing.assert_close(output.outputs.data, mean / mean.norm())
    assert (outputs[0].outputs.data - outputs[1].outputs.data).abs().max() > 1e-3


@heavy
def test_a_model_that_regroups_its_rows_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="enable_lora: this model runs through transformers"):
        LLM(architectures.save(tmp_path, "gpt_oss", **gemma.GPT_OSS), model_impl="transformers", **LORA)


@heavy
def test_published_weights(tmp_path):
    base = load_oracle(SMOLLM)
    adapter = save_adapter(tmp_path, base, r=16, lora_alpha=16)
    assert_matches_peft(SMOLLM, base, *adapter, dtype="float32")
    assert_matches_peft(SMOLLM, base, *adapter, MEAN_ERROR)
