"""The results, and the targets that they are held against."""

from typing import NamedTuple

ONE_STREAM, BATCH, START, ATTENTION = "one stream", "batch", "start to first token", "attention"


class Row(NamedTuple):
    name: str
    verdict: str
    """ok, FAILED or skipped; nothing for a figure."""
    detail: str
    value: float | None = None


def _targets(figures: dict[str, float]) -> list[Row]:
    """Those for an H100, of which each is judged if its figures were measured."""
    one, eager, batch, start = (
        figures.get(name)
        for name in (f"graphs: {ONE_STREAM}", f"eager: {ONE_STREAM}", f"graphs: {BATCH}", f"graphs: {START}")
    )
    slowest = min((value for name, value in figures.items() if name.startswith(ATTENTION)), default=0)
    targets = [
        (ONE_STREAM, one, "at least 600 tokens/s", lambda rate: rate >= 600),
        (f"{ONE_STREAM} over eager", one and eager and one / eager, "at least 3", lambda ratio: ratio >= 3),
        (BATCH, batch, "at least 16,000 tokens/s", lambda rate: rate >= 16_000),
        (START, start, "under 15 s", lambda seconds: seconds < 15),
        (f"{ATTENTION} at its worst", 100 * slowest, "at least 70% of flash", lambda share: share >= 70),
    ]
    return [
        Row(f"H100 target: {name}", "met" if reaches(value) else "missed", f"{value:,.1f}; wanted {wanted}")
        for name, value, wanted, reaches in targets
        if value
    ]


def as_text(rows: list[Row], judge_speed: bool) -> str:
    if judge_speed:
        rows = rows + _targets({row.name: row.value for row in rows if row.value})
    width = max(len(row.name) for row in rows)
    return "\n".join(f"{row.verdict:<8}{row.name:<{width}}  {row.detail}" for row in rows)
