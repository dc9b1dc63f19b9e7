"""The base of the safetensors formats whose layers stay packed. Each says which layers have which `Encoding`."""

from __future__ import annotations

import fnmatch
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from jumar.config.quantization import Packing, Scheme
from jumar.errors import ModelError
from jumar.quantization.base import FLOAT_ROUTERS, WeightFormat

if TYPE_CHECKING:
    from torch import Tensor

    from jumar.ops.packed import PackedRows
    from jumar.quantization.shards import Shard, ShardLoader, Weights
    from jumar.quantization.stored_layer import StoredLayer

LEFT_IN_FLOATS = rf"{FLOAT_ROUTERS[0]}|(?!(.*\.)?layers\.\d+\.(?!eh_proj))"
"""What most quantizers pass over without saying so: routers, and all that is outside a decoder's blocks."""


class Encoding(ABC):
    """How one layer's tensors stand for its weights, as plain data. Several formats may share one."""

    bits: int

    @abstractmethod
    def __str__(self) -> str: ...

    @abstractmethod
    def packing(self, columns: int, layer: StoredLayer | None) -> Packing:
        """Memory is planned without `layer`."""

    @abstractmethod
    def rows(self, layer: StoredLayer, packing: Packing) -> Iterator[PackedRows]: ...

    def column_order(self, layer: StoredLayer) -> Tensor:
        raise NotImplementedError


def common_group(group_size: int | None, columns: int) -> int:
    """The length of groups that divide a row, if the last of the file's is partial. None is the whole row."""
    return math.gcd(group_size or columns, columns)


@dataclass(frozen=True)
class Rules:
    """Which layers have which encoding. With the weights at hand, one that is stored as floats has none."""

    patterns: tuple[tuple[re.Pattern[str], Encoding | None], ...] = ()
    """For layers that are not listed: the first that matches the name's start."""
    layers: Mapping[str, Encoding] = field(default_factory=dict)
    """By the name of a layer, or of a module that holds it."""
    floats: re.Pattern[str] | None = None
    """The layers expected in floats. Tools write such lists loosely, so it serves only to plan memory."""

    @classmethod
    def of(cls, encoding: Encoding | None, *floats: str) -> Rules:
        return cls(((re.compile(""), encoding),), floats=any_of(floats))

    def find(self, names: list[str]) -> Encoding | None:
        for name in names if self.layers else ():
            while name and name not in self.layers:
                name = name.rpartition(".")[0]
            if name:
                return self.layers[name]
        return next((found for pattern, found in self.patterns if any(map(pattern.match, names))), None)

    def encodings(self) -> list[Encoding]:
        found = *self.layers.values(), *(encoding for _, encoding in self.patterns)
        return [encoding for encoding in dict.fromkeys(found) if encoding]


def any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)")


def modules(names: Iterable[str] | None) -> str:
    """A pattern for the layers in these modules. A name may have wildcards, and lack its first parts."""
    listed = any_of(fnmatch.translate(name)[: -len(r"\Z")] for name in names or ())
    return rf"(.*\.)?(?:{listed.pattern})(\.|$)"


def method_of(config: Any) -> Any:
    return config.get("quant_method") if isinstance(config, dict) else config


def whole(config: dict[str, Any], key: str, default: int | None = None) -> int:
    value = config[key] if default is None else config.get(key, default)
    if type(value) is not int:
        raise TypeError(f"{key} is {value!r}, not a whole number")
    return value


def group_size_of(config: dict[str, Any], key: str = "group_size") -> int | None:
    """None stands for one group a row, which files write as -1."""
    if (size := whole(config, key, -1)) != -1 and (size <= 0 or size % 16):
        raise ValueError(f"{key} is {size}, but Jumar runs only groups of a multiple of 16")
    return None if size == -1 else size


@contextmanager
def reading_settings(model: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise ModelError(f"The quantization config of {model} is malformed: {error!r}.") from error


class EncodedFormat(WeightFormat):
    """`Quantization.details` holds its `Rules`."""

    prequantized = True
    # The scales of an FP8 cache. Ours has the type that `kv_cache_dtype` gives.
    unused_tensors = (r"\.(self_attn|attn|[qkv]_proj)\.(q|k|v|kv|prob)_(scale|zero_point)$",)
    random_rules: ClassVar[Rules] = Rules()
    """The rules for random weights, where no file gives any."""

    @property
    def rules(self) -> Rules:
        rules: Rules = self.quantization.details or self.random_rules
        return rules

    def describe(self, dtype: str) -> str:
        schemes = {*self.quantization.layers.values(), *(scheme for _, scheme in self.quantization.patterns)}
        kinds = {*map(str, self.rules.encodings()), *("int8" for _ in schemes - {Scheme.FLOAT})}
        return f"{', '.join(sorted(kinds))} ({self.name}) and {dtype}" if kinds else dtype

    def least_value_bytes(self) -> float:
        return min([super().least_value_bytes(), *(encoding.bits / 8 for encoding in self.rules.encodings())])

    def has_packed_layers(self) -> bool:
        return bool(self.rules.encodings())

    def has_matrix(self, weights: Weights, tensor: str) -> bool:
        return any(map(weights.has, (tensor, f"{tensor}_packed", f"{tensor.removesuffix('weight')}qweight")))

    def _names(self, shard: Shard) -> list[str]:
        return [rename(shard.layer) for rename in self.quantization.namings]

    def _encoding(self, shard: Shard) -> Encoding:
        encoding = self.rules.find(self._names(shard))
        assert encoding
        return encoding

    def packing(self, shard: Shard, weights: Weights | None) -> Packing | None:
        from jumar.quantization.stored_layer import StoredLayer

        names, floats = self._names(shard), self.rules.floats
        if not (encoding := self.rules.find(names)):
            return None
        if weights is None or weights.is_random:
            is_float = floats and any(map(floats.match, names))
            return None if is_float else encoding.packing(shard.shape[-1], None)
        if weights.is_float(shard.tensor):
            return None
        return encoding.packing(shard.shape[-1], StoredLayer(weights, shard))

    def packed_rows(self, loader: ShardLoader, packing: Packing) -> Iterator[PackedRows]:
        from jumar.quantization.stored_layer import StoredLayer

        # These calibrate inputs of 4 or 8 bits with one scale. Our products keep inputs finer than that.
        loader.discard("input_scale", "input_zero_point", "input_global_scale", "activation_scale")
        return self._encoding(loader.shard).rows(StoredLayer(loader.weights, loader.shard), packing)

    def column_order(self, loader: ShardLoader) -> Tensor:
        from jumar.quantization.stored_layer import StoredLayer

        return self._encoding(loader.shard).column_order(StoredLayer(loader.weights, loader.shard))
