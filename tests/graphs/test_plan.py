"""Which graphs are planned, and what follows a failure."""

from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jumar.config.compilation import parse_compilation_config
from jumar.config.graphs import GraphKind, GraphMode, GraphSupport
from jumar.graph_reports import CaptureFailure
from jumar.graphs.findings import OUTSIDE, Findings, merge_findings
from jumar.graphs.plan import GraphPlanner, default_sizes
from jumar.steps import Capacity

LAYERS = [f"layers.{index}" for index in range(28)]
ATTENTION = frozenset(f"{layer}.attn" for layer in LAYERS)
CALLS = tuple(
    ("", layer, *inner) for layer in LAYERS for inner in [(), (f"{layer}.attn",), (f"{layer}.mlp",)]
)
CLEAN = Findings((), frozenset(), CALLS, frozenset(), frozenset())


def planner(config=None, findings=CLEAN, sequences=256, rows=8192, attention="any", **support):
    capacity = Capacity(4096, sequences, rows, 16, 1000, sequences)
    support = GraphSupport(attention, **support)
    return GraphPlanner(parse_compilation_config(config), support, capacity, findings, ATTENTION)


def sizes(plan, kind=None):
    return sorted({key.size for key in plan.graphs if kind in (None, key.kind)})


def runs(plan):
    return sum(len(CLEAN.outermost(plan.pieces[key.kind])) + 1 for key in plan.graphs)


def ladder(planner, fail):
    """The plans that are tried when each one fails as `fail` says."""
    plans = [planner.plan()]
    while plans[-1].graphs:
        planner.step_down(plans[-1], fail(plans[-1]))
        plans.append(planner.plan())
    return plans


def test_default_sizes_are_vllms_and_the_largest_is_captured_first():
    plan = planner().plan()
    assert [key.size for key in plan.graphs] == [*range(512, 0, -8), 4, 2, 1]
    assert default_sizes(3) == [1, 2, 3]


@pytest.mark.parametrize(
    ("limits", "ending"),
    [
        ({"sequences": 4, "rows": 20}, [1, 2, 4, 8, 16, 20]),
        ({"sequences": 3, "rows": 3}, [1, 2, 3]),
        ({"sequences": 1000}, [504, 512, 1000]),
        ({"config": {"max_capture_size": 12}}, [1, 2, 4, 8, 12]),
        ({"config": {"cudagraph_capture_sizes": [3, 50, 99]}, "sequences": 8, "rows": 40}, [3, 40]),
    ],
)
def test_sizes_end_at_the_batch_limits(limits, ending):
    assert sizes(planner(**limits).plan())[-len(ending) :] == ending


def test_a_back_end_that_skips_padding_gets_one_graph_for_all_batches():
    assert sizes(planner(skips_padding=True, max_default_sizes=1).plan()) == [8192]


def test_decode_graphs_stop_at_the_most_sequences():
    plan = planner(attention="decode", sequences=20).plan()
    assert plan.mode is GraphMode.FULL_AND_PIECEWISE
    assert sizes(plan, GraphKind.DECODE) == [1, 2, 4, 8, 16, 20]
    assert (plan.pieces[GraphKind.DECODE], plan.pieces[GraphKind.PIECEWISE]) == (frozenset(), ATTENTION)


def test_thinning_drops_the_sizes_that_save_the_least_padding():
    assert len(sizes(planner(attention="none", max_runs=1920).plan())) == 66
    kept = sizes(planner(attention="none", max_runs=29 * 10).plan())
    assert len(kept) == 10 and kept[0] == 1 and kept[-2:] == [256, 512]
    assert all(larger <= 4 * smaller for smaller, larger in pairwise(kept))


@given(st.sampled_from(["any", "decode", "none"]), st.integers(1, 2500), st.integers(1, 600))
def test_a_plan_keeps_to_the_budget_and_serves_the_largest_decode_batch(attention, budget, sequences):
    plan = planner(attention=attention, max_runs=budget, sequences=sequences).plan()
    assert runs(plan) <= budget
    assert plan.graphs[0].size >= sequences if plan.graphs else attention == "none" and budget < 29


