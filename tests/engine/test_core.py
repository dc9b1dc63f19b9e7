import pickle

import pytest

from jumar.engine.core import EngineCore
from jumar.engine.messages import EngineStats
from jumar.engine.sequence import Sequence
from jumar.errors import EngineError
from tests.support.fake_worker import FakeExecutor, capacity, finish, reference, request


@pytest.fixture(params=[1, 3], ids=["serial", "overlapped"])
def worker(request):
    return FakeExecutor(capacity(), max_in_flight=request.param)


@pytest.fixture
def core(worker):
    return EngineCore(worker)


def assert_usable(core, worker):
    again = request(9, range(13))
    core.add(again)
    assert finish(core) == {9: reference(again)}
    assert core.stats().used_blocks == 0
    assert not worker.residents


def test_an_idle_engine_sends_nothing(core, worker):
    assert not core.has_work()
    assert core.step() == []
    assert worker.plans == []


def test_a_step_fills_the_queue_and_collects_one_result(core, worker):
    core.add(request(0, [1, 2], 10))
    [update] = core.step()
    assert len(update.tokens) == 1
    assert len(worker.plans) == worker.max_in_flight


def test_the_prompt_is_left_as_it_was(core):
    only = request(0, [1, 2, 3])
    core.add(only)
    finish(core)
    assert only.prompt == [1, 2, 3]


def test_messages_pickle(core):
    only = request(0, [1, 2, 3], cache_keys=((0, 1, b"salt"),), logprobs=0, prompt_logprobs=0)
    core.add(only)
    messages = only, core.step(), core.stats()
    assert pickle.loads(pickle.dumps(messages)) == messages


def test_abort_frees_blocks_at_once_and_then_tells_the_workers(core, worker):
    core.add(request(0, range(9), 20))
    core.step()
    core.abort([0, 0, 404])
    assert core.stats() == EngineStats(0, 0, 0, 64, preemptions=0, prefix_queries=9, prefix_hits=0)
    assert core.has_work()
    assert finish(core) == {}
    assert not worker.residents


def test_resetting_the_prefix_cache_forgets_it(core):
    for seq_id in range(2):
        core.add(request(seq_id, range(13)))
        finish(core)
        core.control("reset_prefix_cache")
    assert core.stats().prefix_hits == 0


@pytest.mark.parametrize(
    ("fault", "value"), [("fail_next_submit", True), ("fail_after_chunks", 0), ("fail_after_chunks", 1)]
)
def test_the_engine_survives_an_interrupted_executor(core, worker, fault, value):
    core.add(request(0, [5], 20))
    core.step()
    core.add(request(1, range(13)))
    setattr(worker, fault, value)
    with pytest.raises(KeyboardInterrupt):
        core.step()
    core.abort([0, 1])
    assert_usable(core, worker)


@pytest.mark.parametrize("method", ["next_chunk", "advance"])
def test_the_engine_survives_an_interrupt_inside_the_scheduler(core, worker, monkeypatch, method):
    def interrupt(*args):
        raise KeyboardInterrupt

    core.add(request(0, range(13)))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Sequence, method, interrupt)
        core.step()
    core.abort([0])
    assert_usable(core, worker)


def test_a_closed_engine_says_so(core, worker):
    assert core.control("graph_report") == {"mode": "NONE"}
    core.close()
    assert worker.closed
    for call in (core.step, lambda: core.control("graph_report"), lambda: core.add(request(0, [1]))):
        with pytest.raises(EngineError, match="closed"):
            call()
