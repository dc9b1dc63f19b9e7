"""One rank's accelerator, driven through its torch module."""

import datetime
import os
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from jumar.backends.accelerator.transfers import PinnedTransfers
from jumar.ops.backend import Backend, Memory, TooFewDevices
from jumar.ops.group import DistributedGroup, Group, Rendezvous
from jumar.ops.link import Link
from jumar.ops.transfers import Transfers


class AcceleratorGroup(DistributedGroup):
    """Collectives that queue on the device, where a graph can capture them."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """In the library's own order, and in place."""
        x = x.contiguous()
        self.process_group.allreduce([x]).wait()
        return x


class AcceleratorBackend(Backend):
    """A subclass adds `describe`, `operators`, `graph_support`, `graph_pool`, `fingerprint` and `explain`."""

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
        """The library's own object, whose calls do not pass through torch's dispatcher."""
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
