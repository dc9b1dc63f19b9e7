import pytest
import torch

from jumar.ops.operators import Operators
from jumar.ops.types import CacheSpec
from tests.support.ops import (
    NAN,
    ROUNDING,
    assert_same,
    assert_within,
    batch_of,
    contents,
    ints,
    poisoned_cache,
    random_norm,
    shuffled_tables,
    strided,
    write_unrotated,
)

BLOCK_SIZES = [1, 5, 8, 16, 128]
SPANS = [range(3, 4), range(70), range(14, 19)]


@pytest.mark.parametrize("block_size", BLOCK_SIZES)
def test_blocks_are_filled_read_and_cleared_one_by_one(ops, dtype, block_size):
    cache = ops.new_cache(CacheSpec(2, 6, 19), 7, block_size, dtype)
    expected = torch.zeros(7, block_size, 2, 25, dtype=dtype, device="cpu")
    assert_same(contents(ops, cache), expected)
    for block in (6, 0, 3, 2):
        ops.fill_block(cache, block, block + 0.5)
        expected[block] = block + 0.5
    assert_same(ops.read_blocks(cache, [6, 5, 4, 3, 2, 1, 0]), expected.flip(0))
    ops.clear_cache(cache)
    assert not contents(ops, cache).any()


def test_a_cache_takes_the_bytes_that_it_declares(ops, dtype):
    spec = CacheSpec(3, 10, 21)
    taken = sum(part.nbytes for part in ops.new_cache(spec, 32, 16, dtype).data)
    assert 0 <= taken - 512 * ops.cache_bytes_per_token(spec, dtype) <= ops.cache_bytes_per_token(spec, dtype)


@pytest.mark.parametrize("block_size", BLOCK_SIZES)
@pytest.mark.parametrize("spec", [CacheSpec(1, 1, 1), CacheSpec(3, 10, 33), CacheSpec(2, 48, 16)], ids=str)
def test_rows_reach_their_slots_and_no_others(ops, reference, dtype, block_size, spec):
    tables, num_blocks = shuffled_tables([span.stop for span in SPANS], block_size)
    batch = batch_of(SPANS, tables, block_size, padding=3)
    keys, values = (torch.randn(79, spec.num_kv_heads * width) for width in (spec.head_dim, spec.v_head_dim))
    seen = []
    for operators in (ops, reference):
        cache = poisoned_cache(operators, spec, num_blocks, block_size, dtype)
        write_unrotated(operators, cache, batch, strided(keys), strided(values))
        seen.append(contents(operators, cache))
    assert_same(*seen)
    assert seen[0].isfinite().all(-1).sum() == 76 * spec.num_kv_heads


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_cache_rounds_as_torch_does(ops, dtype):
    """Every 16-bit value, the tie above it, and the floats next to both: subnormals and overflow included.

    Where torch's fp16 would overflow, the cache saturates.
    """
    exact = torch.arange(2**15).short().view(dtype).double()
    past_the_largest = 2 * exact[exact.isfinite()][-1] - exact[exact.isfinite()][-2]
    ties = (exact + exact.roll(-1).nan_to_num(NAN, posinf=past_the_largest.item())) / 2
    centres = torch.cat([exact, ties]).float().view(torch.int32)
    others = torch.randint(2**31, (2**16,)).int()
    others[:3] = ints([0x7F7FFFFF, 0x7F800001, 0x7FFFFFFF])  # the largest float, and the outermost NaNs
    magnitudes = torch.cat([centres - 1, centres, centres + 1, others]).view(torch.float32)
    values = torch.cat([magnitudes, -magnitudes]).view(-1, 256)

    cache = ops.new_cache(CacheSpec(1, 256, 256), 1, len(values), dtype)
    write_unrotated(ops, cache, batch_of([range(len(values))], [[0]], len(values)), values, values)
    for stored in contents(ops, cache).view(len(values), -1).chunk(2, -1):
        assert_same(
            stored, (values.clamp(-65504, 65504) if dtype == torch.float16 else values).to(dtype).cpu()
        )


