"""Starting, failing and stopping. Most of these end their server, so each has its own."""

import re
import signal
import socket
import subprocess
import sys
import textwrap
from contextlib import closing, nullcontext
from pathlib import Path

import openai
import psutil
import pytest

from tests.support.server import PATIENCE, Server, events_of, eventually, is_gone, reply_to

BODY = {"prompt": "a", "max_tokens": 50, "ignore_eos": True}


def failed_start(model, *flags):
    command = [sys.executable, "-m", "jumar", "serve", str(model), "--port", "0", *map(str, flags)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def two_waiting_requests(server):
    """With the engine frozen. A stream's headers come once the request is in the queue."""
    whole = server.send("/v1/completions", BODY)
    eventually(lambda: server.metric("vllm:num_requests_waiting") == 1)
    return whole, server.complete(**BODY, stream=True)


def assert_both_fail(whole, stream, reason):
    reply = reply_to(whole)
    assert (reply.status, reply.error["type"]) == (503, "server_error")
    assert reason in reply.error["message"]
    with pytest.raises(openai.APIError, match=reason):
        list(stream)


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


def test_a_taken_port_fails_before_the_model_is_looked_at(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is in use" in failed_start(tmp_path / "absent", "--port", port)


def test_an_engine_that_cannot_start_gives_its_reason(tiny_model):
    assert "(Unheard) is not supported" in failed_start(
        tiny_model, "--hf-overrides", '{"architectures": ["Unheard"]}'
    )


def assert_both_answer(whole, stream):
    assert reply_to(whole).json()["usage"]["completion_tokens"] == 50
    assert list(stream)[-1].choices[0].finish_reason == "length"


def test_a_dead_engine_is_restarted_and_its_clients_get_their_answers(tiny_model):
    with Server(tiny_model, key="from-env", env={"VLLM_API_KEY": "from-env"}) as server:
        assert server.request("/version", headers={}).status == 401
        with server.engine_frozen():
            waiting = two_waiting_requests(server)
            server.engine.kill()
        eventually(lambda: "killed by SIGKILL" in server.log)
        assert server.request("/health").status == server.request("/v1/graphs").status == 200
        assert_both_answer(*waiting)
        assert server.metric("jumar:resumed_requests_total") == 2
        assert server.metric("jumar:replica_restarts_total") == server.metric("jumar:replicas_up") == 1
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log


def test_a_stalled_engine_is_found_out_and_replaced(tiny_model):
    deadlines = {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "5", "VLLM_RPC_TIMEOUT": "200"}
    with Server(tiny_model, env=deadlines) as server:
        with server.engine_frozen():
            assert "VLLM_RPC_TIMEOUT" in server.request("/health").error["message"]
        eventually(lambda: server.request("/health").status == 200)
        with server.engine_frozen():
            waiting = two_waiting_requests(server)
            assert server.request("/health").status == 200  # so far, it is only a long step
            assert_both_answer(*waiting)
            assert "silent for 5 s" in server.log and is_gone(server.engine)


def test_a_hung_rank_is_named(tiny_model):
    # Gloo does not know who is late, so the engine takes its longest to find out.
    env = {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "5", "JUMAR_CPU_SHARED_MEMORY": "0"}
    with Server(tiny_model, "-tp", 2, "--enforce-eager", env=env) as server:
        ranks = server.engine.children()
        ranks[-1].suspend()
        with closing(server.send("/v1/completions", BODY)):
            eventually(lambda: "the engine has stopped" in server.log)
        assert re.search(r"has stopped: (Rank|Worker) \d", server.log)
        eventually(lambda: all(map(is_gone, ranks)))


def test_sigterm_lets_running_requests_finish(tiny_model):
    with Server(tiny_model, "--skip-tokenizer-init") as server:
        body = BODY | {"prompt": [1], "stream": True, "logprobs": 0}
        assert server.request("/v1/completions", BODY).status == 400
        with server.engine_frozen():
            running = server.send("/v1/completions", body)
            eventually(lambda: server.metric("vllm:num_requests_waiting") == 1)
            server.process.terminate()
            server.engine.terminate()  # as systemd does
            eventually(lambda: refuses_connections(server))
        chunks = [event["choices"][0] for event in events_of(reply_to(running))]
        assert sum(len(chunk["logprobs"]["tokens"]) for chunk in chunks) == 50
        assert server.process.wait(PATIENCE) == 0
        assert is_gone(server.engine)
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("timeout", "signals"), [(0.2, [signal.SIGTERM]), (9999, [signal.SIGTERM, signal.SIGINT])]
)
def test_the_drain_ends_at_its_deadline_or_a_second_signal(tiny_model, timeout, signals):
    with Server(tiny_model, "--shutdown-timeout", timeout) as server, server.engine_frozen():
        unfinished_upload = server.send("/v1/completions", b"{", {"Content-Length": "99"})
        waiting = two_waiting_requests(server)
        for number in signals:
            server.process.send_signal(number)
            eventually(lambda: refuses_connections(server))
        assert_both_fail(*waiting, "shut down")
        assert server.process.wait(PATIENCE) == 0
        assert is_gone(server.engine)
        assert "Traceback" not in server.log
        unfinished_upload.close()


def test_no_child_survives_sigkill(tiny_model):
    with Server(tiny_model) as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        with server.engine_frozen() if psutil.LINUX else nullcontext():  # only Linux ends a hung child
            server.process.kill()
            eventually(lambda: all(map(is_gone, children)))


def test_a_model_registered_by_the_caller_reaches_the_engine(tiny_model, tmp_path):
    script = tmp_path / "launch.py"
    script.write_text(
        textwrap.dedent("""
        import sys
        from jumar import ModelRegistry
        from jumar.cli.main import main
        from jumar.models.qwen3 import Qwen3ForCausalLM

        class Own(Qwen3ForCausalLM):
            pass

        ModelRegistry.register_model("Own", Own)
        sys.exit(main())
        """)
    )
    with Server(tiny_model, "--hf-overrides", '{"architectures": ["Own"]}', program=[script]) as server:
        assert server.complete(**BODY).usage.completion_tokens == 50


def test_a_plugin_runs_in_the_engine_and_its_failed_step_is_reported(tiny_model, tmp_path):
    (tmp_path / "faulty.py").write_text(
        textwrap.dedent("""
        def install():
            from jumar.executor.workers import WorkerLost
            from jumar.executor.executor import ReplicaExecutor

            def collect(self):
                raise WorkerLost("Worker 1 died:\\nthe lines of its traceback")

            ReplicaExecutor.collect = collect
        """)
    )
    info = tmp_path / "faulty-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[jumar.general_plugins]\nfaulty = faulty:install\n")
    with Server(tiny_model, env={"PYTHONPATH": str(tmp_path)}) as server:
        message = server.request("/v1/completions", BODY).error["message"]
        assert message.endswith("The last time it ran alone, and Worker 1 died.")
        assert "the lines of its traceback" in server.log
        assert not psutil.LINUX or "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()
