"""Tokens to text, one at a time, with work that does not grow with the answer."""

import codecs
from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence

from jumar.tokenizer import Tokenizer

# Byte fallback gives U+FFFD for each byte of a broken character, where "replace" gives one for them all.
_REPLACE_EACH = "jumar.replace_each_byte"
codecs.register_error(_REPLACE_EACH, lambda error: ("\ufffd", error.start + 1))
# Each choice looks for the prompt's last visible token, so a prompt of special tokens must not be read whole.
_LOOK_BACK = 64


class Detokenizer:
    """Spells out a prompt's continuation. The joined pieces are the same however they are collected."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        skip_special_tokens: bool,
        kept: Collection[int] = (),
    ) -> None:
        self._kept = kept
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        # Keeps the first bytes of a character until a later token completes it.
        errors = _REPLACE_EACH if tokenizer.has_byte_fallback else "replace"
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors)
        previous = next(filter(self._is_spelled, reversed(prompt[-_LOOK_BACK:])), None)
        self._at_text_start = previous is None and len(prompt) <= _LOOK_BACK
        self._gap = b"" if previous is None else self._spell(previous)[1]

    def push(self, token: int) -> str:
        """The characters that this token completes."""
        if not self._is_spelled(token):
            return ""
        gap, (piece, self._gap) = self._gap, self._spell(token)
        self._at_text_start = False
        return self._utf8.decode(gap + piece)

    def flush(self) -> str:
        """U+FFFD if the last character was left incomplete."""
        return self._utf8.decode(b"", final=True)

    def skips(self, token: int) -> bool:
        return self._skip_special_tokens and token in self._tokenizer.special_ids and token not in self._kept

    def _is_spelled(self, token: int) -> bool:
        return not self.skips(token) and self._tokenizer.token_name(token) is not None

    def _spell(self, token: int) -> tuple[bytes, bytes]:
        """The token's bytes, and those that it adds only once another follows, such as the space of `</w>`."""
        piece = self._tokenizer.token_bytes(token, self._at_text_start, last=True)
        return piece, self._tokenizer.token_bytes(token, self._at_text_start)[len(piece) :]


class StopFilter:
    """Passes text on up to the first stop string, holding back whatever may yet turn into one.

    A special token that is hidden from the text counts only for the stop strings that contain all of it.
    """

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self.matched: str | None = None
        self._stops = tuple(sorted(stops))
        self._include_stop = include_stop
        self._held = ""
        # From the first hidden token that a stop string contains, the text is also followed with those written out.
        self._special_stops: set[str] = set()
        self._written_out = ""
        self._visible: list[bool] = []  # for each character of `_written_out`

    def push(self, text: str, may_stop: bool = True, hidden: bool = False) -> str:
        """The text that is now certain. A stop string counts only if it ends within `text`."""
        if hidden and not self._watch_for(text.strip() or text):
            return ""
        if not self._stops:
            return text
        window = self._held if hidden else self._held + text
        ends = range(len(self._held) + 1, len(window) + 1)
        may_match = any(window.endswith(self._stops, 0, end) for end in ends)  # far cheaper than a search
        matches = _matches(window, len(self._held), self._stops) if may_match else []
        certain = self._certain(window)
        if self._special_stops:
            written, visible = self._written_out + text, self._visible + [not hidden] * len(text)
            found = _matches(written, len(self._written_out), self._special_stops)
            matches += [(len(window) - sum(visible[start:]), stop) for start, stop in found]
            cut = self._certain(written)
            self._written_out, self._visible = written[cut:], visible[cut:]
            certain = min(certain, len(window) - sum(self._visible))
        if may_stop and matches:
            # Of those that start at one place, the shortest: it is a prefix of the others, so it sorts first.
            start, self.matched = min(matches)
            self._held = ""
            return window[:start] + (self.matched if self._include_stop else "")
        self._held = window[certain:]
        return window[:certain]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _watch_for(self, special: str) -> bool:
        """Whether any stop string contains this special token."""
        stops = [stop for stop in self._stops if special in stop]
        if stops and not self._special_stops:
            self._written_out, self._visible = self._held, [True] * len(self._held)
        self._special_stops.update(stops)
        return bool(stops)

    def _certain(self, window: str) -> int:
        """How many characters begin no stop string. They are released, so each is ruled out only once."""
        certain = 0
        while certain < len(window) and not self._begins_a_stop(window[certain:]):
            certain += 1
        return certain

    def _begins_a_stop(self, tail: str) -> bool:
        place = bisect_left(self._stops, tail)
        return place < len(self._stops) and self._stops[place].startswith(tail)


def _matches(window: str, old: int, stops: Iterable[str]) -> list[tuple[int, str]]:
    """Each stop string that ends beyond the first `old` characters, and where it starts."""
    return [(start, stop) for stop in stops if (start := window.find(stop, max(old - len(stop) + 1, 0))) >= 0]
