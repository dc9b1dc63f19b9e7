"""Finds out what a chat template takes, by rendering conversations in which each text is a unique number, a tracer."""

import itertools
import json
import re
import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jumar.errors import RequestError
from jumar.frontend.chat.messages import Chat, Json, Message, function_of
from jumar.frontend.chat.reshape import Takes

Render = Callable[[Chat, Takes], str]

# Digits pass unchanged through JSON, repr, trimming and changes of case.
_PREFIX = str(10**15 + secrets.randbelow(10**15))
_TRACER = re.compile(_PREFIX + r"\d{8}")
# How a list of parts or a dict of arguments comes out of a template that expects a string.
_DUMPED = re.compile(rf"""['"]type['"]: ?['"]text['"]|\{{'value': '{_PREFIX}""")


class Traced:
    """A conversation of the same shape as a client's, with a tracer in place of each text."""

    def __init__(self, chat: Chat) -> None:
        self._origins: dict[str, str] = {}
        self.chat = Chat(
            [self._message(message, f"messages[{i}]") for i, message in enumerate(chat.messages)],
            chat.tools and [self._tool(tool, f"tools[{i}]") for i, tool in enumerate(chat.tools)],
            chat.documents and [self._document(d, f"documents[{i}]") for i, d in enumerate(chat.documents)],
        )

    def lost(self, prompt: str) -> str | None:
        """Names the first thing that the prompt lacks, if any."""
        found = set(_TRACER.findall(prompt))
        return next((origin for tracer, origin in self._origins.items() if tracer not in found), None)

    def is_in_order(self, prompt: str) -> bool:
        found = [t for t in dict.fromkeys(_TRACER.findall(prompt)) if self._origins[t].startswith("messages")]
        return found == sorted(found)

    def _trace(self, text: str, origin: str) -> str:
        if not text.strip():
            return text
        tracer = f"{_PREFIX}{len(self._origins):08}"
        self._origins[tracer] = origin
        return tracer

    def _message(self, message: Message, origin: str) -> Message:
        content = message["content"]
        if isinstance(content, str):
            content = self._trace(content, origin)
        else:
            content = [
                part | {"text": self._trace(part["text"], origin)} if part["type"] == "text" else part
                for part in content
            ]
        traced = message | {"content": content}
        if "tool_calls" in message:
            traced["tool_calls"] = [self._call(call, origin) for call in message["tool_calls"]]
        return traced

    def _call(self, call: Json, origin: str) -> Json:
        name = self._trace(call["function"]["name"], origin)
        arguments = json.dumps({"value": self._trace("value", origin)})
        if call["function"]["arguments"] == _BROKEN:
            arguments = arguments.removesuffix('"}')
        return call | {"function": {"name": name, "arguments": arguments}}

    def _tool(self, tool: Json, origin: str) -> Json:
        if "name" not in function_of(tool):
            return tool
        function = function_of(tool) | {"name": self._trace("name", origin)}
        return tool | {"function": function} if "function" in tool else function

    def _document(self, document: Json, origin: str) -> Json:
        """Templates differ in the fields that they show, but the longest is surely meant to be read."""
        key = max(document, key=lambda key: len(str(document[key])), default=None)
        return document if key is None else document | {key: self._trace(str(document[key]), origin)}


