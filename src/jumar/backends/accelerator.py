"""The base for accelerators whose torch module mirrors `torch.cuda`: graphs, copies, memory and collectives."""

import datetime
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from jumar.ops.backend import Backend, Memory, TooFewDevices
from jumar.ops.graph import GraphPool, Run
from jumar.ops.group import DistributedGroup, Group, Rendezvous
from jumar.ops.link import Link
from jumar.ops.transfers import Download, Transfers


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
    """Captures into the device's own graph objects, on a side stream and in one memory pool.

    `runtime` is `torch.cuda` or its like, and `new_graph` its graph class. A subclass's `alias` should return a
    tensor that does not own its memory. Otherwise every size keeps its own logits and eager pieces' inputs.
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


class PinnedTransfers(Transfers):
    """Copies that queue behind the device's work, so that the host never waits for the step it just launched.

    Each copy has pinned memory of its own, which is written once, so no later step can race with it. That is
    cheap: torch's allocator keeps pinned blocks, and hands one out again when its copy is done.
    """

    def __init__(self, device: torch.device, runtime: Any) -> None:
        super().__init__(device)
        self._runtime = runtime

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    def upload(self, array: NDArray[Any]) -> Tensor:
        return self._stage(array).to(self.device, non_blocking=True)

    def upload_all(self, *arrays: NDArray[Any]) -> list[Tensor]:
        """They are of int32 or float32."""
        words = self.upload(np.concatenate([array.reshape(-1).view(np.int32) for array in arrays]))
        parts = words.split_with_sizes([array.size for array in arrays])
        typed = [
            p if a.dtype == np.int32 else p.view(torch.float32) for p, a in zip(parts, arrays, strict=True)
        ]
        return [p if a.ndim == 1 else p.view(a.shape) for p, a in zip(typed, arrays, strict=True)]

    def upload_into(self, target: Tensor, array: NDArray[Any]) -> None:
        target.copy_(self._stage(array), non_blocking=True)

    def download(self, *tensors: Tensor) -> Download:
        fetch = self._fetch(tensors)
        return lambda: [copy.tolist() for copy in fetch()]

    def download_floats(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        fetch = self._fetch([tensor])
        return lambda: fetch()[0].float().numpy().copy()  # so that the pinned block is free again

    def _fetch(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        copies = [self.pinned(t.shape, t.dtype).copy_(t, non_blocking=True) for t in tensors]
        arrived = self._runtime.Event()
        arrived.record()

        def read() -> list[Tensor]:
            arrived.synchronize()
            return copies

        return read

    def _stage(self, array: NDArray[Any]) -> Tensor:
        staged = self.pinned(array.shape, torch.from_numpy(array).dtype)
        staged.numpy()[...] = array  # torch's own copy would wake its threads
        return staged


class AcceleratorGroup(DistributedGroup):
    """Collectives that queue on the device, where a graph can capture them."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums in place and in the library's own order, so it is not batch-invariant."""
        x = x.contiguous()
        self.process_group.allreduce([x]).wait()
        return x


class AcceleratorBackend(Backend):
    """One rank's accelerator, driven through its torch module.

    A subclass adds `describe`, `operators`, `graph_support`, `graph_pool`, `fingerprint` and `explain`.
    """

    steps_in_flight = 2
    measures_memory = True
    graph_overhead = 512 << 20

    collectives: ClassVar[str]
    """The name of the device's library in torch.distributed."""

    def __init__(self, index: int = 0, sharing: int = 1) -> None:
        self.runtime = self.load_runtime()
        if (count := self.runtime.device_count()) < (needed := max(sharing, index + 1)):
            raise TooFewDevices(
                f"{needed} rank(s) need a {self.device_type} device each, but {count} can be seen. "
                f"Lower tensor_parallel_size, pipeline_parallel_size or data_parallel_size, or list more in "
                f"{self.visibility_variable}."
            )
        self.runtime.set_device(index)
        self.device = torch.device(self.device_type, index)

    @classmethod
    def load_runtime(cls) -> Any:
        """`torch.cuda` or its like."""
        return getattr(torch, cls.device_type)

    def memory(self) -> Memory:
        self._release_cached_memory()
        free, total = self.runtime.mem_get_info()
        return Memory(total, free)

    def peak_memory(self, run: Callable[[], object]) -> int:
        # Reserved and not allocated bytes, as the gaps between tensors are lost to the KV cache too.
        self._release_cached_memory()
        self.runtime.reset_peak_memory_stats()
        before = self.runtime.memory_reserved()
        run()
        self.runtime.synchronize()
        return self.runtime.max_memory_reserved() - before

    def transfers(self) -> Transfers:
        return PinnedTransfers(self.device, self.runtime)

    def join(self, rendezvous: Rendezvous) -> Group:
        group = AcceleratorGroup(self._meet(rendezvous))
        # The first collective makes the communicator. That needs the store, which is soon gone, and takes
        # memory that the KV cache must not count on.
        group.all_reduce(torch.zeros(1, device=self.device))
        return group

    def link(self, rendezvous: Rendezvous) -> Link:
        # Not through `join`: messages get a communicator of their own, and one for collectives would lie idle.
        return Link(self._meet(rendezvous), self.device)

    def _meet(self, rendezvous: Rendezvous) -> Any:
        """Make the library's own process group, whose calls do not pass through torch's dispatcher."""
        # Or a thread would ask the store every second whether to write a dump, and warn that it is gone.
        os.environ[f"TORCH_{self.collectives.upper()}_DUMP_ON_TIMEOUT"] = "0"
        # What `init_process_group` calls. That makes one group a process, and `new_group` would have every
        # rank take part in making every group.
        c10d: Any = dist.distributed_c10d
        made, _ = c10d._new_process_group_helper(
            rendezvous.size,
            rendezvous.rank,
            [],
            dist.Backend(self.collectives),
            rendezvous.store(),
            rendezvous.name,
            timeout=datetime.timedelta(seconds=rendezvous.timeout),
        )
        return made._get_backend(self.device)

    def _release_cached_memory(self) -> None:
        self.runtime.synchronize()
        self.runtime.empty_cache()
