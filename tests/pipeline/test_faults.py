"""The stage at fault is the one that is named, and none is left waiting for it."""

import os
import re
import signal

import psutil
import pytest
import torch

from jumar import LLM, EngineError, ModelRegistry
from jumar.backends.cpu.launcher import current_recording
from jumar.models.decoder import DecoderLayer
from jumar.models.qwen3 import Qwen3ForCausalLM
from tests.support.checkpoints import save_tiny
from tests.support.engine import executor_of
from tests.support.sim.harness import answer, run_engine

pytestmark = pytest.mark.usefixtures("forked_ranks")

STAGES = [0, 1, pytest.param(2, marks=pytest.mark.heavy)]


@pytest.fixture(scope="module")
def three_layers(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("three"), num_hidden_layers=3)


def in_layer(chosen, function):
    """Qwen3, in which one layer passes its output and the residual through function(x, residual)."""

    class Layer(DecoderLayer):
        def forward(self, *arguments):
            return function(*super().forward(*arguments))

    class Faulty(Qwen3ForCausalLM):
        def build_layer(self, index):
            layer = super().build_layer(index)
            if index == chosen:
                layer.__class__ = Layer
            return layer

    return Faulty


def start(folder, model=Qwen3ForCausalLM):
    ModelRegistry.register_model("Staged", model)
    options = {
        "enforce_eager": True,
        "max_num_batched_tokens": 8,
        "hf_overrides": {"architectures": ["Staged"]},
    }
    llm = LLM(folder, pipeline_parallel_size=3, **options)
    return llm, [child.pid for child in executor_of(llm).workers.children]


def blamed(llm, pids):
    with llm:
        with pytest.raises(EngineError) as caught:
            answer(llm)
        assert not any(map(psutil.pid_exists, pids))
    return re.findall(r"ipeline stage (\d)", str(caught.value)), str(caught.value)


def on_third_call(fault):
    calls = []

    def function(x, residual):
        calls.append(None)
        if len(calls) == 3:
            fault()
        return x, residual

    return function


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_that_raises(three_layers, stage):
    stages, message = blamed(*start(three_layers, in_layer(stage, on_third_call(lambda: 1 / 0))))
    assert stages == [str(stage)] and "ZeroDivisionError" in message


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_that_dies_in_a_step(three_layers, stage):
    stages, message = blamed(*start(three_layers, in_layer(stage, on_third_call(lambda: os._exit(7)))))
    assert stages == [str(stage)] and "exited with status 7" in message


@pytest.mark.heavy
@pytest.mark.parametrize("stage", range(3))
def test_a_stage_that_freezes_in_a_step(three_layers, stage, monkeypatch):
    monkeypatch.setenv("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "3")
    freeze = on_third_call(lambda: os.kill(os.getpid(), signal.SIGSTOP))
    assert blamed(*start(three_layers, in_layer(stage, freeze)))[0] == [str(stage)]


@pytest.mark.heavy
def test_an_error_in_an_abandoned_plan_does_not_shift_the_next_plans_rows(three_layers, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    llm, pids = start(three_layers, in_layer(0, on_third_call(lambda: 1 / 0)))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(executor_of(llm), "collect", interrupt)
        answer(llm)
    stages, message = blamed(llm, pids)
    assert stages == ["0"] and "ZeroDivisionError" in message


def wrong_under_capture(x, residual):
    return x, residual + torch.ones_like(residual) * bool(current_recording.get())


@pytest.mark.heavy
@pytest.mark.parametrize("stage", range(3))
def test_each_stage_verifies_its_own_graphs(three_layers, stage):
    options = {"max_num_batched_tokens": 8, "compilation_config": {"cudagraph_mode": "PIECEWISE"}}
    report = run_engine(
        three_layers, in_layer(stage, wrong_under_capture), pipeline_parallel_size=3, **options
    ).report
    assert (report["mode"], report["verified"]) == ("NONE", False)
    assert re.match(f"on rank {stage}, .* failed verification", report["fallbacks"][0]["reason"])


@pytest.mark.heavy
def test_padding_that_a_later_stage_lets_into_real_rows_is_found(three_layers):
    def leak(x, residual):
        return x + 0 * x.sum(0), residual

    options = {"max_num_batched_tokens": 8, "compilation_config": {"cudagraph_mode": "PIECEWISE"}}
    report = run_engine(three_layers, in_layer(1, leak), pipeline_parallel_size=3, **options).report
    assert report["mode"] == "NONE" and "on rank 1" in report["fallbacks"][0]["reason"]
