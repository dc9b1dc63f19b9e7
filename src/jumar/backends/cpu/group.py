"""Ranks on CPUs meet over Gloo, and then exchange through shared memory wherever they have any."""

import datetime
import mmap
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from jumar.backends.cpu.launcher import CpuLauncher, as_rows
from jumar.ops.group import DistributedGroup, Group, PeerLost, Rendezvous
from jumar.ops.link import Link

# csrc/kernels/collectives.cpp has the layout.
_MAILBOX_BYTES = 128
_BUFFER_FLOATS = 1 << 19


def meet_over_gloo(rendezvous: Rendezvous) -> "dist.ProcessGroup":
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=rendezvous.address)]  # whatever GLOO_SOCKET_IFNAME says
    options._timeout = datetime.timedelta(seconds=rendezvous.timeout)
    return gloo(rendezvous.store(), rendezvous.rank, rendezvous.size, options)


def link_over_gloo(rendezvous: Rendezvous) -> Link:
    # Gloo's socket thread spins on a lock that a receiver holds while it asks for data. If that thread takes
    # the receiver's core on waking, as it does when all cores are busy, it spins for a whole time slice.
    with _batch_scheduling():
        return Link(meet_over_gloo(rendezvous), torch.device("cpu"))


@contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Threads started inside inherit SCHED_BATCH, unless the user has chosen a scheduling policy."""
    changed = False
    with suppress(AttributeError, OSError):  # only Linux has this policy, and a sandbox may refuse it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def join_group(rendezvous: Rendezvous, launcher: CpuLauncher) -> Group:
    group = GlooGroup(meet_over_gloo(rendezvous), launcher)
    if not rendezvous.on_one_host:
        return group
    memory = _share_memory(group, rendezvous.size * (_MAILBOX_BYTES + 2 * 4 * _BUFFER_FLOATS))
    return group if memory is None else SharedMemoryGroup(rendezvous, launcher, memory)


def _share_memory(group: "GlooGroup", size: int) -> Tensor | None:
    """Map an anonymous file of rank 0's, which leaves nothing behind however the ranks end."""
    descriptor, mapping, mark = -1, None, secrets.randbits(63)
    if group.rank == 0 and os.environ.get("JUMAR_CPU_SHARED_MEMORY") != "0":
        with suppress(AttributeError, OSError):
            descriptor = os.memfd_create(f"jumar-{mark}")
            os.ftruncate(descriptor, size)
    pid, theirs, mark = group.exchange([os.getpid(), descriptor, mark])[0]
    with suppress(OSError, ValueError):
        # Containers can share an address, and in another one these numbers may name any file.
        if f"jumar-{mark}" in os.readlink(path := f"/proc/{pid}/fd/{theirs}"):
            with open(path, "r+b") as file:
                mapping = mmap.mmap(file.fileno(), size)
    everyone_has_it = all(mapped for (mapped,) in group.exchange([mapping is not None]))
    if descriptor >= 0:
        os.close(descriptor)
    return torch.frombuffer(mapping, dtype=torch.uint8) if everyone_has_it else None


class GlooGroup(DistributedGroup):
    """Collectives over Gloo. Each is a Python entry of the tape, and sends the live rows only."""

    def __init__(self, process_group: "dist.ProcessGroup", launcher: CpuLauncher) -> None:
        super().__init__(process_group)
        self._launcher = launcher

    def exchange(self, numbers: list[int]) -> list[list[int]]:
        return [part.tolist() for part in self._gather(torch.tensor(numbers, dtype=torch.int64))]

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._on_live_rows(super().all_reduce, x, x.shape[-1])

    def all_gather(self, x: Tensor, width: int) -> Tensor:
        gather = super().all_gather
        return self._on_live_rows(lambda rows: gather(rows, width), x, width)

    def _on_live_rows(self, collective: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        def run(source: Tensor, target: Tensor) -> None:
            if rows := len(source) if live is None else int(live):
                try:
                    target[:rows] = collective(source[:rows])
                except RuntimeError as error:
                    raise PeerLost(f"Another rank died or hangs: {error}") from None

        out, live = self._launcher.empty((*x.shape[:-1], width)), self._launcher.live_count(len(x))
        self._launcher.call(run, x, out)
        return out


class SharedMemoryGroup(Group):
    """Collectives through shared memory. Each is a kernel, so a step is still one native call."""

    def __init__(self, rendezvous: Rendezvous, launcher: CpuLauncher, memory: Tensor) -> None:
        super().__init__(rendezvous.rank, rendezvous.size)
        self._launcher = launcher
        self._exchange = memory, _BUFFER_FLOATS, self.rank, self.size, rendezvous.timeout

    def all_reduce(self, x: Tensor) -> Tensor:
        width, out = x.shape[-1], self._launcher.empty(x.shape)
        self._launcher.launch("all_reduce", x.shape[:-1], *self._exchange, *as_rows(x, width), width, out)
        return out

    def all_gather(self, x: Tensor, width: int) -> Tensor:
        rows, own = x.shape[:-1], x.shape[-1]
        out = self._launcher.empty((*rows, min(width, own * self.size)))
        self._launcher.launch("all_gather", rows, *self._exchange, *as_rows(x, own), own, out, out.shape[-1])
        return out
