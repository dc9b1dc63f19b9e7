"""500 streams on two replicas, one on each host, while a worker is killed, one is frozen and a host is cut off."""

import json
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import ray_cluster
from tests.support.server import PATIENCE, Server, eventually

pytestmark = pytest.mark.heavy

REQUESTS, AT_ONCE = 500, 32
STEP_DEADLINE = 15  # longer than it takes to notice a silent host, so that each fault is found in its own way
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 20, "maxLength": 30},
        "tags": {"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 3, "maxItems": 5},
    },
    "required": ["name", "tags"],
    "additionalProperties": False,
}
KINDS = [
    {"temperature": 0, "ignore_eos": True},
    {"temperature": 1.1, "top_p": 0.95, "ignore_eos": True},
    {"temperature": 0.7, "repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.4},
    {"temperature": 1, "stop": ["q", "Z", "ab"], "min_tokens": 20},
    {
        "temperature": 1,
        "max_tokens": 400,
        "structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True},
    },
]
# The server, which also tells how many of a lost replica's answers had tokens already.
WATCHED_SERVER = """
import sys
from jumar.cli.main import main
from jumar.replicas.request_table import RequestTable

def lose(self, replica, loss, lose=RequestTable.lose):
    begun = sum(entry.replica == replica and bool(entry.generated) for entry in self._entries.values())
    print(f"lost in mid-answer: {begun}", flush=True)
    return lose(self, replica, loss)

RequestTable.lose = lose
sys.exit(main())
"""


def stream(server, number):
    fields = {"seed": number, "max_tokens": 80} | KINDS[number % len(KINDS)]
    *chunks, last = server.complete(
        f"Request {number}:", stream=True, stream_options={"include_usage": True}, **fields
    )
    choices = [chunk.choices[0] for chunk in chunks]
    (reason,) = [choice.finish_reason for choice in choices if choice.finish_reason]
    return "".join(choice.text for choice in choices), reason, last.usage.completion_tokens


def run(server, numbers, fault=lambda: None):
    """The fault comes when a third of them have finished."""
    finished = threading.Semaphore(0)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        futures = [pool.submit(stream, server, number) for number in numbers]
        for future in futures:
            future.add_done_callback(lambda _: finished.release())
        assert all(finished.acquire(timeout=PATIENCE) for _ in range(len(numbers) // 3))
        fault()
        return [future.result() for future in futures]


def test_no_request_is_lost_and_no_text_changes(tiny_model, record_property):
    # With small batches the replicas always have a queue, so a fault cannot find one idle.
    flags = ["--distributed-executor-backend", "ray", "-dp", 2, "-tp", 2, "--max-num-seqs", 4]
    with ray_cluster("--num-cpus=2") as (head, other), head.inside():
        env = head.environment | {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": str(STEP_DEADLINE)}
        with Server(tiny_model, *flags, env=env, program=("-c", WATCHED_SERVER)) as server:
            undisturbed = run(server, range(REQUESTS))
            assert "has stopped" not in server.log
            assert len({text for text, _, _ in undisturbed[1::5]}) == REQUESTS // 5
            assert Counter(reason for _, reason, _ in undisturbed[3::5])["stop"] > 10
            assert all(json.loads(text).keys() == {"name", "tags"} for text, _, _ in undisturbed[4::5])

            # Whose deadline passes first: the engine's, or that of the rank which waits for the frozen one.
            frozen = (
                rf"did not answer within {STEP_DEADLINE} s|hangs: the others have waited {STEP_DEADLINE} s"
            )
            faults = [
                (range(170), lambda: other.workers()[0].kill(), "was killed by SIGKILL"),
                (range(170, 340), lambda: head.workers()[1].suspend(), frozen),
                (range(340, REQUESTS), lambda: other.set_link("down"), f"on {other.address} was cut off"),
            ]
            disturbed = []
            for numbers, fault, cause in faults:
                eventually(lambda: server.metric("jumar:replicas_up") == 2)
                assert len(head.workers()) == len(other.workers()) == 2
                disturbed += run(server, numbers, fault)
                assert re.search(cause, re.findall("has stopped: .*", server.log)[-1]), server.log
                assert server.request("/health").status == 200

            assert disturbed == undisturbed
            interrupted = [int(count) for count in re.findall(r"lost in mid-answer: (\d+)", server.log)]
            record_property("interrupted in mid-answer", interrupted)
            assert len(interrupted) == len(faults) and all(interrupted), server.log

            # Nobody could tell them, and yet they let go of their devices.
            eventually(lambda: not other.workers())
            other.power_off()
            other.set_link("up")
            other.join(head, "--num-cpus=2")
            eventually(lambda: server.metric("jumar:replicas_up") == 2)
            assert len(other.workers()) == 2
            assert run(server, range(60)) == undisturbed[:60]
