import random

import numpy as np
import pytest
import torch

from jumar.ops.types import GENERATED, IN_PROMPT, STOP, PenaltyInputs
from jumar.steps import HUGE
from tests.support.ops import NAN, ROUNDING, ints, strided

INF = torch.inf


def table_of(ops, vocabulary, *rows):
    """After the row of zeros, one for each list of (token, amount)."""
    table = ops.new_table(1 + len(rows), vocabulary).fill_(NAN)
    for row, entries in enumerate([[], *rows]):
        ops.clear_row(table, row)
        if entries:
            tokens, amounts = zip(*entries, strict=True)
            ops.add_at(table, ints([row] * len(tokens)), ints(tokens), torch.tensor(amounts).float())
    return table


def inputs_of(ops, rows, tokens=(0,)):
    """A row is: marks, biases, bans, repetition, presence, frequency, and its span of recent tokens."""
    *columns, spans = zip(*rows, strict=True)
    amounts = torch.from_numpy(np.array(columns[3:], ops.widest_float)).to(ops.device)
    starts, counts = [span.start for span in spans], [len(span) for span in spans]
    recent = ints(tokens), ints(starts), ints(counts), max(counts)
    return PenaltyInputs(*ints(columns[:3]), *amounts, *recent)


@pytest.mark.parametrize("vocabulary", [1, 32, 531, 5000])
def test_penalties_follow_their_definition(ops, reference, dtype, vocabulary):
    rng = random.Random(0)
    prompt, stops = (set(rng.choices(range(vocabulary), k=40)) for _ in range(2))
    answer = rng.choices([*prompt, *stops, *rng.choices(range(vocabulary), k=40)], k=200)
    biases = {token: rng.uniform(-3, 3) for token in rng.choices([*answer, *range(vocabulary)], k=99)}
    marks = [
        (t, kind) for kind, own in ((IN_PROMPT, prompt), (STOP, stops), (GENERATED, answer)) for t in own
    ]
    drafts = [0, vocabulary - 1, vocabulary - 1, vocabulary, -1, answer[0]]
    rows = [
        (0, 0, 1, 1, 0, 0, range(0)),
        (0, 2, 0, 1, 0, 0, range(6, 6)),
        (1, 0, 1, 1, 0, 0, range(0)),
        (1, 0, 0, 1.3, 0, 0, range(1)),
        (1, 0, 0, 1, -0.7, 0, range(1, 3)),
        (1, 0, 0, 1, 0, 0.1, range(5, 6)),
        (1, 2, 1, 0.6, 0.3, -0.2, range(6)),
    ]
    logits = torch.randn(len(rows), vocabulary).to(dtype)
    expected = logits.tolist()
    for values, (marked, biased, bans, repetition, presence, frequency, span) in zip(
        expected, rows, strict=True
    ):
        generated = [t for t in answer * marked + drafts[span.start : span.stop] if t in range(vocabulary)]
        for token, bias in biases.items() if biased else ():
            values[token] += bias
        for token in prompt.union(generated) if marked else ():
            values[token] *= 1 / repetition if values[token] > 0 else repetition
        for token in set(generated):
            values[token] -= presence + frequency * generated.count(token)
        for token in stops if marked and bans else ():
            values[token] = -INF

    for subject in (ops, reference):
        table = table_of(subject, vocabulary, marks, list(biases.items()))
        found = subject.penalize(strided(logits), table, inputs_of(subject, rows, drafts))
        # Half a dozen roundings, of a result or of terms below 8.
        torch.testing.assert_close(found, torch.tensor(expected), rtol=6 * ROUNDING, atol=48 * ROUNDING)


@pytest.mark.parametrize(("factor", "expected"), [(0, [HUGE, 0, 0]), (HUGE, [4 / HUGE, -HUGE, 0])])
def test_an_extreme_repetition_penalty_makes_no_infinity_and_hides_none(ops, reference, factor, expected):
    for subject in (ops, reference):
        table = table_of(subject, 6, [(token, IN_PROMPT + STOP * (token > 3)) for token in range(6)])
        inputs = inputs_of(subject, [(1, 0, 1, factor, 0, 0, range(0))])
        found = subject.penalize(torch.tensor([[4, -4, 0, -INF, INF, NAN]]), table, inputs)
        wanted = torch.tensor([[*expected, -INF, INF, NAN]])
        torch.testing.assert_close(found, wanted, rtol=4 * ROUNDING, atol=0, equal_nan=True)
