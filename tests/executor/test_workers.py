"""Workers in child processes: how they are replaced, and that none is left behind."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

from jumar import LLM, ConfigError, EngineError, ModelError
from jumar.config.environment import seconds_from_environment
from jumar.processes import Child
from tests.support.sim.harness import answer, run_engine

FEW = {"cudagraph_capture_sizes": [4, 16]}


def ends(pid):
    """An orphan stays a zombie for as long as nobody adopts it."""
    for _ in range(600):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    os.kill(pid, signal.SIGKILL)
    return False


@pytest.fixture
def start_script(tmp_path):
    started = []

    def start(source, *arguments):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, script, *arguments]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()


def test_a_failed_capture_is_retried_in_a_fresh_process_and_none_outlives_the_llm(
    plug_in_sim, tiny_model, right_answers, caplog
):
    journal = plug_in_sim(streams=4, declares_streams=False)
    llm = LLM(model=tiny_model)
    first, (failed, event), (second, _) = journal()[0], *journal()[-2:]
    assert (first, event) == ((failed, "opened"), "OutOfStreams")
    assert not psutil.pid_exists(failed) and psutil.pid_exists(second)
    assert answer(llm) == right_answers
    assert (llm.graph_report()["sizes"], llm.graph_report()["steps"]["eager"]) == ([1, 8, 16], 0)
    assert [record.levelname for record in caplog.records].count("WARNING") == 1
    del llm
    assert not any(psutil.pid_exists(pid) for pid, _ in journal())


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("crash", "killed by SIGKILL"),
        pytest.param("hang", "did not answer within 15 s", marks=pytest.mark.heavy),
        pytest.param("fail", "the capture was invalidated", marks=pytest.mark.heavy),
    ],
)
def test_a_worker_that_is_lost_in_capture_is_replaced(
    plug_in_sim, tiny_model, right_answers, monkeypatch, fault, reason
):
    journal = plug_in_sim(attention="none", fault=fault, fault_at=2)
    if fault == "hang":
        monkeypatch.setenv("JUMAR_CAPTURE_TIMEOUT_SECONDS", "15")
    report, answers, (warning,) = run_engine(tiny_model, compilation_config=FEW)
    assert (answers, report["mode"]) == (right_answers, "NONE")
    assert reason in warning
    assert not any(psutil.pid_exists(pid) for pid, _ in journal())


def test_a_worker_that_dies_while_serving_is_named(plug_in_sim, tiny_model):
    journal = plug_in_sim()
    with LLM(model=tiny_model, enforce_eager=True) as llm:
        ((pid, _),) = journal()  # no graphs, so no probe
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(EngineError, match="Worker 0 was killed by SIGKILL"):
            answer(llm)
        with pytest.raises(EngineError, match="have stopped"):
            answer(llm)


def test_a_workers_error_reaches_the_caller_and_ends_the_worker(plug_in_sim, tiny_model):
    journal = plug_in_sim()
    with pytest.raises(ModelError, match="the config implies"):
        LLM(model=tiny_model, enforce_eager=True, hf_overrides={"intermediate_size": 8})
    assert not psutil.pid_exists(journal()[0][0])


def test_a_class_in_an_unguarded_script_reaches_the_worker(
    plug_in_sim, tiny_model, right_answers, start_script
):
    plug_in_sim()
    script = start_script(
        """
        import sys
        import torch
        from jumar import LLM, ModelRegistry, SamplingParams
        from jumar.layers import GatedMLP
        from jumar.models.qwen3 import Qwen3ForCausalLM

        class Counting(GatedMLP):
            def forward(self, x):
                torch.bincount(x.argmax(-1))
                return super().forward(x)

        class Mine(Qwen3ForCausalLM):
            def build_mlp(self, index):
                return Counting(self.context, self.hidden_size, self.config.size("intermediate_size"))

        print("started", flush=True)
        ModelRegistry.register_model("Qwen3ForCausalLM", Mine)
        llm = LLM(model=sys.argv[1], max_num_batched_tokens=2)
        hazard = llm.graph_report()["hazards"][0]
        print(hazard["file"] == __file__, hazard["line"], llm.graph_report()["mode"])
        print(llm.generate([[7]], SamplingParams(temperature=0), use_tqdm=False)[0].outputs[0].token_ids[0])
        """,
        tiny_model,
    )
    assert script.communicate()[0].splitlines() == ["started", "True 10 FULL", str(right_answers[1][0][0])]
    assert script.returncode == 0


@pytest.mark.parametrize(
    "library",
    [
        "CDLL",
        pytest.param("PyDLL", marks=pytest.mark.skipif(sys.platform != "linux", reason="needs F_SETSIG")),
    ],
    ids=["busy", "holding the GIL"],
)
def test_a_child_dies_with_a_killed_parent(start_script, library):
    script = start_script(
        f"""
        import ctypes, os
        from jumar.processes import Child

        def stuck(connection):
            sleep = ctypes.{library}(None).sleep
            os.write(1, b"%d\\n" % os.getpid())
            sleep(600)

        Child(stuck).connection.recv()
        """
    )
    pid = int(script.stdout.readline())
    time.sleep(0.1)  # lets it reach the call
    script.kill()
    assert ends(pid)


def test_a_childs_exit_status_is_told():
    child = Child(lambda connection: os._exit(3))
    assert child.fate() == "exited with status 3"
    child.stop()


@pytest.mark.parametrize("value", ["soon", "0", "nan", "1e30"])
def test_a_bad_deadline_is_refused(monkeypatch, value):
    monkeypatch.setenv("JUMAR_CAPTURE_TIMEOUT_SECONDS", value)
    with pytest.raises(ConfigError, match="JUMAR_CAPTURE_TIMEOUT_SECONDS must be a positive number"):
        seconds_from_environment("JUMAR_CAPTURE_TIMEOUT_SECONDS", 1)
