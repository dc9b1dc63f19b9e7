"""Reads an answer of gpt-oss: messages, each with a header that names its channel or the function that it calls."""

import re
from collections.abc import Callable

from jumar.frontend.parsers.cursor import Cursor, Reading, Sink
from jumar.frontend.parsers.events import Arguments, CallEnd, CallStart, Event

_START, _CHANNEL, _MESSAGE = "<|start|>", "<|channel|>", "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
MARKERS = (_START, _CHANNEL, _MESSAGE, "<|constrain|>", *_ENDS)

_FUNCTION = re.compile(r"to=functions\.([^\s<]+)")
_ASIDE = re.compile(r"<\|channel\|>\s*analysis|to=")  # the second is a call of a tool that nobody offered


def read_messages(
    cursor: Cursor, think: Sink, say: Sink, report: Callable[[Event], None] | None
) -> Reading[None]:
    """Without `report`, a call's arguments are content. `think` may be `say`."""
    used: list[Sink] = []
    while True:
        yield from cursor.space()
        if not (yield from cursor.peek()):
            return say("" if used else cursor.release())
        header: list[str] = []
        if (yield from cursor.sees(_START, _CHANNEL, "to=functions.")):
            cursor.release()
            if (yield from cursor.before([_MESSAGE, *_ENDS], header.append)) != _MESSAGE:
                say("".join(header))
                header.clear()
            yield from cursor.take(_MESSAGE)
            cursor.release()
        function = _FUNCTION.search("".join(header))
        if function and report:
            yield from _read_call(cursor, function[1], report)
        else:
            sink = think if not function and _ASIDE.search("".join(header)) else say
            sink(("\n\n" if sink in used else "") + cursor.release())
            used += [] if sink in used else [sink]
            yield from cursor.before([*_ENDS, _START], sink)
        yield from cursor.take((yield from cursor.sees(*_ENDS)))
        cursor.release()


def _read_call(cursor: Cursor, name: str, report: Callable[[Event], None]) -> Reading[None]:
    def write(text: str) -> None:
        report(Arguments(text))

    report(CallStart(name))
    yield from cursor.space()
    if (yield from cursor.peek()) != "{":
        yield from cursor.before([*_ENDS, _START], write)
    elif (yield from cursor.json_object(write)):
        report(CallEnd())
    yield from cursor.space()
