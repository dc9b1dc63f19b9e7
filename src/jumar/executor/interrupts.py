"""Keeping Ctrl-C from cutting a message in two, after which neither side could find the next one."""

import importlib
from collections.abc import Callable
from types import FrameType
from typing import Any

# `signal` wraps these functions to look each handler up in an enum, which would cost a step tens of microseconds.
signal = importlib.import_module("_signal")


class HeldInterrupt:
    """Within the block, a first Ctrl-C waits for its end. A second acts at once, in case the block hangs."""

    _handler: Callable[[int, FrameType | None], Any] | None = None
    _pressed = 0

    def __enter__(self) -> None:
        if callable(signal.getsignal(signal.SIGINT)):
            try:
                self._handler = signal.signal(signal.SIGINT, self._press)
            except ValueError:  # only the main thread may, and only it is interrupted
                return

    def __exit__(self, *error: object) -> None:
        if self._handler:
            signal.signal(signal.SIGINT, self._handler)
            if self._pressed == 1:
                self._handler(signal.SIGINT, None)

    def _press(self, number: int, frame: FrameType | None) -> None:
        self._pressed += 1
        if self._pressed > 1 and self._handler:
            self._handler(number, frame)
