"""What a parser finds in an answer, in the order in which the model wrote it, and OpenAI's message made of that.

A call's events are never interleaved with others: `CallStart`, its `Arguments`, and `CallEnd` unless it was cut short.
"""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

Fields = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    name: str
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}")


@dataclass(frozen=True, slots=True)
class Arguments:
    text: str
    """A piece of JSON text."""


@dataclass(frozen=True, slots=True)
class CallEnd:
    """The latest call's arguments are complete."""


Event = Reasoning | Text | CallStart | Arguments | CallEnd


def merged(events: Iterable[Event]) -> Iterator[Event]:
    """The same events, with each run of pieces joined into one, and none empty."""
    pieces = (Reasoning, Text, Arguments)
    for kind, run in groupby((e for e in events if not isinstance(e, pieces) or e.text), type):
        if kind in pieces:
            yield kind("".join(getattr(event, "text") for event in run))  # noqa: B009
        else:
            yield from run


class MessageDeltas:
    """Writes one answer's events as the deltas of a Chat Completions message."""

    def __init__(self) -> None:
        self._calls = 0

    def of(self, events: Iterable[Event]) -> Fields:
        """Fields that have gained nothing are left out."""
        fields: Fields = {}
        for event in events:
            match event:
                case Reasoning(text):  # vLLM has renamed the field, and clients know one name or the other
                    fields["reasoning"] = fields["reasoning_content"] = fields.get("reasoning", "") + text
                case Text(text):
                    fields["content"] = fields.get("content", "") + text
                case CallStart(name, id_):
                    function = {"name": name, "arguments": ""}
                    call = {"index": self._calls, "id": id_, "type": "function", "function": function}
                    fields.setdefault("tool_calls", []).append(call)
                    self._calls += 1
                case Arguments(text):
                    begun = {"index": self._calls - 1, "function": {"arguments": ""}}
                    fields.setdefault("tool_calls", [begun])[-1]["function"]["arguments"] += text
        return fields


def as_message(events: Iterable[Event]) -> Fields:
    """A whole answer, which is a single delta."""
    fields = MessageDeltas().of(events)
    for call in fields.get("tool_calls", ()):
        del call["index"]
    return {"role": "assistant", "content": None if fields else "", **fields}
