import pytest
import torch
from transformers import AutoConfig

from jumar.errors import ConfigError, ModelError
from jumar.loading.model_config import load_model_config
from tests.support.checkpoints import write_folder

BASE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 100,
    "max_position_embeddings": 4096,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VERSION_4 = {"torch_dtype": "bfloat16", "rope_theta": 5e5, "rope_scaling": YARN}
VERSION_5 = {"dtype": "bfloat16", "rope_parameters": YARN | {"rope_theta": 5e5}}


@pytest.fixture
def load(tmp_path):
    def load(config=None, overrides=None, generation=None, **chosen):
        files = {"config.json": BASE | (config or {})}
        if generation is not None:
            files["generation_config.json"] = generation
        return load_model_config(write_folder(tmp_path, files), overrides, **chosen)

    return load


@pytest.mark.parametrize(
    "config",
    [
        VERSION_4,
        VERSION_5,
        VERSION_4 | {"rope_scaling": None},
        VERSION_4 | {"rope_scaling": {"type": "linear", "factor": 2.0}},
        VERSION_4 | {"rope_scaling": LLAMA3},
        VERSION_5 | {"torch_dtype": "float32", "rope_theta": 1.0, "rope_scaling": None},
    ],
)
def test_either_spelling_reads_as_in_transformers(load, tmp_path, config):
    hf = load(config).hf
    expected = AutoConfig.from_pretrained(tmp_path)
    expected.rope_parameters.pop("type", None)
    assert hf["rope_parameters"] == expected.rope_parameters
    assert getattr(torch, hf["dtype"]) == expected.dtype
    assert not hf.keys() & {"torch_dtype", "rope_theta", "rope_scaling"}


def test_a_bare_config(load):
    config = load({"architectures": None})
    assert (config.architectures, config.eos_token_ids, config.sampling_defaults) == ((), (), {})
    assert (config.hf["dtype"], config.hf["rope_parameters"]) == (None, {"rope_type": "default"})


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("config", [VERSION_4, VERSION_5])
@pytest.mark.parametrize(
    ("overrides", "dtype", "rope"),
    [
        ({"torch_dtype": "float16", "rope_theta": 7.0}, "float16", YARN | {"rope_theta": 7.0}),
        (
            {"dtype": torch.float32, "rope_parameters": {"rope_theta": 7.0}},
            "float32",
            YARN | {"rope_theta": 7.0},
        ),
        ({"rope_scaling": None}, "bfloat16", {"rope_type": "default"}),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "bfloat16", {"rope_type": "linear", "factor": 2}),
        ({"rope_parameters": LLAMA3}, "bfloat16", LLAMA3),
        ({"rope_scaling": {"factor": 8.0}}, "bfloat16", YARN | {"factor": 8.0}),
    ],
)
def test_overrides_win_in_either_spelling(load, config, overrides, dtype, rope, as_function):
    hf = load(config, (lambda view: view.update(overrides)) if as_function else overrides).hf
    assert (hf["dtype"], hf["rope_parameters"]) == (dtype, {"rope_theta": 5e5} | rope)


def test_a_function_edits_attributes_in_place(load):
    def edit(config):
        config.vocab_size *= 2
        config.rope_scaling["factor"] = 8.0
        config.architectures.append("Other")
        return config

    config = load(VERSION_5, edit)
    assert (config.vocab_size, config.max_model_len) == (200, 16384)
    assert config.architectures == ("LlamaForCausalLM", "Other")


@pytest.mark.parametrize(
    "overrides",
    [{"text_config": {"vocab_size": 9}}, lambda config: setattr(config.text_config, "vocab_size", 9)],
)
def test_nested_configs_are_merged(load, overrides):
    config = load({"text_config": {"vocab_size": 5, "max_position_embeddings": 64}}, overrides)
    assert (config.vocab_size, config.max_model_len) == (9, 64)


