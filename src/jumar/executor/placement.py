"""Where one replica's workers run. A placement outlasts them, so that fresh workers take the same devices."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from jumar.config.options import EngineOptions
from jumar.executor.workers import ChildWorkers, InlineWorker, WorkerGroup
from jumar.loading.hub import ModelSource
from jumar.ops.group import DeviceSlot
from jumar.processes import Child, Peer
from jumar.worker.spec import WorkerSpec


class Placement:
    """Workers on the engine's own host, with one device slot for each rank. `RayPlacement` puts them elsewhere."""

    def __init__(self, slots: list[DeviceSlot]) -> None:
        self.slots = slots

    def start_workers(self, spec: WorkerSpec) -> WorkerGroup:
        specs = [replace(spec, slot=slot) for slot in self.slots]
        if spec.backend.isolated or spec.options.workers_are_children:
            return ChildWorkers(specs)
        return InlineWorker(specs[0])

    def start_child(self, main: Callable[[Connection], None]) -> Peer:
        """Start a process that can use the first rank's device."""
        return Child(main)

    def weight_files(self, options: EngineOptions, source: ModelSource) -> Iterable[Path]:
        """The files that the workers are to load. Those of a hub are downloaded now."""
        return source.weight_files()

    def close(self) -> None:
        pass
