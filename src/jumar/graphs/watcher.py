"""Sees the torch calls that a graph cannot hold as they happen, and says what to write in their place.

It takes two modes. Only a dispatch mode sees inside composite functions, and only a function mode sees
`tolist`, `numpy` and `torch.tensor`. When the device is the CPU itself, tensors that would be in host memory
on an accelerator are told apart by where they came from.
"""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from jumar.graph_reports import Hazard, HazardKind
from jumar.ops import batch, dispatch
from jumar.ops.dispatch import DispatchMode, tensors_in

_HOST_READING_FUNCTIONS = {"tolist", "numpy", "cpu", "__array__", "__repr__", "__format__", "__dlpack__"}
"""These reach no operator when the tensor is already in host memory."""

_DATA_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}

_SHOWN_NAMES = {"__getitem__": "index", "__setitem__": "index_put", "__repr__": "print", "__array__": "numpy"}

_ALLOCATIONS = {"empty", "empty_strided", "empty_like", "new_empty"}

_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_UNTAGGED_SHAPES = {
    "unique_consecutive",
    "unique_dim_consecutive",
    "unique_dim",
    "_unique",
    "_unique2",
    "_pack_padded_sequence",
}
_HOST_READS = {"_local_scalar_dense", "equal", "allclose", "is_nonzero", "_linalg_check_errors"}

_ADVICE = {
    "bincount": "Count into a fixed size: "
    "torch.zeros(n, dtype=i.dtype, device=i.device).scatter_add_(0, i, torch.ones_like(i)).",
    "unique": "Mark what is present in a tensor of fixed size with scatter_.",
    "nonzero": "Keep the mask, and select with torch.where(mask, a, b).",
    "where": "Keep the mask, and select with torch.where(mask, a, b).",
    "masked_select": "Keep every element, and neutralize the others with torch.where(mask, x, 0).",
    "repeat_interleave": "Pass output_size=.",
    "one_hot": "Pass num_classes=.",
    "bool": "Compute both branches, and choose with torch.where.",
    "print": "Print outside the captured code.",
    "format": "Format the value outside the captured code.",
}
_ADVICE_BY_KIND: dict[tuple[HazardKind, str | None], str] = {
    (
        "data_dependent_shape",
        "index",
    ): "Keep every element, and neutralize the others with torch.where(mask, x, 0).",
    ("data_dependent_shape", "index_put"): "Use x.masked_fill_(mask, value), or torch.where.",
    ("host_to_device_copy", "index"): "Use a slice, or keep the indices in a buffer on the device.",
    (
        "host_to_device_copy",
        "index_put",
    ): "Use index_fill_, or keep indices and values in buffers on the device.",
    ("data_dependent_shape", None): "Give the result a fixed size, and mask what is unused.",
    ("host_read", None): "Keep the value in a tensor on the device.",
    (
        "host_to_device_copy",
        None,
    ): "Make the tensor once with register_buffer, or on the device with torch.full.",
    ("host_value", None): "Read the batch's tensors; a graph would keep this step's number for ever.",
}
_NOT_THE_CALLER = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(__file__) + os.sep,
    batch.__file__,
    dispatch.__file__,
)
_FACTORIES = {"zeros", "ones", "full", "empty", "arange", "linspace", "eye", "rand", "randn", "randint"}


def _advice(kind: HazardKind, op: str) -> str:
    return _ADVICE_BY_KIND.get((kind, op)) or _ADVICE.get(op) or _ADVICE_BY_KIND[kind, None]


def _operator_name(op: Any) -> str:
    return op.overloadpacket.__name__


def _operator_hazard(op: Any, args: Any, kwargs: Any) -> HazardKind | None:
    """torch's tags, corrected where the arguments decide."""
    name = _operator_name(op)
    if name in _INDEXING:
        masked = any(isinstance(i, Tensor) and i.dtype in (torch.bool, torch.uint8) for i in args[1])
        return "data_dependent_shape" if masked else None
    if name == "repeat_interleave" and kwargs.get("output_size") is not None:
        return None
    if name in _UNTAGGED_SHAPES or torch.Tag.dynamic_output_shape in op.tags:
        return "data_dependent_shape"
    return "host_read" if name in _HOST_READS or torch.Tag.data_dependent_output in op.tags else None


def _read_without_operator(function: str, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments whose values torch takes straight from memory, unseen by a dispatch mode."""
    others = (*args[1:], *(value for key, value in kwargs.items() if key != "input"))
    return [value for value in others if isinstance(value, Tensor)] if function == "tensor_split" else []


def _reads_only_on_a_cpu(function: str, args: Any, kwargs: Any) -> bool:
    """The CPU's kernel checks its input's range on the host, where a device's kernel would not."""
    return function == "one_hot" and (args[1] if len(args) > 1 else kwargs.get("num_classes", -1)) != -1


def _call_site() -> tuple[str, int]:
    frame = inspect.currentframe()
    while frame and frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)


