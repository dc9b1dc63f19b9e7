"""Everything about the CUDA back end that needs a GPU: its answers, its graphs and its speed.

It runs offline from a source tree, with torch, triton, transformers and scikit-build-core. Weights are random.
The exit status is 1 if a check fails; a missed target of speed is only reported.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from gpu.report import Row, as_text
from gpu.workload import STAGES

ROOT = Path(__file__).resolve().parents[1]
_METADATA = """
import sys
from scikit_build_core.build import prepare_metadata_for_build_wheel
prepare_metadata_for_build_wheel(sys.argv[1], {"wheel.cmake": "false", "build-dir": sys.argv[1] + "/build"})
"""


def search_path(scratch: Path) -> list[str]:
    """If Jumar is not installed, the tree's sources and entry points. A GPU needs nothing compiled ahead."""
    folders = [ROOT / "benchmarks"]
    try:
        distribution("jumar")
    except PackageNotFoundError:
        subprocess.run(
            [sys.executable, "-c", _METADATA, scratch], cwd=ROOT, check=True, stdout=subprocess.DEVNULL
        )
        folders += [ROOT / "src", scratch]
    return [*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])]


def run_stage(name: str, settings: dict, environment: dict[str, str], seconds: float) -> list[Row]:
    """In a process of its own, so that a crash or a hang costs one stage, and keeps the rows that it had."""
    if seconds < 1:
        return [Row(name, "FAILED", "no time was left")]
    rows = Path(settings["scratch"], f"{name}.jsonl")
    rows.touch()
    command = [
        sys.executable,
        "-m",
        "gpu.stages",
        name,
        rows,
        json.dumps(settings | {"spawned": time.time()}),
    ]
    try:
        status = subprocess.run(command, env=environment, stdout=sys.stderr, timeout=seconds).returncode
        fate = f"exited with status {status}" if status else None
    except subprocess.TimeoutExpired:
        fate = f"was stopped after {seconds:.0f} s"
    found = [Row(*json.loads(line)) for line in rows.read_text().splitlines()]
    return [*found, Row(name, "FAILED", f"the stage {fate}")] if fate else found


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes, by default on the CPU")
    parser.add_argument("--device", help="the back end (default: cuda)")
    parser.add_argument("--only", nargs="+", choices=STAGES, metavar="STAGE", help=f"of: {', '.join(STAGES)}")
    parser.add_argument("--seconds", type=float, default=570, help="for all stages together (default: 570)")
    parser.add_argument("--json", type=Path, help="a file for the results, rewritten after each stage")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    started, rows = time.monotonic(), []
    device = args.device or ("cpu" if args.rehearse else "cuda")
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"device": device, "rehearsal": args.rehearse, "scratch": scratch}
        path = os.pathsep.join(search_path(Path(scratch)))
        environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
        for name, most_seconds in STAGES.items():
            if args.only and name not in ("device", *args.only):
                continue
            print(f"== {name}, at {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
            left = started + args.seconds - time.monotonic()
            rows += run_stage(name, settings, environment, min(most_seconds, left))
            if args.json:
                args.json.write_text(json.dumps([row._asdict() for row in rows], indent=2))
            if name == "device" and rows[-1].verdict == "FAILED":
                break
    print(as_text(rows, judge_speed=not args.rehearse))
    print(
        f"\n{'A rehearsal, whose figures mean nothing. ' * args.rehearse}Took {time.monotonic() - started:.0f} s."
    )
    sys.exit(any(row.verdict == "FAILED" for row in rows))


if __name__ == "__main__":
    main()
