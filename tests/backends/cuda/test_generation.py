"""Whole models through the Triton kernels, in the interpreter. The CPU's tape stands in for a CUDA graph."""

import json

import pytest
import torch

pytest.importorskip("triton")

from jumar import LLM, SamplingParams
from jumar.backends.cpu.backend import CpuBackend
from jumar.config.graphs import GraphSupport
from tests.support.checkpoints import DATA
from tests.support.sim.harness import PROMPTS, run_engine
from tests.support.triton_interpreter import interpreted_operators

W8A8 = DATA / "tiny-qwen3-moe-w8a8"
LIMITS = {"max_model_len": 64, "max_num_seqs": 4}


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    support = GraphSupport(attention="any", max_default_sizes=1, warmups=0, verify_every_size=False)
    monkeypatch.setattr(CpuBackend, "operators", lambda self, dtype: interpreted_operators(dtype))
    monkeypatch.setattr(CpuBackend, "graph_support", lambda self, only_own_operators: support)


def test_a_dense_model_answers_as_transformers_does(tiny_model, right_answers):
    with LLM(tiny_model, skip_tokenizer_init=True, enforce_eager=True, **LIMITS) as llm:
        (output,) = llm.generate([PROMPTS[2]], SamplingParams(temperature=0, max_tokens=2), use_tqdm=False)
    assert list(output.outputs[0].token_ids) == [token for token, _ in right_answers[2][:2]]


@pytest.mark.heavy
def test_one_graph_serves_chunks_decodes_and_mixed_batches(tiny_model, right_answers):
    report, answers, _ = run_engine(tiny_model, max_num_batched_tokens=8, **LIMITS)
    for answer, right in zip(answers, right_answers, strict=True):
        assert [token for token, _ in answer] == [token for token, _ in right]
        assert [logprob for _, logprob in answer] == pytest.approx(
            [logprob for _, logprob in right], abs=1e-4
        )
    assert (report["mode"], report["verified"], report["hazards"]) == ("FULL", True, [])
    assert report["steps"]["replayed"] and not report["steps"]["eager"]


@pytest.mark.parametrize(("prompts", "tokens"), [(1, 2), pytest.param(2, 24, marks=pytest.mark.heavy)])
def test_the_w8a8_mixture_gives_the_recorded_answers_in_bf16(prompts, tokens):
    cases = [json.loads(line) for line in (W8A8 / "expected.jsonl").read_text().splitlines()][::4][:prompts]
    with LLM(W8A8, dtype=torch.bfloat16, enforce_eager=True, **LIMITS) as llm:
        params = SamplingParams(temperature=0, max_tokens=tokens)
        outputs = llm.generate([case["prompt_token_ids"] for case in cases], params, use_tqdm=False)
    # A token is a byte.
    assert [output.outputs[0].text for output in outputs] == [case["text"][:tokens] for case in cases]
