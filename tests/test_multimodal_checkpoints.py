"""The language model of a checkpoint whose tower Jumar lacks, against transformers running the whole on text."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from jumar import LLM, ModelError, RequestError
from jumar.loading.model_config import load_model_config
from jumar.quantization import format_of
from jumar.quantization.shards import Shard
from tests.support.architectures import EXPERTS, PROMPTS, QUICK, SCORED, WINDOWS, save
from tests.support.checkpoints import write_folder
from tests.support.deepseek import V3, rewrite
from tests.support.gemma import GEMMA4
from tests.support.parity import assert_parity, load_oracle
from tests.support.recurrent import CONV

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CLIP = VISION | {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14}
SIGLIP = CLIP | {"model_type": "siglip_vision_model"}
LLAMA4 = EXPERTS | {"intermediate_size_mlp": 64, "no_rope_layers": [1, 0]}
heavy = pytest.mark.heavy


def save_wrapped(folder, kind, text_type, vision, text=(), original_format=True):
    """Returns transformers' whole model, around one of `save`'s."""
    inner = load_oracle(save(folder, text_type, **dict(text)))
    tied = inner.config.tie_word_embeddings
    config = AutoConfig.for_model(
        kind, text_config=inner.config.to_dict(), vision_config=dict(vision), tie_word_embeddings=tied
    )
    model = AutoModelForImageTextToText.from_config(config).eval()
    decoder = model.get_decoder()
    getattr(decoder, "model", decoder).load_state_dict(inner.model.state_dict())
    model.get_output_embeddings().load_state_dict(inner.lm_head.state_dict())
    model.save_pretrained(folder, save_original_format=original_format)
    return model


@pytest.mark.parametrize(
    ("kind", "text_type", "vision", "text", "original_format"),
    [
        ("llava", "llama", CLIP, {}, True),
        ("mistral3", "mistral", VISION | {"head_dim": 8}, {"tie_word_embeddings": True}, False),
        ("llava", "olmo2", CLIP, {}, True),  # through transformers
        pytest.param("llava", "granite", CLIP, {"logits_scaling": 4.0}, True, marks=heavy),
        pytest.param("llava_next", "mistral", CLIP, {"sliding_window": 21}, True, marks=heavy),
        pytest.param("llava_onevision", "qwen2", SIGLIP, {}, True, marks=heavy),
        pytest.param("internvl", "qwen3", VISION, {}, True, marks=heavy),
        pytest.param("idefics3", "llama", VISION, {}, True, marks=heavy),
        pytest.param("smolvlm", "llama", VISION, {}, True, marks=heavy),
        pytest.param("lfm2_vl", "lfm2", VISION, CONV, True, marks=heavy),
        pytest.param("llama4", "llama4_text", VISION, LLAMA4, True, marks=heavy),
        ("gemma4", "gemma4_text", VISION, GEMMA4 | {"use_bidirectional_attention": "vision"}, True),
        pytest.param("gemma4_unified", "gemma4_unified_text", {}, WINDOWS, True, marks=heavy),
        pytest.param("kimi_k25", "deepseek_v3", VISION, V3, True, marks=heavy),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_runs_and_images_are_refused(tmp_path, kind, text_type, vision, text, original_format):
    oracle = save_wrapped(tmp_path, kind, text_type, vision, text, original_format)
    assert any("vision" in name for name in load_file(tmp_path / "model.safetensors"))
    with LLM(tmp_path, **QUICK) as llm:
        assert_parity(oracle, llm.generate(PROMPTS, SCORED, use_tqdm=False))
        with pytest.raises(RequestError, match=f"lacks the towers of {kind}"):
            llm.generate({"prompt": "a", "multi_modal_data": {"image": torch.zeros(3, 8, 8)}})


def test_an_unknown_part_is_still_unexpected(tmp_path):
    save_wrapped(tmp_path, "llava", "llama", CLIP)
    rewrite(tmp_path, lambda tensors: tensors.update({"text_adapter.weight": torch.ones(2)}))
    with pytest.raises(ModelError, match="unexpected tensors: text_adapter"):
        LLM(tmp_path, **QUICK)


@pytest.mark.parametrize(
    ("kind", "text_type"),
    [
        ("llava", "llama"),
        ("llava", "qwen2"),
        ("mistral3", "mistral"),
        ("gemma3", "gemma3_text"),
        ("gemma4", "gemma4_text"),
    ],
)
def test_omitted_sizes_are_transformers_defaults(tmp_path, kind, text_type):
    config = {"model_type": kind, "text_config": {"model_type": text_type}}
    found = load_model_config(write_folder(tmp_path, {"config.json": config})).hf
    expected = json.loads(AutoConfig.for_model(text_type).to_json_string(use_diff=False))
    sizes = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads max_position_embeddings"
    assert {key: found[key] for key in sizes.split()} == {key: expected[key] for key in sizes.split()}


def test_both_levels_end_tokens_count(tmp_path):
    config = {"model_type": "llava", "eos_token_id": [1, 106], "text_config": {"eos_token_id": 2}}
    assert load_model_config(write_folder(tmp_path, {"config.json": config})).eos_token_ids == (1, 106, 2)


@pytest.mark.parametrize(
    "prefix", ["model", "model.language_model", "language_model.model", "language_model"]
)
def test_a_quantizer_may_use_any_name_for_a_layer(tmp_path, prefix):
    ignored = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": [f"{prefix}.layers.0.mlp*"]}
    config = {"model_type": "llava", "text_config": {}, "quantization_config": ignored}
    format = format_of(load_model_config(write_folder(tmp_path, {"config.json": config})).quantization)
    shards = [Shard(f"model.layers.{index}.mlp.up_proj", "", (64, 64), range(64)) for index in (0, 1)]
    assert [format.packing(shard, None) is None for shard in shards] == [True, False]
