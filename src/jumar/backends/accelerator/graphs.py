"""Capture into the device's own graph objects, on a side stream and in one memory pool."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from jumar.ops.graph import GraphPool, Run


class DeviceRun(Run):
    def __init__(self, graph: Any, held: object) -> None:
        """`held` owns memory of which the graph has only the addresses."""
        self.graph = graph
        self._held = held

    def replay(self) -> None:
        self.graph.replay()


def _users(block: Tensor) -> int:
    return torch._C._storage_Use_Count(block.untyped_storage()._cdata)


class DevicePool(GraphPool):
    """`runtime` is `torch.cuda` or its like, and `new_graph` its graph class.

    A subclass should give `alias` a tensor that does not own its memory. Otherwise every size keeps its own
    logits, and its own copy of whatever crosses into an eager piece.
    """

    def __init__(self, runtime: Any, new_graph: Callable[[], Any]) -> None:
        self.runtime = runtime
        self.stream = runtime.Stream()  # only one, as the allocator reuses a block on its own stream alone
        self._new_graph = new_graph
        self._handle = runtime.graph_pool_handle()
        self._blocks: list[tuple[Tensor, int]] = []  # for `adopt`, each with its count of users when idle
        # The pool cannot take over what the allocator has cached, and under capture that cannot be freed.
        runtime.synchronize()
        runtime.empty_cache()

    def begin(self) -> None:
        # Not `runtime.graph`: it empties the allocator's cache for each run, and stays on the side stream
        # after a failure.
        self._graph = self._new_graph()
        self.stream.wait_stream(self.runtime.current_stream())
        with ExitStack() as capturing:
            capturing.enter_context(self.runtime.stream(self.stream))
            # The collectives' watchdog polls events from a thread of its own, which "global" would refuse.
            self._graph.capture_begin(pool=self._handle, capture_error_mode="thread_local")
            self._capturing = capturing.pop_all()

    def end(self) -> DeviceRun:
        graph, self._graph = self._graph, None
        with self._capturing, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Graph is empty")  # as between two pieces in a row
            graph.capture_end()
        self.runtime.current_stream().wait_stream(self.stream)
        return DeviceRun(graph, self._blocks)

    def adopt(self, tensor: Tensor) -> Tensor:
        """The device's pool serves only captured code, so these copies share blocks of their own."""
        copy = tensor.clone()
        if copy.device.type == "cpu":
            return copy
        for block, idle in self._blocks:
            if block.dtype == copy.dtype and len(block) >= copy.numel() and _users(block) == idle:
                break
        else:
            block = copy.new_empty(copy.numel())
            self._blocks.append((block, _users(block)))
        return block.as_strided(copy.shape, copy.stride()).copy_(copy)
