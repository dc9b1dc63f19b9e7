"""What accelerators share, where the engine's own tests on the simulated one do not show it."""

import sys
from functools import partial

import pytest
import torch

from jumar.backends.accelerator import AcceleratorBackend
from jumar.ops.group import Rendezvous
from tests.support.ranks import ForkedChild
from tests.support.sim.backend import SimBackend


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


class OverGloo(AcceleratorBackend):
    """Gloo stands in for NCCL, whose objects have the same methods."""

    collectives, device = "gloo", torch.device("cpu")
    describe = operators = graph_support = graph_pool = None

    def __init__(self):
        pass


def in_three_stages_of_two(rank, folder, connection):
    backend, everyone = OverGloo(), Rendezvous(rank, 6, str(folder / "ranks"), 30)
    inlet, outlet = (
        backend.link(everyone.among([sender, sender + 2], f"link {sender}")) if 0 <= sender < 4 else None
        for sender in (rank - 2, rank)
    )
    first = rank - rank % 2
    group = backend.join(everyone.among([first, first + 1], f"stage {first}"))
    connection.send("met")
    connection.recv()

    x = torch.tensor([[1.0, 2.0], [3.0, 4.0]]) * 10 ** (rank % 2)
    if inlet:
        inlet.receive([x])
    if outlet:
        outlet.send([2 * x], ahead=0)
    connection.send((group.all_gather(x, 3).tolist(), group.all_reduce(x.T).tolist()))
    connection.recv()


@pytest.mark.heavy
def test_ranks_join_and_link_through_torch_distributed_and_outlast_their_meeting_place(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    children = [ForkedChild(partial(in_three_stages_of_two, rank, tmp_path)) for rank in range(6)]

    def replies():
        return [child.connection.poll(60) and child.connection.recv() for child in children]

    try:
        assert replies() == ["met"] * 6
        (tmp_path / "ranks").unlink()
        for child in children:
            child.connection.send("go")
        assert replies() == [
            ([[n, 2 * n, 10 * n], [3 * n, 4 * n, 30 * n]], [[11 * n, 33 * n], [22 * n, 44 * n]])
            for n in (1, 1, 2, 2, 4, 4)
        ]
    finally:
        for child in children:
            child.stop()
