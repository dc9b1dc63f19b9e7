"""Where hybrid models keep snapshots. The fake worker checks every state and window slot that is read."""

import random

import pytest

from jumar.engine.core import EngineCore
from tests.support.fake_worker import VOCAB, FakeExecutor, capacity, finish, reference, request

LENGTH, BLOCK = 2048, 16
KINDS = {"recurrent": {"num_states": 40}, "window": {"window": 64, "num_window_blocks": 120}}


def text(length, seed):
    return random.Random(seed).choices(range(VOCAB), k=length)


class Engine:
    def __init__(self, in_flight=1, **limits):
        sizes = {
            "max_model_len": LENGTH,
            "block_size": BLOCK,
            "num_blocks": 2000,
            "max_num_batched_tokens": 256,
        }
        self.worker = FakeExecutor(capacity(steps_in_flight=in_flight, **sizes | limits), in_flight)
        self.core = EngineCore(self.worker)
        self.requests = []

    def add(self, prompt, max_tokens=4):
        self.requests.append(request(len(self.requests), prompt, max_tokens))
        self.core.add(self.requests[-1])
        return self.requests[-1]

    def run(self, *prompts, max_tokens=4):
        """Returns the position at which each prompt was started."""
        added = [self.add(prompt, max_tokens) for prompt in prompts]
        answers = finish(self.core)
        for own in added:
            assert answers[own.seq_id] == reference(own, LENGTH)
        return [self.chunks(own)[0].start for own in added]

    def chunks(self, own):
        return [chunk for plan in self.worker.plans for chunk in plan.chunks if chunk.seq_id == own.seq_id]


@pytest.fixture(params=[(kind, in_flight) for kind in KINDS for in_flight in (1, 2)], ids=str)
def engine(request):
    kind, in_flight = request.param
    return Engine(in_flight, **KINDS[kind])


def test_a_repeated_prompt_starts_at_its_last_block(engine):
    assert engine.run(text(700, 1)) + engine.run(text(700, 1)) == [0, 688]


def test_a_turn_that_keeps_the_answer_starts_at_its_end(engine):
    engine.run(text(500, 1), max_tokens=200)
    history = text(500, 1) + reference(engine.requests[0], LENGTH).tokens
    assert engine.run(history + text(30, 2)) == [688]


@pytest.mark.parametrize("length", [496, 497, 499, 511])
def test_a_turn_that_drops_the_thinking_starts_before_the_answer(engine, length):
    engine.run(text(length, 1), max_tokens=200)
    history = text(length, 1)[:-4]
    (start,) = engine.run([*history, (text(length, 1)[-4] + 1) % VOCAB, *text(100, 2)])
    assert len(history) - 2 * BLOCK < start <= len(history)


def test_the_third_request_behind_a_system_prompt_starts_at_its_end(engine):
    starts = [engine.run(text(1500, 0) + text(300, seed))[0] for seed in (1, 2, 3)]
    assert starts == [0, 0, 1488]


def test_requests_that_arrive_together_compute_a_system_prompt_twice(engine):
    starts = engine.run(*(text(1500, 0) + text(300, seed) for seed in range(1, 7)))
    assert sorted(starts) == [0, 0, 1488, 1488, 1488, 1488]


def test_a_long_answer_does_not_evict_other_snapshots(engine):
    engine.run(text(700, 1))
    engine.run(text(20, 2), max_tokens=700)
    assert engine.run(text(700, 1)) == [688]


def test_an_abort_in_mid_prompt_leaves_the_snapshot_that_it_started_from(engine):
    engine.run(text(700, 1))
    aborted = engine.add(text(700, 1) + text(1000, 2))
    engine.core.step()
    engine.core.abort([aborted.seq_id])
    engine.run(*(text(300, seed) for seed in range(3, 7)))
    assert engine.run(text(700, 1) + text(20, 7)) == [688]


def test_a_reset_forgets_the_snapshots(engine):
    engine.run(text(700, 1))
    engine.core.reset_prefix_cache()
    assert engine.run(text(700, 1)) == [0]


def test_drafts_leave_a_snapshot_of_accepted_tokens_only(engine):
    first = engine.add(text(40, 1), max_tokens=100)
    truth, done = reference(first, LENGTH).tokens, 0
    while engine.core.has_work():
        done += sum(len(update.tokens) for update in engine.core.step())
        engine.core.scheduler.propose(first.seq_id, [*truth[done : done + 2], *text(3, done)])
    assert sum(bool(chunk.draft) for chunk in engine.chunks(first)) > 10
    assert engine.run(text(40, 1) + truth + text(9, 2)) == [128]


def test_a_window_touches_few_blocks_however_long_the_sequence():
    engine = Engine(**KINDS["window"])
    engine.run(text(1500, 1), max_tokens=100)
    assert len({block for block, _ in engine.worker.window_slots}) <= (2 * 64 + 256) // BLOCK


def test_a_preempted_sequence_resumes_from_its_latest_snapshot():
    engine = Engine(num_blocks=LENGTH // BLOCK, **KINDS["recurrent"])
    first, second = engine.add(text(1000, 1), max_tokens=60), engine.add(text(960, 2), max_tokens=60)
    assert finish(engine.core) == {own.seq_id: reference(own, LENGTH) for own in (first, second)}
    assert engine.core.stats().preemptions
    # Its last blocks went to the first, so it may have to go back to the end of its prompt.
    assert sum(chunk.count for chunk in engine.chunks(second)) < 960 + 2 * 60 + 2 * BLOCK
