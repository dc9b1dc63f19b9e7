"""Builds the tokenizer of a GGUF file, and finds its chat templates, stop tokens and sampling defaults."""

import re
from enum import IntEnum
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as Backend

from jumar.config.declarations import brief
from jumar.errors import ModelError
from jumar.loading.gguf.header import damaged
from jumar.loading.gguf.model import Contents
from jumar.tokenizer import Tokenizer

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_OTHER_TOKENIZER = (
    "Name the original model with the tokenizer option, or set skip_tokenizer_init and send token ids."
)
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_LONGEST_PIECE = 512  # SentencePiece's own limit
# A file has room for few stop tokens, so llama.cpp also knows them by their text.
_STOP_TEXTS = {
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<EOT>",
    "[EOT]",
    "[EOS]",
}
_STOP_TEXTS |= {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<｜end▁of▁sentence｜>"}
_STOP_TEXTS |= {"<turn|>", "<|tool_response>", "<|return|>", "<|call|>"}
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING |= {"penalty_repeat": "repetition_penalty"}


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each splits the pieces that the one before has left."""
    ignore_merges: bool = False
    """Whether a piece that is in the vocabulary is taken whole."""
    adds_bos: bool = False
    nfc: bool = False
    """These two hold where the file does not say."""


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# DeepSeek's list of cased letters lacks these.
_UNLISTED = "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
_UNLISTED += "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001df2a"


def _words(digits: str, letters: str = r"\p{L}") -> tuple[str]:
    """The pattern of GPT-4, which many have varied."""
    return (rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _cased_words(digits: str, ending: str = "") -> tuple[str]:
    """That of GPT-4o, where a capital starts a new word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_PRE_TOKENIZERS = {
    "gpt-2 phi-2 mpt olmo gigachat": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": PreTokenizer(_words(r"\p{N}{1,3}"), True, True),
    "dbrx smaug-bpe glm4 chatglm-bpe": PreTokenizer(_words(r"\p{N}{1,3}")),
    "qwen2 deepseek-r1-qwen": PreTokenizer(_words(r"\p{N}"), nfc=True),
    "qwen35": PreTokenizer(_words(r"\p{N}", r"\p{L}\p{M}"), nfc=True),
    "tekken": PreTokenizer(_cased_words(r"\p{N}"), True, True),
    "gpt-4o llama4": PreTokenizer(_cased_words(r"\p{N}{1,3}", f"{_CONTRACTION}?")),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, r"\p{N}")),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_UNLISTED}]]+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            _DEEPSEEK_CJK,
            r"\p{N}+",
        )
    ),
    "deepseek-v3": PreTokenizer(
        (
            r"\p{N}{1,3}",
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
            + _SPACES,
        )
    ),
}
PRE_TOKENIZERS = {name: rules for names, rules in _PRE_TOKENIZERS.items() for name in names.split()}
"""By `tokenizer.ggml.pre`. A file only names its way of splitting text, and a wrong one changes ids silently."""


def read_tokenizer(contents: Contents) -> Tokenizer:
    settings, model = contents.settings, contents.text(f"{_KEY}model", "none")
    if model not in ("gpt2", "llama", "gemma4"):
        found = "no tokenizer" if model in ("none", "no_vocab") else f"a tokenizer of the kind {brief(model)}"
        raise ModelError(
            f"{contents.origin} has {found}, and Jumar reads gpt2, llama and gemma4. {_OTHER_TOKENIZER}"
        )
    tokens, kinds = _tokens(contents)
    size = len(tokens)
    while size and kinds[size - 1] == _Kind.UNUSED:  # padding, which is to decode to nothing
        size -= 1
    vocab = dict(zip(tokens, range(size), strict=False))
    if len(vocab) < size:
        raise damaged(contents.origin, "has a token twice")
    ids = {}
    for role in _ROLES:
        key, default = f"{_KEY}{role}_token_id", _SENTENCEPIECE_IDS.get(role) if model == "llama" else None
        # llama.cpp passes over an id beyond the vocabulary, which some files have for padding.
        if settings.get(key, default) is not None and (
            id_ := settings.size(key, default, -1, 2**32)
        ) in range(size):
            ids[role] = id_

    if model != "gpt2":
        merges = (
            _scored_merges(contents, vocab, kinds) if model == "llama" else _listed_merges(contents, vocab)
        )
        backend, adds_bos = _sentencepiece(contents, vocab, merges, ids.get("unknown")), True
    else:
        backend, adds_bos = _byte_level(contents, vocab, kinds)
    backend.add_tokens(
        [
            AddedToken(token, special=kind != _Kind.USER_DEFINED, normalized=False)
            for token, kind in zip(vocab, kinds, strict=False)
            if kind in (_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED)
        ]
    )
    before, after = (
        [role] if settings.flag(f"{_KEY}add_{role}_token", default) and role in ids else []
        for role, default in (("bos", adds_bos), ("eos", False))
    )
    backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[{"id": role, "ids": [id_], "tokens": [tokens[id_]]} for role, id_ in ids.items()],
    )
    return Tokenizer(backend, {_ROLES[role]: tokens[id_] for role, id_ in ids.items()})


