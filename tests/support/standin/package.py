"""Assembles `torch_npu` and `torch.npu`. That changes torch for the rest of the process."""

import functools
import sys
from types import ModuleType

import torch
from torch.utils._device import _device_constructors

from tests.support.sim import device
from tests.support.standin import devices, graphs, hccl, streams, torch_operators
from tests.support.standin.operators import attention, experts, formats, quantized, rowwise  # noqa: F401
from tests.support.standin.registry import SCHEMAS
from tests.support.standin.runtime import runtime


class _Config:
    """The real options can be set, and not read."""

    __slots__ = ()
    allow_internal_format = property(fset=lambda _, value: setattr(runtime, "allow_internal_format", value))


def _module(name, **members):
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members)
    if (parent := name.rpartition("."))[0] in sys.modules:
        setattr(sys.modules[parent[0]], parent[2], module)
    return module


def _get_cann_version(module="CANN"):
    return runtime.settings.driver if module == "DRIVER" else runtime.settings.cann


def _allow_pinning():
    """A device that is defined in Python has no allocator for pinned memory."""

    def pinning(factory):
        @functools.wraps(factory)
        def make(*args, pin_memory=False, **kwargs):
            tensor = factory(*args, **kwargs)
            return device.pin(tensor) if pin_memory else tensor

        return make

    _device_constructors()  # `with torch.device(...)` remembers the originals, which are what it will see
    for name in ("empty", "empty_like", "zeros", "ones", "full", "arange", "tensor"):
        setattr(torch, name, pinning(getattr(torch, name)))
    torch.Tensor.pin_memory = lambda tensor: device.pin(tensor.clone())
    torch.Tensor.is_pinned = lambda tensor: getattr(tensor.untyped_storage(), "pinned", False)


def _admit_composite(name, *args, **kwargs):
    runtime.admit(name, args, kwargs)
    on_any_device = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)  # which has the composite kernel
    return getattr(torch.ops.aten, name).default.redispatch(on_any_device, *args, **kwargs)


def install(name):
    library = device.install("npu", runtime)
    for operator in torch_operators.COMPOSITES:
        library.impl(operator, functools.partial(_admit_composite, operator), "PrivateUse1")
    _allow_pinning()
    hccl.register()
    package = sys.modules[name]
    package.__version__, package.__path__ = torch.__version__.partition("+")[0], []
    for overload, (namespace, _) in SCHEMAS.items():
        operator = overload.partition(".")[0]
        setattr(package, operator, getattr(getattr(torch.ops, namespace), operator))
    vars(package).setdefault("npu_fusion_attention", None)  # transformers imports it, and we never call it
    public = {
        key: value
        for source in (devices, streams, graphs)
        for key, value in vars(source).items()
        if getattr(value, "__module__", None) == source.__name__ and not key.startswith("_")
    }
    npu = _module(f"{name}.npu", **public, config=_Config(), _is_in_bad_fork=lambda: False)
    torch.npu = sys.modules["torch.npu"] = npu
    _module(f"{name}.npu.utils", get_cann_version=_get_cann_version)
    _module(f"{name}.utils", get_cann_version=_get_cann_version)
    _module(f"{name}._C")
    _module(f"{name}._C._distributed_c10d", ProcessGroupHCCL=hccl.ProcessGroupHCCL)
