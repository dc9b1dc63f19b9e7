"""The kernel library for this CPU, and the thread pool that runs its tapes."""

import ctypes
import os
import struct
import threading
import weakref
from collections.abc import Iterator
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jumar.errors import EngineError, StallError

BUILDS = ("avx512bf16", "avx512", "avxvnni", "avx2", "neon", "portable")
"""Best first."""

_POINTER, _TEXT, _INDEX = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64
_REPORT = ctypes.CFUNCTYPE(None, _TEXT, ctypes.c_double)
_PROTOTYPES = {
    "jumar_profile": (None, [ctypes.c_int, _REPORT]),
    "jumar_can_run": (ctypes.c_int, [_TEXT]),
    "jumar_panel_width": (_INDEX, []),
    "jumar_int8_depths": (_INDEX, []),
    "jumar_bfloat16_depths": (_INDEX, []),
    "jumar_superblock_groups": (_INDEX, []),
    "jumar_find_kernel": (_POINTER, [_TEXT]),
    "jumar_kernel_signature": (_TEXT, [_POINTER]),
    "jumar_start_pool": (_POINTER, [ctypes.c_int]),
    "jumar_stop_pool": (None, [_POINTER]),
    "jumar_run": (_TEXT, [_POINTER, _TEXT, _INDEX]),
}


def library_path(build: str) -> Path:
    return Path(str(resources.files(__package__) / f"libjumar_{build}.so"))


@cache
def _load(build: str) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(library_path(build)))
        for name, (result, arguments) in _PROTOTYPES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise EngineError(f"Jumar's CPU kernels cannot be loaded: {error}. Reinstall it with pip.") from error
    return library


def runnable_builds() -> list[str]:
    """The builds that this CPU can run, less any that the compiler was too old for."""
    can_run = _load("portable").jumar_can_run
    return [build for build in BUILDS if can_run(build.encode()) and library_path(build).exists()]


class Kernels:
    """One build of the kernels, with a thread pool."""

    def __init__(self, build: str, threads: int) -> None:
        self.build = build
        self.threads = threads
        self._library = _load(build)
        self.panel_width: int = self._library.jumar_panel_width()
        self.int8_depths: int = self._library.jumar_int8_depths()
        self.bfloat16_depths: int = self._library.jumar_bfloat16_depths()
        self.superblock_groups: int = self._library.jumar_superblock_groups()
        self._encoders: dict[str, tuple[int, struct.Struct]] = {}
        self._lock = threading.Lock()
        self._pool = self._pool_pid = 0

    def describe(self) -> str:
        return f"cpu ({self.build}, {self.threads} thread{'s' * (self.threads > 1)})"

    def encode(self, name: str, live: int, rows: int, arguments: list[int | float]) -> bytes:
        """Encode one launch for a tape. `live` is the address of an int32 that multiplies `rows`, or 0."""
        if name not in self._encoders:
            kernel = self._library.jumar_find_kernel(name.encode())
            if not kernel:
                raise EngineError(f"The CPU kernels lack {name!r}, so they are out of date. Reinstall Jumar.")
            signature = self._library.jumar_kernel_signature(kernel).decode()
            self._encoders[name] = kernel, struct.Struct(f"QQq{signature}")
        kernel, layout = self._encoders[name]
        return layout.pack(kernel, live, rows, *arguments)

    def decode(self, tape: bytes) -> Iterator[tuple[str, str, tuple[int | float, ...]]]:
        """Each launch's kernel, and its words after that with their signature, in which Q is an address."""
        layouts = {kernel: (name, layout) for name, (kernel, layout) in self._encoders.items()}
        offset = 0
        while offset < len(tape):
            name, layout = layouts[struct.unpack_from("Q", tape, offset)[0]]
            yield name, layout.format[1:], layout.unpack_from(tape, offset)[1:]
            offset += layout.size

    def launch(self, name: str, rows: int, *arguments: NDArray[Any] | float) -> None:
        """Run one kernel on numpy arrays."""
        words = [a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments]
        self.run(self.encode(name, 0, rows, words))

    def run(self, tape: bytes) -> None:
        """Run a tape in one native call, with the GIL released."""
        with self._lock:
            # Threads do not survive a fork, so each process starts its own pool.
            if self._pool_pid != os.getpid():
                self._start_pool()
            failure = self._library.jumar_run(self._pool, tape, len(tape))
        if failure:
            # The kernels tell of a failure in words alone; these are from csrc/kernels/collectives.cpp.
            raise (StallError if b" hangs: " in failure else EngineError)(failure.decode())

    def profile(self, keep_measuring: bool) -> dict[str, float]:
        seconds: dict[str, float] = {}
        self._library.jumar_profile(
            keep_measuring, _REPORT(lambda name, time: seconds.update({name.decode(): time}))
        )
        return seconds

    def _start_pool(self) -> None:
        pool = self._library.jumar_start_pool(self.threads)
        if not pool:
            raise EngineError(f"Could not start {self.threads} threads. Set JUMAR_NUM_THREADS to fewer.")
        self._pool, self._pool_pid = pool, os.getpid()
        # At exit a daemon thread may still be inside a tape, so the pool is left to the operating system.
        weakref.finalize(self, _stop_pool, self._library, pool, self._pool_pid).atexit = False


def _stop_pool(library: ctypes.CDLL, pool: int, owner: int) -> None:
    if os.getpid() == owner:
        library.jumar_stop_pool(pool)
