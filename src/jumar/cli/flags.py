"""What a flag is, how its text becomes a value, and the flags of dataclasses such as `EngineOptions`."""

import json
import re
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import MISSING, is_dataclass, replace
from typing import Any, Literal, NamedTuple, get_args, get_origin

from jumar.config.declarations import Declaration, declarations
from jumar.config.options import EngineOptions
from jumar.config.sampling import SamplingParams
from jumar.config.vllm_flags import Shape
from jumar.errors import ConfigError

MAX_DEPTH = 32
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"


class Flag(NamedTuple):
    name: str
    help: str
    shape: Shape = Shape.VALUE
    metavar: str | None = None
    read: Callable[[str], Any] = str
    """Turns one word into its value. Raises `ConfigError`, or `ValueError` as `int` does."""
    default: Any = MISSING
    """Without one, a flag that is not given is absent from the arguments."""
    required: bool = False
    repeats: bool = False
    """Whether its value is the list of all that were given, and not the last."""
    section: str = ""
    """Its heading in the help."""


JSON_OUTPUT = Flag("json", "Print one JSON object.", Shape.SWITCH, default=False)


def flag_for(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_json(text: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise ConfigError(TOO_DEEP) from None
    except ValueError as error:
        raise ConfigError(f"not valid JSON: {error}") from None
    check_depth(value)
    return value


def json_or_text(text: str) -> Any:
    """What a bare word stands for: `16`, `[1, 2]` and `True` are typed, and `FULL` is a string."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return read_json(text)
    except ConfigError:
        if text.startswith(("{", "[")):
            raise
        return text


def check_depth(value: Any, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise ConfigError(TOO_DEEP)
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            check_depth(item, depth + 1)


def _json_argument(text: str) -> Any:
    # vLLM's older form of --limit-mm-per-prompt
    if re.fullmatch(r"((image|video|audio)=\d{1,9}(,|$))+", text):
        return {kind: int(count) for kind, count in re.findall(r"(\w+)=(\d+)", text)}
    return read_json(text)


def _number(text: str) -> int | float | str:
    """Anything else, such as "32k", is left for the declaration to read or refuse."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def flags_of(owner: type, section: str, show_defaults: bool = True) -> list[Flag]:
    """A flag for each field that `owner` declares with `option`."""
    return [_declared_flag(declared, section, show_defaults) for declared in declarations(owner)]


def _declared_flag(declared: Declaration, section: str, show_default: bool) -> Flag:
    help = declared.rules.help
    if show_default and declared.default not in (MISSING, None, False, ""):
        help += f" Default: {declared.default}."
    flag, kind = Flag(declared.name, help, section=section), declared.kinds[0]
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is bool:
        return flag._replace(shape=Shape.SWITCH)
    if kind in (int, float):
        return flag._replace(read=_number, metavar="N" if kind is int else "X")
    if origin is Literal:
        return flag._replace(metavar="{" + ",".join(arguments) + "}")
    if origin is list:
        return flag._replace(shape=Shape.LIST, read=arguments[0], repeats=True)
    if origin is dict or is_dataclass(kind):
        return flag._replace(shape=Shape.JSON, read=_json_argument, metavar="JSON")
    return flag


ENGINE_FLAGS = flags_of(EngineOptions, "engine")
SAMPLING_FLAGS = [
    flag
    for flag in flags_of(SamplingParams, "sampling (defaults from the model's generation_config.json)", False)
    # The commands take and print whole texts, and `--seed` is the engine's, which seeds every request.
    if flag.name
    not in ("seed", "logprobs", "prompt_logprobs", "detokenize", "truncate_prompt_tokens", "output_kind")
]


def keywords(args: Namespace, flags: list[Flag]) -> dict[str, Any]:
    """Those of `flags` that were given, as keywords."""
    return {flag.name: getattr(args, flag.name) for flag in flags if flag.name in args}


def engine_keywords(args: Namespace) -> dict[str, Any]:
    return keywords(args, ENGINE_FLAGS)


def sampling_keywords(args: Namespace) -> dict[str, Any]:
    """The sampling fields that were given, checked now so that a slip costs no model load."""
    given = keywords(args, SAMPLING_FLAGS)
    replace(SamplingParams(max_tokens=None), **given)
    return given
