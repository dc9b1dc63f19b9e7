"""How a model's layers are quantized, as plain data. `jumar.quantization` makes it and acts on it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Literal

FormatName = Literal[
    "ascend", "awq", "compressed-tensors", "fp8", "gguf", "gptq", "int8", "modelopt", "mxfp4"
]
"""What the `quantization` option takes."""

# vLLM has these for its kernels or for a variant, which the checkpoint's own files tell us.
_ALIASES = {
    "awq_marlin": "awq",
    "gptq_marlin": "gptq",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
}


def format_name(value: Any) -> Any:
    return _ALIASES.get(value, value) if isinstance(value, str) else value


class Scheme(Enum):
    FLOAT = "float"
    STATIC = "static W8A8"
    """Inputs are quantized with one calibrated scale and offset."""
    DYNAMIC = "dynamic W8A8"
    """Inputs are quantized row by row."""
    WEIGHTS = "W8A16"
    """Inputs stay floats."""
    CONVERTED = "converted to int8"
    """Stored as floats, and quantized by output channel while loading. Inputs keep 10 to 16 bits."""


E2M1_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""FP4's values as a `Packing.table`. The format halves its scales to match."""


@dataclass(frozen=True)
class Packing:
    """How a matrix is held as codes of a few bits. Each row is cut into groups, and perhaps into longer blocks:

        weight = (value - zero point) * scale * block scale - minimum * block minimum

    A code's value is `table[code]`, or the code read as FP8, or else `code - zero`. The zero point, the scale
    and the minimum are its group's. A term that the packing lacks is left out.
    """

    bits: int
    """2, 3, 4, 5, 6 or 8."""
    group_size: int
    """A multiple of 16 that divides a row. It may be the whole row."""
    scale_dtype: str = "float16"
    """float16, bfloat16 or float32. Or int8, in groups of 16 or 32 and blocks of at most 256 with fp16 scales."""
    zero: int = 0
    """0 or 2 ** (bits - 1), and 0 if there are `offsets`."""
    table: tuple[int, ...] = ()
    """For 4 bits: 16 values in the range of int8."""
    fp8: bool = False
    """For 8 bits: whether the codes are E4M3 floats."""
    offsets: Literal["zeros", "minimums"] | None = None
    """For plain integers: whether each group has a uint8 zero point, or a minimum of the type of its scale."""
    block_size: int = 0
    """A multiple of `group_size` that divides a row, or 0 for no blocks. Over float scales it is the whole row."""
    permuted: bool = False
    """Whether the columns are stored in an order of their own, as with GPTQ's `desc_act`."""

    def __str__(self) -> str:
        kind = "FP8" if self.fp8 else f"{self.bits}-bit {'table entries' if self.table else 'integers'}"
        return f"{kind} in groups of {self.group_size}"

    @property
    def planes(self) -> tuple[int, ...]:
        """How many bits of a code each plane holds, from the lowest up. No field crosses a byte."""
        return {3: (2, 1), 5: (4, 1), 6: (4, 2)}.get(self.bits, (self.bits,))

    def tables(self, columns: int) -> tuple[tuple[int, str] | None, ...]:
        """The length and type of a row's scales, offsets, block scales and block offsets."""
        scales = columns // self.group_size, self.scale_dtype
        offsets = {None: None, "zeros": (scales[0], "uint8"), "minimums": scales}[self.offsets]
        outer = "float16" if self.scale_dtype == "int8" else "float32"
        blocks = (columns // self.block_size, outer) if self.block_size else None
        return scales, offsets, blocks, blocks if self.offsets == "minimums" else None

    def fits(self, columns: int) -> bool:
        """Whether a row of `columns` is whole blocks of whole groups."""
        size = self.group_size
        return not (size % 16 or self.block_size % size or columns % (self.block_size or size))

    def row_bytes(self, columns: int) -> int:
        sizes = {"int8": 1, "uint8": 1, "float16": 2, "bfloat16": 2, "float32": 4}
        return columns * self.bits // 8 + sum(t[0] * sizes[t[1]] for t in self.tables(columns) if t)

    def cut(self, columns: int) -> "Packing":
        """The same values, in groups and blocks that divide `columns`."""
        block_size = self.block_size and math.gcd(self.block_size, columns)
        return replace(self, group_size=math.gcd(self.group_size, columns), block_size=block_size)


@dataclass(frozen=True)
class Quantization:
    format: str | None = None
    """The name of a `WeightFormat`, or None for floats."""
    layers: dict[str, Scheme] = field(default_factory=dict)
    patterns: tuple[tuple[str, Scheme], ...] = ()
    """For layers that are not listed: the first regular expression that matches the name's start."""
    namings: tuple[Callable[[str], str], ...] = (str,)
    """Each turns a layer's name into one under which the quantizer may have described it."""
    details: Any = None
    """What else the format learned as it was detected, as plain data that only it reads."""
