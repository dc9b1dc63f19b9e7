"""The definition of a random draw. It is written to be read; back ends reach the same token without a sort."""

import torch
from torch import Tensor

from jumar.ops.types import SamplingInputs

NO_TOKEN = -1
"""The draw from a row that is no distribution: it holds NaN or +inf, or nothing but -inf."""

_WORD = 0xFFFFFFFF


def _scramble(x: Tensor) -> Tensor:
    x = (x ^ x >> 16) * 0x7FEB352D & _WORD
    x = (x ^ x >> 15) * 0x846CA68B & _WORD
    return x ^ x >> 16


def _waiting_times(key: Tensor, vocabulary: int) -> Tensor:
    """Exponentially distributed, and a function of (key, token) alone."""
    low, high = (key.long() & _WORD).unsqueeze(-1).unbind(1)
    noise = _scramble(_scramble(torch.arange(vocabulary, device=key.device) + low & _WORD) ^ high) >> 1
    return -torch.log1p((noise.float() + 0.5) * -(2.0**-31))


def sample(logits: Tensor, inputs: SamplingInputs) -> Tensor:
    """Apply temperature, min-p, top-k and top-p in that order, keeping ties; then race the survivors.

    Token t arrives after waiting_time[t] / weight[t], so it comes first with probability weight / total.
    """
    vocabulary = logits.shape[-1]
    temperature, top_k, top_p, min_p = (column.unsqueeze(-1) for column in inputs[:4])
    below_peak = logits - logits.amax(-1, keepdim=True)  # NaN somewhere in just those rows that give NO_TOKEN
    weights = (below_peak / temperature.clamp(min=1e-30)).exp()

    ordered = weights.sort(descending=True).values
    floor = torch.maximum(min_p, ordered.gather(-1, (top_k.long() - 1) % vocabulary))
    mass = (ordered * (ordered >= floor)).cumsum(-1)
    last = (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True)
    floor = torch.where(top_p < 1, torch.maximum(floor, ordered.gather(-1, last)), floor)

    drawn = (weights * (weights >= floor) / _waiting_times(inputs.key, vocabulary)).argmax(-1)
    tokens = torch.where(inputs.temperature == 0, logits.argmax(-1), drawn).int()
    return tokens.masked_fill((below_peak != below_peak).any(-1), NO_TOKEN)
