"""`jumar check --self-test`: does this device compute what the reference does?"""

import argparse

from jumar.cli.flags import JSON_OUTPUT, Flag
from jumar.errors import ConfigError

_DTYPES = ("auto", "bfloat16", "float16", "float32")


def _dtype(text: str) -> str:
    if text not in _DTYPES:
        raise ConfigError(f"invalid choice: {text!r} (choose from {', '.join(map(repr, _DTYPES))})")
    return text


FLAGS = [
    JSON_OUTPUT,
    Flag("device", "The back end to test. Default: auto.", default="auto"),
    Flag(
        "dtype",
        "How weights are stored; by default as this device would run a bfloat16 checkpoint.",
        metavar="{" + ",".join(_DTYPES) + "}",
        read=_dtype,
        default="auto",
    ),
]


def run(args: argparse.Namespace) -> None:
    from jumar.cli.self_test.supervisor import self_test

    report = self_test(args.device, args.dtype)
    print(report.as_json() if args.json else report.as_text())
    if not report.passed:
        raise SystemExit(1)
