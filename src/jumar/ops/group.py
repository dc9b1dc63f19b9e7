"""The ranks that share one model, and how they exchange tensors."""

import datetime
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from jumar.errors import ConfigError, StallError


class Share(NamedTuple):
    """One rank's part of an axis. Anything in `own` past `total` is padding."""

    total: int
    own: range


class Indivisible(ConfigError):
    """The ranks cannot take equal shares of something."""


class PeerLost(StallError):
    """A collective failed for want of another rank, and this one cannot tell which."""


class DeviceSlot(NamedTuple):
    """A worker's place on its host."""

    index: int = 0  # type: ignore[assignment]  # hides `tuple.index`
    """Which of the host's devices it takes."""
    sharing: int = 1
    """How many workers, of all replicas, share the host's cores and memory."""


class Rendezvous(NamedTuple):
    """How a rank finds the others. They must meet while the worker is made: a file is removed after that."""

    rank: int
    size: int
    place: str | tuple[str, int]
    """A file that does not exist yet, in a private folder, or the address and port of a store that is running."""
    timeout: float
    """Seconds to wait for another rank in a collective."""
    addresses: tuple[str, ...] = ()
    """Each rank's address. Empty if all are on this host."""
    name: str = "all"

    @property
    def address(self) -> str:
        """Where this rank listens. Collectives have no authentication, so ranks on one host keep to loopback."""
        return "127.0.0.1" if self.on_one_host else self.addresses[self.rank]

    @property
    def on_one_host(self) -> bool:
        return len(set(self.addresses)) <= 1

    def among(self, ranks: Sequence[int], name: str) -> "Rendezvous":
        """A rendezvous for a subset that includes this rank, renumbered in order. `name` must be unique."""
        addresses = tuple(self.addresses[rank] for rank in ranks) if self.addresses else ()
        return self._replace(
            rank=ranks.index(self.rank), size=len(ranks), addresses=addresses, name=f"{self.name}/{name}"
        )

    def store(self) -> Any:
        """Open the store, and wait for every rank with no deadline, since their parent keeps one."""
        c10d: Any = dist
        if isinstance(self.place, str):
            whole = c10d.FileStore(self.place, -1)
        else:
            whole = c10d.TCPStore(*self.place, timeout=datetime.timedelta(seconds=self.timeout))
        store = c10d.PrefixStore(self.name, whole)
        store.set(f"started {self.rank}", "")
        store.wait([f"started {rank}" for rank in range(self.size)], datetime.timedelta(days=1))
        return store


class Group:
    """Tensor-parallel ranks. The base class is a lone rank, or lays out one of several that never runs."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size

    def share(self, count: int, what: str, unit: int = 1, replicate: bool = False) -> Share:
        """This rank's shard of `count` things of `unit` values. With `replicate`, ranks may hold the same one."""
        if count % self.size and not (replicate and self.size % count == 0):
            raise Indivisible(f"{self.size} ranks cannot share the model's {count} {what} equally")
        first = self.rank * count // self.size
        return Share(count * unit, range(first * unit, (first + max(1, count // self.size)) * unit))

    def padded_share(self, total: int) -> Share:
        each = -(-total // self.size)
        return Share(total, range(self.rank * each, (self.rank + 1) * each))

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over ranks, added in rank order for batch invariance: a ring adds each part of a tensor in
        another order, so a row's bits would depend on its place. A subclass may overwrite `x`."""
        total, *others = self._gather(x)
        for part in others:
            total = total + part
        return total

    def all_gather(self, x: Tensor, width: int) -> Tensor:
        """Concatenate the ranks' rows, cut off at `width`."""
        return x if self.size == 1 else torch.cat(self._gather(x), -1)[..., :width]

    def _gather(self, x: Tensor) -> list[Tensor]:
        return [x]


class DistributedGroup(Group):
    """Collectives over any torch.distributed process group."""

    def __init__(self, process_group: "dist.ProcessGroup") -> None:
        super().__init__(process_group.rank(), process_group.size())
        self.process_group = process_group

    def _gather(self, x: Tensor) -> list[Tensor]:
        parts = [x.new_empty(x.shape) for _ in range(self.size)]
        self.process_group.allgather([parts], [x.contiguous()]).wait()
        return parts
