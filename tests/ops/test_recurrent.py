"""The recurrent operators, against loops in float64. A slot is seen only through the results that follow from it."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from jumar.ops.batch import StateSlots
from jumar.ops.recurrent import Convolution, DeltaRule
from tests.support.ops import NAN, ROUNDING, assert_same, assert_within, batch_of, ints, random_norm, strided

SLOTS = 12


class Conv:
    def __init__(self, channels, taps, silu):
        self.width, self.state_shape = channels, (taps - 1, channels)
        self.conv = Convolution(torch.randn(taps, channels), None if silu else torch.randn(channels), silu)

    def run(self, ops, x, state, batch):
        return ops.causal_conv(x, self.conv, state, batch)

    def expected(self, x):
        """The results of a whole sequence, and the bound on their errors."""
        (weight, bias, silu), taps = self.conv, len(self.conv.weight)
        terms = F.pad(x.double().T, (taps - 1, 0)).unfold(1, taps, 1).permute(1, 2, 0) * weight
        total, size = terms.sum(1), terms.abs().sum(1)
        if bias is not None:
            total, size = total + bias, size + bias.abs()
        return F.silu(total) if silu else total, (taps + 9) * ROUNDING * size


class Delta:
    def __init__(self, key_heads, key_dim, value_dim):
        heads, self.keys = len(key_heads), max(key_heads) + 1
        self.sizes = [2 * self.keys * key_dim + heads * value_dim, heads * value_dim, 2 * heads]
        self.width, self.state_shape = sum(self.sizes), (heads, key_dim, value_dim)
        # From a head that forgets at once to one that keeps nearly all.
        rates = -torch.logspace(2, -2, heads)
        self.rule = DeltaRule(
            ints(key_heads), rates, torch.randn(heads), random_norm(value_dim, bias=value_dim % 2, eps=1e-2)
        )

    def run(self, ops, x, state, batch):
        return ops.delta_rule(*x.split(self.sizes, -1), self.rule, state, batch)

    def expected(self, x):
        (heads, key_dim, value_dim), rule = self.state_shape, self.rule
        qkv, z, ba = x.double().split(self.sizes, -1)
        both = qkv[:, : -heads * value_dim].view(len(x), 2, self.keys, key_dim)[:, :, rule.key_heads]
        queries, keys = (both / (both.square().sum(-1, keepdim=True) + 1e-6).sqrt()).unbind(1)
        values = qkv[:, -heads * value_dim :].view(len(x), heads, value_dim)
        betas, decays = ba[:, :heads].sigmoid(), (rule.rate * F.softplus(ba[:, heads:] + rule.dt_bias)).exp()
        matrix, results, sizes = x.new_zeros(self.state_shape).double(), [], []
        for query, key, value, beta, decay in zip(queries, keys, values, betas, decays, strict=True):
            matrix = matrix * decay[:, None, None]
            delta = beta[:, None] * (value - torch.einsum("hkv,hk->hv", matrix, key))
            matrix = matrix + torch.einsum("hk,hv->hkv", key, delta)
            results.append(torch.einsum("hkv,hk->hv", matrix, query) / key_dim**0.5)
            sizes.append(matrix.norm(dim=1).amax(-1, keepdim=True) / key_dim**0.5)
        raw = torch.stack(results)
        gain = (raw.square().mean(-1, keepdim=True) + rule.norm.eps).rsqrt() * rule.norm.weight
        gate, bias = F.silu(z).view_as(raw), 0 if rule.norm.bias is None else rule.norm.bias
        # A token's two sums over the key add their roundings to a column of S, which no later token enlarges.
        error = 2 * (key_dim**0.5 + 8) * len(x) ** 0.5 * ROUNDING * torch.stack(sizes).cummax(0).values
        error = error * gain.abs() + 8 * ROUNDING * abs(bias)
        return ((raw * gain + bias) * gate).flatten(1), (error * gate.abs()).flatten(1)


LAYERS = {
    "conv 45": lambda: Conv(45, 4, True),
    "conv 1100 with bias": lambda: Conv(1100, 3, False),
    "delta odd": lambda: Delta([0, 0, 1, 1], 10, 13),
    "delta tiled": lambda: Delta([0, 1, 0, 1], 24, 72),
    "delta 128": lambda: Delta([0, 0], 128, 128),
}


@pytest.fixture(params=LAYERS)
def layer(request, ops):
    return LAYERS[request.param]()


def new_state(ops, layer):
    return ops.new_table(SLOTS, torch.Size(layer.state_shape).numel()).fill_(NAN).view(-1, *layer.state_shape)


def step(ops, layer, state, chunks, padding=0):
    """Each chunk is its rows, the slot that it reads, and the slots that it writes by row."""
    spans = [range(len(rows)) for rows, _, _ in chunks]
    reads = [read for _, read, _ in chunks] + [-1] * padding
    writes = [own.get(row, -1) for rows, _, own in chunks for row in range(len(rows))] + [-1] * padding
    batch = batch_of(spans, [[0]] * len(spans), 1024, padding)
    x = torch.cat([*(rows for rows, _, _ in chunks), torch.full((padding, layer.width), NAN)])
    out = layer.run(ops, strided(x), state, replace(batch, states=StateSlots(ints(reads), ints(writes))))
    *results, rest = out.split([*map(len, spans), padding])
    assert not rest.any()
    return results


def test_sequences_go_on_from_any_row(ops, layer):
    state, (first, second) = new_state(ops, layer), torch.randn(2, 40, layer.width)
    branch = torch.cat([first[:2], second[:3]])
    steps = [
        [(first, 0, 35, -1, {1: 3, 33: 4, 34: 0}), (second, 0, 1, -1, {0: 7})],
        [(second, 1, 2, 7, {0: 1}), (first, 35, 36, 0, {0: 11}), (branch, 2, 3, 3, {})],
        [(first, 34, 36, 4, {}), (branch, 2, 5, 3, {}), (first, 2, 4, 3, {}), (second, 2, 3, 1, {})],
        [(first, 36, 38, 11, {}), (first, 35, 37, 0, {})],  # no step has harmed a slot that it did not write
    ]
    for padding, chunks in enumerate(steps):
        given = [(x[start:end], read, writes) for x, start, end, read, writes in chunks]
        for (x, start, end, *_), found in zip(chunks, step(ops, layer, state, given, padding), strict=True):
            assert_within(found, *(whole[start:] for whole in layer.expected(x[:end])))


def test_a_sequence_of_nan_harms_no_other(ops, layer):
    x, state = torch.randn(3, layer.width), new_state(ops, layer)
    bad = x * NAN, -1, {}
    assert_within(step(ops, layer, state, [bad, (x, -1, {}), bad])[1], *layer.expected(x))


def test_results_do_not_depend_on_chunks_company_or_threads(ops, twin, layer):
    x, other = torch.randn(2, 30, layer.width)
    (whole,) = step(twin, layer, new_state(twin, layer), [(x, -1, {})])
    state = new_state(ops, layer)
    for slot, (start, end) in enumerate(pairwise([0, 1, 2, 9, 10, 30])):
        chunks = [(other[:3], -1, {})] * slot + [(x[start:end], slot - 1, {end - start - 1: slot})]
        assert_same(step(ops, layer, state, chunks, padding=slot)[-1], whole[start:end])


@pytest.mark.parametrize("factors", [1, 45])
def test_mul(ops, factors):
    x, y = torch.randn(7, 45), 8 * torch.randn(7, factors)
    assert_same(ops.mul(strided(x), strided(y)), x * y)
    expected = x * y.double().sigmoid()
    assert_within(ops.mul(strided(x), strided(y), sigmoid=True), expected, 7 * ROUNDING * expected.abs())


def test_take_columns(ops):
    x, index = torch.randn(7, 45), ints([44, 0, 3, 3, 17])
    assert_same(ops.take_columns(strided(x), index), x[:, index])
