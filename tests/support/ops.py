"""Inputs for operators, and error bounds for their results.

One fp32 operation is off by at most ROUNDING times its result. The roundings of a sum are independent, so n
terms are off by less than sqrt(n) * ROUNDING * (the sum of their magnitudes).
"""

import torch

from jumar.cli.self_test.problems import batch_of, ints, random_levels, random_scaling, shuffled_tables
from jumar.ops.types import AttentionSpec, ExpertWeights, Latent, Norm, Routing, SamplingInputs, join_scalings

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


def decodes(*lengths):
    return [range(length - 1, length) for length in lengths]


# Contexts are cut at multiples of 256, and a step's queries into tiles and tasks of up to about a hundred.
MIXED = [*decodes(1, 257), range(250, 262), range(61), range(509, 516)]


class Case:
    """Random sequences, in shuffled blocks of a cache that holds NaN everywhere else."""

    def __init__(
        self,
        lengths,
        spec,
        group=2,
        block_size=16,
        dtype=torch.float32,
        spread=1.0,
        soft_cap=None,
        sinks=False,
        causal=True,
        reach=None,
    ):
        self.spec, self.group, self.block_size, self.dtype = spec, group, block_size, dtype
        self.lengths = lengths
        self.tables, self.num_blocks = shuffled_tables(lengths, block_size)
        self.scale = spread * spec.head_dim**-0.5
        self.queries, self.keys, self.values = (
            [torch.randn(length, spec.num_kv_heads * width) for length in lengths]
            for width in (group * spec.head_dim, spec.head_dim, spec.v_head_dim)
        )
        self.soft_cap, self.sinks = soft_cap, 3 * torch.randn(spec.num_kv_heads * group) if sinks else None
        self.causal = causal
        self.bias = None if reach is None else torch.randn(spec.num_kv_heads * group, 2 * reach + 1)
        if spec.latent:
            self.values = [keys[:, : spec.v_head_dim] for keys in self.keys]

    def cache(self, ops):
        cache = poisoned_cache(ops, self.spec, self.num_blocks, self.block_size, self.dtype)
        batch = batch_of([range(length) for length in self.lengths], self.tables, self.block_size)
        keys = torch.cat(self.keys)
        if self.spec.latent:
            key = Latent(*keys.tensor_split([self.spec.v_head_dim], -1))
            still = torch.ones_like(key.rope)
            still[:, still.shape[1] // 2 :] = 0  # the sines
            ops.rotate_and_cache_latent(Latent(*(x[:, None] for x in key)), key, still, False, cache, batch)
        else:
            write_unrotated(ops, cache, batch, keys, torch.cat(self.values))
        return cache

    def attend(self, ops, cache, spans, padding=0):
        """`spans` maps sequences to the positions that ask."""
        rows = [self.queries[s][span.start : span.stop] for s, span in spans.items()]
        queries = torch.cat([*rows, torch.full((padding, rows[0].shape[1]), NAN)])
        batch = batch_of(list(spans.values()), [self.tables[s] for s in spans], self.block_size, padding)
        options = AttentionSpec(self.scale, self.soft_cap, self.sinks, self.causal, self.bias)
        return ops.attention(strided(queries), cache, batch, options)

    def bound(self):
        """A score's error becomes its weight's relative error, above and below the softmax's fraction. The
        weighted sum adds its own, and both sides of a comparison have all of that."""
        width = self.spec.head_dim
        query, key = (torch.cat(rows).view(-1, width).norm(dim=1).max() for rows in (self.queries, self.keys))
        score_error = (width**0.5 + 2) * ROUNDING * self.scale * query * key
        if self.bias is not None:
            score_error += 2 * ROUNDING * self.bias.abs().max()
        if self.soft_cap:  # whose slope is at most 1
            score_error += 10 * ROUNDING * self.soft_cap
        sum_error = (max(self.lengths) ** 0.5 + 8) * ROUNDING
        return 2 * (2 * score_error + sum_error) * torch.cat(self.values).abs().max()


EXPERTS, WIDTH, INNER = 6, 51, 39


def random_stack(scheme, columns, depth, biased):
    """For each expert: its weight, scaling and bias."""

    def one():
        bias = torch.randn(columns) if biased else None
        if isinstance(scheme, str):
            return random_levels(columns, depth), random_scaling(scheme, columns, depth), bias
        return (torch.randn(columns, depth) * depth**-0.5).to(scheme), None, bias

    return [one() for _ in range(EXPERTS)]


def stacks_of(ops, experts, held=range(EXPERTS)):
    def pack(stack):
        weights, scalings, biases = zip(*stack[held.start : held.stop], strict=True)
        matrices = ops.new_matrix(*weights[0].shape, weights[0].dtype, experts=len(held))
        for index, weight in enumerate(weights):
            ops.write_matrix(matrices.expert(index), 0, weight.cpu())
        scaling = scalings[0] and join_scalings(scalings, torch.stack)
        return matrices._replace(scaling=scaling), None if biases[0] is None else torch.stack(biases)

    return ExpertWeights(*pack(experts[0]), *pack(experts[1]), first=held.start)


def random_routing(rows, chosen=3, among=range(EXPERTS)):
    order = torch.rand(rows, len(among)).argsort(-1)[:, :chosen]
    return Routing(torch.rand(rows, chosen) + 0.1, ints(list(among))[order])


def draws_of(rows, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    def column(value, dtype=torch.float32):
        return torch.as_tensor(value, dtype=dtype).expand(rows).contiguous()

    keys = torch.randint(-(2**31), 2**31, (rows, 2)).int()
    return SamplingInputs(column(temperature), column(top_k, torch.int32), column(top_p), column(min_p), keys)
