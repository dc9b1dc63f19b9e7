"""Logprobs in the three forms that the routes give them."""

import math
from collections.abc import Sequence

from jumar.frontend.detokenizer import Detokenizer
from jumar.outputs import Logprob
from jumar.server.bodies import Json
from jumar.tokenizer import Tokenizer

Table = dict[int, Logprob]

LOWEST = -9999.0
"""What OpenAI reports for an impossible token, since JSON has no infinity."""


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer | None, count: int, as_token_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._count = count
        self._as_token_ids = as_token_ids

    def for_chat(self, tokens: Sequence[int], tables: Sequence[Table]) -> Json:
        content = []
        for token, table in zip(tokens, tables, strict=True):
            top = [self._entry(other, table) for other in _likeliest(table, self._count)]
            content.append(self._entry(token, table) | {"top_logprobs": top})
        return {"content": content}

    def for_completion(
        self, tokens: Sequence[int], tables: Sequence[Table | None], offsets: list[int]
    ) -> Json:
        scored = list(zip(tokens, tables, strict=True))
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [_finite(table[token]) if table else None for token, table in scored],
            "top_logprobs": [self._by_name(token, table) if table else None for token, table in scored],
            "text_offset": offsets,
        }

    def _entry(self, token: int, table: Table) -> Json:
        spelling = list(self._tokenizer.token_bytes(token)) if self._tokenizer else None
        return {"token": self._name(token), "logprob": _finite(table[token]), "bytes": spelling}

    def _by_name(self, token: int, table: Table) -> dict[str, float]:
        top: dict[str, float] = {}
        for other in (*_likeliest(table, self._count), token):
            top.setdefault(self._name(other), _finite(table[other]))
        return top

    def _name(self, token: int) -> str:
        if self._as_token_ids or self._tokenizer is None:
            return f"token_id:{token}"
        spelling = self._tokenizer.token_bytes(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            # OpenAI's form. As U+FFFD, all parts of characters would share one key in top_logprobs.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def prompt_logprobs(tokens: Sequence[int], tables: Sequence[Table | None], count: int) -> list[Json | None]:
    """vLLM's form, by token id."""

    def entries(token: int, table: Table) -> Json:
        return {
            str(other): vars(table[other]) | {"logprob": _finite(table[other])}
            for other in (token, *_likeliest(table, count))
        }

    return [entries(token, table) if table else None for token, table in zip(tokens, tables, strict=True)]


class AnswerOffsets:
    """Where each token of an answer starts in its text. The tokens of one character all start with it."""

    def __init__(self, detokenizer: Detokenizer | None, start: int) -> None:
        self._detokenizer = detokenizer
        self._offset = start

    def of(self, tokens: Sequence[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(self._detokenizer.push(token)) if self._detokenizer else 0
        return offsets


def prompt_offsets(tokenizer: Tokenizer | None, tokens: Sequence[int], text: str) -> list[int]:
    if tokenizer is None:
        return [0] * len(tokens)
    detokenizer = Detokenizer(tokenizer, (), skip_special_tokens=True)
    offsets, offset = [], 0
    for token in tokens:
        offsets.append(offset)
        piece = detokenizer.push(token)
        # A special token has a width if it was typed, and none if the tokenizer added it.
        if not piece and text.startswith(
            typed := tokenizer.decode([token], skip_special_tokens=False), offset
        ):
            piece = typed
        offset = min(offset + len(piece), len(text))
    return offsets


def _likeliest(table: Table, count: int) -> list[int]:
    return sorted(table, key=lambda token: table[token].rank or 0)[:count]


def _finite(entry: Logprob) -> float:
    return max(entry.logprob, LOWEST) if math.isfinite(entry.logprob) else LOWEST
