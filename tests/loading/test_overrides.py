"""Each key of `hf_overrides` is read by something, or refused before the weights."""

import json
import re

import pytest
from transformers import AutoConfig

from jumar import LLM, ConfigError
from jumar.cli.main import parse
from jumar.config.options import EngineOptions
from jumar.executor.spec import make_spec
from jumar.executor.startup import load_chosen_config, model_source
from tests.support.checkpoints import TINY

YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024}
ARCHITECTURES = {
    "qwen3": "Qwen3ForCausalLM",
    "qwen2_vl": "Qwen2VLForConditionalGeneration",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "mistral": "MistralForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "gpt_neox": "GPTNeoXForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
}


def config_only(folder, kind):
    settings = {"num_hidden_layers": 4} if kind == "deepseek_v3" else {} if kind == "qwen2_vl" else TINY
    AutoConfig.for_model(kind, architectures=[ARCHITECTURES[kind]], **settings).save_pretrained(folder)
    return str(folder)


def accept(folder, kind, overrides, **options):
    impl = "transformers" if kind == "mistral" else "auto"
    chosen = EngineOptions(
        model=config_only(folder, kind), hf_overrides=overrides, model_impl=impl, **options
    )
    return make_spec(chosen, load_chosen_config(chosen, model_source(chosen))).model.hf


@pytest.mark.parametrize(
    ("kind", "overrides", "remedy"),
    [
        ("qwen3", {"num_hidden_layer": 1}, "did you mean num_hidden_layers?"),
        ("qwen3", {"rope_thetha": 1e6}, "did you mean rope_theta?"),
        ("qwen3", {"rope_scalling": YARN}, "did you mean rope_scaling?"),
        ("qwen3", {"quantisation_config": None}, "did you mean quantization_config?"),
        ("qwen3", {"rope_scaling": YARN | {"beta_fats": 8}}, "did you mean beta_fast?"),
        ("qwen3", {"factor": 2}, "did you mean rope_parameters.factor?"),
        ("qwen3", {"text_config": {"rms_norm_eps": 0.1}}, "did you mean rms_norm_eps?"),
        ("qwen3", {"attention_dropout": 0.5}, "nothing reads attention_dropout"),
        ("qwen3", {"bos_token_id": 3}, "leave that out"),
        ("qwen3", lambda config: config.update({"hiden_size": 8}), "did you mean hidden_size?"),
        ("qwen2_vl", {"vision_config": {"dept": 1}}, "did you mean depth?"),
        ("qwen2_vl", {"text_config": {"hiden_size": 8}}, "did you mean hidden_size?"),
        ("deepseek_v3", {"n_group_": 1}, "did you mean n_group?"),
        ("mistral", {"sliding_windw": 9}, "did you mean sliding_window?"),
        ("mistral", {"rope_scaling": YARN | {"beta_fats": 8}}, "did you mean beta_fast?"),
        ("gpt2", {"rope_theta": 1e6}, "nothing reads rope_parameters.rope_theta"),
        ("gpt2", {"sliding_window": 9}, "nothing reads sliding_window"),
    ],
)
def test_a_key_that_nothing_reads_is_refused(tmp_path, kind, overrides, remedy):
    with pytest.raises(ConfigError, match=re.escape(remedy)):
        accept(tmp_path, kind, overrides)


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("qwen3", {"rope_scaling": YARN | {"beta_fast": 8}, "rope_theta": 1e6, "torch_dtype": "float16"}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 9, "quantization_config": None}),
        ("qwen3", {"max_position_embeddings": 64, "eos_token_id": [1, 2], "attention_dropout": 0.0}),
        ("qwen2_vl", {"vision_config": {"depth": 1}, "text_config": {"num_hidden_layers": 1}}),
        ("deepseek_v3", {"n_group": 4, "topk_group": 2, "rope_scaling": YARN | {"mscale_all_dim": 0.7}}),
        ("mistral", {"sliding_window": 9, "rope_scaling": YARN | {"beta_fast": 8}, "rope_theta": 1e6}),
        ("gpt2", {"n_layer": 1, "scale_attn_weights": False}),
        ("gpt_neox", {"use_parallel_residual": False, "rope_parameters": {"partial_rotary_factor": 0.5}}),
        ("gemma3_text", {"layer_types": None, "sliding_window_pattern": 2}),
    ],
)
def test_keys_that_are_read_pass(tmp_path, kind, overrides):
    assert accept(tmp_path, kind, overrides) != accept(tmp_path, kind, None)


def test_the_keys_of_pooling_pass(tmp_path):
    overrides = {"is_matryoshka": True, "matryoshka_dimensions": [8]}
    assert accept(tmp_path, "qwen3", overrides, task="embed")["matryoshka_dimensions"] == [8]


def test_a_number_of_labels_beside_their_names(tmp_path):
    overrides = {"architectures": ["Qwen3ForSequenceClassification"], "id2label": dict(enumerate("abc"))}
    assert accept(tmp_path, "qwen3", overrides | {"num_labels": 3})["num_labels"] == 3
    with pytest.raises(ConfigError, match="nothing reads num_labels"):
        accept(tmp_path, "qwen3", overrides | {"num_labels": 4})


def test_the_engine_and_check_refuse_without_weights(tmp_path, capsys):
    folder, overrides = config_only(tmp_path, "qwen3"), {"rms_norm_epsilon": 0.1}
    with pytest.raises(ConfigError, match="did you mean rms_norm_eps"):
        LLM(folder, hf_overrides=overrides, skip_tokenizer_init=True)
    command, args = parse(["check", folder, "--hf-overrides", json.dumps(overrides)])
    with pytest.raises(SystemExit):
        command.run(args)
    assert "did you mean rms_norm_eps" in capsys.readouterr().out
