"""Tokenizers built from GGUF files, against llama.cpp's ids and the models' own tokenizers."""

import json
import os
import random
import re
from itertools import pairwise
from pathlib import Path

import gguf
import pytest
import tokenizers

from jumar.errors import ModelError
from jumar.loading.gguf.header import parse_header
from jumar.loading.gguf.model import Contents
from jumar.loading.gguf.tokenizer import PRE_TOKENIZERS, read_generation_config, read_tokenizer
from jumar.loading.hub import ModelSource
from jumar.loading.tokenizer import load_tokenizer, read_chat_templates
from tests.support.checkpoints import SMOLLM
from tests.support.gguf_files import FUZZ_ROUNDS, add_tokenizer, finish, run_llama_cpp, set_value

# llama.cpp's test vocabularies: NAME.gguf, with texts in NAME.gguf.inp and their ids in NAME.gguf.out.
VOCABULARIES = Path(
    os.environ.get("JUMAR_GGUF_VOCABULARIES", Path(__file__).parents[3] / "shared/samples/gguf-vocab")
)
PARTS = [
    "Hello",
    " world",
    "HTTPServer",
    "'s",
    "'LL",
    " ",
    "   ",
    "\n",
    "\r\n\n",
    "\t",
    "1",
    "12345",
    "3.14",
    "!?",
    "$x",
]
PARTS += [
    "/",
    "(a)",
    " ...",
    "é",
    "Привет",
    "中文",
    "かな",
    "한글",
    "🦙",
    "²",
    "，",
    "नमस्ते",
    "_",
    "<|im_end|>",
]
TEXT = "".join(random.Random(0).choices(PARTS, k=3000))
PIECES = {"<unk>": 2, "<s>": 3, "</s>": 3, **{f"<0x{byte:02X}>": 6 for byte in range(256)}, "<think>": 4}
SCORES = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -2, "▁a": -4, "▁▁": -8, "▁abc": -1}


def vocabulary(path, fill, **changes):
    writer = gguf.GGUFWriter(path, "llama")
    fill(writer)
    for key, value in changes.items():
        set_value(writer, f"tokenizer.ggml.{key}", value)
    finish(writer)
    return ModelSource(path)


def sentencepiece(writer):
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*PIECES, *SCORES, "[PAD]"])
    writer.add_token_types([*PIECES.values(), *[1] * len(SCORES), 5])
    writer.add_token_scores([0.0] * len(PIECES) + [*map(float, SCORES.values()), 0.0])


