"""A replica's workers on a Ray cluster: their slots, their environment, and how they find the model."""

import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch.distributed as dist

from jumar.config.options import EngineOptions
from jumar.errors import ConfigError, ModelError
from jumar.executor.placement import Placement
from jumar.executor.ray import cluster
from jumar.executor.ray.actor import ChildEnvironment, RemoteChild, listen_on
from jumar.executor.ray.bundles import CPU, Demand
from jumar.executor.workers import ChildWorkers, WorkerGroup, WorkerHung, WorkerLost
from jumar.loading.hub import ModelSource
from jumar.logs import log
from jumar.ops.backend import Backend
from jumar.ops.group import DeviceSlot
from jumar.processes import Peer, dumps
from jumar.worker.spec import WorkerSpec

_CARRIED = ("JUMAR_", "VLLM_", "HF_", "MODELSCOPE_", "PYTORCH_", "TORCH_")
_NOT_CARRIED = ("_API_KEY", "_IP")  # by their ends: the server's secret, and this host's addresses
_OWN_ADDRESS = "JUMAR_WORKER_IP"


def demand_of(spec: WorkerSpec) -> Demand:
    options, backend = spec.options, spec.backend
    if not backend.cluster_resource:
        raise ConfigError(f"The {backend.device_type} back end names no Ray resource. Choose mp.")
    sizes = options.tensor_parallel_size, options.pipeline_parallel_size, options.data_parallel_size
    return Demand(backend.cluster_resource, *sizes, backend.cluster_share())


def carried_variables(backend: type[Backend]) -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_CARRIED + backend.cluster_variables) and not name.endswith(_NOT_CARRIED)
    }


class RayPlacement(Placement):
    def __init__(self, spec: WorkerSpec, replica: int) -> None:
        demand = demand_of(spec)
        cluster.join()
        from jumar.executor.ray.reservation import Reservation

        self._reservation = Reservation(demand, replica)
        self.addresses = self._reservation.addresses
        try:
            arrange = (
                self._share_cores if demand.resource == CPU else partial(self._share_devices, spec.backend)
            )
            slots, overrides = zip(*arrange(), strict=True)
        except BaseException:
            self.close()
            raise
        super().__init__(list(slots))
        defaults, path = carried_variables(spec.backend), tuple(map(os.path.abspath, sys.path))
        self._environments = [
            ChildEnvironment(defaults, own | {_OWN_ADDRESS: address}, path)
            for own, address in zip(overrides, self.addresses, strict=True)
        ]
        for address in dict.fromkeys(self.addresses):
            ranks = ", ".join(str(rank) for rank, its in enumerate(self.addresses) if its == address)
            log.info(
                "on %s, with %d %s each: rank %s", address, self._reservation.each, demand.resource, ranks
            )

    def _share_cores(self) -> Iterator[tuple[DeviceSlot, dict[str, str]]]:
        """A rank gets the same part of its host's memory as of its CPUs."""
        each, totals = self._reservation.each, {host.address: host.total for host in self._reservation.hosts}
        for rank, address in enumerate(self.addresses):
            slot = DeviceSlot(self.addresses[:rank].count(address), totals[address] // each)
            yield slot, {"OMP_NUM_THREADS": str(each)}

    def _share_devices(self, backend: type[Backend]) -> Iterator[tuple[DeviceSlot, dict[str, str]]]:
        """A rank sees its neighbours' devices too, or their collectives could not copy straight between them."""
        devices = [
            (address, self._reservation.device_id(rank)) for rank, address in enumerate(self.addresses)
        ]
        for address, own in devices:
            visible = sorted((id for its, id in devices if its == address), key=lambda id: (len(id), id))
            yield (
                DeviceSlot(visible.index(own), len(visible)),
                {backend.visibility_variable: ",".join(visible)},
            )

    def start_workers(self, spec: WorkerSpec) -> WorkerGroup:
        spec = _portable_spec(spec)
        return RayWorkers([replace(spec, slot=slot) for slot in self.slots], self)

    def start_child(self, main: Callable[[Connection], None], rank: int = 0) -> Peer:
        return self._reservation.start(rank, self._environments[rank], dumps(main))

    def weight_files(self, options: EngineOptions, source: ModelSource) -> Iterable[Path]:
        options = _portable(options)
        return _OwnCopy(options.model, options.revision, options.download_dir)

    def close(self) -> None:
        self._reservation.release()


class RayWorkers(ChildWorkers):
    def __init__(self, specs: list[WorkerSpec], placement: RayPlacement) -> None:
        self._placement = placement
        super().__init__(specs)

    def _open_rendezvous(self) -> tuple[str | tuple[str, int], tuple[str, ...]]:
        import ray

        address = ray.util.get_node_ip_address()
        try:
            listener = listen_on(address)  # left to itself, the store would listen on every interface
        except OSError as error:
            raise ConfigError(
                f"Ray takes this host for {address}, where the engine cannot listen: {error.strerror}. Run it on "
                "one of the cluster's hosts, in the same container as Ray."
            ) from None
        port = listener.getsockname()[1]
        self._store: Any = dist.TCPStore(  # type: ignore[attr-defined]
            address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return (address, port), self._placement.addresses

    def _start(self, rank: int, main: Callable[[Connection], None]) -> Peer:
        return self._placement.start_child(partial(_unpack, dumps(main)), rank)

    def _lost(self, what: str, error: type[WorkerLost] = WorkerLost) -> WorkerLost:
        """A host that is cut off counts as a stall, since a crash would cast doubt on the running requests."""
        cut_off = any(isinstance(child, RemoteChild) and child.cut_off for child in self.children)
        return super()._lost(what, WorkerHung if cut_off else error)

    def close(self, grace: float = 1.0) -> None:
        super().close(grace)
        self._store = None


def _unpack(main: bytes, connection: Connection) -> None:
    """Unpickle and run the worker, or report that this host lacks the model's or the back end's package."""
    try:
        serve = pickle.loads(main)
    except (ImportError, AttributeError) as error:
        address = os.environ[_OWN_ADDRESS]
        remedy = "Install the model's and the back end's packages on every host."
        while True:
            number, _, _ = connection.recv()
            connection.send((number, ConfigError(f"A worker on {address} cannot start: {error}. {remedy}")))
    serve(connection)


@dataclass(frozen=True)
class _OwnCopy:
    """Weight files that each worker looks for on its own host, and downloads if they are a hub's."""

    name: str
    revision: str | None
    download_dir: str | None

    def __iter__(self) -> Iterator[Path]:
        try:
            return iter(ModelSource(self.name, self.revision, self.download_dir).weight_files())
        except ModelError as error:
            raise ModelError(
                f"On {os.environ[_OWN_ADDRESS]}: {error} Every host reads the model for itself, so a folder "
                "must have the same path on all."
            ) from None


def _portable_spec(spec: WorkerSpec) -> WorkerSpec:
    return replace(spec, options=_portable(spec.options), draft=spec.draft and _portable_spec(spec.draft))


def _portable(options: EngineOptions) -> EngineOptions:
    """Names that mean the same files elsewhere: paths from the root. Revisions are resolved already."""

    def from_root(name: str) -> str:
        path = Path(name).expanduser()
        return str(path.absolute()) if path.exists() else name

    return replace(
        options,
        model=from_root(options.model),
        tokenizer=options.tokenizer and from_root(options.tokenizer),
        download_dir=options.download_dir and from_root(options.download_dir),
    )
