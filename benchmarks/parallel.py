"""What a second core gives on the 16-way workload, by each kind of parallelism. Linux only.

All layouts stay loaded and take turns. A ratio compares runs of one round, so that drift falls on both sides.
"""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

from comparison.engines import Launch
from comparison.shapes import QWEN3, SHAPES
from comparison.workloads import WORKLOADS
from comparison.workspace import DEFAULT_FOLDER, Workspace, say

from jumar.cli.bench import WARM_UP, BenchProcess, Workload
from jumar.errors import JumarError

WORKLOAD = WORKLOADS["16-way"]
DOUBLED = replace(WORKLOAD, requests=2 * WORKLOAD.requests)
BASELINE = "one-core"


@dataclass(frozen=True)
class Layout:
    options: Mapping[str, int] = field(default_factory=dict)
    cores: int = 2
    threads: int = 1
    """Of each worker."""
    workloads: tuple[Workload, ...] = (WORKLOAD,)


LAYOUTS = {
    BASELINE: Layout(cores=1),
    "replicas": Layout({"data_parallel_size": 2}, workloads=(WORKLOAD, DOUBLED)),
    "pipeline": Layout({"pipeline_parallel_size": 2}),
    "tensor": Layout({"tensor_parallel_size": 2}),
    "threads": Layout(threads=2),
}

Row = tuple[str, Workload]


def physical_cores() -> list[int]:
    """One hardware thread of each core that this process may use."""
    by_core: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        by_core.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return list(by_core.values())


@contextmanager
def pinned(cores: Sequence[int]) -> Iterator[None]:
    """A process that starts meanwhile keeps to these cores, and so do all of its own children."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def start(layout: Layout, model: Path, bits: int) -> BenchProcess:
    options = {
        "model": model,
        "device": "cpu",
        "quantization": "int8" if bits == 8 else None,
        "enable_startup_cache": False,  # only some layouts could use it
        **layout.options,
    }
    environment = {"JUMAR_NUM_THREADS": str(layout.threads), "JUMAR_LOGGING_LEVEL": "WARNING"}
    with pinned(physical_cores()[: layout.cores]):
        return Launch(sys.executable, "jumar_driver.py", options, environment).start()


def race(runners: Mapping[str, BenchProcess], repeats: int) -> dict[Row, list[float]]:
    """Tokens a second, round by round."""
    rows = [(name, workload) for name in runners for workload in LAYOUTS[name].workloads]
    rates: dict[Row, list[float]] = {row: [] for row in rows}
    for runner in runners.values():
        runner.run(WARM_UP)
    for _ in range(repeats):
        for name, workload in rows:
            rate = workload.counted_tokens / runners[name].run(workload)["seconds"]
            rates[name, workload].append(rate)
            say(f"{name}, {workload.requests} requests: {rate:.1f} tokens/s")
        rows.reverse()  # which cancels a machine that is speeding up or slowing down
    return rates


def summarize(rates: Mapping[Row, list[float]]) -> list[dict]:
    return [
        {
            "layout": name,
            "requests": workload.requests,
            "tokens_per_second": own,
            "ratios": [rate / base for rate, base in zip(own, rates[BASELINE, WORKLOAD], strict=True)],
        }
        for (name, workload), own in rates.items()
    ]


def markdown(rows: Sequence[Mapping]) -> str:
    lines = ["| Layout | Requests | Tokens a second | Over one core | Range of the rounds |"]
    lines.append("| --- | ---: | ---: | ---: | ---: |")
    for row in rows:
        rate, ratios = median(row["tokens_per_second"]), row["ratios"]
        lines.append(
            f"| {row['layout']} | {row['requests']} | {rate:.1f} | {median(ratios):.2f} "
            f"| {min(ratios):.2f} to {max(ratios):.2f} |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, either = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    others = [name for name in LAYOUTS if name != BASELINE]
    either("--shape", choices=SHAPES, default=QWEN3.name)
    either("--model", type=Path, help="a checkpoint's folder, in place of a shape")
    add("--bits", type=int, choices=(16, 8), default=16)
    add("--layouts", nargs="+", choices=others, default=others, help="what one core is compared with")
    add("--repeats", type=int, default=3, help="rounds for each median; default: 3")
    add("--json", action="store_true", help="print every round's figures, in place of the table")
    add("--workspace", type=Path, default=DEFAULT_FOLDER, help="where the model files are kept")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    if len(physical_cores()) < 2:
        parser.error("this needs two physical cores")

    model = args.model or Workspace(args.workspace).checkpoint(SHAPES[args.shape])
    try:
        with ExitStack() as stack:
            runners = {BASELINE: stack.enter_context(start(LAYOUTS[BASELINE], model, args.bits))}
            for name in dict.fromkeys(args.layouts):
                try:
                    runners[name] = stack.enter_context(start(LAYOUTS[name], model, args.bits))
                except JumarError as error:
                    say(f"{name} is left out: {error}")
            rows = summarize(race(runners, args.repeats))
    except JumarError as error:
        sys.exit(str(error))
    print(json.dumps(rows, indent=2) if args.json else markdown(rows))


if __name__ == "__main__":
    main()
