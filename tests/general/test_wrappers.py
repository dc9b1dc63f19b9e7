"""Wrappers that only transformers knows, against its whole model on text."""

import json
from importlib import metadata

import pytest
import torch
import transformers
from transformers.models.vipllava import modeling_vipllava

from jumar import LLM, ConfigError, ModelError, RequestError
from jumar.loading.multimodal import WRAPPERS
from tests.support.architectures import PROMPTS, QUICK, SCORED, run
from tests.support.cli import verdict
from tests.support.deepseek import rewrite
from tests.support.parity import (
    MEAN_ERROR,
    MEAN_ERROR_IN_FP32,
    assert_parity,
    assert_small,
    in_fp32,
    logprob_errors,
)
from tests.support.wrappers import save_wrapper, tiny_config, wrapper_classes

heavy = pytest.mark.heavy

NEEDS_MEDIA = (
    "blip blip-2 idefics instructblip instructblipvideo kosmos-2 kyutai_speech_to_text voxtral_realtime"
)
REASONS = {
    "fails on text alone": NEEDS_MEDIA,
    "encoder-decoder": "florence2 pix2struct pp_formulanet t5gemma2 udop",
    "sparse attention indexer": "dots3_note glm5_next hy_v4_vl mistral_large4",
    "the option indices": "qwen4 qwen4_moe",
    "Mamba-2": "nemo_speechlm nemotron_h_omni",
    "bias by position": "inkling2 inkling2_loop inkling_mm_model",
    "depends on more than its embedding": "kosmos-2.5 lfm3_vl",
    "attention interface": "git",
    "mask of its own": "diffusion_gemma",
    "KV cache of their own kind": "unlimited_ocr",
    "both directions within a prompt": "paligemma",
    "form of a language model": "pi0 pi05",
}
REFUSED = {kind: reason for reason, kinds in REASONS.items() for kind in kinds.split()}
WITHOUT_DEFAULTS = {"qwen4_exp", "vision-encoder-decoder"}
RUNNING = sorted(wrapper_classes().keys() - {*REFUSED, *WITHOUT_DEFAULTS, *WRAPPERS})


def quick_if(kinds, *quick):
    return [pytest.param(kind, marks=() if kind in quick else heavy) for kind in kinds]


def describe(folder, config):
    config.architectures = [wrapper_classes()[config.model_type]]
    config.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("kind", quick_if(RUNNING, "glm4v", "voxtral"))
def test_text_runs_and_images_are_refused(tmp_path, kind):
    oracle = save_wrapper(tmp_path, kind)
    with LLM(tmp_path, max_model_len=128, **QUICK) as llm:
        assert_parity(oracle, llm.generate(PROMPTS, SCORED, use_tqdm=False))
        with pytest.raises(RequestError, match=r"lacks the towers of|takes only text"):
            llm.generate({"prompt": "a", "multi_modal_data": {"image": torch.zeros(3, 8, 8)}})


@pytest.mark.parametrize("kind", quick_if(REFUSED, "paligemma", "unlimited_ocr", "blip"))
def test_what_cannot_run_is_refused_without_weights(tmp_path, kind):
    is_built = kind in ("diffusion_gemma", "qwen4", "qwen4_moe", "unlimited_ocr")
    config = tiny_config(kind) if is_built else transformers.AutoConfig.for_model(kind)
    with pytest.raises(ModelError, match=REFUSED[kind]):
        LLM(describe(tmp_path, config), skip_tokenizer_init=True)


