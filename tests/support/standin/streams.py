"""Streams and events. There is one queue of work; these say how far it must have run, and what capture allows."""

import time
from contextlib import contextmanager

import torch

from tests.support.standin.runtime import failure, runtime


class Stream:
    def __init__(self, device=None, priority=0):
        self.device_index = runtime.current_device

    @property
    def device(self):
        return torch.device("npu", self.device_index)

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def query(self):
        self.synchronize()
        return True

    def synchronize(self):
        if runtime.capturing or runtime.busy(self):
            runtime.synchronize()


runtime.stream = runtime.default_stream = Stream()


def current_stream(device=None):
    runtime.initialize()
    return runtime.stream


def default_stream(device=None):
    return runtime.default_stream


def set_stream(stream):
    runtime.stream = stream


@contextmanager
def stream(stream):
    previous, runtime.stream = runtime.stream, stream or runtime.stream
    try:
        yield
    finally:
        runtime.stream = previous


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self._reached = [time.perf_counter()]
        self._stream = None
        self._captured = False

    def record(self, stream=None):
        self._stream = stream or runtime.stream
        self._captured = self._stream in runtime.forks
        self._reached = reached = []
        if runtime.busy(self._stream):
            runtime.enqueue(lambda: reached.append(time.perf_counter()))
            runtime.queue_stream = self._stream
        else:
            reached.append(time.perf_counter())

    def wait(self, stream=None):
        stream = stream or runtime.stream
        if self._captured and runtime.capturing:
            if stream is runtime.default_stream:
                raise failure(107031, "aclrtStreamWaitEvent")
            runtime.forks.setdefault(stream, True)
            if stream is runtime.capture_stream:
                runtime.forks[self._stream] = False
        elif stream is not self._stream:
            runtime.run_until(lambda: self._reached)

    def synchronize(self):
        if runtime.capturing:
            raise failure(107028, "aclrtSynchronizeEvent")
        runtime.run_until(lambda: self._reached)

    def query(self):
        """False once for work in flight, so that polling ends and code that does not poll is caught."""
        reached = bool(self._reached)
        self.synchronize()
        return reached

    def elapsed_time(self, end_event):
        return 1000 * (end_event._reached[0] - self._reached[0])


class ExternalEvent:
    """A flag that a graph waits for and resets, and that a stream outside the graph sets."""

    def __init__(self):
        self._set = False

    def record(self, stream=None):
        if runtime.capturing:
            runtime.launch(lambda: setattr(self, "_set", True))
        else:
            self._set = True

    def wait(self, stream=None):
        if runtime.capturing:
            runtime.capturing.kinds.add("external event")
        runtime.launch(self._pass)

    def reset(self, stream=None):
        runtime.launch(lambda: setattr(self, "_set", False))

    def _pass(self):
        if not self._set:
            raise RuntimeError(
                "A real NPU would now hang: a replay waits for an ExternalEvent that nobody records."
            )
