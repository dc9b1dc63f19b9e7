"""Finds out from a chat template how its model writes tool calls and thinking."""

import json
from contextlib import suppress
from functools import lru_cache

from jumar.errors import RequestError
from jumar.frontend.chat.call_formats import CALL_FORMATS, HARMONY, PLAIN_LIST, CallFormat
from jumar.frontend.chat.messages import check_chat
from jumar.frontend.chat.template import ChatTemplate
from jumar.frontend.parsers.calls import CallReader
from jumar.frontend.parsers.cursor import Cursor
from jumar.frontend.parsers.events import Event, as_message
from jumar.frontend.parsers.harmony import read_messages
from jumar.frontend.parsers.thinking import CHANNELS, THINKING_FORMATS
from jumar.logs import log

_KEPT = 16
_NAME, _QUESTION = "probe_function", "Which format is it?"
_ARGUMENTS = {"count": 2, "word": "two words"}
_SCHEMA = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "A number."},
        "word": {"type": "string", "description": "A text."},
    },
    "required": list(_ARGUMENTS),
}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A probe.", "parameters": _SCHEMA}}]
_ID = f"functions.{_NAME}:0"  # Kimi's template prints the id in place of the name
_TRIP = [
    {"role": "user", "content": _QUESTION},
    {"role": "assistant", "tool_calls": [{"id": _ID, "function": {"name": _NAME, "arguments": _ARGUMENTS}}]},
    {"role": "tool", "tool_call_id": _ID, "content": "Done."},
]


@lru_cache(_KEPT)
def tool_call_parser(template: ChatTemplate) -> str | None:
    """The parser that reads back a call which the template has written.

    Some templates write none, and leave that to an assistant's content. They are known by their hints.
    """
    with suppress(RequestError):
        prompt, whole = (template.write(check_chat(turns, _TOOLS), {}) for turns in (_TRIP[:1], _TRIP))
        if PLAIN_LIST.write([(_NAME, json.dumps(_ARGUMENTS))]) not in whole:
            # The second is for calls that must begin the answer. It may begin inside a marker, so it is not enough.
            shared = next(
                (i for i, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(prompt)
            )
            answers = whole.rpartition(_QUESTION)[2], whole[shared:]
            fitting = (name for name, form in CALL_FORMATS.items() if any(_reads(form, a) for a in answers))
            return next(fitting, None)
    source = _source(template)
    return next((name for name, form in CALL_FORMATS.items() if any(h in source for h in form.hints)), None)


@lru_cache(_KEPT)
def reasoning_parser(template: ChatTemplate) -> str | None:
    """The parser whose markers the template names. A probe would miss the many that only strip earlier thinking."""
    source = _source(template)
    markers = {
        name: form.opener if form is CHANNELS else form.closer for name, form in THINKING_FORMATS.items()
    }
    return next((name for name, marker in markers.items() if marker in source), None)


@lru_cache(_KEPT)
def log_parsers(template: ChatTemplate, for_calls: str | None, for_thinking: str | None) -> None:
    """Says once what was found, of all that these options leave open."""
    found = []
    if for_calls is None:
        found.append(f"tool_call_parser {tool_call_parser(template) or 'none'}")
    if for_thinking in (None, "auto"):
        found.append(f"reasoning_parser {reasoning_parser(template) or 'none'}")
    if found:
        log.info("from the chat template: %s", ", ".join(found))


def _source(template: ChatTemplate) -> str:
    return template.source if isinstance(template.source, str) else "".join(template.source.values())


def _reads(form: CallFormat, text: str) -> bool:
    cursor, events = Cursor(), list[Event]()
    cursor.feed(text, is_last=True)
    if form is HARMONY:
        reading = read_messages(cursor, _ignore, _ignore, events.append)
    elif form.bare or any(opener in text for opener in form.openers):
        reading = CallReader(cursor, form, {_NAME: _SCHEMA}, _ignore, events.append).read()
    else:
        return False
    next(reading, None)
    with suppress(ValueError):
        for call in as_message(events).get("tool_calls", ()):
            if call["function"]["name"] == _NAME:
                return bool(json.loads(call["function"]["arguments"]) == _ARGUMENTS)
    return False


def _ignore(text: str) -> None:
    pass
