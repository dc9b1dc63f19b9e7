"""Checks chat messages in OpenAI's form, and gives them the form that chat templates read."""

import contextlib
import json
from typing import Any

from jumar.errors import RequestError

Message = dict[str, Any]

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def plain_copy(value: Any, field: str) -> Any:
    """A copy made of JSON's types, so that a template can neither call nor change the caller's objects."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{field} must hold only JSON data: {error}.", field) from error


def check_messages(messages: Any) -> list[Message]:
    """Returns copies, in which `content` is a string or a list of text parts."""
    messages = plain_copy(messages, "messages")
    if not isinstance(messages, list) or not messages:
        raise _refuse("messages must be a list of at least one message.")
    return [_check_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def message_text(message: Any) -> str:
    content = _check_message(message, "a message")["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _refuse(reason: str) -> RequestError:
    return RequestError(reason, "messages")


def _check_message(message: Any, where: str) -> Message:
    if not isinstance(message, dict):
        raise _refuse(f'{where} must be an object such as {{"role": "user", "content": "Hello"}}.')
    # Clients send null for what they do not use, while templates ask whether a field is there.
    message = {key: value for key, value in message.items() if value is not None}
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise _refuse(f"{where} needs a role, such as system, user or assistant.")

    content = message.setdefault("content", "")
    if isinstance(content, list):
        message["content"] = [_check_part(part, f"{where}.content[{i}]") for i, part in enumerate(content)]
    elif not isinstance(content, str):
        raise _refuse(f"{where}.content must be a string or a list of text parts.")

    if "tool_calls" in message:
        _parse_arguments(message["tool_calls"], f"{where}.tool_calls")
    # Clients and templates each know an earlier turn's reasoning under one of several names.
    if fields := [field for field in _REASONING_FIELDS if field in message]:
        message["reasoning_content"] = message[fields[0]]
        message.setdefault("thinking", message[fields[0]])
    return message


def _check_part(part: Any, where: str) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict) or "type" not in part:
        raise _refuse(f'{where} must be an object such as {{"type": "text", "text": "Hello"}}.')
    # An image that has been taken out of a conversation leaves its marker, for templates that know no images.
    if part["type"] != "text" and not (part["type"] == "image" and "text" in part):
        raise _refuse(f"{where} has type {part['type']!r}, but only text parts are supported.")
    if not isinstance(part.get("text"), str):
        raise _refuse(f"{where}.text must be a string.")
    return part


def _parse_arguments(calls: Any, where: str) -> None:
    """OpenAI's clients send a call's arguments as JSON text, which a template would quote a second time."""
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise _refuse(f"{where} must be a list of objects.")
    for call in calls:
        function = call.get("function")
        if isinstance(function, dict) and isinstance(function.get("arguments"), str):
            # A model may have written broken JSON in an earlier turn; that stays text.
            with contextlib.suppress(ValueError, RecursionError):
                function["arguments"] = json.loads(function["arguments"] or "{}")
