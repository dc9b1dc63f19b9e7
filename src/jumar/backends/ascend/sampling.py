"""The reference's noise, bit for bit, from operators that run on the AI Core.

An NPU shifts integers on its control CPU, a 310P has no 64-bit logic, and CANN does not say what a product does
when it overflows. So a 32-bit word is held as two halves, each in an int32, where nothing overflows.
"""

import torch
from torch import Tensor

_HALF = 0xFFFF
_Word = tuple[Tensor, Tensor]  # the high half, then the low one


def _shifted(x: Tensor, bits: int) -> Tensor:
    """x >> bits, for int32 with at most 24 significant bits left, which a float holds exactly."""
    return (x & -(1 << bits)).float().mul_(2.0**-bits).int()


def _halves(x: Tensor) -> _Word:
    return _shifted(x, 16) & _HALF, x & _HALF


def _times(high: Tensor, low: Tensor, factor: int) -> _Word:
    # With signed halves of the factor, every product fits 32 bits.
    below = (factor + 0x8000) % 0x10000 - 0x8000
    above = ((factor - below >> 16) + 0x8000) % 0x10000 - 0x8000
    product = low * below
    return (high * below & _HALF) + (low * above & _HALF) + _shifted(product, 16) & _HALF, product & _HALF


def _hash32(high: Tensor, low: Tensor) -> _Word:
    high, low = _times(high, low ^ high, 0x7FEB352D)
    high, low = (
        high ^ (high > 0x7FFF).int(),
        low ^ (high + high & _HALF) + (low > 0x7FFF).int(),
    )  # x ^ x >> 15
    high, low = _times(high, low, 0x846CA68B)
    return high, low ^ high


def exponential_noise(key: Tensor, vocab_size: int) -> Tensor:
    start, salt = (_halves(word) for word in key.unsqueeze(-1).unbind(1))
    low = torch.arange(vocab_size, dtype=torch.int32, device=key.device) + start[1]
    high, low = _hash32(start[0] + _shifted(low, 16) & _HALF, low & _HALF)
    high, low = _hash32(high ^ salt[0], low ^ salt[1])
    noise = high.float() * 2.0**15 + (low & _HALF - 1).float() * 0.5  # one rounding, as in a cast
    return -torch.log1p((noise + 0.5) * -(2.0**-31))
