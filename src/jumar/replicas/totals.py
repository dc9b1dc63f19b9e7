"""Sums statistics and graph reports over the replicas, and over the restarts of one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from jumar.config.graphs import GraphMode
from jumar.engine.messages import DraftStats, EngineStats

NO_STATS = EngineStats(0, 0, 0, 0, 0, 0, 0)
_MODES = [mode.value for mode in GraphMode]


def total_stats(each: Sequence[EngineStats]) -> EngineStats:
    names = [name for name in EngineStats.__dataclass_fields__ if name != "drafts"]
    sums: dict[str, Any] = {name: sum(getattr(stats, name) for stats in each) for name in names}
    if drafts := [stats.drafts for stats in each if stats.drafts]:
        accepted = tuple(map(sum, zip_longest(*(own.accepted for own in drafts), fillvalue=0)))
        sums["drafts"] = DraftStats(sum(d.drafts for d in drafts), sum(d.tokens for d in drafts), accepted)
    return EngineStats(**sums)


def counters_only(stats: EngineStats) -> EngineStats:
    return replace(stats, running=0, waiting=0, used_blocks=0, total_blocks=0)


def total_graphs(reports: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """One report for all replicas: the worst mode, the common sizes, and every hazard and fallback."""

    def union(key: str) -> list[Any]:
        items = [item for report in reports for item in report[key]]
        return list({repr(item): item for item in items}.values())

    total = _outline(reports) | {
        "sizes": sorted(set.intersection(*(set(report["sizes"]) for report in reports))),
        "hazards": union("hazards"),
        "pieces": sorted(union("pieces")),
        "fallbacks": union("fallbacks"),
    }
    if "draft" in reports[0]:
        total["draft"] = _outline([report["draft"] for report in reports])
    return {key: total[key] for key in reports[0]}


def after_restart(report: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
    """A process's report, with the steps of those before it counted in."""
    total = {**report, "steps": _total_steps([earlier.get("steps", {}), report["steps"]])}
    if "draft" in report:
        total["draft"] = after_restart(report["draft"], earlier.get("draft", {}))
    return total


def _outline(reports: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {
        "mode": max((report["mode"] for report in reports), key=_MODES.index),
        "verified": all(report["verified"] for report in reports),
        "steps": _total_steps([report["steps"] for report in reports]),
    }


def _total_steps(each: Sequence[Mapping[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for steps in each:
        total.update(steps)
    return dict(total)
