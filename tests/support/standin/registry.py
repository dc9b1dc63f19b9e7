"""Declares operators to torch's dispatcher, as the real package does, and gives them what they all need."""

import functools
import pickle
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.sim.device import unobserved
from tests.support.standin.runtime import failure, runtime

ND, NZ = 2, 29
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
# A dtype reaches an `int` parameter as its number in c10::ScalarType.
DTYPES = {
    1: torch.int8,
    3: torch.int32,
    5: torch.float16,
    6: torch.float32,
    12: torch.qint8,
    15: torch.bfloat16,
}

SCHEMAS = {}
"""By name and overload: the namespace, and the part of the real schema that the stand-in computes."""
_libraries = {}
_recorded = set()


class Rejected(Exception):
    """An operator's objection to its arguments."""


class Described(NamedTuple):
    """A tensor of a recorded call."""

    shape: tuple
    stride: tuple
    dtype: torch.dtype
    on_device: bool


class Call(NamedTuple):
    chip: str
    name: str
    args: tuple
    kwargs: dict
    result: object


def require(condition, what):
    if not condition:
        raise Rejected(what)


def expect(name, tensor, dtypes, *shape, host=False, nz=False):
    """None in `shape` is any length. `nz` may be None for either format."""
    require(isinstance(tensor, Tensor), f"{name} is required")
    require((tensor.device.type == "cpu") == host, f"{name} must be on the {'host' if host else 'device'}")
    dtypes = dtypes if isinstance(dtypes, tuple) else (dtypes,)
    require(tensor.dtype in dtypes, f"{name} is {tensor.dtype}, and must be one of {dtypes}")
    fits = len(shape) == tensor.dim() and all(
        n in (None, m) for n, m in zip(shape, tensor.shape, strict=False)
    )
    require(not shape or fits, f"{name} has shape {tuple(tensor.shape)}, and must have {shape}")
    require(tensor.numel(), f"{name} is empty")
    require(host or nz in (None, format_of(tensor) == NZ), f"{name} must be in {'NZ' if nz else 'ND'} format")
    if not host and format_of(tensor) == NZ:
        whole = tensor if tensor.is_contiguous() else tensor.transpose(-1, -2)
        intact = whole.is_contiguous() and whole.shape == tensor.untyped_storage().nz_shape
        require(intact, f"{name} is a slice or another view of an NZ tensor; shard and fuse before the cast")


def format_of(tensor):
    return NZ if hasattr(tensor.untyped_storage(), "nz_shape") else ND


def fault_unless(condition, what):
    """For kernels: values that break the contract are found only on the device."""
    if not condition:
        raise failure(507035, "AclrtSynchronizeStreamWithTimeout", what)


def new(shape, dtype):
    return torch.empty(shape, dtype=dtype, device="npu")


def compute(function, inputs, *outputs, kind="vendor"):
    """Launch a kernel that stores function(*inputs), which gets host tensors, in `outputs`."""

    def kernel(inputs, outputs):
        results = function(*inputs)
        for output, result in zip(outputs, results if isinstance(results, tuple) else [results], strict=True):
            output.copy_(result.reshape(output.shape))

    runtime.submit(kind, kernel, tuple(inputs), outputs)
    return outputs if len(outputs) > 1 else outputs[0]


def operator(text, namespace="npu", on_310p=True):
    """The function gets the schema's positional arguments in order, and the others by name, with defaults."""
    schema = torch._C.parse_schema(text)

    def declare(function):
        def kernel(*args, **kwargs):
            rest = [p for p in schema.arguments[len(args) :] if p.name not in kwargs]
            defaults = [p.default_value for p in rest if not p.kwarg_only]
            keywords = {p.name: p.default_value for p in rest if p.kwarg_only} | kwargs
            with unobserved():
                _admit(schema.name, namespace, on_310p, tree_leaves((args, kwargs)))
                outer, runtime.in_vendor_operator = runtime.in_vendor_operator, True
                try:
                    result = function(*args, *defaults, **keywords)
                except Rejected as error:
                    raise failure(161002, schema.name, f"{error}.") from None
                finally:
                    runtime.in_vendor_operator = outer
                if runtime.settings.calls:
                    _record(name, args, kwargs, result)
            return result

        name = f"{schema.name}.{schema.overload_name}".rstrip(".")
        if namespace not in _libraries:
            _libraries[namespace] = torch.library.Library(namespace, "DEF")
        _libraries[namespace].define(text)
        _libraries[namespace].impl(name, kernel, "CompositeExplicitAutograd")
        SCHEMAS[name] = namespace, schema
        return function

    return declare


atb_operator = functools.partial(operator, namespace="atb")


def _admit(name, namespace, on_310p, values):
    settings = runtime.settings
    if namespace == "atb" and not settings.nnal:
        raise OSError(None, "Please check that the nnal package is installed.")
    if runtime.is_310p and not on_310p:
        raise failure(161002, name, "A 310P does not have this operator.")
    if name in settings.failing:
        raise failure(settings.failing[name], name)
    if name == settings.hidden_read:
        runtime.synchronize(f"a read of the device inside {name}")
    runtime.refuse_missing_dtypes(name, [value for value in values if isinstance(value, Tensor)])


def _record(name, *values):
    def describe(tensor):
        return Described(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device.type == "npu")

    # Only a process that has the stand-in can unpickle its device type.
    values = tree_map_only(torch.device, lambda _: torch.device("meta"), values)
    record = pickle.dumps(Call(runtime.settings.chip, name, *tree_map_only(Tensor, describe, values)))
    if record not in _recorded:
        _recorded.add(record)
        with open(runtime.settings.calls, "ab", buffering=0) as file:  # one write, as ranks share the file
            file.write(record)


def read_calls(path):
    calls = []
    with open(path, "rb") as file, suppress(EOFError):
        while True:
            calls.append(pickle.load(file))
    return calls
