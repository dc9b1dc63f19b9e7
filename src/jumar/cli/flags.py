"""Flags made from the declarations of dataclasses such as `EngineOptions` and `SamplingParams`."""

import argparse
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import is_dataclass, replace
from typing import Any, Literal, get_args, get_origin

from jumar.cli.json_values import read_json
from jumar.config.declarations import Declaration, declarations
from jumar.config.options import EngineOptions
from jumar.config.sampling import SamplingParams
from jumar.errors import ConfigError

# The commands print only text, and `--seed` is the engine's, which seeds every request.
_NOT_SAMPLING_FLAGS = ("seed", "logprobs", "prompt_logprobs", "detokenize")


def add_flags(parser: argparse.ArgumentParser, owner: type, title: str) -> None:
    """Add a flag for each field that `owner` declares with `option`. A required field is positional."""
    group = parser.add_argument_group(title)
    for declared in declarations(owner):
        if declared.required:
            parser.add_argument(declared.name, metavar=declared.name.upper(), help=declared.rules.help)
        else:
            _add_flag(group.add_argument, declared, show_default=True)


def keywords(args: argparse.Namespace, owner: type) -> dict[str, Any]:
    """The fields of `owner` that were given, as keywords."""
    return _given(args, declarations(owner))


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, EngineOptions, "engine")


def add_sampling_flags(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    group = parser.add_argument_group("sampling", "Defaults come from the model's generation_config.json.")
    for declared in _sampling_declarations():
        if declared.name not in without:
            _add_flag(group.add_argument, declared, show_default=False)


def engine_keywords(args: argparse.Namespace) -> dict[str, Any]:
    return keywords(args, EngineOptions)


def sampling_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The sampling fields that were given, checked now so that a slip costs no model load."""
    given = _given(args, _sampling_declarations())
    replace(SamplingParams(max_tokens=None), **given)
    return given


def flag_for(name: str) -> str:
    return "--" + name.replace("_", "-")


def json_argument(text: str) -> Any:
    if re.fullmatch(
        r"((image|video|audio)=\d{1,9}(,|$))+", text
    ):  # vLLM's older form of --limit-mm-per-prompt
        return {kind: int(count) for kind, count in re.findall(r"(\w+)=(\d+)", text)}
    try:
        return read_json(text)
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def with_dashes(argv: Sequence[str]) -> list[str]:
    """Spell `--max_model_len=a_b` as `--max-model-len=a_b`."""
    return [re.sub(r"^--[\w-]+(?==|$)", lambda flag: flag[0].replace("_", "-"), word) for word in argv]


def _sampling_declarations() -> list[Declaration]:
    return [declared for declared in declarations(SamplingParams) if declared.name not in _NOT_SAMPLING_FLAGS]


def _given(args: argparse.Namespace, among: Sequence[Declaration]) -> dict[str, Any]:
    return {declared.name: getattr(args, declared.name) for declared in among if declared.name in args}


def _add_flag(add_argument: Callable[..., object], declared: Declaration, show_default: bool) -> None:
    kind = declared.kinds[0]
    origin, arguments = get_origin(kind), get_args(kind)
    settings: dict[str, Any]
    if kind is bool:
        settings = {"action": argparse.BooleanOptionalAction}
    elif kind in (int, float):
        settings = {"type": _number, "metavar": "N" if kind is int else "X"}
    elif origin is Literal:
        settings = {"metavar": "{" + ",".join(arguments) + "}"}
    elif origin is list:
        settings = {"action": "extend", "nargs": "+", "type": arguments[0]}
    elif origin is dict or is_dataclass(kind):
        settings = {"type": json_argument, "metavar": "JSON"}
    else:
        settings = {}
    help = declared.rules.help.replace("%", "%%")
    if show_default and declared.default not in (None, False):
        help += f" Default: {declared.default}."
    add_argument(flag_for(declared.name), default=argparse.SUPPRESS, help=help, **settings)


def _number(text: str) -> int | float | str:
    """Anything else, such as "32k", is left for the declaration to read or refuse."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text
