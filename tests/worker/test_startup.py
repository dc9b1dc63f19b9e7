"""What is refused before any weight is fetched, and what a start says about itself."""

import logging
import re
import subprocess
import sys

import pytest

from jumar import LLM
from jumar.backends.cpu.native import runnable_builds
from jumar.errors import ConfigError, ModelError
from jumar.loading.hub import ModelSource
from tests.support.checkpoints import TINY

YARN = {"rope_type": "yarn", "factor": 2.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 8}


class Fetched(Exception):
    pass


@pytest.fixture
def start(tiny_model, monkeypatch):
    """Starts an engine, up to the point where it asks for its weights."""

    def weight_files(source):
        raise Fetched

    monkeypatch.setattr(ModelSource, "weight_files", weight_files)
    return lambda **options: LLM(tiny_model, **options)


def test_a_sound_model_reaches_its_weights(start):
    with pytest.raises(Fetched):
        start()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, r"\(MambaForCausalLM\) is not supported.*docs/models.md"),
        ({"architectures": None}, "not named in config.json"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with 'hqq'"),
        ({"hidden_size": None}, "hidden_size in config.json must be a whole number"),
        ({"hidden_size": "64"}, "hidden_size .* but is '64'"),
        ({"intermediate_size": 96.5}, "intermediate_size .* but is 96.5"),
        ({"num_hidden_layers": 0}, "num_hidden_layers .* but is 0"),
        ({"num_attention_heads": True}, "num_attention_heads .* but is True"),
        ({"num_key_value_heads": 3}, "num_key_value_heads .* a divisor of the 4"),
        ({"head_dim": -16}, "head_dim .* but is -16"),
        ({"head_dim": 10**12}, "head_dim .* but is 1000000000000"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps .* but is 'small'"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps .* but is -1.0"),
        ({"hidden_act": "gleu"}, "hidden_act is 'gleu', .* only silu.* through transformers"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings .* true or false"),
        (WINDOW | {"layer_types": ["sliding_attention"]}, "layer_types .* each layer"),
        (WINDOW | {"layer_types": "sliding_attention"}, "layer_types .* each layer"),
        (WINDOW | {"layer_types": ["full_attention", "linear_attention"]}, "layer_types .* each layer"),
        (WINDOW | {"layer_types": None, "max_window_layers": "1"}, "max_window_layers .* but is '1'"),
        (
            WINDOW | {"layer_types": None, "max_window_layers": 0, "sliding_window": 0},
            "sliding_window .* is 0",
        ),
        ({"rope_scaling": {"rope_type": "longrope"}}, "'longrope' needs 'short_factor'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "needs 'low_freq_factor'"),
        ({"rope_scaling": YARN | {"beta_fast": 0}}, "rope settings .* are not usable"),
        ({"rope_scaling": YARN | {"attention_factor": "high"}}, "rope settings .* are not usable"),
        ({"rope_scaling": YARN | {"attention_factor": float("nan")}}, "rope settings .* are not usable"),
        ({"rope_theta": 1e-60}, "rope settings .* are not usable"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_bad_config(start, overrides, message):
    with pytest.raises(ModelError, match=message):
        start(hf_overrides=overrides)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hf_overrides": {"intermediate_size": 10**9, "hidden_size": 10**6}}, "The model does not fit"),
        ({"gpu_memory_utilization": 1e-6}, "Raise gpu_memory_utilization"),
        ({"max_num_batched_tokens": 10**12}, "lower max_num_seqs and max_num_batched_tokens"),
        ({"max_model_len": 2049}, "Use max_model_len=2048"),
        ({"max_model_len": 100, "num_gpu_blocks_override": 2}, "Use max_model_len=32"),
        ({"kv_cache_memory_bytes": 10**18}, "kv_cache_memory_bytes asks for"),
        ({"compilation_config": {"cudagraph_mode": "FASTEST"}}, "FASTEST"),
        ({"device": "abacus"}, "No back end for device 'abacus'"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_options_that_cannot_work(start, options, message):
    with pytest.raises(ConfigError, match=message):
        start(**options)


def test_the_log(unpadded_model, caplog, monkeypatch):
    monkeypatch.setenv("JUMAR_NUM_THREADS", "2")
    monkeypatch.delenv("JUMAR_CPU_ISA", raising=False)
    with caplog.at_level(logging.INFO, "jumar"):
        LLM(unpadded_model, kv_cache_dtype="bfloat16", kv_cache_memory_bytes=3 << 20).close()
    assert caplog.messages[:-1] == [
        f"device: cpu ({runnable_builds()[0]}, 2 threads)",
        "weights: 0.5 MiB in float32",
        "KV cache: 6,144 tokens (3.0 MiB in bfloat16), enough for 3.0 requests of 2,048 tokens",
        "graphs: FULL, size 1024, verified",
    ]
    assert re.fullmatch(r"ready in \d+\.\d s", caplog.messages[-1])


def test_the_log_says_when_the_context_is_shortened(tiny_model, caplog):
    with caplog.at_level(logging.INFO, "jumar"):
        LLM(tiny_model, num_gpu_blocks_override=10).close()
    assert f"shortened from {TINY['max_position_embeddings']:,} to 160 tokens" in caplog.text


def test_the_engine_imports_nothing_slow(tiny_model):
    script = f"""
import sys
from jumar import LLM, SamplingParams
params = SamplingParams(top_p=0.9, repetition_penalty=1.1, logprobs=1, prompt_logprobs=1)
for mode in ("FULL", "PIECEWISE"):
    LLM({str(tiny_model)!r}, compilation_config=dict(cudagraph_mode=mode)).generate("a rope", params)
print(*sys.modules)
"""
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "torch" in modules
    assert not modules & {"transformers", "pydantic", "torch._dynamo"}
