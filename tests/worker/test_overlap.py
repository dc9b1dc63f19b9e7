"""A step is launched while the one before it runs, on a device that does everything as late as it may."""

import pytest
import torch

from jumar import LLM, SamplingParams
from jumar.worker.buffers import InputBuffers
from jumar.worker.model_runner import ModelRunner
from jumar.worker.runner import PlanRunner
from tests.support.engine import core_of, engine_of, stats_of
from tests.support.sim import device, runtime
from tests.support.sim.backend import SimTransfers
from tests.support.sim.overlap import LATE, SMALL, answers


@pytest.fixture(scope="module")
def on_a_cpu(tiny_model):
    with LLM(tiny_model, device="cpu", **SMALL) as llm:
        tokens, logprobs = answers(llm)
    assert len(tokens[3]) == 4 and {4, 5} <= set(tokens[2])  # the stop and the penalty both came into play
    return tokens, pytest.approx(logprobs, abs=1e-4)


def test_the_device_always_has_the_next_step_and_answers_as_a_cpu_does(device_process, tiny_model, on_a_cpu):
    def body():
        idle, run, driver = [], ModelRunner.run, device.driver
        with LLM(tiny_model, **SMALL) as llm, pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                ModelRunner, "run", lambda *given, **named: idle.append(driver.idle) or run(*given, **named)
            )
            patch.setattr(driver, "synchronize", lambda *cause: 1 / 0)
            patch.setattr(PlanRunner, "_read_unfinished", lambda runner: 1 / 0)  # not even for penalties
            return answers(llm), idle, llm.graph_report()["steps"]

    outcome, idle, steps = device_process.call(body, device=LATE)
    assert outcome == on_a_cpu
    assert len(idle) > 9 and not any(idle[1:])
    assert steps["eager"] and steps["replayed"]


@pytest.mark.heavy
def test_sequences_that_are_preempted_with_a_step_in_flight(device_process, tiny_model, on_a_cpu):
    def body():
        with LLM(tiny_model, block_size=2, num_gpu_blocks_override=12, **SMALL) as llm:
            return answers(llm), stats_of(llm).preemptions

    outcome, preemptions = device_process.call(body, device={"asynchronous": True})
    assert outcome == on_a_cpu and preemptions


def test_drafts_line_up_behind_tokens_that_are_still_on_the_device(device_process, tiny_model):
    def body():
        with LLM(tiny_model, **SMALL) as llm:
            engine, params = engine_of(llm), SamplingParams(temperature=0, max_tokens=12, presence_penalty=1)
            right = list(llm.generate([[7]], params, use_tqdm=False)[0].outputs[0].token_ids)
            (request,) = engine.inputs.admit(engine.inputs.check(engine.inputs.encode([7]), params)).sequences
            core_of(llm).add(request)
            steps = []
            while core_of(llm).has_work():
                steps += [update.tokens for update in core_of(llm).step()]
                if (done := sum(map(len, steps))) == 2:
                    core_of(llm).scheduler.propose(
                        request.seq_id, [*right[done : done + 3], right[done + 3] ^ 1, 0]
                    )
            return right, steps

    right, steps = device_process.call(body, device={"asynchronous": True})
    assert [token for step in steps for token in step] == right
    assert max(map(len, steps)) == 3


@pytest.mark.parametrize("error", [ValueError, pytest.param(KeyboardInterrupt, marks=pytest.mark.heavy)])
def test_a_failed_launch_leaves_no_stale_result_behind(device_process, tiny_model, on_a_cpu, error):
    def body():
        calls, run = [], ModelRunner.run

        def fail_once(*arguments, **named):
            calls.append(None)
            if len(calls) == 4:
                raise error("planted")
            return run(*arguments, **named)

        with LLM(tiny_model, **SMALL) as llm, pytest.MonkeyPatch.context() as patch:
            patch.setattr(ModelRunner, "run", fail_once)
            with pytest.raises(error, match="planted"):
                answers(llm)
            assert len(calls) == 4  # nothing was built on the lost step
            return answers(llm)

    assert device_process.call(body, device={"asynchronous": True}) == on_a_cpu


def stage_in_place(transfers, array):
    return device.pin(torch.from_numpy(array))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (SimTransfers, "_stage", stage_in_place),
        (runtime.Event, "synchronize", lambda event: None),
        (InputBuffers, "carry", lambda buffers, carried: None),
    ],
    ids=["one staging buffer", "an early read", "no token carried over"],
)
def test_this_device_would_show_a_race(device_process, tiny_model, on_a_cpu, owner, name, fault):
    def body():
        with LLM(tiny_model, **SMALL) as llm, pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, fault)
            try:
                return answers(llm)
            except (IndexError, KeyError):
                return None

    assert device_process.call(body, device=LATE) != on_a_cpu
