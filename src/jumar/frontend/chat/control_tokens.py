"""Keeps users' text from being encoded as control tokens, with which it could forge turns of the conversation.

Before the template runs, each control token in such text is broken by a secret. Those still whole in the prompt are
the template's. They get secret names, which a twin of the tokenizer knows in place of the real ones.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jumar.errors import RequestError
from jumar.frontend.chat.messages import Chat, Message

if TYPE_CHECKING:
    from tokenizers import AddedToken, Tokenizer

# Digits pass unchanged through JSON, repr, trimming and changes of case.
_BREAK, _ALIAS = (str(10**17 + secrets.randbelow(10**17)) for _ in range(2))
_TRUSTED_ROLES = ("system", "developer", "assistant")
_BARRED = re.compile(r"<[|｜].+[|｜]>")
_BRACKETED = re.compile(r"[^\w\s].*\w.*[^\w\s]")


def unbroken(text: str) -> str:
    return text.replace(_BREAK, "")


@dataclass(frozen=True)
class ChatText:
    """A conversation as its template wrote it. Unlike a string, it knows which control tokens are only text."""

    broken: str
    control_tokens: ControlTokens

    def __str__(self) -> str:
        return unbroken(self.broken)

    def __len__(self) -> int:
        return len(self.broken)

    def __getitem__(self, part: slice) -> ChatText:
        return ChatText(self.broken[part], self.control_tokens)


class ControlTokens:
    """The special tokens, and the other added tokens that are markers: DeepSeek's roles, Qwen's `<tool_call>`."""

    def __init__(self, backend: Tokenizer, template: str) -> None:
        def is_control(token: AddedToken) -> bool:
            text = token.content
            if token.special:
                return len(text) > 1 and not backend.encode_special_tokens
            return bool(_BARRED.fullmatch(text) or (_BRACKETED.fullmatch(text) and text in template))

        self._backend = backend
        self._added: dict[int, AddedToken] = backend.get_added_tokens_decoder()
        self._ids = {token.content: id_ for id_, token in self._added.items() if is_control(token)}
        # A token that is matched after normalization can be spelled in other ways.
        self._has_spellings = backend.normalizer and any(
            self._added[i].normalized for i in self._ids.values()
        )
        self._normalize = backend.normalizer.normalize_str if backend.normalizer else str

    def break_in(self, chat: Chat) -> Chat:
        """Breaks the control tokens in all but the system's and the assistant's messages."""
        if not self._ids:
            return chat
        try:
            messages = [m if m["role"] in _TRUSTED_ROLES else self._message(m) for m in chat.messages]
            return Chat(messages, self._broken(chat.tools), self._broken(chat.documents))
        except RecursionError:
            raise RequestError("A message, tool or document is nested too deeply.", "messages") from None

    def encode(self, prompt: str, add_special_tokens: bool) -> list[int] | None:
        """The ids of a prompt with broken tokens, or None if the tokenizer gives the right ones for its text."""
        if _BREAK not in prompt and not self._has_spellings:
            return None
        text = unbroken(prompt)
        seen = self._normalize(text) if self._has_spellings else text
        if max(len(self._whole.findall(some)) for some in {text, seen}) == len(self._whole.findall(prompt)):
            return None
        text = unbroken(self._whole.sub(lambda match: _alias(self._ids[match[0]]), prompt))
        twin, real_ids = self._twin
        encoding = twin.encode_batch([text], add_special_tokens=add_special_tokens)[0]
        ids: list[int] = []
        for id_, (start, end), is_added in zip(
            encoding.ids, encoding.offsets, encoding.special_tokens_mask, strict=True
        ):
            if is_added:
                ids.append(id_)
            elif id_ in real_ids:
                ids.append(real_ids[id_])
            elif (
                id_ in self._added and self._ids.get(piece := self._normalize(text[start:end]).strip()) == id_
            ):
                # The vocabulary itself has the token, as Unigram's do.
                ids += [token.id for character in piece for token in twin.model.tokenize(character)]
            else:
                ids.append(id_)
        return ids

    def _message(self, message: Message) -> Message:
        broken = self._broken(message)
        if isinstance(message["content"], list):  # An image's marker is ours.
            pairs = zip(message["content"], broken["content"], strict=True)
            broken["content"] = [part if part["type"] == "image" else safe for part, safe in pairs]
        return broken

    def _broken(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._begun.sub(rf"\g<0>{_BREAK}", value)
        if isinstance(value, dict):
            return {self._broken(key): self._broken(item) for key, item in value.items()}
        return [self._broken(item) for item in value] if isinstance(value, list) else value

    @cached_property
    def _whole(self) -> re.Pattern[str]:
        return re.compile(_trie(self._ids))

    @cached_property
    def _begun(self) -> re.Pattern[str]:
        """The first character of a token, or of its beginning at a text's end, which the next part may finish.

        A token that begins like a word must be whole, or the last letter of `role` or `user` would count.
        """
        starts = (
            f"{re.escape(first)}(?={_trie(rest, '' if first.isalnum() else _END)})"
            for first, rest in _by_first_character(self._ids).items()
        )
        return re.compile("|".join(starts))

    @cached_property
    def _twin(self) -> tuple[Tokenizer, dict[int | None, int]]:
        """The twin, which shares the tokenizer's model, and the real id of each of its added tokens."""
        from tokenizers import AddedToken, Tokenizer

        twin = Tokenizer(self._backend.model)
        for part in ("normalizer", "pre_tokenizer", "post_processor"):
            setattr(twin, part, getattr(self._backend, part))
        tokens = {
            id_: AddedToken(_alias(id_), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            if token.content in self._ids
            else token
            for id_, token in self._added.items()
        }
        twin.encode_special_tokens = self._backend.encode_special_tokens
        twin.add_tokens(list(tokens.values()))
        return twin, {twin.token_to_id(token.content): id_ for id_, token in tokens.items()}


def _alias(token_id: int) -> str:
    return f"\0{_ALIAS}{token_id}\0"


_END = r"\s*\Z"


def _trie(words: Iterable[str], or_else: str = "") -> str:
    """A pattern for the longest of the words, whose cost does not grow with their number.

    `or_else` may stand in for any word's remainder.
    """
    words = list(words)
    branches = [re.escape(first) + _trie(rest, or_else) for first, rest in _by_first_character(words).items()]
    if "" in words:
        branches.append("")
    elif or_else:
        branches.append(or_else)
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


def _by_first_character(words: Iterable[str]) -> dict[str, list[str]]:
    rests: dict[str, list[str]] = {}
    for word in filter(None, words):
        rests.setdefault(word[0], []).append(word[1:])
    return rests
