"""`truncate_prompt_tokens`, for prompts that are answered and for those that are pooled."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

from jumar.errors import RequestError
from jumar.frontend.chat.tokenizer import ChatText

# Ordinary text has about four characters a token, so a prompt that fits is almost always encoded once.
PROBE_CHARS_PER_TOKEN = 8
# More tokens than cutting a text in the middle of a word can add to it.
PROBE_SLACK = 1024

FIELD = "truncate_prompt_tokens"


@dataclass(frozen=True, slots=True)
class Truncation:
    limit: int
    side: Literal["left", "right"]
    """The side that is cut off."""

    @classmethod
    def of(cls, asked: int, side: Literal["left", "right"], context: int, answer: int = 0) -> "Truncation":
        """`asked` may be -1, for all of the context that an answer of so many tokens leaves."""
        if asked == 0 or not -1 <= asked <= context:
            raise RequestError(
                f"{FIELD} must be at least 1 and at most max_model_len, {context}, or -1 for what fits", FIELD
            )
        if asked == -1 and answer >= context:
            raise RequestError(
                f"max_tokens leaves no room for a prompt in max_model_len, {context}; ask for fewer",
                "max_tokens",
            )
        return cls(context - answer if asked == -1 else asked, side)

    def of_tokens(self, token_ids: Any) -> Any:
        """Anything but a list is left for the usual checks to refuse."""
        token_ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        return token_ids[self._kept(self.limit)] if isinstance(token_ids, list | tuple | range) else token_ids

    def of_text(
        self, encode: Callable[[str | ChatText], list[int]], text: str | ChatText
    ) -> tuple[list[int], bool]:
        """The tokens, and whether any were cut. Only the part of a huge text that is needed is encoded.

        As in transformers, the special tokens that `encode` adds stay: BOS, or a last one that is pooled.
        """
        limit = self.limit
        size = PROBE_CHARS_PER_TOKEN * (limit + PROBE_SLACK)
        while len(tokens := encode(text[self._kept(size)])) <= limit + PROBE_SLACK and size < len(text):
            size *= 2
        if len(tokens) <= limit:
            return tokens, False
        inwards = 1 if self.side == "left" else -1
        alike = map(operator.eq, encode("a")[::inwards], encode("b")[::inwards])
        added = min(limit, sum(takewhile(bool, alike)))
        head = added if self.side == "left" else limit - added
        return tokens[:head] + tokens[len(tokens) - (limit - head) :], True

    def _kept(self, count: int) -> slice:
        return slice(-count, None) if self.side == "left" else slice(count)
