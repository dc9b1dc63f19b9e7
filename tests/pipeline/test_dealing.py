"""What the plans in a pipeline look like. tests/engine has the scheduler's properties, with stages too."""

import pytest

from jumar.engine.core import EngineCore
from tests.support.fake_worker import FakeExecutor, capacity, finish, request


def pipeline(stages, **limits):
    worker = FakeExecutor(capacity(**limits), stages, stages)
    return EngineCore(worker, enable_prefix_caching=False), worker


@pytest.mark.parametrize(("stages", "sizes"), [(2, {6}), (3, {4}), (5, {2, 3})])
def test_decodes_are_dealt_evenly(stages, sizes):
    core, worker = pipeline(stages, max_num_seqs=12, num_blocks=200)
    for seq_id in range(12):
        core.add(request(seq_id, [1], max_tokens=40))
    finish(core)
    assert {len(plan.chunks) for plan in worker.plans[20:60]} == sizes


def test_the_deal_evens_out_again_when_one_plans_sequences_end():
    core, worker = pipeline(2)
    for seq_id in range(8):
        core.add(request(seq_id, [1], max_tokens=3 if seq_id < 4 else 30))
    finish(core)
    assert {len(plan.chunks) for plan in worker.plans[12:40]} == {2}


def test_chunks_of_one_prompt_follow_each_other_but_its_decodes_do_not():
    core, worker = pipeline(3)
    core.add(request(0, [1] * 30, max_tokens=9))
    core.step()
    assert [(chunk.start, chunk.count) for plan in worker.plans for chunk in plan.chunks] == [
        (0, 8),
        (8, 8),
        (16, 8),
    ]
    for _ in range(6):
        core.step()
    assert not worker.queue and worker.plans[-1].chunks[0].start == 32


def test_a_long_queue_fills_the_budget():
    core, worker = pipeline(2, max_num_batched_tokens=16, num_blocks=200)
    for seq_id in range(8):
        core.add(request(seq_id, [1] * 40))
    core.step()
    assert [sum(chunk.count for chunk in plan.chunks) for plan in worker.plans] == [16, 16]
