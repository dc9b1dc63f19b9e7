"""LoRA's update, against products in float64."""

import pytest
import torch

from tests.support.ops import NAN, ROUNDING, assert_same, assert_within, ints, strided

RANKS = [(16, 0, 3), (1, 7, 18), (0, 0, 0)]  # by slot, then by part


def filled(ops, depth, widths, dtype):
    """Each slot has held a full adapter before. Returns the weights, and their factors by slot and part."""
    weights = ops.new_low_rank(len(RANKS), 18, depth, widths, dtype)
    for ranks_by_slot in [(18,) * 3] * len(RANKS), RANKS:
        factors = [
            [
                (torch.randn(rank, depth).to(dtype).float(), torch.randn(width, rank).to(dtype).float())
                for rank, width in zip(ranks, widths, strict=False)
            ]
            for ranks in ranks_by_slot
        ]
        for slot, parts in enumerate(factors):
            for part, (a, b) in enumerate(parts):
                ops.write_low_rank(weights, slot, part, a.cpu(), b.cpu())
    return weights, factors


@pytest.mark.parametrize(("depth", "widths"), [(51, (37, 1, 70)), (256, (128,))], ids=["odd", "whole"])
def test_each_row_gets_its_own_slots_update(ops, dtype, depth, widths):
    weights, factors = filled(ops, depth, widths, dtype)
    slots = [*torch.randint(-1, 3, (30,)).tolist(), *[1] * 41]
    x, base = torch.randn(len(slots), depth), torch.randn(len(slots), sum(widths))
    x[[slot < 0 for slot in slots]] = NAN  # as padding may be
    expected, size = base.double(), base.double().abs()
    for row, slot in enumerate(slots):
        if slot >= 0:
            own = x[row].double()
            expected[row] += torch.cat([b.double() @ (a.double() @ own) for a, b in factors[slot]])
            size[row] += torch.cat(
                [b.double().abs() @ (a.double().abs() @ own.abs()) for a, b in factors[slot]]
            )
    result = ops.add_low_rank(strided(base), strided(x), weights, ints(slots))
    assert_within(result, expected, (depth**0.5 + 18**0.5 + 1) * ROUNDING * size)


def test_a_rows_bits_do_not_depend_on_its_neighbours_adapters(ops, twin, dtype):
    torch.manual_seed(1)
    weights, _ = filled(ops, 77, (45, 64, 9), dtype)
    slots, x, base = torch.randint(-1, 3, (150,)).int(), torch.randn(150, 77), torch.randn(150, 118)
    alone = [twin.add_low_rank(base[[row]], x[[row]], weights, slots[[row]]) for row in range(150)]
    assert_same(ops.add_low_rank(base.clone(), x, weights, slots), torch.cat(alone))
