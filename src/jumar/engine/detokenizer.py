"""Tokens to text, one at a time, with work that does not grow with the answer."""

import codecs
from collections.abc import Collection, Sequence

from jumar.loading.tokenizer import Tokenizer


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
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._at_text_start = all(map(self._is_skipped, prompt))

    def push(self, token: int) -> str:
        """The characters that this token completes."""
        if self._is_skipped(token):
            return ""
        piece = self._tokenizer.token_bytes(token)
        if self._at_text_start and piece:
            self._at_text_start = False
            # SentencePiece marks the first word with a space that is no part of the text.
            if not self._tokenizer.decode([token], skip_special_tokens=False).startswith(" "):
                piece = piece.removeprefix(b" ")
        return self._utf8.decode(piece)

    def flush(self) -> str:
        """U+FFFD if the last character was left incomplete."""
        return self._utf8.decode(b"", final=True)

    def _is_skipped(self, token: int) -> bool:
        return self._skip_special_tokens and token in self._tokenizer.special_ids and token not in self._kept


class StopFilter:
    """Passes text on up to the first stop string, holding back whatever may yet turn into one."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""

    def push(self, text: str, may_stop: bool = True) -> str:
        """The text that is now certain. A stop string counts only if it ends within `text`."""
        if not self._stops:
            return text
        window = self._held + text
        if may_stop and (match := self._earliest_match(window)):
            start, self.matched = match
            self._held = ""
            return window[:start] + (self.matched if self._include_stop else "")
        # A position that fails here is released, so each character is ruled out only once.
        certain = 0
        while certain < len(window) and not self._begins_a_stop(window[certain:]):
            certain += 1
        self._held = window[certain:]
        return window[:certain]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _earliest_match(self, window: str) -> tuple[int, str] | None:
        """Of those that start at one place, the shortest: it is a prefix of the others, so it sorts first."""
        found = [(window.find(stop, max(len(self._held) - len(stop) + 1, 0)), stop) for stop in self._stops]
        return min((match for match in found if match[0] >= 0), default=None)

    def _begins_a_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)
