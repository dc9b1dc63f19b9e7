import json
import sys
import threading
import time

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

from jumar.errors import ModelError, RequestError
from jumar.frontend.chat.tokenizer import load_chat_tokenizer
from jumar.frontend.script_tokenizer import ScriptTokenizer
from jumar.loading.hub import ModelSource
from tests.support.checkpoints import as_windows_saves, write_folder
from tests.support.conversations import prompt_from

TEXTS = [
    "",
    "Hello world",
    " Hello , it's 2025!\n\n1.  12 items\r\n",
    "<s>Hello</s> world <s> the<|endoftext|>end",
    "a <tool> b<extra>c <pad><image>",
    "e\u0301 你好 🙂",
    "the world " * 300,
]
CORPUS = [TEXTS[2], "Hello the world, the end"] * 3
ROLES = {"bos_token": "<s>", "eos_token": "</s>"}


def byte_level():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=285, initial_alphabet=alphabet))
    backend.add_special_tokens(["<s>", "</s>"])
    return backend


def sentencepiece(normalized=False):
    """In the form of Llama 2's tokenizer.json."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁Helotwrdh"]
    merges = [("▁", "H"), ("▁", "w"), ("▁", "t"), ("l", "l"), ("h", "e"), ("▁t", "he")]
    vocab = {piece: i for i, piece in enumerate(pieces + ["".join(pair) for pair in merges])}
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens([AddedToken(piece, normalized=normalized) for piece in pieces[:3]])
    return with_bos(backend)


def with_bos(backend):
    special_tokens = [("<s>", backend.token_to_id("<s>"))]
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=special_tokens)
    return backend


def truncated_and_padded():
    backend = byte_level()
    backend.enable_truncation(4)
    backend.enable_padding(length=16, pad_token="</s>")
    return backend


def saved(backend, tokenizer_class="PreTrainedTokenizerFast", model_type="llama", **settings):
    return {
        "config.json": {"model_type": model_type},
        "tokenizer.json": backend.to_str(),
        "tokenizer_config.json": {"tokenizer_class": tokenizer_class, **ROLES, **settings},
    }


def vocab_and_merges(tokenizer_class="Qwen2Tokenizer", model_type="qwen2", **settings):
    files = saved(byte_level(), tokenizer_class, model_type, **settings)
    model = json.loads(files.pop("tokenizer.json"))["model"]
    merges = "".join(f"{left} {right}\n" for left, right in model["merges"])
    return files | {"vocab.json": model["vocab"], "merges.txt": f"#version: 0.2\n{merges}"}


def listed_tokens():
    first = byte_level().token_to_id("<s>")
    return {
        first + 3: {"content": "<extra>", "special": True},
        first + 2: {"content": "<tool>", "special": False, "lstrip": True, "rstrip": True},
        first: {"content": "<s>", "special": True, "rstrip": True},
        first + 1: {"content": "</s>", "special": True},
    }


FOLDERS = {
    "llama 3": lambda: saved(with_bos(byte_level())),
    "llama 3 under llama 2's class": lambda: saved(with_bos(byte_level()), "LlamaTokenizerFast"),
    "llama 2": lambda: saved(sentencepiece(), "LlamaTokenizer", legacy=False),
    "llama 2, legacy": lambda: saved(sentencepiece(), "LlamaTokenizer", legacy=True),
    "llama 2, normalized": lambda: saved(sentencepiece(normalized=True), "LlamaTokenizer"),
    "llama 2, no space": lambda: saved(sentencepiece(), "LlamaTokenizer", add_prefix_space=False),
    "gpt2": lambda: saved(byte_level(), "GPT2Tokenizer"),
    "granite": lambda: saved(byte_level(), "GPT2Tokenizer", "granitemoe"),
    "qwen2 under another class": lambda: saved(byte_level(), "LlamaTokenizerFast", "qwen2"),
    "qwen3": lambda: saved(byte_level(), "Qwen2Tokenizer", "qwen3", bos_token=None),
    "qwen3 with no class": lambda: saved(byte_level(), None, "qwen3"),
    "qwen3 with the plain class": lambda: saved(byte_level(), model_type="qwen3"),
    "switches on": lambda: saved(byte_level(), add_bos_token=True, add_eos_token=True),
    "switch off": lambda: saved(sentencepiece(), "LlamaTokenizer", add_bos_token=False),
    "truncated and padded": lambda: saved(truncated_and_padded(), pad_token="</s>"),
    "split special tokens": lambda: saved(byte_level(), split_special_tokens=True),
    "listed tokens": lambda: saved(byte_level(), added_tokens_decoder=listed_tokens()),
    "new special tokens": lambda: saved(
        byte_level(),
        image_token="<image>",
        pad_token={"__type": "AddedToken", "content": "<pad>", "lstrip": True},
        additional_special_tokens=["<extra>"],
    ),
    "side files": lambda: (
        saved(byte_level())
        | {
            "special_tokens_map.json": {"eos_token": {"content": "<extra>"}, "pad_token": "<pad>"},
            "added_tokens.json": {"<tool>": 287, "<extra>": 288},
        }
    ),
    "no settings": lambda: {"config.json": {"model_type": "qwen3"}, "tokenizer.json": byte_level().to_str()},
    "vocab and merges": lambda: vocab_and_merges(added_tokens_decoder=listed_tokens()),
    "vocab and merges, switches on": lambda: vocab_and_merges(
        "GPT2Tokenizer", "llama", add_bos_token=True, add_eos_token=True
    ),
}


def assert_same(ours, theirs, text):
    for special in (True, False):
        ids = theirs.encode(text, add_special_tokens=special)
        assert ours.encode(text, special) == ids
        assert ours.decode(ids, special) == theirs.decode(ids, skip_special_tokens=special)


@pytest.fixture(scope="module")
def smollm():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    source = ModelSource(name)
    ours = load_chat_tokenizer(source)
    return ours, AutoTokenizer.from_pretrained(source.file("tokenizer.json").parent)


@pytest.mark.parametrize("kind", FOLDERS)
def test_tokens_match_transformers(tmp_path, kind):
    ours = load_chat_tokenizer(write_folder(tmp_path, FOLDERS[kind]()))
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert ours.special_tokens == theirs.special_tokens_map
    assert (ours.bos_token_id, ours.eos_token_id) == (theirs.bos_token_id, theirs.eos_token_id)
    assert ours.vocab_size == len(theirs)
    assert ours.chat_template is None
    for text in TEXTS:
        assert_same(ours, theirs, text)


@pytest.mark.parametrize("kind", FOLDERS)
def test_scripts_see_what_transformers_shows(tmp_path, kind):
    names = "all_special_tokens all_special_ids special_tokens_map vocab_size model_max_length padding_side"
    names += (
        " truncation_side bos_token eos_token eos_token_id pad_token pad_token_id unk_token_id mask_token"
    )

    def seen(tok):
        found = {name: getattr(tok, name) for name in names.split()} | {"len": len(tok)}
        tok.pad_token = tok.eos_token
        for tok.truncation_side in ("left", "right"):
            found[tok.truncation_side] = tok(TEXTS, padding=True, truncation=True, max_length=9).input_ids
        return found

    ours = ScriptTokenizer(load_chat_tokenizer(write_folder(tmp_path, FOLDERS[kind]())))
    assert seen(ours) == seen(AutoTokenizer.from_pretrained(tmp_path))


@settings(deadline=None)
@given(st.lists(st.text() | st.sampled_from(["<|im_end|>", "\n\n", "  ", "42", "'s"])).map("".join))
def test_a_real_tokenizer_matches_transformers(smollm, text):
    assert_same(*smollm, text)


def test_a_real_chat_matches_transformers(smollm):
    ours, theirs = smollm
    messages = [{"role": "user", "content": "Hello"}]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ours.encode(prompt_from(ours.chat_template, messages), add_special_tokens=False) == expected


@pytest.mark.parametrize(("kind", "prefix"), [("llama 3", ""), ("llama 2", " ")])
def test_token_bytes_add_up_to_the_text(tmp_path, kind, prefix):
    tokenizer = load_chat_tokenizer(write_folder(tmp_path, FOLDERS[kind]()))
    tokenizer.backend.add_tokens([AddedToken("<é中>", normalized=False)])
    text = "Hello the world" + "".join(map(chr, range(0x180))) + "你好🙂</s><é中>"
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert b"".join(map(tokenizer.token_bytes, ids)) == (prefix + text).encode()


@pytest.mark.parametrize("unknown", [50_000, -1, 2**40])
def test_unknown_ids_decode_to_nothing(smollm, unknown):
    tokenizer, _ = smollm
    assert tokenizer.decode([unknown, *tokenizer.encode("Hello"), unknown]) == "Hello"
    assert tokenizer.token_bytes(unknown) == b""


def test_a_lone_surrogate_is_refused(smollm):
    with pytest.raises(RequestError, match=r"character 2 is the lone surrogate '\\ud83d'"):
        smollm[0].encode("ab\ud83d")


def test_other_threads_run_while_a_long_text_is_encoded(smollm):
    thread = threading.Thread(target=smollm[0].encode, args=("Hello world. " * 20_000,))
    interval = sys.getswitchinterval()
    # With no forced switches, this thread runs again early only if the other one gives up the GIL.
    sys.setswitchinterval(60)
    try:
        thread.start()
        time.sleep(0)
        assert thread.is_alive()
    finally:
        sys.setswitchinterval(interval)
        thread.join()


@pytest.mark.parametrize("kind", ["listed tokens", "vocab and merges"])
def test_files_saved_on_windows_read_like_clean_ones(tmp_path, kind):
    files = FOLDERS[kind]()
    texts = {
        name: text if isinstance(text, str) else json.dumps(text, indent=1) for name, text in files.items()
    }
    untidy = {name: as_windows_saves(f"{text}\n\n") for name, text in texts.items()}
    clean = load_chat_tokenizer(write_folder(tmp_path / "clean", files))
    other = load_chat_tokenizer(write_folder(tmp_path / "untidy", untidy))
    assert other.backend.to_str() == clean.backend.to_str()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer.model": ""}, r"no tokenizer\.json.*save_pretrained.*skip_tokenizer_init"),
        ({"tokenizer.json": '{"model": '}, r"tokenizer\.json is not a valid tokenizer"),
        (vocab_and_merges() | {"merges.txt": "no such tokens\n"}, "do not make a tokenizer"),
        (saved(byte_level(), added_tokens_decoder={"x": "<a>"}), "tokens of .* are malformed"),
        (saved(byte_level(), eos_token=2), "tokens of .* are malformed"),
    ],
)
def test_unusable_files_get_a_clear_error(tmp_path, files, message):
    with pytest.raises(ModelError, match=message):
        load_chat_tokenizer(write_folder(tmp_path, files))
