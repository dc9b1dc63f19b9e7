"""A device that is not in this machine, known by what its back end declares."""

from typing import ClassVar

import torch

from jumar.errors import ConfigError
from jumar.ops.backend import Backend, Memory
from jumar.ops.graph import GraphPool
from jumar.ops.group import Group, Rendezvous
from jumar.ops.link import Link
from jumar.plugins import import_object, plannable_devices


class PlannedDevice(Backend):
    """Lets `jumar check` lay out and measure a model for an absent device. Its operators never run.

    A platform plugin's module lists its subclasses in `PLANNABLE`, by the name that `--device` takes.
    """

    isolated = False

    name: ClassVar[str]
    memory_bytes: ClassVar[int]
    """The memory of one device."""

    def __init__(self, index: int = 0, sharing: int = 1) -> None:
        self.device = torch.device("cpu")
        self.ranks = 1
        self.linked = False

    def describe(self) -> str:
        return f"{self.name} (as declared)"

    def memory(self) -> Memory:
        return Memory(self.memory_bytes, self.memory_bytes)

    def join(self, rendezvous: Rendezvous) -> Group:
        self.ranks = max(self.ranks, rendezvous.size)
        return Group(rendezvous.rank, rendezvous.size)

    def link(self, rendezvous: Rendezvous) -> Link:
        self.linked = True
        return Link()

    def graph_pool(self) -> GraphPool:
        raise NotImplementedError("a planned device captures nothing")


def find_planned_device(name: str, memory_bytes: int | None) -> type[PlannedDevice] | None:
    """The planned device of this name, or None if the name may be that of a device in this machine."""
    devices = plannable_devices()
    if name not in devices:
        if memory_bytes:
            raise ConfigError(f"--device-memory goes with --device and one of: {', '.join(devices)}.")
        return None
    device = import_object(devices[name])
    return type(device.__name__, (device,), {"memory_bytes": memory_bytes}) if memory_bytes else device
