"""Reads tool calls out of an answer.

A call is reported as soon as its name is known and its arguments begin, and they are passed on as they arrive. Text
that looked like a call up to then, and was none, becomes content, as does whatever follows where a call goes wrong.
"""

import json
import re
from collections.abc import Callable, Mapping

from jumar.frontend.chat.call_formats import NAME, CallFormat, Literals, Tags
from jumar.frontend.grammars.schemas import Schema
from jumar.frontend.parsers.arguments import LiteralReader, read_tags
from jumar.frontend.parsers.cursor import WHITESPACE, Cursor, Reading, Sink, Trimmed, words
from jumar.frontend.parsers.events import Arguments, CallEnd, CallStart, Event

BARE_NAME = re.compile(r'[^\n<>\[\](){}"]*')
"""What a name can be where it is no JSON string."""

_NUMBERED = re.compile(r"(?:functions\.)?(.*?)(:[0-9]+)?")
_ID = re.compile(r"\w*")
# Models mix these up, whichever they were trained on.
_ARGUMENT_KEYS = ("arguments", "parameters")
_IDLE_KEYS = ("type", "id")


class CallReader:
    def __init__(
        self,
        cursor: Cursor,
        form: CallFormat,
        schemas: Mapping[str, Schema],
        content: Sink,
        emit: Callable[[Event], None],
    ) -> None:
        self._emit = emit
        self._has_calls = False
        self._cursor = cursor
        self._form = form
        self._schemas = schemas
        self._ids: set[str] = set()
        self._sink = content
        self._has_content = False
        self._content = Trimmed(self._write, WHITESPACE)

    def read(self) -> Reading[None]:
        cursor, form = self._cursor, self._form
        self._content(cursor.release())
        if form.unmarked:
            yield from self._group(marked=False)
        markers = [*form.openers, *filter(None, [form.stray_head])]
        while markers and (marker := (yield from cursor.before(markers, self._content))):
            if marked := marker in form.openers:
                yield from cursor.take(marker)
            yield from self._group(marked)
        yield from cursor.rest(self._content)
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
        if form.older and (yield from cursor.sees(form.older.begin)):
            # The opener itself begins with the same bracket.
            form = form if (yield from cursor.sees(form.opener)) else form.older
        if (yield from cursor.spelled(form.begin)):
            while (yield from self._object(marked) if form.is_object else self._call(marked)):
                cursor.release()
                if (yield from self._ending(form.end)):
                    break
                if not (yield from cursor.spelled(",")):
                    yield from cursor.take(";")
        self._content(cursor.release())

    def _ending(self, spelling: str) -> Reading[bool]:
        """Drops whichever words of it the model has written. False if there were none."""
        found = False
        for word in words(spelling):
            if (yield from self._cursor.spelled(word)):
                self._cursor.release()
                found = True
        return found

    def _call(self, marked: bool) -> Reading[bool]:
        """A name and then arguments. False if no call begins here."""
        cursor, form = self._cursor, self._form
        before, _, after = form.head.partition(NAME)
        if not (yield from cursor.spelled(before)):
            return False
        yield from cursor.space()
        name = label = (yield from cursor.run(BARE_NAME)).strip()
        if form.numbered and (parts := _NUMBERED.fullmatch(label)):
            name = parts[1]
        # A name that no tool has needs a marker, and must not be prose.
        if name not in self._schemas and not (marked and name and " " not in name):
            return False
        if form.before_id and (yield from cursor.take(form.before_id)):
            yield from cursor.run(_ID)
        yield from cursor.spelled(after)
        yield from cursor.space()

        notation, schema = form.arguments, self._schemas.get(name, {})
        ends = [*words(form.tail)[:1], *words(form.end)[:1]]
        if isinstance(notation, Tags):
            starts = [notation.before_key, *ends]
            reading = read_tags(cursor, notation, schema, ends, self._arguments)
        elif isinstance(notation, Literals):
            starts = [notation.brackets[0]]
            reading = LiteralReader(cursor, notation, self._arguments).arguments(schema)
        else:
            starts, reading = ["{"], cursor.json_object(self._arguments)
        if not (yield from cursor.sees(*starts)):
            return False
        self._begin(name, label if label != name else None)
        if (yield from reading):
            self._emit(CallEnd())
        else:
            self._content(cursor.release())
        yield from self._ending(form.tail)
        return True

    def _object(self, marked: bool) -> Reading[bool]:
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
                if not name or not (marked or name in self._schemas):
                    return False
            elif key in _ARGUMENT_KEYS and not begun and arguments is None:
                if name and (yield from cursor.peek()) == "{":
                    begun = True
                    self._begin(name)
                    if not (yield from cursor.json_object(self._arguments)):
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

    def _begin(self, name: str, own_id: str | None = None) -> None:
        self._cursor.release()
        self._has_calls = True
        start = CallStart(name, own_id) if own_id and own_id not in self._ids else CallStart(name)
        self._ids.add(start.id)
        self._emit(start)

    def _arguments(self, text: str) -> None:
        self._emit(Arguments(text))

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
