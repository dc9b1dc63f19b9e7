import itertools

import pytest
import torch

from jumar.ops.operators import Operators
from jumar.ops.types import NO_TOKEN, SamplingInputs
from tests.support.ops import NAN, ROUNDING, assert_same, assert_within, draws_of, ints, strided

FILTERS = [
    {},
    {"temperature": 0.6},
    {"temperature": 3.0},
    {"top_k": 1},
    {"top_k": 5},
    {"top_p": 0.8},
    {"top_p": 1e-6},
    {"min_p": 0.1},
    {"min_p": 1.0},
    {"temperature": 1.5, "top_k": 12, "top_p": 0.7},
    {"temperature": 2.0, "top_k": 20, "top_p": 0.9, "min_p": 0.2},
]


def mixed_draws(vocabulary):
    top_ks = [min(k, vocabulary) for k in (0, 1, 3, 50, 700)]
    settings = list(itertools.product([0, 0.01, 0.7, 1, 50], top_ks, [1, 0.95, 0.3], [0, 0.05]))
    return draws_of(len(settings), *zip(*settings, strict=True))


def transformers_probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """Its filters, in vLLM's order."""
    from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    scores = logits.double().unsqueeze(0)
    for warper in (
        TemperatureLogitsWarper(temperature),
        MinPLogitsWarper(min_p),
        TopKLogitsWarper(top_k or len(logits)),
        TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    return scores.softmax(-1)[0]


def assert_drawn_from(tokens, probabilities):
    """Pearson's statistic, against the Laurent-Massart bound that chance passes once in e^14."""
    counts = tokens.long().bincount(minlength=len(probabilities))
    assert torch.equal(counts > 0, probabilities > 0)
    expected = len(tokens) * probabilities[probabilities > 0]
    freedom = len(expected) - 1
    assert ((counts[counts > 0] - expected) ** 2 / expected).sum() < freedom + 2 * (14 * freedom) ** 0.5 + 28


@pytest.mark.parametrize("vocabulary", [1, 2, 7, 8, 9, 272, 2051])
def test_sample_gives_the_references_token(ops, reference, vocabulary):
    draws = mixed_draws(vocabulary)
    logits = torch.randn(len(draws.key), vocabulary) * 3
    for form in (logits, logits.round(), logits.sort().values, logits - 1e4):
        assert_same(ops.sample(strided(form), draws), reference.sample(form, draws))


def test_sample_from_a_real_vocabulary(ops, reference):
    draws = draws_of(5, [0, 1, 1, 0.7, 1], [0, 0, 0, 20, 40_000], [1, 1, 0.9, 0.8, 0.99])
    logits = torch.randn(5, 151_937) * 2
    logits[0, -1] = 20
    assert_same(ops.sample(logits, draws), reference.sample(logits, draws))


@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_draws_follow_transformers_filters(ops, settings):
    logits = torch.linspace(0, 3, 27)[torch.randperm(27)]
    tokens = ops.sample(logits.expand(20_000, -1), draws_of(20_000, **settings))
    assert_drawn_from(tokens, transformers_probabilities(logits, **settings))


@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_the_references_draws_follow_them_too(settings):
    logits = torch.linspace(0, 3, 27)[torch.randperm(27)]
    tokens = Operators(logits.device).sample(logits.expand(20_000, -1), draws_of(20_000, **settings))
    assert_drawn_from(tokens, transformers_probabilities(logits, **settings))


def test_a_long_tail_of_rare_tokens_gets_its_share(ops):
    logits = torch.zeros(4001)
    logits[0] = 9
    tokens = ops.sample(logits.expand(4000, -1), draws_of(4000))
    probabilities = logits.double().softmax(0)
    assert_drawn_from(
        (tokens + 399) // 400, torch.cat([probabilities[:1], probabilities[1:].view(10, -1).sum(1)])
    )


@pytest.mark.parametrize("settings", [{"top_k": 2}, {"top_p": 0.45}, {"min_p": 0.3}], ids=str)
def test_tokens_that_tie_at_a_cut_are_all_kept(ops, settings):
    logits = torch.tensor([1.0, -3, 2, 1, 0, 1, -1, -2, 1])
    assert set(ops.sample(logits.expand(500, -1), draws_of(500, **settings)).tolist()) == {0, 2, 3, 5, 8}


@pytest.mark.parametrize("vocabulary", [1, 32, 531])
def test_mask_logits(ops, vocabulary):
    logits = torch.randn(3, vocabulary)
    words = torch.randint(-(2**31), 2**31, (3, -(-vocabulary // 32))).int()
    expected = [
        [value if own[token // 32] >> token % 32 & 1 else -torch.inf for token, value in enumerate(row)]
        for row, own in zip(logits.tolist(), words.tolist(), strict=True)
    ]
    assert ops.mask_logits(strided(logits), words).tolist() == expected


def test_a_banned_token_is_never_drawn(ops):
    draws = mixed_draws(70)
    logits = torch.randn(len(draws.key), 70)
    logits[:, :67] = -torch.inf
    assert ops.sample(logits, draws).min() >= 67


@pytest.mark.parametrize("value", [NAN, torch.inf, -torch.inf, 3e38])
@pytest.mark.parametrize("share", [0.02, 0.9, 1])
def test_broken_rows_give_no_token_and_leave_the_others_alone(ops, reference, value, share):
    draws = mixed_draws(301)
    logits = torch.randn(len(draws.key), 301)
    before = ops.sample(logits, draws)
    logits[::2][torch.rand_like(logits[::2]) < share] = value
    broken = logits.isnan().any(1) | logits.isposinf().any(1) | logits.isneginf().all(1)
    tokens = ops.sample(logits, draws)
    assert_same(tokens[1::2], before[1::2])
    for drawn in (tokens, reference.sample(logits, draws)):
        assert_same(drawn == NO_TOKEN, broken)
    for ids in (tokens[~broken], ops.score(logits, tokens.clamp(min=0), 20).top_tokens):
        assert ids.min() >= 0 and ids.max() < 301


@pytest.mark.parametrize("value", [NAN, torch.inf])
def test_one_broken_logit_anywhere_shows_in_draws_and_scores(ops, value):
    places = [0, 17, 4095, 4096, 4200] * 2
    logits = torch.randn(len(places), 4201)
    logits[range(len(places)), places] = value
    draws = SamplingInputs._make(column[:10].clone() for column in mixed_draws(4201))
    draws.temperature[:5], draws.temperature[5:] = 0, 1
    assert ops.sample(logits, draws).tolist() == [NO_TOKEN] * 10
    assert ops.score(logits, ints([1] * 10), 2).logprob.isnan().all()


@pytest.mark.parametrize(
    ("vocabulary", "k"), [(1, 1), (7, 0), (7, 7), (9, 2), (272, 1), (272, 104), (272, 272), (50_001, 20)]
)
def test_score(ops, reference, vocabulary, k):
    logits, tokens = torch.randn(5, vocabulary) * 4, torch.randint(vocabulary, (5,)).int()
    for form in (logits, logits.round(), logits.sort().values, logits + 1e4):
        actual, expected = ops.score(strided(form), tokens, k), reference.score(form, tokens, k)
        exact = form.double().log_softmax(-1)
        # The total's relative error, from exponentials and short sums, is the logarithm's absolute error.
        bound = ROUNDING * (16 + 4 * exact.abs().max())
        assert torch.equal(actual.rank, expected.rank)
        assert torch.equal(form.gather(1, actual.top_tokens.long()), form.gather(1, expected.top_tokens))
        assert all(len(set(row)) == k for row in actual.top_tokens.tolist())
        assert_within(actual.logprob, exact[range(5), tokens], bound)
        assert_within(actual.top_logprobs, exact.gather(1, expected.top_tokens), bound)


def test_scores_of_ties_and_banned_tokens(ops, reference):
    probabilities = torch.tensor([[0.125, 0, 0.5, 0.25, 0.125]] * 3)
    for operators in (ops, reference):
        scores = operators.score(probabilities.log() + 3, ints([2, 4, 1]), 5)
        assert scores.rank.tolist() == [1, 3, 5]
        assert scores.top_tokens[0].tolist() in ([2, 3, 0, 4, 1], [2, 3, 4, 0, 1])
        torch.testing.assert_close(scores.logprob.exp(), torch.tensor([0.5, 0.125, 0]))
        torch.testing.assert_close(scores.top_logprobs.exp(), probabilities[:, [2, 3, 0, 4, 1]])


def test_rows_do_not_depend_on_their_batch(ops, twin):
    draws = mixed_draws(531)
    logits = torch.randn(len(draws.key), 531).round(decimals=1) * 2  # with ties
    tokens = ops.sample(logits, draws)
    scores = ops.score(logits, tokens, 20)
    with ops.live_rows(ints([100]), len(logits)):
        assert_same(ops.sample(logits, draws)[:100], tokens[:100])
    for row in (slice(index, index + 1) for index in range(0, len(logits), 7)):
        assert_same(
            twin.sample(logits[row], SamplingInputs._make(column[row] for column in draws)), tokens[row]
        )
        for alone, together in zip(twin.score(logits[row], tokens[row], 3), scores, strict=True):
            assert_same(alone, together[row] if together.dim() == 1 else together[row, :3])
