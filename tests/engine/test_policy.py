"""The scheduler's policy on plain numbers, and then on a device whose steps take a known time."""

import random
from dataclasses import replace
from itertools import count, pairwise

import pytest

from jumar.engine.core import EngineCore
from jumar.engine.policy import STEP_SECONDS, FairQueue, StepTimes, by_rank
from jumar.executor.executor import Executor
from jumar.steps import Capacity, Chunk, ScoreArray, StepResult
from tests.support.fake_worker import request


class Line:
    """Runs a `FairQueue`'s prompts ten tokens at a time. Each is its own group, unless one is named."""

    def __init__(self):
        self.queue, self.ids = FairQueue(), count()
        self.begun, self.left, self.done, self.now = [], {}, {}, 0

    def add(self, tokens, group=-1, priority=0, choice=0):
        seq_id = next(self.ids)
        ticket = self.queue.enter(seq_id, seq_id if group == -1 else group, priority, tokens, choice)
        self.left[ticket] = tokens
        return ticket

    def run(self, tokens):
        end = self.now + tokens
        while self.now < end and (self.begun or self.queue.waiting):
            ticket = min(self.begun + self.queue.waiting[:1], key=by_rank)
            if ticket not in self.begun:
                self.queue.seat(ticket)
                self.begun.append(ticket)
            self.now += 10
            self.left[ticket] -= 10
            self.queue.serve(ticket, self.left[ticket])
            if not self.left[ticket]:
                self.begun.remove(ticket)
                self.queue.leave(ticket)
                self.done[ticket] = self.now
            self.queue.end_step(ticket, self.begun)


@pytest.mark.parametrize("after", [0, 3000, 7000, 11_000, 17_000])
def test_a_short_prompt_passes_long_ones_however_long_they_have_waited(after):
    line = Line()
    for _ in range(3):
        line.add(6000)
    line.run(after)
    short = line.add(10)
    line.run(10)
    assert short in line.done


def test_prompts_of_one_length_run_one_after_another():
    line = Line()
    tickets = [line.add(100) for _ in range(4)]
    line.run(400)
    assert [line.done[ticket] for ticket in tickets] == [100, 200, 300, 400]


def test_endless_short_prompts_leave_a_long_one_a_third_of_the_steps():
    line = Line()
    long = line.add(1000)
    while long not in line.done:
        assert line.now < 3000
        while len(line.queue.waiting) < 4:
            line.add(10)
        line.run(10)


def test_a_request_of_many_short_prompts_is_a_long_one():
    line = Line()
    for _ in range(100):
        line.add(10, group=1000)
    newcomer = line.add(50)
    line.run(150)
    assert newcomer in line.done


def test_an_offline_batch_keeps_its_order_within_each_priority():
    line = Line()
    tickets = [line.add(tokens, None, priority) for tokens, priority in [(90, 0), (10, 0), (50, 1), (70, -1)]]
    line.run(1000)
    assert list(line.done) == [tickets[index] for index in (3, 0, 1, 2)]


def test_choices_are_short_once_their_prompt_has_run():
    line = Line()
    line.add(500, group=1000)
    choices = [line.add(10, group=1000, choice=choice) for choice in (1, 2, 3)]
    line.run(500)
    line.add(300)
    line.run(30)
    assert list(line.done)[1:] == choices


def test_a_cost_that_no_step_shows_does_not_drift():
    times, rng = StepTimes(), random.Random(0)
    for _ in range(10_000):
        start, rows = rng.choice([0, 0, 2000]), rng.randint(10, 120)
        seconds = 1e-3 * rows**1.2 + 5e-7 * rows * start  # which no sum of the six costs fits
        times.record([Chunk(0, start, rows)], seconds)
    plain, scored = (times.fit(STEP_SECONDS, 0, 1000, scored)[0] for scored in (False, True))
    assert plain > scored > plain / 3


