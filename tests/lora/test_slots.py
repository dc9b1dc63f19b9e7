"""The scheduler's slots, against a worker with no model that checks what each chunk's slot holds."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from jumar.engine.core import EngineCore
from jumar.steps import Adapter
from tests.support.fake_worker import FakeExecutor, capacity, finish, reference, request


class WithSlots(FakeExecutor):
    def __init__(self, limits, max_in_flight):
        super().__init__(limits, max_in_flight)
        self.held, self.wanted, self.loads = {-1: None}, {}, []

    def control(self, name, slot, adapter):
        assert name == "load_adapter" and 0 <= slot < self.capacity.max_loras
        self.held[slot] = adapter.digest
        self.loads.append(adapter.digest.decode())

    def submit(self, plan):
        assert all(self.held[chunk.adapter_slot] == self.wanted[chunk.seq_id] for chunk in plan.chunks)
        super().submit(plan)


def core_with(max_in_flight=1, **limits):
    return EngineCore(WithSlots(capacity(steps_in_flight=max_in_flight, **limits), max_in_flight))


def add(core, name, prompt=(1, 2), max_tokens=4, served=False):
    """An empty name is the base model."""
    seq_id, digest = len(core.executor.wanted), name.encode() or None
    keys = ((0, 1, digest),) if digest else ()
    core.executor.wanted[seq_id], core.executor.cache_keys[seq_id] = digest, keys
    own = request(seq_id, prompt, max_tokens, keys)
    core.add(own := replace(own, adapter=digest and Adapter(digest, {}), group=seq_id if served else None))
    return own


@given(
    st.lists(
        st.tuples(st.sampled_from(["", *"abcd"]), st.integers(1, 20), st.integers(0, 9), st.integers(0, 3))
    ),
    st.integers(1, 3),
    st.integers(1, 2),
    st.booleans(),
    st.sampled_from([{}, {"num_states": 9}]),
)
def test_every_sequence_runs_in_its_adapters_slot(arrivals, slots, in_flight, served, hybrid):
    limits = {"num_blocks": 10, "max_model_len": 32, "max_num_seqs": 4, "max_num_batched_tokens": 12}
    core, requests, tokens = core_with(in_flight, max_loras=slots, **limits, **hybrid), [], {}
    for name, length, max_tokens, steps in arrivals:
        requests.append(add(core, name, [1] * length, max_tokens, served))
        for update in [update for _ in range(steps) for update in core.step()]:
            tokens.setdefault(update.seq_id, []).extend(update.tokens)
    for seq_id, answer in finish(core).items():
        tokens.setdefault(seq_id, []).extend(answer.tokens)
    assert tokens == {own.seq_id: reference(own).tokens for own in requests}


def test_a_free_slot_is_reused_least_recently_first():
    core = core_with(max_loras=2)
    for name in "abacab":
        add(core, name)
        finish(core)
    assert core.executor.loads == list("abcb")


def test_others_pass_a_sequence_that_waits_for_a_slot():
    core = core_with(max_loras=1)
    for name in ["a", "b", "", "a", "b"]:
        add(core, name)
    assert [update.seq_id for update in core.step()] == [0, 2, 3]
    finish(core)
    assert core.executor.loads == list("ab")


def test_a_stream_of_requests_for_a_busy_slot_starves_no_other_adapter():
    core, finished = core_with(max_loras=1), []
    add(core, "a", served=True)
    core.step()
    waiter = add(core, "b", range(6), served=True)
    for _ in range(20):
        add(core, "a", served=True)
        finished += [update.seq_id for update in core.step() if update.finish_reason]
    assert waiter.seq_id in finished
