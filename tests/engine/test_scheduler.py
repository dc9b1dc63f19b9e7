"""The scheduling policy, by example."""

import sys
from dataclasses import replace

import pytest

from jumar.engine.core import EngineCore
from jumar.engine.scheduler import Scheduler
from jumar.errors import RequestError
from jumar.steps import PlacedImage, StepResult
from tests.support.fake_worker import VOCAB, Answer, FakeExecutor, capacity, finish, reference, request


def start(*requests, max_in_flight=1, caching=True, longest_chunk=0, **limits):
    worker = FakeExecutor(capacity(**limits), max_in_flight)
    core = EngineCore(worker, caching, longest_chunk=longest_chunk)
    for each in requests:
        worker.cache_keys[each.seq_id] = each.cache_keys
        core.add(each)
    return core, worker


def spans(worker):
    """For each step that ran something, the (start, count) of each sequence in it."""
    plans = [plan for plan in worker.plans if plan.chunks]
    return [{chunk.seq_id: (chunk.start, chunk.count) for chunk in plan.chunks} for plan in plans]


def cached_tokens(first, second, **options):
    core, worker = start(first, **options)
    finish(core)
    worker.cache_keys[second.seq_id] = second.cache_keys
    core.add(second)
    return core.step()[0].cached_tokens


def test_a_long_prompt_is_chunked_around_the_decodes():
    core, worker = start(request(0, [1, 2], 3), request(1, range(20), 1), max_num_batched_tokens=8)
    finish(core)
    assert spans(worker) == [{0: (0, 2), 1: (0, 6)}, {0: (2, 1), 1: (6, 7)}, {0: (3, 1), 1: (13, 7)}]


def test_no_more_sequences_run_than_the_budget_gives_a_token_each():
    scheduler = Scheduler(capacity(max_num_batched_tokens=2))
    for seq_id in range(3):
        scheduler.add(request(seq_id, [seq_id]))
        scheduler.propose(seq_id, [0])  # makes it sit out the steps until its result is in
    scheduler.schedule()
    assert scheduler.schedule().chunks == []


def test_a_small_prompt_does_not_overtake_one_that_waits_for_blocks():
    requests = request(0, range(30), 2), request(1, range(1, 41), 1), request(2, [7], 1)
    core, worker = start(*requests, num_blocks=16)
    finish(core)
    assert [list(step) for step in spans(worker)] == [[0], [0], [1, 2]]


def test_admission_leaves_room_for_the_running_to_grow():
    core, _ = start(request(0, [1] * 8, 4), request(1, [2] * 8, 4), max_model_len=16, num_blocks=4)
    finish(core)
    assert core.stats().preemptions == 0


def test_the_newest_is_preempted_and_resumes_first():
    requests = [request(seq_id, [seq_id] * 4, 12) for seq_id in range(3)]
    core, worker = start(*requests, max_model_len=16, num_blocks=4)
    answers = finish(core)
    assert [admission.seq_id for plan in worker.plans for admission in plan.admitted][:3] == [0, 1, 1]
    assert core.stats().preemptions > 0
    assert answers == {each.seq_id: reference(each) for each in requests}


def test_the_least_urgent_is_admitted_last_and_preempted_first():
    early, urgent = replace(request(0, [0] * 2, 12), priority=1), request(1, [1] * 3, 12)
    core, worker = start(early, max_model_len=16, num_blocks=4)
    core.step()
    core.add(replace(request(2, [2] * 4, 1), priority=2))
    core.add(urgent)
    assert finish(core)[1] == reference(urgent)
    assert [admission.seq_id for plan in worker.plans for admission in plan.admitted] == [0, 1, 0, 2]


def test_a_threshold_cuts_each_prompt_and_leaves_the_rest_to_the_next():
    core, worker = start(request(0, [1] * 12, 1), request(1, [2] * 7, 1), longest_chunk=5)
    finish(core)
    assert spans(worker) == [{0: (0, 5), 1: (0, 5)}, {0: (5, 5), 1: (5, 2)}, {0: (10, 2)}]


