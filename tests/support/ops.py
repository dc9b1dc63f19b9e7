"""Inputs for operators, and error bounds for their results.

One fp32 operation is off by at most ROUNDING times its result. The roundings of a sum are independent, so n
terms are off by less than sqrt(n) * ROUNDING * (the sum of their magnitudes).
"""

import torch

from jumar.cli.self_test.examples import batch_of, ints, random_levels, random_scaling, shuffled_tables  # noqa: F401
from jumar.ops.types import Norm

ROUNDING = 2.0**-24
NAN = float("nan")


def assert_within(actual, expected, bound):
    assert actual.shape == expected.shape
    error = (actual.double() - expected.double()).abs()
    assert (error <= bound).all(), f"off by up to {(error / bound).max():.3g} times the bound"


def assert_same(actual, expected):
    """Equal values, signs of zero included. Any NaN equals any other."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    if actual.is_floating_point():
        assert torch.equal(actual.nan_to_num().signbit(), expected.nan_to_num().signbit())


def strided(x):
    """The same rows, unaligned and apart, with NaN between them."""
    wide = x.new_full((len(x), x.shape[1] + 5), NAN)
    wide[:, 3:-2] = x
    return wide[:, 3:-2]


def matrix_of(ops, weight):
    matrix = ops.new_matrix(*weight.shape, weight.dtype)
    ops.write_matrix(matrix, 0, weight.cpu())
    return matrix


def random_norm(width, bias=False, eps=1e-5):
    return Norm(torch.randn(width), torch.randn(width) if bias else None, eps)


def poisoned_cache(ops, spec, num_blocks, block_size, dtype):
    cache = ops.new_cache(spec, num_blocks, block_size, dtype)
    for block in range(num_blocks):
        ops.fill_block(cache, block, NAN)
    return cache


def write_unrotated(ops, cache, batch, keys, values):
    ops.rotate_and_cache(keys, keys, values, torch.empty(len(keys), 0), None, None, cache, batch)


def contents(ops, cache):
    return ops.read_blocks(cache, list(range(cache.num_blocks)))
