"""The places that hold a model's files: a folder, and what all hubs have in common."""

import contextlib
import os
import posixpath
import re
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from jumar.errors import ModelError
from jumar.logs import log

COMMIT = re.compile(r"[0-9a-f]{40}")

_DEADLINE_SECONDS = 2.0
_SETTINGS_SUFFIXES = (".json", ".jinja", ".txt", ".py")
# Without these a model still loads, but has other stop tokens.
_NEVER_PRESUMED_ABSENT = ("generation_config.json", "tokenizer_config.json")


class Folder:
    """A model's files on disk. Paths are relative to its root, with forward slashes, here and in a `Hub`."""

    listing_error = None

    def __init__(self, root: Path) -> None:
        self._root = root

    def names(self, folder: str) -> list[str]:
        """The sorted names of the files directly inside `folder`; "" is the root."""
        try:
            return sorted(entry.name for entry in (self._root / folder).iterdir() if entry.is_file())
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise ModelError(f"Cannot read {self._root / folder}: {error.strerror}.") from error

    def paths(self) -> list[str]:
        """The files at the top and one folder down, which is as deep as publishers put weights."""
        found = (
            path for pattern in ("*", "*/*") for path in self._root.glob(pattern) if os.path.isfile(path)
        )
        return sorted(path.relative_to(self._root).as_posix() for path in found)

    def on_disk(self, path: str) -> Path | None:
        folder, name = posixpath.split(path)
        return self._root / path if name in self.names(folder) else None

    fetch = on_disk


