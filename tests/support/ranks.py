"""Workers that are forked from a process that has torch already, so that several ranks start at once."""

import multiprocessing
import os
import pickle
from contextlib import suppress

import pytest

from jumar.processes import dumps


def _run(main, environment, connection):
    os.environ.clear()
    os.environ.update(environment)
    with suppress(EOFError, ConnectionError):
        pickle.loads(main)(connection)


class ForkedChild:
    """Stands in for `jumar.processes.Child`."""

    def __init__(self, main):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            ["jumar.executor.startup_steps", "jumar.backends.cpu.backend", __name__]
        )
        self.connection, theirs = context.Pipe()
        with theirs:
            self._process = context.Process(
                target=_run, args=(dumps(main), dict(os.environ), theirs), daemon=True
            )
            self._process.start()
        self.pid = self._process.pid

    def fate(self):
        self._process.join(5)
        return f"exited with status {self._process.exitcode}"

    def stop(self, grace=1.0):
        self.connection.close()
        self._process.join(grace)
        self._process.kill()
        self._process.join()


@pytest.fixture
def forked_ranks(monkeypatch):
    monkeypatch.setattr("jumar.executor.workers.Child", ForkedChild)
