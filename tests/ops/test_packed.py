"""Products and lookups with packed matrices. A back end may round inputs to 16 bits, with a scale for each row."""

import pytest
import torch

from jumar.ops.packed import MixedMatrix, Plane, code_values, dequantize
from jumar.ops.types import ExpertWeights
from jumar.quantization.packed import random_rows
from tests.support.ops import (
    EXPERTS,
    NAN,
    ROUNDING,
    assert_same,
    assert_within,
    ints,
    random_routing,
    strided,
)
from tests.support.packed import PACKING_NAMES, packings, random_packed

every_packing = pytest.mark.parametrize("name", PACKING_NAMES)
# Half a chunk of 32 over, less than a slab of 256, blocks cut in two, and several blocks of depth.
DEPTHS = [48, 96, 384, 4352]
LEVELS = 32639
COLUMNS = 83


def whole_levels(rows, depth):
    """Inputs that do not round: each row reaches the largest level, and has its own power of two."""
    levels = torch.randint(-LEVELS, LEVELS + 1, (rows, depth)).float()
    levels[:, 5] = LEVELS * (torch.randint(2, (rows,)) * 2 - 1)
    return levels * 2.0 ** torch.randint(-17, -12, (rows, 1))


def rounding_error(x, weight, bias=0):
    """Codes and offsets may be summed apart, and either may be twice as large as the largest weight."""
    largest = 4 * weight.abs().amax(-1).double()
    return (x.shape[-1] ** 0.5 + 4) * ROUNDING * (x.abs().sum(-1, keepdim=True) * largest + abs(bias))


def plain(ops, name, depth, columns=COLUMNS):
    stack, weights = random_packed(ops, packings(depth)[name], columns, depth)
    return ops.finish_matrix(stack.expert(0)), weights[0]


@pytest.mark.parametrize("depth", DEPTHS)
@every_packing
def test_packed_product(ops, name, depth):
    (matrix, weight), bias = plain(ops, name, depth), torch.randn(COLUMNS)
    for rows in (1, 5, 29):
        x = whole_levels(rows, depth)
        expected = x.double() @ weight.double().T + bias
        assert_within(ops.linear(strided(x), matrix, bias), expected, rounding_error(x, weight, bias))


@every_packing
def test_the_neighbours_of_an_outlier_are_not_lost(ops, name):
    (matrix, weight), x = plain(ops, name, 512), torch.randn(7, 512)
    x[::2, 70], x[1] = 500, 0  # in steps of 500 / 127, most inputs would be zeros
    bound = x.abs().amax(-1, keepdim=True) / LEVELS / 2 * weight.abs().sum(-1) + rounding_error(x, weight)
    assert_within(ops.linear(x, matrix), x.double() @ weight.double().T, bound)


@every_packing
def test_the_largest_sums_do_not_overflow(ops, name):
    packing = packings(256)[name]
    values = code_values(packing).nan_to_num()
    with torch.device("cpu"):
        codes = torch.stack([values.argmin(), values.argmax()] * 2).byte().unsqueeze(1).repeat(1, 256)
        rows = random_rows(packing, 4, 256)._replace(planes=(Plane(codes, 8),))
        if packing.scale_dtype == "int8":
            rows.scales[:2], rows.scales[2:] = -128, 127
        weight = dequantize(packing, rows).to(ops.device)
    matrix = ops.new_packed(packing, 4, 256)
    ops.write_packed(matrix, 0, rows)
    for count in (1, 4):
        x = torch.tensor([[1.0], [-1.0]]).repeat(count, 256)
        bound = rounding_error(x, weight.flatten())
        assert_within(ops.linear(x, matrix), x.double() @ weight.double().T, bound)


@pytest.mark.parametrize("depth", [96, 4352])
@every_packing
def test_a_rows_bits_do_not_depend_on_its_batch(ops, twin, name, depth):
    (matrix, _), x, bias = plain(ops, name, depth), torch.randn(150, depth) ** 5, torch.randn(COLUMNS)
    whole = ops.linear(x, matrix, bias)
    for rows in range(1, 15):
        assert_same(twin.linear(x[rows : 2 * rows], matrix, bias), whole[rows : 2 * rows])


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q4_0", "Q8_0", "FP8-row"])
@pytest.mark.parametrize("value", [NAN, torch.inf])
def test_an_input_that_is_not_finite_spoils_its_row_alone(ops, name, value):
    matrix, x = plain(ops, name, 256)[0], torch.randn(3, 256)
    x[1, 200] = value
    assert ops.linear(x, matrix).isfinite().sum(-1).tolist() == [COLUMNS, 0, COLUMNS]


