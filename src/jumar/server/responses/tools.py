"""Function, namespace and custom tools as the plain functions that a model knows, and its calls back again."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from jumar.frontend.parsers.tools import MAX_NAME_LENGTH
from jumar.server.bodies import Json
from jumar.server.fields import RESPONSES, log_hosted_tool
from jumar.server.reading import Node, function_tool, named_tool, wrong_value

# Every tool is shown at once and called directly, and its results are passed on unchecked.
HARMLESS_IN_TOOLS = "defer_loading allowed_callers async output_schema"

_INPUT = "input"
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {_INPUT: {"type": "string"}},
    "required": [_INPUT],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Tool:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Toolbox:
    def __init__(self) -> None:
        self.functions: list[Json] = []
        self.shown: list[Json] = []
        """The client's entries that the model sees."""
        self._tools: dict[str, Tool] = {}

    def add(self, entries: Iterable[Node]) -> None:
        for entry in entries:
            if (kind := entry.need("type", str)) == "namespace":
                namespace, about = entry.need("name", str), entry.get("description", str)
                if len(namespace) > MAX_NAME_LENGTH:  # each member gets a copy
                    raise entry.refusal(f"may have a name of {MAX_NAME_LENGTH} characters")
                for member in entry.children("tools", HARMLESS_IN_TOOLS):
                    self._add(member, namespace, about)
                    about = None  # it can be pages long, so only the first member has it
            elif kind in ("function", "custom"):
                self._add(entry)
            else:
                log_hosted_tool(RESPONSES, kind)
                entry.skip()
                continue
            self.shown.append(entry.given)

    def called(self, name: str) -> Tool:
        """A model may also call what it was not offered, which the client should hear of."""
        return self._tools.get(name) or Tool(name)

    def choice(self, given: Any) -> Any:
        """`tool_choice` in the form of Chat Completions."""
        if given in (None, "none", "auto", "required"):
            return given
        if not isinstance(given, dict):
            raise wrong_value("tool_choice", "none, auto, required or an object", given)
        node = Node(given, "tool_choice")
        if node.choice("type", "function", "custom", "allowed_tools") != "allowed_tools":
            return named_tool(function_name(node))
        names, namespaces = [], set()
        for entry in node.children("tools"):
            entry.skip()
            if (kind := entry.need("type", str)) == "namespace":
                namespaces.add(entry.need("name", str))
            elif kind in ("function", "custom"):
                names.append(function_name(entry))
        names += [name for name, tool in self._tools.items() if tool.namespace in namespaces]
        mode = node.choice("mode", "auto", "required", default="auto")
        if not names and mode == "auto":
            return "none"
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*map(named_tool, names)]}}

    def _add(self, entry: Node, namespace: str | None = None, about: str | None = None) -> None:
        is_custom = entry.choice("type", "function", "custom") == "custom"
        name, texts = function_name(entry, namespace), [about, entry.get("description", str)]
        if is_custom and (form := entry.child("format")) and form.choice("type", "text", "grammar") != "text":
            syntax, definition = form.need("syntax", str), form.need("definition", str)
            texts.append(f"The {_INPUT} must follow this {syntax} grammar:\n{definition}")
        parameters = _CUSTOM_PARAMETERS if is_custom else entry.get("parameters", dict)
        description = "\n\n".join(filter(None, texts)) or None
        self.functions.append(function_tool(name, description, parameters, entry.get("strict", bool)))
        self._tools[name] = Tool(entry.need("name", str), namespace, is_custom)


def function_name(entry: Node, namespace: str | None = None) -> str:
    """The model's name for the tool that an entry, a choice or a call names."""
    name, namespace = entry.need("name", str), namespace or entry.get("namespace", str)
    return f"{namespace}__{name}" if namespace else name


def custom_arguments(text: str) -> Json:
    return {_INPUT: text}


def custom_input(arguments: str) -> str:
    """The raw text of a custom tool's call. Arguments of another shape go to the client as they are."""
    try:
        match list(json.loads(arguments, strict=False).values()):
            case [str(text)]:
                return text
    except (ValueError, RecursionError, AttributeError):
        pass
    return arguments
