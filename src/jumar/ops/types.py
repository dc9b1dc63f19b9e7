"""The values that operators take, besides plain tensors. No torch, as a cached start samples without it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

MOST_INPUT_LEVELS = 256 * 127 + 127
"""The largest input that splits into two int8, as hardware with only eight-bit products needs it to."""

HADAMARD_SIZE = 64

NO_TOKEN = -1
"""What is sampled from a row that is no distribution: it holds NaN or +inf, or nothing but -inf."""

# The marks in the table of `ops/penalties.py`.
IN_PROMPT = 1
STOP = 2
GENERATED = 4
"""Added once for each time that the answer has the token."""


class StaticInt8(NamedTuple):
    """y = (clamp(round(x / input_scale + input_offset)) @ weight.T + sum_bias) * scale"""

    scale: Tensor  # [out_features]
    sum_bias: Tensor  # int32 [out_features]
    input_scale: Tensor  # []
    input_offset: Tensor  # []


class DynamicInt8(NamedTuple):
    """y = (round(x / step) @ weight.T) * step * scale, where a row's step is its largest magnitude / levels"""

    scale: Tensor  # [out_features]
    levels: float
    rotated: bool = False
    """Whether x and each row of the weight first go through `int8.hadamard`, which leaves their product as it was."""


class WeightInt8(NamedTuple):
    """y = x @ ((weight - offset) * scale).T, where each row of the weight is cut into equal spans"""

    scale: Tensor  # [out_features, spans]
    offset: Tensor


Int8Scaling = StaticInt8 | DynamicInt8 | WeightInt8


def join_scalings(scalings: Sequence[Int8Scaling], join: Callable[[list[Tensor]], Tensor]) -> Int8Scaling:
    """One scaling from several of a kind, with each tensor made by `join` from its counterparts."""
    fields: list[Any] = [
        f[0] if isinstance(f[0], int | float) else join(list(f)) for f in zip(*scalings, strict=True)
    ]
    return type(scalings[0])(*fields)


class Matrix(NamedTuple):
    """A weight [out_features, in_features], in a layout that only its back end knows.

    In a stack of experts' matrices, every tensor has one more axis in front.
    """

    data: Tensor
    out_features: int
    in_features: int
    scaling: Int8Scaling | None = None

    def expert(self, index: int) -> Matrix:
        scaling = self.scaling and join_scalings([self.scaling], lambda tensors: tensors[0][index])
        return self._replace(data=self.data[index], scaling=scaling)


class Activation(NamedTuple):
    """What a gated MLP makes of each gate and its value: function(gate) * value.

    "clamped_swiglu" is gpt-oss's. With the gate at most `limit`, and the value within it on both sides, it gives
    gate * sigmoid(alpha * gate) * (value + 1).
    """

    function: Literal["silu", "gelu", "gelu_tanh", "clamped_swiglu"]
    alpha: float = 0.0
    limit: float = 0.0
    interleaved: bool = False
    """Whether each gate is followed by its value. Otherwise all the gates come first, as they must for SiLU."""


SILU = Activation("silu")


class ExpertWeights(NamedTuple):
    """The stacked weights of the experts that this rank holds, which are numbered from `first`."""

    gate_up: Matrix
    gate_up_bias: Tensor | None
    down: Matrix
    down_bias: Tensor | None
    first: int = 0
    total: int | None = None
    """The number of experts on all ranks together, if known."""
    activation: Activation = SILU


class LowRank(NamedTuple):
    """One linear layer's LoRA weights in every slot, in a layout that only its back end knows.

    A fused layer has several parts. Each has a run of the outputs, and its own A and B.
    """

    data: tuple[Tensor, ...]
    max_rank: int
    in_features: int
    widths: tuple[int, ...]


class Routing(NamedTuple):
    """The experts that each row goes to, and their weights."""

    weights: Tensor  # fp32 [rows, top_k]
    experts: Tensor  # int32 [rows, top_k]


