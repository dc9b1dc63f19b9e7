import pytest
import torch

from jumar.backends.cpu.operators import CpuOperators
from jumar.ops.operators import Operators
from jumar.ops.types import CacheSpec
from tests.support.ops import (
    MIXED,
    NAN,
    Case,
    assert_same,
    assert_within,
    batch_of,
    contents,
    decodes,
    poisoned_cache,
    shuffled_tables,
    strided,
    write_unrotated,
)

INT8 = torch.int8
# Rotated in blocks of 64, of 32, of 16, and not at all.
WIDTHS = [(128, 128), (96, 70), (48, 16), (10, 33), (1, 1)]


@pytest.fixture
def ops(ops):
    if not isinstance(ops, CpuOperators):
        pytest.skip("only the CPU has an int8 cache")
    return ops


@pytest.mark.parametrize("block_size", [1, 5, 16, 128])
def test_blocks_hold_any_value_exactly(ops, reference, block_size):
    spec, expected = CacheSpec(2, 16, 19), torch.zeros(7, block_size, 2, 35)
    for operators in (ops, reference):
        cache = operators.new_cache(spec, 7, block_size, INT8)
        for block, value in {6: 3.0, 0: -0.875, 3: NAN, 2: 0.1}.items():
            operators.fill_block(cache, block, value)
            expected[block] = value
        assert_same(contents(operators, cache), expected)
        operators.clear_cache(cache)
        assert not contents(operators, cache).any()


def test_a_cache_takes_the_bytes_that_it_declares(ops, reference):
    spec = CacheSpec(3, 64, 64)
    for operators, slots in ((ops, 512), (reference, 513)):
        assert operators.cache_bytes_per_token(spec, INT8) == 3 * (64 + 64 + 8)
        assert sum(part.nbytes for part in operators.new_cache(spec, 32, 16, INT8).data) == slots * 408


@pytest.mark.parametrize("block_size", [5, 16])
@pytest.mark.parametrize("widths", WIDTHS, ids=str)
def test_each_token_is_stored_as_the_reference_stores_it_alone(ops, reference, block_size, widths):
    spec, (tables, num_blocks) = CacheSpec(2, *widths), shuffled_tables([40], block_size)
    keys, values = (torch.randn(42, 2 * width) * torch.logspace(-42, 30, 42)[:, None] for width in widths)
    for rows in (keys, values):
        rows[20], rows[21, 0], rows[22, -1] = 0, NAN, torch.inf
    together, alone = (poisoned_cache(each, spec, num_blocks, block_size, INT8) for each in (ops, reference))
    batch = batch_of([range(40)], tables, block_size, padding=2)
    write_unrotated(ops, together, batch, strided(keys), strided(values))
    for row in range(40):
        batch = batch_of([range(row, row + 1)], tables, block_size)
        write_unrotated(reference, alone, batch, keys[row : row + 1], values[row : row + 1])
    assert_same(contents(ops, together), contents(reference, alone))


@pytest.mark.parametrize(("block_size", "window", "group"), [(16, None, 1), (5, 100, 3), (128, None, 7)])
@pytest.mark.parametrize("widths", WIDTHS, ids=str)
def test_attention(ops, reference, widths, block_size, window, group):
    spans = [*MIXED, *(range(count, 2 * count) for count in range(1, 14))]
    case = Case([span.stop for span in spans], CacheSpec(2, *widths, window), group, block_size, INT8)
    asking = dict(enumerate(spans))
    actual, expected = (case.attend(each, case.cache(each), asking, padding=2) for each in (ops, reference))
    assert_within(actual, expected, case.bound())


@pytest.mark.parametrize(("block_size", "window"), [(16, None), (5, 270)])
def test_rows_do_not_depend_on_their_batch(ops, twin, block_size, window):
    case = Case([600, 40], CacheSpec(2, 32, 70, window), 3, block_size, INT8)
    whole, cache = case.attend(twin, case.cache(twin), {0: range(600)}), case.cache(ops)
    for span in [*decodes(1, 17, 256, 257, 600), *(range(251, 251 + count) for count in (2, 3, 7, 50))]:
        expected = whole[span.start : span.stop]
        assert_same(case.attend(ops, cache, {0: span}), expected)
        assert_same(case.attend(ops, cache, {1: range(40), 0: span}, padding=1)[40:-1], expected)


@pytest.mark.parametrize("fault", [NAN, torch.inf])
@pytest.mark.parametrize("part", ["keys", "values"])
def test_a_non_finite_value_reaches_the_rows_that_see_it_and_no_other_sequence(ops, part, fault):
    case = Case([300, 20], CacheSpec(1, 16, 16), block_size=5, dtype=INT8)
    getattr(case, part)[0][100, 3] = fault
    out = case.attend(ops, case.cache(ops), {0: range(100, 300), 1: range(20)})
    assert out[:200].isnan().all()
    assert out[200:].isfinite().all()


@pytest.mark.parametrize("width", [48, 96, 128])
def test_the_reference_stays_near_fp32_despite_an_outlier_channel(width):
    """Unrotated, this channel would make a key's step 0.5. Over a block of 16 or more, it is at most 0.16."""
    reference, case = Operators(torch.device("cpu")), Case([200], CacheSpec(1, width, width))
    case.keys[0][:, 5] += 64
    exact = case.attend(reference, case.cache(reference), {0: range(200)})
    case.dtype = INT8
    error = case.attend(reference, case.cache(reference), {0: range(200)}) - exact
    assert error.norm() / exact.norm() < 0.16 / 12**0.5  # the deviation of a rounding, and so of a score