def test_a_prefix_shows_whatever_the_config_says(tmp_path):
    describe(tmp_path, tiny_config("paligemma", use_bidirectional_attention=False))
    with pytest.raises(ModelError, match="through transformers: it attends in both directions"):
        LLM(tmp_path, skip_tokenizer_init=True)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A wrapper that is just a Llama on text, and its folder."""
    folder = tmp_path_factory.mktemp("plain")
    return save_wrapper(folder, "vipllava"), folder


@heavy
def test_a_plain_wrapper_has_all_that_its_language_models_class_has(plain):
    oracle, folder = plain
    assert_parity(oracle, run(folder, model_impl="jumar", tensor_parallel_size=2)[0])


def halved_logits(output):
    output.logits = output.logits / 2


def shifted_states(output):
    output.last_hidden_state = output.last_hidden_state + 0.1


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("VipLlavaForConditionalGeneration", halved_logits),
        pytest.param("VipLlavaModel", shifted_states, marks=heavy),
    ],
)
def test_a_wrapper_that_changes_its_language_model_runs_whole(plain, monkeypatch, name, change):
    oracle, folder = plain
    forward = getattr(modeling_vipllava, name).forward

    def changed(*args, **kwargs):
        change(output := forward(*args, **kwargs))
        return output

    monkeypatch.setattr(getattr(modeling_vipllava, name), "forward", changed)
    assert_parity(oracle, run(folder, enforce_eager=True)[0])
    with pytest.raises(ModelError, match="is not supported"):
        LLM(folder, model_impl="jumar")


@heavy
def test_a_wrappers_own_mask_counts_beyond_the_probes_tokens(plain, monkeypatch):
    oracle, folder = plain
    forward = modeling_vipllava.VipLlavaModel.forward

    def windowed(self, input_ids=None, inputs_embeds=None, attention_mask=None, **inputs):
        config = self.config.text_config
        monkeypatch.setattr(config, "sliding_window", 21, raising=False)
        if inputs_embeds is None:
            inputs_embeds = self.get_input_embeddings()(input_ids)
        mask = transformers.masking_utils.create_sliding_window_causal_mask(config, inputs_embeds, None, None)
        return forward(self, inputs_embeds=inputs_embeds, attention_mask=mask, **inputs)

    monkeypatch.setattr(modeling_vipllava.VipLlavaModel, "forward", windowed)
    assert_parity(oracle, run(folder, enforce_eager=True)[0])


@heavy
@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
class TestOnEitherPath:
    def test_an_unknown_part_is_still_unexpected(self, tmp_path, model_impl):
        save_wrapper(tmp_path, "vipllava")
        rewrite(tmp_path, lambda tensors: tensors.update({"text_adapter.weight": torch.ones(2)}))
        with pytest.raises(ModelError, match="unexpected tensors: text_adapter"):
            LLM(tmp_path, model_impl=model_impl)

    def test_names_as_in_memory_and_a_head_that_is_wrongly_tied(self, tmp_path, model_impl):
        oracle = save_wrapper(tmp_path, "vipllava")
        oracle.config.tie_word_embeddings = True
        oracle.save_pretrained(tmp_path, save_original_format=False)
        rewrite(tmp_path, lambda tensors: tensors.update({"lm_head.weight": oracle.lm_head.weight.data}))
        assert_parity(oracle, run(tmp_path, model_impl=model_impl, enforce_eager=True)[0])

    def test_overrides_reach_the_language_model(self, tmp_path, plain, model_impl):
        oracle, folder = save_wrapper(tmp_path, "vipllava", rms_norm_eps=0.1), plain[1]
        overrides = {"text_config": {"rms_norm_eps": 0.1}}
        assert_parity(
            oracle, run(folder, model_impl=model_impl, enforce_eager=True, hf_overrides=overrides)[0]
        )
        with pytest.raises(ConfigError, match="nothing reads rms_norm_epsilon"):
            LLM(folder, model_impl=model_impl, hf_overrides={"rms_norm_epsilon": 0.1})

    def test_embedding(self, plain, model_impl):
        oracle, folder = plain
        with LLM(folder, model_impl=model_impl, task="embed", enforce_eager=True) as llm:
            found = llm.embed([{"prompt_token_ids": PROMPTS[1]}], use_tqdm=False)[0].outputs.embedding
        last = oracle.model(torch.tensor(PROMPTS[1:2])).last_hidden_state[0, -1]
        assert found == pytest.approx((last / last.norm()).tolist(), abs=1e-5)


@pytest.mark.parametrize("kind", ["vipllava", "qwen2_5_omni"])
def test_without_transformers_the_remedy_is_named(tmp_path, monkeypatch, kind):
    describe(tmp_path, transformers.AutoConfig.for_model(kind))
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: real("absent" if name == "transformers" else name))
    with pytest.raises(ModelError, match=r"not installed.*pip install '\.\[transformers\]'"):
        LLM(tmp_path, skip_tokenizer_init=True)


@heavy
@pytest.mark.parametrize("kind", ["mllama", "glm4v"])
def test_check_shrinks_a_whole_wrapper(tmp_path, capsys, kind):
    changes = {"cross_attention_layers": [2]} if kind == "mllama" else {}
    assert verdict(capsys, describe(tmp_path, tiny_config(kind, **changes)))["graphs"]["verified"]


def test_a_config_that_transformers_rejects(tmp_path):
    config = {"model_type": "vipllava", "text_config": {"hidden_size": "wide"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(
        ModelError, match=r"transformers cannot read .* as a config of vipllava: .*hidden_size"
    ):
        LLM(tmp_path, skip_tokenizer_init=True)


@heavy
@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
def test_smolvlm(model_impl):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with LLM(name, model_impl=model_impl, max_model_len=256, **QUICK | in_fp32()) as llm:
        outputs = llm.chat(messages, SCORED, use_tqdm=False)
    assert outputs[0].prompt.endswith("User: What is the capital of France?<end_of_utterance>\nAssistant:")
    # At the prompt's second token, transformers itself moves by 0.0004 with the order of its sums.
    assert_parity(oracle, outputs, MEAN_ERROR)
    assert_small(logprob_errors(oracle, outputs, prompts=False), MEAN_ERROR_IN_FP32)
