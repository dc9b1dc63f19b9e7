"""Runs the CUDA kernels on a CPU, in Triton's interpreter, to test them where there is no GPU.

TRITON_INTERPRET would fix that choice for the whole process on import. This switches for one launch, and adds
what the interpreter lacks: bfloat16 products and rounding, libdevice, and a check of every address.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from jumar.backends.cpu.launcher import current_recording, unobserved
from jumar.backends.cuda.kernels.launcher import Launcher, padded
from jumar.backends.cuda.operators import CudaOperators

_builder = interpreter.interpreter_builder
_Builder = interpreter.InterpreterBuilder
_Handle = interpreter.TensorHandle
_ABSENT = object()
_find_numpy_type = interpreter._get_np_dtype
_numpy_types: dict[str, Any] = {}
_spans: list[tuple[int, int]] = []  # the memory of the running launch's tensors


class InterpretingLauncher(Launcher):
    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), processors=4, capability=90)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Filled with a value that shows if it is ever used."""
        if recording := current_recording.get():
            return recording.empty(shape, dtype)
        with unobserved():
            poison = torch.nan if dtype.is_floating_point else torch.iinfo(dtype).max
            return torch.full(shape, poison, dtype=dtype, device="cpu")

    def height(self, rows: int, wanted: int, columns: int) -> int:
        """Here a program takes as long whatever its size. A few rows still get the tile that a GPU would."""
        return wanted if rows <= 4 else max(wanted, min(padded(rows), 2**18 // columns))

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        """On a CPU's tape, a launch keeps its addresses and numbers, as it does in a CUDA graph."""
        with unobserved():
            tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
            values = [interpreter._implicit_cvt(argument) for argument in arguments]
            spans = [_span(tensor) for tensor in tensors if tensor.numel()]
            named = {name: value for name, value in constants.items() if name in kernel.arg_names}
            run = partial(_run, partial(_rewritten(kernel.fn), *values, **named), (*grid, 1, 1)[:3], spans)
            if recording := current_recording.get():
                recording.add_call(lambda *_: run(), tensors)
            else:
                run()


def interpreted_operators(dtype: torch.dtype = torch.float32) -> CudaOperators:
    return CudaOperators(torch.device("cpu"), dtype, InterpretingLauncher())


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + last * tensor.itemsize


def _run(program: Callable[[], None], grid: tuple[int, ...], spans: list[tuple[int, int]]) -> None:
    _spans[:] = spans
    _builder.set_grid_dim(*grid)
    with _interpreting(), np.errstate(all="ignore"):
        for index in product(*map(range, grid)):
            _builder.set_grid_idx(*index)
            program()


@cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.FunctionRewriter(function).rewrite_ast()


@contextmanager
def _interpreting() -> Iterator[None]:
    patches = _patches()
    originals = {(owner, name): vars(owner).get(name, _ABSENT) for owner, name, _ in patches}
    try:
        for owner, name, value in patches:
            setattr(owner, name, value)
        yield
    finally:
        for (owner, name), value in originals.items():
            if value is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)


@cache
def _patches() -> list[tuple[Any, str, Any]]:
    """Triton's own, which it would take milliseconds to find again for each call of a function, and ours."""
    scopes = [interpreter._patch_lang(function) for function in (_run, tl.sum.fn)]
    changed = {(owner, name) for scope in scopes for owner, name, _ in scope._changes}
    patches = [(owner, name, vars(owner)[name]) for owner, name in changed]
    for scope in reversed(scopes):
        scope.restore()
    return [
        *patches,
        (JITFunction, "__call__", lambda self, *args, **kwargs: _rewritten(self.fn)(*args, **kwargs)),
        (tl.tensor, "__index__", lambda self: int(self.handle.data.item())),
        (_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False)),
        (interpreter, "_get_np_dtype", _numpy_type),
        (_builder, "binary_op", _binary),
        (_builder, "cast_impl", _cast),
        (_builder, "create_dot", _dot),
        (_builder, "create_masked_load", _load),
        (_builder, "create_masked_store", _store),
        *(
            (libdevice, name, partial(_in_doubles, getattr(np, name)))
            for name in ("exp", "log1p", "rint", "tanh")
        ),
    ]


def _numpy_type(kind: Any) -> Any:
    """Triton's builds a table at each call, which is a tenth of all the time."""
    name = kind.scalar.name
    return (
        _numpy_types[name] if name in _numpy_types else _numpy_types.setdefault(name, _find_numpy_type(kind))
    )


def _binary(left: Any, right: Any, operation: Any) -> Any:
    """Triton's gives a comparison the type of its operands, which spoils a scalar one when it is broadcast."""
    result = _Builder.binary_op(_builder, left, right, operation)
    if result.data.dtype == bool:
        result.dtype = tl.int1
    return result


def _widened(value: Any) -> Any:
    if value.dtype.scalar != tl.bfloat16:
        return value
    return _Handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _cast(value: Any, target: Any) -> Any:
    if target.scalar != tl.bfloat16:
        return _Builder.cast_impl(_builder, _widened(value), target)
    wide = value.data.astype(np.float32)
    bits = wide.view(np.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return _Handle(np.where(np.isnan(wide), 0x7FFF, nearest_even).astype(np.uint16), tl.bfloat16)


def _dot(left: Any, right: Any, total: Any, *_: Any) -> Any:
    """Doubles hold every int32 sum, and are much the faster in numpy."""
    kind = np.float64 if total.dtype.scalar.is_int() else np.float32
    result = _widened(left).data.astype(kind) @ _widened(right).data.astype(kind)
    return _Handle(result.astype(total.data.dtype) + total.data, total.dtype.scalar)


def _in_doubles(function: Callable[[Any], Any], x: Any) -> Any:
    return tl.tensor(
        _Handle(function(x.handle.data.astype(np.float64)).astype(np.float32), tl.float32), x.type
    )


def _check(pointers: Any, mask: Any) -> None:
    used = pointers.data[mask.data.astype(bool, copy=False)]
    if used.size:
        low, high = int(used.min()), int(used.max())
        if not any(first <= low and high <= last for first, last in _spans):
            raise IndexError("A kernel reached outside the tensors that it was given.")


def _load(pointers: Any, mask: Any, *rest: Any) -> Any:
    _check(pointers, mask)
    return _Builder.create_masked_load(_builder, pointers, mask, *rest)


def _store(pointers: Any, value: Any, mask: Any, *rest: Any) -> None:
    _check(pointers, mask)
    _Builder.create_masked_store(_builder, pointers, value, mask, *rest)
