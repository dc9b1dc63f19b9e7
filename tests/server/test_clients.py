"""Clients that leave, dawdle or crowd in."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.server import events_of, eventually, reply_to

ENDLESS = {"prompt": "a", "n": 64, "max_tokens": 2000, "ignore_eos": True}
# Far more than the kernel's buffers hold.
BULKY = {"prompt": "a", "n": 8, "max_tokens": 1500, "ignore_eos": True, "seed": 0, "logprobs": 20}
STEPS = "vllm:iteration_tokens_total_count"


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_blocks_within_two_steps(server, stream):
    def aborted():
        return server.metric("vllm:request_success_total", finished_reason="abort")

    before = aborted()
    connection = server.send("/v1/completions", ENDLESS | {"stream": stream})
    eventually(lambda: server.metric("vllm:kv_cache_usage_perc") > 0)
    with server.engine_frozen():
        connection.close()
        eventually(lambda: aborted() == before + 64)
        steps = server.metric(STEPS)
    server.wait_until_idle()
    assert server.metric(STEPS) <= steps + 2


def test_a_stop_string_ends_the_sequence_in_the_engine(guarded):
    steps = guarded.metric(STEPS)
    assert guarded.complete(stop="a", seed=0, max_tokens=2000).choices[0].finish_reason == "stop"
    guarded.wait_until_idle()
    assert guarded.metric(STEPS) < steps + 2000


def test_a_client_that_leaves_while_sending_leaves_no_trace(server):
    server.send(
        "/v1/completions", b'{"pro', {"Content-Type": "application/json", "Content-Length": "99"}
    ).close()
    server.complete()
    assert "Traceback" not in server.log


def test_a_slow_reader_holds_nobody_up_and_loses_nothing(server):
    slow = server.send("/v1/completions", BULKY | {"stream": True}, receive_buffer=4096)
    whole = server.complete(**BULKY | {"logprobs": None})
    server.wait_until_idle()

    chunks = [event["choices"][0] for event in events_of(reply_to(slow))]
    for choice in whole.choices:
        assert "".join(chunk["text"] for chunk in chunks if chunk["index"] == choice.index) == choice.text
    # What it missed was joined, not queued.
    assert max(len(chunk["logprobs"]["tokens"]) for chunk in chunks) > 500


@pytest.mark.skipif(not psutil.LINUX, reason="needs TCP_USER_TIMEOUT")
def test_a_client_that_has_stopped_reading_is_dropped(guarded):
    def is_connected():
        return any(found.raddr == address for found in psutil.Process(guarded.process.pid).net_connections())

    stuck = guarded.send("/v1/completions", BULKY | {"stream": True}, receive_buffer=4096)
    address = stuck.sock.getsockname()
    eventually(is_connected)
    eventually(lambda: not is_connected())
    guarded.wait_until_idle()
    with pytest.raises(ConnectionResetError):
        reply_to(stuck)


def test_answers_do_not_depend_on_the_crowd(server):
    def ask(seed):
        return server.complete("x" * (seed + 1), seed=seed, max_tokens=30, logprobs=1).choices

    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(ask, range(24))) == list(map(ask, range(24)))