def test_only_sizes_that_the_user_listed_are_reported_as_lost():
    assert not planner(max_runs=2).plan().fallbacks
    own = planner({"cudagraph_capture_sizes": [1, 8, 9, 256]}, max_runs=3)
    own.plan()
    assert [fallback.lost for fallback in own.plan().fallbacks] == ["capture sizes [8]"]


@pytest.mark.parametrize(
    ("attention", "asked", "mode"),
    [("decode", "FULL", "FULL_AND_PIECEWISE"), ("none", "FULL_DECODE_ONLY", "PIECEWISE")],
)
def test_a_mode_that_the_device_lacks_is_given_up_aloud(attention, asked, mode):
    plan = planner({"cudagraph_mode": asked}, attention=attention).plan()
    assert (plan.mode.value, [fallback.lost for fallback in plan.fallbacks]) == (mode, [asked])


def test_eager_mode_gives_nothing_up():
    plan = planner(0).plan()
    assert (plan.mode, plan.graphs, plan.fallbacks) == (GraphMode.NONE, (), ())


@pytest.mark.parametrize(
    ("fail", "modes"),
    [
        (lambda plan: CaptureFailure("crashed"), [mode.value for mode in GraphMode]),
        (lambda plan: CaptureFailure("hung", hung=True), ["FULL", "FULL_AND_PIECEWISE", "NONE"]),
        (
            lambda plan: CaptureFailure("wrong", kind=plan.graphs[0].kind),
            ["FULL", "FULL_AND_PIECEWISE", "FULL_DECODE_ONLY", "NONE"],
        ),
        (
            lambda plan: CaptureFailure("wrong", kind=plan.graphs[-1].kind),
            ["FULL", "FULL_AND_PIECEWISE", "PIECEWISE", "NONE"],
        ),
    ],
    ids=["crash", "hang", "pieces fail", "decodes fail"],
)
def test_a_kind_of_graph_that_failed_is_not_tried_again(fail, modes):
    plans = ladder(planner(), fail)
    assert [plan.mode.value for plan in plans] == modes
    assert [fallback.lost for fallback in plans[-1].fallbacks] == modes[:-1]


def test_exhaustion_brings_fewer_sizes_three_times_and_then_a_simpler_mode():
    def fail(plan):
        return CaptureFailure("full", exhausted=True, captured_runs=runs(plan) - 1, kind=plan.graphs[0].kind)

    plans = ladder(planner(), fail)
    assert [len(plan.graphs) for plan in plans[:4]] == [67, 49, 36, 26]
    assert [plan.mode.value for plan in plans] == ["FULL"] * 4 + ["FULL_DECODE_ONLY", "NONE"]


def test_new_pieces_keep_the_mode_and_known_ones_do_not():
    failure = CaptureFailure("late", more_pieces=frozenset(["layers.3.mlp"]), kind=GraphKind.WHOLE)
    _, second, third, *_ = ladder(planner(), lambda plan: failure)
    assert (second.mode, second.hazard_pieces, second.fallbacks) == (GraphMode.FULL, {"layers.3.mlp"}, ())
    assert third.mode is GraphMode.FULL_AND_PIECEWISE


@pytest.mark.parametrize("piece", [OUTSIDE, ""])
def test_a_piece_around_the_whole_model_means_no_graphs(piece):
    plan = planner(findings=replace(CLEAN, pieces=frozenset([piece]))).plan()
    assert (plan.mode, plan.fallbacks[0].lost) == (GraphMode.NONE, "all graphs")


def test_modules_that_only_one_pass_calls_count_towards_the_budget():
    prefill, decode = (replace(CLEAN, calls=(*CALLS, ("", name))) for name in ("prefill", "decode"))
    assert merge_findings([prefill, decode]).outermost({"prefill", "decode", "layers.0"}) == [
        "layers.0",
        "prefill",
        "decode",
    ]
