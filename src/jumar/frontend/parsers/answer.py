"""From the text of one answer to OpenAI's message, whole or in deltas. A whole answer is a single delta."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from jumar.frontend.parsers.calls import Call, CallReader
from jumar.frontend.parsers.cursor import Cursor, Reading, Sink, Trimmed
from jumar.frontend.parsers.plan import END_THINK, THINK, AnswerPlan, Start

Fields = dict[str, Any]


class AnswerParser:
    def __init__(self, plan: AnswerPlan, include_reasoning: bool = True) -> None:
        self._plan = plan
        self._include_reasoning = include_reasoning
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: Sequence[Call] = ()
        self._announced = 0
        self._reading = self._read()

    def delta(self, text: str, is_last: bool) -> Fields:
        """What has become certain with this text. Fields that have gained nothing are left out."""
        self._cursor.feed(text, is_last)
        next(self._reading, None)
        fields: Fields = {}
        if (reasoning := _drain(self._reasoning)) and self._include_reasoning:
            # vLLM has renamed the field, and clients know one name or the other.
            fields["reasoning"] = fields["reasoning_content"] = reasoning
        if content := _drain(self._content):
            fields["content"] = content
        if calls := self._call_deltas():
            fields["tool_calls"] = calls
        return fields

    def message(self, text: str) -> Fields:
        if not self._plan.parses:
            return {"role": "assistant", "content": text}
        fields = self.delta(text, is_last=True)
        for call in fields.get("tool_calls", ()):
            del call["index"]
        return {"role": "assistant", "content": None if fields else "", **fields}

    def finish_reason(self, engines: str | None) -> str | None:
        """As with OpenAI, a call that was asked for by name ends in "stop", and one cut short says why."""
        use, calls = self._plan.tools, self._reported_calls()
        if engines == "stop" and use and not use.named and calls and calls[-1].closed:
            return "tool_calls"
        return engines

    @cached_property
    def _cursor(self) -> Cursor:
        return Cursor()

    def _read(self) -> Reading[None]:
        plan, cursor = self._plan, self._cursor
        yield from _read_reasoning(cursor, plan.start, self._reasoning.append)
        if plan.tools is None:
            self._content.append(cursor.release())
            yield from cursor.rest(self._content.append)
        else:
            reader = CallReader(cursor, plan.call_format, plan.tools.schemas, self._content.append)
            self._calls = reader.calls
            yield from reader.read()

    def _reported_calls(self) -> Sequence[Call]:
        return self._calls if self._plan.tools and self._plan.tools.parallel else self._calls[:1]

    def _call_deltas(self) -> list[Fields]:
        calls, deltas = self._reported_calls(), []
        for index in range(max(self._announced - 1, 0), len(calls)):
            call = calls[index]
            arguments = _drain(call.arguments)
            if index >= self._announced:
                function = {"name": call.name, "arguments": arguments}
                deltas.append({"index": index, "id": call.id, "type": "function", "function": function})
            elif arguments:
                deltas.append({"index": index, "function": {"arguments": arguments}})
        self._announced = len(calls)
        return deltas


def _read_reasoning(cursor: Cursor, start: Start, sink: Sink) -> Reading[None]:
    """Reads up to the answer, less the newlines that templates put around both markers.

    Where there is no thinking, the blanks that were read in search of it stay held.
    """
    if start is Start.ANSWERING:
        return
    yield from cursor.space()
    if (yield from cursor.take(THINK)):
        yield from cursor.newlines()
        cursor.release()
    elif start is Start.UNDECIDED:
        return
    thought = Trimmed(sink, "\n")
    thought(cursor.release().lstrip("\n"))
    yield from cursor.until([END_THINK], thought)
    yield from cursor.newlines()
    cursor.release()


def _drain(pieces: list[str]) -> str:
    text = "".join(pieces)
    pieces.clear()
    return text
