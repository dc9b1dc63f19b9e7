"""What is published about each family of chips, which `jumar check` plans with. Nothing here needs torch_npu."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from jumar.config.graphs import GraphSupport
from jumar.config.quantization import Packing
from jumar.errors import ConfigError
from jumar.ops.backend import Backend
from jumar.ops.operators import Operators
from jumar.ops.packed import PackedOperators
from jumar.ops.planned import PlannedDevice
from jumar.ops.types import CacheSpec

_STREAMS_LEFT_ALONE = 184  # for the runtime and for other processes; 1,800 of an A2's remain
_STREAMS_OF_A_COMMUNICATOR = 40
_FUSED_HEAD_DIMS = (128, 192)
LONGEST_AXIS = 65535
NO_SOFTMAX_OPTIONS = "it is called as causal, with no soft cap, sinks or bias"
SPARE_SLOTS = 512
"""The slots of one write must be distinct and real. So padding rows each take a spare one, after the last block."""


@dataclass(frozen=True)
class Chip:
    name: str
    soc_versions: range
    streams: int
    is_310p: bool = False
    """It has no bfloat16 and no fused attention, and wants its weights and its cache in the tiled layout."""

    def stored_head_dim(self, spec: CacheSpec) -> int | None:
        """The size of a head in the cache that the attention operator reads, if it can read one.

        Zeros add nothing to a product, so a head that is too narrow for the operator is padded.
        """
        if spec.head_dim != spec.v_head_dim or not spec.plain_softmax:
            return None
        if self.is_310p:
            return None if spec.head_dim % 16 else spec.head_dim
        return next((dim for dim in _FUSED_HEAD_DIMS if spec.head_dim <= dim), None)

    def attention_obstacle(
        self, spec: CacheSpec, block_size: int, dtype: torch.dtype, cache_dtype: torch.dtype
    ) -> str | None:
        """Why the attention operator cannot serve a layer, if it cannot."""
        if dtype.itemsize != 2 or cache_dtype != dtype:
            return "it needs one 16-bit type for dtype and kv_cache_dtype"
        if not spec.plain_softmax:
            return NO_SOFTMAX_OPTIONS
        if not (dim := self.stored_head_dim(spec)):
            return f"it does not take keys of {spec.head_dim} values with values of {spec.v_head_dim}"
        if not self.is_310p:
            return (
                None
                if block_size in (128, 256, 384, 512)
                else "it needs a block_size of 128, 256, 384 or 512"
            )
        if spec.window:
            return "it has no sliding window"
        if block_size not in (64, 128) or block_size * dim > 16384:
            return "it needs a block_size of 64 or 128, and at most 16,384 values in a block of one head"
        return None

    def cache_bytes_per_token(self, spec: CacheSpec, dtype: torch.dtype) -> int:
        dim = self.stored_head_dim(spec) if dtype.itemsize == 2 else None
        return (
            spec.num_kv_heads * (2 * dim if dim else spec.head_dim + spec.stored_v_head_dim) * dtype.itemsize
        )

    def packing_obstacle(self, packing: Packing, height: int, depth: int, dtype: torch.dtype) -> str | None:
        """Why a matrix cannot stay packed, if it cannot."""
        if self.is_310p or dtype.itemsize != 2:
            return "products with 4-bit weights need an A2 or A3, and a 16-bit dtype"
        if packing.bits != 4 or packing.table or packing.block_size or packing.offsets == "minimums":
            return "the fused product takes only 4-bit integers, with a scale and a zero point for each group"
        if packing.permuted:
            return "the fused product takes no desc_act"
        if (packing.group_size % 32 and packing.group_size != depth) or height % 8:
            return "the fused product needs groups that are multiples of 32, and outputs in multiples of 8"
        if max(height, depth) > LONGEST_AXIS:
            return f"the fused product takes at most {LONGEST_AXIS:,} rows and columns"
        return None

    def most_cache_slots(self, spec: CacheSpec) -> int:
        """Fused attention indexes a layer's keys with an int32. A 310P's limit is not published."""
        values = spec.num_kv_heads * (self.stored_head_dim(spec) or 1)
        # The spare slots are rounded up to whole blocks, and a window's cache has a block of zeros.
        return (2**31 - 1) // values - (3 if spec.window else 2) * SPARE_SLOTS

    def most_rotated_heads(self, dtype: torch.dtype) -> int:
        """For npu_apply_rotary_pos_emb, five copies of a row's query and key heads must fit the on-chip buffer."""
        buffer = (256 if self.is_310p else 192) << 10
        return (buffer - 2048) // (5 * 128 * (2 if dtype == torch.float16 else 4))

    def most_runs(self, ranks: int, linked: bool = False) -> int:
        """How many graphs fit. On older drivers each holds a stream, and up to two more for collectives."""
        streams = self.streams - _STREAMS_LEFT_ALONE
        if linked:  # all stages follow one plan, so it must suit one with a link on each side
            streams -= 2 * _STREAMS_OF_A_COMMUNICATOR
        return streams if ranks == 1 else (streams - _STREAMS_OF_A_COMMUNICATOR) // 3


