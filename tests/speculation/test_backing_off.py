"""The engine's choice of drafts, on made-up devices whose clock only steps advance."""

import random

import pytest

from jumar.config.speculation import parse_speculative_config
from jumar.engine.core import EngineCore
from jumar.engine.messages import SequenceRequest
from jumar.executor.executor import Executor
from jumar.steps import Capacity, SamplingSpec, StepResult

TOKENS, LONGEST = 1500, 6


class Device(Executor):
    """Always draws 1. A step takes a second, or longer with over `free_rows` rows, give or take a tenth."""

    capacity = Capacity(4096, 64, 512, 16, 8192, 512)

    def __init__(self, free_rows, accuracy, seconds_a_guess):
        self.free_rows, self.accuracy, self.seconds_a_guess = free_rows, accuracy, seconds_a_guess
        self.now, self.rng = 0.0, random.Random(0)

    def submit(self, plan):
        self.chunks = plan.chunks

    def collect(self):
        result = StepResult([[1] * ([*chunk.draft, 0].index(0) + 1) for chunk in self.chunks])
        for chunk in self.chunks:
            right = self.accuracy(chunk.seq_id, chunk.start)
            if chunk.num_draft_tokens:
                result.drafts[chunk.seq_id] = [
                    int(self.rng.random() < right) for _ in range(chunk.num_draft_tokens)
                ]
        result.drafting_seconds = self.seconds_a_guess * max(
            [0] + [chunk.num_draft_tokens for chunk in self.chunks]
        )
        rows = sum(chunk.count for chunk in self.chunks)
        self.now += max(1, rows / self.free_rows) * self.rng.uniform(0.9, 1.1) + result.drafting_seconds
        return result

    abandon = close = None

    def control(self, name, *args):
        raise NotImplementedError(name)


@pytest.fixture
def speedup(monkeypatch):
    def run(accuracy, sequences=1, free_rows=4, seconds_a_guess=0):
        device = Device(free_rows, accuracy if callable(accuracy) else lambda *_: accuracy, seconds_a_guess)
        monkeypatch.setattr("jumar.engine.core.perf_counter", lambda: device.now)
        keys = {"model": "small" if seconds_a_guess else "ngram", "num_speculative_tokens": LONGEST}
        core = EngineCore(device, False, parse_speculative_config(keys))
        for seq_id in range(sequences):
            core.add(SequenceRequest(seq_id, [5], SamplingSpec(), TOKENS))
        while core.has_work():
            core.step()
        return TOKENS * max(1, sequences / free_rows) / device.now

    return run


def test_good_drafts_are_used(speedup):
    assert speedup(0.98, free_rows=100) > 5.5
    assert speedup(0.9, free_rows=100, seconds_a_guess=0.1) > 2.8


@pytest.mark.parametrize(
    "case",
    [
        {"accuracy": 0.02, "free_rows": 1.5},
        {"accuracy": 0.02, "seconds_a_guess": 0.2},
        {"accuracy": 0.7, "seconds_a_guess": 1},
        {"accuracy": 0.6, "sequences": 8, "free_rows": 2},
    ],
    ids=["wrong", "wrong and dear", "a draft model as slow as the target", "bound by arithmetic"],
)
def test_drafts_that_do_not_pay_cost_little(speedup, case):
    """Drafting regardless would take at least twice as long as plain decoding."""
    assert speedup(**case) > 0.95


@pytest.mark.parametrize("seconds_a_guess", [0, 0.05])
def test_drafting_resumes_when_the_text_gets_easy(speedup, seconds_a_guess):
    assert speedup(lambda _, position: position > 300, seconds_a_guess=seconds_a_guess) > 1.9
