"""vLLM's `EngineArgs`: the keywords of `LLM` as a dataclass, and as flags of a script's own parser."""

import json
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import fields, make_dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_origin

from typing_extensions import Self

from jumar.config.declarations import declarations
from jumar.config.options import EngineOptions
from jumar.config.server import ServerOptions
from jumar.config.vllm_flags import ALIASES, SHAPES

_Parser = TypeVar("_Parser", bound=ArgumentParser)

_OWN = {declared.name: declared.default for declared in declarations(EngineOptions)}
_OWN["model"] = "Qwen/Qwen3-0.6B"  # vLLM's default
# The server's flags are left out, or a script's own --port would be taken for one. These are vLLM's exceptions.
_SHARED = "served_model_name disable_log_stats disable_log_requests enable_log_requests shutdown_timeout"
_FOREIGN = SHAPES.keys() - {member.name for member in fields(ServerOptions)} | set(_SHARED.split())
_DEFAULTS = _OWN | dict.fromkeys(sorted(_FOREIGN))

if TYPE_CHECKING:

    class _Fields:
        def __init__(self, model: str = ..., **options: Any) -> None: ...
        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...
else:
    _Fields = make_dataclass("EngineArgs", [(name, Any, default) for name, default in _DEFAULTS.items()])


class EngineArgs(_Fields):
    """The engine's options, for `from_engine_args`. They are checked when an engine is made of them."""

    @staticmethod
    def add_cli_args(parser: _Parser) -> _Parser:
        """Give the parser a flag for each option, so that `LLM(**vars(parser.parse_args()))` works."""
        group = parser.add_argument_group("engine")
        for declared in declarations(EngineOptions):
            name, kind = declared.name, declared.kinds[0]
            settings: dict[str, Any] = {"default": _OWN[name], "help": declared.rules.help.replace("%", "%%")}
            if kind is bool:
                settings["action"] = BooleanOptionalAction
            elif get_origin(kind) is list:
                settings["nargs"] = "+"
            elif kind is not str and get_origin(kind) is not Literal:
                settings["type"] = _json_or_text
            short = [alias for alias, meant in ALIASES.items() if meant == name]
            group.add_argument("--" + name.replace("_", "-"), *short, **settings)
        return parser

    @classmethod
    def from_cli_args(cls, args: Namespace) -> Self:
        """The options among a script's arguments."""
        return cls(**{name: value for name, value in vars(args).items() if name in _DEFAULTS})

    def __repr__(self) -> str:
        changed = {name: value for name, value in vars(self).items() if value is not _DEFAULTS.get(name)}
        listed = (f"{name}={'...' if name == 'hf_token' else repr(value)}" for name, value in changed.items())
        return f"{type(self).__name__}({', '.join(listed)})"


class AsyncEngineArgs(EngineArgs):
    """The same, for `AsyncLLM`."""


def _json_or_text(word: str) -> Any:
    """A word such as "32k" is left for the option to read or refuse."""
    try:
        return json.loads(word)
    except ValueError:
        return word