class RoutingRule(NamedTuple):
    """Grouped top-k routing, as in DeepSeek: a row keeps its best groups, and takes the top-k experts of those.

    Experts rank by score plus bias. A group ranks by its best expert, or with a bias by the sum of its best
    two. The weights are the scores without the bias, renormalized if asked, and then scaled.
    """

    top_k: int
    renormalize: bool
    scale: float
    sigmoid: bool
    """Otherwise the scores are a softmax over all experts."""
    num_groups: int
    topk_groups: int
    bias: Tensor | None = None  # fp32 [experts]


class Latent(NamedTuple):
    """The unrotated and rotary parts of MLA's queries, [rows, heads, dim], or of its keys, [rows, dim]."""

    nope: Tensor
    rope: Tensor


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float


@dataclass(frozen=True)
class CacheSpec:
    """What one attention layer keeps for each token."""

    num_kv_heads: int
    head_dim: int
    v_head_dim: int
    window: int | None = None
    """The sliding window: how many positions a query sees, its own included. None is all.

    Blocks that lie wholly before the window of a sequence's first row may hold anything.
    """
    latent: bool = False
    """Whether this is an MLA cache, where a value is the first part of its key and is not stored again."""
    frees_blocks: bool = False
    """Whether blocks are freed as the window passes them. The layer must then write through `Batch.for_cache`."""
    plain_softmax: bool = True
    """Whether it is read as causal, with no soft cap, sinks or bias. A vendor's kernel and layout may need that."""

    @property
    def stored_v_head_dim(self) -> int:
        return 0 if self.latent else self.v_head_dim


class ReadRows(NamedTuple):
    """The rows whose last hidden states are read. In a prompt, that is usually just the one that is sampled."""

    indices: Tensor  # [rows], of which the first `live` matter
    live: Tensor  # [1]


class AttentionSpec(NamedTuple):
    """How a layer turns the products of queries and keys into weights."""

    scale: float
    soft_cap: float | None = None
    """A scaled score becomes soft_cap * tanh(score / soft_cap)."""
    sinks: Tensor | None = None
    """fp32 [query heads]: one more score in each softmax, which has no value."""
    causal: bool = True
    """Otherwise a query also sees the later positions of its sequence, and a window reaches as far on each side."""
    relative_bias: Tensor | None = None
    """fp32 [query heads, 2 * reach + 1]: added to the scaled score, by key position - query position + reach.

    A distance beyond `reach` has the entry at that end.
    """
    read_rows: ReadRows | None = None
    """If given, a back end may return zeros for the other rows."""

    @property
    def reach(self) -> int:
        return 0 if self.relative_bias is None else self.relative_bias.shape[1] // 2

    @property
    def is_plain(self) -> bool:
        """See `CacheSpec.plain_softmax`."""
        return self.causal and not self.soft_cap and self.sinks is None and self.relative_bias is None


class KVCache(NamedTuple):
    """One layer's blocks, in a layout that only its back end knows. slot = block * block_size + offset."""

    data: tuple[Tensor, ...]
    spec: CacheSpec
    num_blocks: int
    block_size: int


class SamplingInputs(NamedTuple):
    """The sampling parameters of each row."""

    temperature: Tensor  # fp32; 0 is greedy; below 0, the row's token is not wanted and may be any
    top_k: Tensor  # int32; 0 keeps all
    top_p: Tensor  # fp32
    min_p: Tensor  # fp32
    key: Tensor  # int32 [rows, 2]: the seed of the row's noise


class PenaltyInputs(NamedTuple):
    """What changes each row of logits. `ops/penalties.py` describes the table that the first two index."""

    mark_rows: Tensor  # int32
    bias_rows: Tensor  # int32
    bans_stops: Tensor  # int32; 0 or 1
    repetition: Tensor  # these three in the operators' `widest_float`
    presence: Tensor
    frequency: Tensor
    tokens: Tensor  # int32, of any length
    recent_starts: Tensor  # int32
    recent_counts: Tensor  # int32: that many `tokens`, from the row's start on, count as generated too
    most_recent: int  # the largest of those counts


class Scores(NamedTuple):
    """The logprob and rank of one token a row, and the row's top k."""

    logprob: Tensor  # [rows]
    rank: Tensor  # [rows]; the best token has rank 1
    top_tokens: Tensor  # [rows, k], best first
    top_logprobs: Tensor  # [rows, k]
