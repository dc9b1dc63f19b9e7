"""Reshapes a conversation so that a chat template writes out all of it. What the template takes is left alone."""

import enum
import hashlib
import json
import re
from collections import deque
from collections.abc import Iterator
from datetime import date
from itertools import groupby, takewhile
from typing import Any

from jumar.frontend.chat.call_formats import CallFormat
from jumar.frontend.chat.messages import Chat, Json, Message, function_of, text_of

_INSTRUCTIONS = ("system", "developer")
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


class Takes(enum.Flag):
    """What a template can be given as it is. Each comment says what is done for a template that cannot."""

    STRINGS = enum.auto()  # content becomes one text part
    USER_PARTS = enum.auto()  # text parts are joined; so too for the next three
    SYSTEM_PARTS = enum.auto()
    ASSISTANT_PARTS = enum.auto()
    TOOL_PARTS = enum.auto()
    REASONING_FIELD = enum.auto()  # reasoning becomes a part of type thinking

    SYSTEM = enum.auto()  # it opens the first user turn
    SEVERAL_SYSTEMS = enum.auto()  # those at the start are joined
    LATE_SYSTEM = enum.auto()  # it becomes a user's message, in place, so that the prefix cache still hits
    DEVELOPER = enum.auto()  # it becomes a system message
    LATER_DEVELOPER = enum.auto()  # the same, for any but the first message
    REPEATED_USER = enum.auto()  # the turns are joined
    REPEATED_ASSISTANT = enum.auto()
    ASSISTANT_FIRST = enum.auto()  # an empty user turn goes before it
    USER_AFTER_RESULT = enum.auto()  # an empty assistant turn goes between them

    USUAL_VARIABLES = enum.auto()  # it also gets `functions`, the tools as JSON text, and `datetime`
    NO_TOOLS = enum.auto()  # tools is [] rather than none
    TOOLS = enum.auto()  # they are described in the system message
    FLAT_TOOLS = enum.auto()  # each function is wrapped as OpenAI's are
    PARTIAL_TOOLS = enum.auto()  # an empty description and parameters are filled in
    DOCUMENTS = enum.auto()  # they are listed in the system message

    CALLS = enum.auto()  # they are written into the content, as the model is to write them
    OBJECT_ARGUMENTS = enum.auto()  # they are JSON text
    BROKEN_ARGUMENTS = enum.auto()  # text that is no JSON object becomes the one member of an object
    EMPTY_BESIDE_CALLS = enum.auto()  # the content is null
    TEXT_BESIDE_CALLS = enum.auto()  # it is a turn of its own, before the calls
    PARALLEL_CALLS = enum.auto()  # each call is a turn of its own, followed by its result
    ANY_IDS = enum.auto()  # they become nine letters and digits
    RESULTS = enum.auto()  # they become a user's messages
    NAMELESS_RESULTS = enum.auto()  # each gets the name of its call


_PARTS = dict.fromkeys(_INSTRUCTIONS, Takes.SYSTEM_PARTS) | {
    "assistant": Takes.ASSISTANT_PARTS,
    "tool": Takes.TOOL_PARTS,
}


