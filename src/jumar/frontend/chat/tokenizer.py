"""The tokenizer of conversations. It never encodes users' text as control tokens, which could forge turns.

Before the template runs, each control token in such text is broken by a secret. Those still whole in the prompt are
the template's. They get secret names, which a twin of the tokenizer knows in place of the real ones.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from jumar.config.declarations import brief
from jumar.config.options import EngineOptions
from jumar.errors import RequestError
from jumar.frontend.chat.call_formats import PLAIN_LIST, CallFormat
from jumar.frontend.chat.messages import Chat, Message, check_chat
from jumar.frontend.chat.template import ChatTemplate, with_thinking_switches
from jumar.loading.hub import ModelSource
from jumar.tokenizer import Tokenizer, check_unicode

if TYPE_CHECKING:
    import tokenizers

# Digits pass unchanged through JSON, repr, trimming and changes of case.
_BREAK, _ALIAS = (str(10**17 + secrets.randbelow(10**17)) for _ in range(2))
_SEARCHED_AT_ONCE = 2**16  # characters; a search holds the GIL
_TRUSTED_ROLES = ("system", "developer", "assistant")
_BARRED = re.compile(r"<[|｜].+[|｜]>")
_BRACKETED = re.compile(r"[^\w\s].*\w.*[^\w\s]")


class ChatTokenizer(Tokenizer):
    """A tokenizer that also writes and encodes conversations."""

    def __init__(self, plain: Tokenizer, chat_template: ChatTemplate | None = None) -> None:
        super().__init__(plain.backend, plain.special_tokens, plain.settings)
        self.chat_template = chat_template
        self.allow_control_tokens = False
        self._control_tokens = lru_cache(maxsize=8)(partial(ControlTokens, self.backend))

    def template_for(self, source: str | None) -> ChatTemplate | None:
        """The template of this Jinja text, or else the model's own, if it has one."""
        if source is None:
            return self.chat_template
        if not isinstance(source, str):
            raise RequestError(f"chat_template must be Jinja text, got {brief(source)}", "chat_template")
        return _given_template(source, tuple(self.special_tokens.items()))

    def write_chat(
        self,
        messages: Any,
        variables: Mapping[str, Any],
        template: ChatTemplate | None = None,
        call_format: CallFormat = PLAIN_LIST,
    ) -> ChatText:
        """A conversation through `template`, or the model's own. `variables` include `tools` and `documents`."""
        template = template or self.chat_template
        assert template
        variables = with_thinking_switches(variables)
        chat = check_chat(messages, variables.pop("tools", None), variables.pop("documents", None))
        write = partial(template.write, variables=variables, call_format=call_format)
        return self._guarded(chat, f"{template.source} {call_format.markers}", write)

    def write_pair(
        self, query: str, document: str, instruction: str | None, template: ChatTemplate
    ) -> ChatText:
        """A reranker's input, as messages with the roles query and document, after any system's."""
        texts = {"system": instruction, "query": query, "document": document}
        chat = Chat([{"role": role, "content": text} for role, text in texts.items() if text is not None])
        write = partial(
            template.write_unchanged, variables={"instruction": instruction} if instruction else {}
        )
        return self._guarded(chat, str(template.source), write)

    def _guarded(self, chat: Chat, template: str, write: Callable[[Chat], str]) -> ChatText:
        """Writes the chat with users' control tokens broken. `template` is searched for markers."""
        control_tokens = self._control_tokens(template)
        if not self.allow_control_tokens:
            chat = control_tokens.break_in(chat)
        try:
            return ChatText(write(chat), control_tokens)
        except RequestError as error:  # which may quote a message, and must not show the secret
            raise RequestError(_unbroken(str(error)), error.field) from None

    def encode_chat(self, chat: ChatText, add_special_tokens: bool = True) -> list[int]:
        """Like `encode`, but control tokens that users wrote are encoded as ordinary text."""
        check_unicode(text := str(chat))
        ids = chat.control_tokens.encode(chat.broken, add_special_tokens)
        return ids or self.encode(text, add_special_tokens)