@pytest.mark.parametrize("limits", [{}, {"max_num_seqs": 30, "num_blocks": 16}], ids=["seats", "blocks"])
@pytest.mark.parametrize(("priority", "gets_in"), [(0, True), (1, False)])
def test_many_choices_make_way_for_a_newcomer_that_is_as_urgent(limits, priority, gets_in):
    choices = [replace(request(choice, [1], 40, choice=choice), group=0) for choice in range(24)]
    newcomer = replace(request(99, [2] * 9, 2), group=99, priority=priority)
    core, worker = start(*choices, **limits)
    answers = {each.seq_id: Answer() for each in choices}
    for update in core.step():
        answers[update.seq_id].add(update)
    core.add(newcomer)
    finish(core, answers)
    assert any(99 in step for step in spans(worker)[:6]) == gets_in
    assert answers == {each.seq_id: reference(each) for each in [*choices, newcomer]}


def test_only_one_prompt_at_a_time_is_amid_its_images():
    images = (PlacedImage(1, 2, 4, b"", None),)
    requests = [replace(request(seq_id, [seq_id] * 10, 1), images=images) for seq_id in range(2)]
    core, worker = start(*requests, request(2, [2] * 3, 1), longest_chunk=5)
    finish(core)
    assert spans(worker) == [{0: (0, 5), 2: (0, 3)}, {0: (5, 5), 1: (0, 5)}, {1: (5, 5)}]


def test_decoding_runs_ahead_of_its_results_but_not_past_max_tokens():
    scheduler = Scheduler(capacity())
    scheduler.add(request(0, [1, 2, 3], max_tokens=3))
    steps = [[(chunk.start, chunk.count) for chunk in scheduler.schedule().chunks] for _ in range(4)]
    assert steps == [[(0, 3)], [(3, 1)], [(4, 1)], []]


def test_a_result_in_flight_does_not_reach_a_new_sequence_under_the_same_id():
    scheduler = Scheduler(capacity())
    scheduler.add(request(0, [1]))
    old = scheduler.schedule()
    scheduler.abort(0)
    scheduler.add(request(0, [2]))
    new = scheduler.schedule()
    assert scheduler.update(old, StepResult([[5]])) == []
    assert scheduler.update(new, StepResult([[4]]))[0].tokens == [4]


@pytest.mark.parametrize(("length", "expected"), [(3, 0), (8, 4), (9, 8), (20, 12)])
def test_whole_blocks_are_reused_and_the_last_token_is_always_run(length, expected):
    assert cached_tokens(request(0, range(13), 1), request(1, range(length))) == expected


def test_generated_tokens_are_cached_for_the_next_turn():
    first = request(0, range(5), 8)
    assert cached_tokens(first, request(1, first.prompt + reference(first).tokens)) == 12


def test_nothing_is_reused_with_prefix_caching_off():
    assert cached_tokens(request(0, range(13)), request(1, range(13)), caching=False) == 0


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ((5, 7, b"cat"), (5, 7, b"cat"), 12),
        ((5, 7, b"cat"), (5, 7, b"dog"), 4),
        ((5, 7, b"cat"), (6, 8, b"cat"), 4),
        ((8, 9, b"cat"), (8, 9, b"dog"), 8),
        ((0, 13, b"salt"), (0, 14, b"salt"), 12),
    ],
)
def test_cache_keys_part_prompts_from_the_first_block_they_touch(first, second, expected):
    requests = request(0, range(13), cache_keys=(first,)), request(1, range(14), cache_keys=(second,))
    assert cached_tokens(*requests) == expected


def test_scoring_a_prompt_reads_no_cache():
    assert cached_tokens(request(0, range(13)), request(1, range(13), prompt_logprobs=0)) == 0


