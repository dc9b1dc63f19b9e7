"""The last layer runs only on the rows whose hidden states are read."""

from dataclasses import replace

import pytest
import torch

from jumar import LLM, SamplingParams
from jumar.backends.cpu.launcher import CpuLauncher
from jumar.backends.cpu.native import Kernels, runnable_builds
from jumar.backends.cpu.operators import CpuOperators
from jumar.ops.types import ReadRows
from jumar.worker.model_runner import ModelRunner
from tests.support.checkpoints import save_tiny
from tests.support.ops import ints
from tests.support.parity import PROMPTS, assert_parity, load_oracle


@pytest.mark.parametrize("count", [0, 2])
def test_a_cpu_copies_the_other_rows_and_changes_no_argument(count):
    ops, x = CpuOperators(CpuLauncher(Kernels(runnable_builds()[0], 2))), torch.randn(6, 19)
    rows, expected = ReadRows(ints([4, 1, 0, 0, 0, 0]), ints([count])), x.clone()
    before = x.clone()
    expected[rows.indices[:count]] *= 2
    with ops.live_rows(ints([5]), len(x)):
        assert torch.equal(ops.on_rows(lambda x: ops.scale(x, 2.0), x, rows, x)[:5], expected[:5])
    assert torch.equal(x, before)


@pytest.mark.parametrize("model_type", ["qwen3", "granitemoe", "gemma2"])
def test_answers_are_the_same_whether_or_not_the_prompt_is_scored(tmp_path, monkeypatch, model_type):
    folder, hidden, run = save_tiny(tmp_path, model_type), [], ModelRunner.run

    def watch(*arguments, **keywords):
        outputs = run(*arguments, **keywords)
        hidden.append(outputs.hidden[0].clone())
        return outputs

    monkeypatch.setattr(ModelRunner, "run", watch)
    plain = SamplingParams(temperature=0, max_tokens=1, logprobs=5)
    with LLM(folder, enable_prefix_caching=False, dtype="float32") as llm:
        # The two steps have one layout, so the second must not keep the first's rows.
        skipped, whole = (
            llm.generate(PROMPTS[2:], params, use_tqdm=False)
            for params in (plain, replace(plain, prompt_logprobs=5))
        )
    assert not torch.equal(hidden[0], hidden[-1])
    assert skipped[0].outputs[0].logprobs == whole[0].outputs[0].logprobs
    assert_parity(load_oracle(folder), whole)


@pytest.mark.heavy
@pytest.mark.parametrize("layout", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks_skip_rows_alike(tmp_path, layout):
    plain = SamplingParams(temperature=0, max_tokens=3, logprobs=5)
    with LLM(save_tiny(tmp_path, dtype=torch.bfloat16), enable_prefix_caching=False, **{layout: 2}) as llm:
        skipped, whole = (
            [output.outputs[0].logprobs for output in llm.generate(PROMPTS, params, use_tqdm=False)]
            for params in (plain, replace(plain, prompt_logprobs=5))
        )
    assert skipped == whole
