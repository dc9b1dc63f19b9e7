"""What `get_tokenizer()` returns: the calls of transformers' tokenizer that scripts use, without its import."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jumar.config.declarations import brief
from jumar.errors import ConfigError, RequestError
from jumar.frontend.chat.template import ChatTemplate
from jumar.frontend.chat.tokenizer import ChatTokenizer
from jumar.tokenizer import check_unicode

_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_UNLIMITED = int(1e30)  # transformers' `model_max_length` where the files give none
_PADDING = {
    False: None,
    "do_not_pad": None,
    True: "longest",
    "longest": "longest",
    "max_length": "max_length",
}
_TRUNCATION = {False: False, "do_not_truncate": False, True: True, "longest_first": True, "only_first": True}
_IS_LEFT = {"left": True, "right": False}
_REMEDY = "for that, use transformers' AutoTokenizer"


class BatchEncoding(dict[str, Any]):
    """`input_ids` and `attention_mask`, as keys and as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def to(self, device: Any) -> "BatchEncoding":
        return BatchEncoding({name: tensor.to(device) for name, tensor in self.items()})


class ScriptTokenizer:
    """Gives transformers' results under its names. An argument or attribute that it lacks raises an error."""

    # Setting any other attribute would have no effect.
    __slots__ = ("_own", "model_max_length", "pad_token", "padding_side", "truncation_side")

    def __init__(self, own: ChatTokenizer) -> None:
        self._own = own
        self.pad_token = own.special_tokens.get("pad_token")
        self.padding_side = own.settings.get("padding_side") or "right"
        self.truncation_side = own.settings.get("truncation_side") or "right"
        self.model_max_length = own.settings.get("model_max_length") or _UNLIMITED

    def __call__(
        self,
        text: str | Sequence[str],
        *,
        add_special_tokens: bool = True,
        padding: bool | str = False,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        padding_side: str | None = None,
        return_tensors: str | None = None,
        return_attention_mask: bool | None = None,
    ) -> BatchEncoding:
        texts = [text] if isinstance(text, str) or not isinstance(text, Iterable) else list(text)
        for each in texts:
            if not isinstance(each, str):
                raise RequestError(f"text must be a string or a list of strings, got {brief(text)}", "text")
            check_unicode(each)
        backend = self._own.backend
        limit = self._limit(padding, truncation, max_length)
        encodings = backend.encode_batch(texts, add_special_tokens=add_special_tokens and limit is None)
        if limit is not None:  # The engine shares the backend, so its own truncation stays off.
            added = backend.num_special_tokens_to_add(False) if add_special_tokens else 0
            for encoding in encodings:
                encoding.truncate(max(limit - added, 0), direction=self.truncation_side)
            encodings = [
                backend.post_process(own, add_special_tokens=add_special_tokens) for own in encodings
            ]
        rows = [encoding.ids for encoding in encodings]
        batch = self._batch(rows, isinstance(text, str), padding, max_length, padding_side, return_tensors)
        if return_attention_mask is False:
            del batch["attention_mask"]
        return batch

    def encode(self, text: str, add_special_tokens: bool = True, **settings: Any) -> Any:
        """The `input_ids` of a call, whose settings it takes."""
        if not isinstance(add_special_tokens, bool):  # transformers has a second text in this place
            raise TypeError(f"encode takes no pair of texts; {_REMEDY}")
        return self(text, add_special_tokens=add_special_tokens, **settings)["input_ids"]

    def tokenize(self, text: str, *, add_special_tokens: bool = False) -> list[str]:
        return self.convert_ids_to_tokens(self._own.encode(text, add_special_tokens))

    def decode(
        self,
        token_ids: Any,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
    ) -> Any:
        """The text of one id or of several; for a list of lists, a list of texts."""
        if clean_up_tokenization_spaces:
            raise TypeError(f"clean_up_tokenization_spaces=True is not supported; {_REMEDY}")
        ids = _plain(token_ids)
        ids = [ids] if isinstance(ids, int) else ids
        if ids and isinstance(ids[0], list):
            return [self._own.decode(row, skip_special_tokens) for row in ids]
        return self._own.decode(ids, skip_special_tokens)

    def batch_decode(
        self,
        sequences: Any,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
    ) -> list[str]:
        rows = _plain(sequences)
        texts = self.decode(rows, skip_special_tokens, clean_up_tokenization_spaces) if rows else []
        return [texts] if isinstance(texts, str) else texts

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """An unknown token gets `unk_token_id`, which may be None."""
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        token_id = self._own.backend.token_to_id(tokens)
        return self.unk_token_id if token_id is None else token_id

    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        if isinstance(ids := _plain(ids), int):
            return self._own.token_name(ids)
        skipped = set(self.all_special_ids) if skip_special_tokens else ()
        return [self._own.token_name(token_id) for token_id in ids if token_id not in skipped]

    def convert_tokens_to_string(self, tokens: Iterable[str]) -> str:
        decoder = self._own.backend.decoder
        return decoder.decode(list(tokens)) if decoder else " ".join(tokens)

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        tokenize: bool = True,
        padding: bool | str = False,
        truncation: bool | str = False,
        max_length: int | None = None,
        return_tensors: str | None = None,
        return_dict: bool = False,
        **variables: Any,
    ) -> Any:
        """One conversation or a list of them, as text or as token ids. Other keywords go to the template."""
        for name in ("return_assistant_tokens_mask", "tokenizer_kwargs"):
            if variables.pop(name, None):
                raise TypeError(f"{name} is not supported; {_REMEDY}")
        if variables.pop("sanitize_control_tokens", None) not in (None, not self._own.allow_control_tokens):
            raise TypeError("sanitize_control_tokens is set for the whole engine, by allow_control_tokens")
        variables |= {"tools": tools, "add_generation_prompt": add_generation_prompt}
        template = self._own.template_for(chat_template)
        if template is None:
            raise RequestError("This model has no chat template. Pass one as chat_template.", "chat_template")
        is_list = isinstance(conversation, list | tuple) and conversation
        is_one = not (is_list and isinstance(conversation[0], list | tuple))
        chats = [conversation] if is_one else conversation
        texts = [self._own.write_chat(chat, variables, template) for chat in chats]
        if not tokenize:  # Scripts pass return_tensors here too, and transformers gives them text.
            return str(texts[0]) if is_one else [*map(str, texts)]
        rows = [self._own.encode_chat(text, add_special_tokens=False) for text in texts]
        if (limit := self._limit(padding, truncation, max_length)) is not None:
            is_left = _choice(_IS_LEFT, "truncation_side", self.truncation_side)
            rows = [row[max(len(row) - limit, 0) :] if is_left else row[:limit] for row in rows]
        batch = self._batch(rows, is_one, padding, max_length, None, return_tensors)
        return batch if return_dict else batch["input_ids"]

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        """The Jinja text. Setting it also changes what `LLM.chat` uses, as in vLLM."""
        return self._own.chat_template.source if self._own.chat_template else None

    @chat_template.setter
    def chat_template(self, source: str | dict[str, str] | None) -> None:
        self._own.chat_template = None if source is None else ChatTemplate(source, self._own.special_tokens)

    @property
    def pad_token_id(self) -> int | None:
        return self._own.backend.token_to_id(self.pad_token) if self.pad_token else None

    @pad_token_id.setter
    def pad_token_id(self, token_id: int | None) -> None:
        self.pad_token = None if token_id is None else self._own.token_name(token_id)

    @property
    def special_tokens_map(self) -> dict[str, str]:
        tokens = dict.fromkeys(_ROLES) | self._own.special_tokens | {"pad_token": self.pad_token}
        return {role: token for role, token in tokens.items() if token}

    @property
    def all_special_tokens(self) -> list[str]:
        extra = self._own.settings.get("extra_special_tokens", ())
        return list(dict.fromkeys([*self.special_tokens_map.values(), *extra]))

    @property
    def all_special_ids(self) -> list[int]:
        return self.convert_tokens_to_ids(self.all_special_tokens)

    @property
    def vocab_size(self) -> int:
        """Without the added tokens, which `len` counts."""
        return self._own.backend.get_vocab_size(with_added_tokens=False)

    def __len__(self) -> int:
        return self._own.vocab_size

    def get_vocab(self) -> dict[str, int]:
        return self._own.backend.get_vocab()

    def get_added_vocab(self) -> dict[str, int]:
        return {token.content: id_ for id_, token in self._own.backend.get_added_tokens_decoder().items()}

    if TYPE_CHECKING:
        bos_token: str | None
        eos_token: str | None
        unk_token: str | None
        bos_token_id: int | None
        eos_token_id: int | None
        unk_token_id: int | None
    else:

        def __getattr__(self, name: str) -> Any:
            """The special tokens by role, as in `eos_token` and `eos_token_id`."""
            role = name.removesuffix("_id")
            if not (role.endswith("_token") and (role in _ROLES or role in self._own.special_tokens)):
                raise AttributeError(f"Jumar's tokenizer has no attribute {name!r}; {_REMEDY}")
            token = self._own.special_tokens.get(role)
            return token if name == role or token is None else self._own.backend.token_to_id(token)

    def _limit(
        self, padding: bool | str, truncation: bool | str | None, max_length: int | None
    ) -> int | None:
        """The length that texts are cut to, if they are."""
        if truncation is None:
            truncation = max_length is not None and padding is False
        if not _choice(_TRUNCATION, "truncation", truncation):
            if max_length is not None and padding != "max_length":
                raise RequestError("max_length needs truncation=True or padding='max_length'", "max_length")
            return None
        limit = self.model_max_length if max_length is None else max_length
        return None if limit >= _UNLIMITED else int(limit)

    def _batch(
        self,
        rows: list[list[int]],
        is_one: bool,
        padding: bool | str,
        max_length: int | None,
        padding_side: str | None,
        return_tensors: str | None,
    ) -> BatchEncoding:
        masks = [[1] * len(row) for row in rows]
        if strategy := _choice(_PADDING, "padding", padding):
            width = (
                max(map(len, rows), default=0)
                if strategy == "longest"
                else max_length or self.model_max_length
            )
            if width >= _UNLIMITED:
                raise RequestError("padding='max_length' needs max_length with this tokenizer", "max_length")
            if (pad := self.pad_token_id) is None:
                raise RequestError("padding needs a pad_token; set it, for example to eos_token", "padding")
            is_left = _choice(_IS_LEFT, "padding_side", padding_side or self.padding_side)
            for row, mask in zip(rows, masks, strict=True):
                at, count = 0 if is_left else len(row), width - len(row)
                row[at:at], mask[at:at] = [pad] * count, [0] * count
        batch = {"input_ids": rows, "attention_mask": masks}
        if return_tensors is None:
            return BatchEncoding({name: value[0] if is_one else value for name, value in batch.items()})
        return BatchEncoding({name: _tensor(value, return_tensors) for name, value in batch.items()})


