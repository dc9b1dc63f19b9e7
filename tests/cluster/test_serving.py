"""`jumar serve` on a real Ray cluster of two hosts, which have two CPUs each."""

import json
import socket
from contextlib import ExitStack, contextmanager
from itertools import product

import pytest

from tests.support.checkpoints import DATA
from tests.support.cluster import ray_cluster
from tests.support.server import Server, eventually

pytestmark = pytest.mark.heavy

MODEL = DATA / "tiny-qwen3-moe-w8a8"
HOLDINGS = """
    import json, ray
    ray.init()
    groups = [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
    print(json.dumps([len(groups), ray.available_resources().get("CPU")]))
"""


@pytest.fixture(scope="module")
def hosts():
    with ray_cluster("--num-cpus=2") as hosts:
        yield hosts


@contextmanager
def serving(hosts, *flags):
    """Afterwards the server is killed, and must leave nothing in the cluster."""
    head, _ = hosts
    flags = "--distributed-executor-backend", "ray", *flags
    with head.inside(), Server(MODEL, *flags, env=head.environment) as server:
        yield server
    eventually(lambda: not any(host.workers() or host.actors() for host in hosts))
    eventually(lambda: head.run(HOLDINGS) == [0, 4])


def assert_expected_answers(server):
    for line in (MODEL / "expected.jsonl").read_text().splitlines():
        case = json.loads(line)
        reply = server.chat([{"role": "user", "content": case["user"]}], temperature=0, max_tokens=40)
        assert reply.choices[0].message.content == case["text"]
    report = server.request("/v1/graphs").json()
    assert (report["mode"], report["verified"], report["steps"]["eager"]) == ("FULL", True, 0)
    assert report["hazards"] == report["fallbacks"] == []


def shared_memory(worker):
    """The names of the files through which it exchanges."""
    return {mapping.path for mapping in worker.memory_maps() if "memfd:jumar" in mapping.path}


def test_tensor_and_expert_parallelism_across_hosts(hosts):
    with serving(hosts, "-tp", 4, "--enable-expert-parallel") as server:
        assert_expected_answers(server)
        for host in hosts:
            assert len(host.workers()) == 2
            for worker in host.workers():
                assert not shared_memory(worker)
                assert dict(host.listening(worker)).keys() == {host.address}


def test_a_pipeline_across_hosts_with_a_tensor_group_on_each(hosts):
    with serving(hosts, "-tp", 2, "-pp", 2, "--enable-expert-parallel") as server:
        assert_expected_answers(server)
        files = [[shared_memory(worker) for worker in host.workers()] for host in hosts]
        assert all(first and first == second for first, second in files)
        assert files[0] != files[1]
        assert f"on {hosts[1].address}, with 1 CPU each: rank 2, 3" in server.log

        # A health checker that is pointed at the wrong ports: the store's, Gloo's and Ray's.
        doors = hosts[0].listening(server.engine).union(*(h.listening(w) for h in hosts for w in h.workers()))
        doors = [door for door in doors if door[0] in (hosts[0].address, hosts[1].address)]
        assert len(doors) >= 5
        with ExitStack() as strays:
            for door, words in product(doors, (b"", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")):
                socket.create_connection(door, 10).close()
                strays.enter_context(socket.create_connection(door, 10)).sendall(words)
            assert_expected_answers(server)
        assert_expected_answers(server)
        assert "has stopped" not in server.log


def test_a_tensor_group_that_fits_one_host_stays_there(hosts):
    head, other = hosts
    with serving(hosts, "-tp", 2) as server:
        assert_expected_answers(server)
        assert (len(head.workers()), other.workers()) == (2, [])
        for worker in head.workers():
            assert shared_memory(worker) and dict(head.listening(worker)).keys() <= {"127.0.0.1"}
