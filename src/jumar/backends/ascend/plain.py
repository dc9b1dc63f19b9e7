"""The forms in plain torch, for what a chip's own operators do not take."""

from functools import reduce

import torch
from torch import Tensor

from jumar.logs import log
from jumar.ops import int8
from jumar.ops.operators import Operators
from jumar.ops.types import Matrix

_EXACT_SPAN = 2**24 // (128 * 128)


def _product_in_spans(levels: Tensor, weight: Tensor) -> Tensor:
    """Floats sum a span of eight-bit products exactly, and integers sum the spans."""
    spans = zip(levels.split(_EXACT_SPAN, -1), weight.split(_EXACT_SPAN, -1), strict=True)
    return reduce(torch.add, ((x @ w.float().T).int() for x, w in spans))


class PlainOperators(Operators):
    """The reference, but for its doubles, which an NPU cannot multiply."""

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if matrix.scaling is None:
            return super().linear(x, matrix, bias)
        out = int8.linear(x, matrix.data, matrix.scaling, _product_in_spans)
        return out if bias is None else out + bias


class Notices:
    """Says once which operators run in plain torch, and why."""

    def __init__(self, aloud: bool) -> None:
        self._aloud = aloud
        self._said: set[tuple[str, str]] = set()

    def fused(self, operator: str, obstacle: str | None) -> bool:
        if obstacle and self._aloud and (operator, obstacle) not in self._said:
            self._said.add((operator, obstacle))
            log.warning("Plain torch, which is slower, stands in for %s: %s.", operator, obstacle)
        return not obstacle
