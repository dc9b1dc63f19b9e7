"""Child processes that start from our own module, never from the user's script, and die with their parent.

Each has a socket pair to its parent. That has no name, so nobody else can reach it, and pickles are safe on it.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

_START = "import sys; sys.path[:] = sys.argv[2:]; from jumar.processes import _child_main; _child_main()"


class Child:
    def __init__(self, main: Callable[[Connection], None]) -> None:
        """Runs main(connection) in a new interpreter. Classes from the user's script travel by value."""
        import cloudpickle

        message = cloudpickle.dumps(main)
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *map(os.path.abspath, sys.path)],
                stdin=subprocess.PIPE,  # never written: its end tells the child that we are gone
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        self.pid = self._process.pid
        self.connection = Connection(ours.detach())
        self.connection.send_bytes(message)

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

    def stop(self, grace: float = 1.0) -> None:
        self.connection.close()
        try:
            self._process.wait(timeout=grace)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        assert self._process.stdin
        self._process.stdin.close()


def _exit_with_parent() -> None:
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
