import pytest
import torch

from jumar.ops.types import DynamicInt8, StaticInt8, WeightInt8
from tests.support.ops import (
    NAN,
    ROUNDING,
    assert_same,
    assert_within,
    ints,
    matrix_of,
    random_levels,
    random_scaling,
    strided,
)

# As (rows, columns, depth): every tile height, both sides of the panel widths, odd depths, and products that
# are cut into row blocks, strips and depth blocks.
SHAPES = [
    *((rows, columns, 19) for rows in range(15) for columns in (1, 15, 16, 17, 33, 65)),
    *((rows, 21, depth) for rows in (1, 7) for depth in (1, 2, 3, 15, 16, 17, 31, 33, 127, 129)),
    *((1, 4099, 9), (13, 4099, 9), (1, 70, 9001), (29, 35, 4097), (97, 37, 2555), (451, 19, 777)),
]


def linear(ops, x, weight, scaling, bias=None):
    return ops.linear(x, matrix_of(ops, weight)._replace(scaling=scaling), bias)


def unscaled(sum_bias, input_offset=0.0):
    return StaticInt8(
        torch.ones(len(sum_bias)), ints(sum_bias), torch.tensor(1.0), torch.tensor(input_offset)
    )


def test_the_worked_example(ops, reference):
    weight = torch.tensor([[10, -20, 30, 40], [-128, 127, 0, 5]], dtype=torch.int8)
    x, bias = torch.tensor([[1.0, -0.53, 0.34375, 9.0]]), torch.tensor([0.5, -0.25])
    scale = torch.tensor([1 / 64, 1 / 128])
    static = StaticInt8(scale / 16, ints([692, -500]), torch.tensor(1 / 16), torch.tensor(-3.0))
    for each in (ops, reference):
        assert linear(each, x, weight, static).tolist() == [[6.037109375, -1.4287109375]]
        assert linear(each, x[:, :2], weight[:, :2], static).tolist() == [[1.017578125, -1.73876953125]]
        second_rank = linear(each, x[:, 2:], weight[:, 2:], static._replace(sum_bias=ints([0, 0])))
        assert second_rank.tolist() == [[5.01953125, 0.31005859375]]
        dynamic = linear(each, x, weight, DynamicInt8(scale, 127.0), bias)
        assert dynamic[0].tolist() == pytest.approx([6.601132, -1.382751], abs=1e-6)
        widened = linear(each, x, weight, WeightInt8(scale[:, None], torch.zeros(2, 1)), bias)
        assert widened[0].tolist() == pytest.approx([6.608008, -1.424297], abs=1e-6)


def test_sums_are_exact(ops):
    """The sum's own bias cancels all but a few units of the last row, which no fp32 sum would keep."""
    for rows, columns, depth in SHAPES:
        x, weight = random_levels(rows, depth).abs().long(), random_levels(columns, depth).abs()
        sums = (x.cpu() @ weight.long().cpu().T).to(x.device)
        sum_bias = 3 - sums[-1] if rows else torch.zeros(columns)
        actual = linear(
            ops, strided(x.float()), weight, unscaled(sum_bias.tolist() if rows else [0] * columns)
        )
        assert torch.equal(actual, (sums + sum_bias).float()), (rows, columns, depth)


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize(("value", "level"), [(-torch.inf, -128), (-128.6, -128), (127.5, 127), (1e30, 127)])
def test_no_product_saturates_at_the_clamps(ops, rows, value, level):
    depth, weights = 40_001, [-128, 127, -127]
    weight = torch.tensor(weights, dtype=torch.int8)[:, None].expand(-1, depth)
    scaling = unscaled([1 - depth * level * each for each in weights])
    assert linear(ops, torch.full((rows, depth), value), weight, scaling).tolist() == [[1, 1, 1]] * rows


def test_ties_round_to_even_after_the_offset(ops):
    x, identity = torch.arange(-140.5, 140)[None], torch.eye(281, dtype=torch.int8)
    expected = [min(127, max(-128, round(value - 3))) for value in x[0].tolist()]
    assert linear(ops, x, identity, unscaled([0] * 281, -3.0)).tolist() == [expected]


