"""Logprobs in the three forms that the routes give them, as iterators that unpack one position at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice

from jumar.frontend.detokenizer import Detokenizer
from jumar.server.bodies import Json
from jumar.steps import ScoreArray, TokenScores
from jumar.tokenizer import Tokenizer

LOWEST = -9999.0
"""What OpenAI reports for an impossible token, since JSON has no infinity."""

_REMEMBERED_TOKENS = 2**16
_token_bytes = lru_cache(maxsize=_REMEMBERED_TOKENS)(Tokenizer.token_bytes)


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer | None, count: int, as_token_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._count = count
        self._as_token_ids = as_token_ids

    def for_chat(self, array: ScoreArray) -> Json:
        return {"content": map(self._chat_entry, array)}

    def for_completion(
        self, arrays: Sequence[ScoreArray], offsets: Iterable[int], unscored: Sequence[int] = ()
    ) -> Json:
        """`unscored` tokens come first: a prompt's first token, which nothing predicts."""
        blanks = [None] * len(unscored)
        return {
            "tokens": map(self._name, chain(unscored, (scores.token for scores in chain(*arrays)))),
            "token_logprobs": chain(blanks, (_finite(scores.logprob) for scores in chain(*arrays))),
            "top_logprobs": chain(blanks, map(self._by_name, chain(*arrays))),
            "text_offset": iter(offsets),
        }

    def _chat_entry(self, scores: TokenScores) -> Json:
        top = [self._entry(*likely) for likely in _likeliest(scores, self._count)]
        return self._entry(scores.token, scores.logprob) | {"top_logprobs": top}

    def _entry(self, token: int, logprob: float) -> Json:
        spelling = list(_token_bytes(self._tokenizer, token)) if self._tokenizer else None
        return {"token": self._name(token), "logprob": _finite(logprob), "bytes": spelling}

    def _by_name(self, scores: TokenScores) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*_likeliest(scores, self._count), (scores.token, scores.logprob)):
            top.setdefault(self._name(token), _finite(logprob))
        return top

    def _name(self, token: int) -> str:
        if self._as_token_ids or self._tokenizer is None:
            return f"token_id:{token}"
        return _token_text(self._tokenizer, token)


@lru_cache(maxsize=_REMEMBERED_TOKENS)
def _token_text(tokenizer: Tokenizer, token: int) -> str:
    spelling = tokenizer.token_bytes(token)
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        # OpenAI's form. As U+FFFD, all parts of characters would share one key in top_logprobs.
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def prompt_logprobs(tokenizer: Tokenizer | None, array: ScoreArray, count: int) -> Iterator[Json | None]:
    """vLLM's form, by token id."""

    def entry(token: int, logprob: float, rank: int) -> Json:
        text = _token_bytes(tokenizer, token).decode(errors="replace") if tokenizer else None
        return {"logprob": _finite(logprob), "rank": rank, "decoded_token": text}

    yield None
    for scores in array:
        table = {str(scores.token): entry(scores.token, scores.logprob, scores.rank)}
        for rank, (token, logprob) in enumerate(_likeliest(scores, count), 1):
            table[str(token)] = entry(token, logprob, rank)
        yield table


class AnswerOffsets:
    """Where each token of an answer starts in its text. The tokens of one character all start with it."""

    def __init__(self, detokenizer: Detokenizer | None, start: int) -> None:
        self._detokenizer = detokenizer
        self._offset = start

    def of(self, tokens: Sequence[int]) -> Iterator[int]:
        for token in tokens:
            yield self._offset
            self._offset += len(self._detokenizer.push(token)) if self._detokenizer else 0


def prompt_offsets(tokenizer: Tokenizer | None, tokens: Sequence[int], text: str) -> Iterator[int]:
    if tokenizer is None:
        yield from [0] * len(tokens)
        return
    detokenizer = Detokenizer(tokenizer, (), skip_special_tokens=True)
    offset = 0
    for token in tokens:
        yield offset
        piece = detokenizer.push(token)
        # A special token has a width if it was typed, and none if the tokenizer added it.
        if not piece and text.startswith(
            typed := tokenizer.decode([token], skip_special_tokens=False), offset
        ):
            piece = typed
        offset = min(offset + len(piece), len(text))


def _likeliest(scores: TokenScores, count: int) -> Iterator[tuple[int, float]]:
    return islice(zip(scores.top_tokens, scores.top_logprobs, strict=True), count)


def _finite(logprob: float) -> float:
    return logprob if LOWEST < logprob < math.inf else LOWEST
