"""Parses the header of a GGUF file: its settings, and where its tensors are.

The gguf package's reader makes an array of every string, which takes seconds for a vocabulary, and trusts
every length. This one bounds them all, and also reads from the start of a download.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from jumar.config.declarations import brief
from jumar.errors import ModelError
from jumar.loading.files import GGUF_MAGIC, refuse_lfs_pointer
from jumar.quantization.gguf import TENSOR_TYPES, TensorType, unsupported_type

# The largest vocabularies take 16 MB in half a million strings, and the largest models have 2,000 tensors.
_MAX_HEADER_BYTES = 64 << 20
_MAX_ITEMS = 1 << 22
_MAX_ENTRIES = 1 << 15
_MAX_AXES = 4
_CHUNK_BYTES = 1 << 20
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_read_length = struct.Struct("<Q").unpack_from


class Array(NamedTuple):
    """An array's bytes. Few readers want the vocabulary, so it is decoded only on request."""

    kind: int
    length: int
    data: bytes

    def __repr__(self) -> str:
        return f"an array of {self.length}"

    def items(self) -> list[Any]:
        if self.kind != _STRING:
            return list(struct.unpack(f"<{self.length}{_NUMBERS[self.kind]}", self.data))
        data, end, texts = self.data, 0, []
        for _ in range(self.length):
            start = end + 8
            end = start + _read_length(data, end)[0]
            texts.append(data[start:end].decode(errors="replace"))
        return texts


class TensorInfo(NamedTuple):
    type: TensorType
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of the file's."""
    start: int

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.type.block_values * self.type.block_bytes

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class Header:
    origin: str
    """The file's name in errors."""
    settings: dict[str, Any]
    tensors: dict[str, TensorInfo]


def damaged(origin: str, what: str) -> ModelError:
    return ModelError(f"The GGUF file {origin} {what}. Delete it and download or convert it again.")


def read_header(path: Path) -> Header:
    refuse_lfs_pointer(path)
    try:
        status = path.stat()
        return _read_header(path, status.st_size, status.st_ctime_ns)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error


@lru_cache(maxsize=4)  # a start-up asks several times
def _read_header(path: Path, size: int, changed: int) -> Header:
    with path.open("rb") as file:
        return parse_header(iter(partial(file.read, _CHUNK_BYTES), b""), size, str(path))


def parse_header(chunks: Iterator[bytes], size: int, origin: str) -> Header:
    """Takes as few chunks as it needs, from a file of `size` bytes."""
    reader = _Reader(chunks, size, origin)
    if size < len(GGUF_MAGIC) or reader.take(len(GGUF_MAGIC)) != GGUF_MAGIC:
        raise ModelError(
            f"{origin} is a file, but not a GGUF one. Give a GGUF file, or the folder that holds config.json "
            "and safetensors weights."
        )
    if (version := reader.number("I")) not in (2, 3):
        raise ModelError(
            f"{origin} has GGUF version {version}, and Jumar reads little-endian files of versions 2 and 3. "
            "Download a current file, or convert the model again."
        )
    num_tensors, num_settings = reader.count("tensors", _MAX_ENTRIES), reader.count("settings", _MAX_ENTRIES)
    settings = {reader.text(): reader.value() for _ in range(num_settings)}
    tensors = dict(reader.tensor() for _ in range(num_tensors))
    if len(settings) < num_settings or len(tensors) < num_tensors:
        raise damaged(origin, "has two entries of one name")

    alignment = settings.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise damaged(origin, f"has an alignment of {brief(alignment)}, which is no power of two")
    first = reader.position + -reader.position % alignment
    tensors = {name: tensor._replace(start=first + tensor.start) for name, tensor in tensors.items()}
    spans = sorted((tensor.start, tensor.end) for tensor in tensors.values())
    # Each tensor follows the last, so a damaged offset, shape or type leaves a gap or an overlap.
    if any(start != end + -end % alignment for (_, end), (start, _) in pairwise([(0, first), *spans])):
        raise damaged(origin, "has tensors whose sizes and offsets disagree")
    if spans and spans[-1][1] > size:
        raise damaged(origin, f"is truncated: it has {size} of {spans[-1][1]} bytes")
    return Header(origin, settings, tensors)


class _Reader:
    """Reads a header's fields in order. Each length is checked before anything of that length is made."""

    def __init__(self, chunks: Iterator[bytes], size: int, origin: str) -> None:
        self._chunks, self._size, self._origin = chunks, size, origin
        self._data = bytearray()
        self._items_left = _MAX_ITEMS
        self.position = 0

    def _read_until(self, end: int) -> None:
        if end > min(self._size, _MAX_HEADER_BYTES):
            raise damaged(self._origin, f"is truncated or damaged: its header would reach byte {end}")
        while len(self._data) < end:
            if not (chunk := next(self._chunks, b"")):
                raise damaged(self._origin, "is truncated")
            self._data += chunk

    def take(self, length: int) -> bytes:
        self._read_until(self.position + length)
        self.position += length
        return bytes(self._data[self.position - length : self.position])

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, what: str, most: int, code: str = "Q") -> int:
        if (count := self.number(code)) > most:
            raise damaged(self._origin, f"is damaged: it claims {count} {what}")
        return count

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self) -> Any:
        kind = self.number("I")
        if kind == _ARRAY:
            return self._array()
        return self.text() if kind == _STRING else self.number(self._code(kind))

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise damaged(self._origin, f"is damaged: it has a value of type {kind}")
        return _NUMBERS[kind]

    def _array(self) -> Array:
        kind, length = self.number("I"), self.count("items in an array", self._items_left)
        self._items_left -= length
        if kind != _STRING:
            return Array(kind, length, self.take(length * struct.calcsize(f"<{self._code(kind)}")))
        data, end = self._data, self.position
        for _ in range(length):
            if end + 8 > len(data):
                self._read_until(end + 8)
            end += 8 + _read_length(data, end)[0]
        return Array(kind, length, self.take(end - self.position))

    def tensor(self) -> tuple[str, TensorInfo]:
        name = self.text()
        shape = tuple(self.number("Q") for _ in range(self.count("axes of a tensor", _MAX_AXES, "I")))[::-1]
        type_id, start = self.number("I"), self.number("Q")
        if type_id not in TENSOR_TYPES:
            raise unsupported_type(self._origin, brief(name), type_id)
        kind = TENSOR_TYPES[type_id]
        if not shape or 0 in shape or shape[-1] % kind.block_values:
            raise damaged(self._origin, f"gives the {kind.name} tensor {brief(name)} the shape {shape}")
        return name, TensorInfo(kind, shape, start)
