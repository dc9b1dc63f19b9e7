"""Weights in FP8 and FP4, and the formats that are named after them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jumar.config.quantization import E2M1_DOUBLED, Packing, Quantization
from jumar.quantization.base import ModelFiles, quantization_config, unsupported
from jumar.quantization.encoded import (
    LEFT_IN_FLOATS,
    EncodedFormat,
    Encoding,
    Rules,
    common_group,
    group_size_of,
    method_of,
    modules,
    reading_settings,
    whole,
)

if TYPE_CHECKING:
    from jumar.ops.packed import PackedRows
    from jumar.quantization.shards import Weights
    from jumar.quantization.stored_layer import Block, StoredLayer

BY_TENSOR, BY_ROW = (None, None), (1, None)


@dataclass(frozen=True)
class FP8Blocks(Encoding):
    """E4M3 values times a scale for each block. Blocks at the edges may be partial."""

    block: Block
    bits = 8

    @classmethod
    def of(cls, size: list[int]) -> FP8Blocks:
        sides = dict(zip(("a block's height", "a block's width"), size, strict=True))
        if (height := whole(sides, "a block's height")) < 1:
            raise ValueError(f"a block's height is {height}")
        return cls((height, group_size_of(sides, "a block's width")))

    def __str__(self) -> str:
        return "FP8"

    def packing(self, columns: int, layer: StoredLayer | None) -> Packing:
        return Packing(8, common_group(self.block[1], columns), "float32", fp8=True)

    def rows(self, layer: StoredLayer, packing: Packing) -> Iterator[PackedRows]:
        layer.require_zero("weight_zero_point")
        # Both multiply, despite the name.
        scales = layer.scales("weight_scale" if layer.has("weight_scale") else "weight_scale_inv", self.block)
        planes = (layer.plane(chunk, 8) for chunk in layer.chunks("weight", "float8_e4m3fn", layer.inputs))
        return layer.rows(packing, planes, self.block[1], scales)


@dataclass(frozen=True)
class NVFP4(Encoding):
    """E2M1 values, times an E4M3 scale for each 16, times or divided by one for the tensor."""

    codes_name: str
    global_name: str
    divides: bool
    bits = 4

    def __str__(self) -> str:
        return "NVFP4"

    def packing(self, columns: int, layer: StoredLayer | None) -> Packing:
        return Packing(4, 16, table=E2M1_DOUBLED, block_size=columns)

    def rows(self, layer: StoredLayer, packing: Packing) -> Iterator[PackedRows]:
        scales = layer.scales("weight_scale", (1, 16), "float8_e4m3fn")
        outer = layer.scales(self.global_name, BY_TENSOR)
        planes = (
            layer.plane(chunk, 4) for chunk in layer.chunks(self.codes_name, "uint8", layer.inputs // 2)
        )
        return layer.rows(packing, planes, 16, scales, row_scales=0.5 / outer if self.divides else outer / 2)


@dataclass(frozen=True)
class MXFP4Groups(Encoding):
    """E2M1 values, times a power of two for each 32."""

    codes_name: str
    scales_name: str = "weight_scale"
    has_group_axis: bool = False
    bits = 4

    def __str__(self) -> str:
        return "MXFP4"

    def packing(self, columns: int, layer: StoredLayer | None) -> Packing:
        return Packing(4, common_group(32, columns), "bfloat16", table=E2M1_DOUBLED)

    def rows(self, layer: StoredLayer, packing: Packing) -> Iterator[PackedRows]:
        scales = layer.scales(self.scales_name, (1, 32), "uint8") / 2
        row = (layer.inputs // 32, 16) if self.has_group_axis else (layer.inputs // 2,)
        planes = (layer.plane(chunk, 4) for chunk in layer.chunks(self.codes_name, "uint8", *row))
        return layer.rows(packing, planes, 32, scales)


class FP8(EncodedFormat):
    """DeepSeek's and Qwen's checkpoints with a scale for each block, and AutoFP8's with one for each tensor."""

    name = "fp8"
    random_rules = Rules.of(FP8Blocks((128, 128)), LEFT_IN_FLOATS)

    @classmethod
    def detect(cls, files: ModelFiles, hf: dict[str, Any]) -> Quantization | None:
        if method_of(config := quantization_config(hf)) != cls.name:
            return None
        with reading_settings(files.name):
            known = {
                "fmt": ("e4m3", "float8_e4m3fn"),
                "scale_fmt": ("float", "ue8m0"),
                "store_dtype": ("fp8",),
            }
            for key, values in known.items():
                if config.get(key) not in (None, *values):
                    raise unsupported(files.name, f"FP8 whose {key} is {config[key]!r}")
            size = config.get("weight_block_size")
            floats = (modules(config.get(key)) for key in ("ignored_layers", "modules_to_not_convert"))
            rules = Rules.of(FP8Blocks.of(size) if size else FP8Blocks(BY_TENSOR), LEFT_IN_FLOATS, *floats)
            return Quantization(cls.name, details=rules)


class MXFP4(EncodedFormat):
    """OpenAI's layout, in which only stacks of experts are quantized."""

    name = "mxfp4"
    _ENCODING = MXFP4Groups("weight_blocks", "weight_scales", has_group_axis=True)
    random_rules = Rules.of(_ENCODING, LEFT_IN_FLOATS)

    @classmethod
    def detect(cls, files: ModelFiles, hf: dict[str, Any]) -> Quantization | None:
        if method_of(config := quantization_config(hf)) != cls.name:
            return None
        with reading_settings(files.name):
            floats = r"(?!.*\.experts(\.|$))", modules(config.get("modules_to_not_convert"))
            return Quantization(cls.name, details=Rules.of(cls._ENCODING, *floats))

    def has_matrix(self, weights: Weights, tensor: str) -> bool:
        return weights.has(tensor) or weights.has(f"{tensor}_blocks")
