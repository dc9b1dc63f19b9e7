"""The device's collectives under capture, in a group of one, which is all that a lone GPU can show."""

from collections.abc import Iterator
from pathlib import Path

import torch

from gpu.report import Row
from gpu.workload import Workload
from jumar.backends.accelerator import AcceleratorBackend
from jumar.ops.backend import find_backend
from jumar.ops.group import Rendezvous

_NAME = "collectives under capture"


def check(workload: Workload) -> Iterator[Row]:
    backend = find_backend(workload.device)()
    if not isinstance(backend, AcceleratorBackend) or not hasattr(backend, "collectives"):
        yield Row(_NAME, "skipped", "this device has no library of collectives")
        return
    group = backend.join(Rendezvous(0, 1, str(Path(workload.scratch, "store")), timeout=30))
    x = torch.zeros(4, 1024, dtype=torch.bfloat16, device=backend.device)

    def exchange() -> torch.Tensor:
        return group._gather(group.all_reduce(x * 2))[0]  # `all_gather` would see that it is alone

    exchange()
    pool = backend.graph_pool()
    pool.begin()
    result = exchange()
    graph, right = pool.end(), []
    for _ in range(3):
        x.copy_(torch.randn(x.shape))
        graph.replay()
        right.append(torch.equal(result.cpu(), x.cpu() * 2))
    yield Row(_NAME, "ok" if all(right) else "FAILED", f"{backend.collectives}: all-reduce and all-gather")
