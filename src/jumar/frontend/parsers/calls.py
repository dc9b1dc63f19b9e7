"""Reads tool calls out of an answer.

A call is reported as soon as its name is known and its arguments begin, and they are passed on as written. Text
that looked like a call up to then, and was none, becomes content.
"""

import json
from collections.abc import Callable, Collection

from jumar.frontend.chat.call_formats import CallFormat
from jumar.frontend.parsers.cursor import WHITESPACE, Cursor, Reading, Sink, Trimmed
from jumar.frontend.parsers.events import Arguments, CallEnd, CallStart, Event

# Models mix these up, whichever they were trained on.
_ARGUMENT_KEYS = ("arguments", "parameters")
_IDLE_KEYS = ("type", "id")


class CallReader:
    def __init__(
        self,
        cursor: Cursor,
        form: CallFormat,
        names: Collection[str],
        content: Sink,
        emit: Callable[[Event], None],
    ) -> None:
        self._emit = emit
        self._has_calls = False
        self._cursor = cursor
        self._form = form
        self._names = names
        self._sink = content
        self._has_content = False
        self._content = Trimmed(self._write, WHITESPACE)

    def read(self) -> Reading[None]:
        cursor, form = self._cursor, self._form
        self._content(cursor.release())
        if form.unmarked:
            yield from self._group(marked=False)
        if not form.openers:
            yield from cursor.rest(self._content)
        while form.openers and (yield from cursor.until(form.openers, self._content)):
            yield from self._group(marked=True)
        if not self._has_calls:
            self._content.flush()

    def _write(self, text: str) -> None:
        """The blanks that set calls apart are no content, unless they stand between two pieces of it."""
        self._sink(text.lstrip(WHITESPACE) if self._has_calls and not self._has_content else text)
        self._has_content = True

    def _group(self, marked: bool) -> Reading[None]:
        """Calls in a row. Whatever is still held afterwards belonged to none."""
        cursor, form = self._cursor, self._form
        yield from cursor.space()
        if not form.listed or (yield from cursor.take("[")):
            while (yield from self._call(marked)):
                cursor.release()
                yield from cursor.space()
                if (closer := "]" if form.listed else form.closer) and (yield from cursor.take(closer)):
                    cursor.release()
                    break
                if not (yield from cursor.take(",")):
                    yield from cursor.take(";")
        self._content(cursor.release())

    def _call(self, marked: bool) -> Reading[bool]:
        """One object, with its members in any order. False at the first thing that has no place in a call."""
        cursor = self._cursor
        name: str | None = None
        arguments: str | None = None
        begun = False
        if not (yield from self._punctuation("{")):
            return False
        while True:
            key = yield from self._string()
            if not (yield from self._punctuation(":")):
                return False
            if key == "name" and name is None:
                name = yield from self._string()
                # With no marker, only the name tells a call from an answer in JSON.
                if not name or not (marked or name in self._names):
                    return False
            elif key in _ARGUMENT_KEYS and not begun and arguments is None:
                if name and (yield from cursor.peek()) == "{":
                    begun = True
                    self._begin(name)
                    if not (yield from cursor.json_object(lambda text: self._emit(Arguments(text)))):
                        return True
                    self._emit(CallEnd())
                elif (arguments := (yield from self._whole_arguments())) is None:
                    return False
            elif key not in _IDLE_KEYS or (yield from self._string()) is None:
                return False
            if not (yield from self._punctuation(",")):
                break
        if not (yield from cursor.take("}")):
            # Models forget the last brace, which takes nothing from a call that is already out.
            return begun
        if not begun:
            if name is None or (arguments is None and not marked):
                return False
            self._begin(name)
            self._emit(Arguments(arguments or "{}"))
            self._emit(CallEnd())
        return True

    def _begin(self, name: str) -> None:
        self._cursor.release()
        self._has_calls = True
        self._emit(CallStart(name))

    def _whole_arguments(self) -> Reading[str | None]:
        """Those that cannot be streamed: they precede the name, or are null, or are JSON inside a string."""
        cursor = self._cursor
        if (yield from cursor.take("null")):
            return ""
        if (yield from cursor.peek()) != "{":
            return (yield from self._string())
        pieces: list[str] = []
        closed = yield from cursor.json_object(pieces.append)
        cursor.hold(text := "".join(pieces))
        return text if closed else None

    def _string(self) -> Reading[str | None]:
        pieces: list[str] = []
        yield from self._cursor.json_string(pieces.append)
        self._cursor.hold(text := "".join(pieces))
        try:
            return str(json.loads(text, strict=False))
        except ValueError:
            return None

    def _punctuation(self, character: str) -> Reading[bool]:
        yield from self._cursor.space()
        if not (yield from self._cursor.take(character)):
            return False
        yield from self._cursor.space()
        return True
