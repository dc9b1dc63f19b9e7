"""The torch device type "sim". Installing it changes torch for the rest of the process.

Its tensors are plain `torch.Tensor`s with storages, views and addresses of their own. Each operator that has
a CPU kernel gets one here, which runs that kernel on host views of the same memory, through the driver.
"""

import functools
import weakref
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.support.sim.driver import driver

NAME = "sim"
AVAILABLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")

aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_SIZED_BY_DATA = ("bincount", "nonzero", "masked_select", "unique", "_unique", "repeat_interleave")


@functools.cache
def install(name=NAME, runtime=driver):
    """A vendor's stand-in gives the device its own name, and a subclass of `Driver`."""
    global NAME, driver
    NAME, driver = name, runtime
    torch.set_num_threads(1)  # its kernels are tiny, and a spinning pool is slow on a busy host
    backend_registration._setup_privateuseone_for_python_backend(NAME)
    library = torch.library.Library("aten", "IMPL")
    with_cpu_kernel = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    names = [name.removeprefix("aten::") for name in with_cpu_kernel if name.startswith("aten::")]
    own = {"empty.memory_format": _empty, "empty_strided": _empty_strided, "resize_": _resize, "copy_": _copy}
    for name, kernel in ({name: functools.partial(_operator, name) for name in names} | own).items():
        library.impl(name, kernel, "PrivateUse1")
    return library  # the cache keeps it, and with it the registrations


def pin(tensor):
    """Mark a host tensor's memory as one that a graph may copy from and to."""
    tensor.untyped_storage().pinned = True
    return tensor


def launch(kernel, *arguments):
    """A vendor's kernel: `kernel` gets host views of the tensors, and torch's modes see none of it."""
    with unobserved():
        views = tree_map_only(Tensor, _host_view, arguments)
        driver.launch(lambda: kernel(*views), may_wait=driver.settings.queues_operators)


@contextmanager
def unobserved():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def _on_device(value):
    return isinstance(value, Tensor) and value.device.type == NAME


def _host_view(tensor):
    if not _on_device(tensor):
        return tensor
    view = torch.empty(0, dtype=tensor.dtype)
    return view.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _give_memory(tensor, shape, strides):
    span = 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    block, free = driver.allocate(max(span, 1) * tensor.element_size())
    storage = torch._C._construct_storage_from_data_pointer(block.ctypes.data, tensor.device, block.size)
    storage.host = torch.from_numpy(block).untyped_storage()
    weakref.finalize(storage, free)
    aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, 0, shape, strides)
    if driver.capturing:  # nothing has a value until the first replay
        _host_view(tensor).fill_(torch.nan if tensor.is_floating_point() else 0)
    return tensor


def _empty_strided(size, stride, dtype=None, **_):
    return _give_memory(
        torch._C._acc.create_empty_tensor((0,), dtype or torch.get_default_dtype()), size, stride
    )


def _empty(size, dtype=None, **_):
    return _empty_strided(size, torch.empty(size, dtype=torch.bool).stride(), dtype)


def _resize(tensor, size, **_):
    if tuple(size) != tensor.shape:
        assert not tensor.numel(), "only an empty tensor can be resized"
        _give_memory(tensor, size, torch.empty(size, dtype=torch.bool).stride())
    return tensor


def _copy(target, source, non_blocking=False):
    if not target.numel():
        return target  # without waiting, so a step that draws no token leaves its replay in flight
    driver.admit_copy(target, source)
    host = [tensor for tensor in (target, source) if not _on_device(tensor)]
    pinned = host and getattr(host[0].untyped_storage(), "pinned", False)
    if host and not (non_blocking and (pinned or not driver.capturing)):
        direction = "from" if host[0] is source else "to"
        driver.synchronize(f"a blocking or unpinned copy {direction} the host")
    may_wait = non_blocking or (driver.settings.queues_operators and not host)
    driver.launch(functools.partial(_host_view(target).copy_, _host_view(source)), may_wait=may_wait)
    return target


