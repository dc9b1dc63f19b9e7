"""The interface of a weight format, and the two formats of float checkpoints: as they are, and converted to int8."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from jumar.config.quantization import Packing, Quantization, Scheme
from jumar.errors import ModelError

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from jumar.ops.packed import PackedRows
    from jumar.ops.types import Int8Scaling, Matrix
    from jumar.quantization.shards import Shard, ShardLoader, Weights

FLOAT_ROUTERS = (r".*\.(gate|router(\.layer|\.proj)?)$", Scheme.FLOAT)
"""A router is tiny, and its near ties decide which experts run."""


class ModelFiles(Protocol):
    """What detection needs of a model's folder or repository."""

    name: str

    def filenames(self) -> list[str]: ...
    def read_json(self, filename: str) -> dict[str, Any] | None: ...
    def lacks(self, what: str, remedy: str) -> ModelError: ...


def quantization_config(hf: dict[str, Any]) -> Any:
    text = hf["text_config"] if isinstance(hf.get("text_config"), dict) else {}
    return hf.get("quantization_config") or text.get("quantization_config") or hf.get("compression_config")


def unsupported(model: str, what: str) -> ModelError:
    return ModelError(
        f"{model} is quantized with {what}, which Jumar does not run. Use a float checkpoint, or one "
        "in a format that docs/quantization.md lists, such as FP8, AWQ, GPTQ or GGUF."
    )