def reshape(chat: Chat, takes: Takes, call_format: CallFormat) -> Json:
    """The template's variables that hold the conversation. `chat` is not changed."""
    messages = [dict(message) for message in chat.messages]
    tools, documents = chat.tools, chat.documents
    if tools and Takes.TOOLS not in takes:
        _instruct(messages, _describe_tools(tools, call_format))
        tools = None
    if documents and Takes.DOCUMENTS not in takes:
        _instruct(messages, "Documents that may help you answer:\n" + "\n".join(map(_json, documents)))
        documents = None
    messages = list(_fit_calls(messages, takes, call_format))
    _fit_roles(messages, takes)
    for message in messages:
        if _PARTS.get(message["role"], Takes.USER_PARTS) not in takes:
            message["content"] = text_of(message["content"])
    messages = list(_alternate(_join_repeats(messages, takes), takes))
    for message in messages:
        _fit_content(message, takes)
    if tools:
        tools = [_fit_tool(tool, takes) for tool in tools]
    elif Takes.NO_TOOLS not in takes:
        tools = []
    variables = {"messages": messages, "tools": tools, "documents": documents}
    if Takes.USUAL_VARIABLES in takes:
        return variables
    return variables | {"functions": _json(tools or []), "datetime": date.today().strftime("%b %d %Y")}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_parts(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _joined(contents: list[Any], separator: str = "\n\n") -> str | list[Json]:
    contents = [content for content in contents if content]
    if all(isinstance(content, str) for content in contents):
        return separator.join(contents)
    parts: list[Json] = []
    for content in contents:
        if parts and separator:
            parts += _as_parts(separator)
        parts += _as_parts(content)
    return parts


def _instruct(messages: list[Message], text: str) -> None:
    if messages[0]["role"] in _INSTRUCTIONS:
        messages[0]["content"] = _joined([text_of(messages[0]["content"]), text])
    else:
        messages.insert(0, {"role": "system", "content": text})


def _describe_tools(tools: list[Json], call_format: CallFormat) -> str:
    functions = "\n".join(_json(function_of(tool)) for tool in tools)
    arguments = '{"ARGUMENT_NAME": "VALUE"}' if call_format.arguments else "ARGUMENTS_AS_A_JSON_OBJECT"
    example = call_format.write([("FUNCTION_NAME", arguments)])
    return (
        f"You can call these functions:\n{functions}\n\n"
        f"To call one, answer in this form, and you will be given its result:\n{example}"
    )


def _fit_tool(tool: Json, takes: Takes) -> Json:
    function = function_of(tool)
    if "name" not in function:  # a kind that only this template knows, such as a code interpreter
        return tool
    if Takes.PARTIAL_TOOLS not in takes:
        function = _with_defaults(function, description="", parameters={})
        if isinstance(function["parameters"], dict):
            function["parameters"] = _with_defaults(function["parameters"], type="object", properties={})
    if "function" in tool:
        return tool | {"function": function}
    return function if Takes.FLAT_TOOLS in takes else {"type": "function", "function": function}


def _with_defaults(given: Json, **defaults: Any) -> Json:
    return given | {key: value for key, value in defaults.items() if given.get(key) is None}


def _fit_calls(messages: list[Message], takes: Takes, call_format: CallFormat) -> Iterator[Message]:
    """Takes each message with calls together with the results that follow it."""
    waiting = deque(messages)
    while waiting:
        message = waiting.popleft()
        if "tool_calls" not in message:
            yield message
            continue
        results = []
        while waiting and waiting[0]["role"] == "tool":
            results.append(waiting.popleft())
        calls = [_fit_arguments(call, takes) for call in message.pop("tool_calls")]
        answers = _pair(calls, results, len(messages) - len(waiting) - len(results), takes)
        # Clients list results as they finish, but most templates print no ids, so only the order pairs them.
        results = [result for own_results in answers for result in own_results]
        if Takes.CALLS not in takes:
            written = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
            yield message | {"content": call_format.write(written, text_of(message["content"]))}
            yield from results
            continue
        if Takes.TEXT_BESIDE_CALLS not in takes and text_of(message["content"]).strip():
            yield {"role": message["role"], "content": message["content"]}
            message["content"] = ""
        if Takes.PARALLEL_CALLS in takes:
            yield message | {"tool_calls": calls}
            yield from results
            continue
        for call, own_results in zip(calls, answers, strict=True):
            yield message | {"tool_calls": [call]}
            yield from own_results
            message = {"role": message["role"], "content": ""}


def _fit_arguments(call: Json, takes: Takes) -> Json:
    """OpenAI's clients send arguments as JSON text, which most templates would quote a second time."""
    given = call["function"]["arguments"]
    arguments: Any = given if isinstance(given, str) else _json(given)
    if (Takes.CALLS | Takes.OBJECT_ARGUMENTS) in takes:
        try:
            parsed = json.loads(arguments)
        except (ValueError, RecursionError):  # The model was cut short, or wrote no JSON.
            parsed = None
        unreadable = arguments if Takes.BROKEN_ARGUMENTS in takes else {"arguments": arguments}
        arguments = parsed if isinstance(parsed, dict) else unreadable
    return call | {"function": call["function"] | {"arguments": arguments}}


def _pair(calls: list[Json], results: list[Message], turn: int, takes: Takes) -> list[list[Message]]:
    """The results of each call, found by id or else by order, with the ids and names that the template needs."""
    places = {str(call.get("id")): place for place, call in enumerate(calls)}
    has_ids = len(places) == len(calls) and "None" not in places
    if Takes.ANY_IDS not in takes:
        for place, call in enumerate(calls):
            if not _SHORT_ID.fullmatch(str(call.get("id"))):
                call["id"] = hashlib.sha256(f"{turn} {place}".encode()).hexdigest()[:9]
    answers: list[list[Message]] = [[] for _ in calls]
    for order, result in enumerate(results):
        place = min(order, len(calls) - 1)
        if has_ids:
            place = places.get(str(result.get("tool_call_id")), place)
        answers[place].append(result)
        if Takes.ANY_IDS not in takes:
            result["tool_call_id"] = calls[place]["id"]
        if Takes.NAMELESS_RESULTS not in takes:
            result.setdefault("name", calls[place]["function"]["name"])
    return answers


def _fit_roles(messages: list[Message], takes: Takes) -> None:
    opening = _opening(messages)
    for index, message in enumerate(messages):
        role = message["role"]
        if role == "developer" and (Takes.LATER_DEVELOPER if index else Takes.DEVELOPER) not in takes:
            role = message["role"] = "system"
        if role == "system" and (Takes.SYSTEM if index < opening else Takes.LATE_SYSTEM) not in takes:
            messages[index] = {"role": "user", "content": message["content"], "is_aside": True}
        elif role == "tool" and Takes.RESULTS not in takes:
            content = message["content"]
            if isinstance(content, list) and all(part["type"] == "text" for part in content):
                content = text_of(content)
            content = _joined(["<tool_response>\n", content, "\n</tool_response>"], separator="")
            messages[index] = {"role": "user", "content": content, "is_aside": True}


def _opening(messages: list[Message]) -> int:
    """How many instructions come before the first turn."""
    return sum(1 for _ in takewhile(lambda message: message["role"] in _INSTRUCTIONS, messages))


def _join_repeats(messages: list[Message], takes: Takes) -> Iterator[Message]:
    """Joins turns of one role. An aside (a message rewritten as the user's) always joins its neighbours."""
    opening = _opening(messages)
    if opening > 1 and Takes.SEVERAL_SYSTEMS not in takes:
        content = _joined([message["content"] for message in messages[:opening]])
        messages = [messages[0] | {"content": content}, *messages[opening:]]
    repeats = {"user": Takes.REPEATED_USER, "assistant": Takes.REPEATED_ASSISTANT}
    for role, group in groupby(
        messages, lambda message: None if "tool_calls" in message else message["role"]
    ):
        run = list(group)
        asides = [message.pop("is_aside", False) for message in run]
        if len(run) > 1 and role in repeats and (any(asides) or repeats[role] not in takes):
            yield run[-1] | {"content": _joined([message["content"] for message in run])}
        else:
            yield from run


def _alternate(messages: Iterator[Message], takes: Takes) -> Iterator[Message]:
    previous = ""
    for message in messages:
        role = message["role"]
        if (previous, role) == ("", "assistant") and Takes.ASSISTANT_FIRST not in takes:
            yield {"role": "user", "content": ""}
        if (previous, role) == ("tool", "user") and Takes.USER_AFTER_RESULT not in takes:
            yield {"role": "assistant", "content": " "}  # some templates refuse one with no content at all
        previous = previous if role in _INSTRUCTIONS else role
        yield message


def _fit_content(message: Message, takes: Takes) -> None:
    content = message["content"]
    if message.get("reasoning_content") and Takes.REASONING_FIELD not in takes:
        thought = {"type": "thinking", "thinking": message["reasoning_content"]}
        message["content"] = [thought, *_as_parts(content)]
    elif "tool_calls" in message and Takes.EMPTY_BESIDE_CALLS not in takes and not text_of(content).strip():
        message["content"] = None
    elif Takes.STRINGS not in takes:
        message["content"] = _as_parts(content)
