"""What auditing and capturing graphs found: plain data, which crosses processes and needs no torch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from jumar.config.graphs import GraphKind, GraphMode

HazardKind = Literal["host_read", "data_dependent_shape", "host_to_device_copy", "host_value"]


@dataclass(frozen=True)
class Hazard:
    """Something that a graph cannot capture, or would capture wrongly."""

    kind: HazardKind
    op: str
    module: str
    """The innermost module that was running, as `named_modules` calls it."""
    file: str
    line: int
    advice: str

    def __str__(self) -> str:
        what = self.kind.replace("_", " ")
        return f"{self.file}:{self.line}: {self.op} in {self.module or 'the root module'} ({what}). {self.advice}"


@dataclass(frozen=True)
class Fallback:
    """One step down from the graphs that were asked for."""

    lost: str
    reason: str
    remedy: str

    def __str__(self) -> str:
        return f"Gave up {self.lost}: {self.reason.rstrip('.')}. {self.remedy}"


@dataclass(frozen=True)
class CaptureFailure:
    """Why one attempt to capture and verify did not succeed."""

    reason: str
    remedy: str = "Pass enforce_eager=True to skip graphs; `jumar check` shows what the audit finds."
    exhausted: bool = False
    """The device ran out of streams or memory, so fewer sizes may fit."""
    uncapturable: bool = False
    """The device refused one operator, as it does a host read, so the rest may be captured around it."""
    hung: bool = False
    captured_runs: int = 0
    kind: GraphKind | None = None
    size: int | None = None
    """With `kind`, the graph that failed, if that is known."""
    hazards: tuple[Hazard, ...] = ()
    """Hazards that the audit's passes had not reached."""
    more_pieces: frozenset[str] = frozenset()
    """Modules to run eagerly as well. If there are any, the same mode is worth another try."""
    harmless: bool = False
    """The device refused nothing and no wrong graph has run, so the worker is still fit to use."""


def graph_report(
    mode: GraphMode,
    sizes: Iterable[int],
    verified: bool,
    hazards: Iterable[Hazard],
    pieces: Iterable[str],
    fallbacks: Iterable[Fallback],
    steps: Mapping[str, int],
) -> dict[str, Any]:
    return {
        "mode": mode.value,
        "sizes": sorted(set(sizes)),
        "verified": verified,
        "hazards": [asdict(hazard) for hazard in hazards],
        "pieces": sorted(pieces),
        "fallbacks": [asdict(fallback) for fallback in fallbacks],
        "steps": dict(steps),
    }


def merge_stage_reports(reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One report for a pipeline: the worst stage's. Stages differ only once one has given its graphs up."""

    def of_any(key: str) -> list[Any]:
        entries = [entry for report in reports for entry in report[key]]
        return [entry for index, entry in enumerate(entries) if entry not in entries[:index]]

    worst = max(reports, key=lambda r: (list(GraphMode).index(GraphMode(r["mode"])), r["steps"]["eager"]))
    verified = all(report["verified"] for report in reports)
    return worst | {"verified": verified} | {key: of_any(key) for key in ("hazards", "pieces", "fallbacks")}