@pytest.mark.parametrize("scheme", ["static", "dynamic", "dynamic to 127.5"])
def test_integer_schemes_round_only_when_they_scale(ops, reference, scheme):
    for index, (rows, columns, depth) in enumerate(SHAPES):
        x, weight = strided(torch.randn(rows, depth)), random_levels(columns, depth)
        scaling, bias = random_scaling(scheme, columns, depth), torch.randn(columns) * (index % 2)
        product = linear(reference, x, weight, scaling)
        actual = linear(ops, x, weight, scaling, bias if index % 2 else None)
        assert_within(actual, product + bias, 6 * ROUNDING * (product.abs() + bias.abs()))


@pytest.mark.parametrize("levels", [127.0, 127.5])
def test_a_row_of_zeros_gives_the_bias(ops, reference, levels):
    x, bias = torch.randn(3, 9) * torch.tensor([[1], [0], [1]]), torch.randn(5)
    for each in (ops, reference):
        assert_same(linear(each, x, random_levels(5, 9), DynamicInt8(torch.ones(5), levels), bias)[1], bias)


@pytest.mark.parametrize("grouped", [False, True])
def test_int8_weights_with_float_inputs(ops, reference, grouped):
    """Small integers and powers of two, so that no sum rounds."""
    for rows, columns, depth in SHAPES:
        spans = next((n for n in (17, 7, 5, 3, 2) if depth % n == 0), depth) if grouped else 1
        x, bias = torch.randint(-2, 3, (rows, depth)).float(), torch.randint(-9, 9, (columns,)).float()
        scale, offset = (
            2.0 ** torch.randint(2, (columns, spans)),
            torch.randint(-9, 9, (columns, spans)).float(),
        )
        arguments = strided(x), random_levels(columns, depth), WeightInt8(scale, offset), bias
        assert torch.equal(linear(ops, *arguments), linear(reference, *arguments)), (rows, columns, depth)


@pytest.mark.parametrize("scheme", ["static", "dynamic", "weights"])
def test_rows_do_not_depend_on_their_batch(ops, twin, scheme):
    x, weight, bias = torch.randn(200, 1101), random_levels(83, 1101), torch.randn(83)
    scaling = random_scaling(scheme, 83, 1101)
    matrix, twins_matrix = (matrix_of(each, weight)._replace(scaling=scaling) for each in (ops, twin))
    alone = torch.cat([twin.linear(row, twins_matrix, bias) for row in x.split(1)])
    for rows in (*range(1, 16), 97, 199):
        batch = torch.cat([torch.full((1, 1101), NAN), x[:rows]]) if rows % 2 else x[:rows]
        assert_same(ops.linear(batch, matrix, bias)[-rows:], alone[:rows])


@pytest.mark.parametrize(("scheme", "value"), [("static", NAN), ("dynamic", NAN), ("dynamic", torch.inf)])
def test_quantizing_hides_no_input_that_is_not_finite(ops, reference, scheme, value):
    """A static scheme clamps infinity, as it would the value that overflowed."""
    x, weight, scaling = torch.randn(4, 1101), random_levels(19, 1101), random_scaling(scheme, 19, 1101)
    x[[0, 1, 2], [0, 530, 1100]] = value
    for each in (ops, reference):
        out = linear(each, x, weight, scaling)
        assert not out[:3].isfinite().any() and out[3].isfinite().all()
        assert each.quantize_rows(x.cpu())[1].isfinite().tolist() == [False, False, False, True]


@pytest.mark.parametrize("depth", [1, 6, 37])
def test_a_matrix_can_be_written_in_pieces_of_any_layout(ops, depth):
    weight = random_levels(40, depth).cpu()
    matrix = ops.new_matrix(40, depth, torch.int8)
    ops.write_matrix(matrix, 21, torch.cat([weight[21:, :1], weight[21:]], 1)[:, 1:])
    ops.write_matrix(matrix, 20, torch.cat([weight[20:21, :1], weight[20:21]], 1)[:, 1:])
    ops.write_matrix(matrix, 3, weight[3:20].T.contiguous().T)
    ops.write_matrix(matrix, 0, weight[:3])
    actual = ops.linear(torch.eye(depth), matrix._replace(scaling=unscaled([0] * 40)))
    assert torch.equal(actual.cpu(), weight.T.float())
