"""Models on Hugging Face, kept in the same cache as transformers and vLLM use."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from jumar.errors import ModelError
from jumar.loading.files import read_json
from jumar.loading.repository import Hub, remember

_COMMIT = re.compile(r"[0-9a-f]{40}")
_LISTING_TIMEOUT_SECONDS = 10


class HuggingFace(Hub):
    """The revision is resolved to a commit once, from the cache if possible, and all files come from it."""

    def __init__(self, name: str, revision: str | None, download_dir: Path | None) -> None:
        # Unlike the rest of the package, this module does not import the HTTP stack.
        from huggingface_hub import constants

        super().__init__()
        self._name = name
        self._revision = revision or "main"
        self._cache = download_dir or Path(constants.HF_HUB_CACHE)
        self._storage = self._cache / f"models--{name.replace('/', '--')}"
        self._ref = self._storage / "refs" / self._revision
        self._commit: str | None = None
        if _COMMIT.fullmatch(self._revision):
            self._pin(self._revision)
        else:
            with contextlib.suppress(OSError):
                self._pin(self._ref.read_text().strip())

    def _pin(self, commit: str) -> None:
        if _COMMIT.fullmatch(commit):
            self._commit = commit
            self._snapshot = self._storage / "snapshots" / commit

    def _saved_listing(self) -> list[str] | None:
        # Recent clients keep a listing of their own, under "trees".
        for folder in ("jumar", "trees"):
            with contextlib.suppress(ModelError, KeyError, TypeError):
                return list(read_json(self._storage / folder / f"{self._commit}.json")["files"])
        return None

    def _request_listing(self) -> list[str]:
        from huggingface_hub import HfApi

        with self._explained(f"list the files of {self._name}"):
            revision = self._commit or self._revision
            info = HfApi().model_info(self._name, revision=revision, timeout=_LISTING_TIMEOUT_SECONDS)
        self._pin(self._commit or info.sha or "")
        if self._commit is None:
            raise ModelError(f"The hub named no commit for {self._name}. Check HF_ENDPOINT.")
        paths = [sibling.rfilename for sibling in info.siblings or ()]
        if self._storage.is_dir():
            self._save_listing(paths)
        return paths

    def _save_listing(self, paths: list[str]) -> None:
        remember(self._storage / "jumar" / f"{self._commit}.json", json.dumps({"files": paths}))

    def _download(self, path: str) -> Path:
        from huggingface_hub import HfApi

        with self._explained(f"download {path} of {self._name}"):
            file = HfApi().hf_hub_download(self._name, path, revision=self._commit, cache_dir=self._cache)
        self._save_listing(self._live_paths)
        # The client was given a commit, so it cannot record which branch that came from.
        if self._commit and self._commit != self._revision:
            remember(self._ref, self._commit)
        return Path(file)

    @contextlib.contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        from huggingface_hub import constants, errors

        try:
            yield
        except errors.GatedRepoError as error:
            raise ModelError(
                f"{self._name} is gated. Ask for access on its Hugging Face page, then set HF_TOKEN."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise ModelError(
                f"{self._name} is neither a folder nor a model on Hugging Face. Check the spelling; "
                "set HF_TOKEN if it is private, or VLLM_USE_MODELSCOPE=True if it is on ModelScope."
            ) from error
        except errors.RevisionNotFoundError as error:
            if self._commit in (None, self._revision):
                remedy = f"{self._revision!r}. Give one of its branches, tags or commits."
            else:
                remedy = f"{self._commit} any more. Delete {self._ref} to get the current one."
            raise ModelError(f"{self._name} has no revision {remedy}") from error
        except errors.OfflineModeIsEnabled as error:
            raise ModelError(
                f"Cannot {action}: HF_HUB_OFFLINE is set, and the model is not complete in {self._cache}. "
                "Unset it, or give the path of a folder."
            ) from error
        except Exception as error:  # The client's HTTP library, and so its errors, differ between versions.
            raise ModelError(
                f"Cannot {action} from {constants.ENDPOINT} ({error}). Check the network and that "
                f"{self._cache} can be written, set HF_ENDPOINT to a mirror, set VLLM_USE_MODELSCOPE=True, "
                "or give the path of a folder."
            ) from error
