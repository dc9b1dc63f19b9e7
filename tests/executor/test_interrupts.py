"""Ctrl-C in the middle of a message between the engine and its workers."""

import signal
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import pytest

from jumar import LLM, EngineError, SamplingParams
from jumar.executor import workers as groups
from tests.support.engine import executor_of
from tests.support.sim.harness import answer

pytestmark = pytest.mark.usefixtures("forked_ranks")

LAYOUTS = [
    {"pipeline_parallel_size": 2},
    pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.heavy),
    pytest.param({"distributed_executor_backend": "mp"}, marks=pytest.mark.heavy),
]
WRITING, READING = (groups, "send_before"), (Connection, "_recv")


def interrupt(llm, owner, name, presses=1):
    """After the third call: when one rank has a plan and the next has not, or after a reply's length."""
    function, calls = getattr(owner, name), []

    def then_ctrl_c(*args):
        result = function(*args)
        calls.append(None)
        for _ in range(presses if len(calls) == 3 else 0):
            signal.raise_signal(signal.SIGINT)
        return result

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    try:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, name, then_ctrl_c)
            answer(llm)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("moment", [WRITING, READING], ids=["writing", "reading"])
def test_one_leaves_the_engine_usable_and_a_second_stops_it(tiny_model, right_answers, layout, moment):
    with LLM(tiny_model, enforce_eager=True, max_num_batched_tokens=8, **layout) as llm:
        interrupt(llm, *moment)
        assert answer(llm) == right_answers
        with ThreadPoolExecutor(1) as other_thread:  # which may set no handler
            assert other_thread.submit(answer, llm).result() == right_answers
        interrupt(llm, *moment, presses=2)
        with pytest.raises(EngineError, match="Make a new LLM"):
            answer(llm)


@pytest.mark.heavy
def test_a_long_result_that_was_given_up_does_not_block_a_long_plan(tiny_model, monkeypatch):
    """Each is several times what a socket holds."""

    def ctrl_c():
        raise KeyboardInterrupt

    def generate():
        return llm.generate([[5, 6, 7, 8]] * len(params), params, use_tqdm=False)

    monkeypatch.setenv("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "10")
    biases = [dict.fromkeys(range(272), n) for n in range(-100, 100)]
    params = [SamplingParams(max_tokens=1, prompt_logprobs=200, logit_bias=bias) for bias in biases]
    with LLM(tiny_model, max_logprobs=200, enforce_eager=True, distributed_executor_backend="mp") as llm:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(executor_of(llm), "collect", ctrl_c)
            generate()
        assert all(len(output.prompt_logprobs[1]) >= 200 for output in generate())