def _operator(name, *args, **kwargs):
    family, _, overload = name.partition(".")
    packet = getattr(aten, family)
    op = getattr(packet, overload or "default")
    if op.is_view or torch.Tag.inplace_view in op.tags:
        return op.redispatch(_CPU, *args, **kwargs)
    _check_arguments(family, args, kwargs)
    if waits := _waits_for_values(op, family, args, kwargs):
        driver.synchronize(family)
    if any(isinstance(argument, int | float) for argument in args):
        op = packet  # a number that was wrapped in a tensor arrives bare, and may need another overload
    deferred = driver.capturing or (driver.settings.queues_operators and not waits)
    return (_record if deferred else _run)(op, args, kwargs, _written(name, args, kwargs))


def _check_arguments(family, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    driver.admit(family, args, kwargs)
    host = [tensor for tensor in tensors if not _on_device(tensor)]
    if host and family in _INDEXING:
        driver.synchronize("a copy of indices or values from the host")
    elif any(tensor.dim() for tensor in host):
        raise RuntimeError(
            f"{family} expected all tensors to be on the same device, but found {NAME} and cpu"
        )


def _waits_for_values(op, family, args, kwargs):
    if family in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if family.startswith(_SIZED_BY_DATA) and family != "nonzero_static":
        return kwargs.get("output_size") is None
    return any("Tensor" not in str(result.type) for result in op._schema.returns)


@functools.cache
def _written_parameters(name):
    family, _, overload = name.partition(".")
    parameters = torch._C._get_schema(f"aten::{family}", overload).arguments
    return [(i, p.name) for i, p in enumerate(parameters) if p.alias_info and p.alias_info.is_write]


def _written(name, args, kwargs):
    return tree_leaves([args[i] if i < len(args) else kwargs[key] for i, key in _written_parameters(name)])


def _call_on_host(op, args, kwargs, written, stand_in, read=_host_view):
    """The operator's result and its counterpart on the device, where only new tensors are still unwritten."""
    # An empty tensor that is written is an `out` argument, which the operator may resize.
    hosted = {id(t): stand_in(_host_view(t)) if t.numel() else _host_view(t).clone() for t in written}
    args, kwargs = tree_map(lambda v: hosted.get(id(v), read(v)), (args, kwargs))
    result = op(*args, **kwargs)
    originals = {id(hosted[id(tensor)]): tensor for tensor in written}

    def counterpart(value):
        if id(value) in originals:
            return _resize(originals[id(value)], value.shape)
        return _empty_strided(value.shape, value.stride(), value.dtype)

    return result, tree_map_only(Tensor, counterpart, result)


def _store(targets, result):
    for target, value in zip(targets, tree_leaves(result), strict=True):
        if isinstance(value, Tensor) and value.data_ptr() != target.data_ptr():
            target.copy_(value)


def _run(op, args, kwargs, written):
    driver.synchronize()
    result, placed = _call_on_host(op, args, kwargs, written, stand_in=lambda view: view)
    _store(map(_host_view, tree_leaves(placed)), result)
    return placed


def _zeros(value):
    return torch.zeros_like(_host_view(value)) if _on_device(value) else value


def _record(op, args, kwargs, written):
    """A rehearsal on copies shows the result's shape, and its values are dropped."""
    read = _host_view if driver.capturing else _zeros  # indices that have yet to arrive may be out of range
    _, placed = _call_on_host(op, args, kwargs, written, stand_in=Tensor.clone, read=read)
    args, kwargs = tree_map_only(
        Tensor, lambda t: _host_view(t) if _on_device(t) else t.clone(), (args, kwargs)
    )
    targets = list(map(_host_view, tree_leaves(placed)))
    driver.launch(lambda: _store(targets, op(*args, **kwargs)), may_wait=driver.settings.queues_operators)
    return placed