@pytest.mark.parametrize("expected", sorted(VOCABULARIES.glob("*.gguf.out")), ids=lambda path: path.name)
def test_llama_cpps_vocabularies(expected):
    tokenizer = load_tokenizer(ModelSource(expected.with_suffix("")))
    texts = expected.with_suffix(".inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    assert len(texts) > 40
    for text, line in zip(texts, expected.read_text().splitlines(), strict=True):
        assert tokenizer.encode(text, add_special_tokens=False) == list(map(int, line.split())), repr(text)
        assert tokenizer.decode(map(int, line.split())) == text


def test_sentencepiece_by_hand(tmp_path):
    tokenizer = load_tokenizer(vocabulary(tmp_path / "v.gguf", sentencepiece))
    ids = tokenizer.encode("abc  ab</s>é<think>")
    pieces = "<s> ▁abc ▁▁ ab </s> ▁ <0xC3> <0xA9> <think>"
    assert " ".join(map(tokenizer.token_name, ids)) == pieces
    assert tokenizer.decode([*ids, len(PIECES) + len(SCORES)]) == "abc  ab é<think>"
    changes = {"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True}
    tokenizer = load_tokenizer(vocabulary(tmp_path / "w.gguf", sentencepiece, **changes))
    assert list(map(tokenizer.token_name, tokenizer.encode("abc"))) == ["a", "bc", "</s>"]


@pytest.mark.parametrize("kind", ["sentencepiece", "byte level"])
def test_a_fuzzed_vocabulary_works_or_is_refused(tmp_path, kind):
    vocabulary(tmp_path / "v.gguf", sentencepiece if kind == "sentencepiece" else byte_level, pre="llama-bpe")
    whole, generator, refused = (tmp_path / "v.gguf").read_bytes(), random.Random(0), 0
    for _ in range(FUZZ_ROUNDS):
        data = bytearray(whole)
        for _ in range(generator.choice([1, 2, 4])):
            data[generator.randrange(len(data))] = generator.choice([*range(7), *b" ab\x7f\xc3\xff"])
        try:
            contents = Contents([parse_header(iter([bytes(data)]), len(data), "v")])
            tokenizer = read_tokenizer(contents)
        except ModelError:
            refused += 1
        else:
            tokenizer.decode(tokenizer.encode("abc  é</s><|stop|>"))
    assert 0 < refused < FUZZ_ROUNDS


@pytest.fixture(scope="module")
def smollm_files():
    source = ModelSource(SMOLLM)
    original = load_tokenizer(source)
    return source.file("tokenizer.json").parent, original


def test_smollm_as_its_own_files_have_it(tmp_path, smollm_files):
    folder, original = smollm_files
    source = vocabulary(tmp_path / "v.gguf", lambda writer: add_tokenizer(writer, folder, 49152, "smollm"))
    tokenizer = load_tokenizer(source)
    ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    assert tokenizer.encode(TEXT) == ids
    assert tokenizer.decode(ids) == original.decode(ids)
    assert tokenizer.special_tokens == original.special_tokens
    assert read_chat_templates(source) == read_chat_templates(ModelSource(SMOLLM))


def byte_level(writer):
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(["a", "b", "c", "ab", "abc", "</s>", "<|begin|>", "<|eot_id|>", "<|stop|>"])
    writer.add_token_types([1] * 6 + [3] * 3)
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(6)
    writer.add_eot_token_id(8)
    writer.add_chat_template([{"name": name, "template": name.upper()} for name in ("default", "tool_use")])


def test_llama_3_takes_whole_pieces_and_starts_with_bos(tmp_path):
    for pre, ids in {"llama-bpe": [6, 4], "qwen2": [3, 2]}.items():
        assert load_tokenizer(vocabulary(tmp_path / pre, byte_level, pre=pre)).encode("abc") == ids


def test_an_added_token_is_text_and_no_bytes(tmp_path):
    changes = {"tokens": ["a", "b", "ab", "ü"], "token_type": [1, 1, 1, 4], "pre": "deepseek-coder"}
    tokenizer = load_tokenizer(vocabulary(tmp_path / "v.gguf", byte_level, **changes))
    assert (tokenizer.decode(tokenizer.encode("aüb")), tokenizer.token_bytes(3)) == ("aüb", "ü".encode())


def test_the_docs_list_the_pre_tokenizers():
    listed = ", ".join(f"`{name}`" for name in sorted(PRE_TOKENIZERS))
    assert f"| {listed} |" in (Path(__file__).parents[2] / "docs/gguf.md").read_text()


def test_stop_tokens_and_named_templates(tmp_path):
    source = vocabulary(tmp_path / "v.gguf", byte_level)
    assert read_generation_config(source.gguf.contents)["eos_token_id"] == [8, 7]
    assert read_chat_templates(source) == {"default": "DEFAULT", "tool_use": "TOOL_USE"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "names no pre-tokenizer.*tokenizer option"),
        ({"pre": "kimi-k9"}, "the pre-tokenizer 'kimi-k9'"),
        ({"model": "rwkv"}, "a tokenizer of the kind 'rwkv'"),
        ({"model": None}, "has no tokenizer"),
        ({"pre": "qwen2", "merges": ["b a"]}, "merges that do not fit"),
        ({"pre": "qwen2", "merges": [1, 2]}, "merges in .* must be an array of"),
        ({"pre": "qwen2", "tokens": ["a"] * 9}, "a token twice"),
        ({"pre": "qwen2", "token_type": [1]}, "must be an array of 9 int"),
        ({"model": "llama", "tokens": ["a" * 600], "token_type": None, "scores": [0.0]}, "more than 512"),
    ],
)
def test_refusals(tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        load_tokenizer(vocabulary(tmp_path / "v.gguf", byte_level, **changes))


@pytest.mark.heavy
@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_each_pre_tokenizer_splits_as_llama_cpp_does(tmp_path, pre):
    """In this vocabulary any two neighbouring bytes merge, so that nearly every split shows in the ids."""
    alphabet = gguf.vocab.bytes_to_unicode()
    pairs = sorted(set(pairwise(alphabet[byte] for byte in TEXT.encode())))
    random.Random(0).shuffle(pairs)

    def fill(writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_token_list([*alphabet.values(), *map("".join, pairs), "Hello", "<s>"])
        writer.add_token_types([1] * (len(alphabet) + len(pairs) + 1) + [3])
        writer.add_token_merges([*map(" ".join, pairs)])
        writer.add_bos_token_id(len(alphabet) + len(pairs) + 1)

    # In these, llama.cpp departs from the models' own patterns: it knows no case or marks beyond ASCII.
    text = re.sub("Привет|नमस्ते|é", "", TEXT) if pre in ("tekken", "gpt-4o", "llama4") else TEXT
    (tmp_path / "text").write_bytes(text.encode())
    tokenizer = load_tokenizer(vocabulary(tmp_path / "v.gguf", fill, pre=pre))
    arguments = "-m", tmp_path / "v.gguf", "-f", tmp_path / "text", "--ids", "--no-escape"
    assert tokenizer.encode(text) == json.loads(run_llama_cpp("llama-tokenize", *arguments))
