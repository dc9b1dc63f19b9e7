"""What accelerators share whose torch module mirrors `torch.cuda`: graphs, copies, memory and collectives."""

from jumar.backends.accelerator.backend import AcceleratorBackend, AcceleratorGroup
from jumar.backends.accelerator.graphs import DevicePool, DeviceRun
from jumar.backends.accelerator.transfers import PinnedTransfers

__all__ = ["AcceleratorBackend", "AcceleratorGroup", "DevicePool", "DeviceRun", "PinnedTransfers"]
