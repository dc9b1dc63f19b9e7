"""Child processes that start from our own module, never from the user's script, and die with their parent.

Each has a socket pair to its parent. That has no name, so nobody else can reach it, and pickles are safe on it.
"""

import fcntl
import io
import marshal
import math
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from types import CodeType, FunctionType
from typing import Any, Protocol

from jumar.forks import close_after_fork

_START = "import sys; sys.path[:] = sys.argv[2:]; from jumar.processes import _child_main; _child_main()"
_LONGEST_POLL_SECONDS = 2**31 // 1000


class _ByName(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, type | FunctionType) and item.__module__ == "__main__":
            raise pickle.PicklingError("a child does not run the user's script, so it could not look this up")
        return NotImplemented


def dumps(value: Any) -> bytes:
    """A pickle for a child, in which classes and functions from the user's script travel by value.

    Only those need cloudpickle. A program that has imported it may also have told it to send more by value.
    """
    if "cloudpickle" not in sys.modules:
        with io.BytesIO() as file, suppress(pickle.PicklingError, AttributeError, TypeError):
            _ByName(file).dump(value)
            return file.getvalue()
    import cloudpickle

    class Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
        def reducer_override(self, item: Any) -> Any:
            # cloudpickle drops the file name, which hazards and tracebacks show.
            if isinstance(item, CodeType):
                return marshal.loads, (marshal.dumps(item),)
            return super().reducer_override(item)

    with io.BytesIO() as file:
        Pickler(file).dump(value)
        return file.getvalue()


def send_before(connection: Connection, message: bytes, deadline: float) -> None:
    """`send_bytes`, but raises `TimeoutError` at that `time.monotonic`. The connection is then of no more use."""
    unsent = memoryview(struct.pack("!iQ", -1, len(message)) + message)  # as `recv_bytes` expects any length
    descriptor = connection.fileno()
    os.set_blocking(descriptor, False)
    try:
        while unsent:
            try:
                unsent = unsent[os.write(descriptor, unsent) :]
            except BlockingIOError:
                room = select.poll()
                room.register(descriptor, select.POLLOUT)
                if not room.poll(1000 * min(max(0, deadline - time.monotonic()), _LONGEST_POLL_SECONDS)):
                    raise TimeoutError from None
    finally:
        os.set_blocking(descriptor, True)


def limit_reads(connection: Connection, seconds: float) -> None:
    """From now on `recv` raises `BlockingIOError` after that long a silence, also in the middle of a message."""
    with socket.socket(fileno=os.dup(connection.fileno())) as same:
        same.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        timeval = struct.pack("ll", *divmod(math.ceil(seconds * 1e6), 10**6))
        same.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)


class Interpreter:
    def __init__(
        self, connection: socket.socket, environment: Mapping[str, str] | None, search_path: Iterable[str]
    ) -> None:
        """Start a Python process, which reads a pickled function from the connection and calls it with that."""
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, str(connection.fileno()), *map(os.path.abspath, search_path)],
            stdin=subprocess.PIPE,  # never written: its end tells the child that we are gone
            pass_fds=[connection.fileno()],
            start_new_session=True,  # Ctrl-C is the parent's to handle
            env=environment,
        )
        self.pid = self._process.pid
        close_after_fork(self._process.stdin)

    def wait(self) -> None:
        self._process.wait()

    def fate(self) -> str:
        """How it ended, once its connection has closed."""
        try:
            status = self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            return "closed its connection"
        if status >= 0:
            return f"exited with status {status}"
        hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
        return f"was killed by {signal.Signals(-status).name}{hint}"

    def end(self, grace: float) -> None:
        try:
            self._process.wait(timeout=grace)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        assert self._process.stdin
        self._process.stdin.close()


class Peer(Protocol):
    """A child, on this host or another."""

    connection: Connection

    def fate(self) -> str: ...

    def stop(self, grace: float = 1.0) -> None: ...


class Child(Interpreter):
    def __init__(self, main: Callable[[Connection], None]) -> None:
        """Runs main(connection) in a new interpreter."""
        message = dumps(main)
        ours, theirs = socket.socketpair()
        with theirs:
            super().__init__(theirs, None, sys.path)
        self.connection = Connection(ours.detach())
        close_after_fork(self.connection)
        self.connection.send_bytes(message)

    def stop(self, grace: float = 1.0) -> None:
        self.connection.close()
        self.end(grace)


def _exit_with_parent() -> None:
    if hasattr(fcntl, "F_SETSIG"):
        # On Linux the kernel does it, even while a call into the driver hangs and holds the GIL.
        fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    while os.read(0, 1):
        pass
    os._exit(1)


def _child_main() -> None:
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError, BrokenPipeError, ConnectionResetError):  # the parent has hung up
        pickle.loads(connection.recv_bytes())(connection)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # unloading torch takes half a second, and a broken device may never finish
