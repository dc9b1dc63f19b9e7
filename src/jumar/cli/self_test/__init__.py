"""`jumar check --self-test`: does this device compute what the reference does?"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_argument("--device", default="auto", help="The back end to test. (default: auto)")
    parser.add_argument(
        "--dtype",
        default="auto",
        choices=["auto", "bfloat16", "float16", "float32"],
        help="How weights are stored. (default: as this device would run a bfloat16 checkpoint)",
    )


def run(args: argparse.Namespace) -> None:
    from jumar.cli.self_test.supervisor import self_test

    report = self_test(args.device, args.dtype)
    print(report.as_json() if args.json else report.as_text())
    if not report.passed:
        raise SystemExit(1)
