"""Reads the command line, runs a command, and turns deliberate errors into one line."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from jumar import __version__
from jumar.cli import bench, chat, check, generate
from jumar.cli.flags import with_dashes
from jumar.config.declarations import suggestion
from jumar.errors import JumarError

# What a shell reports for a process that these signals killed.
_EXIT_SIGINT = 130
_EXIT_SIGPIPE = 141


class Command(NamedTuple):
    summary: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], None]


COMMANDS = {
    "generate": Command("Answer prompts and exit.", generate.add_arguments, generate.run),
    "chat": Command("Talk to a model in the terminal.", chat.add_arguments, chat.run),
    "check": Command("Say whether a model would start, without its weights.", check.add_arguments, check.run),
    "bench": Command("Measure speed, start-up time and memory.", bench.add_arguments, bench.run),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jumar: error: {message}\n")


def main(argv: Sequence[str] | None = None) -> int:
    command, args = parse(sys.argv[1:] if argv is None else argv)
    try:
        command.run(args)
    except JumarError as error:
        print(f"jumar: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _EXIT_SIGINT
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_SIGPIPE
    return 0


def parse(argv: Sequence[str]) -> tuple[Command, argparse.Namespace]:
    parser = _Parser(prog="jumar", description="An LLM inference engine with vLLM's interface.")
    parser.add_argument("--version", action="version", version=f"jumar {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            usage="%(prog)s MODEL [options]",
            allow_abbrev=False,
        )
        command.add_arguments(subparser)
    args, unknown = parser.parse_known_args(with_dashes(argv))
    if args.command is None:
        parser.print_help(sys.stderr)
        parser.exit(2)
    if unknown:
        word = next((word.partition("=")[0] for word in unknown if word.startswith("-")), unknown[0])
        flags = re.findall(r"--[\w-]+", subparsers.choices[args.command].format_help())
        parser.error(f"unknown argument {word}{suggestion(word, flags)}")
    return COMMANDS[args.command], args
