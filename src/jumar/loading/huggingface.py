"""Models on Hugging Face, kept in the same cache as transformers and vLLM use."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from jumar.errors import ModelError
from jumar.loading.files import read_json
from jumar.loading.repository import COMMIT, Hub, Version, http_failure, remember
from jumar.logs import log

T = TypeVar("T")

_LISTING_TIMEOUT_SECONDS = 10
_RETRY_SECONDS = (1, 2, 4, 8)
_BUSY = (429, 500, 502, 503, 504)


class HuggingFace(Hub):
    def __init__(self, name: str, revision: str | None, download_dir: Path | None) -> None:
        super().__init__(name, revision or "main")
        self._cache = download_dir or Path(constants.HF_HUB_CACHE)

    def cached_version(self) -> Version | None:
        if (folder := self._find(self.revision)) is None:
            return None
        with contextlib.suppress(ModelError, KeyError, TypeError):
            return Version(folder.name, dict.fromkeys(read_json(_listing(folder))["files"]))
        with contextlib.suppress(errors.CachedRepoTreeNotFoundError):  # `hf download` leaves one
            tree = hf.get_cached_repo_tree(self.name, revision=folder.name, cache_dir=self._cache)
            return Version(folder.name, dict.fromkeys(file.path for file in tree))
        return Version.found_in(folder, folder.name)

    def connect(self) -> bool:
        with contextlib.suppress(Exception):  # the request will report a bad proxy or certificate
            hf.get_session()
        return not hf.is_offline_mode()

    def request_version(self, retry: bool = True) -> Version:
        with self._explained(f"list the files of {self.name}"):
            ask = partial(hf.HfApi().model_info, revision=self.revision, timeout=_LISTING_TIMEOUT_SECONDS)
            info = _retried(lambda: ask(self.name), _RETRY_SECONDS if retry else ())
        if not (info.sha and COMMIT.fullmatch(info.sha)):
            raise ModelError(f"The hub named no commit for {self.name}. Check HF_ENDPOINT.")
        return Version(info.sha, dict.fromkeys(sibling.rfilename for sibling in info.siblings or ()))

    def _folder(self, version: Version) -> Path | None:
        return self._find(version.commit)

    def _find(self, revision: str) -> Path | None:
        # The client refuses a malformed name with a ValueError, which the next request explains.
        with contextlib.suppress(OSError, ValueError):
            cached = partial(hf.snapshot_download, cache_dir=self._cache, local_files_only=True)
            return Path(cached(self.name, revision=revision, allow_patterns=[]))
        return None

    def _known_absent(self, version: Version, path: str) -> bool:
        return hf.try_to_load_from_cache(self.name, path, self._cache, version.commit) is not None

    def _download(self, version: Version, path: str) -> Path:
        with self._explained(f"download {path} of {self.name}"):
            download = partial(hf.HfApi().hf_hub_download, revision=version.commit, cache_dir=self._cache)
            return Path(_retried(lambda: download(self.name, path), _RETRY_SECONDS))

    @contextlib.contextmanager
    def stream(self, path: str) -> Iterator[tuple[Iterator[bytes], int] | None]:
        url = hf.hf_hub_url(self.name, path, revision=self._resolved.version.commit)
        headers = build_hf_headers() | {"Accept-Encoding": "identity"}
        with self._explained(f"read {path} of {self.name}"), contextlib.ExitStack() as opened:

            def request() -> Any:
                response = opened.enter_context(
                    hf.get_session().stream(
                        "GET", url, headers=headers, follow_redirects=True, timeout=_LISTING_TIMEOUT_SECONDS
                    )
                )
                hf_raise_for_status(response)
                return response

            response = _retried(request, _RETRY_SECONDS)
            size = response.headers.get("Content-Length")
            yield (response.iter_bytes(), int(size)) if size else None

    def _record(self, version: Version) -> None:
        if folder := self._folder(version):
            remember(_listing(folder), json.dumps({"files": list(version.files)}))
            # The client's own calls can only set a ref to the hub's latest commit, before it is downloaded.
            if self.revision != version.commit:
                remember(folder.parents[1] / "refs" / self.revision, version.commit)

    @contextlib.contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except ModelError:
            raise
        except errors.GatedRepoError as error:
            raise ModelError(
                f"{self.name} is gated. Ask for access on its Hugging Face page, then set HF_TOKEN."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise ModelError(
                f"{self.name} is neither a folder nor a model on Hugging Face. Check the spelling; "
                "set HF_TOKEN if it is private, or VLLM_USE_MODELSCOPE=True if it is on ModelScope."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise ModelError(
                f"{self.name} has no revision {self.revision!r}. Give one of its branches, tags or commits."
            ) from error
        except Exception as error:  # The client's HTTP library, and so its errors, differ between versions.
            status, message = http_failure(error)
            if hf.is_offline_mode():
                why = f"HF_HUB_OFFLINE is set. Unset it to complete {self._cache}, or give the path of a folder."
            elif status in (401, 403):
                why = (
                    f"{constants.ENDPOINT} denies access (HTTP {status}: {message}). Check that HF_TOKEN is "
                    "valid and may read this model; a fine-grained token needs a permission for gated ones."
                )
            elif status in _BUSY:
                why = (
                    f"{constants.ENDPOINT} is busy (HTTP {status}). Try again later, set HF_TOKEN for a "
                    "higher rate limit, or set HF_ENDPOINT to a mirror."
                )
            else:
                why = (
                    f"{error.__cause__ or error}. Check the network to {constants.ENDPOINT} and that "
                    f"{self._cache} can be written, set HF_ENDPOINT to a mirror, set "
                    "VLLM_USE_MODELSCOPE=True, or give the path of a folder."
                )
            raise ModelError(f"Cannot {action}: {why}") from error


def _listing(snapshot: Path) -> Path:
    """Jumar's list of a commit's files, which tells one that does not exist from one that was not fetched."""
    return snapshot.parents[1] / "jumar" / f"{snapshot.name}.json"


def _retried(request: Callable[[], T], pauses: tuple[int, ...]) -> T:
    """Try again while the hub is busy. The client retries neither a listing nor a transfer that gets a 5xx."""
    for seconds in pauses:
        try:
            return request()
        except Exception as error:
            # It wraps the error of a request that it has retried itself, and a wrapper has no response.
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status not in _BUSY:
                raise
            log.warning("Hugging Face answered HTTP %d; trying again in %d s", status, seconds)
            time.sleep(seconds)
    return request()
