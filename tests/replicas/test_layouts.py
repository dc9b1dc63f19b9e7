"""Every combination of two-way pipeline, tensor and data parallelism that fits four workers."""

from itertools import product
from math import prod

import pytest

from jumar import LLM, SamplingParams
from tests.support.checkpoints import DATA
from tests.support.counting import CASES, W8A8, first_token_error
from tests.support.parity import PROMPTS, SCORED, assert_parity, in_fp32, load_oracle

FLOAT = DATA / "tiny-qwen3-moe"
NAMES = "pipeline_parallel_size", "tensor_parallel_size", "data_parallel_size"
SIZES = [sizes for sizes in product((1, 2), repeat=3) if prod(sizes) <= 4]

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.parametrize("sizes", SIZES, ids="pp{0[0]}-tp{0[1]}-dp{0[2]}".format),
]


def assert_every_replica_replayed(report, replicas):
    assert len(report.get("replicas", [report])) == replicas
    for own in [report, *report.get("replicas", ())]:
        assert (own["mode"], own["verified"], own["steps"]["eager"]) == ("FULL", True, 0)
        assert own["steps"]["replayed"] and own["hazards"] == own["fallbacks"] == []


def test_the_mixture_answers_as_transformers_does(sizes):
    with LLM(FLOAT, **in_fp32(), **dict(zip(NAMES, sizes, strict=True))) as llm:
        outputs = llm.generate(PROMPTS, SCORED, use_tqdm=False)
        assert_every_replica_replayed(llm.graph_report(), sizes[2])
    assert_parity(load_oracle(FLOAT), outputs)


def test_the_w8a8_mixture_gives_its_expected_answers_with_whole_experts(sizes):
    with LLM(W8A8, enable_expert_parallel=True, **dict(zip(NAMES, sizes, strict=True))) as llm:
        prompts = [case["prompt_token_ids"] for case in CASES]
        outputs = llm.generate(
            prompts, SamplingParams(temperature=0, max_tokens=40, logprobs=20), use_tqdm=False
        )
        assert_every_replica_replayed(llm.graph_report(), sizes[2])
    assert [output.outputs[0].text for output in outputs] == [case["text"] for case in CASES]
    assert first_token_error(outputs) < 0.05
