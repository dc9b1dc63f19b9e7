"""Reads the command line, runs a command, and turns deliberate errors into one line."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from jumar import __version__
from jumar.cli import bench, bench_serve, chat, check, generate, launch, self_test, serve
from jumar.cli.flags import with_dashes
from jumar.config.declarations import suggestion
from jumar.config.vllm_environment import note_variables_without_effect
from jumar.errors import ConfigError, JumarError
from jumar.logs import log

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
    "serve": Command("Run the OpenAI-compatible server.", serve.add_arguments, serve.run),
    "check": Command("Say whether a model would start, without its weights.", check.add_arguments, check.run),
    "check --self-test": Command(
        "Compare this device's operators and graphs with the reference.",
        self_test.add_arguments,
        self_test.run,
    ),
    "bench": Command("Measure speed, start-up time and memory.", bench.add_arguments, bench.run),
    "bench serve": Command("Measure a running server.", bench_serve.add_arguments, bench_serve.run),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jumar: error: {' '.join(message.splitlines())}\n")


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
    argv = _self_test_first(argv)
    name = _command_name(argv)
    command, words = COMMANDS[name], argv[len(name.split()) :]
    parser = _Parser(prog=f"jumar {name}", description=command.summary, allow_abbrev=False)
    command.add_arguments(parser)
    read = _read_launch if launch.starts_an_engine(parser) else _read_plain
    return command, read(parser, words)


def _self_test_first(argv: Sequence[str]) -> Sequence[str]:
    """It looks like a flag, so it may stand anywhere, but it takes no model and has options of its own."""
    others = [word for word in argv if word not in ("--self-test", "--self_test")]
    return ["check", "--self-test", *others[1:]] if others[:1] == ["check"] and others != list(argv) else argv


def _command_name(argv: Sequence[str]) -> str:
    for name in sorted(COMMANDS, key=len, reverse=True):  # a name may have two words
        if list(argv[: len(name.split())]) == name.split():
            return name
    return _exit_without_command(argv)


def _exit_without_command(argv: Sequence[str]) -> NoReturn:
    """Answer `--help` or `--version`, or else complain."""
    parser = _Parser(prog="jumar", description="An LLM inference engine with vLLM's interface.")
    parser.add_argument("--version", action="version", version=f"jumar {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparsers.add_parser(name, help=command.summary)
    parser.parse_args(argv[:1])
    parser.print_help(sys.stderr)
    parser.exit(2)


def _read_launch(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    parser.usage = "%(prog)s MODEL [options]"
    launch.add_launch_flags(parser)
    if any(word == "-h" or word.partition("=")[0] == "--help" for word in words):
        parser.print_help()
        parser.exit()
    try:
        rewritten = launch.rewrite(parser, words)
    except ConfigError as error:
        parser.error(str(error))
    args = parser.parse_args(rewritten.words)
    for warning in rewritten.warnings:
        log.warning("%s", warning)
    note_variables_without_effect()
    return args


def _read_plain(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    args, unknown = parser.parse_known_args(with_dashes(words))
    if unknown:
        word = next((word.partition("=")[0] for word in unknown if word.startswith("-")), unknown[0])
        flags = re.findall(r"--[\w-]+", parser.format_help())
        parser.error(f"unknown argument {word}{suggestion(word, flags)}")
    return args
