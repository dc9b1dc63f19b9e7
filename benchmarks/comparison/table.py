"""The results as Markdown."""

from statistics import median

from comparison.engines import JUMAR
from comparison.limits import LIMITS
from comparison.results import COSTS, MACHINE, Row, summarize

LABELS = {
    "prefill": "prefill",
    "decode": "decode",
    "16-way": "16-way",
    "long prefill": "prefill of 4,096",
    "long decode": "decode after 4,096",
    "first start": "first start, s",
    "start-up": "second start, s",
    "peak memory": "peak memory, MiB",
}


def markdown(runs: list[dict]) -> str:
    rows = summarize(runs)
    speeds = [row for row in rows if row.figure not in COSTS]
    costs = [row for row in rows if row.figure in COSTS]
    engines = sorted(
        {name for row in rows for name in row.cells}, key=lambda name: (name != JUMAR, name.lower())
    )
    parts = [_machine(runs)]
    if speeds:
        last = ("Share of limit", [f"{r.share_of_limit:.0%}" if r.share_of_limit else "" for r in speeds])
        parts.append(_table("Tokens a second", speeds, engines, *last))
    if costs:
        imports = [row.machine.get("import torch") if row.figure == "first start" else None for row in costs]
        parts.append(_table("Lower is better", costs, engines, "`import torch`", list(map(_number, imports))))
    return "\n\n".join(filter(None, [*parts, _notes(rows)]))


def _machine(runs: list[dict]) -> str:
    machines = sorted({f"{run['processor']}, {run['threads']} threads" for run in runs})
    samples = [sample for run in runs for sample in run["samples"] if sample["engine"] == MACHINE]
    limits = [
        f"{name} {median(values):.0f} {unit} ({min(values):.0f} to {max(values):.0f})"
        for name, unit in LIMITS.items()
        if (values := [sample["value"] / 1e9 for sample in samples if sample["figure"] == name])
    ]
    versions = {name: version for run in runs for name, version in run["versions"].items()}
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    lines = ["; ".join(machines), software, "Limits: " + ", ".join(limits) if limits else ""]
    return "\n".join(f"{line}." for line in lines if line)


def _table(title: str, rows: list[Row], engines: list[str], last_title: str, last_column: list[str]) -> str:
    header = ["Model", "Bits", title, *engines, "Jumar / better peer", last_title, "Repeats"]
    lines = [header, ["---"] * 3 + ["---:"] * (len(header) - 3)]
    for row, last in zip(rows, last_column, strict=True):
        values = [_number(row.value(engine)) for engine in engines]
        ratio = f"{row.ratio:.2f}{'†' * row.spans_runs}" if row.ratio else ""
        repeats = min((cell.repeats for cell in row.cells.values() if cell.repeats), default=0)
        lines.append([row.shape, str(row.bits), LABELS[row.figure], *values, ratio, last, str(repeats)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _notes(rows: list[Row]) -> str:
    notes = [
        f"- {engine} is left out of {row.shape} in {row.bits} bits: {cell.reason}"
        for row in rows
        for engine, cell in row.cells.items()
        if cell.reason
    ]
    if any(row.ratio and row.spans_runs for row in rows):
        notes.append("- † The engines were timed in different runs, so the ratio is less certain.")
    return "\n".join(dict.fromkeys(notes))


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
