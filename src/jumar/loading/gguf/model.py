"""Finds the files of a GGUF model, and joins their headers."""

import posixpath
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jumar.config.declarations import brief
from jumar.config.reader import ConfigReader
from jumar.errors import ModelError
from jumar.loading.gguf.header import Array, Header, TensorInfo, damaged, parse_header, read_header
from jumar.loading.repository import Folder, Hub

_MOST_LISTED = 30
_SPLIT = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})\.gguf")
# Vision towers, prediction heads, the quantizer's statistics, and the twins that macOS leaves.
_NO_MODEL = re.compile(r"mmproj|^(mtp-|imatrix|\.)|imatrix\.gguf$", re.IGNORECASE)


def _split_files(path: str) -> list[str]:
    """All the files of the model that this one belongs to."""
    if not (match := _SPLIT.fullmatch(path)) or not int(count := match["count"]):
        return [path]
    return [f"{match['stem']}-{number:05}-of-{count}.gguf" for number in range(1, int(count) + 1)]


def _models_among(paths: list[str]) -> list[str]:
    """The first file of each GGUF model."""
    files = (path for path in paths if path.endswith(".gguf"))
    return sorted({_split_files(path)[0] for path in files if not _NO_MODEL.search(posixpath.basename(path))})


def _tagged(models: list[str], tag: str) -> list[str]:
    """The models that a tag such as Q4_K_M names. Of m-Q4_K_M and m-UD-Q4_K_M, that is the one without additions."""
    pattern = re.compile(rf"(^|[-._/]){re.escape(tag)}($|[-./])", re.IGNORECASE)
    words = {path: set(re.split(r"[-./]", _SPLIT.sub(r"\g<stem>.gguf", path))) for path in models}
    found = [path for path in models if pattern.search(path)]
    return [path for path in found if not any(words[other] < words[path] for other in found)]


def choose_file(repository: Folder | Hub, name: str, tag: str) -> str | None:
    """The first file of the model that the tag names, or without one of the only model. None if there is neither."""
    paths = repository.paths()
    models = _models_among(paths)
    found = [tag] if tag in paths else _tagged(models, tag) if tag else models
    if len(found) == 1 or not (tag or models):
        return next(iter(found), None)
    listed = found or models
    some = ", ".join(listed[:_MOST_LISTED]) + ", ..." * (len(listed) > _MOST_LISTED)
    problem = "several GGUF models" if found else f"no GGUF file for {tag}"
    if isinstance(repository, Folder):
        raise ModelError(f"{name} has {problem}: {some}. Give the path of one.")
    remedy = f"Put a type or a file's name after the colon, as in {repository.name}:Q4_K_M. It has {some}."
    raise ModelError(
        f"{repository.name} has {problem}. "
        f"{repository.listing_error or (remedy if listed else 'Leave out the colon and what follows it.')}"
    )


@dataclass(frozen=True)
class Contents:
    """What the headers of a model's files say together."""

    headers: list[Header]

    def __post_init__(self) -> None:
        for index, header in enumerate(self.headers):
            stated = header.settings.get("split.no", 0), header.settings.get("split.count") or 1
            if stated != (index, len(self.headers)):
                raise ModelError(
                    f"{header.origin} is part {brief(stated[0])} of {brief(stated[1])}, counting from 0, which "
                    "its name does not say. Name the parts of a split model as in model-00001-of-00003.gguf."
                )
        listed = sum(len(header.tensors) for header in self.headers)
        if not listed == len(self.tensors) == self.settings.get("split.tensors.count", listed):
            raise damaged(self.origin, "has parts that do not belong together")

    @property
    def origin(self) -> str:
        return self.headers[0].origin

    @cached_property
    def settings(self) -> ConfigReader:
        return ConfigReader(self.headers[0].settings, self.origin, "Download or convert the file again.")

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        return {name: tensor for header in self.headers for name, tensor in header.tensors.items()}

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self.settings.get(key, default), str):
            raise self.settings.refuse(key, "a string")
        return value

    def array(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        array = self.settings.get(key)
        if isinstance(array, Array) and length in (None, array.length):
            items = array.items()
            if not items or type(items[0]) is kind:
                return items
        raise self.settings.refuse(key, f"an array of {length or 'any number of'} {kind.__name__}")


class GGUFModel:
    """The files of one model in a folder or on a hub. A header is read without downloading the rest."""

    def __init__(self, repository: Folder | Hub, name: str, file: str) -> None:
        self._repository = repository
        self._name = name
        self.files = _split_files(file)

    @cached_property
    def contents(self) -> Contents:
        return Contents([self._header(file) for file in self.files])

    def _header(self, file: str) -> Header:
        repository = self._repository
        if isinstance(repository, Hub) and not repository.on_disk(file) and file in repository.paths():
            with repository.stream(file) as download:
                if download:
                    return parse_header(*download, f"{file} of {repository.name}")
        path = repository.fetch(file)
        if path is None:
            raise ModelError(
                f"{self._name} is split into {len(self.files)} files, but {file} is missing. "
                f"{repository.listing_error or 'Download or copy all of them into one folder.'}"
            )
        return read_header(path)
