"""Reading tensors from safetensors files, or making them up.

The safetensors package maps a whole file, whose pages then count as ours, or reads a whole tensor for any
slice of it. Reading through one small buffer keeps the peak at the size of the model.
"""

import json
import math
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jumar.errors import ModelError
from jumar.layers.base import Weights

_CHUNK_BYTES = 4 << 20
_MOST_HEADER_BYTES = 100 << 20
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
}


class _Stored(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


def _damaged(path: Path, what: str) -> ModelError:
    return ModelError(f"The weight file {path} {what}. Delete it and download or copy it again.")


def _read_header(path: Path) -> dict[str, _Stored]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            if length > min(size - 8, _MOST_HEADER_BYTES):
                raise _damaged(path, "is truncated, or is not a safetensors file")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            start, end = (8 + length + int(offset) for offset in entry["data_offsets"])
            if not 8 + length <= start <= end:
                raise _damaged(path, f"gives wrong offsets for {name!r}")
            tensors[name] = _Stored(path, str(entry["dtype"]), tuple(entry["shape"]), start, end)
    except ModelError:
        raise
    except OSError as error:
        raise ModelError(f"Cannot read the weight file {path}: {error.strerror}.") from error
    except (
        struct.error,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise _damaged(path, "is truncated, or is not a safetensors file") from error
    needed = max((tensor.end for tensor in tensors.values()), default=0)
    if needed > size:
        raise _damaged(path, f"is truncated: it has {size} of {needed} bytes")
    return tensors


def _chunk_rows(shape: tuple[int, ...], dtype: torch.dtype) -> Iterator[int]:
    total = shape[0] if shape else 1
    step = max(1, _CHUNK_BYTES // max(1, math.prod(shape[1:]) * dtype.itemsize))
    return (min(step, total - first) for first in range(0, total or 1, step))


class Checkpoint(Weights):
    def __init__(self, files: Iterable[Path]) -> None:
        self._tensors: dict[str, _Stored] = {}
        for path in files:
            self._tensors |= _read_header(path)
        self._unread = set(self._tensors)
        self._buffer = bytearray(_CHUNK_BYTES)

    def unread(self) -> list[str]:
        return sorted(self._unread)

    def has(self, name: str) -> bool:
        return name in self._tensors

    def _find(self, name: str, shape: tuple[int, ...]) -> _Stored:
        stored = self._tensors.get(name)
        advice = "Check that config.json and the weights belong together."
        if stored is None:
            raise ModelError(f"The checkpoint lacks the tensor {name!r}. {advice}")
        if stored.shape != shape:
            raise ModelError(
                f"Tensor {name!r} has shape {stored.shape}, but the config implies {shape}. {advice}"
            )
        if stored.dtype not in _DTYPES:
            raise ModelError(
                f"Tensor {name!r} is stored as {stored.dtype}. Use a bf16, fp16 or fp32 checkpoint."
            )
        if stored.end - stored.start != math.prod(shape) * _DTYPES[stored.dtype].itemsize:
            raise _damaged(stored.path, f"gives a wrong size for {name!r}")
        return stored

    def row_chunks(self, name: str, shape: tuple[int, ...]) -> Iterator[Tensor]:
        stored = self._find(name, shape)
        self._unread.discard(name)
        dtype = _DTYPES[stored.dtype]
        with stored.path.open("rb") as file:
            file.seek(stored.start)
            for rows in _chunk_rows(shape, dtype):
                size = rows * math.prod(shape[1:]) * dtype.itemsize
                buffer = self._buffer if size <= len(self._buffer) else bytearray(size)
                if file.readinto(memoryview(buffer)[:size]) != size:
                    raise _damaged(stored.path, "is truncated")
                yield torch.frombuffer(buffer, dtype=torch.uint8)[:size].view(dtype).view(rows, *shape[1:])


class DummyWeights(Weights):
    """Random values on the scale of a freshly initialized model, cut from one pool so that they cost no time."""

    def __init__(self, dtype: torch.dtype) -> None:
        values = np.random.default_rng(0).random(_CHUNK_BYTES // dtype.itemsize + (1 << 20), np.float32)
        self._pool = torch.from_numpy((values - 0.5) * 0.07).to(dtype)

    def has(self, name: str) -> bool:
        return False

    def row_chunks(self, name: str, shape: tuple[int, ...]) -> Iterator[Tensor]:
        for index, rows in enumerate(_chunk_rows(shape, self._pool.dtype)):
            count = rows * math.prod(shape[1:])
            pool = self._pool if count < len(self._pool) else self._pool.repeat(count // len(self._pool) + 1)
            start = zlib.crc32(f"{name} {index}".encode()) % (len(pool) - count)
            chunk = pool[start : start + count].view(rows, *shape[1:])
            yield chunk + 1 if len(shape) == 1 and name.endswith("weight") else chunk
