import pytest
import torch
import torch.nn.functional as F

from jumar.ops.operators import Operators
from jumar.ops.types import Activation
from tests.support.ops import NAN, ROUNDING, assert_same, assert_within, ints, matrix_of, random_norm, strided

SHAPES = [(1, 1), (2, 3), (3, 4), (3, 7), (5, 8), (4, 9), (2, 16), (3, 17), (70, 577), (4, 8193)]


def assert_normalized(actual, reference, x, norm):
    """Each side rounds a sum of squares, whose error the root halves, and then six single operations."""
    scaled = reference.rms_norm(x, norm._replace(bias=None)).abs()
    magnitude = scaled if norm.bias is None else scaled + norm.bias.abs()
    assert_within(actual, reference.rms_norm(x, norm), (x.shape[-1] ** 0.5 + 12) * ROUNDING * magnitude)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("spread", [0, 1e-3, 1, 1e15])
def test_rms_norm(ops, reference, bias, spread):
    for rows, width in SHAPES:
        x, norm = strided(torch.randn(rows, width) * spread), random_norm(width, bias)
        assert_normalized(ops.rms_norm(x, norm), reference, x, norm)


def test_rms_norm_of_heads(ops, reference):
    x, norm = torch.randn(5, 7, 10)[:, 2:], random_norm(10)
    assert_normalized(ops.rms_norm(x, norm), reference, x, norm)


def test_the_reference_norm_is_torchs():
    x, norm = torch.randn(5, 37) * 1e-2, random_norm(37)
    assert_normalized(F.rms_norm(x, [37], norm.weight, norm.eps), Operators(x.device), x, norm)


@pytest.mark.parametrize("bias", [False, True])
def test_add_rms_norm(ops, reference, bias):
    for rows, width in SHAPES:
        x, residual = strided(torch.randn(rows, width)), torch.randn(rows, 2 * width)[:, width:]
        norm = random_norm(width, bias)
        total = reference.add_rms_norm(x, residual, norm)[1]
        out, sums = ops.add_rms_norm(x, residual, norm)
        assert_same(sums, total)
        assert_normalized(out, reference, total, norm)


@pytest.mark.parametrize(("bias", "adds", "mean"), [(False, False, 0), (True, True, 0), (True, False, 1000)])
def test_layer_norm(ops, bias, adds, mean):
    """The mean's error shifts every value. The rest is as for the RMS norm."""
    for rows, width in SHAPES[1:]:
        x, norm = strided(torch.randn(rows, width) + mean), random_norm(width, bias)
        residual = strided(torch.randn(rows, width)) if adds else None
        total = (x + residual if adds else x).double()
        deviation = (total.var(-1, correction=0, keepdim=True) + norm.eps).sqrt()
        scaled = (total - total.mean(-1, keepdim=True)) / deviation * norm.weight
        expected = scaled + norm.bias if bias else scaled
        shift = total.abs().mean(-1, keepdim=True) / deviation * norm.weight.abs()
        bound = (width**0.5 + 12) * ROUNDING * (shift + scaled.abs() + expected.abs())
        assert_within(ops.layer_norm(x, norm, residual), expected, bound)


@pytest.mark.parametrize("tanh", [False, True])
def test_gelu(ops, reference, tanh):
    sweep = torch.cat([torch.linspace(-20, 20, 40001), torch.tensor([-1e6, 1e6, 1e30, 1e-30])])[None]
    for x in [*(strided(torch.randn(shape) * 4) for shape in SHAPES), sweep]:
        expected, bound = reference.gelu(x.double(), tanh), 10 * ROUNDING * x.abs()
        assert_within(ops.gelu(x, tanh), expected, bound)
    assert ops.gelu(torch.tensor([[NAN]]), tanh).isnan().all()


def test_add_rows(ops):
    for rows, width in SHAPES:
        x, weights = strided(torch.randint(-9, 9, (rows, width)).float()), torch.randint(4, (rows,)) / 2
        index, totals = torch.randint(3, (rows,)).int(), torch.ones(4, width)
        ops.add_rows(totals, index, x, weights)
        assert_same(totals, 1 + ((index == torch.arange(4)[:, None]) * weights) @ x)


def test_silu_mul(ops, reference):
    """Two roundings for the exponential, and one each for the sum, the quotient and the product."""
    inputs = [strided(torch.randn(rows, 2 * width) * 4) for rows, width in SHAPES]
    gates = torch.cat([torch.linspace(-120, 120, 4801), torch.tensor([-1e6, 1e6, 1e30, 1e-30])])
    for x in [*inputs, torch.cat([gates, torch.ones_like(gates)])]:
        exact = reference.silu_mul(x.double())
        assert_within(ops.silu_mul(x), exact, 5 * ROUNDING * exact.abs() + 1e-30)