@lru_cache(maxsize=8)
def _given_template(source: str, special_tokens: tuple[tuple[str, str], ...]) -> ChatTemplate:
    """Kept, since a template is probed before its first use."""
    return ChatTemplate(source, dict(special_tokens))


def load_chat_tokenizer(source: ModelSource) -> ChatTokenizer:
    from jumar.loading.tokenizer import load_tokenizer, read_chat_templates

    tokenizer = ChatTokenizer(load_tokenizer(source))
    if templates := read_chat_templates(source):
        text = templates["default"] if list(templates) == ["default"] else templates
        tokenizer.chat_template = ChatTemplate(text, tokenizer.special_tokens)
    return tokenizer


def load_chosen_tokenizer(options: EngineOptions, source: ModelSource) -> ChatTokenizer | None:
    """The tokenizer that the options ask for, if they ask for one."""
    if options.skip_tokenizer_init:
        return None
    from jumar.loading.tokenizer import tokenizer_source

    tokenizer = load_chat_tokenizer(tokenizer_source(options, source))
    tokenizer.allow_control_tokens = options.allow_control_tokens
    return tokenizer


@dataclass(frozen=True)
class ChatText:
    """A conversation as its template wrote it. Unlike a string, it knows which control tokens are only text."""

    broken: str
    control_tokens: ControlTokens

    def __str__(self) -> str:
        return _unbroken(self.broken)

    def __len__(self) -> int:
        return len(self.broken)

    def __getitem__(self, part: slice) -> ChatText:
        return ChatText(self.broken[part], self.control_tokens)


class ControlTokens:
    """The special tokens, and the other added tokens that are markers: DeepSeek's roles, Qwen's `<tool_call>`."""

    def __init__(self, backend: tokenizers.Tokenizer, template: str) -> None:
        def is_control(token: tokenizers.AddedToken) -> bool:
            text = token.content
            if token.special:
                return len(text) > 1 and not backend.encode_special_tokens
            return bool(_BARRED.fullmatch(text) or (_BRACKETED.fullmatch(text) and text in template))

        self._backend = backend
        self._added: dict[int, tokenizers.AddedToken] = backend.get_added_tokens_decoder()
        self._ids = {token.content: id_ for id_, token in self._added.items() if is_control(token)}
        self._longest = max(map(len, self._ids), default=0)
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
        text = _unbroken(prompt)
        seen = self._normalize(text) if self._has_spellings else text
        if max(len(self._whole.findall(some)) for some in {text, seen}) == len(self._whole.findall(prompt)):
            return None
        text = _unbroken(self._whole.sub(lambda match: _alias(self._ids[match[0]]), prompt))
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
            return self._broken_text(value)
        if isinstance(value, dict):
            return {self._broken(key): self._broken(item) for key, item in value.items()}
        return [self._broken(item) for item in value] if isinstance(value, list) else value

    def _broken_text(self, text: str) -> str:
        cuts = []
        for start in range(0, len(text), _SEARCHED_AT_ONCE):
            end = start + _SEARCHED_AT_ONCE
            matches = self._begun.finditer(text, start, end + self._longest)
            cuts += [match.end() for match in matches if match.start() < end]
        return _BREAK.join(text[a:b] for a, b in pairwise([0, *cuts, len(text)])) if cuts else text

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
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """The twin, which shares the tokenizer's model, and the real id of each of its added tokens."""
        import tokenizers

        twin = tokenizers.Tokenizer(self._backend.model)
        for part in ("normalizer", "pre_tokenizer", "post_processor"):
            setattr(twin, part, getattr(self._backend, part))
        tokens = {
            id_: tokenizers.AddedToken(
                _alias(id_), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
            if token.content in self._ids
            else token
            for id_, token in self._added.items()
        }
        twin.encode_special_tokens = self._backend.encode_special_tokens
        twin.add_tokens(list(tokens.values()))
        return twin, {twin.token_to_id(token.content): id_ for id_, token in tokens.items()}


def _unbroken(text: str) -> str:
    return text.replace(_BREAK, "")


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