@dataclass(frozen=True)
class Version:
    """A repository's contents at one commit."""

    commit: str
    files: dict[str, Any]
    """By path, whatever the hub's client needs to download that very file."""
    listed: bool = True
    """False for a cache that another program filled: `files` is then only what is on disk."""

    @classmethod
    def found_in(cls, folder: Path, commit: str) -> "Version":
        paths = (file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
        return cls(commit, dict.fromkeys(paths), listed=False)


class ResolvedRevision(str):
    """A revision's name that carries its version, so that any process or host given it reads the same files."""

    version: Version
    cached: Version | None
    """What the cache had under this name when it was resolved."""
    error: str | None
    """Why the hub's answer could not be used."""


class Hub(ABC):
    """One version of a remote repository. Each version has a folder of its own, so two are never mixed."""

    def __init__(self, name: str, revision: str) -> None:
        self.name, self.revision = name, revision
        self._snapshot: Path | None = None
        self._reached = False

    @abstractmethod
    def cached_version(self) -> Version | None:
        """The version that a start without the hub uses."""

    @abstractmethod
    def request_version(self, retry: bool = True) -> Version:
        """Asks the hub what the revision is now."""

    @abstractmethod
    def connect(self) -> bool:
        """Imports the client. False if requests are forbidden."""

    @abstractmethod
    def _folder(self, version: Version) -> Path | None:
        """Where its downloaded files are, if there are any."""

    @abstractmethod
    def _download(self, version: Version, path: str) -> Path: ...

    @abstractmethod
    def _record(self, version: Version) -> None:
        """Makes it the `cached_version`."""

    @contextlib.contextmanager
    def stream(self, path: str) -> Iterator[tuple[Iterator[bytes], int] | None]:
        """A file's chunks and size, to read its start without keeping it. None if the hub's client cannot."""
        yield None

    def _known_absent(self, version: Version, path: str) -> bool:
        """Whether the client has noted that an unlisted version has no such file."""
        return False

    @cached_property
    def _resolved(self) -> ResolvedRevision:
        return self.revision if isinstance(self.revision, ResolvedRevision) else RevisionLookup(self).result()

    @property
    def listing_error(self) -> str | None:
        """Why `names` can see only the cached part of the repository, if that is so."""
        return None if self._resolved.version.listed else self._resolved.error

    def names(self, folder: str) -> list[str]:
        paths = self._resolved.version.files
        return sorted(posixpath.basename(path) for path in paths if posixpath.dirname(path) == folder)

    def paths(self) -> list[str]:
        return sorted(self._resolved.version.files)

    def on_disk(self, path: str) -> Path | None:
        """Where the file is, if it can be read without a download."""
        self._snapshot = self._snapshot or self._folder(self._resolved.version)
        return self._snapshot / path if self._snapshot and (self._snapshot / path).is_file() else None

    def fetch(self, path: str) -> Path | None:
        """Where the file is, after downloading it if need be; None if there is no such file."""
        version, cached = self._resolved.version, self._resolved.cached
        if file := self.on_disk(path):
            return file
        if path not in version.files:
            # sentence-transformers fetches no settings for generation, and its models need none.
            in_doubt = path in _NEVER_PRESUMED_ABSENT and "modules.json" not in version.files
            if in_doubt and not (version.listed or self._known_absent(version, path)):
                raise ModelError(
                    f"The cached copy of {self.name} has no {path}, and only the hub can tell whether the "
                    f"model has one. {self.listing_error} To run the copy as it is, give {self._snapshot}."
                )
            return None
        if version == cached and not self._reached:
            # This fails at once when the hub is out of reach, where a download retries for a long time.
            self._reached = bool(self.request_version())
        file = self._download(version, path)
        if cached is None:
            self.mark_complete()  # there is no earlier version to keep in use
        return file

    def mark_complete(self) -> None:
        """Make this the cached version, once its weights are on disk. An interrupted update leaves the old in use."""
        version, replaced = self._resolved.version, self._resolved.cached
        if version == replaced:
            return
        # Another engine may have recorded a later commit meanwhile.
        current = self.cached_version()
        if current is None or current.commit in (version.commit, replaced and replaced.commit):
            if current:
                self._fetch_settings(current, version)
            self._record(version)

    def begin_update(self, old: Version, new: Version) -> None:
        """Fetches the small files, which also shows that the new version can be downloaded."""
        self._fetch_settings(old, new)
        has_weights = any(path.endswith((".safetensors", ".gguf")) for path in self._downloaded(old))
        if not has_weights or self._folder(old) == self._folder(new):
            self._record(new)

    def _fetch_settings(self, old: Version, new: Version) -> None:
        for path in sorted((self._downloaded(old) & new.files.keys()) - self._downloaded(new)):
            if path.endswith(_SETTINGS_SUFFIXES):
                self._download(new, path)

    def _downloaded(self, version: Version) -> set[str]:
        folder = self._folder(version)
        return {path for path in version.files if folder and (folder / path).is_file()}


class RevisionLookup:
    """Finds the version that a revision names. If one is cached, the hub is asked in the background."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._cached = cached = hub.cached_version()
        self.presumed = self._resolve(cached) if cached and cached.listed else None
        """The cached version, which is the result unless the branch has moved."""
        self._answer: Future[Version | str] | None = None
        # Importing the client on the thread could deadlock with the caller's own imports.
        if self.presumed and not COMMIT.fullmatch(hub.revision) and hub.connect():
            self._answer, self._deadline = Future(), time.monotonic() + _DEADLINE_SECONDS
            threading.Thread(target=self._ask, args=(self._answer,), name="hub-lookup", daemon=True).start()

    def result(self) -> ResolvedRevision:
        hub, cached = self._hub, self._cached
        try:
            resolved = self._resolve(self._latest())
            if cached and resolved.version != cached:
                hub.begin_update(cached, resolved.version)
        except ModelError as error:
            if cached is None:
                raise
            resolved = self._resolve(cached, str(error))
            doubt = "" if cached.listed else ", which another program made and may have left incomplete"
            log.warning("using the cached copy of %s%s. %s", hub.name, doubt, error)
        commit = resolved.version.commit
        moved = f", updated from {cached.commit}" if cached and cached.commit not in ("", commit) else ""
        log.info("%s at %s is commit %s%s", hub.name, hub.revision, commit or "unknown", moved)
        return resolved

    def _latest(self) -> Version:
        if self._answer is None:
            return self.presumed.version if self.presumed else self._hub.request_version()
        if not wait([self._answer], max(self._deadline - time.monotonic(), 0)).done:
            raise ModelError(f"The hub did not say within {_DEADLINE_SECONDS:g} s whether it is the latest.")
        if isinstance(answer := self._answer.result(), str):
            raise ModelError(answer)
        return answer

    def _ask(self, answer: Future[Version | str]) -> None:
        try:
            answer.set_result(self._hub.request_version(retry=False))
        except ModelError as error:
            answer.set_result(str(error))  # a stored exception would keep its callers' frames alive

    def _resolve(self, version: Version, error: str | None = None) -> ResolvedRevision:
        resolved = ResolvedRevision(self._hub.revision)
        resolved.version, resolved.cached, resolved.error = version, self._cached, error
        return resolved


def http_failure(error: BaseException | None) -> tuple[int, str] | tuple[None, None]:
    """The HTTP status behind a client's error, and the message that came with it."""
    while error is not None:
        for holder in (error, getattr(error, "response", None)):
            if status := getattr(holder, "status_code", None):
                return int(status), " ".join(str(getattr(error, "server_message", None) or error).split())
        error = error.__cause__
    return None, None


def remember(path: Path, text: str) -> None:
    """Writes into a cache: atomically, since ranks start together, and not at all if it is read-only."""
    draft = path.with_name(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
