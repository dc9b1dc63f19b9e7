"""Inputs for operators, and error bounds for their results.

One fp32 operation is off by at most ROUNDING times its result. The roundings of a sum are independent, so n
terms are off by less than sqrt(n) * ROUNDING * (the sum of their magnitudes).
"""

import itertools

import torch

from jumar.ops.batch import Batch, HostLengths
from jumar.ops.types import DynamicInt8, Norm, StaticInt8, WeightInt8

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


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32)


def strided(x):
    """The same rows, unaligned and apart, with NaN between them."""
    wide = x.new_full((len(x), x.shape[1] + 5), NAN)
    wide[:, 3:-2] = x
    return wide[:, 3:-2]


def matrix_of(ops, weight):
    matrix = ops.new_matrix(*weight.shape, weight.dtype)
    ops.write_matrix(matrix, 0, weight.cpu())
    return matrix


def random_levels(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def random_scaling(scheme, columns, depth):
    """For `random_levels` as weights and normal inputs, some of which a static scheme clamps."""
    scale = (torch.rand(columns) + 0.5) / (74 * depth**0.5)
    if scheme == "static":
        step, offset = (torch.rand([]) + 1) / 80, torch.randint(-20, 20, []).float()
        return StaticInt8(scale * step, torch.randint(-999, 999, (columns,)).int(), step, offset)
    if scheme == "weights":
        return WeightInt8(scale[:, None] * (torch.rand(columns, 3) + 0.5), 5 * torch.randn(columns, 3))
    return DynamicInt8(scale, {"dynamic": 127.0, "dynamic to 127.5": 127.5}[scheme])


def random_norm(width, bias=False, eps=1e-5):
    return Norm(torch.randn(width), torch.randn(width) if bias else None, eps)


def shuffled_tables(lengths, block_size):
    """A block table for each sequence, and the size of a pool that has a few more blocks than they take."""
    counts = [-(-length // block_size) for length in lengths]
    num_blocks = sum(counts) + 3
    order = iter(torch.randperm(num_blocks).tolist())
    return [list(itertools.islice(order, count)) for count in counts], num_blocks


def batch_of(spans, tables, block_size, padding=0):
    """`spans` holds each sequence's positions, as a range. `padding` adds as many rows and sequences."""
    counts, lengths = [len(span) for span in spans], [span.stop for span in spans]
    slots = [
        table[position // block_size] * block_size + position % block_size
        for span, table in zip(spans, tables, strict=True)
        for position in span
    ]
    width = max(map(len, tables))
    host = HostLengths()
    host.update(counts, lengths)
    return Batch(
        positions=ints([*itertools.chain(*spans), *[0] * padding]),
        slots=ints(slots + [-1] * padding),
        query_starts=ints([0, *itertools.accumulate(counts + [0] * padding)]),
        lengths=ints(lengths + [0] * padding),
        block_tables=ints([table + [0] * (width - len(table)) for table in tables + [[]] * padding]),
        host=host,
        one_row_each=max(counts) == 1,
    )


def poisoned_cache(ops, spec, num_blocks, block_size, dtype):
    cache = ops.new_cache(spec, num_blocks, block_size, dtype)
    for block in range(num_blocks):
        ops.fill_block(cache, block, NAN)
    return cache


def write_unrotated(ops, cache, batch, keys, values):
    ops.rotate_and_cache(keys, keys, values, torch.empty(len(keys), 0), None, None, cache, batch)


def contents(ops, cache):
    return ops.read_blocks(cache, list(range(cache.num_blocks)))
