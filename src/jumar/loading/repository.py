"""The places that hold a model's files: a folder, and what all hubs have in common."""

import contextlib
import posixpath
import uuid
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path

from jumar.errors import ModelError
from jumar.logs import log


class Repository(ABC):
    """Paths are relative to the repository's root, with forward slashes."""

    listing_error: ModelError | None = None
    """Set when `names` could see only the cached part of the repository, to the reason why."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """The sorted names of the files directly inside `folder`; "" is the root."""

    @abstractmethod
    def on_disk(self, path: str) -> Path | None:
        """Where the file is, if it can be read without a download."""

    def fetch(self, path: str) -> Path | None:
        """Where the file is, after downloading it if need be; None if there is no such file."""
        return self.on_disk(path)


class Folder(Repository):
    def __init__(self, root: Path) -> None:
        self._root = root

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(entry.name for entry in (self._root / folder).iterdir() if entry.is_file())
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise ModelError(f"Cannot read {self._root / folder}: {error.strerror}.") from error

    def on_disk(self, path: str) -> Path | None:
        folder, name = posixpath.split(path)
        return self._root / path if name in self.names(folder) else None


class Hub(Repository):
    """One revision of a remote repository, read from the cache wherever the cache can answer.

    The list of files is cached too: without it, learning that an optional file does not exist would cost
    every start a request.
    """

    def __init__(self) -> None:
        self._snapshot: Path | None = None
        """The folder that holds this revision's downloaded files, once it is known."""

    @abstractmethod
    def _saved_listing(self) -> list[str] | None:
        """Every path in the repository, if an earlier run recorded them."""

    @abstractmethod
    def _request_listing(self) -> list[str]:
        """Asks the hub for every path in the repository."""

    @abstractmethod
    def _download(self, path: str) -> Path: ...

    def names(self, folder: str) -> list[str]:
        return sorted(posixpath.basename(path) for path in self._paths if posixpath.dirname(path) == folder)

    def fetch(self, path: str) -> Path | None:
        if cached := self.on_disk(path):
            return cached
        if path not in self._paths:
            return None
        if self.listing_error:
            return self.on_disk(path)
        # A listing fails at once when the hub is out of reach, where a download retries for a long time.
        if path not in self._live_paths:
            return None
        return self._download(path)

    def on_disk(self, path: str) -> Path | None:
        return self._snapshot / path if self._snapshot and (self._snapshot / path).is_file() else None

    @cached_property
    def _live_paths(self) -> list[str]:
        return self._request_listing()

    @cached_property
    def _paths(self) -> list[str]:
        if (saved := self._saved_listing()) is not None:
            return saved
        try:
            return self._live_paths
        except ModelError as error:
            # Another program may have filled the cache, and left no listing.
            root = self._snapshot
            if root is None or not root.is_dir():
                raise
            log.info("the hub gave no list of files; using those in %s", root)
            self.listing_error = error
            return [file.relative_to(root).as_posix() for file in root.rglob("*") if file.is_file()]


def remember(path: Path, text: str) -> None:
    """Writes into a cache: atomically, since ranks start together, and not at all if it is read-only."""
    draft = path.with_name(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