def test_choices_compute_their_prompt_once_and_hold_nobody_up():
    choices = [request(choice, range(18), 1, choice=choice) for choice in range(3)]
    core, worker = start(*choices, request(3, [9, 9], 1))
    finish(core)
    assert spans(worker) == [{0: (0, 18), 3: (0, 2)}, {1: (16, 2), 2: (16, 2)}]
    assert (core.stats().prefix_queries, core.stats().prefix_hits) == (56, 32)


def test_a_choice_takes_over_when_the_one_it_waits_for_is_aborted():
    scheduler = Scheduler(capacity())
    for choice in range(2):
        scheduler.add(request(choice, range(18)))
    scheduler.schedule()
    scheduler.abort(0)
    assert [(chunk.seq_id, chunk.start) for chunk in scheduler.schedule().chunks] == [(1, 0)]


@pytest.mark.parametrize(("length", "max_tokens"), [(1, 0), (10, 0), (64, 5)])
def test_a_sequence_with_no_room_for_tokens_only_scores_its_prompt(length, max_tokens):
    core, _ = start(request(0, range(length), max_tokens, prompt_logprobs=0), max_num_batched_tokens=4)
    answer = finish(core)[0]
    assert (answer.tokens, answer.finish_reason) == ([], "length")
    assert [entry.token for entry in answer.prompt_scores] == list(range(1, length))


def test_a_draft_is_kept_up_to_its_first_wrong_token():
    only = request(0, [1, 2, 3], 6)
    truth = reference(only).tokens
    core, worker = start(only)
    core.scheduler.propose(0, [*truth[:2], VOCAB, VOCAB])
    assert finish(core)[0].tokens == truth
    assert spans(worker) == [{0: (0, 7)}, {0: (5, 1)}, {0: (6, 1)}, {0: (7, 1)}]


def test_a_rejected_position_stays_out_of_the_prefix_cache():
    first = request(0, [1, 2, 3])
    core, _ = start(first)
    core.scheduler.propose(0, [VOCAB])
    [update] = core.step()
    core.abort([0])
    second = request(1, [*first.prompt, *update.tokens, 5])
    core.add(second)
    assert finish(core) == {1: reference(second)}
    assert core.stats().prefix_hits == 0


def test_a_draft_lines_up_behind_tokens_in_flight():
    only = request(0, [1, 2, 3], 8)
    core, worker = start(only, max_in_flight=2)
    core.step()
    core.scheduler.propose(0, reference(only).tokens[1:])
    finish(core)
    assert spans(worker) == [{0: (0, 3)}, {0: (3, 1)}, {0: (4, 6)}]


def test_a_draft_takes_no_budget_from_other_sequences():
    core, worker = start(request(0, [1], 20), request(1, [2] * 5), max_num_batched_tokens=8)
    core.scheduler.propose(0, [0] * 10)
    core.step()
    assert spans(worker) == [{0: (0, 3), 1: (0, 5)}]


@pytest.mark.parametrize("bad", [request(0, [1]), request(1, []), request(1, range(65))])
def test_a_request_that_could_never_run_is_refused(bad):
    core, _ = start(request(0, [1]))
    with pytest.raises(RequestError):
        core.add(bad)
    assert list(finish(core)) == [0]


def test_work_per_request_does_not_grow_with_the_queue():
    def lines_per_request(count):
        """Counts lines of Python, which unlike time is the same on a busy machine."""
        lines = 0

        def trace(frame, event, arg):
            nonlocal lines
            lines += 1
            return trace

        scheduler, previous = Scheduler(capacity()), sys.gettrace()
        sys.settrace(trace)
        try:
            for seq_id in range(count):
                scheduler.add(request(seq_id, [seq_id] * 6, 3))
            for seq_id in range(0, count, 2):
                scheduler.abort(seq_id)
            while scheduler.has_work():
                plan = scheduler.schedule()
                scheduler.update(plan, StepResult([[0] * chunk.samples for chunk in plan.chunks]))
        finally:
            sys.settrace(previous)
        return lines / count

    assert lines_per_request(2560) < 1.05 * lines_per_request(256)
