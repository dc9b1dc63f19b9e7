"""Which host each rank goes to, and how many CPUs it gets. Plain arithmetic, on which all replicas agree."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

CPU = "CPU"

_MOST_HOSTS_LISTED = 16


class Host(NamedTuple):
    """A node of the cluster, and how much it has of the one resource that the ranks need."""

    address: str
    total: int
    free: int
    ours: int = 0
    """Reserved by this engine's replicas, and perhaps still counted as free: Ray's count lags."""


class Demand(NamedTuple):
    resource: str
    group_size: int
    """Ranks in a tensor-parallel group, which exchange twice a layer. Stages exchange once a step."""
    stages: int
    replicas: int
    each: int | None
    """Of the resource, for one rank. None divides what other jobs leave among the ranks of all replicas."""

    @property
    def ranks(self) -> int:
        return self.group_size * self.stages


class HostAssignment(NamedTuple):
    addresses: tuple[str, ...]
    """The host of each rank."""
    each: int


def place(hosts: Sequence[Host], demand: Demand, replica: int) -> HostAssignment | None:
    """Choose one replica's hosts, or None if too little is free. Of hosts that are alike, the earlier is preferred.

    Replicas start at once, and cannot see each other's reservations in time. So each works out where all would go
    in what other jobs leave, and takes its own part of that if it is free.
    """
    left = {host.address: min(host.free + host.ours, host.total) for host in hosts}
    most = demand.each or _fair_share(list(left.values()), demand)
    if planned := _own_part(left, demand, most, replica):
        wanted = Counter(planned)
        if all(wanted[host.address] * most <= host.free for host in hosts):
            return HostAssignment(planned, most)
    free = {host.address: host.free for host in hosts}
    each = demand.each or min(most, _fair_share(list(free.values()), demand._replace(replicas=1)))
    addresses = _take({address: count // each for address, count in free.items()}, demand, Counter())
    return HostAssignment(addresses, each) if addresses else None


def _fair_share(counts: list[int], demand: Demand) -> int:
    """The most that every rank can have, and never so much that it would split a group which could be whole."""
    ranks = demand.ranks * demand.replicas
    for together in (demand.group_size, 1):
        for each in range(max(counts, default=0), 0, -1):
            if sum(count // (each * together) for count in counts) * together >= ranks:
                return each
    return 1


def _own_part(left: Mapping[str, int], demand: Demand, each: int, replica: int) -> tuple[str, ...] | None:
    room, used = {address: count // each for address, count in left.items()}, Counter[str]()
    for _ in range(replica):
        used.update(_take(room, demand, used) or ())
    return _take(room, demand, used)


def _take(room: dict[str, int], demand: Demand, used: Counter[str]) -> tuple[str, ...] | None:
    """One replica's hosts, on as few as will do, which lose that much `room`. `used` counts other replicas' ranks."""
    if sum(room.values()) < demand.ranks:
        return None
    addresses: list[str] = []
    while missing := demand.ranks - len(addresses):
        of_group = missing % demand.group_size or demand.group_size
        # The best host has room for all that is missing, or else for the group, and no other replica to take down.
        address = min(
            (address for address in room if room[address]),
            key=lambda a: (room[a] < missing, room[a] < of_group, a not in addresses, used[a], -room[a]),
        )
        count = min(room[address], of_group)
        room[address] -= count
        addresses += [address] * count
    return tuple(addresses)


def describe_shortage(hosts: Sequence[Host], demand: Demand, silent: Sequence[str]) -> str:
    """`silent` are the addresses of hosts that Ray lists, but that cannot be reached."""
    unit, each = demand.resource, demand.each or 1
    needs = f"{demand.ranks} rank(s) with {each} {unit} each"
    who = f"Each of the {demand.replicas} replicas" if demand.replicas > 1 else "The engine"
    listed = [f"{host.address}: {host.free} of {host.total}" for host in hosts[:_MOST_HOSTS_LISTED]]
    listed += ["..."] * (len(hosts) > _MOST_HOSTS_LISTED) + [f"{address}: unreachable" for address in silent]
    threads = "JUMAR_NUM_THREADS, " if each > 1 else ""
    return (
        f"{who} needs {needs}, but the Ray cluster has {sum(host.total for host in hosts)} {unit}, of which "
        f"{sum(host.free for host in hosts)} free ({'; '.join(listed)}). Add hosts, end other jobs, or lower "
        f"{threads}tensor_parallel_size, pipeline_parallel_size or data_parallel_size."
    )
