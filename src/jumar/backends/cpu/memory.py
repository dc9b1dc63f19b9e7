"""Allocators: a heap for weights, and an arena for captured tensors."""

import math
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from jumar.backends.cpu.pages import address, prefaulted, reaching_back, release, reserve

_CACHE_LINE = 64
_SEGMENT = 256 << 20


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def as_tensor(memory: memoryview, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(memory, dtype=dtype, count=math.prod(shape)).view(tuple(shape))


class WeightHeap:
    """Lays weights end to end, so that small ones share huge pages instead of going without."""

    def __init__(self) -> None:
        self._rest = memoryview(b"")

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = _round_up(math.prod(shape) * dtype.itemsize, _CACHE_LINE)
        if resident := prefaulted.get().take(size):
            return as_tensor(resident, shape, dtype)
        if size > len(self._rest):
            if size > _SEGMENT // 4:
                return as_tensor(reserve(size), shape, dtype)
            self._rest = reserve(_SEGMENT)
        taken, self._rest = self._rest[:size], self._rest[size:]
        return as_tensor(taken, shape, dtype)

    def shrink(self, taken: Tensor, shape: Sequence[int]) -> Tensor:
        """The first bytes of what was taken, in whole cache lines. The rest must be zeros, and is given up."""
        whole, size = taken.flatten().view(torch.uint8).numpy().data, math.prod(shape)
        rest = taken.data_ptr() + size, len(whole) - size
        if longer := reaching_back(self._rest, *rest):
            self._rest = longer
        elif not prefaulted.get().take_back(*rest):
            release(*rest)
        return as_tensor(whole, shape, torch.uint8)


class Arena:
    """The memory of captured tensors. A block is reused as soon as Python drops its last tensor.

    A replay repeats the capture's order of writes and reads, so what was dead then is dead each time.
    """

    def __init__(self) -> None:
        self._segments: list[memoryview] = []
        self._live: dict[int, memoryview] = {}  # by address

    def empty(self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Tensor:
        count = math.prod(shape)
        if count == 0:
            return torch.empty(tuple(shape), dtype=dtype)
        if strides is not None:
            count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        block = self._first_fit(_round_up(count * dtype.itemsize, _CACHE_LINE))
        self._live[address(block)] = block
        owner = block[:]  # the tensor's storage holds this object, and nothing else does
        weakref.finalize(owner, self._live.pop, address(block))
        if strides is None:
            return as_tensor(owner, shape, dtype)
        return torch.frombuffer(owner, dtype=dtype).as_strided(tuple(shape), tuple(strides))

    def spans(self) -> list[tuple[int, int]]:
        """The address and size of each of its mappings."""
        return [(address(segment), len(segment)) for segment in self._segments]

    def owns(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._live

    def alias(self, tensor: Tensor) -> Tensor:
        """The same elements, through a tensor that does not hold their block."""
        block = self._live.get(tensor.untyped_storage().data_ptr())
        if block is None:
            return tensor.detach()
        flat = torch.frombuffer(block, dtype=tensor.dtype)
        alias = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        alias = alias.conj() if tensor.is_conj() else alias
        return torch._neg_view(alias) if tensor.is_neg() else alias

    def _first_fit(self, size: int) -> memoryview:
        live = sorted(self._live.copy().items())
        for segment in self._segments:
            base, offset = address(segment), 0
            for start, block in live:
                if base <= start < base + len(segment):
                    if start - base - offset >= size:
                        break
                    offset = start - base + len(block)
            if offset + size <= len(segment):
                return segment[offset : offset + size]
        self._segments.append(reserve(max(size, _SEGMENT)))
        return self._segments[-1][:size]
