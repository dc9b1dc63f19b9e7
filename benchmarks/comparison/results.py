"""The results file, which is a list of runs, and the rows that it boils down to."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from statistics import median

from comparison.engines import JUMAR
from comparison.limits import LIMITS, rate_at_limit
from comparison.shapes import SHAPES

RATES = ("prefill", "decode", "16-way", "long prefill", "long decode")
COSTS = ("first start", "start-up", "peak memory")
MACHINE = "machine"
"""Stands in for the engine in samples of the limits and of `import torch`."""


class Recorder:
    """Adds one run to a results file, and saves it after every sample."""

    def __init__(self, path: Path, **description: object) -> None:
        self._path = path
        self._samples: list[dict] = []
        started = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
        self._runs = [*(load([path]) if path.exists() else [])]
        self._runs.append({"started": started, **description, "samples": self._samples})

    def add(self, shape: str, bits: int, figure: str, engine: str, **outcome: object) -> None:
        """The outcome is a `value`, perhaps with a `variant`, or else a `reason` why there is none."""
        self._samples.append({"shape": shape, "bits": bits, "figure": figure, "engine": engine, **outcome})
        draft = self._path.with_name(self._path.name + ".draft")
        draft.write_text(json.dumps(self._runs, indent=1) + "\n")
        draft.replace(self._path)


def load(paths: Iterable[Path]) -> list[dict]:
    """The runs in all of the files, oldest first."""
    runs = [run for path in paths for run in json.loads(path.read_text())]
    return sorted(runs, key=lambda run: run["started"])


@dataclass(frozen=True)
class Cell:
    run: int
    value: float | None = None
    repeats: int = 0
    reason: str | None = None


@dataclass(frozen=True)
class Row:
    shape: str
    bits: int
    figure: str
    cells: dict[str, Cell]
    machine: dict[str, float]
    """The limits and the time of `import torch`, as measured beside Jumar's cell."""

    def value(self, engine: str) -> float | None:
        return self.cells[engine].value if engine in self.cells else None

    @property
    def spans_runs(self) -> bool:
        return len({cell.run for cell in self.cells.values() if cell.value}) > 1

    @property
    def ratio(self) -> float | None:
        """Jumar over the better peer."""
        judged = (name for name in self.cells if name != JUMAR)
        ours, theirs = self.value(JUMAR), list(filter(None, map(self.value, judged)))
        return ours / (max if self.figure in RATES else min)(theirs) if ours and theirs else None

    @property
    def share_of_limit(self) -> float | None:
        ours = self.value(JUMAR)
        if not (ours and LIMITS.keys() <= self.machine.keys()):
            return None
        limit = rate_at_limit(SHAPES[self.shape], self.bits, self.figure, self.machine)
        return limit and ours / limit


def summarize(runs: list[dict]) -> list[Row]:
    """Each cell comes from the newest run that has it, so that a rerun replaces what it measured again."""
    cells: dict[tuple, dict[str, Cell]] = defaultdict(dict)
    machines: dict[tuple, dict[str, float]] = defaultdict(dict)
    for index, run in enumerate(runs):
        for (shape, bits, figure, engine), samples in _grouped(run["samples"]):
            cell = _cell(index, figure, samples)
            if engine == MACHINE:
                machines[index, shape, bits][figure] = cell.value
            else:
                cells[shape, bits, figure][engine] = cell
    rows = []
    for (shape, bits, figure), row in cells.items():
        run = row[JUMAR].run if JUMAR in row else None
        rows.append(Row(shape, bits, figure, row, machines[run, shape, bits]))
    return sorted(rows, key=lambda r: (list(SHAPES).index(r.shape), -r.bits, (RATES + COSTS).index(r.figure)))


def _grouped(samples: list[dict]) -> Iterator[tuple[tuple, list[dict]]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample["shape"], sample["bits"], sample["figure"], sample["engine"]].append(sample)
    return iter(groups.items())


def _cell(run: int, figure: str, samples: list[dict]) -> Cell:
    """The median of the engine's best variant."""
    variants = defaultdict(list)
    for sample in samples:
        if "value" in sample:
            variants[sample.get("variant")].append(sample["value"])
    if not variants:
        return Cell(run, reason=samples[-1]["reason"])
    best = (min if figure in COSTS else max)(variants.values(), key=median)
    return Cell(run, median(best), len(best))
