"""Priorities and shares of the seats, from the front doors. tests/engine has the policy itself."""

import select
from contextlib import closing

import pytest

from jumar import LLM, RequestError, SamplingParams
from tests.support.engine import core_of
from tests.support.server import Server, eventually


@pytest.mark.parametrize(("policy", "order"), [("priority", [2, 0, 1]), ("fcfs", [0, 1, 2])])
def test_generate_runs_prompts_by_priority_in_chunks_of_the_threshold(tiny_model, policy, order):
    with LLM(tiny_model, scheduling_policy=policy, max_num_seqs=1, long_prefill_token_threshold=2) as llm:
        executor, chunks = core_of(llm).executor, []
        submit = executor.submit
        executor.submit = lambda plan: chunks.extend(plan.chunks) or submit(plan)
        prompts = [[token] * 3 for token in range(3)]
        outputs = llm.generate(prompts, SamplingParams(max_tokens=1), priority=[0, 5, -1])
        assert [output.prompt_token_ids for output in outputs] == prompts
        assert [(chunk.seq_id, chunk.count) for chunk in chunks] == [(i, n) for i in order for n in (2, 1)]
        for wrong in ([1, 2], 1, [1, 2, "3"]):
            with pytest.raises(RequestError, match="priority must have an integer for each of the 3"):
                llm.generate(prompts, priority=wrong)


@pytest.mark.heavy
def test_a_newcomer_gets_a_seat_from_many_choices_unless_it_is_less_urgent(tiny_model):
    with Server(tiny_model, "--scheduling-policy", "priority", "--max-num-seqs", 2) as server:
        crowd = {"prompt": ["a"] * 8, "n": 100, "max_tokens": 400, "ignore_eos": True}
        with closing(server.send("/v1/completions", crowd)):
            eventually(lambda: server.metric("vllm:num_requests_waiting"))
            patient = {"prompt": "b", "max_tokens": 1, "priority": 1}
            with closing(server.send("/v1/completions", patient)) as waiting:
                assert server.complete(max_tokens=20, ignore_eos=True).usage.completion_tokens == 20
                assert server.metric("vllm:num_requests_waiting") > 400
                assert not select.select([waiting.sock], [], [], 0)[0]