class Device(Executor):
    """A step takes `fixed` seconds, `row` for each token, and as much again for each 2,500 that it attends to."""

    capacity = Capacity(8192, 16, 1024, 16, 8192, 16)

    def __init__(self, fixed, row):
        self.fixed, self.row = fixed, row
        self.now, self.rng, self.plans = 0.0, random.Random(0), []

    def submit(self, plan):
        self.plans.append(plan)

    def collect(self):
        chunks = self.plans[-1].chunks
        rows = sum(chunk.count * (1 + (chunk.start + chunk.count / 2) / 2500) for chunk in chunks)
        self.now += (self.fixed + self.row * rows) * self.rng.uniform(0.9, 1.1)
        scores = {chunk.seq_id: ScoreArray() for chunk in chunks}
        return StepResult([[1] * chunk.samples for chunk in chunks], prompt_scores=scores)

    abandon = close = None

    def control(self, name, *args):
        raise NotImplementedError(name)


class Served:
    def __init__(self, monkeypatch, fixed, row):
        self.device = Device(fixed, row)
        monkeypatch.setattr("jumar.engine.core.perf_counter", lambda: self.device.now)
        self.core, self.ids, self.times = EngineCore(self.device), count(), {}
        self.until_token(self.add(200))

    def add(self, tokens, max_tokens=1, offline=False):
        seq_id = next(self.ids)
        prompt = [seq_id] * tokens if isinstance(tokens, int) else tokens
        self.core.add(replace(request(seq_id, prompt, max_tokens), group=None if offline else seq_id))
        return seq_id

    def step(self):
        began = self.device.now
        for update in self.core.step():
            self.times.setdefault(update.seq_id, []).append(self.device.now)
        return self.device.now - began

    def until_token(self, seq_id):
        """The seconds of each step until the sequence's first token."""
        steps = []
        while seq_id not in self.times:
            steps.append(self.step())
        return steps


DEVICES = {"two cores": (0.012, 1.2e-3), "sixteen cores": (0.004, 2e-4), "a large model": (0.3, 0.03)}


@pytest.fixture(params=DEVICES)
def served(request, monkeypatch):
    return Served(monkeypatch, *DEVICES[request.param])


def test_a_stream_keeps_its_pace_beside_a_long_prompt(served):
    alone = sum(served.until_token(served.add(6000, offline=True)))
    stream = served.add(5, max_tokens=8000)
    for _ in range(20):
        decode = served.step()
    assert sum(served.until_token(served.add(6000))) < 1.6 * alone
    gaps = [later - earlier for earlier, later in pairwise(served.times[stream])]
    assert max(gaps) < 2 * max(STEP_SECONDS, 3 * decode)


def test_a_lone_prompt_keeps_its_speed_in_steps_that_a_newcomer_can_wait_for(served):
    offline = served.until_token(served.add(6000, offline=True))
    assert len(offline) == 6
    steps = served.until_token(served.add(6000))
    assert sum(steps) < 1.06 * sum(offline)
    assert max(steps) + max(STEP_SECONDS, 3 * served.device.fixed) < 0.12 * sum(steps)


def test_a_fast_device_runs_full_steps(monkeypatch):
    served = Served(monkeypatch, 0.004, 2e-5)
    served.until_token(served.add(6000))
    served.until_token(served.add(5, max_tokens=8000))
    assert len(served.until_token(served.add(6000))) == 6


def test_a_cached_conversation_is_a_short_prompt(served):
    history = [77] * 16 * 440
    served.until_token(served.add(history))
    served.add(3000)
    served.step()
    assert len(served.until_token(served.add([*history, 1, 2, 3]))) == 1


def test_choices_that_each_run_their_prompt_stay_long(monkeypatch):
    served = Served(monkeypatch, *DEVICES["two cores"])
    for choice in range(8):
        scored = request(100 + choice, [77] * 1500, 1, choice=choice, prompt_logprobs=0)
        served.core.add(replace(scored, group=100))
    served.until_token(100)
    served.until_token(served.add(100))
    assert served.core.stats().running <= 1