def rotation_inputs(spec, group, pairs, normed, rows):
    widths = [spec.num_kv_heads * width for width in (group * spec.head_dim, spec.head_dim, spec.v_head_dim)]
    turns = torch.rand(rows, pairs) * 7
    norms = (random_norm(spec.head_dim, bias) if normed else None for bias in (False, True))
    return *torch.randn(rows, sum(widths)).split(widths, 1), torch.cat([turns.cos(), turns.sin()], 1), *norms


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(
    ("width", "pairs", "group"), [(2, 1, 1), (7, 3, 2), (18, 9, 3), (40, 4, 1), (64, 32, 7), (128, 64, 2)]
)
def test_rotate_and_cache(ops, reference, normed, width, pairs, group):
    spec, (tables, num_blocks) = CacheSpec(2, width, 9), shuffled_tables([span.stop for span in SPANS], 5)
    batch, inputs = batch_of(SPANS, tables, 5, padding=2), rotation_inputs(spec, group, pairs, normed, 78)
    for tensor in inputs[:4]:
        tensor[76:] = NAN
    results = []
    for operators in (ops, reference):
        cache = operators.new_cache(spec, num_blocks, 5, torch.float32)
        results.append((operators.rotate_and_cache(*inputs, cache, batch)[:76], contents(operators, cache)))
    # On each side, a rotation adds three roundings to the error of the norm, and mixes two values of a head.
    roundings = 6 + normed * (width**0.5 + 12)
    for actual, expected in zip(*results, strict=True):
        assert_within(actual, expected, roundings * ROUNDING * 2 * expected.abs().max())


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("width", "pairs"), [(7, 3), (40, 4), (64, 32)])
def test_rotate_query(ops, normed, width, pairs):
    spec = CacheSpec(1, width, 9)
    query, _, _, angles, norm, _ = inputs = rotation_inputs(spec, 3, pairs, normed, 70)
    cache, batch = ops.new_cache(spec, 1, 70, torch.float32), batch_of([range(70)], [[0]], 70)
    expected = ops.rotate_and_cache(*inputs, cache, batch)
    assert_within(ops.rotate_query(query, angles, norm, width), expected, 8 * ROUNDING * expected.abs().max())


def test_rotated_rows_do_not_depend_on_their_batch(ops, twin, dtype):
    spec, tables = CacheSpec(2, 22, 9), [list(range(14))]
    *rows, query_norm, key_norm = rotation_inputs(spec, 3, 11, True, 70)
    together, alone = (operators.new_cache(spec, 14, 5, dtype) for operators in (ops, twin))
    queries = ops.rotate_and_cache(*rows, query_norm, key_norm, together, batch_of([range(70)], tables, 5))
    for row in range(70):
        own, batch = (tensor[row : row + 1] for tensor in rows), batch_of([range(row, row + 1)], tables, 5)
        assert_same(twin.rotate_and_cache(*own, query_norm, key_norm, alone, batch)[0], queries[row])
    assert_same(contents(ops, together), contents(twin, alone))


def test_the_reference_rotation_is_a_complex_product():
    reference, spec = Operators(torch.device("cpu")), CacheSpec(1, 10, 3)
    query, key, value, angles, *norms = rotation_inputs(spec, 1, 4, False, 6)
    cache, batch = reference.new_cache(spec, 1, 6, torch.float32), batch_of([range(6)], [[0]], 6)

    def rotated(x):
        turned = torch.complex(x[:, :4], x[:, 4:8]) * torch.complex(*angles.chunk(2, 1))
        return torch.cat([turned.real, turned.imag, x[:, 8:]], 1)

    actual = reference.rotate_and_cache(query, key, value, angles, *norms, cache, batch)
    torch.testing.assert_close(actual, rotated(query))
    torch.testing.assert_close(contents(reference, cache).view(6, 13), torch.cat([rotated(key), value], 1))
