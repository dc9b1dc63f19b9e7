"""The seconds that the audit, capture and verification of graphs add to start-up, on the Qwen3-0.6B shape."""

import argparse
from statistics import median

from comparison.shapes import QWEN3
from comparison.workspace import Workspace

from jumar.cli.bench import start_jumar

MODES = {
    "eager": {"enforce_eager": True},
    # A start that fell back to eager would make graphs look cheap.
    "audit and capture": {"graph_fallback": "error", "verify_graphs": False},
    "audit, capture and verification": {"graph_fallback": "error"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="rounds for each median; default: 3")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    model = {
        "model": str(Workspace().checkpoint(QWEN3)),
        "skip_tokenizer_init": True,
        "enable_startup_cache": False,
    }

    def start_seconds(mode: str) -> float:
        with start_jumar(model | MODES[mode], quiet=True) as runner:
            return runner.start_seconds

    start_seconds("eager")  # brings the files into the page cache
    rounds = [
        {mode: start_seconds(mode) for mode in (reversed(MODES) if repeat % 2 else MODES)}
        for repeat in range(args.repeats)
    ]
    print(f"Seconds from the start of the process to its first token, medians of {args.repeats}")
    for mode in MODES:
        total = median(times[mode] for times in rounds)
        added = median(times[mode] - times["eager"] for times in rounds)
        print(f"{mode:<32}{total:>6.2f}" + (f"{added:>+7.2f}" if mode != "eager" else ""))


if __name__ == "__main__":
    main()
