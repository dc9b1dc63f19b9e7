"""From the options and a model's small files to its task."""

import json
import subprocess
import sys

import pytest

from jumar import ConfigError, ModelError
from jumar.config.options import EngineOptions
from jumar.executor.startup import load_chosen_config, model_source
from tests.support.mock_hub import MODEL, MockHub
from tests.support.pooling import DENSE, sentence_files, write_json

CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 64,
}
MEAN = {"pooling_mode": "mean"}


@pytest.fixture
def choose(tmp_path):
    def choose(config=(), files=(), **options):
        write_json(tmp_path, {"config.json": CONFIG | {"seq_len": 64} | dict(config), **dict(files)})
        options = EngineOptions(model=str(tmp_path), **options)
        return load_chosen_config(options, model_source(options)).pooling

    return choose


def named(architecture, **config):
    return {"architectures": [architecture], **config}


@pytest.mark.parametrize(
    ("config", "options", "task"),
    [
        ({}, {}, None),
        ({}, {"runner": "generate", "convert": "none"}, None),
        ({}, {"task": "embedding"}, "embed"),
        ({}, {"runner": "pooling"}, "embed"),
        ({}, {"runner": "pooling", "convert": "reward"}, "reward"),
        (named("Qwen3Model"), {}, "embed"),
        (named("GPT2LMHeadModel", model_type="gpt2"), {}, None),
        (named("Qwen3ForSequenceClassification"), {"runner": "pooling"}, "classify"),
        (named("Qwen3ForSequenceClassification"), {"task": "embed"}, "embed"),
        (named("Qwen2ForRewardModel"), {}, "reward"),
    ],
)
def test_the_options_decide_and_then_the_architecture(choose, config, options, task):
    assert getattr(choose(config, **options), "task", None) == task


def test_a_process_reward_model_answers_at_qwens_step_token(choose):
    defaults = choose(named("Qwen2ForProcessRewardModel")).defaults
    assert (defaults.method, defaults.step_tag_id, defaults.probabilities) == ("STEP", 151651, True)


def test_pooler_config_wins_over_sentence_transformers_which_wins_over_the_defaults(choose):
    files = sentence_files({"pooling_mode_lasttoken": False, "pooling_mode_weightedmean_tokens": True})
    defaults = choose(files=files).defaults
    assert (defaults.method, defaults.normalize) == ("WEIGHTED_MEAN", False)
    defaults = choose(override_pooler_config={"seq_pooling_type": "LAST", "normalize": True}).defaults
    assert (defaults.method, defaults.normalize) == ("LAST", True)
    assert choose(task="generate") is None


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({}, {"task": "embed", "convert": "classify"}, "contradict"),
        ({}, {"task": "generate", "runner": "pooling"}, "contradict"),
        ({}, {"pooler_config": {"normalize": True}}, "the task is generate"),
        ({}, {"task": "embed", "pooler_config": {"pooling_typ": "MEAN"}}, "did you mean pooling_type"),
        ({}, {"task": "embed", "pooler_config": {"pooling_type": "SUM"}}, "one of LAST"),
        ({}, {"task": "reward", "pooler_config": {"dimensions": 3}}, "is for embeddings"),
        (
            {},
            {"task": "embed", "speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
            "generates no",
        ),
        ({"num_labels": 2}, {"task": "classify", "pooler_config": {"pooling_type": "ALL"}}, "task=reward"),
        ({"matryoshka_dimensions": [16]}, {"task": "embed", "pooler_config": {"dimensions": 8}}, "16 or 64"),
        ({"is_matryoshka": False}, {"task": "embed", "pooler_config": {"dimensions": 8}}, "must be 64"),
    ],
)
def test_options_that_do_not_fit(choose, config, options, message):
    with pytest.raises(ConfigError, match=message):
        choose(config, **options)


@pytest.mark.parametrize(
    ("config", "task", "message"),
    [
        (named("ElectraModel", model_type="electra"), "auto", r"\(ElectraModel\) is an encoder of a kind"),
        (named("T5EncoderModel"), "embed", "T5EncoderModel.* is an encoder of a kind"),
        ({"use_bidirectional_attention": "all"}, "embed", "only to Gemma 3"),
        ({}, "classify", "no classification head"),
    ],
)
def test_models_that_cannot_do_the_task(choose, config, task, message):
    with pytest.raises(ModelError, match=message):
        choose(config, task=task)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (sentence_files({"pooling_mode": ["mean", "max"]}), r"pools by \['mean', 'max'\]"),
        (sentence_files(MEAN, "LayerNorm"), "has the modules.*LayerNorm"),
        (sentence_files(MEAN, "Normalize", "Dense"), "Normalize last"),
        (sentence_files(MEAN, "Dense", activation_function="mine.Tanh"), "with 'mine.Tanh'"),
        (sentence_files(MEAN, "Dense", use_residual=True), "residual"),
        (sentence_files(MEAN, "Dense", in_features=32), "in_features as 64"),
        (sentence_files(MEAN, "Dense"), f"has no {DENSE}/model.safetensors"),
        ({"modules.json": [{"type": "Pooling", "path": "../elsewhere"}]}, "inside the model"),
        ({"modules.json": {}}, "JSON list"),
    ],
)
def test_modules_that_would_give_other_embeddings_are_refused(choose, files, message):
    with pytest.raises(ModelError, match=message):
        choose(files=files)


def test_modules_are_fetched_from_a_hub(tmp_path):

    files = {
        "config.json": CONFIG,
        **sentence_files(MEAN, "Dense", "Normalize"),
        f"{DENSE}/model.safetensors": 0,
    }
    script = (
        "from jumar.config.options import EngineOptions\n"
        "from jumar.executor.startup import load_chosen_config, model_source\n"
        f"options = EngineOptions(model={MODEL!r})\n"
        "pooling = load_chosen_config(options, model_source(options)).pooling\n"
        "print(pooling.defaults.method, pooling.out_features, pooling.head[0].file.read_text())"
    )
    hub = MockHub()
    try:
        hub.publish({name: json.dumps(content) for name, content in files.items()})
        # The hub's client reads its settings once, on import.
        environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
        printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    finally:
        hub.stop()
    assert printed.split() == ["MEAN", "24", "0"] and hub.files_requested == set(files)
