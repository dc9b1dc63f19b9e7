"""A back end's operators on its device, against the plain-torch reference in fp32 on the host."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from jumar.cli.self_test.problems import PROBLEMS, Problem, Side
from jumar.ops.backend import Backend
from jumar.ops.operators import Operators

INT8_BOUND = 4 / 127
"""Inputs that differ by a rounding may land on different int8 levels."""
_FP32_BOUND = 1e-4
"""Long sums in another order, and a device's own exponentials and sines."""


class Comparison(NamedTuple):
    error: float
    """The largest difference, relative to the largest magnitude in its row. Integers must be equal."""
    bound: float

    @property
    def passed(self) -> bool:
        return self.error <= self.bound


def compare_operator(backend: Backend, name: str, dtype: torch.dtype) -> Comparison:
    """Solve `PROBLEMS[name]` on both sides, for a model stored in `dtype`. An operator's own error propagates."""
    problem, ops, block_size = PROBLEMS[name], backend.operators(dtype), backend.default_block_size
    if problem.cache:
        backend.review_caches([problem.cache], block_size, ops.activation_dtype, dtype)
    found, expected = (
        _solve(problem, Side(operators, dtype, ops.activation_dtype, block_size))
        for operators in (ops, Operators(torch.device("cpu")))
    )
    rounded = [ops.activation_dtype, dtype] if problem.rounding == "cache" else [ops.activation_dtype]
    # One rounding is off by at most half of eps, and no operator's definition has more than eight in a row.
    bound = max(_FP32_BOUND, *(4 * torch.finfo(each).eps for each in rounded))
    error = max(relative_error(*pair) for pair in zip(found, expected, strict=True))
    return Comparison(error, max(bound, INT8_BOUND) if problem.rounding == "int8" else bound)


def _solve(problem: Problem, side: Side) -> Sequence[Tensor]:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        return [result.cpu() for result in problem.solve(side)]


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Infinite for a wrong shape, a wrong integer, a NaN, or anything but zeros in a row of zeros."""
    if found.shape != expected.shape:
        return math.inf
    if not expected.is_floating_point():
        return 0.0 if torch.equal(found.long(), expected.long()) else math.inf
    difference = (found.double() - expected.double()).abs()
    errors = torch.where(difference == 0, 0, difference / expected.abs().amax(-1, keepdim=True))
    return float(errors.nan_to_num(math.inf, math.inf).max())
