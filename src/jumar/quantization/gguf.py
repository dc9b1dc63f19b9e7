"""The tensor types of GGUF files, each mapped without loss onto a `Packing`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from jumar.config.quantization import E2M1_DOUBLED, Packing
from jumar.errors import ModelError
from jumar.quantization.base import WeightFormat

if TYPE_CHECKING:
    from torch import Tensor

    from jumar.ops.packed import PackedRows
    from jumar.quantization.shards import Shard, ShardLoader, Weights

Bytes = Any
"""A numpy array of uint8, [rows, blocks, bytes]. numpy is imported only once weights are read."""

EXPERT = "{expert}"
"""Stands for the number in an expert's name, as all of a layer's are of one type."""

_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_UNSUPPORTED = {9: "Q8_1", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 21: "IQ3_S"}
_UNSUPPORTED |= {22: "IQ2_S", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 34: "TQ1_0"}
_UNSUPPORTED |= {35: "TQ2_0", 40: "NVFP4", 41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3"}


class TensorType(NamedTuple):
    name: str
    block_values: int
    block_bytes: int
    packing: Packing | None = None
    planes: tuple[tuple[int, int], ...] = ()
    """For each of `packing.planes`, its first byte in a block and its `Plane.run`."""
    tables: Callable[[Bytes], tuple[Any, ...]] = lambda blocks: ()
    """The tables of `PackedRows`, each [rows, blocks, entries]."""

    def rows(self, data: Tensor) -> PackedRows:
        """Rows of blocks, uint8 [rows, bytes]. The codes are views, which a back end unpacks."""
        import numpy as np
        import torch

        from jumar.ops.packed import PackedRows, Plane

        assert self.packing
        blocks, planes = data.numpy().reshape(len(data), -1, self.block_bytes), []
        for bits, (first, run) in zip(self.packing.planes, self.planes, strict=True):
            codes = blocks[..., first : first + self.block_values * bits // 8]
            # Only whole bytes are in two's complement.
            planes.append(Plane(torch.from_numpy(codes ^ 128 if bits == 8 else codes), bits, run))
        scales, *others = (
            None if table is None else torch.from_numpy(np.ascontiguousarray(table).reshape(len(data), -1))
            for table in self.tables(blocks)
        )
        assert scales is not None
        return PackedRows(tuple(planes), scales.view(getattr(torch, self.packing.scale_dtype)), *others)

    def floats(self, data: Tensor) -> Tensor:
        import torch

        from jumar.ops.packed import dequantize

        if self.packing:
            return dequantize(self.packing, self.rows(data))
        return data.view(getattr(torch, _FLOATS[self.name]))


def _half(blocks: Bytes, first: int) -> Any:
    return blocks[..., first : first + 2].view("<f2")


def _join(*parts: Bytes) -> Bytes:
    import numpy as np

    return np.concatenate(parts, -1)


def _scale(blocks: Bytes) -> tuple[Any, ...]:
    return (_half(blocks, 0),)


def _scale_and_minimum(blocks: Bytes) -> tuple[Any, ...]:
    return _half(blocks, 0), -_half(blocks, 2)  # the file's is added


def _power_of_two(blocks: Bytes) -> tuple[Any, ...]:
    """The bits of 2 ** (e - 128) in bfloat16, of which the smallest two are subnormal."""
    exponents = blocks[..., :1].astype("<i2")
    return ((exponents - 1 << 7).clip(0) | (exponents < 2) * (32 << (exponents & 1)),)


def _q2_k(blocks: Bytes) -> tuple[Any, ...]:
    both = blocks[..., :16]
    return (both & 15).view("i1"), (both >> 4).view("i1"), _half(blocks, 80), _half(blocks, 82)


def _q3_k(blocks: Bytes) -> tuple[Any, ...]:
    """Sixteen scales of six bits: their low nibbles in eight bytes, and their high pairs in four."""
    low, high = blocks[..., 96:104], blocks[..., 104:108]
    pairs = _join(*(high >> shift & 3 for shift in (0, 2, 4, 6)))
    return (_join(low & 15, low >> 4) | pairs << 4).view("i1") - 32, None, _half(blocks, 108)


def _q4_k(blocks: Bytes) -> tuple[Any, ...]:
    """Eight scales and eight minimums of six bits, in three words that are handled four bytes at a time.

    The first two words have four of each. The other four have their low nibbles in the third word, and their
    high pairs in the spare bits of the first two.
    """
    words = blocks[..., 4:16].view("<u4")
    scales, minimums, nibbles = (words[..., index : index + 1] for index in range(3))
    tables = (
        _join(word & 0x3F3F3F3F, low & 0x0F0F0F0F | word >> 2 & 0x30303030).view("i1")
        for word, low in ((scales, nibbles), (minimums, nibbles >> 4))
    )
    return *tables, _half(blocks, 0), _half(blocks, 2)


def _q6_k(blocks: Bytes) -> tuple[Any, ...]:
    return blocks[..., 192:208].view("i1"), None, _half(blocks, 208)


def _iq4_xs(blocks: Bytes) -> tuple[Any, ...]:
    """Eight scales of six bits, in order: their high pairs in two bytes, then their low nibbles in four."""

    def field(first: int, bits: int, index: int) -> Bytes:
        byte, shift = divmod(index * bits, 8)
        return blocks[..., first + byte, None] >> shift & 2**bits - 1

    scales = _join(*(field(4, 4, index) | field(2, 2, index) << 4 for index in range(8)))
    return scales.view("i1") - 32, None, _half(blocks, 0)


def _k(bits: int, group_size: int, **more: Any) -> Packing:
    return Packing(bits, group_size, "int8", block_size=256, **more)


TENSOR_TYPES = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    30: TensorType("BF16", 1, 2),
    2: TensorType("Q4_0", 32, 18, Packing(4, 32, zero=8), ((2, 16),), _scale),
    3: TensorType("Q4_1", 32, 20, Packing(4, 32, offsets="minimums"), ((4, 16),), _scale_and_minimum),
    6: TensorType("Q5_0", 32, 22, Packing(5, 32, zero=16), ((6, 16), (2, 1)), _scale),
    7: TensorType("Q5_1", 32, 24, Packing(5, 32, offsets="minimums"), ((8, 16), (4, 1)), _scale_and_minimum),
    8: TensorType("Q8_0", 32, 34, Packing(8, 32, zero=128), ((2, 1),), _scale),
    10: TensorType("Q2_K", 256, 84, _k(2, 16, offsets="minimums"), ((16, 32),), _q2_k),
    11: TensorType("Q3_K", 256, 110, _k(3, 16, zero=4), ((32, 32), (0, 32)), _q3_k),
    12: TensorType("Q4_K", 256, 144, _k(4, 32, offsets="minimums"), ((16, 32),), _q4_k),
    13: TensorType("Q5_K", 256, 176, _k(5, 32, offsets="minimums"), ((48, 32), (16, 32)), _q4_k),
    14: TensorType("Q6_K", 256, 210, _k(6, 16, zero=32), ((0, 64), (128, 32)), _q6_k),
    20: TensorType("IQ4_NL", 32, 18, Packing(4, 32, table=_NONLINEAR), ((2, 16),), _scale),
    23: TensorType("IQ4_XS", 256, 136, _k(4, 32, table=_NONLINEAR), ((8, 16),), _iq4_xs),
    39: TensorType(
        "MXFP4", 32, 17, Packing(4, 32, "bfloat16", table=E2M1_DOUBLED), ((1, 16),), _power_of_two
    ),
}
"""By their ids in a file."""
_BY_NAME = {kind.name: kind for kind in TENSOR_TYPES.values()}


def unsupported_type(origin: str, tensor: str, type_id: int) -> ModelError:
    return ModelError(
        f"{origin} stores {tensor} as {_UNSUPPORTED.get(type_id, f'the unknown type {type_id}')}, which Jumar "
        f"does not run. It runs {', '.join(_BY_NAME)}; choose a file such as Q4_K_M."
    )


class GGUF(WeightFormat):
    """`details` has the name of each quantized layer's type, from the file's header."""

    name = "gguf"
    prequantized = True

    def least_value_bytes(self) -> float:
        types = (_BY_NAME[name] for name in (self.quantization.details or {}).values())
        return min((kind.block_bytes / kind.block_values for kind in types), default=2)

    def describe(self, dtype: str) -> str:
        types = Counter((self.quantization.details or {}).values())
        return f"{', '.join(name for name, _ in types.most_common())} (gguf) and {dtype}" if types else dtype

    def has_packed_layers(self) -> bool:
        return bool(self.quantization.details)

    def for_embedding(self, tied: bool) -> WeightFormat:
        return self

    def _type(self, shard: Shard) -> TensorType:
        types = self.quantization.details or {}
        as_expert = re.sub(r"\d+(?=\.\w+$)", EXPERT, shard.layer)
        return _BY_NAME[types.get(shard.layer) or types.get(as_expert, "F32")]

    def packing(self, shard: Shard, weights: Weights | None) -> Packing | None:
        return self._type(shard).packing

    def packed_rows(self, loader: ShardLoader, packing: Packing) -> Iterator[PackedRows]:
        import torch

        shard = loader.shard
        chunks = loader.weights.row_chunks(
            shard.tensor, shard.shape, shard.stored_rows, range(shard.shape[-1]), torch.uint8
        )
        return map(self._type(shard).rows, chunks)
