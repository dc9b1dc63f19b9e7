"""Reads the command line, runs a command, and turns deliberate errors into one line."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import MISSING
from typing import Any, NamedTuple, NoReturn

from jumar import __version__
from jumar.cli import bench, bench_serve, cache, chat, check, generate, run_batch, self_test, serve
from jumar.cli.flags import Flag, flag_for
from jumar.cli.launch import read_arguments, starts_an_engine
from jumar.config.vllm_flags import Shape
from jumar.errors import ConfigError, JumarError

# What a shell reports for a process that these signals killed.
_EXIT_SIGINT = 130
_EXIT_SIGPIPE = 141


class Command(NamedTuple):
    summary: str
    flags: list[Flag]
    run: Callable[[argparse.Namespace], None]


COMMANDS = {
    "generate": Command("Answer prompts and exit.", generate.FLAGS, generate.run),
    "chat": Command("Talk to a model in the terminal.", chat.FLAGS, chat.run),
    "serve": Command("Serve OpenAI's and Anthropic's APIs.", serve.FLAGS, serve.run),
    "run-batch": Command(
        "Answer a file of requests, and resume if interrupted.", run_batch.FLAGS, run_batch.run
    ),
    "check": Command("Say whether a model would start, without its weights.", check.FLAGS, check.run),
    "check --self-test": Command(
        "Compare this device's operators and graphs with the reference.", self_test.FLAGS, self_test.run
    ),
    "bench": Command("Measure speed, start-up time and memory.", bench.FLAGS, bench.run),
    "bench serve": Command("Measure a running server.", bench_serve.FLAGS, bench_serve.run),
    "cache": Command("List the saved starts.", cache.FLAGS, cache.show),
    "cache clear": Command("Delete the saved starts.", cache.FLAGS, cache.clear),
}


class _Usage(argparse.ArgumentParser):
    """Prints help and one-line complaints. A command's words are read by `read_arguments`."""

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
    usage = _Usage(prog=f"jumar {name}", description=command.summary)
    if any(word == "-h" or word.partition("=")[0] == "--help" for word in words):
        _exit_with_help(usage, command.flags)
    try:
        return command, read_arguments(command.flags, words)
    except ConfigError as error:
        usage.error(str(error))


def _self_test_first(argv: Sequence[str]) -> Sequence[str]:
    """Move `--self-test` to the front. It may stand anywhere, like a flag, but is a command of its own."""
    others = [word for word in argv if word not in ("--self-test", "--self_test")]
    return ["check", "--self-test", *others[1:]] if others[:1] == ["check"] and others != list(argv) else argv


def _command_name(argv: Sequence[str]) -> str:
    for name in sorted(COMMANDS, key=len, reverse=True):  # a name may have two words
        if list(argv[: len(name.split())]) == name.split():
            return name
    return _exit_without_command(argv)


def _exit_without_command(argv: Sequence[str]) -> NoReturn:
    """Answer `--help` or `--version`, or else complain."""
    parser = _Usage(prog="jumar", description="An LLM inference engine with vLLM's interface.")
    parser.add_argument("--version", action="version", version=f"jumar {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparsers.add_parser(name, help=command.summary)
    parser.parse_args(argv[:1])
    parser.print_help(sys.stderr)
    parser.exit(2)


def _exit_with_help(usage: _Usage, flags: list[Flag]) -> NoReturn:
    titles = dict.fromkeys(flag.section for flag in flags if flag.section)
    sections = {title: usage.add_argument_group(title) for title in titles}
    takes_model = starts_an_engine(flags)
    for flag in flags:
        settings: dict[str, Any] = {"help": flag.help.replace("%", "%%")}
        if takes_model and flag.name == "model":
            usage.add_argument("MODEL", **settings)
            continue
        if flag.shape is Shape.SWITCH:
            settings["action"] = argparse.BooleanOptionalAction if flag.default is MISSING else "store_true"
        else:
            settings |= {"metavar": flag.metavar, "nargs": "+" if flag.shape is Shape.LIST else None}
        sections.get(flag.section, usage).add_argument(flag_for(flag.name), **settings)
    if takes_model:
        usage.usage = "%(prog)s MODEL [options]"
        group = usage.add_argument_group(
            "as in vLLM", "Its other flags are listed in docs/launch-commands.md."
        )
        group.add_argument("--model", metavar="MODEL", help="In place of the positional argument.")
        group.add_argument("--config", metavar="FILE", help="A YAML file of flags; the command line wins.")
    usage.print_help()
    usage.exit()
