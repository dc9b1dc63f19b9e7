"""Builds a grammar in llguidance's Lark out of text in which some markers are tokens of the model.

llguidance's lexer is greedy and never goes back. So free text is always one terminal together with what ends it.
"""

import json
import re
import time
from collections.abc import Iterable, Mapping

from jumar.config.structured import FIELD, MAX_CONSTRAINT_LENGTH
from jumar.errors import RequestError

WRITE_SECONDS = 2.0
"""Of processor time for one grammar."""
ANY_TEXT = "/(?s:.*)/"
# Models put a space or an empty line between their thinking and what follows, and some end calls with one.
BLANKS = r"/ |\n{1,2}/?"


class Grammar:
    """Each method returns an expression for the right side of a rule."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self.marker_ids = marker_ids
        longest_first = sorted(marker_ids, key=len, reverse=True)
        self._markers = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._reserved = 0
        self._length = 0
        self._deadline = time.thread_time() + WRITE_SECONDS

    def check_size(self) -> None:
        if self._length > MAX_CONSTRAINT_LENGTH or time.thread_time() > self._deadline:
            raise RequestError(
                "the tools' schemas are too large to enforce; send fewer, or simpler ones", FIELD
            )

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        return self._named("TEXT", body)

    def reserve(self) -> str:
        """A name for a rule that may refer to itself."""
        self._reserved += 1
        return f"value_{self._reserved}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self._length += len(body)
        self.check_size()

    def exactly(self, text: str) -> str:
        return " ".join(map(self._piece, filter(None, self._markers.split(text))))

    def spelled(self, text: str) -> str:
        """The text, in which any newline may be left out."""
        return ' "\\n"? '.join(map(self.exactly, text.split("\n")))

    def between(self, before: str, pattern: str, after: str) -> str:
        """Text that matches the terminal `pattern`, with exact text on both sides."""
        *opening, lead = self._markers.split(before)
        trail, *closing = self._markers.split(after)
        parts = (quoted(lead) if lead else "", f"({pattern})", quoted(trail) if trail else "")
        middle = self.terminal(" ".join(parts).strip())
        return f"{self.exactly(''.join(opening))} {middle} {self.exactly(''.join(closing))}"

    def until(self, closer: str, pattern: str = ANY_TEXT) -> str:
        """Text up to and including the first `closer`."""
        if self._markers.search(closer):
            return self.between("", f"({pattern}) & {lacking(closer)}", closer)
        return self._named("lazy", f"({pattern}) {quoted(closer)}", "[lazy]")

    def _piece(self, text: str) -> str:
        return f"<[{self.marker_ids[text]}]>" if text in self.marker_ids else quoted(text)

    def _named(self, kind: str, body: str, options: str = "") -> str:
        if (kind, body) not in self._names:
            self._names[kind, body] = name = f"{kind}_{len(self._names)}"
            self.define(name + options, body)
        return self._names[kind, body]


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def lacking(marker: str) -> str:
    """A terminal for all text without the marker, whose first character occurs only once in it.

    Lark's negation would be shorter, but together with a limit on length it exhausts llguidance's lexer.
    """
    first, *rest = map(re.escape, marker)
    after_first = f"([^{first}{rest[-1]}][^{first}]*)?"
    for character in reversed(rest[:-1]):
        after_first = f"([^{first}{character}][^{first}]*|{character}{after_first})?"
    return regex(f"[^{first}]*({first}{after_first})*")


def regex(pattern: str) -> str:
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
    return "/(?:" + re.sub(r"\\.|[/\n\r]", lambda found: escapes.get(found[0], found[0]), pattern) + ")/"


def quoted(text: str) -> str:
    """A string of JSON, which is also one of Lark."""
    return json.dumps(text, ensure_ascii=False)
