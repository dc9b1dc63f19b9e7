"""Turns arguments that a model writes in another notation into JSON, as they arrive."""

import json
import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from jumar.frontend.chat.call_formats import Literals, Tags
from jumar.frontend.grammars.schemas import Schema, branches, type_of
from jumar.frontend.parsers.cursor import Cursor, Reading, Sink

MAX_DEPTH = 64
_MOST_BRANCHES = 4  # of the arguments as a whole, which seldom have more than one

_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_LOOSE_NUMBER = re.compile(r"[+-]?([0-9]+\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_WORD = re.compile(r"""[^,()\[\]{}<"'\n]*""")
_KEY = re.compile(r"""[^:=,()\[\]{}<"'\n]*""")
_BLANKS = re.compile(r"\s*")
_UNESCAPED = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_ESCAPES = dict(zip("\\\"'/nrtbf\n", [*"\\\"'/\n\r\t\b\f", ""], strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_PYTHON = Literals("()", "=")


def read_tags(cursor: Cursor, tags: Tags, schema: Schema, ends: Sequence[str], write: Sink) -> Reading[bool]:
    """Reads up to one of the markers `ends`. False if something else comes first."""
    key_text = re.compile(f"[^<\n{re.escape(tags.before_text[0])}]*")
    closers = [tags.padding + tags.after_value, tags.after_value]
    comma = ""
    write("{")
    while (yield from cursor.spelled(tags.before_key)):
        key = (yield from cursor.run(key_text)).strip()
        is_text = yield from cursor.spelled(tags.before_text)
        if not is_text and not (yield from cursor.spelled(tags.before_json)):
            return False
        yield from cursor.take(tags.padding)
        cursor.release()
        write(f'{comma}"{_escaped(key)}": ')
        comma = ", "
        said = {"string"} if is_text else set()
        types = _types(schema, key) if tags.before_text == tags.before_json else said
        if types == {"string"}:
            closed = yield from _read_text(cursor, closers, write)
        else:
            pieces: list[str] = []
            closed = yield from cursor.until(closers, pieces.append)
            write(_typed("".join(pieces), types))
        if not closed:
            return False
        cursor.release()
    if not (yield from cursor.sees(*ends)):
        return False
    write("}")
    return True


class LiteralReader:
    """Reads Python's values, which include JSON's, or Gemma's. After a failure, what was not written is still held."""

    def __init__(self, cursor: Cursor, literals: Literals, write: Sink) -> None:
        self._cursor = cursor
        self._literals = literals
        self._sink = write

    def arguments(self, schema: Schema) -> Reading[bool]:
        brackets = self._literals.brackets
        yield from self._cursor.take(brackets[0])
        return (yield from self._items(brackets[1], "{}", 0, schema))

    def value(self, depth: int = 0, types: Collection[str] = ()) -> Reading[bool]:
        cursor = self._cursor
        yield from cursor.space()
        for opener, closer, brackets in ("{", "}", "{}"), ("[", "]", "[]"), ("(", ")", "[]"):
            if (yield from cursor.take(opener)):
                return depth < MAX_DEPTH and (yield from self._items(closer, brackets, depth + 1))
        if (closed := (yield from self._string(self._write))) is not None:
            return closed
        if not (word := (yield from cursor.run(_WORD)).strip()):
            return False
        scalar = _scalar(word)
        is_text = scalar is None or (types == {"string"} and scalar != "null")
        self._write(f'"{_escaped(word)}"' if is_text else str(scalar))
        return True

    def _items(self, closer: str, brackets: str, depth: int, schema: Schema | None = None) -> Reading[bool]:
        cursor, comma = self._cursor, ""
        self._write(brackets[0])
        while not (yield from cursor.spelled(closer)):
            key = ""
            if brackets == "{}":
                pieces: list[str] = []
                if (quoted := (yield from self._string(pieces.append))) is None:
                    key = (yield from cursor.run(_KEY)).strip()
                    pieces = [f'"{_escaped(key)}"']
                else:
                    cursor.hold("".join(pieces)[1:])
                if not (quoted or key) or not (
                    (yield from cursor.spelled(":")) or (yield from cursor.take("="))
                ):
                    return False
                comma += "".join(pieces) + ": "
            self._write(comma)
            comma = ", "
            if not (yield from self.value(depth, _types(schema, key) if schema else ())):
                return False
            if not (yield from cursor.spelled(",")) and not (yield from cursor.sees(closer)):
                return False
        self._write(brackets[1])
        return True

    def _string(self, write: Sink) -> Reading[bool | None]:
        """Whether the string has an end, or None if none begins here."""
        cursor, own = self._cursor, self._literals.quote
        quote = yield from cursor.sees(*filter(None, (own, '"""', "'''", '"', "'")))
        if not quote:
            return None
        yield from cursor.take(quote)
        if quote == own:
            return (yield from _read_text(cursor, [quote], write))
        write('"')
        while True:
            yield from cursor.pass_on(_UNESCAPED[quote[0]], lambda text: write(_escaped(text)))
            if (yield from cursor.take("\\")):
                write((yield from self._escape()))
            elif (yield from cursor.take(quote)):
                # LFM2's template escapes nothing, so a quote ends the string only where a value may end.
                blanks = yield from cursor.run(_BLANKS)
                if (yield from cursor.peek()) in ",:)]}":
                    write('"')
                    return True
                write(_escaped(quote + blanks))
            elif (yield from cursor.take(quote[0])):
                write(_escaped(quote[0]))
            else:
                return False

    def _escape(self) -> Reading[str]:
        """The JSON for what follows a backslash. As in Python, one that escapes nothing stands for itself."""
        cursor = self._cursor
        letter = yield from cursor.peek()
        if letter not in _ESCAPES and letter not in _HEX_DIGITS:
            return "\\\\"
        yield from cursor.take(letter)
        if letter in _ESCAPES:
            return _escaped(_ESCAPES[letter])
        digits = ""
        while len(digits) < _HEX_DIGITS[letter] and (
            digit := (yield from cursor.sees(*"0123456789abcdefABCDEF"))
        ):
            yield from cursor.take(digit)
            digits += digit
        if len(digits) < _HEX_DIGITS[letter] or int(digits, 16) > 0x10FFFF:
            return f"\\\\{letter}{digits}"
        return json.dumps(chr(int(digits, 16)))[1:-1]  # as an escape again, since it may be half a pair

    def _write(self, text: str) -> None:
        self._cursor.release()
        self._sink(text)


def _read_text(cursor: Cursor, closers: Sequence[str], write: Sink) -> Reading[bool]:
    write('"')
    if closed := (yield from cursor.until(closers, lambda text: write(_escaped(text)))):
        write('"')
    return closed


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _types(schema: Schema, key: str) -> set[str]:
    """Those that the function's schema allows for an argument."""
    types = set()
    for arguments in branches(schema, schema)[:_MOST_BRANCHES]:
        listed = arguments.get("properties")
        if isinstance(listed, dict) and key in listed:
            return {kind["type"] for kind in branches(listed[key], schema)}
        types |= {kind["type"] for kind in branches(arguments.get("additionalProperties"), schema)}
    return types


def _scalar(word: str) -> str | None:
    """The JSON for a number or a constant."""
    if _NUMBER.fullmatch(word) and math.isfinite(float(word)):
        return word
    if _LOOSE_NUMBER.fullmatch(word) and math.isfinite(float(word)):
        return repr(float(word))
    return _CONSTANTS.get(word.lower())


def _typed(text: str, types: Collection[str]) -> str:
    """The JSON for a bare value. It is a string if it spells nothing else, or nothing else that `types` allow."""
    value = text.strip()
    spelled = _nested(value) if value.startswith(("[", "{", '"')) else _scalar(value)
    with suppress(ValueError):  # an integer with too many digits
        if spelled is not None:
            kind = type_of(json.loads(spelled))
            fits = kind != "string" and (kind in types or (kind == "integer" and "number" in types))
            if fits or "string" not in types:
                return spelled
    return f'"{_escaped(text)}"'


def _nested(text: str) -> str | None:
    with suppress(ValueError, RecursionError):
        json.loads(text, parse_constant=_refuse)
        return text
    cursor, pieces = Cursor(), list[str]()
    cursor.feed(text, is_last=True)

    def read() -> Reading[None]:
        if not (yield from LiteralReader(cursor, _PYTHON, pieces.append).value()) or (
            yield from cursor.peek()
        ):
            pieces.clear()

    next(read(), None)
    return "".join(pieces) or None


def _refuse(constant: str) -> Any:
    raise ValueError(f"JSON has no {constant}")
