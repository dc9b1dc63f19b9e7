"""The ledger, the witness and the real scheduler, over fake workers that crash where they are told to."""

import random
from collections import defaultdict
from dataclasses import replace

import pytest

from jumar.engine.core import EngineCore
from jumar.engine.messages import SequenceUpdate
from jumar.replicas.channel import Add, Admitted, Alone
from jumar.replicas.isolation import IsolatingExecutor
from jumar.replicas.quarantine import MOST_LOSSES, FatalRequestError, Loss
from jumar.replicas.replica import pause_before_restart
from jumar.replicas.request_table import RequestTable
from tests.support.fake_worker import VOCAB, Answer, FakeExecutor, capacity, reference, request

LAYOUTS = {"plain": (1, 1), "overlapped": (2, 1), "pipelined": (2, 2)}
KILL, FREEZE = Loss("it was killed"), Loss("it froze", stalled=True)


class Crash(Exception):
    pass


class Mortal(FakeExecutor):
    def _run(self, chunk, result):
        if self.kills(chunk):
            raise Crash
        super()._run(chunk, result)


class Engine:
    def __init__(self, cluster):
        self.alone = None
        self.workers = Mortal(cluster.capacity(), *cluster.layout)
        self.workers.kills = lambda chunk: cluster.kills(chunk, self.alone)
        self.ledger = cluster.ledger
        self.witness = IsolatingExecutor(self.workers, self.hear)
        self.core = EngineCore(self.witness)

    def hear(self, report):
        if isinstance(report, Admitted):
            for seq_id in report.seq_ids:
                self.ledger.admit(seq_id)
        else:
            self.alone = report.seq_id


class Cluster:
    def __init__(self, rng, replicas, layout, kills):
        self.rng, self.layout, self.kills = rng, LAYOUTS[layout], kills
        self.ledger = RequestTable(replicas, enable_prefix_caching=True)
        self.engines = dict.fromkeys(range(replicas))
        self.answers, self.failures, self.deaths = defaultdict(Answer), {}, 0

    def capacity(self):
        """Another one at each start."""
        pick = self.rng.choice
        return capacity(
            max_num_seqs=pick([2, 8]), max_num_batched_tokens=pick([3, 16, 64]), num_blocks=pick([16, 64])
        )

    def run(self, requests):
        self.ledger.add(requests)
        for _ in range(20_000):
            if not self.ledger:
                return
            self.turn(self.rng.choice(list(self.engines)))
        raise AssertionError("it never ends")

    def turn(self, replica):
        if not (engine := self.engines[replica]):
            if self.rng.random() < 0.3:
                self.engines[replica] = engine = Engine(self)
                self.ledger.join(replica, engine.core.capacity)
            return
        commands, failures = self.ledger.place()
        self.failures |= failures
        for target, command in commands.items():
            self.engines[target].witness.note(command)
            for sequence in command.sequences:
                self.engines[target].core.add(sequence)
        try:
            for update in engine.core.step():
                self.ledger.advance(update)
                self.answers[update.seq_id].add(update)
                if self.rng.random() < 0.3:
                    engine.core.scheduler.propose(update.seq_id, self.drafts())
        except Crash:
            self.deaths += 1
            self.engines[replica] = None
            self.failures |= self.ledger.lose(replica, Loss("it crashed", alone=engine.alone))[1]

    def drafts(self):
        return self.rng.choices(range(VOCAB), k=2)


