"""Sockets that play engines behind the real client and pool, and a way to slow real engines."""

import asyncio
import socket
import threading
import time
from contextlib import asynccontextmanager, contextmanager, suppress

import psutil

from jumar import SamplingParams
from jumar.config.options import EngineOptions
from jumar.engine.messages import EngineStats, SequenceUpdate
from jumar.executor.startup import load_chosen_config, model_source
from jumar.frontend.async_engine import AsyncEngine
from jumar.replicas.channel import (
    Add,
    Admitted,
    Control,
    ControlResult,
    FrameReader,
    Ready,
    StepReport,
    frame,
)
from tests.support.checkpoints import DATA
from tests.support.fake_worker import capacity

PATIENCE = 30
GRAPHS = {"mode": "NONE", "sizes": [], "verified": False, "hazards": [], "pieces": [], "fallbacks": []}
READY = frame(Ready(capacity(), GRAPHS | {"steps": {"eager": 0}}))


async def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.001)


class Engine:
    """Stands in for an `EngineProcess`. By itself it only answers questions."""

    def __init__(self, greeting):
        self.channel, self._socket = socket.socketpair()
        self.sequences, self.frozen, self.stopped = [], False, False
        self._frames, self._adds, self._steps = FrameReader(), 0, 0
        self._socket.sendall(greeting)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket, self._read)

    def tell(self, *reports):
        self._socket.sendall(b"".join(map(frame, reports)))

    def draw(self, token, finish_reason=None):
        """One step for all that it was given, which also counts one preemption."""
        seq_ids = [request.seq_id for request in self.sequences]
        updates = [SequenceUpdate(seq_id, [token], finish_reason=finish_reason) for seq_id in seq_ids]
        self._steps += 1
        stats = EngineStats(0 if finish_reason else len(seq_ids), 0, 0, 64, self._steps, 0, 0)
        self.tell(Admitted(seq_ids, time.monotonic()), StepReport(self._adds, len(seq_ids), updates, stats))

    def die(self):
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket)
            self._socket.close()

    def fate(self):
        return "died"

    def stop(self, grace):
        self.stopped = True

    def _read(self):
        with suppress(ConnectionError):
            if data := self._socket.recv(2**16):
                return self._obey(self._frames.feed(data))
        return self.die()

    def _obey(self, commands):
        for command in commands:
            if isinstance(command, Add):
                self._adds += 1
                self.sequences += command.sequences
            elif isinstance(command, Control) and not self.frozen:
                self.tell(ControlResult(GRAPHS | {"steps": {"eager": self._steps}}))


class Engines(dict):
    """Stands in for `EngineProcesses`. Each new one sends `greeting` first."""

    def __init__(self, options):
        self.options, self.greeting, self.starts = options, READY, 0
        for replica in range(options.data_parallel_size):
            self.start(replica)

    def start(self, replica):
        assert replica not in self or self[replica].stopped
        self.starts += 1
        self[replica] = Engine(self.greeting)


@asynccontextmanager
async def serving(replicas=1):
    options = EngineOptions(DATA / "tiny-qwen3-moe", data_parallel_size=replicas, skip_tokenizer_init=True)
    engines = Engines(options)
    client = AsyncEngine(engines, load_chosen_config(options, model_source(options)), None)
    await client.start()
    try:
        yield client, engines
    finally:
        client.close("The test is over.")
        for engine in engines.values():
            engine.die()


def submit(client, n=1):
    request = client.inputs.check(client.inputs.encode([1, 2, 3]), SamplingParams(n=n, detokenize=False))
    return client.submit([request], time.monotonic())


@contextmanager
def slowed(*engines):
    """These processes run for a twentieth of the time, for as long as all of them live.

    A tiny model answers in a fraction of a second, so a fault could otherwise come too late to interrupt it.
    """
    over = threading.Event()

    def signal_all(send):
        for engine in engines:
            with suppress(psutil.NoSuchProcess):
                send(engine)

    def pulse():
        while not over.is_set() and all(engine.is_running() for engine in engines):
            signal_all(psutil.Process.suspend)
            over.wait(0.02)
            signal_all(psutil.Process.resume)
            time.sleep(0.001)

    thread = threading.Thread(target=pulse)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def bar_that(action, at):
    """A progress bar that does something at one of its updates."""

    class Bar:
        updates = 0

        def __init__(self, **_): ...

        def __enter__(self):
            return self

        def __exit__(self, *_): ...

        def set_postfix_str(self, *_, **__): ...

        def update(self, _):
            self.updates += 1
            if self.updates == at:
                action()

    return Bar
