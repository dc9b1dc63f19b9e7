"""Comparing a replay with eager execution."""

import torch
from torch import Tensor

from jumar.errors import GraphError


class Mismatch(GraphError):
    """A graph was captured without complaint, and is wrong."""


def require_same(what: str, eager: Tensor, replayed: Tensor, tolerance: float) -> None:
    """NaN equals NaN. `tolerance` is relative to the largest finite value."""
    if eager.shape != replayed.shape or eager.dtype != replayed.dtype:
        outlines = [f"{tensor.dtype} {tuple(tensor.shape)}" for tensor in (replayed, eager)]
        raise Mismatch(f"{what} is {outlines[0]} under replay, but {outlines[1]} in eager execution")
    eager, replayed = eager.cpu(), replayed.cpu()
    if torch.equal(eager, replayed):
        return
    if not (eager.is_floating_point() or eager.is_complex()):
        raise Mismatch(f"{what} differs from eager execution")
    if not torch.equal(eager.isnan(), replayed.isnan()):
        raise Mismatch(f"{what} has NaN where eager execution has none, or the reverse")
    error = float(torch.where((eager == replayed) | eager.isnan(), 0, (eager - replayed).abs()).max())
    if error > tolerance * float(eager.abs().nan_to_num(0, 0).max()):
        raise Mismatch(f"{what} differs from eager execution by up to {error:.3g}")
