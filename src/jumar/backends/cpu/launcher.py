"""Sends kernel launches to the thread pool at once, or onto the tape that is being recorded.

The `as_` functions turn tensors into arguments. They check shapes, because a kernel trusts its arguments.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor

from jumar.backends.cpu.native import Kernels
from jumar.ops.types import Norm

STORAGE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_MIN_ROWS_TORCH_PARALLELIZES = 32
_MAX_THREADS_WORTH_SPARING = 4


class Recording(Protocol):
    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...

    def add_launch(self, kernels: Kernels, launch: bytes, tensors: list[Tensor]) -> None: ...

    def add_call(self, function: Callable[..., None], tensors: Sequence[Tensor]) -> None: ...


current_recording: ContextVar[Recording | None] = ContextVar("current_recording", default=None)


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide the back end's own tensor work from the audit and from capture."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


class CpuLauncher:
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self._live: Tensor | None = None
        self._capacity = 0

    @contextmanager
    def live_rows(self, count: Tensor | None, capacity: int) -> Iterator[None]:
        outer = self._live, self._capacity
        self._live, self._capacity = count, capacity
        # Where padding is skipped, our kernels do the heavy work. After each of torch's light operators its threads
        # would spin on their cores, which on a small machine costs more than those threads gain.
        spare = count is not None and capacity >= _MIN_ROWS_TORCH_PARALLELIZES
        threads = torch.get_num_threads() if spare else 1
        if spare := 1 < threads <= _MAX_THREADS_WORTH_SPARING:
            torch.set_num_threads(1)
        try:
            yield
        finally:
            self._live, self._capacity = outer
            if spare:
                torch.set_num_threads(threads)

    def live_count(self, leading: int) -> Tensor | None:
        """The number of live (not padding) rows in a tensor with this leading size, if it has padding."""
        return self._live if leading == self._capacity else None

    def empty(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        if recording := current_recording.get():
            return recording.empty(shape, dtype)
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")

    def launch(self, name: str, rows: Sequence[int], *arguments: Tensor | float | None) -> None:
        """Run a kernel over all `rows`, a shape whose first axis may be padded."""
        live = self.live_count(rows[0]) if rows else None
        count = 1
        for size in rows if live is None else rows[1:]:
            count *= size
        words = [0 if a is None else a.data_ptr() if isinstance(a, Tensor) else a for a in arguments]
        launch = self.kernels.encode(name, 0 if live is None else live.data_ptr(), count, words)
        if recording := current_recording.get():
            recording.add_launch(
                self.kernels, launch, [a for a in (*arguments, live) if isinstance(a, Tensor)]
            )
        else:
            self.kernels.run(launch)

    def call(self, function: Callable[..., None], *tensors: Tensor) -> None:
        """Like a launch, for work that only Python can start. It may read the host, as each replay calls it."""
        with unobserved():
            if recording := current_recording.get():
                recording.add_call(function, tensors)
            else:
                function(*tensors)


def as_rows(x: Tensor, width: int, count: int | None = None) -> tuple[Tensor, int]:
    """x as evenly spaced fp32 rows, and their stride. Only a foreign module's tensor needs a copy."""
    if x.shape[-1] != width or (count is not None and x.numel() != count * width):
        raise ValueError(
            f"Expected {count or 'some'} rows of {width} values, but got shape {tuple(x.shape)}."
        )
    if x.dtype != torch.float32:
        x = x.float()
    if x.dim() == 2 and x.stride(1) == 1:
        return x, x.stride(0)
    return x.contiguous(), width


def as_heads(x: Tensor, count: int, heads: int, width: int) -> tuple[Tensor, int, int]:
    """x as fp32 rows of heads, and the strides of both."""
    if x.shape != (count, heads, width):
        raise ValueError(f"Expected shape {(count, heads, width)}, but got {tuple(x.shape)}.")
    if x.dtype != torch.float32 or x.stride(2) != 1:
        x = x.float().contiguous()
    return x, x.stride(0), x.stride(1)


def as_dense(x: Tensor | None, count: int, dtype: torch.dtype = torch.float32) -> Tensor | None:
    if x is None:
        return None
    if x.numel() != count:
        raise ValueError(f"Expected {count} values, but got shape {tuple(x.shape)}.")
    return x if x.dtype == dtype and x.is_contiguous() else x.to(dtype).contiguous()


def as_norm(norm: Norm | None, width: int) -> tuple[Tensor | None, Tensor | None, float]:
    return (as_dense(norm.weight, width), as_dense(norm.bias, width), norm.eps) if norm else (None, None, 0.0)
