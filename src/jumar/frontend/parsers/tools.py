"""Checks a request's `tools` and `tool_choice`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jumar.config.declarations import brief, suggestion
from jumar.errors import RequestError
from jumar.frontend.chat.messages import plain_copy

MAX_TOOLS = 1024
MAX_NAME_LENGTH = 256

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_EMPTY_LIST = {"type": "object", "properties": {}, "required": []}
_NAMED = '{"type": "function", "function": {"name": ...}}'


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
    """None if the answer is to hold no calls."""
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
    """Clients write "no arguments" in these ways. As schemas they would let a model make any up."""
    if not isinstance(schema, dict):
        return schema is None
    return not schema or {"type": "object", "required": []} | schema == _EMPTY_LIST


def _is_name(name: Any) -> bool:
    return isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()
