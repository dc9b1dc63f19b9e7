"""The values that operators take, besides plain tensors."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Matrix(NamedTuple):
    """A weight [out_features, in_features], in a layout that only its back end knows."""

    data: Tensor
    out_features: int
    in_features: int


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float


@dataclass(frozen=True)
class CacheSpec:
    """What one attention layer keeps for each token."""

    heads: int
    key_width: int
    value_width: int
    window: int | None = None
    """How many positions a query sees, its own included; None is all."""


class KVCache(NamedTuple):
    """One layer's blocks, in a layout that only its back end knows. slot = block * block_size + offset."""

    data: tuple[Tensor, ...]
    spec: CacheSpec
    num_blocks: int
    block_size: int


class Draws(NamedTuple):
    """How to draw one token a row."""

    temperature: Tensor  # fp32; 0 is greedy
    top_k: Tensor  # int32; 0 keeps all
    top_p: Tensor  # fp32
    min_p: Tensor  # fp32
    key: Tensor  # int32 [rows, 2]: all the randomness of the draw


class Scores(NamedTuple):
    logprob: Tensor  # [rows]
    rank: Tensor  # [rows]; the best token has rank 1
    top_tokens: Tensor  # [rows, k], best first
    top_logprobs: Tensor  # [rows, k]
