"""What accelerators share, where the engine's own tests on the simulated one do not show it."""

import sys
from functools import partial

import pytest
import torch

from jumar.backends.accelerator import AcceleratorBackend
from jumar.ops.group import Rendezvous
from tests.ranks import ForkedChild
from tests.sim.backend import SimBackend


def test_the_results_of_eager_pieces_share_memory_once_capture_has_dropped_them(device_process):
    def body():
        backend = SimBackend()
        pool, large = backend.graph_pool(), torch.arange(24.0, device=backend.device).view(6, 4)
        first, second = pool.adopt(large), pool.adopt(large.T)
        assert first.data_ptr() != second.data_ptr() and second.stride() == (1, 4)
        alias, free = pool.alias(first), backend.memory().free
        del first
        third = pool.adopt(large[:2])
        assert (third.data_ptr(), backend.memory().free) == (alias.data_ptr(), free)
        assert (third.tolist(), second.tolist()) == (large[:2].tolist(), large.T.tolist())

    device_process.call(body)


@pytest.mark.heavy
def test_ranks_join_through_torch_distributed(tmp_path, monkeypatch):
    """Gloo stands in for NCCL, whose objects have the same methods."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")

    def rank(number, connection):
        backend = type("Backend", (), {"collectives": "gloo", "device": torch.device("cpu")})
        group = AcceleratorBackend.join(backend, Rendezvous(number, 2, str(tmp_path / "ranks"), 30))
        x = torch.tensor([[1.0, 2.0], [3.0, 4.0]]) * 10**number
        connection.send((group.all_gather(x, 3).tolist(), group.all_reduce(x.T).tolist()))
        connection.recv()

    children = [ForkedChild(partial(rank, number)) for number in range(2)]
    try:
        replies = [child.connection.poll(60) and child.connection.recv() for child in children]
    finally:
        for child in children:
            child.stop()
    assert replies == [([[1, 2, 10], [3, 4, 30]], [[11, 33], [22, 44]])] * 2
