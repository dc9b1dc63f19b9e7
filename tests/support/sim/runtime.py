"""The simulated accelerator's counterpart of `torch.cuda`, as far as Jumar uses that."""

import itertools
import weakref
from contextlib import contextmanager

from tests.support.sim.driver import DriverError, Pool, driver


class Stream:
    """All streams feed the driver's one queue, so each has always waited for the others."""

    def wait_stream(self, stream):
        pass


_streams = [Stream()]  # the default one, and then those that were entered
_pools = weakref.WeakValueDictionary()  # a pool lives only while a graph uses it
_handles = itertools.count()


def current_stream():
    return _streams[-1]


@contextmanager
def stream(stream):
    _streams.append(stream)
    try:
        yield
    finally:
        _streams.pop()


class Event:
    def record(self):
        self._reached = reached = []
        driver.launch(lambda: reached.append(True), may_wait=True)

    def synchronize(self):
        driver.run_until(lambda: self._reached)


def graph_pool_handle():
    return next(_handles)


class CUDAGraph:
    def capture_begin(self, pool=None, capture_error_mode="global"):
        if len(_streams) == 1:
            raise DriverError("graphs must be captured on a non-default stream")
        driver.begin_capture(_pools.setdefault(pool, Pool()))

    def capture_end(self):
        self.captured = driver.end_capture()

    def replay(self):
        self.captured.replay()


def device_count():
    return driver.settings.devices


def set_device(device):
    pass


def synchronize():
    driver.synchronize()


def empty_cache():
    pass


def mem_get_info():
    return driver.settings.memory - driver.ledger.used, driver.settings.memory


def memory_reserved():
    return driver.ledger.used


def max_memory_reserved():
    return driver.ledger.peak


def reset_peak_memory_stats():
    driver.ledger.peak = driver.ledger.used
