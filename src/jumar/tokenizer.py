"""Text to token ids and back, with the results of transformers' AutoTokenizer."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from jumar.config.model import ModelConfig
from jumar.errors import RequestError

if TYPE_CHECKING:
    import tokenizers

# Below this many characters, encoding takes less time than a Python thread may hold the GIL anyway.
_LONG_TEXT = 2048
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BACKEND_IDS = range(2**32)


class Tokenizer:
    """A model's vocabulary. `ChatTokenizer`, in the front end, adds conversations."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        special_tokens: dict[str, str],
        settings: dict[str, Any] | None = None,
    ) -> None:
        self.backend = backend
        self.settings = settings or {}
        """What only scripts ask for, such as `padding_side`, under transformers' names."""
        self.special_tokens = special_tokens
        """By role, as chat templates name them: `bos_token`, `eos_token` and so on."""
        self.bos_token_id = self._special_id("bos_token")
        self.eos_token_id = self._special_id("eos_token")

    def _special_id(self, role: str) -> int | None:
        return self.backend.token_to_id(self.special_tokens[role]) if role in self.special_tokens else None

    @cached_property
    def vocab_size(self) -> int:
        """Added tokens included. The model's vocabulary is often padded beyond this."""
        return self.backend.get_vocab_size()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        check_unicode(text)
        if len(text) < _LONG_TEXT:
            return self.backend.encode(text, add_special_tokens=add_special_tokens).ids
        # Only the batch calls release the GIL.
        return self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_all(self, texts: list[str], add_special_tokens: bool = True) -> list[list[int]]:
        """Faster than `encode` on each, as it uses every core."""
        check_unicode("".join(texts))
        return [
            own.ids for own in self.backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        ]

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """Ids that the tokenizer does not know decode to nothing."""
        # The library skips by text, and so misses a special token that its normalizer has changed.
        skipped = self.special_ids if skip_special_tokens else ()
        kept = [token for token in map(int, ids) if token in _BACKEND_IDS and token not in skipped]
        if len(kept) < _LONG_TEXT:
            return self.backend.decode(kept, skip_special_tokens=False)
        return self.backend.decode_batch([kept], skip_special_tokens=False)[0]

    def token_bytes(self, token_id: int, first: bool = False, last: bool = False) -> bytes:
        """What the token adds to the UTF-8 of a text, which may be part of a character.

        Decoders treat the `first` and the `last` token of a text apart, mostly to drop a space.
        """
        token = self.token_name(token_id)
        if token is None:
            return b""
        # The decoder itself is asked, with a plain word on each side where the token has a neighbour.
        text = self._join(["a"] * (not first) + [token] + ["b"] * (not last))
        if "\ufffd" in text and (raw := self._raw_bytes(token)):
            return raw
        return text[0 if first else 1 : None if last else -self._next_word_length].encode()

    def token_name(self, token_id: int) -> str | None:
        """The token as the vocabulary writes it, or None if there is no such token."""
        return self.backend.id_to_token(token_id) if int(token_id) in _BACKEND_IDS else None

    def _raw_bytes(self, token: str) -> bytes | None:
        """The bytes of a token that stands for some. A decoder gives only whole characters."""
        if self.has_byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        alphabet = _byte_level_alphabet()
        if "ByteLevel" in self._decoder_steps and all(character in alphabet for character in token):
            return b"".join(alphabet[character] for character in token)
        return None

    @cached_property
    def has_byte_fallback(self) -> bool:
        return "ByteFallback" in self._decoder_steps

    @cached_property
    def _join(self) -> Callable[[list[str]], str]:
        return self.backend.decoder.decode if self.backend.decoder else " ".join

    @cached_property
    def _next_word_length(self) -> int:
        return len(self._join(["a", "b"])) - 1

    @cached_property
    def special_ids(self) -> frozenset[int]:
        """The tokens that `skip_special_tokens` skips."""
        return frozenset(i for i, token in self.backend.get_added_tokens_decoder().items() if token.special)

    @cached_property
    def _decoder_steps(self) -> frozenset[str]:
        if self.backend.decoder is None:
            return frozenset()
        # Sequences of steps may nest.
        return frozenset(re.findall(r'"type":"(\w+)"', self.backend.decoder.__getstate__().decode()))


def check_unicode(prompt: str) -> None:
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The prompt is not valid Unicode: character {error.start} is the lone surrogate "
            f"{prompt[error.start]!a}. Was the text cut in the middle of a character?",
            "prompt",
        ) from None


@cache
def _byte_level_alphabet() -> dict[str, bytes]:
    """Byte-level BPE writes visible Latin-1 bytes as themselves, and the rest, in order, from U+0100 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = [byte for byte in range(256) if byte not in visible]
    alphabet = {chr(byte): bytes([byte]) for byte in visible}
    return alphabet | {chr(256 + rank): bytes([byte]) for rank, byte in enumerate(hidden)}


def end_tokens(model: ModelConfig, tokenizer: Tokenizer | None) -> frozenset[int]:
    """Every end-of-sequence token that the model can sample."""
    named = {*model.eos_token_ids, tokenizer.eos_token_id if tokenizer else None}
    return frozenset(token for token in named if token is not None and 0 <= token < model.vocab_size)
