"""Rotary position embedding (RoPE), and its scalings for longer contexts."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from jumar.config.reader import ConfigReader
from jumar.errors import MissingFeature, ModelError
from jumar.layers.base import Layer, LayerContext
from jumar.quantization.shards import Weights, require_finite

Parameters = dict[str, Any]


def _linear(frequencies: Tensor, rope: Parameters) -> tuple[Tensor, float]:
    return frequencies / rope["factor"], 1.0


def _llama3(frequencies: Tensor, rope: Parameters) -> tuple[Tensor, float]:
    """Keeps the high frequencies, divides the low ones by the factor, and interpolates between them."""
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
    return torch.lerp(frequencies / rope["factor"], frequencies, kept), 1.0


def _yarn(frequencies: Tensor, rope: Parameters) -> tuple[Tensor, float]:
    """YaRN: the same with a ramp over the frequency's index, and a gain on attention for the longer context."""
    pairs, factor = len(frequencies), rope["factor"]

    def pair_that_turns(times: float) -> float:
        period = rope["original_max_position_embeddings"] / (2 * math.pi * times)
        return pairs * math.log(period) / math.log(rope["rope_theta"])

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first, last = pair_that_turns(rope.get("beta_fast", 32)), pair_that_turns(rope.get("beta_slow", 1))
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = ((torch.arange(pairs) - first) / ((last - first) or 1e-3)).clamp(0, 1)
    both_given = rope.get("mscale") and rope.get("mscale_all_dim")
    scale = gain(rope["mscale"]) / gain(rope["mscale_all_dim"]) if both_given else gain(1)
    return torch.lerp(frequencies, frequencies / factor, slowed), rope.get("attention_factor", scale)


def _proportional(frequencies: Tensor, rope: Parameters) -> tuple[Tensor, float]:
    """Only the fastest share of the pairs turn."""
    turning = torch.arange(len(frequencies)) < int(rope.get("partial_rotary_factor", 1) * len(frequencies))
    return frequencies * turning / rope.get("factor", 1), 1.0


def _longrope(frequencies: Tensor, rope: Parameters) -> tuple[Tensor, float]:
    """LongRoPE: a divisor for each frequency, from the long list or the short one, and a gain on attention."""
    trained = rope["original_max_position_embeddings"]
    factor = max(rope.get("factor") or rope["max_position_embeddings"] / trained, 1)
    scale = rope.get("attention_factor", math.sqrt(1 + math.log(factor) / math.log(trained)))
    if rope.get("stored_divisors"):
        return frequencies, scale
    key = "long_factor" if rope.get("is_long") else "short_factor"
    if len(rope[key]) != len(frequencies):
        raise ValueError(f"{key} must list {len(frequencies)} numbers")
    return frequencies / torch.tensor(rope[key]), scale


_SCALINGS: dict[str, Callable[[Tensor, Parameters], tuple[Tensor, float]]] = {
    "default": lambda frequencies, rope: (frequencies, 1.0),
    "linear": _linear,
    "llama3": _llama3,
    "proportional": _proportional,
    "longrope": _longrope,
    "yarn": _yarn,
}


class Rotary(Layer):
    """Computes a step's angles once, for all layers; no table grows with the context."""

    def __init__(self, context: LayerContext, rotary_dim: int, rope: Parameters) -> None:
        super().__init__(context)
        kind = rope["rope_type"]
        if kind not in _SCALINGS:
            raise MissingFeature(
                f"Rotary scaling {kind!r} is not supported; Jumar has {', '.join(_SCALINGS)}."
            )
        try:
            unscaled = 1.0 / rope["rope_theta"] ** (torch.arange(0, rotary_dim - 1, 2).float() / rotary_dim)
            self.frequencies, self.scale = _SCALINGS[kind](unscaled, rope)
            if not (math.isfinite(self.scale) and self.frequencies.isfinite().all()):
                raise ValueError("they give angles that are not finite")
        except KeyError as error:
            raise ModelError(
                f"Rotary scaling {kind!r} needs {error} in config.json's rope settings."
            ) from None
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise ModelError(f"config.json's rope settings {rope} are not usable: {error}.") from None
        self.stored_divisors = bool(rope.get("stored_divisors"))
        self.divisors = "long_divisors" if kind == "longrope" and rope.get("is_long") else "divisors"
        self.axes = torch.zeros(len(self.frequencies), dtype=torch.int32)

    def split_among_axes(self, rope: Parameters, interleaved: bool) -> None:
        """M-RoPE: `mrope_section` says how many pairs follow a position's time, its row and its column.

        They lie in three runs, or if `interleaved` take turns, with all that are left over following time.
        """
        sections, pairs = rope.get("mrope_section"), len(self.axes)
        is_whole = isinstance(sections, list | tuple) and all(type(s) is int and s >= 0 for s in sections)
        if not (sections and is_whole and len(sections) == 3 and (interleaved or sum(sections) == pairs)):
            raise ConfigReader(rope).refuse("mrope_section", f"three whole numbers that add up to {pairs}")
        if interleaved:
            axes = [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs)]
        else:
            axes = [axis for axis, count in enumerate(sections) for _ in range(count)]
        self.axes = torch.tensor(axes, dtype=torch.int32)

    def weight_bytes(self, name: str) -> int:
        return 0

    def load(self, weights: Weights, name: str) -> None:
        # GGUF has Llama 3's scaling and LongRoPE only as their results. An override of the method replaces it.
        divisors = f"{name}.{self.divisors}"
        if self.stored_divisors and weights.has(divisors):
            self.frequencies = (
                self.frequencies / weights.read(divisors, tuple(self.frequencies.shape)).float()
            )
            require_finite(divisors, self.frequencies)
        weights.discard(f"{name}.divisors")
        weights.discard(f"{name}.long_divisors")
        self.frequencies, self.axes = self.frequencies.to(self.ops.device), self.axes.to(self.ops.device)

    def forward(self, positions: Tensor) -> Tensor:
        return self.ops.rotary_angles(positions, self.frequencies, self.axes, self.scale)


class RotaryByKind(nn.ModuleDict):
    """A `Rotary` for each kind of layer, in a model where they differ."""

    def forward(self, positions: Tensor) -> dict[str, Tensor]:
        return {kind: rotary(positions) for kind, rotary in self.items()}
