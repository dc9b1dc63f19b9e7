"""Each call is made on what `get_tokenizer()` returns and on transformers' tokenizer."""

from collections.abc import Mapping

import numpy
import pytest
import torch
from transformers import AutoTokenizer

from jumar.errors import RequestError
from jumar.frontend.chat.tokenizer import load_chat_tokenizer
from jumar.frontend.script_tokenizer import ScriptTokenizer
from jumar.loading.hub import ModelSource
from tests.support.checkpoints import SMOLLM

TEXTS = ["Hello , it's é 你好 🙂<|im_end|>", "Hi", ""]
CHATS = [[{"role": "user", "content": text}] for text in ("What is a jumar, and who uses one?", "Hi")]
TOOLS = [{"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}]
TEMPLATE = (
    "{{ eos_token }}{{ tools[0].function.name }} {{ documents[0].text }} {{ mood }} {{ messages[0].content }}"
)
SETTINGS = [
    {},
    {"add_special_tokens": False, "return_attention_mask": False},
    {"max_length": 4},
    {"padding": True, "return_tensors": "pt"},
    {"padding": "max_length", "max_length": 6, "padding_side": "left"},
    {"padding": "max_length", "truncation": True, "max_length": 5, "return_tensors": "np"},
]


@pytest.fixture(scope="module")
def loaded():
    source = ModelSource(SMOLLM)
    return load_chat_tokenizer(source), AutoTokenizer.from_pretrained(source.file("tokenizer.json").parent)


@pytest.fixture
def ours(loaded):
    return ScriptTokenizer(loaded[0])


@pytest.fixture
def same(ours, loaded):
    def plain(value):
        if isinstance(value, Mapping):
            return {name: plain(item) for name, item in value.items()}
        return (value.dtype, value.tolist()) if hasattr(value, "dtype") else value

    def check(call):
        assert plain(call(ours)) == plain(call(loaded[1]))

    return check


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_encoding(same, settings):
    same(lambda tok: tok(TEXTS, **settings))
    same(lambda tok: tok(TEXTS[0], **settings))
    same(lambda tok: tok(TEXTS[0], **settings).input_ids)
    same(lambda tok: tok.encode(TEXTS[0], **settings))


@pytest.mark.parametrize(
    "settings", [{}, {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}]
)
def test_decoding(same, ours, settings):
    rows = ours(TEXTS, padding=True).input_ids
    for form in (list, torch.tensor, numpy.array):
        for ids in (rows, rows[0], []):
            same(lambda tok: tok.decode(form(ids), **settings))  # noqa: B023
        same(lambda tok: tok.batch_decode(form(rows), **settings))  # noqa: B023
    same(lambda tok: tok.decode(2, **settings))
    same(lambda tok: tok.batch_decode([], **settings))
    same(lambda tok: tok.batch_decode(rows[0], **settings))


def test_the_vocabulary(same):
    same(lambda tok: tok.tokenize(TEXTS[0]))
    same(lambda tok: tok.convert_tokens_to_string(tok.tokenize(TEXTS[0])))
    same(lambda tok: (tok.convert_tokens_to_ids("<|im_end|>"), tok.convert_tokens_to_ids(["Hi", "no such"])))
    same(lambda tok: (tok.convert_ids_to_tokens(2), tok.convert_ids_to_tokens(torch.tensor([2, 500]), True)))
    same(lambda tok: (tok.get_vocab(), tok.get_added_vocab(), tok.chat_template))
    same(lambda tok: tok("Hi", return_tensors="pt").to("cpu"))


@pytest.mark.parametrize("chat", [CHATS[0], CHATS], ids=["one", "several"])
@pytest.mark.parametrize(
    "settings",
    [
        {"tokenize": False, "add_generation_prompt": True, "return_tensors": "pt"},
        {"return_dict": False, "continue_final_message": True},
        {"return_dict": False, "truncation": True, "max_length": 7, "return_tensors": "pt"},
        {"return_dict": True, "padding": True, "return_tensors": "pt"},
        {
            "tokenize": False,
            "chat_template": TEMPLATE,
            "tools": TOOLS,
            "documents": [{"text": "t"}],
            "mood": 1,
        },
    ],
)
def test_conversations(same, chat, settings):
    same(lambda tok: tok.apply_chat_template(chat, **settings))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda tok: tok("a", return_offsets_mapping=True), TypeError, "return_offsets_mapping"),
        (lambda tok: tok.encode("a", stride=2), TypeError, "stride"),
        (lambda tok: tok.encode("a", "b"), TypeError, "pair"),
        (lambda tok: tok.decode([1], clean_up_tokenization_spaces=True), TypeError, "clean_up"),
        (lambda tok: tok.apply_chat_template(CHATS, return_assistant_tokens_mask=True), TypeError, "mask"),
        (
            lambda tok: tok.apply_chat_template(CHATS, sanitize_control_tokens=False),
            TypeError,
            "allow_control",
        ),
        (lambda tok: tok.apply_chat_template(CHATS, max_length=5), RequestError, "needs truncation"),
        (lambda tok: tok.apply_chat_template(CHATS, return_tensors="pt"), RequestError, "padding=True"),
        (lambda tok: tok("a", return_tensors="tf"), RequestError, "return_tensors"),
        (lambda tok: tok("a", padding="yes"), RequestError, "padding"),
        (lambda tok: tok(None), RequestError, "string"),
        (lambda tok: tok.decode("a"), RequestError, "integers"),
        (lambda tok: tok.add_tokens(["a"]), AttributeError, "AutoTokenizer"),
        (lambda tok: setattr(tok, "eos_token", "a"), AttributeError, "eos_token"),
    ],
)
def test_nothing_is_ignored(ours, call, error, message):
    with pytest.raises(error, match=message):
        call(ours)
