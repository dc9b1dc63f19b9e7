"""What the shared operator suite leaves out: 16-bit activations, and the tiles and offsets of large shapes."""

import pytest
import torch

pytest.importorskip("triton")

from jumar.backends.cuda.kernels import rowwise
from jumar.ops.operators import Operators
from jumar.ops.types import MOST_INPUT_LEVELS, CacheSpec, DynamicInt8, KVCache
from tests.support.ops import (
    Case,
    assert_same,
    assert_within,
    batch_of,
    decodes,
    draws_of,
    matrix_of,
    random_levels,
    write_unrotated,
)
from tests.support.triton_interpreter import InterpretingLauncher, interpreted_operators

CPU = torch.device("cpu")


@pytest.fixture
def both():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield interpreted_operators(torch.bfloat16), Operators(CPU, torch.bfloat16)


@pytest.mark.parametrize("spans", [decodes(150), [*decodes(70), range(30, 70)]], ids=["decode", "mixed"])
def test_attention_in_bf16(both, spans):
    """The weights round to bf16, and so does each side's result."""
    case = Case([span.stop for span in spans], CacheSpec(1, 96, 96, 100), dtype=torch.bfloat16)
    case.queries = [queries.bfloat16() for queries in case.queries]
    batch = batch_of(spans, case.tables, case.block_size)
    queries = torch.cat([own[span.start :] for own, span in zip(case.queries, spans, strict=True)])
    cache = case.cache(both[1])
    actual, expected = (ops.attention(queries, cache, batch, case.scale) for ops in both)
    assert_within(actual, expected, 2**-8 * (1 + 2 * expected.abs()))


def test_a_cache_of_more_than_four_billion_values(both):
    """Only the pages that are touched take memory."""
    spec, blocks = CacheSpec(1, 128, 128), 2**21 + 9
    data = torch.empty(blocks * 16 + 1, 1, 128, dtype=torch.bfloat16)
    cache, batch = KVCache((data, data), spec, blocks, 16), batch_of([range(1)], [[blocks - 1]], 16)
    row = torch.randn(1, 128).bfloat16()
    write_unrotated(both[0], cache, batch, row, row)
    assert_same(data[-17], row)
    assert_same(both[0].attention(row, cache, batch, 1.0), row)


@pytest.mark.parametrize("rows", [2, 70])
def test_inputs_of_sixteen_bits_are_two_exact_products(both, rows):
    x, weight = torch.randn(rows, 150), random_levels(40, 150)
    scaling = DynamicInt8(torch.rand(40), float(MOST_INPUT_LEVELS))
    assert_same(*(ops.linear(x, matrix_of(ops, weight)._replace(scaling=scaling)) for ops in both))


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.heavy)])
def test_sampling_16_bit_logits_one_row_a_program(both, dtype):
    draws = draws_of(4, [0, 3, 3, 2], [0, 30, 0, 900], [1, 1, 0.3, 0.5], [0, 0, 0, 0.01])
    logits = (torch.randn(4, 4500) * 2 - torch.tensor([[0], [20], [0], [5]])).to(dtype)
    assert_same(*(ops.sample(logits, draws) for ops in both))


@pytest.mark.parametrize("settings", [{"top_k": 2}, {"top_p": 0.6}], ids=str)
def test_a_cut_below_zero_drops_the_next_bf16_logit(both, settings):
    logits = torch.tensor([0, -1, -1 - 2**-7]).bfloat16().repeat(64, 1)
    assert set(both[0].sample(logits, draws_of(64, 3.0, **settings)).tolist()) == {0, 1}


def test_the_interpreter_refuses_a_stray_address():
    x, out = torch.zeros(2, 8), torch.zeros(2, 4)
    with pytest.raises(IndexError, match="outside the tensors"):
        InterpretingLauncher().launch(rowwise._silu_mul, (1,), x, 8, out, 3, 4, ROWS=4, COLUMNS=4)
