"""Models on ModelScope, downloaded by its own client into its own cache."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from jumar.errors import ModelError
from jumar.loading.files import read_json
from jumar.loading.repository import Hub, remember


class ModelScope(Hub):
    """The cache's layout differs between client versions, so a record notes where the files went.

    The client does not say which commit a branch is at. The record also holds the size of each file, which
    shows when the branch has moved under a partial download.
    """

    def __init__(self, name: str, revision: str | None, download_dir: Path | None) -> None:
        super().__init__()
        self._name = name
        self._revision = revision or "master"
        self._cache_dir = str(download_dir) if download_dir else None
        cache = download_dir or os.environ.get("MODELSCOPE_CACHE") or "~/.cache/modelscope"
        self._cache = Path(cache).expanduser().absolute()
        self._record = self._cache / "jumar" / f"{quote(f'{name}@{self._revision}', safe='')}.json"
        self._sizes: dict[str, int] | None = None
        with contextlib.suppress(ModelError, KeyError, TypeError):
            record = read_json(self._record)
            self._snapshot, self._sizes = self._cache / record["snapshot"], record["sizes"]

    def _saved_listing(self) -> list[str] | None:
        return None if self._sizes is None else list(self._sizes)

    def _request_listing(self) -> list[str]:
        try:
            with self._explained(f"list the files of {self._name}"):
                from modelscope.hub.api import HubApi

                entries = HubApi().get_model_files(self._name, revision=self._revision, recursive=True)
        except ModelError:
            self._snapshot = self._snapshot or self._find_snapshot()
            raise
        if not entries:
            raise self._not_found()
        sizes = {entry["Path"]: entry["Size"] for entry in entries}
        for path, size in (self._sizes or {}).items():
            if self.on_disk(path) and sizes.get(path) != size:
                raise ModelError(
                    f"{path} of {self._name} has changed on ModelScope since part of the model was "
                    f"downloaded. Delete {self._snapshot} and {self._record} to start afresh."
                )
        self._sizes = sizes
        return list(sizes)

    def _find_snapshot(self) -> Path | None:
        """Where the client put this model for another program, if it did."""
        try:
            from modelscope.hub.snapshot_download import snapshot_download

            return Path(
                snapshot_download(
                    self._name, revision=self._revision, cache_dir=self._cache_dir, local_files_only=True
                )
            )
        except Exception:  # Each version reports an empty cache with another type.
            return None

    def _download(self, path: str) -> Path:
        with self._explained(f"download {path} of {self._name}"):
            from modelscope.hub.file_download import model_file_download

            file = model_file_download(self._name, path, revision=self._revision, cache_dir=self._cache_dir)
        self._snapshot = Path(file).absolute().parents[path.count("/")]
        # A relative path stays true when the cache is copied to a machine with no network.
        record = {"snapshot": os.path.relpath(self._snapshot, self._cache), "sizes": self._sizes}
        remember(self._record, json.dumps(record))
        return self._snapshot / path

    def _not_found(self) -> ModelError:
        return ModelError(
            f"{self._name} is neither a folder nor a model on ModelScope with revision {self._revision!r}. "
            "Check both, or unset VLLM_USE_MODELSCOPE to use Hugging Face."
        )

    @contextlib.contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except ImportError as error:
            raise ModelError(
                f"VLLM_USE_MODELSCOPE is set, but its client cannot be imported ({error}). "
                "Run `pip install modelscope`, or unset the variable."
            ) from error
        except Exception as error:  # The client's errors differ between versions; HTTP statuses do not.
            status = _http_status(error)
            if status == 404:
                raise self._not_found() from error
            if status in (401, 403):
                raise ModelError(
                    f"ModelScope denies access to {self._name}. Ask for access on its page, "
                    "then run `modelscope login`."
                ) from error
            raise ModelError(
                f"Cannot {action} from ModelScope ({error}). Check the network and that {self._cache} "
                "can be written, or give the path of a folder."
            ) from error


def _http_status(error: BaseException | None) -> int | None:
    while error is not None:
        for holder in (error, getattr(error, "response", None)):
            if status := getattr(holder, "status_code", None):
                return int(status)
        error = error.__cause__
    return None
