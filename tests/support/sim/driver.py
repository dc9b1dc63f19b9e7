"""The simulated accelerator's runtime: memory, one queue of work, and capture. It knows nothing of Jumar.

Device memory is a numpy array of bytes, and a kernel is a function without arguments that works on such memory.
"""

import ctypes
import os
import signal
import weakref
from collections import defaultdict

import numpy as np

from tests.support.sim.settings import Settings


class DriverError(RuntimeError):
    pass


class Unsupported(DriverError):
    pass


class OutOfStreams(DriverError):
    pass


class NotCapturable(DriverError):
    pass


class OutOfMemory(DriverError):
    pass


class RequestTable:
    """The bytes in use."""

    def __init__(self, limit):
        self.limit = limit
        self.used = self.peak = 0

    def take(self, size):
        if self.used + size > self.limit:
            raise OutOfMemory(f"out of memory: tried to allocate {size} bytes")
        self.used += size
        self.peak = max(self.peak, self.used)

    def give_back(self, size):
        self.used -= size


class Pool:
    """Memory that graphs share: a block that one capture has freed goes to the next that asks."""

    def __init__(self):
        self.free_blocks = defaultdict(list)


class Graph:
    """Holds a stream for as long as it lives, and addresses without owning what they point to."""

    def __init__(self, pool):
        self.pool = pool
        self.kernels = []
        self.updates = []
        """For each kernel with host-side arguments, the function that replaces them."""

    def replay(self):
        for kernel in self.kernels:
            driver.launch(kernel, may_wait=True)


class Driver:
    def __init__(self):
        self.graphs = weakref.WeakSet()
        self.reset(Settings())

    def reset(self, settings):
        self.settings = settings
        self.capturing = None
        self._captures = 0
        self._broken = False
        self._queue = []
        self.ledger = RequestTable(settings.memory)

    def note(self, event):
        if self.settings.journal:
            with open(self.settings.journal, "a") as journal:
                print(os.getpid(), event, file=journal)

    def allocate(self, size):
        """A block, and the function that frees it."""
        self._require_health()
        ledger = self.ledger
        if not self.capturing:
            ledger.take(size)
            block = np.zeros(size, np.uint8)
            return block, lambda: (ledger.give_back(size), self._scribble(block))
        free = self.capturing.pool.free_blocks[size]
        if not free:
            ledger.take(size)
            weakref.finalize(self.capturing.pool, ledger.give_back, size)
        block = free.pop() if free else np.zeros(size, np.uint8)
        return block, lambda: free.append(block)

    def _scribble(self, block):
        """Freed memory turns to NaN, once the work that was queued while it lived is done."""
        if self._queue:
            self._queue.append(lambda: block.fill(0xFF))
        else:
            block.fill(0xFF)

    def admit(self, operator, args, kwargs):
        """A vendor's driver may refuse one of torch's operators."""

    def admit_copy(self, target, source):
        """Or a copy, which may also be a cast."""

    def launch(self, kernel, may_wait=False):
        self._require_health()
        if self.capturing:
            self.capturing.kernels.append(kernel)
        elif may_wait and self.settings.asynchronous:
            self._queue.append(kernel)
        else:
            self.synchronize()
            kernel()

    def synchronize(self, cause="a synchronization"):
        self._require_health()
        if self.capturing:
            raise self._break(NotCapturable(f"{cause} is not allowed while the stream is being captured"))
        self.run_until(lambda: False)

    def run_until(self, done):
        while self._queue and not done():
            self._queue.pop(0)()

    @property
    def idle(self):
        return not self._queue

    def begin_capture(self, pool):
        self.synchronize("another capture")
        settings = self.settings
        self._captures += 1
        if not settings.can_capture:
            raise self._break(Unsupported("this driver does not support capture"))
        if settings.streams is not None and len(self.graphs) >= settings.streams:
            raise self._break(OutOfStreams(f"all {settings.streams} streams are taken"))
        if settings.fault and self._captures == settings.fault_at:
            error = self._break(DriverError("the capture was invalidated"))
            if settings.fault == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            while settings.fault == "hang":
                ctypes.PyDLL(None).sleep(60)  # holding the GIL, as a driver's call may
            raise error
        self.capturing = Graph(pool)
        self.graphs.add(self.capturing)

    def end_capture(self):
        graph, self.capturing = self.capturing, None
        self._require_health()
        return graph

    def _break(self, error):
        self.note(type(error).__name__)
        self._broken = True
        return error

    def _require_health(self):
        if self._broken:
            raise DriverError("a failed capture has left this process's allocator unusable")


driver = Driver()
