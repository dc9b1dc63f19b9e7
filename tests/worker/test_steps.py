"""What a step costs, and what it can be fed."""

import ctypes
import math
import mmap
import subprocess
import sys
import warnings

import pytest
import torch
from safetensors.torch import load_file

from jumar import LLM, SamplingParams
from jumar.backends.cpu.native import Kernels
from jumar.worker.buffers import InputBuffers
from tests.support.checkpoints import save_tiny
from tests.support.engine import worker_of

SCORED = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, logprobs=2)


@pytest.mark.parametrize("prompts", [1, 16])
@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 9, "top_p": 0.9, "min_p": 0.1}], ids=str)
def test_a_step_is_one_native_call(tiny_model, monkeypatch, prompts, settings):
    calls, run = [], Kernels.run
    monkeypatch.setattr(Kernels, "run", lambda kernels, tape: calls.append(run(kernels, tape)))
    with LLM(tiny_model) as llm:
        calls.clear()
        params = SamplingParams(max_tokens=20, ignore_eos=True, **settings)
        llm.generate([[index, 2, 3] for index in range(prompts)], params, use_tqdm=False)
        assert llm.graph_report()["steps"] == {"replayed": 20, "eager": 0}
    assert len(calls) == 20


@pytest.mark.parametrize("eager", [False, True])
def test_embeddings_can_stand_in_for_tokens(tiny_model, monkeypatch, eager):
    table, fill = load_file(tiny_model / "model.safetensors")["model.embed_tokens.weight"], InputBuffers.fill

    def fill_and_replace_once(buffers, segments, draws, reads_all):
        fill(buffers, segments, draws, reads_all)
        buffers.replace_embeddings(0, table[[10]])
        buffers.replace_embeddings(2, table[[30, 40]])
        monkeypatch.undo()

    with LLM(tiny_model, enforce_eager=eager) as llm:

        def answer(prompt):
            return llm.generate(prompt, SCORED, use_tqdm=False)[0].outputs

        expected, unreplaced = answer([10, 20, 30, 40, 50]), answer([0, 20, 0, 0, 50])
        monkeypatch.setattr(InputBuffers, "fill", fill_and_replace_once)
        assert answer([0, 20, 0, 0, 50]) == expected != unreplaced
        assert answer([0, 20, 0, 0, 50]) == unreplaced


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1e300},
        {"top_p": 1e-300},
        {"repetition_penalty": 1e300},
        {"repetition_penalty": 1e-300},
        {"seed": -(2**70), "top_k": 2**40},
    ],
    ids=str,
)
@pytest.mark.parametrize("min_tokens", [0, 30])
def test_extreme_settings_keep_bans_and_raise_no_warning(tiny_model, settings, min_tokens):
    banned = list(range(270)) if min_tokens else []
    params = SamplingParams(
        max_tokens=30, min_tokens=min_tokens, stop_token_ids=banned, logprobs=0, **settings
    )
    with LLM(tiny_model, seed=0) as llm, warnings.catch_warnings():
        warnings.simplefilter("error")
        answer = llm.generate([1, 2, 271], params, use_tqdm=False)[0].outputs[0]
    assert not set(answer.token_ids) & set(banned)
    assert math.isfinite(answer.cumulative_logprob)


@pytest.mark.parametrize(
    "limits",
    [
        {"max_model_len": 2, "block_size": 1, "num_gpu_blocks_override": 2},
        {"num_gpu_blocks_override": 1},
        {"max_num_seqs": 1, "max_num_batched_tokens": 1},
        {"block_size": 5000},
    ],
    ids=str,
)
def test_the_smallest_engines_still_replay(tiny_model, limits):
    firsts = []
    for options in ({}, limits):
        with LLM(tiny_model, graph_fallback="error", **options) as llm:
            firsts.append(llm.generate([7], SCORED, use_tqdm=False)[0].outputs[0].logprobs[0])
            assert llm.graph_report()["steps"]["eager"] == 0
    assert firsts[0] == firsts[1]


def resident_bytes(tensor):
    pages = (ctypes.c_ubyte * -(-tensor.nbytes // mmap.PAGESIZE))()
    assert (
        ctypes.CDLL(None).mincore(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes), pages)
        == 0
    )
    return bytes(pages).count(1) * mmap.PAGESIZE


@pytest.mark.skipif(sys.platform != "linux", reason="asks Linux which pages are resident")
def test_kv_memory_is_touched_only_as_it_is_used(tmp_path):
    if resident_bytes(torch.frombuffer(mmap.mmap(-1, 1 << 20), dtype=torch.uint8)):
        pytest.skip("this kernel calls every mapped page resident")
    shape = {"num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    # A superblock holds up to 512 slots, by the build. These fill whole superblocks and whole huge pages.
    tokens, token_bytes = 1024, 8 * 2 * 128 * torch.float32.itemsize
    with LLM(save_tiny(tmp_path, **shape), kv_cache_memory_bytes=256 << 20) as llm:
        (layer,) = worker_of(llm).target.step.attention.values()
        (memory,) = layer.cache.data
        assert resident_bytes(memory) == 0
        llm.generate([3] * tokens, SamplingParams(max_tokens=1), use_tqdm=False)
        assert resident_bytes(memory) == tokens * token_bytes


def test_the_runner_imports_no_torch():
    script = "import sys, jumar.worker.runner; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
