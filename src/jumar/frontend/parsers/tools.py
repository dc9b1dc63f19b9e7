"""Checks a request's `tools` and `tool_choice`, and writes the Lark grammars that enforce them."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from jumar.config.declarations import brief, suggestion
from jumar.config.structured import embedded_schema
from jumar.errors import RequestError
from jumar.frontend.chat.call_formats import CallFormat
from jumar.frontend.chat.messages import plain_copy

MAX_TOOLS = 1024
MAX_NAME_LENGTH = 256

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_EMPTY_LIST = {"type": "object", "properties": {}, "required": []}
_NAMED = '{"type": "function", "function": {"name": ...}}'
# Models put an empty line between their thinking and what follows.
_BLANK_LINE = r"/\n{1,2}/?"
_START = f"start: {_BLANK_LINE}"


@dataclass(frozen=True)
class ToolUse:
    schemas: Mapping[str, Mapping[str, Any]]
    """The arguments of each function that may be called, by name."""
    forced: bool
    named: bool
    parallel: bool
    strict: frozenset[str] = frozenset()
    """The functions whose arguments are enforced even where a call is not."""


def tool_use(tools: Any, choice: Any, parallel: bool) -> ToolUse | None:
    """Which tools the answer may call, or None if it is to hold no calls."""
    if choice == "none" or (choice in (None, "auto") and not tools):
        return None
    name = None if choice in (None, "auto", "required") else _chosen_name(choice)
    if not tools:
        raise RequestError("this tool_choice needs tools to choose from", "tool_choice")
    schemas, strict = _functions(tools)
    if name is None:
        return ToolUse(schemas, forced=choice == "required", named=False, parallel=parallel, strict=strict)
    if name not in schemas:
        message = f"tool_choice names {brief(name)}, which is not in tools{suggestion(name, schemas)}"
        raise RequestError(message, "tool_choice")
    return ToolUse({name: schemas[name]}, forced=True, named=True, parallel=False)


def _chosen_name(choice: Any) -> str:
    function = choice.get("function") if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not _is_name(name):
        message = f'tool_choice must be "none", "auto", "required" or {_NAMED}, got {brief(choice)}'
        raise RequestError(message, "tool_choice")
    return str(name)


def _functions(tools: Any) -> tuple[dict[str, Mapping[str, Any]], frozenset[str]]:
    """Their schemas by name, and the names of those that are strict."""
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise RequestError(f"tools must be a list of at most {MAX_TOOLS} objects", "tools")
    schemas: dict[str, Mapping[str, Any]] = {}
    strict = set()
    for index, tool in enumerate(plain_copy(tools, "tools")):
        is_function = isinstance(tool, dict) and tool.get("type", "function") == "function"
        # Templates also take a function with nothing around it.
        function = tool.get("function", tool) if is_function else None
        if not isinstance(function, dict) or not _is_name(name := function.get("name")):
            message = f"tools[{index}] must be {_NAMED}, with a name of 1 to {MAX_NAME_LENGTH} characters"
            raise RequestError(message, "tools")
        if name in schemas:
            raise RequestError(f"tools[{index}] repeats the name {brief(name)}; give each its own", "tools")
        schema = function.get("parameters")
        if _lists_nothing(schema):
            schema = _NO_PARAMETERS
        if not isinstance(schema, dict) or schema.get("type", "object") != "object":
            message = f'tools[{index}].function.parameters must be a JSON schema of type "object"'
            raise RequestError(message, "tools")
        schemas[str(name)] = {**schema, "type": "object"}
        if function.get("strict") is True:
            strict.add(str(name))
    return schemas, frozenset(strict)


def _lists_nothing(schema: Any) -> bool:
    """Whether a schema is a way to write "no arguments". Enforced as it is, it would allow any."""
    if not isinstance(schema, dict):
        return schema is None
    return not schema or {"type": "object", "required": []} | schema == _EMPTY_LIST


def _is_name(name: Any) -> bool:
    return isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()


def call_grammar(
    form: CallFormat, use: ToolUse, marker_ids: Mapping[str, int], otherwise: Mapping[str, Any] | None = None
) -> str:
    """Calls as the model was trained to spell them, or else an answer with the schema `otherwise`."""
    if otherwise is not None and not form.begin:
        # Both would begin with a brace, and llguidance cannot follow two schemas at once.
        return f"{_START} answer\nanswer: {embedded_schema(_call_or(otherwise, form, use))}"

    rules = [f"{_START} {'calls' if otherwise is None else '(calls | answer)'}"]
    rules += _call_rules(form, form.begin, use.schemas, use.parallel, marker_ids)
    if otherwise is not None:
        rules.append(f"answer: {embedded_schema(otherwise)}")
    return "\n".join(rules)


def strict_grammar(
    form: CallFormat, use: ToolUse, marker_ids: Mapping[str, int], added_ids: Collection[int]
) -> str:
    """Free text, which calls may follow. No text matches a tokenizer's added tokens, so they are named."""
    begin = [piece for piece in form.begin if piece not in form.openers]
    opener_ids = {marker_ids[opener] for opener in form.openers if opener in marker_ids}
    others = ",".join(map(str, sorted(set(added_ids) - opener_ids)))
    prose = f"(TEXT <[{others}]>)*" if others else ""
    openers = [f"opener_{index}" for index in range(len(form.openers))]
    start, text = f"start: {prose} (TEXT | ({' | '.join(openers)}) calls)", "(?s:.*)"
    if form.unmarked:
        # The bracket that may begin a call always does.
        bracket = r"\[" if form.listed else r"\{"
        start, text = f"{start} | {_BLANK_LINE} calls", rf"[ \t\r\n]*([^ \t\r\n{bracket}](?s:.*))?"
    rules = [start, f"TEXT: /{text}/"]
    for rule, opener in zip(openers, form.openers, strict=True):
        laziness = "" if opener in marker_ids else "[lazy]"
        rules.append(f"{rule}{laziness}: TEXT {_spelled([opener], marker_ids)}")
    schemas = {name: own if name in use.strict else {"type": "object"} for name, own in use.schemas.items()}
    return "\n".join(rules + _call_rules(form, begin, schemas, use.parallel, marker_ids))


