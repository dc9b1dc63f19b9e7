from jumar.config.graphs import GraphMode
from jumar.engine.messages import DraftStats, EngineStats
from jumar.graph_reports import Fallback, graph_report
from jumar.replicas.totals import NO_STATS, after_restart, counters_only, total_graphs, total_stats

FALLBACK = Fallback("FULL", "the capture failed", "Update the driver.")


def test_the_report_claims_only_what_holds_on_every_replica():
    sound = graph_report(GraphMode.FULL, [1, 2, 4], True, (), ["b"], (), {"replayed": 5, "eager": 0})
    weak = graph_report(GraphMode.PIECEWISE, [1, 2], False, (), "ab", [FALLBACK], {"replayed": 1, "eager": 0})
    assert total_graphs([sound]) == sound
    assert total_graphs([sound, weak, weak, sound]) == weak | {"steps": {"replayed": 12, "eager": 0}}


def test_a_draft_models_steps_add_up_over_replicas_and_restarts():
    def report(steps):
        own = graph_report(GraphMode.FULL, [1], True, (), (), (), {"replayed": steps, "eager": 0})
        return own | {
            "draft": {"mode": "NONE", "verified": False, "steps": {"replayed": 0, "eager": 2 * steps}}
        }

    assert total_graphs([report(1), report(2)]) == after_restart(report(1), report(2)) == report(3)


def test_a_lost_process_keeps_its_counters_and_not_its_gauges():
    lost = EngineStats(1, 2, 3, 4, 5, 6, 7, DraftStats(2, 4, (2, 1)))
    assert total_stats([counters_only(lost), NO_STATS, lost]) == EngineStats(
        1, 2, 3, 4, 10, 12, 14, DraftStats(4, 8, (4, 2))
    )