def test_plain_dicts_are_replaced(load):
    config = load({"auto_map": {"AutoConfig": "a.A"}}, {"auto_map": {"AutoModel": "b.B"}})
    assert config.hf["auto_map"] == {"AutoModel": "b.B"}


@pytest.mark.parametrize("overrides", ["{}", lambda config: 3])
def test_overrides_of_the_wrong_kind(load, overrides):
    with pytest.raises(ConfigError, match="hf_overrides"):
        load(overrides=overrides)


@pytest.mark.parametrize(
    ("config", "length"),
    [
        ({}, 4096),
        ({"seq_length": 1024}, 1024),
        ({"model_max_length": 9000}, 9000),
        ({"max_position_embeddings": None}, 2048),
        ({"rope_scaling": YARN}, 8192),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, 16384),
        ({"rope_scaling": {"type": "linear", "factor": 1.5}}, 6144),
        ({"rope_scaling": LLAMA3}, 4096),
        ({"rope_scaling": {"rope_type": "linear", "factor": 8}, "model_type": "gemma3_text"}, 4096),
        ({"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 512}, 512),
    ],
)
def test_max_model_len(load, config, length):
    assert load(config).max_model_len == length


def test_the_operators_generation_config(load, tmp_path_factory):
    own = {"temperature": 0.5, "top_k": 3, "max_new_tokens": 9, "eos_token_id": 1}
    other = tmp_path_factory.mktemp("other")
    (other / "generation_config.json").write_text('{"top_p": 0.5, "max_new_tokens": 7, "eos_token_id": 2}')

    def settings(choice, **overrides):
        config = load(generation=own, generation_config=str(choice), override_generation_config=overrides)
        return config.sampling_defaults, config.max_tokens_cap, config.eos_token_ids

    assert settings("auto", top_k=None, temperature=0) == ({"temperature": 0, "max_tokens": 9}, None, (1,))
    assert settings("vllm") == ({}, None, (1,))
    assert settings("vllm", max_new_tokens=4) == ({"max_tokens": 4}, 4, (1,))
    assert settings(other, top_p=0.9) == ({"top_p": 0.9, "max_tokens": 7}, 7, (1, 2))
    for wrong in ({"max_tokens": 4}, {"top_p": 2}, {"temperature": "hot"}):
        with pytest.raises(ConfigError, match="override_generation_config"):
            settings("auto", **wrong)
    with pytest.raises(ConfigError, match="auto, vllm or a folder"):
        settings(other / "absent")


def test_generation_config(load):
    sampling = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.0, "repetition_penalty": 1.1}
    generation = sampling | {"eos_token_id": [7, 2], "max_new_tokens": 64, "max_length": 20, "num_beams": 2}
    config = load({"eos_token_id": 2}, generation=generation)
    assert config.eos_token_ids == (2, 7)
    assert config.sampling_defaults == sampling | {"max_tokens": 64}


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"vocab_size": None}, "vocab_size"),
        ({"vocab_size": "100"}, "vocab_size"),
        ({"vocab_size": True}, "vocab_size"),
        ({"max_position_embeddings": 0}, "max_position_embeddings"),
        ({"max_position_embeddings": float("inf")}, "max_position_embeddings"),
        ({"architectures": [1]}, "architectures"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"rope_theta": "1e6"}, "rope_theta"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling"),
        ({"rope_scaling": {"type": 1}}, "rope_type"),
        ({"rope_scaling": YARN | {"factor": -1}}, "factor"),
    ],
)
def test_a_wrong_value_is_named_with_its_file(load, config, key):
    with pytest.raises(ModelError, match=rf"^{key} in .*/config\.json"):
        load(config)


def test_a_wrong_sampling_default_is_named_with_its_file(load):
    with pytest.raises(ModelError, match=r"^temperature in .*/generation_config\.json"):
        load(generation={"temperature": "warm"})


def test_no_config(tmp_path):
    with pytest.raises(ModelError, match=r"has no config\.json"):
        load_model_config(write_folder(tmp_path, {}))
