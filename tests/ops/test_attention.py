import pytest
import torch
import torch.nn.functional as F

from jumar.ops.operators import Operators
from jumar.ops.types import CacheSpec
from tests.support.ops import (
    MIXED,
    NAN,
    ROUNDING,
    Case,
    assert_same,
    assert_within,
    decodes,
    ints,
)

BATCHES = {
    "prefill": [range(530)],
    "chunk": [range(200, 300)],
    "one decode": decodes(1030),
    "decodes": decodes(1, 2, 7, 8, 9, 15, 16, 17, 255, 256, 257, 512, 513),
    "every height": [range(count, 2 * count) for count in range(1, 16)],
    "few rows across a cut": [range(254, 259)],
}


def weight_rounding(case, inputs):
    """Weights that are each off by a share move their mean by at most that share of half the values' range."""
    share = 0 if inputs == torch.float32 else torch.finfo(inputs).eps / 2
    return share / (1 - share) * torch.cat(case.values).abs().max()


def check(ops, reference, spans, spec, **settings):
    case, asking = Case([span.stop for span in spans], spec, **settings), dict(enumerate(spans))
    inputs = ops.input_dtype(case.dtype)
    if (
        inputs != torch.float32
    ):  # queries that survive rounding once scaled leave only the weights' to allow for
        case.queries = [(query * case.scale).to(inputs).float() / case.scale for query in case.queries]
    actual, expected = (case.attend(each, case.cache(each), asking, padding=2) for each in (ops, reference))
    assert_within(actual, expected, case.bound() + weight_rounding(case, inputs))
    assert not actual[-2:].any()


@pytest.mark.parametrize("group", [1, 3])
@pytest.mark.parametrize("name", BATCHES)
def test_batches(ops, reference, name, group):
    check(ops, reference, BATCHES[name], CacheSpec(2, 12, 20), group=group)


@pytest.mark.parametrize("block_size", [1, 5, 8, 16, 128])
def test_block_sizes(ops, reference, dtype, block_size):
    check(ops, reference, MIXED, CacheSpec(2, 10, 10), block_size=block_size, dtype=dtype)


@pytest.mark.parametrize(
    "widths", [(1, 1), (3, 17), (17, 3), (64, 64), (128, 128), (192, 81), (24, 259)], ids=str
)
def test_widths(ops, reference, dtype, widths):
    check(
        ops, reference, [*decodes(270), range(5, 7), range(20)], CacheSpec(2, *widths), group=1, dtype=dtype
    )


@pytest.mark.parametrize("group", [2, 5, 7, 16, 48, 49, 131])
def test_groups(ops, reference, group):
    check(ops, reference, MIXED, CacheSpec(1, 6, 6), group=group)
    check(ops, reference, decodes(600), CacheSpec(1, 6, 6), group=group)


@pytest.mark.parametrize("window", [1, 2, 9, 100, 256, 300, 2**40])
def test_windows(ops, reference, window):
    for spans in (MIXED, decodes(700), [range(510, 515)], [range(380)]):
        check(ops, reference, spans, CacheSpec(1, 8, 8, window), block_size=5)