ACTIVATIONS = [Activation("gelu"), Activation("gelu_tanh"), Activation("clamped_swiglu", 1.702, 7)]


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.function)
def test_act_mul(ops, reference, activation, interleaved):
    """The gate is multiplied by a share of 1, which takes up to ten roundings."""
    activation = activation._replace(interleaved=interleaved)
    sweep = torch.cat([torch.linspace(-20, 20, 4001), torch.tensor([-1e6, 1e6, 1e30, 1e-30])])[None]
    for gate in [*(torch.randn(shape) * 4 for shape in SHAPES), sweep]:
        value = torch.randn_like(gate) * 4
        x = strided(torch.stack([gate, value], 1 + interleaved).flatten(1))
        bound = 10 * ROUNDING * gate.abs() * (value.abs() + 1)
        assert_within(ops.act_mul(x, activation), reference.act_mul(x.double(), activation), bound)
    assert ops.act_mul(torch.tensor([[NAN, 1], [1, NAN]]), activation).isnan().all()


def test_soft_cap(ops):
    sweep = torch.cat([torch.linspace(-400, 400, 40001), torch.tensor([-torch.inf, 1e30, 1e-20])])[None]
    for x in [*(torch.randn(shape) * 20 for shape in SHAPES), sweep]:
        exact = 30 * (x.double() / 30).tanh()
        assert_within(ops.soft_cap(strided(x), 30), exact, 10 * ROUNDING * exact.abs())
    assert ops.soft_cap(torch.tensor([[NAN]]), 30).isnan()


def test_take_rows(ops, reference):
    for rows, width in SHAPES:
        x, index = strided(torch.randn(rows, width)), torch.randint(rows, (2 * rows + 1,))
        for form in (index, index.int(), index.int()[::2]):
            assert_same(ops.take_rows(x, form), reference.take_rows(x, form))


def test_replace_rows(ops, reference):
    for rows, width in SHAPES:
        x, replacements = strided(torch.randn(rows, width)), strided(torch.randn(rows, width))
        chosen = torch.randint(-1, 2, (rows,)).int()
        x[chosen != 0] = replacements[chosen == 0] = NAN
        expected = reference.replace_rows(x, chosen, replacements)
        assert expected.isfinite().all()
        assert_same(ops.replace_rows(x, chosen, replacements), expected)


@pytest.mark.parametrize("axes", [1, 3])
@pytest.mark.parametrize(("rows", "pairs"), [(1, 1), (5, 3), (70, 64)])
def test_rotary_angles(ops, reference, axes, rows, pairs):
    """Both sides round the angle alike. Each then has two roundings for a cosine and two for the scale."""
    frequencies = 1e4 ** -(torch.arange(pairs) / pairs)
    positions = torch.randint(2**20, (axes, rows + 4)).squeeze(0)
    table = frequencies, torch.randint(axes, (pairs,)).int(), 1.3
    for form in (positions.int()[..., :rows], positions[..., ::2]):
        assert_within(
            ops.rotary_angles(form, *table), reference.rotary_angles(form, *table), 8 * ROUNDING * 1.3
        )


def test_the_reference_turns_each_pair_with_its_own_axis():
    positions, frequencies = ints([[1, 2], [30, 40]]), torch.tensor([1, 0.5, 0.25])
    angles = torch.tensor([[30, 0.5, 7.5], [40, 1, 10]])
    actual = Operators(positions.device).rotary_angles(positions, frequencies, ints([1, 0, 1]), 2)
    assert_same(actual, 2 * torch.cat([angles.cos(), angles.sin()], 1))


def layer(ops, x, weight, norm):
    """Every operator here, and the matrices, in a chain."""
    ids, matrix = x[:, 0].nan_to_num().abs().mul(20).int(), matrix_of(ops, weight)
    hidden = ops.replace_rows(ops.embed(ids, matrix), ids % 2, x)
    hidden, _ = ops.add_rms_norm(ops.rms_norm(hidden, norm), x, norm)
    heads = ops.linear(hidden, matrix).unflatten(1, (2, -1))
    angles = ops.rotary_angles(ids, norm.weight, torch.zeros_like(norm.weight).int(), 1.1)
    return torch.cat([ops.take_rows(ops.silu_mul(heads).flatten(1), ints(range(len(x)))), angles], 1)


def test_rows_do_not_depend_on_their_batch(ops, twin):
    x, *parameters = torch.randn(40, 579), torch.randn(1004, 579), random_norm(579, bias=True)
    together = layer(ops, x, *parameters)
    for rows in (slice(0, 1), slice(14, 15), slice(15, 22), slice(39, 40)):
        assert_same(layer(twin, x[rows], *parameters), together[rows])


@pytest.mark.parametrize("live", [0, 1, 7, 19, 20])
def test_live_rows_are_untouched_by_the_others(ops, twin, live):
    x, *parameters = torch.randn(20, 35), torch.randn(68, 35), random_norm(35)
    expected, matrix = layer(twin, x, *parameters), matrix_of(ops, parameters[0])
    unpadded = ops.linear(x[:9], matrix)
    padded = torch.where(torch.arange(20).unsqueeze(1) < live, x, NAN)
    with ops.live_rows(ints([live]), 20):
        assert_same(layer(ops, padded, *parameters)[:live], expected[:live])
        assert_same(ops.linear(x[:9], matrix), unpadded)
        with ops.live_rows(None, 20):
            assert_same(layer(ops, x, *parameters), expected)
    assert_same(layer(ops, x, *parameters), expected)
