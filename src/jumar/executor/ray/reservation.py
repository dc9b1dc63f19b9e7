"""One replica's hold on a cluster: a placement group, and an actor for each rank. Both end with this process."""

import random
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import metadata
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from jumar.errors import ConfigError, EngineError
from jumar.executor.ray.actor import ChildEnvironment, RayWorkerActor, RemoteChild
from jumar.executor.ray.bundles import CPU, Demand, describe_shortage, place
from jumar.executor.ray.cluster import ANSWER_SECONDS, cluster_timeout, in_time, list_hosts, name_reservation

_SECONDS_TO_GRANT = 3.0
_SECONDS_TO_RELEASE = 2.0
_PIN = 0.001  # of the resource that Ray gives every node under its address


def _device_ids(_: RayWorkerActor, resource: str) -> list[str]:
    return ray.get_runtime_context().get_accelerator_ids()[resource]


class Reservation:
    def __init__(self, demand: Demand, replica: int) -> None:
        self._resource = demand.resource
        self._version = metadata.version("jumar")
        self._group: Any = None
        self._actors: list[Any] = []
        try:
            self._reserve(demand, replica)
            self._actors = in_time(lambda: [*map(self._start_actor, range(demand.ranks))], "start its actors")
            self._check_versions()
        except BaseException:
            self.release()
            raise

    def _reserve(self, demand: Demand, replica: int) -> None:
        """Ray grants a group whole or not at all, so replicas cannot each hold half of what the other needs."""
        deadline = time.monotonic() + cluster_timeout()
        while True:
            self.hosts, silent = list_hosts(demand.resource)
            if placement := place(self.hosts, demand, replica):
                self.addresses, self.each = placement
                bundles = [
                    {demand.resource: self.each, f"node:{address}": _PIN} for address in self.addresses
                ]
                request = partial(ray.util.placement_group, bundles, "PACK", name_reservation())
                self._group = in_time(request, "take a request")
                if in_time(partial(self._group.wait, _SECONDS_TO_GRANT), "grant a request"):
                    return
                self.release()  # another job was quicker
            if time.monotonic() > deadline:
                raise ConfigError(describe_shortage(self.hosts, demand, silent))
            time.sleep(random.uniform(0.1, 0.5))

    def _start_actor(self, rank: int) -> Any:
        own = {CPU: 0, "GPU": 0, self._resource: self.each}
        return (
            ray.remote(RayWorkerActor)
            .options(
                num_cpus=own.pop(CPU),
                num_gpus=own.pop("GPU"),
                resources=own,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, rank),
            )
            .remote()
        )

    def _check_versions(self) -> None:
        for rank, address in enumerate(self.addresses):
            if (version := self._ask(rank, lambda actor: actor.version.remote())) != self._version:
                raise ConfigError(
                    f"{address} has Jumar {version}, and this host has {self._version}. Install the same "
                    "version on every host."
                )

    def device_id(self, rank: int) -> str:
        """The rank's device, as its host's driver numbers it."""
        return self._ask(rank, lambda actor: actor.__ray_call__.remote(_device_ids, self._resource))[0]

    def start(self, rank: int, settings: ChildEnvironment, main: bytes) -> RemoteChild:
        address = self.addresses[rank]
        invitation = self._ask(rank, lambda actor: actor.invite.remote(address))
        start = partial(self._ask, rank, lambda actor: actor.start.remote(settings))
        try:
            return RemoteChild(address, invitation, start, main)
        except OSError as error:
            raise EngineError(
                f"Cannot reach worker {rank} at {address}, port {invitation.port}: {error}. The cluster's hosts "
                "must reach each other on all ports."
            ) from None

    def _ask(self, rank: int, call: Callable[[Any], Any]) -> Any:
        try:
            return ray.get(call(self._actors[rank]), timeout=ANSWER_SECONDS)
        except RayError as error:
            raise EngineError(
                f"The Ray actor of rank {rank} on {self.addresses[rank]} failed. Is that host up, with Jumar "
                f"{self._version} installed where Ray runs? Ray says: {error}"
            ) from None

    def release(self) -> None:
        group, self._group, self._actors = self._group, None, []
        if group and ray.is_initialized():
            with suppress(Exception):  # a cluster that cannot be told lets go when this process ends
                in_time(partial(ray.util.remove_placement_group, group), "release", _SECONDS_TO_RELEASE)
