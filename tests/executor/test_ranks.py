"""Ranks fail together."""

import os
import re
import signal
import tempfile
from contextlib import closing
from functools import partial

import psutil
import pytest
import torch

from jumar import LLM, EngineError
from jumar.backends.cpu.launcher import current_recording
from jumar.errors import StallError
from jumar.executor import workers as groups
from jumar.executor.startup_steps import StartupSteps
from jumar.layers import GatedMLP
from jumar.models.qwen3 import Qwen3ForCausalLM
from tests.support.sim.harness import answer, run_engine
from tests.support.sim.planted import count_experts

pytestmark = pytest.mark.usefixtures("forked_ranks")


@pytest.fixture(autouse=True)
def pids(forked_ranks, monkeypatch, tmp_path):
    """Those of all workers, in the order of their start. None may outlive a test, nor may a temporary folder."""
    started, start = [], groups.Child

    def start_and_note(main):
        child = start(main)
        started.append(child.pid)
        return child

    monkeypatch.setattr(groups, "Child", start_and_note)
    monkeypatch.setattr(tempfile, "TemporaryDirectory", partial(tempfile.TemporaryDirectory, dir=tmp_path))
    yield started
    assert not any(map(psutil.pid_exists, started))
    assert not any(tmp_path.iterdir())


@pytest.fixture(params=["shared memory", "gloo"])
def transport(request, monkeypatch):
    monkeypatch.setenv("JUMAR_CPU_SHARED_MEMORY", str(int(request.param != "gloo")))
    return request.param


def on_rank_1(function):
    """Qwen3, in which rank 1 passes the input of each MLP through function(x, group)."""

    class MLP(GatedMLP):
        def forward(self, x):
            group = self.down_proj.context.group
            return super().forward(function(x, group) if group.rank == 1 else x)

    class Lopsided(Qwen3ForCausalLM):
        def build_mlp(self, index):
            return MLP(self.context, self.hidden_size, self.config.size("intermediate_size"))

    return Lopsided


def run(tiny_model, function):
    return run_engine(tiny_model, on_rank_1(function), tensor_parallel_size=2, max_num_batched_tokens=8)


def test_a_hazard_on_one_rank_becomes_an_eager_piece_on_all(tiny_model, right_answers, transport):
    report, answers, _ = run(tiny_model, lambda x, group: count_experts(x))
    assert answers == right_answers
    assert (report["mode"], report["verified"], report["steps"]["eager"]) == ("FULL", True, 0)
    assert report["pieces"] == ["model.layers.0.mlp", "model.layers.1.mlp"]
    assert "bincount" in {hazard["op"] for hazard in report["hazards"]}


def refuse_capture(x, group):
    if current_recording.get():
        raise RuntimeError("no capture here")
    return x


def test_one_ranks_failed_capture_steps_all_down(tiny_model, right_answers, pids):
    report, answers, (warning,) = run(tiny_model, refuse_capture)
    assert (answers, report["mode"], report["steps"]["replayed"]) == (right_answers, "NONE", 0)
    assert "on rank 1" in warning and "no capture here" in warning
    assert len(pids) > 2


def test_a_rank_that_cannot_start_stops_those_that_have(tiny_model, pids, monkeypatch):
    def start_only_one(main, start=groups.Child):
        if pids:
            raise OSError("no more processes")
        return start(main)

    monkeypatch.setattr(groups, "Child", start_only_one)
    with pytest.raises(OSError, match="no more processes"):
        LLM(tiny_model, tensor_parallel_size=2)
    assert not psutil.pid_exists(pids[0])


def test_a_rank_that_hangs_while_loading_is_named(tiny_model, pids, monkeypatch):
    def stop_the_second(startup, *args, load=StartupSteps.load):
        os.kill(pids[1], signal.SIGSTOP)
        load(startup, *args)

    monkeypatch.setenv("JUMAR_LOAD_TIMEOUT_SECONDS", "2")
    monkeypatch.setattr(StartupSteps, "load", stop_the_second)
    with pytest.raises(EngineError, match="Worker 1 did not answer within 2 s during load"):
        LLM(tiny_model, tensor_parallel_size=2)


def test_ranks_that_disagree_about_a_collective(tiny_model):
    with pytest.raises(EngineError, match="disagree about a collective"):
        run(tiny_model, lambda x, group: group.all_gather(x, x.shape[-1]))


def test_one_ranks_error_is_shown_once(tiny_model, transport, capfd):
    with pytest.raises(EngineError, match="Worker 1 failed") as caught:
        run(tiny_model, lambda x, group: torch.ones(1)[1])
    assert (str(caught.value) + capfd.readouterr().err).count("IndexError") == 1


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_lost_rank_is_named_and_ends_the_engine(tiny_model, transport, pids, monkeypatch, capfd, fault):
    monkeypatch.setenv("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "3" if fault == signal.SIGSTOP else "300")
    with LLM(tiny_model, tensor_parallel_size=4, enforce_eager=True) as llm:
        os.kill(pids[2], fault)
        with pytest.raises(EngineError) as caught:
            answer(llm)
        assert re.findall(r"(?:Rank|Worker) (\d)", str(caught.value) + capfd.readouterr().err) == ["2"]
        assert isinstance(caught.value, StallError) == (fault == signal.SIGSTOP)
        assert not any(map(psutil.pid_exists, pids))
        with pytest.raises(EngineError, match="have stopped"):
            answer(llm)


def echo(spec, rendezvous, connection):
    while True:
        number, _, args = connection.recv()
        connection.send((number, args))


@pytest.fixture
def echoing_ranks(monkeypatch):
    monkeypatch.setenv("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "2")
    monkeypatch.setattr(groups, "COLLECTIVE_GRACE", 0)
    monkeypatch.setattr(groups, "_serve", echo)
    monkeypatch.setattr(groups, "_worker_name", lambda spec, rank: f"Worker {rank}")
    with closing(groups.ChildWorkers([None, None])) as workers:
        assert workers.call("echo", timeout=60) == [(), ()]
        yield workers


def test_a_stopped_rank_cannot_block_a_plan_that_outgrows_the_socket(echoing_ranks, pids):
    plan = os.urandom(2**22)
    assert echoing_ranks.call("echo", plan, timeout=60) == [(plan,), (plan,)]
    os.kill(pids[1], signal.SIGSTOP)
    with pytest.raises(groups.WorkerHung, match="Worker 1 did not answer within 2 s during echo"):
        echoing_ranks.send("echo", plan)


def test_a_rank_that_stops_in_the_middle_of_its_reply_is_given_up(echoing_ranks, pids):
    echoing_ranks.send("echo", bytes(2**22))
    assert echoing_ranks.children[1].connection.poll(60)
    os.kill(pids[1], signal.SIGSTOP)
    with pytest.raises(groups.WorkerHung, match="Worker 1 did not answer within 2 s during echo"):
        echoing_ranks.receive(2)
