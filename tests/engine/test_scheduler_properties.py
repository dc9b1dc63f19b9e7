"""Random traffic on tiny pools. The fake worker checks limits, KV and block ownership at every step."""

import random
from dataclasses import replace

import pytest

from jumar.engine.core import EngineCore
from jumar.steps import Capacity, Constraint
from tests.support.fake_worker import VOCAB, Answer, FakeExecutor, finish, reference, request


def random_capacity(rng):
    max_model_len, block_size = rng.choice([8, 24, 41]), rng.choice([1, 2, 4, 16])
    max_num_seqs = rng.choice([1, 3, 8])
    return Capacity(
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=rng.choice([1, 5, 16, 64]),
        block_size=block_size,
        num_blocks=-(-max_model_len // block_size) + rng.choice([0, 1, 4, 100]),
        max_samples=max_num_seqs + rng.choice([0, 2, 20]),
    )


def with_hybrid_layers(rng, capacity, max_in_flight):
    """Pools from the smallest that the memory plan would make, up to roomy ones."""
    window, recurrent = rng.choice([(1, False), (3, False), (8, False), (0, True), (0, True), (5, True)])
    capacity = replace(capacity, steps_in_flight=max_in_flight, window=window)
    blocks = capacity.window_claim + capacity.window_reserve + rng.choice([0, 3, 100])
    states = max_in_flight + 2 + rng.choice([0, 1, 8, 100])
    return replace(capacity, num_window_blocks=window and blocks, num_states=recurrent * states)


class Traffic:
    def __init__(self, seed, max_in_flight, pipeline=False, served=False, priorities=(0,), hybrid=False):
        self.rng = random.Random(seed)
        self.served, self.priorities = served, priorities
        self.capacity = random_capacity(self.rng)
        if hybrid:
            self.capacity = with_hybrid_layers(self.rng, self.capacity, max_in_flight)
        self.worker = FakeExecutor(self.capacity, max_in_flight, stages=max_in_flight if pipeline else 1)
        longest_chunk = self.rng.choice([0, 3]) if served else 0
        self.core = EngineCore(self.worker, self.rng.random() < 0.8, longest_chunk=longest_chunk)
        self.histories = [[]]  # what new prompts start with
        self.live, self.answers, self.expected = set(), {}, {}

    def arrive(self):
        rng, longest = self.rng, self.capacity.max_model_len
        history = rng.choice(self.histories)
        prompt = history[: rng.randint(0, len(history))] + rng.choices(range(VOCAB), k=rng.randint(1, 8))
        start = rng.randrange(6)
        options = {
            "max_tokens": rng.choice([0, 1, 2, 7, 20, 100]),
            "cache_keys": rng.choice([(), (), ((start, start + 3, rng.choice([b"a", b"b"])),)]),
            "stop_token_ids": rng.choice([frozenset(), frozenset(), frozenset([0])]),
            "logprobs": rng.choice([None, 0]),
            "prompt_logprobs": rng.choice([None, None, 0]),
            "constraint": rng.choice([None, None, Constraint()]),
        }
        group, priority = len(self.answers) if self.served else None, rng.choice(self.priorities)
        for choice in range(rng.choice([1, 1, 3])):
            seq_id = len(self.answers)
            new = request(seq_id, prompt[:longest], choice=choice, **options)
            new.group, new.priority = group, priority
            self.answers[seq_id], self.expected[seq_id] = Answer(), reference(new, longest)
            self.histories.append(new.prompt + self.expected[seq_id].tokens)
            self.worker.cache_keys[seq_id] = new.cache_keys
            self.live.add(seq_id)
            self.core.add(new)

    def abort(self, seq_ids):
        self.core.abort(seq_ids)
        self.live -= set(seq_ids)

    def propose(self):
        for seq_id in self.live:
            if self.rng.random() < 0.5:
                truth = self.expected[seq_id].tokens[len(self.answers[seq_id].tokens) :]
                noise = self.rng.choices(range(VOCAB), k=self.rng.randint(0, 3))
                self.core.scheduler.propose(seq_id, truth[: self.rng.randint(0, 4)] + noise)

    def lose_a_plan(self):
        if self.rng.random() < 0.3:
            self.worker.fail_next_submit = True
        else:
            self.worker.fail_after_chunks = self.rng.randrange(3)

    def step(self):
        try:
            updates = self.core.step()
        except KeyboardInterrupt:
            self.abort([seq_id for seq_id in self.live if self.rng.random() < 0.5])
            return
        for update in updates:
            assert update.seq_id in self.live
            self.answers[update.seq_id].add(update)
            if update.finish_reason:
                self.live.remove(update.seq_id)
        stats = self.core.stats()
        assert stats.running + stats.waiting == len(self.live)

    def run(self, drafts, lost_plans):
        rng = self.rng
        for _ in range(60):
            if rng.random() < 0.2:
                self.arrive()
            if rng.random() < 0.05:
                self.abort([rng.randrange(len(self.answers) + 1)])
            if rng.random() < 0.01:
                self.core.reset_prefix_cache()
            if self.live and rng.random() < 0.3:
                self.worker.late.add(rng.choice(sorted(self.live)))
            if drafts:
                self.propose()
            if lost_plans and rng.random() < 0.1:
                self.lose_a_plan()
            self.step()
        self.worker.fail_next_submit, self.worker.fail_after_chunks = False, None
        finish(self.core, self.answers)

    def check(self):
        for seq_id, answer in self.answers.items():
            expected = self.expected[seq_id]
            if seq_id in self.live or answer.finish_reason:
                assert answer == expected
            else:
                assert answer.tokens == expected.tokens[: len(answer.tokens)]
        stats = self.core.stats()
        assert (stats.running, stats.waiting, stats.used_blocks) == (0, 0, 0)
        assert not self.worker.residents
        assert not self.worker.queue
        if self.capacity.is_hybrid:
            tables = self.core.scheduler._tables
            assert (tables._windows.num_used, tables._states.num_used) == (0, 0)
            assert (tables._spare_states, tables._upcoming_snapshots) == (self.capacity.num_states, set())


@pytest.mark.parametrize("hybrid", [False, True], ids=["full_attention", "hybrid"])
@pytest.mark.parametrize("lost_plans", [False, True], ids=["steady", "lost_plans"])
@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "drafts"])
@pytest.mark.parametrize(
    ("max_in_flight", "pipeline"), [(1, False), (2, False), (4, False), (2, True), (3, True)]
)
def test_every_sequence_gets_the_answer_it_would_get_alone(
    max_in_flight, pipeline, drafts, lost_plans, hybrid
):
    preemptions = prefix_hits = 0
    for seed in range(40):
        print(f"seed {seed}")
        name = f"{seed} {max_in_flight} {drafts} {lost_plans}"
        traffic = Traffic(name, max_in_flight, pipeline, seed % 2, (0,) if seed % 3 else (-1, 0, 1), hybrid)
        traffic.run(drafts, lost_plans)
        traffic.check()
        preemptions += traffic.core.stats().preemptions
        prefix_hits += traffic.core.stats().prefix_hits
    assert preemptions and prefix_hits, "the traffic is too mild to prove anything"


@pytest.mark.parametrize(("max_in_flight", "pipeline"), [(1, False), (3, False), (3, True)])
def test_endless_arrivals_starve_nobody(max_in_flight, pipeline):
    for seed in range(30):
        traffic = Traffic(seed, max_in_flight, pipeline, served=seed % 2, hybrid=seed % 3 == 0)
        for _ in range(4):
            traffic.arrive()
        early = set(traffic.live)
        # Enough steps to run each of them alone, a token at a time, twice.
        steps_per_token = traffic.worker.stages
        for _ in range(2 * len(early) * (traffic.capacity.max_model_len * steps_per_token + max_in_flight)):
            if early.isdisjoint(traffic.live):
                break
            if traffic.core.stats().waiting < 20:
                traffic.arrive()
            traffic.propose()
            traffic.step()
        assert early.isdisjoint(traffic.live), f"seed {seed}"
