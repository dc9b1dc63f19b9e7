"""Reads a model's tokenizer and chat templates from its files, under the rules of transformers 5."""

import json
from typing import Any

from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as Backend

from jumar.config.options import EngineOptions
from jumar.errors import ModelError
from jumar.loading.files import read_json, read_text
from jumar.loading.hub import ModelSource
from jumar.loading.sentence_transformers import TEXT_SETTINGS
from jumar.tokenizer import Tokenizer

Settings = dict[str, Any]

_QWEN_MODEL_TYPES = ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
_QWEN_WORDS = "|".join(
    (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        r"[^\r\n\p{L}\p{N}]?\p{L}+",
        r"\p{N}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    )
)
_BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_DEFAULT_SPECIAL_TOKENS = {
    **dict.fromkeys(("Bert", "DistilBert"), _BERT_TOKENS),
    "GPT2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}
_NAMED_TEMPLATES_FOLDER = "additional_chat_templates"
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def tokenizer_source(options: EngineOptions, source: ModelSource) -> ModelSource:
    """Where the tokenizer is: with the model, in `source`, unless the options name another place."""
    if not (options.tokenizer or options.tokenizer_revision):
        return source
    name = options.tokenizer or options.model
    revision = options.tokenizer_revision or (options.revision if name == options.model else None)
    return ModelSource(name, revision, options.download_dir)


def load_tokenizer(source: ModelSource) -> Tokenizer:
    if source.gguf:
        from jumar.loading.gguf.tokenizer import read_tokenizer

        return read_tokenizer(source.gguf.contents)
    settings = _read_settings(source)
    family = _family(source, settings)
    saved = _read_tokenizer_json(source) or _read_word_pieces(source, family, settings)
    backend = saved or _read_vocab_and_merges(source, family)
    if family == "Llama" and _is_byte_level(backend):
        # Many Llama 3 derivatives name Llama 2's class.
        family = ""
    for_scripts = {
        f"{name}_side": settings.get(f"{name}_side") or (rule or {}).get("direction")
        for name, rule in (("padding", backend.padding), ("truncation", backend.truncation))
    }
    if family == "Llama":
        for_scripts["padding_side"] = for_scripts["padding_side"] or "left"
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
    _set_text_rules(backend, family, settings)
    _lower_case_if_asked(backend, source)

    settings = _DEFAULT_SPECIAL_TOKENS.get(family, {}) | settings
    try:
        special_tokens, unnamed = _add_tokens(backend, source, family, settings)
    except ModelError:
        raise
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise ModelError(
            f"The added or special tokens of {source.name} are malformed ({error!r}). Correct them in "
            "tokenizer_config.json, special_tokens_map.json or added_tokens.json."
        ) from error
    # Where there is a tokenizer.json, it alone says what surrounds a text.
    if saved is None:
        _set_surrounding_tokens(backend, settings, special_tokens)
    for_scripts |= {"model_max_length": settings.get("model_max_length"), "extra_special_tokens": unnamed}
    return Tokenizer(backend, special_tokens, for_scripts)


def read_chat_templates(source: ModelSource) -> dict[str, str]:
    """The Jinja text of each, by name: from .jinja files, else tokenizer_config.json, else chat_template.json."""
    if source.gguf:
        from jumar.loading.gguf.tokenizer import read_templates

        return read_templates(source.gguf.contents)
    paths = {
        name.removesuffix(".jinja"): source.file(f"{_NAMED_TEMPLATES_FOLDER}/{name}")
        for name in source.filenames(_NAMED_TEMPLATES_FOLDER)
        if name.endswith(".jinja") and not name.startswith(".")
    }
    paths["default"] = source.file("chat_template.jinja") or paths.get("default")
    templates = {name: read_text(path) for name, path in paths.items() if path}
    # chat_template.json is the image processor's. Beside it, the tokenizer's may be one for text alone.
    if not (templates or {"chat_template.json", "preprocessor_config.json"} <= set(source.filenames())):
        templates = _templates_in(_read_settings(source), f"tokenizer_config.json of {source.name}")
    if not templates and (path := source.file("chat_template.json")):
        templates = _templates_in(read_json(path), str(path))
    return templates


def _templates_in(settings: dict[str, Any], origin: str) -> dict[str, str]:
    entry = settings.get("chat_template") or {}
    if isinstance(entry, str):
        return {"default": entry}
    if isinstance(entry, list) and all(isinstance(item, dict) for item in entry):
        entry = {str(item.get("name")): item.get("template") for item in entry}
    if not isinstance(entry, dict) or not all(isinstance(template, str) for template in entry.values()):
        raise ModelError(f"chat_template in {origin} must be a string, or a list of names and templates.")
    return entry


def _read_settings(source: ModelSource) -> Settings:
    path = source.file("tokenizer_config.json")
    return read_json(path) if path else {}


def _family(source: ModelSource, settings: Settings) -> str:
    """The class that AutoTokenizer picks, without its suffix; "" if it takes tokenizer.json as it is."""
    path = source.file("config.json")
    config = read_json(path) if path else {}
    model_type = config.get("model_type")
    declared = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or "")
    if model_type in ("bert", "distilbert") and not declared:
        declared = "BertTokenizer"
    if model_type == "qwen2" or (model_type in _QWEN_MODEL_TYPES and not declared):
        return "Qwen2"
    if model_type in (None, "llama", *_QWEN_MODEL_TYPES) or "tokenizer.json" not in source.filenames():
        return declared.removesuffix("Fast").removesuffix("Tokenizer")
    return ""


def _read_tokenizer_json(source: ModelSource) -> Backend | None:
    path = source.file("tokenizer.json")
    if path is None:
        return None
    text = read_text(path)
    try:
        return Backend.from_str(text)
    except Exception as error:  # tokenizers raises nothing more specific.
        raise ModelError(
            f"{path} is not a valid tokenizer: {error}. Download it again, or upgrade `tokenizers`."
        ) from error


def _read_word_pieces(source: ModelSource, family: str, settings: Settings) -> Backend | None:
    """BERT's tokenizer, for the many checkpoints that have only its vocab.txt."""
    if family not in ("Bert", "DistilBert") or (path := source.file("vocab.txt")) is None:
        return None
    lines = read_text(path).removesuffix("\n").split("\n")
    vocab = {line.removesuffix("\r"): index for index, line in enumerate(lines)}
    if missing := [token for token in _BERT_TOKENS.values() if token not in vocab]:
        raise ModelError(
            f"{path} lacks {', '.join(missing)}. Save a tokenizer.json beside it with transformers."
        )
    backend = Backend(models.WordPiece(vocab, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", vocab["[SEP]"]), ("[CLS]", vocab["[CLS]"]))
    backend.decoder = decoders.WordPiece()
    return backend


def _read_vocab_and_merges(source: ModelSource, family: str) -> Backend:
    byte_level = family in ("Qwen2", "GPT2")
    vocab_path = source.file("vocab.json") if byte_level else None
    merges_path = source.file("merges.txt") if byte_level else None
    if vocab_path is None or merges_path is None:
        raise source.lacks(
            "tokenizer.json",
            "Write one with transformers' AutoTokenizer.from_pretrained(...).save_pretrained(...), name "
            "another model with the tokenizer option, or set skip_tokenizer_init and send token ids.",
        )
    vocab = read_json(vocab_path)
    lines = [line for line in read_text(merges_path).split("\n") if not line.startswith("#version")]
    merges: list[Any] = [tuple(pair) for line in lines if (pair := line.split())]
    try:
        return Backend(models.BPE(vocab, merges))
    except Exception as error:
        raise ModelError(
            f"{vocab_path} and {merges_path} do not make a tokenizer: {error}. Download them again."
        ) from error


def _is_byte_level(backend: Backend) -> bool:
    parts = [json.loads(part.__getstate__()) for part in (backend.pre_tokenizer, backend.decoder) if part]
    steps = [step for part in parts for step in part.get("pretokenizers", part.get("decoders", [part]))]
    return any(step["type"] == "ByteLevel" for step in steps)


def _set_text_rules(backend: Backend, family: str, settings: Settings) -> None:
    """These classes bring their own way of splitting text, which replaces the one in tokenizer.json."""
    prefix_space = settings.get("add_prefix_space")
    if family == "GPT2":
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
        backend.decoder = decoders.ByteLevel()
    elif family == "Qwen2":
        words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space), use_regex=False)
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
        backend.decoder = decoders.ByteLevel()
    elif family == "Llama":
        # The legacy rule also puts a space after each special token.
        scheme = "never" if prefix_space is False else "always" if settings.get("legacy") else "first"
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        if scheme != "never":
            steps.append(decoders.Strip(" ", left=1))
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        backend.decoder = decoders.Sequence(steps)


def _lower_case_if_asked(backend: Backend, source: ModelSource) -> None:
    path = source.file(TEXT_SETTINGS) if TEXT_SETTINGS in source.filenames() else None
    if path and read_json(path).get("do_lower_case"):
        own = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])