def _call_rules(
    form: CallFormat,
    begin: Iterable[str],
    schemas: Mapping[str, Mapping[str, Any]],
    parallel: bool,
    marker_ids: Mapping[str, int],
) -> list[str]:
    """The rule `calls`, and those that it needs."""
    more = f"({_spelled(form.between, marker_ids)} call)*" if parallel else ""
    rules = [
        f"calls: {_spelled(begin, marker_ids)} call {more} {_spelled(form.end, marker_ids)}",
        "call: " + " | ".join(f"call_{index}" for index in range(len(schemas))),
    ]
    for index, (name, schema) in enumerate(schemas.items()):
        head = f'{{"name": {_quoted(name)}, "{form.arguments_key}": '
        rules.append(f'call_{index}: {_quoted(head)} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {embedded_schema(schema, whitespace=None)}")
    return rules


def _spelled(pieces: Iterable[str], marker_ids: Mapping[str, int]) -> str:
    return " ".join(f"<[{marker_ids[piece]}]>" if piece in marker_ids else _quoted(piece) for piece in pieces)


def _call_or(answer: Mapping[str, Any], form: CallFormat, use: ToolUse) -> dict[str, Any]:
    """One schema for a single call or the answer. Each part has an `$id`, which keeps its references its own."""
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": name}, form.arguments_key: {"$id": f"tool-{index}", **schema}},
            "required": ["name", form.arguments_key],
            "additionalProperties": False,
        }
        for index, (name, schema) in enumerate(use.schemas.items())
    ]
    return {"anyOf": [*calls, {"$id": "answer", **answer}]}


def _quoted(text: str) -> str:
    """A string of JSON, which is also one of Lark."""
    return json.dumps(text, ensure_ascii=False)
