"""The interface of a back end, and how one is chosen."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import ClassVar

import torch

from jumar.config.graphs import GraphSupport
from jumar.errors import ConfigError
from jumar.graph_reports import CaptureFailure
from jumar.ops.graph import GraphPool
from jumar.ops.group import Group, Rendezvous
from jumar.ops.limits import Defaults
from jumar.ops.limits import Memory as Memory
from jumar.ops.link import Link
from jumar.ops.operators import Operators
from jumar.ops.transfers import Transfers
from jumar.ops.types import CacheSpec
from jumar.plugins import PLATFORM_GROUP, import_object, load_plugins, plannable_devices


class TooFewDevices(ConfigError):
    """This host has no device for a worker's device slot."""


class Backend(Defaults, ABC):
    """One rank's device. Making an instance may initialize the device; class members must not."""

    device_type: ClassVar[str]
    """As in `torch.device(...).type`."""
    isolated: ClassVar[bool] = True
    """Whether a failed capture can break the process. If so, capture is first probed in a throwaway
    process, and workers are children that can be replaced."""

    has_int8_cache: ClassVar[bool] = False
    """Whether its operators take `kv_cache_dtype="int8"`."""
    measures_memory: ClassVar[bool] = False
    """Whether the KV cache is sized with `peak_memory` once the weights are in, or from an estimate alone."""
    shares_memory: ClassVar[bool] = False
    """Whether a host's workers share one memory, which `memory` then divides among them."""
    graph_overhead: ClassVar[int] = 0
    """Bytes to leave for the driver's own record of the graphs, beside their tensors."""

    cluster_resource: ClassVar[str] = ""
    """What Ray calls this kind of device. Without it, the back end cannot run on a cluster."""
    cluster_variables: ClassVar[tuple[str, ...]] = ()
    """Prefixes of the environment variables that are forwarded to workers on other hosts."""
    visibility_variable: ClassVar[str]
    """The environment variable that chooses among the host's devices."""

    device: torch.device

    @abstractmethod
    def __init__(self, index: int = 0, sharing: int = 1) -> None:
        """The arguments are those of a `DeviceSlot`."""

    @abstractmethod
    def describe(self) -> str:
        """A few words for the start-up log."""

    @abstractmethod
    def memory(self) -> Memory:
        """This rank's share of the device's memory, now."""

    @abstractmethod
    def operators(self, dtype: torch.dtype) -> Operators:
        """The operators for a model stored in `dtype`."""

    @abstractmethod
    def graph_support(self, only_own_operators: bool) -> GraphSupport:
        """What can be captured. `only_own_operators`: the audit saw no torch operator compute anything."""

    @abstractmethod
    def graph_pool(self) -> GraphPool: ...

    def transfers(self) -> Transfers:
        return Transfers(self.device)

    def peak_memory(self, run: Callable[[], object]) -> int:
        """The most bytes that `run` takes beyond what is in use now."""
        raise NotImplementedError

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, torch.OutOfMemoryError)

    def join(self, rendezvous: Rendezvous) -> Group:
        """Form a group with the other ranks. A worker may join several, each by its own `rendezvous.among`."""
        raise ConfigError(
            f"The {self.device_type} back end runs one rank only. Set tensor_parallel_size to 1."
        )

    def link(self, rendezvous: Rendezvous) -> Link:
        """Connect to one rank of a neighbouring stage. The sender is the first of the two."""
        raise ConfigError(
            f"The {self.device_type} back end cannot pass tensors between stages. Set pipeline_parallel_size to 1."
        )

    def profile(self, keep_measuring: bool) -> dict[str, float]:
        """Seconds by kernel since the last call that asked to keep measuring."""
        raise ConfigError(f"The {self.device_type} back end has no profile of its own. Use torch.profiler.")

    def storage_dtype(self, wanted: torch.dtype) -> torch.dtype:
        """What `dtype="auto"` becomes for a checkpoint in `wanted`."""
        return wanted

    def review_caches(
        self, specs: Collection[CacheSpec], block_size: int, dtype: torch.dtype, cache_dtype: torch.dtype
    ) -> list[str]:
        """Check a model's caches before any is allocated, and return notes for the start-up log."""
        return []

    @classmethod
    def cluster_share(cls) -> int | None:
        """How much of `cluster_resource` a rank takes. None is an equal part of all there is."""
        return 1

    @classmethod
    def fingerprint(cls) -> str:
        """Names the device and its driver. A probe's answer is remembered until this or torch changes."""
        return cls.device_type

    @classmethod
    def recognize(cls, error: Exception) -> CaptureFailure | None:
        """The cause and the remedy, if this is one of the driver's known errors, under capture or not."""
        return None

    def explain(self, error: Exception) -> CaptureFailure:
        """Turn an error from capture into a cause and a remedy."""
        if known := self.recognize(error):
            return known
        if self.is_out_of_memory(error):
            remedy = "Lower gpu_memory_utilization, or list fewer and smaller cudagraph_capture_sizes."
            return CaptureFailure("the device ran out of memory for graphs", remedy, exhausted=True)
        return CaptureFailure(f"capture failed with {type(error).__name__}: {error}")


def find_backend(device: str = "auto") -> type[Backend]:
    """Choose among the platform plugins. Each returns "module:Class", or None if its device is absent."""
    present = {name: target for name, plugin in load_plugins(PLATFORM_GROUP).items() if (target := plugin())}
    # The CPU is always there, so any other device that is present is the one that the user came for.
    for name in sorted(present, key=lambda name: (name == "cpu", name)):
        if device in ("auto", name):
            return import_object(present[name])
    for backend in map(import_object, present.values()):
        if device == backend.device_type:  # as vLLM's users write "npu"
            return backend
    if device in plannable_devices():
        raise ConfigError(
            f"Device {device!r} is for `jumar check`, which plans without it. To run, choose auto."
        )
    raise ConfigError(
        f"No back end for device {device!r} is available. Choose auto or one of: {', '.join(present)}. "
        f"`jumar check` also plans for: {', '.join(plannable_devices())}."
        if present
        else "No back end is registered. Install Jumar with pip, so that its entry points exist."
    )


def backend_of(device: torch.device) -> type[Backend]:
    """The back end that drives tensors on this device."""
    for plugin in load_plugins(PLATFORM_GROUP).values():
        if (target := plugin()) and (backend := import_object(target)).device_type == device.type:
            return backend
    raise ConfigError(f"No back end can capture graphs on {device.type!r}. Move the module to the CPU.")
