"""From the text of one answer to typed events. A whole answer is a single piece of text."""

from jumar.frontend.parsers.calls import CallReader
from jumar.frontend.parsers.cursor import Cursor, Reading
from jumar.frontend.parsers.events import CallEnd, CallStart, Event, Reasoning, Text, merged
from jumar.frontend.parsers.harmony import read_messages
from jumar.frontend.parsers.plan import AnswerPlan
from jumar.frontend.parsers.thinking import CHANNELS


class AnswerParser:
    def __init__(self, plan: AnswerPlan, include_reasoning: bool = True) -> None:
        self._plan = plan
        self._include_reasoning = include_reasoning
        self._events: list[Event] = []
        self._calls = 0
        self._last_call_ended = False
        if plan.parses:
            self._cursor = Cursor()
            self._reading = self._read()

    def feed(self, text: str, is_last: bool = True) -> list[Event]:
        """What has become certain with this text."""
        if not self._plan.parses:
            return [Text(text)] if text else []
        self._cursor.feed(text, is_last)
        next(self._reading, None)
        events, self._events = self._events, []
        return list(merged(events))

    def finish_reason(self, engines: str | None) -> str | None:
        """As with OpenAI, a call that was asked for by name ends in "stop", and one cut short says why."""
        use = self._plan.tools
        if engines == "stop" and use and not use.named and self._last_call_ended:
            return "tool_calls"
        return engines

    def _read(self) -> Reading[None]:
        plan, cursor = self._plan, self._cursor
        if plan.thinking is CHANNELS:
            think = self._think if plan.splits_thinking else self._say
            return (yield from read_messages(cursor, think, self._say, self._call if plan.tools else None))
        other_ends = plan.call_format.openers if plan.tools and plan.call_format.ends_thinking else ()
        yield from plan.thinking.read(cursor, plan.start, self._think, other_ends)
        if plan.tools is None:
            self._say(cursor.release())
            yield from cursor.rest(self._say)
        else:
            yield from CallReader(cursor, plan.call_format, plan.tools.schemas, self._say, self._call).read()

    def _think(self, text: str) -> None:
        if self._include_reasoning:
            self._events.append(Reasoning(text))

    def _say(self, text: str) -> None:
        self._events.append(Text(text))

    def _call(self, event: Event) -> None:
        assert self._plan.tools
        self._calls += isinstance(event, CallStart)
        if self._calls == 1 or self._plan.tools.parallel:
            self._last_call_ended = isinstance(event, CallEnd)
            self._events.append(event)