def _tokens(contents: Contents) -> tuple[list[str], list[int]]:
    tokens = contents.array(f"{_KEY}tokens", str)
    if not contents.settings.has(f"{_KEY}token_type"):
        return tokens, [_Kind.NORMAL] * len(tokens)
    return tokens, contents.array(f"{_KEY}token_type", int, len(tokens))


def _bpe(contents: Contents, vocab: dict[str, int], merges: list[Any], **options: Any) -> Backend:
    try:
        return Backend(models.BPE(vocab, merges, **options))
    except Exception as error:  # tokenizers raises nothing more specific.
        raise damaged(
            contents.origin, f"has merges that do not fit its tokens ({str(error)[:200]})"
        ) from error


def _listed_merges(contents: Contents, vocab: dict[str, int]) -> list[tuple[str, str]]:
    merges = [merge.partition(" ")[::2] for merge in contents.array(f"{_KEY}merges", str)]
    if not all(left + right in vocab for left, right in merges):  # on which the library may panic
        raise damaged(contents.origin, "has merges that do not fit its tokens")
    return merges


def _byte_level(contents: Contents, vocab: dict[str, int], kinds: list[int]) -> tuple[Backend, bool]:
    """Also whether a text starts with BOS, unless the file says."""
    name = contents.text(f"{_KEY}pre", "default")
    if (rules := PRE_TOKENIZERS.get(name)) is None:
        found = "names no pre-tokenizer" if name == "default" else f"has the pre-tokenizer {brief(name)}"
        raise ModelError(
            f"{contents.origin} {found}, so Jumar cannot tell how to split text. {_OTHER_TOKENIZER}"
        )
    backend = _bpe(contents, vocab, _listed_merges(contents, vocab), ignore_merges=rules.ignore_merges)
    if contents.settings.flag(f"{_KEY}normalizer.nfc", rules.nfc):
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    # An added token is plain text, such as DeepSeek-Coder's ü, which the decoder would take for a byte.
    alphabet = set(to_bytes.alphabet())
    added = (token for token, kind in zip(vocab, kinds, strict=False) if kind == _Kind.USER_DEFINED)
    respelled = [
        decoders.Replace(Regex(rf"\A{re.escape(token)}\z"), to_bytes.pre_tokenize_str(token)[0][0])
        for token in added
        if not token.isascii() and alphabet.issuperset(token)
    ]
    backend.decoder = (
        decoders.Sequence([*respelled, decoders.ByteLevel()]) if respelled else decoders.ByteLevel()
    )
    return backend, rules.adds_bos


def _scored_merges(contents: Contents, vocab: dict[str, int], kinds: list[int]) -> list[tuple[str, str]]:
    """SentencePiece's BPE joins the neighbours that make the piece of highest score, which orders the merges."""
    scores = contents.array(f"{_KEY}scores", float, len(kinds))
    pieces = {token: id_ for token, id_ in vocab.items() if kinds[id_] == _Kind.NORMAL}
    if max(map(len, pieces), default=0) > _LONGEST_PIECE:
        raise damaged(contents.origin, f"has a token of more than {_LONGEST_PIECE} characters")
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: (-scores[pieces[piece]], -len(piece)))
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]


def _sentencepiece(
    contents: Contents, vocab: dict[str, int], merges: list[tuple[str, str]], unknown: int | None
) -> Backend:
    unk_token = None if unknown is None else list(vocab)[unknown]
    backend = _bpe(contents, vocab, merges, unk_token=unk_token, fuse_unk=True, byte_fallback=True)
    spaced = contents.settings.flag(f"{_KEY}add_space_prefix", True)
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * spaced + [normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * spaced)
    return backend


def read_templates(contents: Contents) -> dict[str, str]:
    keys = (key for key in contents.settings.values if f"{key}.".startswith(f"{_TEMPLATE}."))
    templates = {key[len(_TEMPLATE) + 1 :] or "default": contents.text(key) for key in keys}
    return {name: template for name, template in templates.items() if template}


def read_generation_config(contents: Contents) -> dict[str, Any]:
    """What the model's generation_config.json would say. This needs no tokenizer that Jumar can build."""
    settings = contents.settings
    stops = [
        settings.get(key) for role in ("eos", "eot", "eom") if settings.has(key := f"{_KEY}{role}_token_id")
    ]
    if settings.has(f"{_KEY}tokens"):
        markers = _Kind.CONTROL, _Kind.USER_DEFINED  # to Qwen, </s> is ordinary text
        tokens, kinds = _tokens(contents)
        # In gpt-oss, <|end|> closes one message of an answer that goes on.
        texts = _STOP_TEXTS - {"<|end|>"} if "<|return|>" in tokens else _STOP_TEXTS
        stops += [id_ for id_, token in enumerate(tokens) if token in texts and kinds[id_] in markers]
    config = {name: settings.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    # Stored in fp32, 0.6 would come back as 0.6000000238.
    config = {name: round(value, 6) if isinstance(value, float) else value for name, value in config.items()}
    return config | {"eos_token_id": stops}
