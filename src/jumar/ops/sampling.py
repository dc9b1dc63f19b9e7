"""The reference for sampling. It is written to be read; back ends reach the same token without a sort."""

from collections.abc import Callable

import torch
from torch import Tensor

from jumar.ops.types import NO_TOKEN, SamplingInputs

_WORD = 0xFFFFFFFF


def _hash32(x: Tensor) -> Tensor:
    x = (x ^ x >> 16) * 0x7FEB352D & _WORD
    x = (x ^ x >> 15) * 0x846CA68B & _WORD
    return x ^ x >> 16


def exponential_noise(key: Tensor, vocab_size: int) -> Tensor:
    """Exp(1) noise for each token. It is a function of (key, token) alone, which gives batch invariance."""
    low, high = (key.long() & _WORD).unsqueeze(-1).unbind(1)
    noise = _hash32(_hash32(torch.arange(vocab_size, device=key.device) + low & _WORD) ^ high) >> 1
    return -torch.log1p((noise.float() + 0.5) * -(2.0**-31))


def greedy(logits: Tensor) -> Tensor:
    """What `sample` gives at a temperature of 0."""
    broken = (logits != logits).any(-1) | (logits.amax(-1).abs() == torch.inf)
    return logits.argmax(-1).int().masked_fill(broken, NO_TOKEN)


def sample(
    logits: Tensor, inputs: SamplingInputs, noise: Callable[[Tensor, int], Tensor] = exponential_noise
) -> Tensor:
    """Apply temperature, min-p, top-k and top-p in that order, keeping ties; then sample from what is left.

    This is the Gumbel-max trick: token t is the argmax of weight / Exp(1) with probability weight[t] / total.
    """
    vocab_size = logits.shape[-1]
    temperature, top_k, top_p, min_p = (column.unsqueeze(-1) for column in inputs[:4])
    below_peak = logits - logits.amax(-1, keepdim=True)  # NaN somewhere in just those rows that give NO_TOKEN
    weights = (below_peak / temperature.clamp(min=1e-30)).exp()

    ordered = weights.sort(descending=True).values
    floor = torch.maximum(min_p, ordered.gather(-1, (top_k.long() - 1) % vocab_size))
    mass = (ordered * (ordered >= floor)).cumsum(-1)
    last = ordered.masked_fill(mass < top_p * mass[:, -1:], 0).amax(-1, keepdim=True)
    floor = torch.where(top_p < 1, torch.maximum(floor, last), floor)

    sampled = (weights * (weights >= floor) / noise(inputs.key, vocab_size)).argmax(-1)
    tokens = torch.where(inputs.temperature == 0, logits.argmax(-1), sampled).int()
    return tokens.masked_fill((below_peak != below_peak).any(-1), NO_TOKEN)