def require_tokenizer(tokenizer: ScriptTokenizer | None) -> ScriptTokenizer:
    if tokenizer is None:
        raise ConfigError("there is no tokenizer, because skip_tokenizer_init is set")
    return tokenizer


def _choice(choices: Mapping[Any, Any], name: str, given: Any) -> Any:
    if given not in choices:
        raise RequestError(f"{name} must be one of {', '.join(map(repr, choices))}, got {brief(given)}", name)
    return choices[given]


def _plain(ids: Any) -> Any:
    """An id, or lists of ids, from tensors, arrays and other iterables."""
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(ids, numbers.Integral):
        return int(ids)
    if isinstance(ids, str | Mapping) or not isinstance(ids, Iterable):
        raise RequestError(f"token ids must be integers, got {brief(ids)}", "token_ids")
    return [item if type(item) is int else _plain(item) for item in ids]


def _tensor(rows: list[list[int]], kind: str) -> Any:
    import numpy

    is_torch = _choice({"pt": True, "np": False}, "return_tensors", kind)
    if len(set(map(len, rows))) > 1:
        raise RequestError("texts of different lengths make no tensor; set padding=True", "return_tensors")
    array = numpy.array(rows, dtype=numpy.int64)
    if not is_torch:
        return array
    import torch

    return torch.from_numpy(array)