@pytest.mark.parametrize("depth", DEPTHS[:3])
@every_packing
def test_packed_embed(ops, name, depth):
    stack, (weight,) = random_packed(ops, packings(depth)[name], COLUMNS, depth)
    rows = ops.embed(ints([99, 100 + COLUMNS, *range(100, 100 + COLUMNS)]), stack.expert(0), first_id=100)
    assert not rows[:2].any()
    assert_within(rows[2:], weight, 8 * ROUNDING * weight.abs().max())


@pytest.mark.parametrize(
    ("name", "runs"),
    [
        *(("Q4_0", [16]), ("Q5_0", [16, 1]), ("Q4_K", [32]), ("Q5_K", [32, 32]), ("Q6_K", [64, 32])),
        *(("Q2_K", [32]), ("Q3_K", [32, 32]), ("Q8_0", [1]), ("Q6_K", [4, 2])),
    ],
    ids=str,
)
def test_planes_are_read_as_files_have_them(ops, name, runs):
    packing = packings(512)[name]
    with torch.device("cpu"):
        rows = random_rows(packing, COLUMNS, 512)
        planes = [  # two blocks a row, with other bytes between them
            Plane(torch.randint(256, (COLUMNS, 2, 32 * bits + 7), dtype=torch.uint8)[..., 3:-4], bits, run)
            for bits, run in zip(packing.planes, runs, strict=True)
        ]
        rows = rows._replace(planes=tuple(planes))
        weight = dequantize(packing, rows).to(ops.device)
    matrix = ops.new_packed(packing, COLUMNS, 512)
    ops.write_packed(matrix, 0, rows)
    assert_within(ops.embed(ints(list(range(COLUMNS))), matrix), weight, 8 * ROUNDING * weight.abs().max())


def stack_of(ops, names, columns, depth):
    """Of `columns` for each name, where None stands for floats."""

    def part(name):
        if name:
            return random_packed(ops, packings(depth)[name], columns, depth, EXPERTS)
        stack, weights = ops.new_matrix(columns, depth, torch.float32, EXPERTS), []
        for index in range(EXPERTS):
            weights.append(torch.randn(columns, depth) / depth**0.5)
            ops.write_matrix(stack.expert(index), 0, weights[-1].cpu())
        return stack, torch.stack(weights)

    parts, weights = zip(*map(part, names), strict=True)
    return MixedMatrix.of(list(parts)) if len(parts) > 1 else parts[0], torch.cat(weights, 1)


@pytest.mark.parametrize("names", [("Q4_K", "Q6_K"), ("Q5_0", None, "Q8_0")], ids=str)
def test_fused_layers_of_different_types(ops, names):
    (stack, weights), x = stack_of(ops, names, 21, 256), whole_levels(9, 256)
    bias = torch.randn(stack.out_features)
    expected = x.double() @ weights[2].double().T + bias
    out = ops.linear(x, ops.finish_matrix(stack.expert(2)), bias)
    assert_within(out, expected, rounding_error(x, weights[2], bias))


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(
    "names",
    [["Q4_K"], ["MXFP4"], ["GPTQ-desc_act"], ["FP8-block"], ["Q4_K", "Q6_K"], [None, "AWQ"]],
    ids=str,
)
def test_packed_experts_are_their_dense_products(ops, names, rows):
    width, inner = 256, 128
    gate_up, down = (
        stack_of(ops, names, 2 * inner // len(names), width)[0],
        stack_of(ops, names[-1:], width, inner)[0],
    )
    stacks = ExpertWeights(gate_up, torch.randn(EXPERTS, 2 * inner), down, torch.randn(EXPERTS, width))
    x, routing, terms = torch.randn(rows, width), random_routing(rows), []
    for index in range(EXPERTS):
        hidden = ops.silu_mul(ops.linear(x, gate_up.expert(index), stacks.gate_up_bias[index]))
        weight = (routing.weights * (routing.experts == index)).sum(-1, keepdim=True)
        terms.append(ops.linear(hidden, down.expert(index), stacks.down_bias[index]).double() * weight)
    terms = torch.stack(terms)
    out = ops.experts(x, routing, ops.finish_experts(stacks))
    assert_within(out, terms.sum(0), 4 * width**0.5 * ROUNDING * terms.abs().sum(0).max())
