"""Jumar beside llama.cpp and OpenVINO GenAI: the same shapes, threads and work, in alternating runs.

The first run installs the peers into an environment of their own and converts the models. Linux only.
"""

import argparse
import math
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path

from comparison.answers import print_answers
from comparison.contest import Contest, Rules
from comparison.engines import ENGINES, Engine, make_engines
from comparison.limits import Gauge
from comparison.results import Recorder, load
from comparison.shapes import SHAPES, Shape
from comparison.table import markdown
from comparison.workloads import START_UP, WORKLOADS
from comparison.workspace import DEFAULT_FOLDER, Unavailable, Workspace, say

from jumar.host import usable_cores


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    workloads = [*WORKLOADS, START_UP]
    add("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    add(
        "--bits",
        nargs="+",
        type=int,
        choices=(16, 8, 4),
        default=[16, 8, 4],
        help="4 is for the Qwen shapes",
    )
    add("--workloads", nargs="+", choices=workloads, default=workloads)
    add("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    add("--threads", type=int, default=usable_cores(), help="for every engine; default: the usable cores")
    add("--repeats", type=int, default=3, help="rounds for each median; default: 3")
    add("--row-seconds", type=float, default=math.inf, help="start no new round of a row after this long")
    add("--trial", action="store_true", help="time every variant of each peer, and judge by its best")
    add("--results", type=Path, default=Path("results.json"), help="the file that this run is added to")
    add("--workspace", type=Path, default=DEFAULT_FOLDER, help="where the peers and model files are kept")
    add("--conversion-seconds", type=float, help="leave a peer out if converting a model takes longer")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--prepare", action="store_true", help="only install the peers and make the model files")
    instead("--answers", action="store_true", help="only print a short greedy answer from each engine")
    args = parser.parse_args()
    if min(args.repeats, args.threads) < 1:
        parser.error("--repeats and --threads must be at least 1")
    if not args.results.parent.is_dir():
        parser.error(f"{args.results.parent} is not a folder")
    args.workloads = [name for name in workloads if name in args.workloads]
    return args


def prepare(shape: Shape, bits: int, engines: list[Engine]) -> None:
    for engine in engines:
        try:
            engine.launch(shape, bits, engine.variants[0])
        except Unavailable as error:
            say(f"{engine.name} will be left out of {shape.name} in {bits} bits: {error}")


def processor_name() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return named[1] if named else platform.machine()


def main() -> None:
    args = parse_arguments()
    workspace = Workspace(args.workspace, args.conversion_seconds)
    engines = make_engines(args.engines, workspace, args.threads)
    models = [(SHAPES[name], bits) for name in args.shapes for bits in args.bits if bits in SHAPES[name].bits]
    if not models:
        sys.exit("none of those shapes is compared at those bits")
    for shape, bits in models:
        (print_answers if args.answers else prepare)(shape, bits, engines)
    if args.prepare or args.answers:
        return

    rules = Rules(args.workloads, args.repeats, args.row_seconds, args.trial)
    gauge = Gauge(workspace.folder, args.threads)
    versions = {"jumar": version("jumar"), **workspace.peer_versions()}
    recorder = Recorder(args.results, processor=processor_name(), threads=args.threads, versions=versions)
    try:
        for shape, bits in models:
            Contest(shape, bits, engines, rules, gauge, recorder).run()
    except KeyboardInterrupt:
        sys.exit(f"interrupted; what was measured is in {args.results}")
    if args.results.exists():
        print(markdown(load([args.results])))


if __name__ == "__main__":
    main()