def _says(role: str, content: Any = "text", **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def _calls(count: int = 1, content: str = "", arguments: str = "{}") -> Message:
    function = {"name": "name", "arguments": arguments}
    calls = [{"id": f"call_number_{i}", "type": "function", "function": function} for i in range(count)]
    return _says("assistant", content, tool_calls=calls)


def _result(index: int = 0, content: Any = "text") -> Message:
    return _says("tool", content, tool_call_id=f"call_number_{index}")


_BROKEN = '{"value": "cut short'
_PARTS = [{"type": "text", "text": "text"}] * 2
_SYSTEM, _USER, _ASSISTANT, _DEVELOPER = map(_says, ("system", "user", "assistant", "developer"))
_ROUND_TRIP = [_USER, _calls(), _result(), _ASSISTANT, _USER]
_VALUE = {"type": "object", "properties": {"value": {"type": "string", "description": "A value."}}}
_FUNCTION = {"name": "name", "description": "A function.", "parameters": _VALUE | {"required": ["value"]}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]

# In order: each is rendered with what has been learned before it.
_PROBES = {
    Takes.TOOLS: Chat([_USER], _TOOLS),
    Takes.USER_PARTS: Chat([_says("user", _PARTS)]),
    Takes.SYSTEM: Chat([_SYSTEM, _USER]),
    Takes.FLAT_TOOLS: Chat([_USER], [_FUNCTION]),
    Takes.PARTIAL_TOOLS: Chat([_USER], [{"type": "function", "function": {"name": "name"}}]),
    Takes.DOCUMENTS: Chat([_USER], documents=[{"title": "Title", "text": "The document."}]),
    Takes.SYSTEM_PARTS: Chat([_says("system", _PARTS), _USER]),
    Takes.ASSISTANT_PARTS: Chat([_USER, _says("assistant", _PARTS), _USER]),
    Takes.SEVERAL_SYSTEMS: Chat([_SYSTEM, _SYSTEM, _USER]),
    Takes.LATE_SYSTEM: Chat([_SYSTEM, _USER, _ASSISTANT, _SYSTEM, _USER]),
    Takes.DEVELOPER: Chat([_DEVELOPER, _USER]),
    Takes.LATER_DEVELOPER: Chat([_SYSTEM, _USER, _ASSISTANT, _DEVELOPER, _USER]),
    Takes.REPEATED_USER: Chat([_USER, _ASSISTANT, _USER, _USER]),
    Takes.REPEATED_ASSISTANT: Chat([_USER, _ASSISTANT, _ASSISTANT, _USER]),
    Takes.ASSISTANT_FIRST: Chat([_ASSISTANT, _USER]),
    Takes.CALLS: Chat(_ROUND_TRIP),
    Takes.RESULTS: Chat(_ROUND_TRIP),
    Takes.ANY_IDS: Chat(_ROUND_TRIP),
    Takes.NAMELESS_RESULTS: Chat(_ROUND_TRIP),
    Takes.TOOL_PARTS: Chat([_USER, _calls(), _result(content=_PARTS)]),
    Takes.BROKEN_ARGUMENTS: Chat([_USER, _calls(arguments=_BROKEN), _result()]),
    Takes.TEXT_BESIDE_CALLS: Chat([_USER, _calls(content="text"), _result()]),
    Takes.PARALLEL_CALLS: Chat([_USER, _calls(2), _result(0), _result(1)]),
    Takes.USER_AFTER_RESULT: Chat([_USER, _calls(), _result(), _USER]),
}
# What must be settled together with a probe's own subject, the usual form first.
_COMPANIONS = {Takes.CALLS: (Takes.RESULTS, Takes.OBJECT_ARGUMENTS, Takes.EMPTY_BESIDE_CALLS)}
_ROLES = {Takes.DEVELOPER: "developer", Takes.LATER_DEVELOPER: "developer", Takes.RESULTS: "tool"}


def learn(render: Render, with_tools: bool) -> Takes:
    """What the template takes in requests with tools, or in those without."""

    def prompt_of(chat: Chat, takes: Takes) -> str:
        try:
            return render(chat, takes)
        except RequestError:
            return ""

    def arrives(chat: Chat, takes: Takes, in_order: bool = False) -> bool:
        shown = _TOOLS if with_tools and Takes.TOOLS in takes else None
        probe = Traced(replace(chat, tools=chat.tools or shown))
        prompt = prompt_of(probe.chat, takes)
        return not (probe.lost(prompt) or _DUMPED.search(prompt)) and (
            not in_order or probe.is_in_order(prompt)
        )

    def knows(role: str, chat: Chat, takes: Takes) -> bool:
        """Whether the template knows a role. Many print any role, though the model has never seen it."""
        chat = Traced(chat).chat
        strange = [m | {"role": "strange"} if m["role"] == role else m for m in chat.messages]
        printed = prompt_of(replace(chat, messages=strange), takes).lower().replace("strange", role)
        return prompt_of(chat, takes).lower() != printed

    hello = Traced(Chat([_USER]))
    forms = _subsets(Takes.USUAL_VARIABLES, Takes.STRINGS, Takes.NO_TOOLS)
    basics = (Takes.REASONING_FIELD | form for form in forms)
    takes = next((trial for trial in basics if not hello.lost(prompt_of(hello.chat, trial))), None)
    if takes is None:
        return ~Takes(0)  # It may need variables or roles of its own, so nothing can be learned.
    for subject, chat in _PROBES.items():
        trials = (takes | subject | some for some in _subsets(*_COMPANIONS.get(subject, ())))
        in_order = subject in Takes.LATE_SYSTEM | Takes.LATER_DEVELOPER
        if found := next((trial for trial in trials if arrives(chat, trial, in_order)), None):
            # A model that is shown tools has seen the role tool, even if its template only prints it.
            is_evident = subject is Takes.RESULTS and takes & (Takes.TOOLS | Takes.CALLS)
            if subject not in _ROLES or is_evident or knows(_ROLES[subject], chat, found):
                takes = found

    thought = Chat([_USER, _says("assistant", reasoning_content=_PREFIX + "?", thinking=_PREFIX + "?")])
    as_part = takes & ~Takes.REASONING_FIELD
    if f"{_PREFIX}?" not in prompt_of(thought, takes) and Takes.ASSISTANT_PARTS in takes:
        prompt = prompt_of(thought, as_part)
        if f"{_PREFIX}?" in prompt and "'type'" not in prompt:
            return as_part
    return takes


def _subsets(*flags: Takes) -> list[Takes]:
    """Every combination of the flags. The first has them all, and the last flag is the first to be dropped."""
    choices = itertools.product(*((flag, Takes(0)) for flag in flags))
    return [Takes(sum(flag.value for flag in chosen)) for chosen in choices]
