"""Memory straight from the operating system: on huge pages, and resident only once it is touched. No torch."""

import contextlib
import ctypes
import mmap
import re
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

HUGE_PAGE = 2 << 20
_TOUCHED_AT_ONCE = 32 << 20  # each piece waits for the GIL, and `take` waits for one piece
_MOVED_AT_ONCE = 8 << 20
_MREMAP_FLAGS = 1 | 2 | 4  # MAYMOVE, FIXED and DONTUNMAP


def address(view: memoryview | mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def reserve(size: int) -> memoryview:
    """Zeroed memory that starts on a huge page, and is unmapped with its last view."""
    try:
        mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"Could not reserve {size} bytes: {error}") from error
    with contextlib.suppress(AttributeError, OSError):  # huge pages are Linux's, and optional there
        mapping.madvise(mmap.MADV_HUGEPAGE)
    start = -address(mapping) % HUGE_PAGE
    return memoryview(mapping)[start : start + size]


def reaching_back(view: memoryview, start: int, size: int) -> memoryview | None:
    """The view with these bytes in front of it, if it begins where they end."""
    if not view or address(view) != start + size:
        return None
    assert isinstance(view.obj, mmap.mmap)
    offset = start - address(view.obj)
    return memoryview(view.obj)[offset : offset + size + len(view)]


def release(start: int, size: int) -> None:
    """Give the whole huge pages among these unused bytes back to the operating system."""
    first, end = start + -start % HUGE_PAGE, (start + size) // HUGE_PAGE * HUGE_PAGE
    if first < end:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(end - first), mmap.MADV_DONTNEED)


def misses_huge_pages(mapped: memoryview) -> bool:
    """Whether most of a mapped file is on small pages, though anonymous memory could have huge ones."""
    try:
        if "[never]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
            return False
        own = Path("/proc/self/smaps").read_bytes().partition(b"\n%08x-" % address(mapped))[2]
    except OSError:
        return False
    huge = re.findall(rb"PmdMapped:\s*(\d+)", own.partition(b"VmFlags")[0])
    return 2 * 1024 * sum(map(int, huge)) < len(mapped)


def move_to_huge_pages(mapped: memoryview, go_on: Callable[[], bool]) -> None:
    """Put anonymous copies in place of a mapping's pages, which nobody may write. Linux only.

    Each piece is swapped in atomically and at the same address, so other threads can read all the while.
    """
    mremap = ctypes.CDLL(None).mremap
    mremap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p]
    mremap.restype = ctypes.c_void_p
    copy, start = reserve(_MOVED_AT_ONCE), address(mapped)
    end = (start + len(mapped)) // HUGE_PAGE * HUGE_PAGE
    for at in range(start + -start % HUGE_PAGE, end, _MOVED_AT_ONCE):
        size = min(_MOVED_AT_ONCE, end - at)
        ctypes.memmove(address(copy), at, size)
        if mremap(address(copy), size, size, _MREMAP_FLAGS, at) != at or not go_on():
            return


class PrefaultedMemory:
    """Memory that a thread faults in before it is needed. A page fault can cost ten times a later write."""

    def __init__(self, size: int = 0) -> None:
        # As much again stays untouched, so that a matrix can run on past the touched part.
        self._memory = reserve(2 * size) if size else memoryview(b"")
        self._resident = 0
        self._stopping = False
        self._toucher = threading.Thread(target=self._touch, args=(size,), daemon=True)
        if size:
            self._toucher.start()

    def _touch(self, size: int) -> None:
        while self._resident < size and not self._stopping:
            piece = min(_TOUCHED_AT_ONCE, size - self._resident)
            ctypes.memset(address(self._memory) + self._resident, 0, piece)
            self._resident += piece

    def resident_bytes(self) -> int:
        return self._resident

    def take(self, size: int) -> memoryview | None:
        """The next bytes, for as long as some of them are resident. Several heaps may share this memory."""
        self._stop_touching()
        if not self._resident or size > len(self._memory):
            return None
        taken, self._memory = self._memory[:size], self._memory[size:]
        self._resident = max(self._resident - size, 0)
        if not self._resident:
            self.close()  # or this object would keep the weights mapped after their model has gone
        return taken

    def take_back(self, start: int, size: int) -> bool:
        """Have these zeroed bytes again, if they are the last that were taken."""
        if longer := reaching_back(self._memory, start, size):
            self._memory, self._resident = longer, self._resident + size
        return bool(longer)

    def close(self) -> None:
        """Give back what was touched and not taken, which the taken part would keep mapped."""
        self._stop_touching()
        if self._resident:
            mapping = self._memory.obj
            assert isinstance(mapping, mmap.mmap)
            start = address(self._memory) - address(mapping)
            with contextlib.suppress(OSError):  # locked pages stay
                mapping.madvise(mmap.MADV_DONTNEED, start + -start % mmap.PAGESIZE)
        self._memory, self._resident = memoryview(b""), 0

    def _stop_touching(self) -> None:
        self._stopping = True
        if self._toucher.is_alive():
            self._toucher.join()


prefaulted = ContextVar("prefaulted", default=PrefaultedMemory())  # noqa: B039 (empty, so constant)


@contextlib.contextmanager
def prefaulting(size: int) -> Iterator[None]:
    """Inside, weights are placed in `size` bytes that are being faulted in from now on.

    The exit gives back what is left of them, and the holes that start-up has made in the heap.
    """
    try:
        memory = PrefaultedMemory(size)
    except (MemoryError, RuntimeError):  # no room, or no thread: the model may still fit without a head start
        memory = PrefaultedMemory()
    outer = prefaulted.set(memory)
    try:
        yield
    finally:
        prefaulted.reset(outer)
        memory.close()
        with contextlib.suppress(AttributeError):  # only glibc has it
            ctypes.CDLL(None).malloc_trim(0)
