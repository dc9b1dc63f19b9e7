"""Reads a text that is still arriving.

A parser is a generator that reads from the front to the back, and sleeps whenever the next decision needs more
text. It never sees where the text was cut, so its result cannot depend on that.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import cache
from typing import TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Sink = Callable[[str], None]

WHITESPACE = " \t\r\n"

_SPACE = re.compile(f"[{WHITESPACE}]*")
_NEWLINES = re.compile(r"\n*")
_INSIDE_STRING = re.compile(r'[^"\\]*')
# JSON has no "<" outside a string. One that turns up there begins a marker, after a value left unclosed.
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<]*')
_WORD = re.compile(r"<[^<>\n]*>?|[^<\n]+")


@cache
def words(spelling: str) -> tuple[str, ...]:
    """The parts of a format's fixed text, between which a model may put blanks."""
    return tuple(_WORD.findall(spelling))


@cache
def _other_than(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(f"[^{re.escape(''.join(marker[0] for marker in markers))}]*")


class Cursor:
    """Whatever is read goes to a sink, or else is held until `release`, so no text gets lost unnoticed."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._held: list[str] = []

    def feed(self, text: str, is_last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, is_last

    def release(self) -> str:
        held, self._held = self._held, []
        return "".join(held)

    def hold(self, text: str) -> None:
        self._held.append(text)

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, *literals: str) -> Reading[str]:
        """The first of these that comes next, or nothing. It stays unread."""
        for literal in literals:
            while not self._text.startswith(literal, self._at):
                if self._ended or not literal.startswith(self._text[self._at : self._at + len(literal)]):
                    break
                yield
            else:
                return literal
        return ""

    def take(self, literal: str) -> Reading[bool]:
        if (yield from self.sees(literal)) != literal:
            return False
        self._advance(len(literal), self.hold)
        return True

    def spelled(self, spelling: str) -> Reading[bool]:
        """Takes a format's fixed text, with any blanks before each word, or as many words of it as are there."""
        for word in words(spelling):
            yield from self.space()
            if not (yield from self.take(word.strip())):
                return False
        return True

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """The longest run of such characters, which is also held."""
        pieces: list[str] = []
        yield from self.pass_on(characters, pieces.append)
        self.hold(text := "".join(pieces))
        return text

    def space(self) -> Reading[None]:
        return self.pass_on(_SPACE, self.hold)

    def newlines(self) -> Reading[None]:
        return self.pass_on(_NEWLINES, self.hold)

    def rest(self, sink: Sink) -> Reading[None]:
        while (yield from self.peek()):
            self._advance(len(self._text) - self._at, sink)

    def before(self, markers: Sequence[str], sink: Sink) -> Reading[str]:
        """Passes text on up to the first marker, which stays unread. Returns that, or nothing if none came."""
        other_text = _other_than(tuple(markers))
        while True:
            yield from self.pass_on(other_text, sink)
            if not (yield from self.peek()):
                return ""
            if marker := (yield from self.sees(*markers)):
                return marker
            self._advance(1, sink)

    def until(self, markers: Sequence[str], sink: Sink) -> Reading[bool]:
        """Passes text on up to the first marker, which is held. False if none came."""
        marker = yield from self.before(markers, sink)
        self._advance(len(marker), self.hold)
        return bool(marker)

    def json_string(self, sink: Sink) -> Reading[bool]:
        """From quote to quote. False if there is no string here, or if it has no end."""
        if (yield from self.peek()) != '"':
            return False
        self._advance(1, sink)
        while True:
            yield from self.pass_on(_INSIDE_STRING, sink)
            if not (character := (yield from self.peek())):
                return False
            self._advance(1, sink)
            if character == '"':
                return True
            if (yield from self.peek()):  # the character that the backslash escapes
                self._advance(1, sink)

    def json_object(self, sink: Sink) -> Reading[bool]:
        """From the brace at the cursor to its match, valid JSON or not. False if it has none."""
        depth = 0
        while True:
            yield from self.pass_on(_BETWEEN_STRINGS, sink)
            character = yield from self.peek()
            if character in ("", "<"):
                return False
            if character == '"':
                yield from self.json_string(sink)
                continue
            self._advance(1, sink)
            depth += 1 if character in "{[" else -1
            if depth == 0:
                return True

    def pass_on(self, characters: re.Pattern[str], sink: Sink) -> Reading[None]:
        while True:
            match = characters.match(self._text, self._at)
            assert match
            self._advance(match.end() - self._at, sink)
            if self._at < len(self._text) or self._ended:
                return
            yield

    def _advance(self, count: int, sink: Sink) -> None:
        if count:
            sink(self._text[self._at : self._at + count])
            self._at += count


class Trimmed:
    """A sink that keeps trailing blanks back until other text follows them."""

    def __init__(self, sink: Sink, blanks: str) -> None:
        self._sink = sink
        self._blanks = blanks
        self._tail: list[str] = []

    def __call__(self, text: str) -> None:
        if body := text.rstrip(self._blanks):
            self._sink("".join(self._tail) + body)
            self._tail.clear()
        self._tail.append(text[len(body) :])

    def flush(self) -> None:
        self._sink("".join(self._tail))
        self._tail.clear()