def random_requests(rng, count=12):
    opening = rng.choices(range(VOCAB), k=12)
    return [
        request(
            seq_id,
            opening[: rng.randrange(13)] + rng.choices(range(VOCAB), k=rng.randint(1, 12)),
            rng.choice([0, 1, 5, 20, 30]),
            seed=rng.getrandbits(32),
            logprobs=rng.choice([None, 0]),
            prompt_logprobs=rng.choice([None, 0]),
            stop_token_ids=frozenset(rng.choice([(), (), (0,)])),
        )
        for seq_id in range(count)
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("replicas", [1, 3])
def test_answers_outlive_many_faults_with_no_gap_and_no_repeat(layout, replicas):
    deaths = 0
    for seed in range(15):
        rng = random.Random(seed)

        def kills(chunk, alone):
            return alone is None and cluster.deaths < MOST_LOSSES - 1 and rng.random() < 0.05  # noqa: B023

        cluster, requests = Cluster(rng, replicas, layout, kills), random_requests(rng)
        cluster.run(requests)
        assert cluster.answers == {asked.seq_id: reference(asked) for asked in requests}, seed
        deaths += cluster.deaths
    assert deaths > 50


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("replicas", [1, 3])
def test_a_killer_gets_two_tries_and_nobody_else_is_blamed(layout, replicas, monkeypatch):
    monkeypatch.setattr(Cluster, "drafts", lambda _: [])  # whether a guess is fatal is a matter of chance
    for seed in range(15):
        rng = random.Random(seed)
        requests = random_requests(rng)
        fatal = {}  # by seq_id, a position that no other sequence has cached
        for seq_id in rng.sample(range(len(requests)), rng.choice([1, 1, 4])):
            requests[seq_id] = request(seq_id, [VOCAB + seq_id] * 10, 10)
            fatal[seq_id] = rng.randrange(19)

        def kills(chunk, alone, fatal=fatal):
            return 0 <= fatal.get(chunk.seq_id, -1) - chunk.start < chunk.count

        cluster = Cluster(rng, replicas, layout, kills)
        cluster.run(requests)
        assert {seq_id: type(error) for seq_id, error in cluster.failures.items()} == dict.fromkeys(
            fatal, FatalRequestError
        )
        assert max(len(fatal), 2) <= cluster.deaths <= 2 * len(fatal), seed
        for asked in requests:
            assert asked.seq_id in fatal or cluster.answers[asked.seq_id] == reference(asked), seed


def one_running(**limits):
    ledger = RequestTable(1, enable_prefix_caching=True)
    ledger.add([request(0, [1] * 20, 30)])
    ledger.join(0, capacity(**limits))
    ledger.place()
    ledger.admit(0)
    return ledger


def survives(ledger, loss, alone=None):
    _, failures = ledger.lose(0, Loss(loss.cause, loss.stalled, alone))
    ledger.join(0, capacity())
    if commands := ledger.place()[0]:
        assert commands[0].suspects == {0: 0}
        ledger.admit(0)
    return not failures


@pytest.mark.parametrize(
    ("in_a_batch", "alone", "survived"),
    [
        ([KILL], [KILL], [False]),
        ([KILL, KILL, KILL], [], []),
        ([KILL], [FREEZE], [True]),
        ([FREEZE], [KILL, KILL], [True, False]),
        ([FREEZE, FREEZE], [FREEZE, FREEZE], [True, False]),
    ],
)
def test_it_takes_two_losses_of_a_kind_and_the_last_alone(in_a_batch, alone, survived):
    ledger = one_running()
    assert all(survives(ledger, loss) for loss in in_a_batch)
    assert [survives(ledger, loss, alone=0) for loss in alone] == survived


def test_losses_that_nothing_explains_are_not_borne_for_ever():
    ledger = one_running()
    assert [survives(ledger, KILL) for _ in range(MOST_LOSSES)] == [True] * (MOST_LOSSES - 1) + [False]


def test_only_those_that_ran_are_suspects_and_a_conviction_clears_the_rest():
    ledger = one_running()
    ledger.add([request(1, [2] * 20, 30)])
    ledger.place()

    def suspects_after(loss):
        _, failures = ledger.lose(0, loss)
        assert 1 not in failures
        ledger.join(0, capacity())
        return ledger.place()[0][0].suspects

    for _ in range(MOST_LOSSES - 1):
        assert suspects_after(KILL) == {0: 0}
    ledger.admit(1)
    assert suspects_after(Loss("it crashed", alone=0)) == {}
    assert 0 not in ledger and suspects_after(KILL) == {}


def test_a_prompt_is_scored_only_once():
    ledger = RequestTable(1, enable_prefix_caching=True)
    ledger.add([request(0, [1] * 20, 30, prompt_logprobs=0)])
    ledger.advance(SequenceUpdate(0, [1]))
    ledger.join(0, capacity())
    assert ledger.place()[0][0].sequences[0].sampling.prompt_logprobs is None


@pytest.mark.parametrize(("layout", "steps"), [("plain", 1), ("overlapped", 2), ("pipelined", 1)])
def test_a_suspect_runs_alone_every_step_that_may_have_been_in_flight(layout, steps):
    heard = []
    witness = IsolatingExecutor(FakeExecutor(capacity(), *LAYOUTS[layout]), heard.append)
    core, suspect = EngineCore(witness), request(0, [1, 2, 3], 10)
    witness.note(Add([suspect], {0: 0}))
    core.add(suspect)
    while core.has_work():
        core.step()
    assert heard.count(Alone(0)) == steps


def test_a_replica_that_came_back_smaller_gets_only_what_fits_while_another_is_up():
    ledger = RequestTable(2, enable_prefix_caching=True)
    ledger.join(0, capacity(max_model_len=16))
    ledger.join(1, capacity())
    ledger.add([request(0, [1] * 10, 30), request(1, [2] * 20, 4), request(2, [3] * 10, 4)])

    def placed():
        commands, failures = ledger.place()
        return {to: [each.seq_id for each in command.sequences] for to, command in commands.items()}, failures

    assert placed() == ({1: [0, 1], 0: [2]}, {})
    ledger.lose(1, KILL)
    commands, failures = placed()
    assert commands == {0: [0]} and "context of 21 tokens" in str(failures[1])


def test_a_long_queue_waits_for_whichever_replica_has_room():
    ledger = RequestTable(2, enable_prefix_caching=True)
    ledger.join(0, capacity(max_num_seqs=4))
    ledger.add(request(seq_id, [seq_id]) for seq_id in range(20))
    assert len(ledger.place()[0][0].sequences) == 7
    ledger.join(1, capacity(max_num_seqs=4))
    assert [each.seq_id for each in ledger.place()[0][1].sequences] == [*range(7, 14)]
    ledger.remove(0)
    assert ledger.place(unresponsive=[0]) == ({}, {})
    assert [each.seq_id for each in ledger.place()[0][0].sequences] == [14]


@pytest.mark.parametrize(("group", "priorities"), [(0, False), (None, True)])
def test_neither_many_choices_nor_a_queue_of_priorities_wait_outside_the_engines(group, priorities):
    ledger = RequestTable(2, True, priorities)
    ledger.join(0, capacity(max_num_seqs=4))
    ledger.add(replace(request(seq_id, [1]), group=group) for seq_id in range(20))
    ledger.add([replace(request(20, [2]), group=20)])
    assert len(ledger.place()[0][0].sequences) == 21


def test_restarts_back_off():
    assert [pause_before_restart(n) for n in (0, 1, 2, 3, 5, 6, 10**6)] == [0, 1, 2, 4, 16, 30, 30]
