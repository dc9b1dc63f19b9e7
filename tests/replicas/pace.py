"""A tiny model finishes its answers in a fraction of a second, so a fault could come too late to interrupt any."""

import threading
import time
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def slowed(*engines):
    """These processes run for a twentieth of the time, for as long as all of them live."""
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
