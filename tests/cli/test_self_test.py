"""`jumar check --self-test` passes a sound device, and names what is wrong with a broken one."""

import getpass
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

from jumar.backends.cpu.operators import CpuOperators
from jumar.cli.main import main
from jumar.cli.self_test import supervisor
from jumar.cli.self_test.model import check_model
from jumar.cli.self_test.problems import PROBLEMS, Side, relative_error
from jumar.cli.self_test.report import publishable
from jumar.ops.operators import Operators
from tests.support.ranks import ForkedChild
from tests.support.sim.backend import SimBackend, SimOperators
from tests.support.sim.driver import driver


def failures(report):
    return {result.name: result.detail for result in report.results if not result.passed}


def test_the_cpu_passes(monkeypatch, capfd):
    monkeypatch.setattr(supervisor, "Child", ForkedChild)
    assert main(["check", "--json", "--self-test", "--device", "cpu"]) == 0
    report = json.loads(capfd.readouterr().out)
    assert report["passed"] and report["environment"]["torch"] == torch.__version__
    assert [result["name"] for result in report["results"]] == [*PROBLEMS, "tiny model", "its graphs"]


def test_every_operator_of_the_forward_pass_has_a_problem():
    names = list(vars(Operators))
    operators = {name for name in names[names.index("embed") : names.index("new_table")] if name[0] != "_"}
    spy = mock.Mock(wraps=Operators(torch.device("cpu")), device="cpu", activation_dtype=torch.float32)
    for problem in PROBLEMS.values():
        problem.solve(Side(spy, torch.float32, torch.float32, 16))
    assert operators - {name for name, *_ in spy.method_calls} == set()


class Broken(SimOperators):
    def rms_norm(self, x, norm):
        raise OSError(f"cannot open {Path.home()}/kernels/norm.so")

    def silu_mul(self, x):
        return super().silu_mul(x.roll(x.shape[-1] // 2, -1))

    def scale(self, x, factor):
        os.kill(os.getpid(), signal.SIGKILL)

    def take_rows(self, x, index):
        driver.begin_capture(None)  # after which this driver fails every call

    def route(self, logits, chosen, renormalize):
        time.sleep(3600)


class BrokenBackend(SimBackend):
    def operators(self, dtype):
        return Broken(self.device, dtype)


@pytest.fixture
def broken_device(monkeypatch, plug_in_sim):
    """Selects the problems to run on it."""
    plug_in_sim(can_capture=False)
    monkeypatch.setattr(supervisor, "Child", ForkedChild)
    monkeypatch.setattr(supervisor, "find_backend", lambda device: BrokenBackend)
    monkeypatch.setattr(supervisor, "_check_model", lambda *_: [])
    return lambda *names: monkeypatch.setattr(supervisor, "PROBLEMS", names)


def test_it_goes_on_past_wrong_failing_and_crashing_operators(broken_device, capfd):
    broken_device("rms_norm", "silu_mul", "scale", "take_rows", "replace_rows")
    with pytest.raises(SystemExit, match="1"):
        main(["check", "--self-test"])
    lines = [" ".join(line.split()) for line in capfd.readouterr().out.splitlines()]
    starts = [
        "FAILED rms_norm OSError: cannot open <path>/norm.so",
        "FAILED silu_mul off by",
        "FAILED scale the process exited",
        "FAILED take_rows",
        "ok replace_rows",
        "",
        "4 of 5 checks failed",
    ]
    assert [line[: len(start)] for line, start in zip(lines[-7:], starts, strict=True)] == starts
    assert "driver sim (driver 1.0)" in lines


@pytest.mark.heavy
def test_it_goes_on_past_an_operator_that_hangs(broken_device, monkeypatch):
    broken_device("route", "embed")
    monkeypatch.setattr(supervisor, "_OPERATOR_SECONDS", 5)
    assert failures(supervisor.self_test("auto", "auto")) == {"route": "no answer within 5 s"}


@pytest.mark.heavy
def test_the_simulated_accelerator_passes(plug_in_sim):
    plug_in_sim(attention="decode", host_lengths="refreshed")
    assert failures(supervisor.self_test("auto", "auto")) == {}


@pytest.mark.heavy
def test_what_a_driver_prints_stays_out_of_the_report():
    root = Path(__file__).parents[2]
    environment = os.environ | {
        "PYTHONPATH": f"{root}:{root}/tests/support/standin/site",
        "JUMAR_NPU": '{"chip": "310p", "can_capture": false, "driver": "24.1.0"}',
    }
    command = [sys.executable, "-m", "jumar", "check", "--self-test", "--json"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    (failed,) = [result for result in json.loads(done.stdout)["results"] if not result["passed"]]
    assert done.returncode == 1 and "not supportted" in done.stderr
    assert failed["name"] == "its graphs" and "24.1.0" in failed["detail"] and "/tmp" not in failed["detail"]


def on_the_stand_in(meddle=None):
    if meddle:
        meddle()
    return supervisor.self_test("auto", "auto")


@pytest.mark.heavy
@pytest.mark.parametrize(("chip", "dtype"), [("a2", "bfloat16"), ("310p", "float16")])
def test_the_stand_in_passes(npu_host, chip, dtype):
    report = npu_host.call(on_the_stand_in, npu={"chip": chip})
    assert failures(report) == {}
    assert report.environment["dtype"] == dtype and "26.0.RC1" in report.environment["driver"]


@pytest.mark.heavy
def test_a_vendor_operator_that_means_something_else_shows_in_the_model_too(npu_host):
    def meddle():
        from tests.support.standin.operators import rowwise

        rotate = rowwise._rotate
        rowwise._rotate = lambda x, cos, sin, mode="half": rotate(x, cos, -sin, mode)

    failed = failures(npu_host.call(on_the_stand_in, meddle))
    assert {"rotate_and_cache", "tiny model"} <= failed.keys() and "linear" not in failed


@pytest.mark.heavy
@pytest.mark.parametrize("operator", ["sample", "penalize", "mask_logits"])
def test_the_model_shows_sampling_that_does_nothing(monkeypatch, operator):
    def idle(ops, logits, *_):
        return ops.greedy(logits) if operator == "sample" else logits

    monkeypatch.setattr(CpuOperators, operator, idle)
    assert not check_model("cpu", torch.float32)[0].passed


def test_a_device_that_is_only_planned_for_is_refused(capsys):
    assert main(["check", "--self-test", "--device", "ascend-a2"]) == 1
    assert "needs the device itself" in capsys.readouterr().err


def test_a_dtype_that_the_device_lacks_is_the_only_finding(npu_host):
    report = npu_host.call(supervisor.self_test, "auto", "bfloat16", npu={"chip": "310p"})
    assert [(result.name, result.passed) for result in report.results] == [("opening the device", False)]


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        ([[100.0, 0], [1, 0.5]], [[100.0, 0], [1, 0]], 0.5),
        ([[torch.nan, 1]], [[1.0, 1]], torch.inf),
        ([[1e-9]], [[0.0]], torch.inf),
        ([[1.0], [1]], [[1.0]], torch.inf),
        ([1001], [1000], torch.inf),
    ],
)
def test_errors_are_measured_row_by_row(found, expected, error):
    assert relative_error(torch.tensor(found), torch.tensor(expected)) == error


def test_a_report_names_no_person_host_or_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/Users/Ada Byron")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "lab-7")
    text = 'ada@lab-7:\n File "/Users/Ada Byron/secret/run.py" reads /data/plan. It has and/or 3/4 of ~/x'
    assert (
        publishable(text) == '<user>@<host>: File "<path>/run.py" reads <path>. It has and/or 3/4 of <path>'
    )
