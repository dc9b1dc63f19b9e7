"""Models on ModelScope.

Its client keeps one folder for a branch, or in older caches for all revisions, and overwrites files there. So
Jumar has it download each version into a folder of its own, every file by commit and checked by its SHA-256.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from urllib.parse import quote

from jumar.errors import ModelError
from jumar.loading.files import read_json
from jumar.loading.repository import COMMIT, Hub, Version, http_failure, remember


class ModelScope(Hub):
    def __init__(self, name: str, revision: str | None, download_dir: Path | None) -> None:
        super().__init__(name, revision or "master")
        cache = download_dir or os.environ.get("MODELSCOPE_CACHE") or "~/.cache/modelscope"
        self._cache = Path(cache).expanduser().absolute()
        self._download_dir = download_dir
        self._versions = self._cache / "jumar" / name.replace("/", "--")
        self._ref = self._versions / f"{quote(self.revision, safe='')}.json"

    def cached_version(self) -> Version | None:
        with contextlib.suppress(ModelError, TypeError):
            if self._folder(version := Version(**read_json(self._ref))):
                return version
        folder = self._clients_folder()
        # A folder in the older layout does not say which revision it holds.
        if not folder or self.revision not in ("master", folder.name):
            return None
        # Earlier releases used the client's folder, and left a list of its files with no commits.
        listing = self._cache / "jumar" / f"{quote(f'{self.name}@{self.revision}', safe='')}.json"
        with contextlib.suppress(ModelError, KeyError, TypeError):
            return Version("", dict.fromkeys(read_json(listing)["sizes"]))
        return Version.found_in(folder, "")

    def connect(self) -> bool:
        with contextlib.suppress(ImportError):  # the request will report it
            import modelscope_hub.api  # noqa: F401
        return True

    def request_version(self, retry: bool = True) -> Version:
        """The client does the retrying."""
        with self._explained(f"list the files of {self.name}"):
            from modelscope_hub import HubApi

            # `HubApi.list_repo_files` leaves out each file's commit.
            entries = HubApi().legacy.list_repo_files(self.name, "model", self.revision)
            files = {
                entry["Path"]: {"commit": entry["Revision"], "sha256": entry["Sha256"], "size": entry["Size"]}
                for entry in entries
                if entry["Type"] != "tree"
            }
        if not files:
            raise self._not_found()
        latest = max(entries, key=lambda entry: entry.get("CommittedDate") or 0)["Revision"]
        return Version(str(self.revision) if COMMIT.fullmatch(self.revision) else latest, files)

    def _folder(self, version: Version) -> Path | None:
        if not version.commit:
            return self._clients_folder()
        return folder if (folder := self._own_folder(version)).is_dir() else None

    def _own_folder(self, version: Version) -> Path:
        """Named by its contents, since a commit that only deletes a file does not show in a listing."""
        return (
            self._versions
            / hashlib.sha256(json.dumps(version.files, sort_keys=True).encode()).hexdigest()[:16]
        )

    def _clients_folder(self) -> Path | None:
        """Where the client put this model for another program, if it did."""
        with contextlib.suppress(Exception):  # it may not be installed, and has several errors for a miss
            from modelscope_hub.compat import model_file_download

            cache_dir = str(self._download_dir) if self._download_dir else None
            config = model_file_download(
                self.name, "config.json", self.revision, cache_dir=cache_dir, local_files_only=True
            )
            return Path(config).absolute().parent
        return None

    def _download(self, version: Version, path: str) -> Path:
        if not version.commit:
            raise ModelError(
                f"{path} of {self.name} is not cached here, and the cached copy's commit is unknown. "
                "Start again once ModelScope answers promptly, or give a commit as the revision."
            )
        file, folder = version.files[path], self._own_folder(version)
        with self._explained(f"download {path} of {self.name}"):
            from modelscope_hub import HubApi

            if copy := self._find_copy(path, file["size"], file["sha256"]):
                with contextlib.suppress(OSError):  # a read-only cache is used as it is
                    (folder / path).parent.mkdir(parents=True, exist_ok=True)
                    os.link(copy.resolve(), folder / path)
                return folder / path if (folder / path).is_file() else copy
            HubApi().download_file(
                self.name,
                "model",
                path,
                revision=file["commit"],
                cache_dir=self._cache,
                local_dir=folder,
                expected_sha256=file["sha256"],
                file_size=file["size"],
            )
        return folder / path

    def _find_copy(self, path: str, size: int, sha256: str) -> Path | None:
        """The same bytes in another version, or in the client's own cache."""
        from modelscope_hub.utils import compute_hash

        for folder in filter(None, [*self._versions.glob("*"), self._clients_folder()]):
            copy = folder / path
            if copy.is_file() and copy.stat().st_size == size and compute_hash(copy, "sha256") == sha256:
                return copy
        return None

    def _record(self, version: Version) -> None:
        remember(self._ref, json.dumps(asdict(version)))

    def _not_found(self) -> ModelError:
        return ModelError(
            f"{self.name} is neither a folder nor a model on ModelScope with revision {self.revision!r}. "
            "Check both, or unset VLLM_USE_MODELSCOPE to use Hugging Face."
        )

    @contextlib.contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except ImportError as error:
            raise ModelError(
                f"VLLM_USE_MODELSCOPE is set, but its client cannot be imported ({error}). "
                "Run `pip install -U '.[modelscope]'`, or unset the variable."
            ) from error
        except Exception as error:  # The client's errors differ between versions; HTTP statuses do not.
            status, _ = http_failure(error)
            if status == 404:
                raise self._not_found() from error
            if status in (401, 403):
                raise ModelError(
                    f"ModelScope denies access to {self.name} (HTTP {status}). Ask for access on its page, "
                    "then run `modelscope login`."
                ) from error
            if status and (status == 429 or status >= 500):
                raise ModelError(
                    f"Cannot {action}: ModelScope is busy (HTTP {status}). Try again later."
                ) from error
            raise ModelError(
                f"Cannot {action} from ModelScope ({error}). Check the network and that {self._cache} "
                "can be written, or give the path of a folder."
            ) from error