class Watcher:
    def __init__(self, device: torch.device, stack: list[str], found: Callable[[Hazard], None]) -> None:
        """`found` is called before the hazardous operator runs, and may raise to keep it from the device."""
        self.device = device
        self.stack = stack
        """The modules that are running, outermost first. The caller keeps it."""
        self.operators: set[tuple[str, tuple[str, ...]]] = set()
        """Each torch operator that computed something, with the stack it ran under."""
        self._found = found
        self._function: str | None = None
        self._quiet = False  # one call of a torch function is at most one hazard
        self._from_host_data = WeakIdKeyDictionary()
        self._made_without_device = WeakIdKeyDictionary()
        self._shaped_by_data = WeakIdKeyDictionary()

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = batch.host_value_observer.set(lambda name: self._report("host_value", name))
        try:
            with _FunctionMode(self), _OperatorMode(self):
                yield
        finally:
            batch.host_value_observer.reset(token)

    def on_host(self, tensor: Tensor) -> bool:
        return tensor in self._from_host_data or tensor.device.type != self.device.type

    def shaped_by_data(self, tensor: Tensor) -> bool:
        return tensor in self._shaped_by_data

    def _report(self, kind: HazardKind, op: str) -> None:
        if self._quiet:
            return
        self._quiet = self._function is not None
        op = self._function or op
        op = _SHOWN_NAMES.get(op, op[2:-2] if op.endswith("__") else op)
        module = self.stack[-1] if self.stack else ""
        self._found(Hazard(kind, op, module, *_call_site(), _advice(kind, op)))

    def call_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "").partition(".")[0]
        self._function, self._quiet = name, _reads_only_on_a_cpu(name, args, kwargs)
        try:
            if not all(map(self.on_host, _read_without_operator(name, args, kwargs))):
                self._report("host_read", name)
            to_host = self._check_transfer(name, args, kwargs)
            result = function(*args, **kwargs)
        finally:
            self._function, self._quiet = None, False
        if to_host is not None and isinstance(result, Tensor):
            # A move that changes nothing returns its argument, which must keep its own side.
            result = result.detach() if any(result is argument for argument in args) else result
            self._from_host_data.pop(result, None)
            if to_host:
                self._from_host_data[result] = True
        elif name in _FACTORIES and kwargs.get("device") is None:
            self._made_without_device[result] = True
        return result

    def _check_transfer(self, name: str, args: Any, kwargs: Any) -> bool | None:
        """Report a move between host and device, and say whether its result is on the host."""
        source = args[0] if args and isinstance(args[0], Tensor) else None
        places = [p for p in (*args[1:], kwargs.get("device")) if isinstance(p, str | torch.device | Tensor)]
        place = places[0] if places and (name == "to" or name in _DATA_CONSTRUCTORS) else None
        # On a CPU, the word "cpu" means the host and `x.device` means the device.
        to_host = isinstance(place, str) and place == "cpu"
        if name in _HOST_READING_FUNCTIONS or to_host:
            if source is not None and not self.on_host(source):
                self._report("host_read", name)
            return True
        if place is None and name != "new_tensor":
            return None
        if isinstance(place, Tensor) and self.on_host(place):
            return None
        if isinstance(place, torch.device) and place.type != self.device.type:
            return None
        if (
            name == "new_tensor"
            or source is None
            or self.on_host(source)
            or source in self._made_without_device
        ):
            self._report("host_to_device_copy", name)
            return False
        return None

    def call_operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        name, inputs = _operator_name(op), tensors_in(args, kwargs)
        hosted = [tensor for tensor in inputs if self.on_host(tensor)]
        host_only = bool(inputs) and len(hosted) == len(inputs)
        kind = None if host_only else _operator_hazard(op, args, kwargs)
        if hazard := kind or self._crossing(op, args, kwargs, hosted, host_only):
            self._report(hazard, name)
        result = op(*args, **kwargs)

        outputs = tensors_in(result)
        if name == "lift_fresh" or host_only:
            self._from_host_data.update({t: True for t in outputs if t.device.type == "cpu"})
        if kind == "data_dependent_shape" or any(map(self.shaped_by_data, inputs)):
            self._follow_shapes(inputs, outputs, at_source=kind == "data_dependent_shape")
        if not op.is_view and name not in _ALLOCATIONS:
            self.operators.add((name, tuple(self.stack)))
        return result

    def _crossing(
        self, op: Any, args: Any, kwargs: Any, hosted: list[Tensor], host_only: bool
    ) -> HazardKind | None:
        name = _operator_name(op)
        if name == "_to_copy" and (target := kwargs.get("device")) and target.type != args[0].device.type:
            return "host_to_device_copy" if target.type == self.device.type else "host_read"
        if host_only or not hosted:
            return None
        if name == "copy_" and self.on_host(args[0]):
            return "host_read"
        # A lone number travels as an argument of the kernel, except as the value of an indexed write.
        copied = name in _INDEXING or any(tensor.dim() for tensor in hosted)
        return "host_to_device_copy" if copied else None

    def _follow_shapes(self, inputs: list[Tensor], outputs: list[Tensor], at_source: bool) -> None:
        """A shape stops depending on data where it is reduced away, or equals that of a fixed input."""
        fixed = {tensor.shape for tensor in inputs if not self.shaped_by_data(tensor)}
        for output in outputs:
            in_place = any(output is tensor for tensor in inputs)
            if output.dim() and not in_place and (at_source or output.shape not in fixed):
                self._shaped_by_data[output] = True


class _FunctionMode(TorchFunctionMode):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._watcher = watcher

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in ("__get__", "data_ptr", "stride", "dim", "numel"):
            return func(*args, **(kwargs or {}))
        return self._watcher.call_function(func, args, kwargs or {})


class _OperatorMode(DispatchMode):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._watcher = watcher

    def dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return self._watcher.call_operator(op, args, kwargs)
