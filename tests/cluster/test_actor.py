"""An actor's child and the engine's end of it, on loopback and with no Ray."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from jumar import LLM, ConfigError
from jumar.backends.accelerator import AcceleratorBackend
from jumar.backends.cpu.backend import CpuBackend
from jumar.backends.cpu.group import _share_memory
from jumar.executor.ray.actor import SILENCE_SECONDS, ChildEnvironment, RayWorkerActor, RemoteChild
from jumar.executor.ray.workers import carried_variables
from jumar.ops.group import Rendezvous
from jumar.processes import dumps
from tests.support.checkpoints import DATA
from tests.support.server import eventually

LOOPBACK = "127.0.0.1"
PLAIN = ChildEnvironment({}, {}, ())


def start(launch=PLAIN, meanwhile=lambda invitation: None):
    def evaluate(connection):
        while True:
            connection.send(eval(connection.recv(), {"__import__": __import__}))

    keeper = RayWorkerActor()
    invitation = keeper.invite(LOOPBACK)
    meanwhile(invitation)
    return RemoteChild(LOOPBACK, invitation, partial(keeper.start, launch), dumps(evaluate))


def ask(child, expression):
    child.connection.send(expression)
    return child.connection.recv()


def test_the_hosts_own_variables_beat_the_engines_but_not_the_seats(monkeypatch, tmp_path):
    (tmp_path / "only_here.py").write_text("value = 7")
    for name in "BC":
        monkeypatch.setenv(f"JUMAR_{name}", "host")
    defaults = {f"JUMAR_{name}": "engine" for name in "ABC"}
    child = start(ChildEnvironment(defaults, {"JUMAR_C": "seat"}, (str(tmp_path),)))
    assert ask(child, "[__import__('os').environ['JUMAR_' + n] for n in 'ABC']") == ["engine", "host", "seat"]
    assert ask(child, "__import__('only_here').value") == 7
    child.stop()
    assert child.fate() == "on 127.0.0.1 exited with status 0"


def test_a_death_is_told():
    child = start()
    os.kill(child.pid, signal.SIGKILL)
    assert "was killed by SIGKILL" in child.fate()
    child.stop()


def test_a_frozen_child_is_killed_when_stopped():
    child = start()
    os.kill(child.pid, signal.SIGSTOP)
    child.stop(grace=0)
    assert not psutil.pid_exists(child.pid)


def test_a_connection_without_the_secret_is_turned_away():
    strays = []

    def connect_first(invitation):
        strays.append(socket.create_connection((LOOPBACK, invitation.port), 10))
        strays[0].sendall(bytes(32))

    child = start(meanwhile=connect_first)
    with strays[0] as stray:
        assert stray.recv(1) == b""
    assert ask(child, "6 * 7") == 42
    child.stop()
    eventually(lambda: not psutil.pid_exists(child.pid))


def test_silent_connections_do_not_hold_up_a_start():
    with ExitStack() as strays:

        def connect_first(invitation):
            for number in range(3 * SILENCE_SECONDS):
                stray = strays.enter_context(socket.create_connection((LOOPBACK, invitation.port), 10))
                stray.sendall(b"GET" * (number % 2))

        child = start(meanwhile=connect_first)
    assert ask(child, "6 * 7") == 42
    child.stop()


def test_which_variables_travel(monkeypatch):
    class Device(AcceleratorBackend):
        cluster_variables = ("HCCL_",)

    sent, kept = {"HF_TOKEN", "JUMAR_PLUGINS", "HCCL_BUFFSIZE"}, {"VLLM_API_KEY", "HCCL_IF_IP", "PATH"}
    for name in sent | kept - {"PATH"}:
        monkeypatch.setenv(name, "1")
    assert carried_variables(Device).keys() & (sent | kept) == sent
    assert "HCCL_BUFFSIZE" not in carried_variables(CpuBackend)


def test_only_ranks_at_one_address_keep_to_loopback():
    everyone = Rendezvous(2, 4, ("a", 1), 1, ("a", "a", "b", "b"))
    stage, link = everyone.among([2, 3], "stage"), everyone.among([0, 2], "link")
    assert (stage.rank, stage.on_one_host, stage.address) == (0, True, LOOPBACK)
    assert (link.rank, link.on_one_host, link.address) == (1, False, "b")


def test_a_file_that_only_has_the_shared_memorys_numbers_is_left_alone(tmp_path):
    """As when rank 0 is in another container with the same address."""
    with (tmp_path / "unrelated").open("w+b") as file:
        file.truncate(4096)
        from_rank_0 = [os.getpid(), file.fileno(), 1234]
        group = SimpleNamespace(rank=1, exchange=lambda own: [from_rank_0 if len(own) == 3 else [True], own])
        assert _share_memory(group, 4096) is None


def test_without_ray_the_error_names_the_extra(monkeypatch, tiny_model):
    monkeypatch.setitem(sys.modules, "ray", None)
    # A child would find Ray, and start it outside any namespace.
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("a process was started"))
    for replicas in (1, 2):
        with pytest.raises(ConfigError, match=r"needs Ray.*'\.\[ray\]'"):
            LLM(tiny_model, distributed_executor_backend="ray", data_parallel_size=replicas)


@pytest.mark.heavy
def test_other_back_ends_do_not_import_ray():
    script = (
        "import sys, jumar\n"
        f"jumar.LLM({str(DATA / 'tiny-qwen3-moe')!r}, distributed_executor_backend='mp').generate('a')\n"
        "assert not [name for name in sys.modules if 'ray' in name.split('.')]"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