def _add_tokens(
    backend: Backend, source: ModelSource, family: str, settings: Settings
) -> tuple[dict[str, str], list[str]]:
    """Adds the tokens that only the side files mention. Returns the special tokens by role, and those without."""
    listed = settings.get("added_tokens_decoder")
    if listed is None and (path := source.file("special_tokens_map.json")):
        settings = settings | read_json(path)
    roles, unnamed = _special_tokens(settings)
    special = {token.content: token for token in (*roles.values(), *unnamed)}

    if listed is not None:
        by_id = {int(token_id): _token(entry) for token_id, entry in listed.items()}
    else:
        path = source.file("added_tokens.json")
        by_id = {
            token_id: AddedToken(text, special=text in special, normalized=text not in special)
            for text, token_id in (read_json(path) if path else {}).items()
        }
        by_id |= backend.get_added_tokens_decoder()

    present = backend.get_added_tokens_decoder()
    # A new token gets the next free id, so the order matters.
    backend.add_tokens([token for token_id, token in sorted(by_id.items()) if present.get(token_id) != token])
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([token for text, token in special.items() if text not in known])
    if family == "Qwen2":
        # This class drops its special tokens' flags, such as swallowing the spaces around them.
        backend.add_special_tokens(list(special))
    return {role: token.content for role, token in roles.items()}, [token.content for token in unnamed]


def _special_tokens(settings: Settings) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """Those with a role, in the order in which transformers numbers new ones, and those without."""
    standard = (f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
    entries = dict.fromkeys(standard) | {
        key: value for key, value in settings.items() if key.endswith("_token")
    }
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    if isinstance(extra, dict):
        entries, extra = entries | extra, []
    # Switches such as add_bos_token share the suffix.
    roles = {role: _token(entry) for role, entry in entries.items() if entry and entry is not True}
    return roles, [_token(entry) for entry in extra]


def _token(entry: Any) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, special=True, normalized=False)
    return AddedToken(entry["content"], **{flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry})


def _set_surrounding_tokens(backend: Backend, settings: Settings, special_tokens: dict[str, str]) -> None:
    before, after = (
        [special_tokens[role]] if settings.get(f"add_{role}") and role in special_tokens else []
        for role in ("bos_token", "eos_token")
    )
    backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[(token, backend.token_to_id(token)) for token in {*before, *after}],
    )
