"""The launches that work on a step's logits. They take tensors or, where torch is not loaded, numpy arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from jumar.backends.cpu.native import Kernels
from jumar.backends.cpu.pages import reserve
from jumar.ops.types import NO_TOKEN, PenaltyInputs, SamplingInputs, Scores

Array = Any


class CpuSampling(ABC):
    """That part of the CPU's `Operators`. A subclass says how to make and pass its kind of array."""

    widest_float: ClassVar[type[np.floating[Any]]] = np.float64
    _launch: Callable[..., None]

    @abstractmethod
    def _as_rows(self, x: Array, width: int) -> tuple[Array, int]:
        """x as evenly spaced fp32 rows, and their stride."""

    @abstractmethod
    def _as_dense(self, x: Array, count: int, dtype: str = "float32") -> Array: ...

    @abstractmethod
    def _new(self, shape: Sequence[int], dtype: str = "float32") -> Array: ...

    def take_rows(self, x: Array, index: Array) -> Array:
        (count, width), dense = x.shape, self._as_dense(index, len(index), "int32")
        out = self._new((len(index), width))
        self._launch("take_rows", index.shape, *self._as_rows(x, width), count, dense, width, out)
        return out

    def add_at(self, table: Array, rows: Array, columns: Array, amounts: Array) -> None:
        count = len(amounts)
        places = self._as_dense(rows, count, "int32"), self._as_dense(columns, count, "int32")
        self._launch("add_at", (count,), table, *table.shape, *places, self._as_dense(amounts, count))

    def penalize(self, logits: Array, table: Array, inputs: PenaltyInputs) -> Array:
        count, vocab_size = len(logits), table.shape[1]
        logits, stride = self._as_rows(logits, vocab_size)
        self._launch(
            "penalize",
            (count,),
            *(logits, stride, vocab_size, table),
            *(self._as_dense(column, count, "int32") for column in inputs[:3]),
            *(self._as_dense(column, count, "float64") for column in inputs[3:6]),
            self._as_dense(inputs.tokens, len(inputs.tokens), "int32"),
            *(self._as_dense(column, count, "int32") for column in inputs[7:9]),
        )
        return logits

    def mask_logits(self, logits: Array, allowed: Array) -> Array:
        count, vocab_size = logits.shape
        logits, stride = self._as_rows(logits, vocab_size)
        words = self._as_dense(allowed, count * -(-vocab_size // 32), "int32")
        self._launch("mask_logits", (count,), logits, stride, vocab_size, words)
        return logits

    def sample(self, logits: Array, inputs: SamplingInputs) -> Array:
        count, vocab_size = logits.shape
        out = self._new((count,), "int32")
        self._launch(
            "sample",
            (count,),
            *(*self._as_rows(logits, vocab_size), vocab_size),
            *(self._as_dense(inputs.temperature, count), self._as_dense(inputs.top_k, count, "int32")),
            *(self._as_dense(inputs.top_p, count), self._as_dense(inputs.min_p, count)),
            *(self._as_dense(inputs.key, 2 * count, "int32"), out),
        )
        return out

    def score(self, logits: Array, tokens: Array, k: int) -> Scores:
        count, vocab_size = logits.shape
        empty, dense = self._new, self._as_dense(tokens, count, "int32")
        out = Scores(empty([count]), empty([count], "int32"), empty([count, k], "int32"), empty([count, k]))
        self._launch("score", (count,), *self._as_rows(logits, vocab_size), vocab_size, dense, k, *out)
        return out


class HostSampling(CpuSampling):
    """All that a `Sampler` asks of its operators and its transfers, on numpy arrays."""

    draws_after_step = False

    def __init__(self, kernels: Kernels) -> None:
        self._launch = lambda name, rows, *arguments: kernels.launch(name, rows[0], *arguments)

    def _as_rows(self, x: NDArray[Any], width: int) -> tuple[NDArray[Any], int]:
        return self._as_dense(x, len(x) * width), width

    def _as_dense(self, x: NDArray[Any], count: int, dtype: str = "float32") -> NDArray[Any]:
        if x.size != count:
            raise ValueError(f"Expected {count} values, but got shape {x.shape}.")
        return np.ascontiguousarray(x, dtype)

    def _new(self, shape: Sequence[int], dtype: str = "float32") -> NDArray[Any]:
        return np.empty(shape, dtype)

    def new_table(self, rows: int, columns: int) -> NDArray[Any]:
        return np.frombuffer(reserve(4 * rows * columns), np.float32).reshape(rows, columns)

    def clear_row(self, table: NDArray[Any], row: int) -> None:
        table[row] = 0

    def as_float(self, logits: NDArray[Any]) -> NDArray[Any]:
        return logits

    def take_tokens(self, tokens: NDArray[Any], rows: NDArray[Any]) -> NDArray[Any]:
        return np.maximum(tokens[rows], 0)

    def put_tokens(
        self, tokens: NDArray[Any], rows: NDArray[Any], new: NDArray[Any], keep_broken: bool = False
    ) -> None:
        tokens[rows] = np.where(tokens[rows] == NO_TOKEN, NO_TOKEN, new) if keep_broken else new

    def upload(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def upload_all(self, *arrays: NDArray[Any]) -> list[NDArray[Any]]:
        return list(arrays)

    def download(self, *arrays: NDArray[Any]) -> Callable[[], list[list[Any]]]:
        lists = [array.tolist() for array in arrays]
        return lambda: lists
