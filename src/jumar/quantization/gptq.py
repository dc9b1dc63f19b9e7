"""GPTQ and AWQ: low-bit integers, packed into int32 and stored with the inputs as rows."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jumar.config.quantization import Packing, Quantization
from jumar.quantization.base import ModelFiles, quantization_config, unsupported
from jumar.quantization.encoded import (
    LEFT_IN_FLOATS,
    EncodedFormat,
    Encoding,
    Rules,
    any_of,
    common_group,
    group_size_of,
    method_of,
    modules,
    reading_settings,
    whole,
)

if TYPE_CHECKING:
    from torch import Tensor

    from jumar.ops.packed import PackedRows
    from jumar.quantization.shards import ShardLoader
    from jumar.quantization.stored_layer import StoredLayer

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where each of eight outputs lies in a word."""


@dataclass(frozen=True)
class GroupedIntegers(Encoding):
    """(code - zero point) * scale, with both for each group. Symmetric codes have their zero in the middle."""

    bits: int
    group_size: int | None
    symmetric: bool = False
    permuted: bool = False

    scales_name = "scales"
    groups_name = "g_idx"

    def __str__(self) -> str:
        return f"int{self.bits}"

    def packing(self, columns: int, layer: StoredLayer | None) -> Packing:
        return Packing(
            self.bits,
            common_group(self.group_size, columns),
            layer.scale_dtype(self.scales_name) if layer else "float16",
            zero=2 ** (self.bits - 1) * self.symmetric,
            offsets=None if self.symmetric else "zeros",
            permuted=self.permuted,
        )

    def groups(self, layer: StoredLayer) -> int:
        return -(-layer.inputs // (self.group_size or layer.inputs))

    def column_order(self, layer: StoredLayer) -> Tensor:
        return layer.group_order(self.groups_name, self.group_size, self.permuted)

    def checked_order(self, layer: StoredLayer) -> Tensor | None:
        """None if the inputs are in their own order, which any stored groups must then confirm."""
        order = self.column_order(layer) if self.permuted or layer.has(self.groups_name) else None
        return order if self.permuted else None

    def transposed_scales(self, layer: StoredLayer, packing: Packing) -> Tensor:
        shape, own = (self.groups(layer), layer.outputs), layer.shard.stored_rows
        return layer.part(self.scales_name, shape, range(shape[0]), own, packing.scale_dtype).T.contiguous()


@dataclass(frozen=True)
class GPTQIntegers(GroupedIntegers):
    zero_bias: int = 1
    """What the first version of the format took from each zero point."""

    def rows(self, layer: StoredLayer, packing: Packing) -> Iterator[PackedRows]:
        from jumar.quantization.stored_layer import fields, transposed

        stored = layer.words("qzeros", self.groups(layer), layer.outputs, self.bits)
        zeros = transposed(fields(stored, self.bits)[:, layer.own])
        # Some symmetric files are labelled with the wrong version, so either one passes.
        if self.symmetric and not ((zeros == packing.zero) | (zeros == packing.zero - 1)).all():
            raise layer.mismatch("qzeros", "has zero points off the middle, but sym is true")
        shape, order = (-(-layer.inputs * self.bits // 32), layer.outputs), self.checked_order(layer)
        words = layer.part("qweight", shape, range(shape[0]), layer.shard.stored_rows, "int32")
        return layer.rows(
            packing,
            (layer.plane(transposed(some), self.bits, order) for some in layer.split(words)),
            self.group_size,
            self.transposed_scales(layer, packing),
            None if self.symmetric else zeros + self.zero_bias & 2**self.bits - 1,
        )


@dataclass(frozen=True)
class AWQIntegers(GroupedIntegers):
    def rows(self, layer: StoredLayer, packing: Packing) -> Iterator[PackedRows]:
        import numpy as np
        import torch

        from jumar.ops.packed import Plane
        from jumar.quantization.stored_layer import transposed

        own, shifts = layer.shard.stored_rows, 4 * np.array(_AWQ_NIBBLES, np.int32)[:, None]
        columns = range(own.start // 8, -(-own.stop // 8))

        def by_output(suffix: str, count: int) -> Iterator[Tensor]:
            words = layer.part(suffix, (count, -(-layer.outputs // 8)), range(count), columns, "int32")
            first = 8 * columns.start
            for some in layer.split(words, 8):
                codes = (transposed(some).numpy()[:, None] >> shifts).astype(np.uint8).reshape(-1, count) & 15
                yield torch.from_numpy(codes[max(0, own.start - first) : own.stop - first])
                first += len(codes)

        planes = (Plane(codes, 8) for codes in by_output("qweight", layer.inputs))
        zeros = torch.cat(list(by_output("qzeros", self.groups(layer))))
        return layer.rows(packing, planes, self.group_size, self.transposed_scales(layer, packing), zeros)


def _settings(files: ModelFiles, hf: dict[str, Any], method: str, older_file: str) -> Any:
    """From config.json, or from the file of its own in which early tools kept them. None for another method."""
    if config := quantization_config(hf):
        return config if method_of(config) == method else None
    config = files.read_json(older_file) if older_file in files.filenames() else None
    if not (config and config.keys() & {"bits", "w_bit"}):  # other programs use these names too
        return None
    if (named := config.get("quant_method", method)) != method:
        raise unsupported(files.name, f"{named!r} (in {older_file})")
    return config


class GPTQ(EncodedFormat):
    name = "gptq"
    random_rules = Rules.of(GPTQIntegers(4, 128, symmetric=True), LEFT_IN_FLOATS)

    @classmethod
    def detect(cls, files: ModelFiles, hf: dict[str, Any]) -> Quantization | None:
        if not (config := _settings(files, hf, cls.name, "quantize_config.json")):
            return None
        with reading_settings(files.name):
            # The first pattern that matches a layer changes its settings, or with "-:" leaves it in floats.
            changes: list[tuple[str, Any]] = [*(config.get("dynamic") or {}).items(), ("", {})]
            patterns = tuple(
                (re.compile(key[2:]), None)
                if key.startswith("-:")
                else (re.compile(key.removeprefix("+:")), _gptq_encoding(files.name, config | changed))
                for key, changed in changes
            )
            floats = f"(?!lm_head)(?:{LEFT_IN_FLOATS})" if config.get("lm_head") else LEFT_IN_FLOATS
            only = [name for names in config.get("modules_in_block_to_quantize") or () for name in names]
            others = [f"(?!lm_head|{modules(only)})"] if only else []
            return Quantization(cls.name, details=Rules(patterns, floats=any_of([floats, *others])))

    def read_bias(self, loader: ShardLoader, declared: bool) -> Tensor | None:
        # AutoGPTQ saved a bias of zeros for a layer that has none.
        bias = super().read_bias(loader, declared or loader.has("bias"))
        return bias if bias is None or declared or bias.any() else None


def _gptq_encoding(model: str, config: dict[str, Any]) -> Encoding | None:
    version = config.get("checkpoint_format") or config.get("format") or "gptq"
    bits, group_size, symmetric = whole(config, "bits"), group_size_of(config), bool(config.get("sym", True))
    if bits == 16:
        return None
    if version not in ("gptq", "gptq_v2"):
        raise unsupported(model, f"GPTQ in the {version!r} format")
    for key in ("is_marlin_format", "adapter", "rotation"):
        if config.get(key):
            raise unsupported(model, f"GPTQ and {key}")
    if bits not in (2, 3, 4, 8) or config.get("pack_dtype", "int32") != "int32":
        raise unsupported(model, f"GPTQ of {bits} bits, packed in {config.get('pack_dtype', 'int32')}")
    if (bits, symmetric, version) == (3, False, "gptq"):
        raise unsupported(model, "asymmetric 3-bit GPTQ before gptq_v2, whose zero points differ by writer")
    # With static groups, desc_act changed only the order in which the columns were rounded.
    permuted = bool(config.get("desc_act") and group_size and not config.get("static_groups"))
    return GPTQIntegers(bits, group_size, symmetric, permuted, zero_bias=int(version == "gptq"))


class AWQ(EncodedFormat):
    name = "awq"
    random_rules = Rules.of(AWQIntegers(4, 128), LEFT_IN_FLOATS)

    @classmethod
    def detect(cls, files: ModelFiles, hf: dict[str, Any]) -> Quantization | None:
        if not (config := _settings(files, hf, cls.name, "quant_config.json")):
            return None
        with reading_settings(files.name):
            config = {"bits": config.get("w_bit"), "group_size": config.get("q_group_size")} | config
            for key in ("version", "format", "checkpoint_format"):
                if (version := config.get(key) or "gemm").lower() != "gemm":
                    raise unsupported(files.name, f"AWQ in the {version!r} layout")
            if config.get("backend") == "llm-awq":
                raise unsupported(files.name, "AWQ in the 'llm-awq' layout")
            if (bits := whole(config, "bits")) != 4:
                raise unsupported(files.name, f"AWQ of {bits} bits")
            floats = LEFT_IN_FLOATS, modules(config.get("modules_to_not_convert"))
            return Quantization(cls.name, details=Rules.of(AWQIntegers(4, group_size_of(config)), *floats))
