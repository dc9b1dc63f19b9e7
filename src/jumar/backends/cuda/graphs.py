"""CUDA graphs."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from jumar.backends.accelerator import DevicePool, DeviceRun
from jumar.errors import GraphError


class LateCompilation(GraphError):
    """A kernel's first launch came under capture."""


@contextmanager
def refusing_compilation() -> Iterator[None]:
    """Loading a new kernel may wait for the device, and that would break a capture without saying where."""

    def refuse(*, fn: Any, **_: Any) -> None:
        raise LateCompilation(
            f"the Triton kernel {fn.name} would be compiled during capture, as the warm-up launched it with "
            "other constants or not at all"
        )

    knobs = getattr(sys.modules.get("triton"), "knobs", None)  # if it is not imported, it has no kernels
    with knobs.runtime.scope() if knobs else ExitStack():
        if knobs:
            knobs.runtime.jit_cache_hook = refuse
        yield


def borrow(tensor: Tensor) -> Tensor:
    """The same memory, without owning it."""
    storage = tensor.untyped_storage()
    address = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), tensor.device, storage.nbytes()
    )
    return tensor.new_empty(0).set_(address, tensor.storage_offset(), tensor.shape, tensor.stride())


class CudaPool(DevicePool):
    def begin(self) -> None:
        with ExitStack() as guards:
            guards.enter_context(refusing_compilation())
            super().begin()
            self._guards = guards.pop_all()

    def end(self) -> DeviceRun:
        with self._guards:
            return super().end()

    def alias(self, tensor: Tensor) -> Tensor:
        # The pool's memory lives as long as any of its graphs, whoever it is lent to.
        return tensor.detach() if tensor.device.type == "cpu" or not tensor.numel() else borrow(tensor)
