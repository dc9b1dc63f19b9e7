"""One rank's slots for LoRA adapters. They are filled in place, so the graphs stay valid."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from jumar.config.options import EngineOptions
from jumar.errors import ConfigError
from jumar.layers import Linear, OutputHead
from jumar.loading.adapters import target_name
from jumar.models.decoder import CausalLM, VisionTower
from jumar.ops.types import LowRank
from jumar.quantization.shards import Shard
from jumar.steps import Adapter, AdapterTarget
from jumar.worker.spec import DTYPES

_TRIAL_SCALE = 1 / 16


class _Layer(NamedTuple):
    shards: list[Shard]
    columns: range
    weights: LowRank


class AdapterSlots:
    """Gives the model's linear layers their low-rank updates.

    A rank takes the rows of B and the columns of A that it has of the layer's matrix. A row-parallel layer's
    sum over the ranks then also sums the update, so adapters add no collective.
    """

    row_slots: Tensor
    """The input buffer with each row's slot. The worker sets it."""

    def __init__(self, model: CausalLM, options: EngineOptions) -> None:
        if model.lora_obstacle:
            raise ConfigError(
                f"enable_lora: this model {model.lora_obstacle}, so it takes no adapters. Leave enable_lora out, "
                "and merge the adapter into the model."
            )
        self._ops = model.context.ops
        self._count, self._rank = options.max_loras, options.max_lora_rank
        self._dtype = DTYPES.get(options.lora_dtype, model.context.dtype)
        towers = {
            part for tower in model.children() if isinstance(tower, VisionTower) for part in tower.modules()
        }
        self._candidates = {
            layer: layer.shards(model.checkpoint_name(path))
            for path, layer in model.named_modules()
            if isinstance(layer, Linear) and layer.takes_adapters and layer not in towers
            if not isinstance(layer, OutputHead)
        }
        self._layers: list[_Layer] = []

    def most_bytes(self) -> int:
        """What `attach` will take."""
        sizes = (
            len(shards) * (len(layer.columns.own) + sum(layer.output_sizes))
            for layer, shards in self._candidates.items()
        )
        return sum(sizes) * self._count * self._rank * self._dtype.itemsize

    def attach(self, run_step: Callable[[], object], rows: int) -> None:
        """Make slots in the layers that a step of that many rows gives just those rows.

        Any other could not tell which adapter a row has, so an adapter that changes it is refused.
        """
        seen: dict[Linear, set[tuple[int, ...]]] = defaultdict(set)

        def note(layer: Linear, out: Tensor, x: Tensor) -> Tensor:
            seen[layer].add(tuple(x.shape[:-1]))
            return out

        for layer in self._candidates:
            layer.add_adapters = partial(note, layer)
        run_step()
        for layer, shards in self._candidates.items():
            layer.add_adapters = self._add_layer(layer, shards) if seen[layer] == {(rows,)} else None
        self._candidates = {}  # the layers now refer to this object, and a cycle would keep their weights

    def targets(self) -> dict[str, AdapterTarget]:
        largest = min(torch.finfo(dtype).max for dtype in (self._dtype, self._ops.activation_dtype))
        return {
            target_name(shard.layer): AdapterTarget(shard.total_rows, shard.shape[-1], largest)
            for layer in self._layers
            for shard in layer.shards
        }

    def load(self, slot: int, adapter: Adapter) -> None:
        """Replace all that the slot holds. The front end has checked the adapter against `targets`."""
        assert adapter.factors is not None
        for shards, columns, weights in self._layers:
            for part, shard in enumerate(shards):
                a, b = torch.empty(0, len(columns)), torch.empty(len(shard.rows), 0)
                if pair := adapter.factors.get(target_name(shard.layer)):
                    a = torch.from_numpy(pair[0][:, columns.start : columns.stop])
                    b = torch.from_numpy(pair[1][shard.rows.start : shard.rows.stop])
                self._ops.write_low_rank(weights, slot, part, a, b)

    def _add_layer(self, layer: Linear, shards: list[Shard]) -> Callable[[Tensor, Tensor], Tensor]:
        columns, widths = layer.columns.own, [len(shard.rows) for shard in shards]
        weights = self._ops.new_low_rank(self._count, self._rank, len(columns), widths, self._dtype)
        self._layers.append(_Layer(shards, columns, weights))
        # Until an adapter replaces them, these give the verification of graphs an update to get wrong.
        a = torch.linspace(-1, 1, len(columns)).unsqueeze(0) * len(columns) ** -0.5
        for part, width in enumerate(widths):
            b = torch.linspace(-_TRIAL_SCALE, _TRIAL_SCALE, width).unsqueeze(1)
            self._ops.write_low_rank(weights, 0, part, a, b)
        return partial(self._add_update, weights)

    def _add_update(self, weights: LowRank, out: Tensor, x: Tensor) -> Tensor:
        return self._ops.add_low_rank(out, x, weights, self.row_slots[: len(x)])
