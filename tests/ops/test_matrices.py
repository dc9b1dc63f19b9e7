import pytest
import torch

from tests.support.ops import NAN, ROUNDING, assert_same, assert_within, ints, matrix_of, strided

# As (rows, columns, depth): every tile height, both sides of every vector and panel width, and products
# large enough to be cut into row blocks, strips and depth blocks.
SMALL = [
    (rows, columns, 19) for rows in range(1, 16) for columns in (1, 7, 8, 9, 16, 17, 31, 33, 64, 65, 161)
]
SHALLOW = [(rows, 21, depth) for rows in (1, 2, 7) for depth in (1, 2, 3, 4, 5, 15, 16, 17, 127, 128, 129)]
WIDE = [(1, 13_001, 9), (2, 13_001, 9), (5, 4099, 9), (13, 4099, 9), (97, 531, 33)]
DEEP = [
    (1, 70, 9001),
    (7, 19, 9001),
    (29, 35, 4097),
    (96, 21, 512),
    (96, 21, 513),
    (97, 37, 1555),
    (451, 19, 777),
]


def small_integers(*shape):
    return torch.randint(-8, 9, shape).float()


@pytest.mark.parametrize("shapes", [SMALL, SHALLOW, WIDE, DEEP], ids=["small", "shallow", "wide", "deep"])
def test_linear_is_exact_on_integers(ops, reference, dtype, shapes):
    """No sum rounds, so one term dropped or taken twice shows at any depth."""
    for index, (rows, columns, depth) in enumerate(shapes):
        x, weight = strided(small_integers(rows, depth)), small_integers(columns, depth).to(dtype)
        bias = small_integers(columns) if index % 2 else None
        expected = reference.linear(x, matrix_of(reference, weight), bias)
        assert torch.equal(ops.linear(x, matrix_of(ops, weight), bias), expected), (rows, columns, depth)


@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 70, 64), (3, 33, 1031), (100, 50, 1100)])
def test_linear_sums_in_fp32(ops, reference, dtype, rows, columns, depth):
    x, weight, bias = torch.randn(rows, depth), torch.randn(columns, depth).to(dtype), torch.randn(columns)
    inputs = x.to(ops.input_dtype(dtype)).double()
    exact = reference.linear(inputs, matrix_of(reference, weight), bias.double())
    magnitude = x.abs() @ weight.float().abs().T + bias.abs()
    assert_within(ops.linear(x, matrix_of(ops, weight), bias), exact, depth**0.5 * ROUNDING * magnitude)


def test_linear_takes_any_layout(ops, reference):
    weight = small_integers(9, 6)
    layouts = [
        small_integers(6),
        small_integers(0, 6),
        small_integers(2, 5, 6),
        small_integers(2, 5, 6).transpose(0, 1),
        small_integers(6, 8).T,
        small_integers(8, 12)[:, ::2],
        small_integers(1, 6).expand(8, 6),
    ]
    for x in layouts:
        assert torch.equal(
            ops.linear(x, matrix_of(ops, weight)), reference.linear(x, matrix_of(reference, weight))
        )


def test_linear_rows_do_not_depend_on_their_batch(ops, twin, dtype):
    x, weight, bias = torch.randn(200, 1100), torch.randn(83, 1100).to(dtype), torch.randn(83)
    matrix, twins_matrix = matrix_of(ops, weight), matrix_of(twin, weight)
    alone = torch.cat([twin.linear(row, twins_matrix, bias) for row in x.split(1)])
    for rows in (*range(1, 16), 97, 199):
        batch = torch.cat([torch.full((1, 1100), NAN), x[:rows]]) if rows % 2 else x[:rows]
        assert_same(ops.linear(batch, matrix, bias)[-rows:], alone[:rows])


def test_a_matrix_can_be_written_in_pieces_of_any_type(ops, dtype):
    weight = torch.randn(77, 131, device="cpu")
    matrix = ops.new_matrix(77, 131, dtype)
    ops.write_matrix(matrix, 40, strided(weight[40:]).cpu())
    ops.write_matrix(matrix, 0, weight[:1].to(dtype))
    ops.write_matrix(matrix, 19, weight[19:40].T.contiguous().T)
    ops.write_matrix(matrix, 1, weight[1:19].to(dtype).double())
    assert_same(ops.embed(ints(range(77)), matrix).cpu(), weight.to(dtype).float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_weight_widens_exactly(ops, dtype):
    weight = torch.arange(-(2**15), 2**15).short().view(dtype).view(256, 256)
    assert_same(ops.embed(ints(range(256)), matrix_of(ops, weight)), weight.float())


@pytest.mark.parametrize("first_id", [0, 25])
@pytest.mark.parametrize("width", [1, 37, 600])
def test_embed(ops, reference, dtype, first_id, width):
    weight = torch.randn(35, width).to(dtype)
    weight[0] = torch.inf
    ids = torch.tensor([*range(-2, 70), 2**31 - 1, -(2**31)])
    expected = torch.zeros(len(ids), width)
    expected[2 + first_id : 37 + first_id] = weight
    for operators in (ops, reference):
        matrix = matrix_of(operators, weight)
        assert_same(operators.embed(ids.int(), matrix, first_id), expected)
        assert_same(operators.embed(ids.view(2, -1), matrix, first_id), expected.view(2, -1, width))