A2 = Chip("A2", range(220, 226), streams=1984)
A3 = Chip("A3", range(250, 257), streams=1984)
P310 = Chip("310P", range(200, 206), streams=1024, is_310p=True)


def identify(soc_version: int, device_name: str) -> Chip:
    """Find the chip by its SoC version. Names mislead: a plain Ascend910B is no A2."""
    for chip in (A2, A3, P310):
        if soc_version in chip.soc_versions:
            return chip
    raise ConfigError(
        f"This NPU is an {device_name} (SoC version {soc_version}), and Jumar has operators for the A2, the A3 "
        "and the 310P. Pass device='cpu' to run on the host."
    )


class ChipProperties(Backend):
    """The part of a back end that depends on the chip alone, shared by the real device and the planned ones."""

    device_type = "npu"
    default_block_size = 128

    chip: Chip
    ranks: int
    linked = False
    """Whether this is a stage of a pipeline."""
    captures_attention = True

    def storage_dtype(self, wanted: torch.dtype) -> torch.dtype:
        if self.chip.is_310p:
            return torch.float16
        return torch.bfloat16 if wanted == torch.float32 else wanted

    def require_dtype(self, dtype: torch.dtype, option: str) -> None:
        if self.chip.is_310p and dtype == torch.bfloat16:
            raise ConfigError(f"The Ascend 310P has no bfloat16. Set {option} to float16, or leave it out.")

    def review_caches(
        self, specs: Collection[CacheSpec], block_size: int, dtype: torch.dtype, cache_dtype: torch.dtype
    ) -> list[str]:
        self.require_dtype(cache_dtype, "kv_cache_dtype")
        notes = []
        for spec in specs:
            if obstacle := self.chip.attention_obstacle(spec, block_size, dtype, cache_dtype):
                self.captures_attention = False
                notes.append(
                    f"Attention runs in plain torch, slowly and outside the graphs, in place of the "
                    f"{self.chip.name}'s own operator: {obstacle}."
                )
            elif (dim := self.chip.stored_head_dim(spec)) != spec.head_dim:
                notes.append(
                    f"The KV cache pads heads of {spec.head_dim} values to {dim}, which the "
                    f"{self.chip.name}'s attention operator needs."
                )
        return list(dict.fromkeys(notes))

    def graph_support(self, only_own_operators: bool) -> GraphSupport:
        """What this chip can capture, provided that the probe finds that the driver can capture at all."""
        return GraphSupport(
            attention="decode" if self.captures_attention else "none",
            refresh_host_arguments=self.captures_attention and not self.chip.is_310p,
            max_runs=self.chip.most_runs(self.ranks, self.linked),
            # Collectives in a 310P's graphs use up its event ids.
            max_default_sizes=2 if self.chip.is_310p and self.ranks > 1 else None,
            verify_cache_at_every_size=False,
            # Four steps of bfloat16. Attention and HCCL may split their sums otherwise under capture.
            tolerance=2.0**-5,
        )


class ChipOperators(PackedOperators):
    """The reference operators, with the sizes that weights and caches have on a chip."""

    def __init__(self, device: torch.device, dtype: torch.dtype, chip: Chip) -> None:
        super().__init__(device, dtype)
        self._chip = chip

    def packed_bytes(self, packing: Packing, out_features: int, in_features: int) -> int:
        if obstacle := self._chip.packing_obstacle(packing, out_features, in_features, self.activation_dtype):
            return self.expand(obstacle)
        return out_features * (in_features // 2 + 4 * in_features // packing.group_size)

    def cache_bytes_per_token(self, spec: CacheSpec, dtype: torch.dtype) -> int:
        return self._chip.cache_bytes_per_token(spec, dtype)

    def most_cache_slots(self, spec: CacheSpec) -> int:
        return self._chip.most_cache_slots(spec)


class _PlannedChip(ChipProperties, PlannedDevice):
    def operators(self, dtype: torch.dtype) -> Operators:
        self.require_dtype(dtype, "dtype")
        return ChipOperators(torch.device("cpu"), dtype, self.chip)


class PlannedA2(_PlannedChip):
    name, chip, memory_bytes = "Ascend A2", A2, 64 << 30


class PlannedA3(_PlannedChip):
    name, chip, memory_bytes = "Ascend A3", A3, 64 << 30


class Planned310P(_PlannedChip):
    name, chip, memory_bytes = "Ascend 310P", P310, 21 << 30
