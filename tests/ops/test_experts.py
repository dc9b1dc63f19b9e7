import pytest
import torch
import torch.nn.functional as F

from jumar.ops.types import Activation, DynamicInt8, Routing
from tests.support.ops import (
    EXPERTS,
    INNER,
    NAN,
    ROUNDING,
    WIDTH,
    assert_same,
    assert_within,
    ints,
    random_levels,
    random_routing,
    random_stack,
    stacks_of,
    strided,
)

SCHEMES = [torch.float32, torch.bfloat16, torch.float16, "static", "dynamic", "weights"]


def random_experts(scheme, biased=True):
    return random_stack(scheme, 2 * INNER, WIDTH, biased), random_stack(scheme, WIDTH, INNER, biased)


def expert_by_expert(ops, x, routing, stacks):
    """The weighted sum of dense products, which have tests of their own, and the sum of its terms' magnitudes."""
    terms = []
    for index in range(len(stacks.down.data)):
        biases = [None if bias is None else bias[index] for bias in (stacks.gate_up_bias, stacks.down_bias)]
        inner = ops.act_mul(ops.linear(x, stacks.gate_up.expert(index), biases[0]), stacks.activation)
        weight = (routing.weights * (routing.experts == stacks.first + index)).sum(-1, keepdim=True)
        terms.append(ops.linear(inner, stacks.down.expert(index), biases[1]).double() * weight)
    return torch.stack(terms).sum(0), torch.stack(terms).abs().sum(0)


def reordering_error(reference, x, routing, stacks):
    """How far two orders of the sums may lie apart: each product's own bound, carried through to the result."""

    def product(rows, matrices, biases, index):
        """Its result, its error, and its weights' magnitudes."""
        weight = reference.linear(torch.eye(rows.shape[1]), matrices.expert(index))
        bias = torch.zeros(()) if biases is None else biases[index]
        error = 2 * (len(weight) + 1) ** 0.5 * ROUNDING * (rows.abs() @ weight.abs() + bias.abs())
        return rows @ weight + bias, error, weight.abs()

    total = 0
    for index in range(len(stacks.down.data)):
        both, error, _ = product(x, stacks.gate_up, stacks.gate_up_bias, index)
        (gate, value), (gate_error, value_error) = both.chunk(2, -1), error.chunk(2, -1)
        carried = (
            1.1 * gate_error * value.abs() + F.silu(gate).abs() * value_error
        )  # silu's slope is under 1.1
        _, error, weight = product(F.silu(gate) * value, stacks.down, stacks.down_bias, index)
        share = (routing.weights * (routing.experts == stacks.first + index)).sum(-1, keepdim=True)
        total += share * (error + carried @ weight)
    return total


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(("experts", "chosen"), [(1, 1), (5, 5), (8, 2), (33, 1), (128, 8)])
def test_route(ops, reference, experts, chosen, renormalize):
    logits = strided(3 * torch.randn(70, experts) + 100 * torch.randn(70, 1))
    actual, expected = (each.route(logits, chosen, renormalize) for each in (ops, reference))
    assert torch.equal(actual.experts, expected.experts)
    # A rounding of the exponent, which is at most 30, and one for each term of the sum; on both sides.
    assert_within(actual.weights, expected.weights, 2 * (30 + experts) * ROUNDING * expected.weights)


def test_scale_routing(ops):
    routing, scales = random_routing(70), torch.randn(EXPERTS)
    scaled = ops.scale_routing(routing, scales)
    assert_same(scaled.weights, routing.weights * scales[routing.experts])
    assert_same(scaled.experts, routing.experts)


@pytest.mark.parametrize("activation", [Activation("gelu_tanh"), Activation("clamped_swiglu", 1.7, 2, True)])
def test_experts_with_another_activation(ops, activation):
    """Integer products have one result whatever the order of their sums."""
    stacks = stacks_of(ops, random_experts("dynamic"))._replace(activation=activation)
    x, routing = torch.randn(9, WIDTH), random_routing(9)
    expected, magnitude = expert_by_expert(ops, x, routing, stacks)
    assert_within(ops.experts(x, routing, stacks), expected, 4 * ROUNDING * magnitude)


