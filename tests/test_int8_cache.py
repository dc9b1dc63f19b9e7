"""Whole engines with kv_cache_dtype="int8"."""

import shutil

import pytest

from jumar import LLM, ConfigError, SamplingParams
from jumar.backends.cpu.native import runnable_builds
from tests.support import deepseek
from tests.support.batch_invariance import PROMPTS, answers, answers_alone
from tests.support.cli import check, verdict
from tests.support.parallel import assert_all_replayed
from tests.support.parity import MEAN_ERROR, assert_parity, generate, load_oracle

pytestmark = pytest.mark.usefixtures("serial_oracle")
INT8 = {"kv_cache_dtype": "int8"}


@pytest.mark.parametrize("ranks", [1, 2])
def test_logprobs_match_transformers(unpadded_model, forked_ranks, ranks):
    outputs = generate(unpadded_model, tensor_parallel_size=ranks, **INT8)
    assert_parity(load_oracle(unpadded_model), outputs, MEAN_ERROR)


@pytest.mark.parametrize("build", runnable_builds())
def test_batches_blocks_and_cached_prefixes_change_no_bit(unpadded_model, monkeypatch, build):
    monkeypatch.setenv("JUMAR_CPU_ISA", build)
    with LLM(unpadded_model, enforce_eager=True, **INT8) as llm:
        alone = answers_alone(llm)
    with LLM(unpadded_model, block_size=5, max_num_batched_tokens=23, **INT8) as llm:
        assert answers(llm) == alone
        assert answers(llm) == alone
        (again,) = llm.generate([PROMPTS[1]], SamplingParams(max_tokens=1), use_tqdm=False)
        assert again.num_cached_tokens == 500
        assert_all_replayed(llm.graph_report())


def test_the_memory_plan_counts_levels_and_scales(capsys, unpadded_model):
    found = verdict(capsys, unpadded_model, "--kv-cache-dtype", "int8", "--kv-cache-memory-bytes", 500_000)
    # 2 layers of 2 heads, with keys and values of 32 bytes and a scale, in whole blocks of 16 tokens.
    assert found["kv_cache_tokens"] == 500_000 // (2 * 2 * 2 * (32 + 4)) // 16 * 16
    assert (found["kv_cache_dtype"], found["graphs"]["verified"]) == ("int8", True)


def test_another_device_refuses_it(capsys, tiny_model):
    status, out = check(capsys, tiny_model, "--device", "ascend-a2", "--kv-cache-dtype", "int8")
    assert status == 1
    assert "kv_cache_dtype='int8' is not supported on Ascend" in " ".join(out.split())


def test_latent_attention_refuses_it_before_the_weights_are_read(tmp_path):
    folder = deepseek.save(tmp_path / "whole", "v3 by halves")
    shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(ConfigError, match=r"kv_cache_dtype='int8' is not supported .* \(MLA\)"):
        LLM(tmp_path / "bare", **INT8)
