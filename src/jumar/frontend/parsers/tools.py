"""Checks a request's `tools` and `tool_choice`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jumar.config.declarations import brief, suggestion
from jumar.errors import RequestError
from jumar.frontend.chat.messages import function_of, plain_copy

MAX_TOOLS = 1024
MAX_NAME_LENGTH = 256

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_EMPTY_LIST = {"type": "object", "properties": {}, "required": []}
_NAMED = '{"type": "function", "function": {"name": ...}}'
_ALLOWED = '{"type": "allowed_tools", "allowed_tools": {"mode": "auto" or "required", "tools": [...]}}'


@dataclass(frozen=True)
class ToolUse:
    schemas: Mapping[str, Mapping[str, Any]]
    """The arguments of each function that may be called, by name."""
    forced: bool
    named: bool
    parallel: bool
    strict: frozenset[str] = frozenset()
    """The functions whose arguments are enforced even where a call is not."""
    restricted: bool = False
    """Whether the model sees other functions too, which it must be kept from calling."""


def tool_use(tools: Any, choice: Any, parallel: bool) -> ToolUse | None:
    """Which tools the answer may call, or None if it is to hold no calls."""
    if choice == "none" or (choice in (None, "auto") and not tools):
        return None
    mode, names = _read_choice(choice)
    if not tools:
        raise RequestError("this tool_choice needs tools to choose from", "tool_choice")
    schemas, strict = _functions(tools)
    for name in names or ():
        if name not in schemas:
            message = f"tool_choice names {brief(name)}, which is not in tools{suggestion(name, schemas)}"
            raise RequestError(message, "tool_choice")
    allowed = schemas if names is None else {name: schemas[name] for name in names}
    if not allowed:
        return None
    named, restricted = mode == "named", len(allowed) < len(schemas)
    return ToolUse(
        allowed, mode != "auto", named, parallel and not named, strict.intersection(allowed), restricted
    )


def _read_choice(choice: Any) -> tuple[str, list[str] | None]:
    """Its mode, and the functions to which it is limited."""
    match choice:
        case None | "auto" | "required":
            return choice or "auto", None
        case {"function": {"name": name}} if _is_name(name):
            return "named", [name]
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*listed]}}:
            functions = [
                function_of(tool) if isinstance(tool, dict) else None for tool in listed[: MAX_TOOLS + 1]
            ]
            names = [f["name"] for f in functions if isinstance(f, dict) and _is_name(f.get("name"))]
            if len(names) == len(listed) and (names or mode == "auto"):
                return mode, names
    message = f'tool_choice must be "none", "auto", "required", {_NAMED} or {_ALLOWED}, got {brief(choice)}'
    raise RequestError(message, "tool_choice")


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
