"""What the readers of Responses and Messages share: checked access to nested objects, and the conversation."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field

from jumar.config.declarations import brief
from jumar.config.structured import StructuredOutputsParams
from jumar.errors import RequestError
from jumar.frontend.chat.messages import Message, text_of
from jumar.server.answers import AnswerSettings
from jumar.server.bodies import Json
from jumar.server.fields import log_unknown
from jumar.server.schemas import AnswerFields, TemplateFields

Limit = Annotated[int, Field(ge=1)]

_Value = TypeVar("_Value")
_KINDS = {str: "a string", bool: "true or false", int: "an integer", list: "a list", dict: "an object"}


class AgentBody(AnswerFields, TemplateFields):
    """Both protocols take vLLM's extra fields of Chat Completions too, and give one answer."""

    n: Literal[1] = 1
    add_special_tokens: bool = False

    def settings(self, tenant: int, limit_field: str, form: "Node | None") -> AnswerSettings:
        """`form` is the protocol's own field for a JSON answer. Agents ask for 32,000 tokens, whatever fits."""
        settings = replace(self.answer_settings(tenant, limit_field), cuts_limit=True)
        if form is None or (kind := form.choice("type", "text", "json_object", "json_schema")) == "text":
            return settings
        if settings.constraint:
            raise form.refusal(f"and {settings.constraint_field} each constrain the answer; give only one")
        if kind == "json_object":
            constraint = StructuredOutputsParams(json_object=True)
        else:
            constraint = StructuredOutputsParams(
                json=form.need("schema", dict), strict=bool(form.get("strict", bool))
            )
        form.finish("name description")
        return replace(settings, constraint=constraint, constraint_field=_field(form.path))


class Node:
    """An object in a body. Its errors say where it is, and it logs the members that nothing has read."""

    def __init__(self, given: Any, path: str) -> None:
        if not isinstance(given, dict):
            raise wrong_value(path, "an object", given)
        self.given = given
        self.path = path
        self._read: set[str] = set()

    def refusal(self, problem: str) -> RequestError:
        return RequestError(f"{self.path} {problem}", _field(self.path))

    def get(self, name: str, kind: type[_Value]) -> _Value | None:
        self._read.add(name)
        if (value := self.given.get(name)) is not None and type(value) is not kind:
            raise wrong_value(f"{self.path}.{name}", _KINDS[kind], value)
        return value

    def need(self, name: str, kind: type[_Value]) -> _Value:
        if (value := self.get(name, kind)) is None:
            raise self.refusal(f"needs {name}, which is {_KINDS[kind]}")
        return value

    def choice(self, name: str, *choices: str, default: str | None = None) -> str:
        if (value := self.get(name, str) or default) not in choices:
            raise wrong_value(f"{self.path}.{name}", f"one of {', '.join(choices)}", value)
        return value

    def child(self, name: str) -> "Node | None":
        given = self.get(name, dict)
        return None if given is None else Node(given, f"{self.path}.{name}")

    def need_child(self, name: str) -> "Node":
        return Node(self.need(name, dict), f"{self.path}.{name}")

    def children(self, name: str, harmless: str = "", text_type: str | None = None) -> Iterator["Node"]:
        self._read.add(name)
        return nodes(self.given.get(name), f"{self.path}.{name}", harmless, text_type)

    def skip(self) -> None:
        """Counts every member as read."""
        self._read.update(self.given)

    def finish(self, harmless: str = "") -> None:
        if unread := self.given.keys() - self._read - set(harmless.split()):
            present = (name for name in unread if self.given[name] is not None)
            log_unknown(present, re.sub(r"\[\d+\]", "[]", self.path), self._read)


def nodes(given: Any, path: str, harmless: str = "", text_type: str | None = None) -> Iterator[Node]:
    """The objects of a list, each finished after its turn. With `text_type`, a string stands for one such part."""
    if text_type and isinstance(given, str):
        given = [{"type": text_type, "text": given}]
    if not isinstance(given, list | None):
        raise wrong_value(path, "a string or a list" if text_type else "a list", given)
    for index, item in enumerate(given or ()):
        yield (node := Node(item, f"{path}[{index}]"))
        node.finish(harmless)


def wrong_value(path: str, expected: str, given: Any) -> RequestError:
    return RequestError(f"{path} must be {expected}, got {brief(given)}", _field(path))


def _field(path: str) -> str:
    return re.split(r"[.[]", path)[0]


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: own for key, own in function.items() if own is not None}}


def named_tool(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


class Transcript:
    """Collects a conversation piece by piece. The assistant's pieces in a row become one message."""

    def __init__(self) -> None:
        self._pieces: list[Json] = []

    def say(self, role: str, parts: list[Json]) -> None:
        self._pieces.append({"role": role, "content": parts})

    def think(self, text: str) -> None:
        if text:
            self._pieces.append({"role": "assistant", "thought": text})

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._pieces.append({"role": "assistant", "call": call})

    def result(self, call_id: str | None, parts: list[Json]) -> None:
        self._pieces.append({"role": "tool", "tool_call_id": call_id, "content": parts})

    def messages(self) -> list[Message]:
        messages: list[Message] = []
        for role, group in groupby(self._pieces, lambda piece: piece["role"]):
            run = list(group)
            messages += [_assistant_message(run)] if role == "assistant" else run
        # Clients send one text now as a string and now as parts. The prefix cache needs one prompt for both.
        return [message | {"content": _flattened(message["content"])} for message in messages]


def _assistant_message(pieces: list[Json]) -> Message:
    return {
        "role": "assistant",
        "content": [part for piece in pieces for part in piece.get("content", ())],
        "reasoning_content": "\n".join(piece["thought"] for piece in pieces if "thought" in piece) or None,
        "tool_calls": [piece["call"] for piece in pieces if "call" in piece],
    }


def _flattened(parts: list[Json]) -> str | list[Json]:
    return text_of(parts) if all(part["type"] == "text" for part in parts) else parts
