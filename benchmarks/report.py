"""Turn results files of compare.py into a Markdown table, which is printed, and an SVG chart."""

import argparse
from pathlib import Path

from comparison.chart import svg
from comparison.results import load, summarize
from comparison.table import markdown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="each cell comes from the newest run with it")
    parser.add_argument("--chart", type=Path, help="where to write the SVG")
    args = parser.parse_args()
    try:
        runs = load(args.results)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read the results: {error}")
    print(markdown(runs))
    if args.chart:
        args.chart.write_text(svg(summarize(runs)), encoding="utf-8")


if __name__ == "__main__":
    main()
