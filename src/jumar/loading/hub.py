"""From a model's name to its files on disk."""

import fcntl
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jumar.errors import ModelError
from jumar.loading.files import read_json, refuse_lfs_pointer
from jumar.loading.modelscope import ModelScope
from jumar.loading.repository import Folder, Hub
from jumar.logs import log

if TYPE_CHECKING:
    from jumar.loading.gguf.model import GGUFModel

_HUB_ID = re.compile(r"(?P<id>(\w[\w.-]*/)?\w[\w.-]*)(:\w[\w./-]*)?")
_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d+)-of-(?P<count>\d+)\.safetensors")
_INDEX_SUFFIX = ".safetensors.index.json"
_OTHER_WEIGHT_SUFFIXES = (".bin", ".pt", ".pth", ".onnx", ".h5", ".msgpack")


class ModelSource:
    """A folder, a GGUF file, or one revision of a model on a hub. Nothing is fetched until it is asked for."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        revision: str | None = None,
        download_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self.name = os.fspath(name)
        self._repository = open_repository(name, revision, download_dir)

    @cached_property
    def gguf(self) -> "GGUFModel | None":
        """The model, if it is in GGUF. It then has no other files, whatever lies beside it."""
        repository, path = self._repository, Path(os.path.expanduser(self.name))
        file = path.name if isinstance(repository, Folder) and os.path.isfile(path) else None
        tag = self.name.partition(":")[2] if isinstance(repository, Hub) else ""
        if not (file or tag) and {"config.json", "tokenizer.json"} & set(repository.names("")):
            return None
        from jumar.loading.gguf.model import GGUFModel, choose_file

        file = file or choose_file(repository, self.name, tag)
        return GGUFModel(repository, self.name, file) if file else None

    def filenames(self, folder: str = "") -> list[str]:
        """The sorted names of the files at the top level, or directly inside `folder`."""
        return [] if self.gguf else self._repository.names(folder)

    def file(self, filename: str) -> Path | None:
        """Fetches one file; None if the model has no such file."""
        return None if self.gguf else self._repository.fetch(filename)

    def read_json(self, filename: str) -> dict[str, Any] | None:
        return read_json(path) if (path := self.file(filename)) else None

    def lacks(self, what: str, remedy: str) -> ModelError:
        """The error for something that is absent, which may only mean that it was never downloaded."""
        if reason := self._repository.listing_error:
            return ModelError(f"The cached copy of {self.name} has no {what}. {reason}")
        return ModelError(f"{self.name} has no {what}. {remedy}")

    def weight_files(self) -> list[Path]:
        """Fetches the files of the checkpoint, and no other copy of the weights."""
        shards = self.gguf.files if self.gguf else self._shard_names()
        for shard in shards:
            folder, name = posixpath.split(shard)
            if name not in self._repository.names(folder):
                raise self._lacks_shard(shard)
        cached = all(map(self._repository.on_disk, shards))
        with _locked(None if cached else self._repository.on_disk("config.json")):
            paths = self._fetch_shards(shards)
        if isinstance(self._repository, Hub):
            self._repository.mark_complete()
        return paths

    def _fetch_shards(self, shards: list[str]) -> list[Path]:
        paths = []
        for number, shard in enumerate(shards, start=1):
            if self._repository.on_disk(shard) is None:
                # The hubs' progress bars may be hidden, or lost in a log file.
                log.info("downloading %s of %s (%d/%d)", shard, self.name, number, len(shards))
            path = self._repository.fetch(shard)
            if path is None:
                raise self._lacks_shard(shard)
            refuse_lfs_pointer(path)
            paths.append(path)
        return paths

    def _lacks_shard(self, shard: str) -> ModelError:
        return self.lacks(f"{shard}, which is part of its weights", "Download or copy the model again.")

    def _shard_names(self) -> list[str]:
        # macOS leaves a hidden "._" twin beside each file that it copies.
        names = [name for name in self.filenames() if not name.startswith((".", "adapter_model"))]
        # Mistral's repositories hold the weights a second time, under other tensor names.
        if any(name.endswith(".safetensors") and not name.startswith("consolidated") for name in names):
            names = [name for name in names if not name.startswith("consolidated")]
        indexes = [name for name in names if name.endswith(_INDEX_SUFFIX)]
        indexes.sort(key=lambda index: index != f"model{_INDEX_SUFFIX}")
        tensors = [name for name in names if name.endswith(".safetensors")]

        listed = [self._read_index(index) for index in indexes]
        # Tools that quantize or merge a model often copy the index of the original along.
        for shards in listed:
            if any(shard in tensors or "/" in shard for shard in shards):
                return shards
        if "model.safetensors" in tensors:
            return ["model.safetensors"]
        if tensors:
            return _with_missing_shards(tensors)
        if listed:
            return listed[0]
        if files := [path for path in self._repository.paths() if path.endswith(".gguf")]:
            separator = ":" if isinstance(self._repository, Hub) else "/"
            raise self.lacks(
                f"safetensors weights, only {', '.join(files[:3])}",
                f"To run a GGUF file, name it, as in {self.name}{separator}{files[0]}.",
            )
        if others := [name for name in names if name.endswith(_OTHER_WEIGHT_SUFFIXES)]:
            raise self.lacks(
                f"safetensors weights, only {', '.join(others[:3])}",
                "Use a safetensors release of the model, or convert it with transformers' save_pretrained.",
            )
        raise self.lacks("safetensors weights", "Add them, or set load_format to dummy for random ones.")

    def _read_index(self, index: str) -> list[str]:
        path = self.file(index)
        if path is None:
            raise self._lacks_shard(index)
        weight_map = read_json(path).get("weight_map")
        shards = list(weight_map.values()) if isinstance(weight_map, dict) else []
        if not shards or not all(isinstance(shard, str) for shard in shards):
            raise ModelError(f"{path} must have a weight_map from tensor names to file names.")
        names = sorted({posixpath.normpath(shard) for shard in shards})
        for name in names:
            if name.startswith(("/", "../")) or not name.endswith(".safetensors"):
                raise ModelError(f"{path} names {name}, which is not a safetensors file inside the model.")
        return names


@contextmanager
def _locked(file: Path | None) -> Iterator[None]:
    """Lock the file, where the cache allows it, so that of replicas that start together only one downloads."""
    with ExitStack() as locked:
        if file:
            with suppress(OSError):
                fcntl.flock(locked.enter_context(file.open("rb")), fcntl.LOCK_EX)
        yield


def _with_missing_shards(names: list[str]) -> list[str]:
    """Add the shards that names such as model-00002-of-00003.safetensors imply, for want of an index."""
    expected = set(names)
    for match in filter(None, map(_SHARD.fullmatch, names)):
        stem, width, count = match["stem"], len(match["number"]), match["count"]
        # Some checkpoints count their shards from zero, and then the last number is unknown.
        from_zero = f"{stem}-{0:0{width}}-of-{count}.safetensors" in names
        numbers = range(1, int(count) + (not from_zero))
        expected.update(f"{stem}-{number:0{width}}-of-{count}.safetensors" for number in numbers)
    return sorted(expected)


def open_repository(
    name: str | os.PathLike[str], revision: str | None, download_dir: str | os.PathLike[str] | None
) -> Folder | Hub:
    if not os.fspath(name):
        raise ModelError("The model's name is empty. Give a folder, or a hub id such as Qwen/Qwen3-0.6B.")
    path = Path(os.path.expanduser(name)).absolute()
    if os.path.isdir(path):
        return Folder(path)
    if os.path.isfile(path):
        return Folder(path.parent)
    match = _HUB_ID.fullmatch(name) if isinstance(name, str) and not os.path.exists(path) else None
    kind = "file" if os.fspath(name).endswith(".gguf") and ":" not in os.fspath(name) else "folder"
    if not match or kind == "file":
        raise ModelError(
            f"There is no {kind} {os.fspath(name)!r} (looked for {path}). "
            "Give a model's folder, a GGUF file, or a hub id such as Qwen/Qwen3-0.6B."
        )
    name = match["id"]
    cache = Path(os.path.expanduser(download_dir)).absolute() if download_dir else None
    # Docker's env files and some launchers keep the quotes as part of the value.
    if os.environ.get("VLLM_USE_MODELSCOPE", "").strip("\"' \r").lower() in ("true", "1"):
        return ModelScope(name, revision, cache)
    from jumar.loading.huggingface import HuggingFace  # a folder should not wait for the client's import

    return HuggingFace(name, revision, cache)
