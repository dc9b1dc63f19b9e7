"""Sends kernel launches to the threads at once, or onto the tape that is being recorded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor

from jumar.backends.cpu.native import Kernels

_FEWEST_ROWS_THAT_TORCH_SHARES = 32
_MOST_THREADS_WORTH_SPARING = 4


class Recording(Protocol):
    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...

    def add_launch(self, kernels: Kernels, launch: bytes, tensors: list[Tensor]) -> None: ...

    def add_call(self, function: Callable[..., None], tensors: Sequence[Tensor]) -> None: ...


current_recording: ContextVar[Recording | None] = ContextVar("current_recording", default=None)


@contextmanager
def unobserved() -> Iterator[None]:
    """The back end's own tensor work is no part of the model."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


class Launcher:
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
        spare = count is not None and capacity >= _FEWEST_ROWS_THAT_TORCH_SHARES
        threads = torch.get_num_threads() if spare else 1
        if spare := 1 < threads <= _MOST_THREADS_WORTH_SPARING:
            torch.set_num_threads(1)
        try:
            yield
        finally:
            self._live, self._capacity = outer
            if spare:
                torch.set_num_threads(threads)

    def live_count(self, leading: int) -> Tensor | None:
        """The count that applies to a tensor with this leading size, if any."""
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