@pytest.mark.parametrize(("block_size", "window"), [(16, 1), (16, 40), (5, 40), (128, 300)])
def test_blocks_before_the_window_may_hold_anything(ops, reference, dtype, block_size, window):
    case = Case([700], CacheSpec(2, 9, 8, window), block_size=block_size, dtype=dtype)
    for each in (ops, reference):
        cache, edge = (
            case.cache(each),
            3 * block_size + window - 1,
        )  # the first position that has passed three
        for span in (range(edge - 1, edge + 9), range(edge, edge + 1), range(690, 700), range(699, 700)):
            expected = case.attend(each, case.cache(each), {0: span})
            for block in case.tables[0][: (span.start + 1 - window) // block_size]:
                each.fill_block(cache, block, NAN)
            assert_same(case.attend(each, cache, {0: span}), expected)


OPTIONS = {"cap": {"soft_cap": 3.0}, "sinks": {"sinks": True}, "both": {"soft_cap": 3.0, "sinks": True}}


@pytest.mark.parametrize("name", OPTIONS)
def test_soft_cap_and_sinks(ops, reference, dtype, name):
    settings = {"group": 3, "dtype": dtype, "spread": 4} | OPTIONS[name]
    check(ops, reference, [*decodes(1, 257), range(250, 262)], CacheSpec(2, 10, 6, 100), **settings)
    check(ops, reference, decodes(600), CacheSpec(2, 10, 6), **settings)


@pytest.mark.parametrize(("window", "reach"), [(None, None), (1, None), (None, 0), (40, 20), (300, 128)])
def test_both_ways(ops, reference, dtype, window, reach):
    spans = [range(1), range(7), range(70), *([] if window == 40 else [range(530)])]
    check(ops, reference, spans, CacheSpec(2, 12, 20, window), dtype=dtype, causal=False, reach=reach)


def test_whole_sequences_that_attend_both_ways_do_not_depend_on_their_batch(ops, twin, dtype):
    case = Case([270, 40], CacheSpec(1, 20, 20, 100), 1, dtype=dtype, causal=False, reach=30)
    alone = case.attend(twin, case.cache(twin), {0: range(270)})
    assert_same(case.attend(ops, case.cache(ops), {1: range(40), 0: range(270)}, padding=1)[40:-1], alone)


def test_a_sink_far_above_or_below_the_scores(ops):
    case = Case([30], CacheSpec(1, 4, 4))
    plain = case.attend(ops, case.cache(ops), {0: range(30)})
    case.sinks = torch.tensor([-1e4, 1e4])
    expected = plain * torch.tensor([1.0] * 4 + [0.0] * 4)
    assert_within(case.attend(ops, case.cache(ops), {0: range(30)}), expected, case.bound())


@pytest.mark.parametrize(("widths", "group"), [((14, 10), 3), ((40, 32), 20), ((576, 512), 2)], ids=str)
def test_latent(ops, reference, widths, group):
    check(ops, reference, [*decodes(1, 140), range(30, 52)], CacheSpec(1, *widths, latent=True), group=group)


def test_scores_beyond_the_range_of_the_exponential(ops, reference):
    check(ops, reference, MIXED, CacheSpec(2, 4, 8), spread=100)


@pytest.mark.parametrize("window", [None, 1, 70, 300])
def test_each_visible_position_counts_once(ops, window):
    """With equal scores, values of small integers sum exactly, so the result is their mean."""
    case = Case([600], CacheSpec(1, 4, 4, window), group=1, block_size=5, spread=0)
    case.values = [torch.randint(1, 100, (600, 4)).float()]
    means = torch.stack([case.values[0][: end + 1][-(window or 600) :].mean(0) for end in range(600)])
    assert_within(case.attend(ops, case.cache(ops), {0: range(600)}), means, 2 * ROUNDING * means)


@pytest.mark.parametrize(
    ("block_size", "window", "options"),
    [(16, None, {}), (5, None, {}), (16, 270, {}), (5, 11, {}), (5, 270, OPTIONS["both"])],
)
def test_rows_do_not_depend_on_their_batch(ops, twin, dtype, block_size, window, options):
    case = Case([600, 40], CacheSpec(2, 20, 70, window), 3, block_size, dtype, **options)
    whole, cache = case.attend(twin, case.cache(twin), {0: range(600)}), case.cache(ops)
    chunks = [range(start, start + count) for start in (0, 251, 507) for count in (2, 3, 7, 50)]
    for span in [*decodes(1, 2, 17, 256, 257, 300, 513, 527, 600), *chunks, range(600)]:
        expected = whole[span.start : span.stop]
        assert_same(case.attend(ops, cache, {0: span}), expected)
        assert_same(case.attend(ops, cache, {1: range(40), 0: span}, padding=1)[40:-1], expected)


def test_live_rows(ops, twin):
    case, spans = Case([300, 9], CacheSpec(2, 8, 8)), {0: range(295, 300), 1: range(9)}
    cache, expected = case.cache(ops), case.attend(twin, case.cache(twin), spans)
    with ops.live_rows(ints([14]), 20):
        assert_same(case.attend(ops, cache, spans, padding=6)[:14], expected)


@pytest.mark.parametrize("window", [None, 1, 30])
def test_the_reference_is_scaled_dot_product_attention(dtype, window):
    reference = Operators(torch.device("cpu"))
    case = Case([9, 100], CacheSpec(2, 12, 20, window), group=3, block_size=5, dtype=dtype)
    query = case.queries[1].view(100, 6, 12).transpose(0, 1).double()
    key, value = (
        rows[1].to(dtype).view(100, 2, -1).transpose(0, 1).double() for rows in (case.keys, case.values)
    )
    mask = torch.ones(100, 100, dtype=torch.bool).tril().triu(1 - (window or 100))
    expected = F.scaled_dot_product_attention(query, key, value, mask, scale=case.scale, enable_gqa=True)
    actual = case.attend(reference, case.cache(reference), {0: range(4, 9), 1: range(20, 100)})
    assert_within(actual[5:], expected.transpose(0, 1).flatten(1)[20:], case.bound())


def test_the_reference_attends_both_ways_with_a_bias_by_distance():
    reference = Operators(torch.device("cpu"))
    case = Case([50], CacheSpec(2, 12, 12, 9), group=1, causal=False, reach=5)
    rows = (
        each[0].view(50, 2, 12).transpose(0, 1).double() for each in (case.queries, case.keys, case.values)
    )
    mask = torch.full((2, 50, 50), -torch.inf).double()
    for query in range(50):
        for key in range(max(0, query - 8), min(50, query + 9)):
            mask[:, query, key] = case.bias[:, 5 + max(-5, min(5, key - query))]
    expected = F.scaled_dot_product_attention(*rows, mask, scale=case.scale).transpose(0, 1).flatten(1)
    assert_within(case.attend(reference, case.cache(reference), {0: range(50)}), expected, case.bound())
