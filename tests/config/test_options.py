from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch

from jumar import ConfigError, SamplingParams
from jumar.config.options import EngineOptions


@pytest.mark.parametrize(
    ("name", "given", "kept"),
    [
        ("dtype", "half", "float16"),
        ("dtype", "bf16", "bfloat16"),
        ("dtype", "float", "float32"),
        ("dtype", None, "auto"),
        ("kv_cache_dtype", torch.bfloat16, "bfloat16"),
        ("model", Path("a/b"), "a/b"),
        ("download_dir", Path("c"), "c"),
        ("max_model_len", "32k", 32000),
        ("max_model_len", "32K", 32768),
        ("max_model_len", "1.1k", 1100),
        ("max_model_len", -1, None),
        ("max_model_len", "auto", None),
        ("kv_cache_memory_bytes", 4e9, 4 * 10**9),
        ("kv_cache_memory_bytes", "2G", 2**31),
        ("max_num_seqs", np.int64(4), 4),
        ("gpu_memory_utilization", 1, 1.0),
        ("enable_prefix_caching", None, True),
        ("hf_overrides", {"a": {"b": None}}, {"a": {"b": None}}),
        ("hf_overrides", len, len),
        ("compilation_config", '{"level": 0}', '{"level": 0}'),
    ],
)
def test_other_spellings_become_plain_values(name, given, kept):
    assert repr(getattr(EngineOptions(**{"model": "m", name: given}), name)) == repr(kept)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model", None),
        ("model", " "),
        ("dtype", "int8"),
        ("load_format", "bitsandbytes"),
        ("max_model_len", 0),
        ("max_model_len", "long"),
        ("max_num_seqs", 1.5),
        ("block_size", True),
        ("gpu_memory_utilization", 90),
        ("gpu_memory_utilization", float("nan")),
        ("enforce_eager", "false"),
        ("hf_overrides", "{}"),
    ],
)
def test_a_wrong_value_names_its_option(name, value):
    with pytest.raises(ConfigError, match=f"^{name} "):
        EngineOptions(**{"model": "m", name: value})


def test_a_refusal_says_what_would_do():
    with pytest.raises(ConfigError, match="one of auto, bfloat16, float16, float32, got 'int8'"):
        EngineOptions("m", dtype="int8")
    with pytest.raises(ConfigError, match="above 0 and at most 1, got 90"):
        EngineOptions("m", gpu_memory_utilization=90)


def test_a_mistyped_keyword_gets_a_suggestion():
    with pytest.raises(ConfigError, match="max_model_length; did you mean max_model_len"):
        EngineOptions.from_keywords({"model": "m", "max_model_length": 5})
    with pytest.raises(ConfigError, match=r"unknown option colour$"):
        EngineOptions.from_keywords({"model": "m", "colour": 5})


def test_every_option_and_sampling_field_is_documented():
    usage = (Path(__file__).parents[2] / "docs" / "usage.md").read_text()
    names = [member.name for member in fields(EngineOptions) + fields(SamplingParams)]
    assert [name for name in names if f"`{name}`" not in usage] == []
