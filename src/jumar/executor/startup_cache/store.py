"""The start-up cache on disk: a folder for each entry, with a manifest and the packed weights.

An entry appears by one rename and is never changed, so readers wait for nobody and a mapping of it stays valid.
"""

import fcntl
import hashlib
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from jumar.backends.cpu.pages import HUGE_PAGE
from jumar.config.environment import cache_cap, cache_dir
from jumar.logs import format_bytes

_MANIFEST, _WEIGHTS, _LOCK, _UNFINISHED = "manifest", "weights", ".lock", ".unfinished-"
_DISK_ROOM, _DISK_ROOM_SHARE = 10 << 30, 0.1  # the smaller of the two stays free


class Unusable(Exception):
    """Why an entry cannot be read or written. The engine then starts without it."""


class Entry(NamedTuple):
    folder: Path
    model: str
    size: int
    last_used: float


def stamp(status: os.stat_result) -> list[int]:
    """Changes whenever a file does. A program can set the modification time back, but not the change time."""
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _read_manifest(folder: Path) -> dict[str, Any]:
    digest, _, body = (folder / _MANIFEST).read_bytes().partition(b"\n")
    if digest != hashlib.sha256(body).hexdigest().encode():
        raise Unusable("its manifest is damaged")
    return json.loads(body)


def _in_huge_pages(pieces: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    """The same bytes, cut at multiples of a huge page. The page cache makes one only where a write fills it."""
    begun = bytearray()
    for piece in pieces:
        missing = -len(begun) % HUGE_PAGE
        begun += piece[:missing]
        if len(piece) >= missing:
            end = len(piece) - (len(piece) - missing) % HUGE_PAGE
            yield from (bytes(begun), piece[missing:end])
            begun = bytearray(piece[end:])
    yield bytes(begun)


def _write_durably(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.writelines(_in_huge_pages(pieces))
        file.flush()
        os.fsync(file.fileno())


def _is_in_use(folder: Path) -> bool:
    with suppress(OSError), open(folder / _WEIGHTS, "rb") as weights:
        try:
            fcntl.flock(weights, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class Store:
    def __init__(self) -> None:
        try:
            self.folder = cache_dir() / "starts"
        except RuntimeError:
            raise Unusable("there is no home folder to keep a cache in; set JUMAR_CACHE_DIR") from None
        self.cap = cache_cap()

    def has(self, key: str) -> bool:
        return os.path.exists(self.folder / key)

    @contextmanager
    def open(self, key: str) -> Iterator[tuple[dict[str, Any], BinaryIO]]:
        """An entry's manifest, and its weights as they were written."""
        self._require_private()
        manifest = _read_manifest(self.folder / key)
        with open(self.folder / key / _WEIGHTS, "rb") as weights:
            if stamp(os.fstat(weights.fileno())) != manifest["weights_stamp"]:
                raise Unusable("its weights were changed")
            with suppress(OSError):  # marks it as in use, for as long as the file is open or mapped
                fcntl.flock(weights, fcntl.LOCK_SH | fcntl.LOCK_NB)
            with suppress(OSError):  # a read-only cache still serves
                os.utime(self.folder / key)
            yield manifest, weights

    def write(self, key: str, manifest: dict[str, Any], weights: list[bytes | memoryview]) -> None:
        with self._writing():
            self._make_room(sum(map(len, weights)), replacing=self.folder / key)
            unfinished = Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=self.folder))
            try:
                _write_durably(unfinished / _WEIGHTS, weights)
                body = json.dumps(
                    manifest | {"weights_stamp": stamp((unfinished / _WEIGHTS).stat())}
                ).encode()
                _write_durably(
                    unfinished / _MANIFEST, [hashlib.sha256(body).hexdigest().encode(), b"\n", body]
                )
                unfinished.rename(self.folder / key)
            finally:
                shutil.rmtree(unfinished, ignore_errors=True)

    def entries(self) -> list[Entry]:
        """The most recently used first."""
        found = []
        for folder in self.folder.glob("[!.]*"):
            model = "(damaged)"
            with suppress(OSError, Unusable):
                model = _read_manifest(folder)["model"]
            with suppress(OSError):  # another process has just removed it
                size = sum(file.stat().st_size for file in folder.iterdir())
                found.append(Entry(folder, model, size, folder.stat().st_mtime))
        return sorted(found, key=lambda entry: -entry.last_used)

    def remove_unfinished(self) -> None:
        """Free what a killed writer left, which may be as large as a model."""
        if any(self.folder.glob(f"{_UNFINISHED}*")):
            with suppress(Unusable, OSError), self._writing():
                pass

    def clear(self) -> None:
        if self.folder.exists():
            with self._writing(wait=True):
                for entry in self.entries():
                    shutil.rmtree(entry.folder)

    def _require_private(self) -> None:
        """A tape is run with this user's rights, so nobody else may have written it."""
        status = self.folder.stat()
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            raise Unusable(f"{self.folder} is not private to this user")

    @contextmanager
    def _writing(self, wait: bool = False) -> Iterator[None]:
        """One writer at a time, so any unfinished entry that it finds was left by one that was killed."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        self._require_private()
        with open(self.folder / _LOCK, "ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise Unusable("another start is being saved") from None
            try:
                for left in self.folder.glob(f"{_UNFINISHED}*"):
                    shutil.rmtree(left)
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing would not do, if a forked child has a copy

    def _make_room(self, size: int, replacing: Path) -> None:
        """Evict the least recently used entries, but none in vain: one that is in use would stay on the disk."""
        with suppress(FileNotFoundError):
            shutil.rmtree(replacing)
        entries, disk = self.entries(), shutil.disk_usage(self.folder)
        taken = sum(entry.size for entry in entries)
        room = min(self.cap, taken + disk.free - min(_DISK_ROOM, int(disk.total * _DISK_ROOM_SHARE)))
        if size > room:
            limit = "JUMAR_CACHE_GIB allows" if room == self.cap else f"the disk of {self.folder} can spare"
            raise Unusable(f"it takes {format_bytes(size)}, and {limit} {format_bytes(max(room, 0))}")
        idle = [entry for entry in entries if not _is_in_use(entry.folder)]
        if taken - sum(entry.size for entry in idle) + size > room:
            raise Unusable("the entries of running engines leave no room for it")
        while taken + size > room:
            evicted = idle.pop()
            shutil.rmtree(evicted.folder)
            taken -= evicted.size
