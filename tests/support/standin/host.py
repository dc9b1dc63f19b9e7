"""A host with NPUs, for tests: one process that has imported everything, and forks for each call and each worker."""

import ctypes
import gc
import importlib
import os
import pickle
import signal
import sys
import tempfile
import traceback
import weakref
from contextlib import suppress
from multiprocessing.connection import Pipe, wait

from jumar import JumarError, processes
from tests.support.standin.settings import VARIABLE, Settings

_PRELOADED = (
    "pytest",
    "torch_npu",
    "jumar.llm",
    "jumar.executor.startup_steps",
    "jumar.executor.probe",
    "jumar.executor.workers",
)
_PR_SET_PDEATHSIG = 1
_parents_ends = weakref.WeakSet()


class Fork:
    """Stands in for `jumar.processes.Child`. The child starts with a device that nobody has opened."""

    def __init__(self, main):
        message = processes.dumps(main)
        self.connection, theirs = Pipe()
        self._ended, alive = Pipe()
        self._status = None
        _parents_ends.add(self.connection)
        sys.stdout.flush()
        sys.stderr.flush()
        self.pid = os.fork()
        if not self.pid:
            _run(message, theirs)
        theirs.close()
        alive.close()

    def _wait(self, seconds):
        if self._status is None:
            if not wait([self._ended], seconds):
                os.kill(self.pid, signal.SIGKILL)
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self._status

    def fate(self):
        status = self._wait(5)
        return (
            f"exited with status {status}" if status >= 0 else f"was killed by {signal.Signals(-status).name}"
        )

    def stop(self, grace=1.0):
        self.connection.close()
        self._wait(grace)


def _run(message, connection):
    from tests.support.standin.runtime import runtime

    status = 1
    try:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for end in list(_parents_ends):
            end.close()
        runtime.reset(Settings.from_environment())
        with suppress(EOFError, ConnectionError):
            pickle.loads(message)(connection)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _answer(connection):
    function, args, kwargs = connection.recv()
    try:
        reply = function(*args, **kwargs)
    except JumarError as error:
        reply = error
    except BaseException:  # pytest's own failures are no Exception
        reply = AssertionError(traceback.format_exc())
    connection.send(reply)


def _serve(connection):
    real_child, pristine = processes.Child, dict(os.environ)
    for name in _PRELOADED:
        importlib.import_module(name)
    for name, module in list(sys.modules.items()):
        if name.startswith("jumar.") and vars(module).get("Child") is real_child:
            module.Child = Fork
    _parents_ends.add(connection)
    gc.freeze()  # or each fork would copy every page of torch's objects
    while True:
        environment, request = connection.recv()
        with tempfile.TemporaryDirectory() as probes:
            os.environ.clear()
            os.environ.update(pristine | {"JUMAR_CACHE_DIR": probes} | environment)
            fork = Fork(_answer)
            fork.connection.send_bytes(request)
            try:
                connection.send_bytes(fork.connection.recv_bytes())
            except EOFError:
                connection.send(AssertionError(f"The process of this call {fork.fate()}."))
            fork.stop()


class Host:
    def __init__(self):
        self._child = processes.Child(_serve)

    def call(self, function, *args, npu=None, environment=None, **kwargs):
        """function(*args, **kwargs) in a fresh process, with the `Settings` that the dict `npu` gives."""
        environment = {VARIABLE: Settings(**npu or {}).encode(), **(environment or {})}
        self._child.connection.send((environment, processes.dumps((function, args, kwargs))))
        reply = self._child.connection.recv()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self):
        self._child.stop()
