"""A query and a document as the one prompt that a cross-encoder reads."""

import re
from bisect import bisect
from typing import Literal, NamedTuple

from jumar.config.pooling import Pooling
from jumar.frontend.chat.template import ChatTemplate
from jumar.frontend.chat.tokenizer import ChatTokenizer
from jumar.frontend.truncation import PROBE_CHARS_PER_TOKEN, PROBE_SLACK
from jumar.tokenizer import check_unicode

Side = Literal["left", "right"]

_NAMES_THE_QUERY = re.compile(r"""["']query["']""")
_QWEN_OPENING = "<|im_start|>system"
# The prompt that Qwen3-Reranker was trained on.
_QWEN_TEMPLATE = (
    f"{_QWEN_OPENING}\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: '
    "{{ instruction or 'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)


class EncodedPair(NamedTuple):
    token_ids: list[int]
    second_text: int | None
    """Where the tokens of the second type begin, if the tokenizer gives types."""


def enough_of(tokenizer: ChatTokenizer, text: str, tokens: int, side: Side = "right") -> str:
    """The text, or of a huge one only a part with more than that many tokens, as encoding it all takes long."""
    size = PROBE_CHARS_PER_TOKEN * (tokens + PROBE_SLACK)
    while size < len(text):
        part = text[:size] if side == "right" else text[-size:]
        if len(tokenizer.encode(part)) > tokens + PROBE_SLACK:
            return part
        size *= 2
    return text


class CountedText:
    """A text that can be cut to any number of tokens up to `most`. `side` is the one that is cut off."""

    def __init__(self, tokenizer: ChatTokenizer, text: str, most: int, side: Side = "right") -> None:
        self._text, self._side = enough_of(tokenizer, text, most, side), side
        check_unicode(self._text)
        self._spans = tokenizer.backend.encode_batch([self._text], add_special_tokens=False)[0].offsets

    def __len__(self) -> int:
        return len(self._spans)

    def cut(self, count: int) -> str:
        if count >= len(self):
            return self._text
        if count <= 0:
            return ""
        # A character that several tokens share goes with the ones that are cut off.
        if self._side == "right":
            return self._text[: min(self._spans[count - 1][1], self._spans[count][0])]
        return self._text[max(self._spans[-count][0], self._spans[-count - 1][1]) :]


class PairEncoder:
    """Writes pairs through a template for queries and documents, or else as the tokenizer joins two texts."""

    def __init__(
        self,
        tokenizer: ChatTokenizer,
        pooling: Pooling,
        template: ChatTemplate | None,
        instruction: str | None,
    ) -> None:
        own = tokenizer.chat_template
        # Many rerankers still carry the chat template of the model that they were trained from.
        self._template = template or (own if own and _NAMES_THE_QUERY.search(str(own.source)) else None)
        self._is_qwen = pooling.is_qwen3_reranker and not template
        self._tokenizer = tokenizer
        self._instruction = instruction

    def is_written(self, query: str) -> bool:
        """vLLM's clients write Qwen3-Reranker's prompt into the two texts themselves."""
        return self._is_qwen and query.startswith(_QWEN_OPENING)

    def encode(self, query: str, document: str) -> EncodedPair:
        tokenizer, instruction, template = self._tokenizer, self._instruction, self._template
        if self._is_qwen:
            template = None if self.is_written(query) else template or tokenizer.template_for(_QWEN_TEMPLATE)
        if template:
            text = tokenizer.write_pair(query, document, instruction, template)
            return EncodedPair(tokenizer.encode_chat(text, add_special_tokens=False), None)
        query = (instruction or "") + query
        check_unicode(query + document)
        (encoding,) = tokenizer.backend.encode_batch_fast([(query, document)])
        types = encoding.type_ids
        return EncodedPair(encoding.ids, types.index(1) if 1 in types else None)

    def encode_within(self, query: str, document: str, limit: int, side: Side) -> EncodedPair:
        """The pair with its texts cut to fit `limit` tokens. What surrounds them stays, even if it does not fit."""
        texts = [CountedText(self._tokenizer, text, limit, side) for text in (query, document)]

        def cut_to(room: int) -> EncodedPair:
            first, second = _longest_first(len(texts[0]), len(texts[1]), room)
            return self.encode(texts[0].cut(first), texts[1].cut(second))

        total = sum(map(len, texts))
        if (excess := len((pair := cut_to(total)).token_ids) - limit) <= 0:
            return pair
        if len((pair := cut_to(total - excess)).token_ids) == limit:
            return pair
        # The texts take another number of tokens inside the template than alone.
        return cut_to(bisect(range(total), limit, key=lambda room: len(cut_to(room).token_ids)) - 1)


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """Each text's share of the room. As in transformers, the longer one gives way until they are level."""
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)
