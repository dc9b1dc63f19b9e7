"""Checks a conversation in OpenAI's form, and normalizes what clients spell in several ways."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jumar.config.declarations import brief, suggestion
from jumar.errors import RequestError

Json = dict[str, Any]
Message = dict[str, Any]

TEXT_PARTS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
"""The types of content parts that hold text, and the key under which each holds it."""
IMAGE_PARTS = ("image_url", "image_pil")

MAX_CHAT_ITEMS = 2**16
"""Messages, content parts and tool calls in one conversation. Tools and documents may each number as many."""
MAX_ARGUMENTS_LENGTH = 2**20
"""Characters of an earlier call's arguments, which are parsed in one piece."""

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# What a message may have in place of content. The last three are read by some models' templates.
_OTHER_FIELDS = {"role", "name", "tool_call_id", "annotations", "prefix", "tools", "tool_responses"}


@dataclass(frozen=True)
class Chat:
    """All that a client gives a chat template to write out."""

    messages: list[Message]
    tools: list[Json] | None = None
    documents: list[Json] | None = None


def content_parts(message: Any) -> Sequence[Any]:
    """The parts of a message that has not been checked yet."""
    content = message.get("content") if isinstance(message, dict) else None
    return content if isinstance(content, list | tuple) else ()


def part_type(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def media_types(messages: Any) -> set[str]:
    """The types of an unchecked conversation's parts, other than text."""
    if not isinstance(messages, list | tuple):
        return set()
    _check_size(messages)
    types = (part_type(part) for message in messages for part in content_parts(message))
    return {kind for kind in types if isinstance(kind, str) and kind not in TEXT_PARTS}


def has_images(messages: Any) -> bool:
    return not media_types(messages).isdisjoint(IMAGE_PARTS)


def check_chat(messages: Any, tools: Any = None, documents: Any = None) -> Chat:
    """Returns a copy, in which each `content` is a string or a list of parts that all have a `text`."""
    if isinstance(messages, list | tuple):
        _check_size(messages)
    messages = plain_copy(messages, "messages")
    if not isinstance(messages, list) or not messages:
        raise _refuse("messages must be a list of at least one message.")
    chat = Chat(
        [_check_message(message, f"messages[{index}]") for index, message in enumerate(messages)],
        _objects(tools, "tools"),
        _objects(documents, "documents"),
    )
    for index, tool in enumerate(chat.tools or ()):
        if not isinstance(function_of(tool), dict):
            form = '{"type": "function", "function": {"name": ...}}'
            raise RequestError(f"tools[{index}] must be {form}.", "tools")
    return chat


def plain_copy(value: Any, field: str) -> Any:
    """A copy made of JSON's types, so that a template can neither call nor change the caller's objects."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{field} must hold only JSON data: {error}.", field) from error


def function_of(tool: Json) -> Any:
    """The function in a tool or a call. transformers also takes one with nothing around it."""
    return tool.get("function", tool)


def text_of(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def message_text(message: Any) -> str:
    return text_of(_check_message(message, "a message")["content"])


def _check_size(messages: Sequence[Any]) -> None:
    items = len(messages)
    if items <= MAX_CHAT_ITEMS:
        lists = (m.get(key) for m in messages if isinstance(m, dict) for key in ("content", "tool_calls"))
        items += sum(len(own) for own in lists if isinstance(own, list | tuple))
    if items > MAX_CHAT_ITEMS:
        raise _refuse(
            f"messages may hold {MAX_CHAT_ITEMS} messages, parts and tool calls in all; send fewer."
        )


def _refuse(reason: str) -> RequestError:
    return RequestError(reason, "messages")


def _objects(given: Any, field: str) -> list[Json] | None:
    """An empty list becomes None, since templates test `is none` as often as truthiness."""
    given = plain_copy(given, field)
    if given is not None and not (isinstance(given, list) and all(isinstance(item, dict) for item in given)):
        raise RequestError(f"{field} must be a list of objects.", field)
    if given and len(given) > MAX_CHAT_ITEMS:
        raise RequestError(f"{field} may hold {MAX_CHAT_ITEMS} objects; send fewer.", field)
    return given or None


def _check_message(message: Any, where: str) -> Message:
    if not isinstance(message, dict):
        raise _refuse(f'{where} must be an object such as {{"role": "user", "content": "Hello"}}.')
    # Clients send null or [] for what they do not use, while templates ask whether a field is there.
    message = {key: value for key, value in message.items() if value is not None and value != []}
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise _refuse(f"{where} needs a role, such as system, user or assistant.")

    if "function_call" in message:  # OpenAI's older form of one call, whose result has the role function
        message.setdefault("tool_calls", [{"function": message.pop("function_call")}])
    if message["role"] == "function":
        message["role"] = "tool"
    if "tool_calls" in message:
        message["tool_calls"] = _check_calls(message["tool_calls"], f"{where}.tool_calls")
    if "refusal" in message and not message.get("content"):
        message["content"] = message.pop("refusal")
    if not message.keys() & {"content", "tool_calls", *_REASONING_FIELDS}:
        for key in message.keys() - _OTHER_FIELDS:
            hint = suggestion(key, ["content"]) or ". Put its text in content."
            raise _refuse(f"{where} has {brief(key)}, but no content{hint}")

    _check_content(message, f"{where}.content")
    # Clients and templates each know an earlier turn's reasoning under one of several names.
    if fields := [field for field in _REASONING_FIELDS if field in message]:
        message["reasoning_content"] = message[fields[0]]
        message.setdefault("thinking", message[fields[0]])
    return message


def _check_content(message: Message, where: str) -> None:
    content = message.setdefault("content", "")
    if isinstance(content, str):
        return
    if not isinstance(content, list):
        raise _refuse(f"{where} must be a string or a list of text parts.")
    parts, thoughts = [], []
    for index, given in enumerate(content):
        part = _check_part(given, f"{where}[{index}]")
        if message["role"] == "assistant" and isinstance(given, dict) and given["type"] == "thinking":
            thoughts.append(part)
        else:
            parts.append(part)
    message["content"] = parts or ""
    if thoughts:
        message.setdefault("reasoning_content", text_of(thoughts))


def _check_part(part: Any, where: str) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
        raise _refuse(f'{where} must be an object such as {{"type": "text", "text": "Hello"}}.')
    # An image that has been taken out of a conversation leaves its marker, for templates that know no images.
    if kind == "image" and isinstance(part.get("text"), str):
        return part
    if kind not in TEXT_PARTS:
        raise _refuse(f"{where} has type {brief(kind)}, but only text parts are supported.")
    text = part.get(TEXT_PARTS[kind], part.get("text"))
    if not isinstance(text, str):
        raise _refuse(f"{where}.{TEXT_PARTS[kind]} must be a string.")
    return part if kind == "text" else {"type": "text", "text": text}


def _check_calls(calls: Any, where: str) -> list[Json]:
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise _refuse(f"{where} must be a list of objects.")
    checked = []
    for index, call in enumerate(calls):
        function = function_of(call)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise _refuse(f'{where}[{index}] must be {{"function": {{"name": ..., "arguments": ...}}}}.')
        arguments = function.get("arguments")
        if arguments is None or (isinstance(arguments, str) and arguments.strip() in ("", "null")):
            arguments = {}
        if isinstance(arguments, str) and len(arguments) > MAX_ARGUMENTS_LENGTH:
            raise _refuse(f"{where}[{index}] may have {MAX_ARGUMENTS_LENGTH} characters of arguments.")
        call = {key: value for key, value in call.items() if value is not None}
        call.setdefault("type", "function")
        checked.append(call | {"function": function | {"arguments": arguments}})
    return checked
