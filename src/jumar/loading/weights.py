"""Reading tensors from safetensors files, or making them up.

The safetensors package maps a whole file, whose pages then count as ours, or reads a whole tensor for any
slice of it. Reading through one small buffer keeps the peak at the size of the model.
"""

import bisect
import math
import mmap
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from jumar.errors import ModelError
from jumar.loading.multimodal import flat_name
from jumar.loading.safetensors import StoredTensor, damaged, read_header
from jumar.quantization.shards import Weights

_CHUNK_BYTES = 4 << 20
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES = _FLOATS | {"I8": torch.int8, "I32": torch.int32, "I64": torch.int64}
_DTYPES |= {"U8": torch.uint8, "F8_E8M0": torch.uint8, "F8_E4M3": torch.float8_e4m3fn}


def _chunks(rows: range, row_bytes: int) -> Iterator[range]:
    step = max(1, _CHUNK_BYTES // row_bytes)
    return (rows[first : first + step] for first in range(0, len(rows), step))


class Checkpoint(Weights):
    """The tensors of some safetensors files by their `tensor_name`, with a record of those that nothing has read."""

    def __init__(self, files: Iterable[Path], tensor_name: Callable[[str], str] = flat_name) -> None:
        self._tensors: dict[str, StoredTensor] = {}
        for path in files:
            self._tensors |= {tensor_name(name): tensor for name, tensor in read_header(path).items()}
        self._names = sorted(self._tensors)
        self._unread = set(self._tensors)
        self._buffer = bytearray(_CHUNK_BYTES)

    def unread(self) -> list[str]:
        return sorted(self._unread)

    def has(self, name: str) -> bool:
        return name in self._tensors

    def is_float(self, name: str) -> bool:
        return name in self._tensors and self._tensors[name].dtype in _FLOATS

    def discard(self, name: str) -> None:
        self._unread.discard(name)

    def discard_under(self, prefix: str) -> None:
        first, end = (bisect.bisect_left(self._names, prefix + tail) for tail in ("", "\U0010ffff"))
        self._unread.difference_update(self._names[first:end])

    def _take(self, name: str, shape: tuple[int, ...] | None) -> tuple[StoredTensor, torch.dtype]:
        stored = self._tensors.get(name)
        advice = "Check that config.json and the weights belong together."
        if stored is None:
            raise ModelError(f"The checkpoint lacks the tensor {name!r}. {advice}")
        if shape is not None and stored.shape != shape:
            raise ModelError(
                f"Tensor {name!r} has shape {stored.shape}, but the config implies {shape}. {advice}"
            )
        if stored.dtype not in _DTYPES:
            raise ModelError(
                f"Tensor {name!r} is stored as {stored.dtype}. Use a bf16, fp16 or fp32 checkpoint."
            )
        dtype = _DTYPES[stored.dtype]
        if stored.end - stored.start != math.prod(stored.shape) * dtype.itemsize:
            raise damaged(stored.path, f"gives a wrong size for {name!r}")
        self._unread.discard(name)
        return stored, dtype

    def layout(self, name: str) -> tuple[torch.dtype, tuple[int, ...]]:
        stored, dtype = self._take(name, None)
        return dtype, stored.shape

    def _read_bytes(self, stored: StoredTensor, file: BinaryIO, offset: int, into: memoryview) -> memoryview:
        file.seek(stored.start + offset)
        if file.readinto(into) != len(into):  # type: ignore[attr-defined]
            raise damaged(stored.path, "is truncated")
        return into

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        stored, dtype = self._take(name, shape)
        tensor = torch.empty(stored.end - stored.start, dtype=torch.uint8)
        with stored.path.open("rb") as file:
            self._read_bytes(stored, file, 0, tensor.numpy().data)
        tensor = tensor.view(dtype).view(stored.shape)
        if dtype.is_floating_point and tensor.isnan().any():  # infinity is legal in a mask or a bound
            raise ModelError(f"Tensor {name!r} holds NaN. Download or export the checkpoint again.")
        return tensor

    def differ(self, first: str, second: str) -> bool:
        """Whether both tensors are stored, with different values."""
        if not (self.has(first) and self.has(second)):
            return False
        shape = self._tensors[first].shape
        if shape != self._tensors[second].shape or self.is_float(first) != self.is_float(second):
            return True
        (one, one_type), (other, other_type) = self._take(first, shape), self._take(second, shape)
        for span in _chunks(range(math.prod(shape)), 2 * max(one_type.itemsize, other_type.itemsize)):
            left, right = self._read_flat(one, span), self._read_flat(other, span)
            if one_type == other_type and left == right:
                continue
            if (torch.frombuffer(left, dtype=one_type) != torch.frombuffer(right, dtype=other_type)).any():
                return True
        return False

    def _read_flat(self, stored: StoredTensor, span: range) -> bytearray:
        size = _DTYPES[stored.dtype].itemsize
        data = bytearray(len(span) * size)
        with stored.path.open("rb") as file:
            self._read_bytes(stored, file, span.start * size, memoryview(data))
        return data

    def row_chunks(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: range,
        columns: range,
        stored_as: torch.dtype | None = None,
    ) -> Iterator[Tensor]:
        stored, dtype = self._take(name, shape)
        if stored_as and dtype != stored_as:
            described = str(stored_as).removeprefix("torch.")
            raise ModelError(
                f"Tensor {name!r} is stored as {stored.dtype}, but is described as {described}. Check that the "
                "description of the quantization and the weights belong together."
            )
        if not (stored_as or stored.dtype in _FLOATS):
            raise ModelError(
                f"Tensor {name!r} is stored as {stored.dtype}, but nothing in the model's files says how that was "
                "quantized. Use a bf16, fp16 or fp32 checkpoint, or copy the description of its quantization too."
            )
        row_bytes = shape[-1] * dtype.itemsize
        with stored.path.open("rb") as file:
            for chunk in _chunks(rows, row_bytes):
                offset, size = chunk.start * row_bytes, len(chunk) * row_bytes
                if len(columns) < shape[-1]:
                    # Of a mapped chunk, only the pages that hold this rank's columns are read.
                    start, skipped = divmod(stored.start + offset, mmap.ALLOCATIONGRANULARITY)
                    start *= mmap.ALLOCATIONGRANULARITY
                    data = memoryview(
                        mmap.mmap(file.fileno(), skipped + size, access=mmap.ACCESS_COPY, offset=start)
                    )[skipped:]
                else:
                    buffer = self._buffer if size <= len(self._buffer) else bytearray(size)
                    data = self._read_bytes(stored, file, offset, memoryview(buffer)[:size])
                values = torch.frombuffer(data, dtype=dtype).view(len(chunk), -1)
                yield values[:, columns.start : columns.stop]


class DummyWeights(Weights):
    """Random values on the scale of a freshly initialized model, cut from one pool so that they cost no time."""

    is_random = True
    norms_include_one = True
    _LARGEST = 0.035
    _INPUT_SCALE = 4 / 127

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._pools: dict[torch.dtype, Tensor] = {}

    def has(self, name: str) -> bool:
        return False

    def is_float(self, name: str) -> bool:
        return False

    def discard(self, name: str) -> None:
        """Does nothing, as random tensors are made only when they are read."""

    def discard_under(self, prefix: str) -> None:
        """Does nothing, as random tensors are made only when they are read."""

    def _values(self, key: str, count: int, dtype: torch.dtype) -> Tensor:
        if len(self._pools.get(dtype, ())) <= count:
            size = max(count, _CHUNK_BYTES // dtype.itemsize) + (1 << 20)
            levels = torch.from_numpy(np.random.default_rng(0).integers(-127, 128, size, np.int8))
            self._pools[dtype] = levels if dtype == torch.int8 else levels.to(dtype).mul_(self._LARGEST / 127)
        start = zlib.crc32(key.encode()) % (len(self._pools[dtype]) - count) // 2 * 2
        return self._pools[dtype][start : start + count]

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if shape is None:  # only quantization's scales and offsets come in several shapes
            return self._scale(name)
        values = self._values(name, math.prod(shape), self._dtype).view(shape)
        return values + (len(shape) == 1 and name.endswith("weight"))  # a norm's weight is near 1

    def _scale(self, name: str) -> Tensor:
        step = self._LARGEST / 127
        scales = {
            "weight_scale": step,
            "input_scale": self._INPUT_SCALE,
            "deq_scale": step * self._INPUT_SCALE,
        }
        return torch.tensor([scales.get(name.rpartition(".")[2], 0.0)])

    def row_chunks(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: range,
        columns: range,
        stored_as: torch.dtype | None = None,
    ) -> Iterator[Tensor]:
        dtype = stored_as or self._dtype
        for chunk in _chunks(rows, len(columns) * dtype.itemsize):
            key = f"{name} {chunk.start} {columns.start}"
            yield self._values(key, len(chunk) * len(columns), dtype).view(len(chunk), -1)