def test_route_chooses_different_and_real_experts_whatever_the_logits(ops):
    logits = torch.tensor([NAN, torch.inf, -torch.inf, 0, 1])[torch.randint(5, (300, 7))]
    logits[:3] = torch.tensor([[NAN], [-torch.inf], [0]])
    for chosen in ops.route(logits, 3, True).experts.tolist():
        assert len(set(chosen) & set(range(7))) == 3


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_experts(subject, ops, reference, scheme, biased):
    # Without repeatable bits, the two products may sum floats in another order than `linear` does.
    reordered = subject[1] is None and scheme not in ("static", "dynamic")
    experts = random_experts(scheme, biased)
    for each in (ops, reference):
        for held in (range(EXPERTS), range(2, 4), range(5, 6)):
            stacks = stacks_of(each, experts, held)
            # The last routing leaves the first, a middle and the last expert without a row.
            for routing in (*map(random_routing, (0, 1, 7, 230)), random_routing(40, 2, [1, 3, 4])):
                x = strided(torch.randn(len(routing.experts), WIDTH))
                expected, magnitude = expert_by_expert(each, x, routing, stacks)
                bound = 4 * ROUNDING * magnitude
                if reordered and each is ops:
                    bound += reordering_error(reference, x, routing, stacks_of(reference, experts, held))
                assert_within(each.experts(x, routing, stacks), expected, bound)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_an_expert_that_a_row_did_not_choose_cannot_reach_it(ops, reference, scheme):
    experts, x, routing = random_experts(scheme), torch.randn(20, WIDTH), random_routing(20, 2, [0, 1, 3, 5])
    routing.experts[0, 0] = 2
    expected = [each.experts(x, routing, stacks_of(each, experts)) for each in (ops, reference)]
    for weight, scaling, bias in (stack[index] for stack in experts for index in (2, 4)):
        (scaling.scale if scaling else weight).fill_(NAN)
        bias.fill_(NAN)
    for each, clean in zip((ops, reference), expected, strict=True):
        actual = each.experts(x, routing, stacks_of(each, experts))
        assert actual[0].isnan().all()
        assert_same(actual[1:], clean[1:])


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_rows_depend_neither_on_their_batch_nor_on_padding(ops, twin, scheme):
    def mixture(each, rows, stacks):
        return each.experts(rows, each.route(rows[:, :EXPERTS], 3, True), stacks)

    experts, x = random_experts(scheme), torch.randn(150, WIDTH)
    stacks, twins_stacks = (stacks_of(each, experts, range(1, 5)) for each in (ops, twin))
    alone = torch.cat([mixture(twin, row, twins_stacks) for row in x.split(1)])
    for rows in (1, 2, 5, 13, 150):
        padded = torch.cat([x[:rows], torch.full((9, WIDTH), NAN)])
        assert_same(mixture(ops, padded, stacks)[:rows], alone[:rows])
        with ops.live_rows(ints([rows]), len(padded)):
            assert_same(mixture(ops, padded, stacks)[:rows], alone[:rows])


@pytest.mark.parametrize("width", [1, 16, 37])
def test_scale(ops, reference, width):
    x = strided(torch.randn(5, width))
    for factor in (0.22, 12.0, 1 / 6, 0.0):
        assert_same(ops.scale(x, factor), reference.scale(x, factor))


@pytest.mark.parametrize(("levels", "rotated"), [(127.0, True), (3000.0, False)], ids=["rotated", "wide"])
def test_experts_converted_to_int8(ops, twin, reference, levels, rotated):
    def stack(columns, depth):
        scales = torch.rand(EXPERTS, columns) * depth**-0.5 / 64
        return [(random_levels(columns, depth), DynamicInt8(each, levels, rotated), None) for each in scales]

    experts, x, routing = (stack(128, 192), stack(192, 64)), torch.randn(40, 192), random_routing(40)
    x[7, 100] = NAN
    actual = ops.experts(x, routing, stacks_of(ops, experts))
    assert actual.isnan().any(1).tolist() == [row == 7 for row in range(40)]
    alone = stacks_of(twin, experts)
    for row in (0, 20, 39):
        own = Routing(*(part[row : row + 1] for part in routing))
        assert_same(twin.experts(x[row : row + 1], own, alone), actual[row : row + 1])
    # The activation's last bits may tip an input of the second product over a tie, and that row then differs.
    expected = reference.experts(x, routing, stacks_of(reference, experts))
    errors = (actual - expected).abs().amax(1) / expected.abs().amax(1)
    assert (errors < 1e-5).sum() >= 30 and (errors < 2 / levels).sum() == 39
