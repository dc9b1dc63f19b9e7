"""What shape an answer must have."""

# `option` returns a dataclass field, not a shared default.
# ruff: noqa: RUF009

import json
from collections.abc import Mapping
from dataclasses import InitVar, dataclass, fields, replace
from typing import Any

from jumar.config.declarations import also_accepts, brief, normalize_fields, option, suggestion
from jumar.config.vllm_keywords import STRUCTURED
from jumar.errors import ConfigError, RequestError

FIELD = "structured_outputs"
MAX_CONSTRAINT_LENGTH = 2**20
"""Characters of a schema, a pattern, a grammar, or all the choices together."""
BOUNDED_WHITESPACE = r"[ \t]|\n{1,2}[ \t]{0,40}"
"""Between two parts of JSON. Without a bound, a model that has lost its way pads until max_tokens."""

_KINDS = ("json", "regex", "choice", "grammar", "json_object")
SWITCHES = ("disable_any_whitespace", "disable_additional_properties")
_CONFIG_KEYS = (*SWITCHES, "reasoning_parser", "backend", "disable_fallback")


def _as_schema(value: Any) -> Any:
    """A pydantic model stands for its schema."""
    return value.model_json_schema() if hasattr(value, "model_json_schema") else value


@also_accepts(STRUCTURED)
@dataclass(slots=True)
class StructuredOutputsParams:
    """A constraint on an answer, with vLLM's names. Exactly one of the first five fields is set."""

    json: str | dict[str, Any] | None = option(None, "A JSON schema, or its text.", prepare=_as_schema)
    regex: str | None = option(None, "A regular expression that the whole answer matches.")
    choice: list[str] | None = option(None, "The answer is one of these.")
    grammar: str | None = option(None, "A grammar in Lark or GBNF.")
    json_object: bool | None = option(None, "The answer is any JSON object.")
    disable_any_whitespace: bool = option(False, "JSON is on one line, spaced as json.dumps does.")
    disable_additional_properties: bool = option(False, "Objects have only the properties that they list.")
    whitespace_pattern: str | None = option(None, "A regular expression for the gaps in JSON.")
    after_token: int | str | None = option(
        None, "The answer is free up to and including this token, given as its id or its text."
    )
    opening_token: int | str | None = option(
        None, "With after_token: only an answer that begins with this token has the free part."
    )
    strict: bool = option(False, "A schema that cannot be enforced in full is refused.")
    backend: InitVar[str | None] = None
    disable_fallback: InitVar[bool] = False
    """vLLM's callers pass these two. They have no effect, as there is one back end."""

    def __post_init__(self, backend: str | None, disable_fallback: bool) -> None:
        normalize_fields(self, lambda message, _: RequestError(f"{FIELD}.{message}", FIELD))
        self.json_object = self.json_object or None
        given = [kind for kind in _KINDS if getattr(self, kind) is not None]
        if len(given) != 1:
            raise RequestError(
                f"{FIELD} takes exactly one of {', '.join(_KINDS)}; got {' and '.join(given) or 'none'}",
                FIELD,
            )
        if self.opening_token is not None and self.after_token is None:
            raise RequestError(f"{FIELD}.opening_token needs after_token, which ends the free part", FIELD)
        if self.choice == []:
            raise RequestError(f"{FIELD}.choice is empty; give at least one", FIELD)


GuidedDecodingParams = StructuredOutputsParams
"""Its name in older releases of vLLM."""


def checked_constraint(given: Any) -> StructuredOutputsParams:
    """A checked copy of a constraint, which may also be given as a dict of its fields."""
    if isinstance(given, StructuredOutputsParams):
        return replace(given)
    if not isinstance(given, Mapping):
        raise RequestError(f"{FIELD} must be StructuredOutputsParams or a dict, got {brief(given)}", FIELD)
    known = [*(member.name for member in fields(StructuredOutputsParams)), "backend", "disable_fallback"]
    stated = {name: value for name, value in given.items() if value is not None}
    for name in stated:
        if name not in known:
            hint = suggestion(str(name), known) or f"; it takes one of {', '.join(_KINDS)}"
            raise RequestError(f"{FIELD} has no field {brief(name)}{hint}", FIELD)
    return StructuredOutputsParams(**stated)


def engine_defaults(config: Mapping[str, Any] | None) -> dict[str, Any]:
    """The fields that `structured_outputs_config` turns on for every request."""
    config = config or {}
    for name, value in config.items():
        if name not in _CONFIG_KEYS:
            raise ConfigError(f"structured_outputs_config takes {', '.join(_CONFIG_KEYS)}, not {brief(name)}")
        if name in SWITCHES and not isinstance(value, bool):
            raise ConfigError(f"structured_outputs_config.{name} must be true or false, got {brief(value)}")
    return {name: True for name in SWITCHES if config.get(name)}


def is_marker(added: Any) -> bool:
    """Whether grammars match an added token only by its name or id. `<tool_call>` is seldom flagged as special."""
    return bool(added.special or (added.content[0], added.content[-1]) == ("<", ">"))


def embedded_schema(schema: Mapping[str, Any], whitespace: str | None = BOUNDED_WHITESPACE) -> str:
    """The right side of a Lark rule that matches the schema. Without `whitespace`, it is on one line."""
    spacing: dict[str, Any] = {"whitespace_pattern": whitespace}
    if whitespace is None:
        spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    elif not whitespace:
        spacing = {"whitespace_flexible": False}
    own = schema.get("x-guidance")  # llguidance's options, such as `lenient`
    return "%json " + json.dumps({**schema, "x-guidance": spacing | (own if isinstance(own, dict) else {})})