@dataclass(frozen=True)
class WeightFormat:
    """Detects, sizes and loads one kind of checkpoint. Each has some float layers, which the defaults handle.

    A format maps its tensors onto an int8 layout in `ops/types.py`, or onto a `Packing`.
    """

    name: ClassVar[str | None] = None
    prequantized: ClassVar[bool] = False
    """Whether the files hold quantized tensors."""
    unused_tensors: ClassVar[tuple[str, ...]] = ()
    """Patterns of the tensors that the quantizer may have added although no layer reads them."""
    recipe: ClassVar[tuple[tuple[str, Scheme], ...]] = ()
    """The patterns to use where no file gives any: for conversion, or for random weights."""

    quantization: Quantization = field(default_factory=Quantization)

    @classmethod
    def detect(cls, files: ModelFiles, hf: dict[str, Any]) -> Quantization | None:
        """None if the checkpoint is not in this format. A variant that does not run is a ModelError."""
        return None

    def describe(self, dtype: str) -> str:
        """What the log says that the weights are stored in."""
        return dtype

    def least_value_bytes(self) -> float:
        """A lower bound on what one weight takes in memory."""
        return 2

    def has_packed_layers(self) -> bool:
        return False

    def has_matrix(self, weights: Weights, tensor: str) -> bool:
        """Whether the checkpoint has this tensor, or the codes that stand for it."""
        return weights.has(tensor)

    def unconverted(self) -> WeightFormat:
        """The format for a layer that is not to be quantized as it loads."""
        return self

    def for_embedding(self, tied: bool) -> WeightFormat:
        return FloatFormat()

    def scheme(self, layers: Sequence[str]) -> Scheme:
        """The scheme of layers that run as one matrix."""
        first, *others = map(self._scheme_of, layers)
        for layer, other in zip(layers[1:], others, strict=True):
            if other is not first:
                raise ModelError(
                    f"{layers[0]} is {first.value} but {layer} is {other.value}. Jumar runs them as one "
                    "matrix, so quantize them alike."
                )
        return first

    def _scheme_of(self, layer: str) -> Scheme:
        layers, patterns = self.quantization.layers, self.quantization.patterns
        names = [rename(layer) for rename in self.quantization.namings]
        listed = (layers[name] for name in names if name in layers)
        matches = (scheme for pattern, scheme in patterns for name in names if re.match(pattern, name))
        return next(listed, None) or next(matches, Scheme.FLOAT)

    def row_bytes(self, scheme: Scheme, in_features: int, dtype: torch.dtype) -> int:
        return in_features * dtype.itemsize

    def storage(self, scheme: Scheme, is_float: bool, dtype: torch.dtype) -> tuple[Scheme, torch.dtype]:
        """The scheme and type in which a matrix is held, given whether the checkpoint has it as floats."""
        return scheme, dtype

    def load(self, loader: ShardLoader) -> Int8Scaling | None:
        """Write a shard's rows into its matrix, and return their scaling."""
        loader.copy_floats()
        return None

    def packing(self, shard: Shard, weights: Weights | None) -> Packing | None:
        """How a layer's whole rows are packed, or None to use its `scheme`. Memory is planned without `weights`."""
        return None

    def packed_rows(self, loader: ShardLoader, packing: Packing) -> Iterator[PackedRows]:
        """The shard's stored rows, a few at a time, with all of their columns."""
        raise NotImplementedError

    def column_order(self, loader: ShardLoader) -> Tensor:
        """For a `permuted` packing: the input that each column of `packed_rows` multiplies."""
        raise NotImplementedError

    def read_bias(self, loader: ShardLoader, declared: bool) -> Tensor | None:
        return loader.bias() if declared else None

    def read_norm(self, weights: Weights, name: str, size: int) -> tuple[Tensor, Tensor | None]:
        """An RMS norm's weight, and any bias that the quantizer gave it."""
        return weights.read(f"{name}.weight", (size,)), None

    def dequantize(self, matrix: Matrix, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The float weight and bias that a matrix stands for, which the reference operators loaded."""
        return matrix.data, bias


class FloatFormat(WeightFormat):
    """A checkpoint in bf16, fp16 or fp32."""


class Int8Format(WeightFormat, ABC):
    """The base of the formats whose quantized layers are held as int8 matrices."""

    prequantized = True

    def least_value_bytes(self) -> float:
        return 1

    def describe(self, dtype: str) -> str:
        return f"int8 ({self.name}) and {dtype}" if self.prequantized else "int8"

    def row_bytes(self, scheme: Scheme, in_features: int, dtype: torch.dtype) -> int:
        return in_features * dtype.itemsize if scheme is Scheme.FLOAT else in_features + 4  # and a scale

    def storage(self, scheme: Scheme, is_float: bool, dtype: torch.dtype) -> tuple[Scheme, torch.dtype]:
        import torch

        # A rule for "all linear layers" also matches those that the quantizer did not take for one.
        if scheme is Scheme.FLOAT or (self.prequantized and is_float):
            return Scheme.FLOAT, dtype
        return scheme, torch.int8

    def load(self, loader: ShardLoader) -> Int8Scaling | None:
        return super().load(loader) if loader.scheme is Scheme.FLOAT else self.load_int8(loader)

    @abstractmethod
    def load_int8(self, loader: ShardLoader) -> Int8Scaling: ...

    def read_bias(self, loader: ShardLoader, declared: bool) -> Tensor | None:
        # Smoothing may give a bias to a layer that had none.
        return super().read_bias(loader, declared or (self.prequantized and loader.has("bias")))

    def dequantize(self, matrix: Matrix, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        from jumar.ops.int8 import dequantize

        weight, folded = dequantize(matrix.data, matrix.scaling) if matrix.scaling else (matrix.data, None)
        return weight, bias if folded is None else folded if bias is None else bias + folded


class ConvertedInt8(Int8Format):
    """Float weights, quantized by output channel as they load."""

    name = "int8"
    prequantized = False
    recipe = (FLOAT_ROUTERS, ("", Scheme.CONVERTED))

    def unconverted(self) -> WeightFormat:
        return FloatFormat()

    def for_embedding(self, tied: bool) -> WeightFormat:
        # Looking rows up costs no bandwidth, so only a matrix that is also the head is worth converting.
        return self if tied else FloatFormat()

    def load_int8(self, loader: ShardLoader) -> Int8Scaling:
        from jumar.ops.types import HADAMARD_SIZE, MOST_INPUT_LEVELS, DynamicInt8
        from jumar.quantization.shards import require_finite

        ops, depth, scales = loader.ops, len(loader.columns.own), []
        rotated = ops.rotates_int8 and depth % HADAMARD_SIZE == 0
        for chunk in loader.chunks():
            levels, scale = ops.quantize_rotated_rows(chunk) if rotated else ops.quantize_rows(chunk)
            require_finite(loader.shard.tensor, scale)  # a row's scale is finite only if all of the row is
            loader.write(levels)
            scales.append(scale)
        # Unrotated, outliers would swamp eight-bit inputs. Those are as fine as the kernels and an int32 sum allow.
        input_levels = min(127 if rotated else MOST_INPUT_LEVELS, (2**31 - 1) // (127 * depth))
        return DynamicInt8(loader.padded(scales).float(), float(input_levels), rotated)
