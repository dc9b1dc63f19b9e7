"""Streamed text, and the text that grammars see, against the `tokenizers` library's `decode`."""

import itertools
import json
import random

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from jumar import LLM, SamplingParams, grammar_matchers
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.frontend.detokenizer import Detokenizer
from jumar.tokenizer import Tokenizer
from tests.support.checkpoints import save_tiny

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
PIECES = ["▁", "a", "b", "é", "▁a", "▁ab", "a▁b", "▁▁", ".", "\n", "\ufffd"]
ADDED = ["▁▁▁▁", "   ", "\n\n", "<▁é>", " lead", "Ġx", "##x", "x</w>", "中 文"]
SPACES = decoders.Replace("▁", " ")
FALLBACK = [SPACES, decoders.ByteFallback(), decoders.Fuse()]


def build(pieces, decoder, model=None, normalizer=None, pre_tokenizer=None):
    vocab = {piece: index for index, piece in enumerate(["<unk>", "</s>", *pieces])}
    if model is models.Unigram:
        backend = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in vocab], 0))
    elif model:
        backend = tokenizers.Tokenizer(model(vocab, unk_token="<unk>"))
    else:
        backend = tokenizers.Tokenizer(models.BPE(vocab, [], unk_token="<unk>", byte_fallback=True))
    backend.decoder, backend.normalizer, backend.pre_tokenizer = decoder, normalizer, pre_tokenizer
    backend.add_special_tokens(["<unk>", "</s>", "<｜end▁of▁text｜>", AddedToken("<s>", normalized=True)])
    backend.add_tokens([*(AddedToken(text, normalized=False) for text in ADDED), AddedToken("two words")])
    return backend


def byte_level(decoder):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa", "Ġä¸", "ĊĊ"]
    return build(pieces, decoder, pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=False))


def metaspace(scheme):
    split = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    return build(PIECES, decoders.Metaspace(prepend_scheme=scheme), models.Unigram, pre_tokenizer=split)


def gemma():
    return build(BYTES + PIECES, decoders.Sequence(FALLBACK), normalizer=normalizers.Replace(" ", "▁"))


def llama():
    marks = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return build(BYTES + PIECES, decoders.Sequence([*FALLBACK, decoders.Strip(" ", 1)]), normalizer=marks)


KINDS = {
    "byte level": lambda: byte_level(decoders.ByteLevel()),
    "byte level, nested": lambda: byte_level(decoders.Sequence([decoders.Sequence([decoders.ByteLevel()])])),
    "gemma": gemma,
    "llama": llama,
    "unigram": lambda: metaspace("always"),
    "unigram, no first space": lambda: metaspace("never"),
    "wordpiece": lambda: build(
        ["a", "##b", "##", ".", "n't", "'", "▁a"], decoders.WordPiece(), models.WordPiece
    ),
    "word endings": lambda: build(["a", "b</w>", "</w>", "▁a"], decoders.BPEDecoder()),
    "characters": lambda: build(PIECES, decoders.Fuse()),
    "no decoder": lambda: build(PIECES, None, models.WordLevel),
}


def streamed(tokenizer, prompt, tokens, skip):
    detokenizer = Detokenizer(tokenizer, prompt, skip)
    return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_every_token_streams_as_it_decodes(kind, skip):
    backend = KINDS[kind]()
    tokenizer, size = Tokenizer(backend, {}), backend.get_vocab_size()
    whole = [token for token in range(size + 1) if backend.id_to_token(token) not in BYTES[128:]]
    word, rng = backend.token_to_id("a"), random.Random(0)
    unusual = whole[:2] + whole[-25:]
    answers = [[token, *after] for token in range(size + 1) for after in ([], [word])]
    answers += [
        *map(list, itertools.product(unusual, unusual)),
        *(rng.choices(whole, k=6) for _ in range(200)),
    ]
    for prompt in ([], [1], [word], [word, 1], [backend.token_to_id("x</w>")]):
        before = tokenizer.decode(prompt, skip)
        for answer in answers:
            expected = tokenizer.decode(prompt + answer, skip)
            assert before + streamed(tokenizer, prompt, answer, skip) == expected, (prompt, answer)


@pytest.mark.parametrize("kind", ["byte level", "gemma", "llama"])
def test_an_answer_may_end_within_a_character(kind):
    backend = KINDS[kind]()
    tokens = backend.encode("a😀").ids
    for end in range(len(tokens) + 1):
        assert streamed(Tokenizer(backend, {}), [], tokens[:end], True) == backend.decode(tokens[:end])


def test_a_stray_byte_spoils_no_character_beside_it():
    backend = gemma()
    tokens = [*backend.encode("😀").ids, backend.token_to_id("<0xF0>")]
    assert streamed(Tokenizer(backend, {}), [], tokens, True) == "😀\ufffd"


def index(monkeypatch, backend, tmp_path):
    tokenizer = Tokenizer(backend, {"eos_token": "</s>"})
    monkeypatch.setattr(grammar_matchers, "load_tokenizer", lambda *_: tokenizer)
    model = ModelConfig("model", (), {}, backend.get_vocab_size() + 3, 100)
    return grammar_matchers.index_tokens(EngineOptions(model=str(tmp_path)), model)


def allowed(matcher):
    mask = matcher.compute_bitmask()
    return [token for token in range(8 * len(mask)) if mask[token >> 3] >> (token & 7) & 1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_grammar_takes_each_token_for_the_text_that_it_adds(monkeypatch, tmp_path, kind):
    backend = KINDS[kind]()
    tokens, word = index(monkeypatch, backend, tmp_path), backend.token_to_id("a")
    for token in range(backend.get_vocab_size()):
        name = backend.id_to_token(token)
        if name.endswith(("s>", "k>", "｜>", "é>")):
            assert tokens.is_special_token(token), name
        elif name != "##" and "\ufffd" not in (text := backend.decode([word, token, word])):
            assert backend.decode([word]) + tokens.decode_str([token, word]) == text, name


@pytest.mark.parametrize("text", ["ab a", " a    b", "a▁▁▁▁b", "a</s>中"])
@pytest.mark.parametrize("kind", ["byte level", "gemma", "llama"])
def test_forced_text_is_spelled_exactly(monkeypatch, tmp_path, kind, text):
    backend = KINDS[kind]()
    matcher = grammar_matchers.compile_grammar(
        index(monkeypatch, backend, tmp_path), f"start: {json.dumps(text)}"
    )
    answer = [backend.token_to_id("a")]
    while not matcher.is_accepting():
        answer.append(allowed(matcher)[-1])
        assert matcher.consume_token(answer[-1])
    assert backend.decode(answer) == "a" + text


def test_text_that_no_token_spells_is_never_taken_as_written(monkeypatch, tmp_path):
    matcher = grammar_matchers.compile_grammar(
        index(monkeypatch, metaspace("always"), tmp_path), 'start: "abz"'
    )
    while (tokens := allowed(matcher)) and not matcher.is_error():
        assert not matcher.is_accepting()
        matcher.consume_token(tokens[0])
    assert matcher.is_error()


def test_an_indent_is_spaces_to_text_logprobs_stops_and_patterns(tmp_path):
    backend = gemma()
    folder = save_tiny(tmp_path, "llama", vocab_size=304, bos_token_id=None, eos_token_id=1)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    indent = backend.token_to_id("▁▁▁▁")

    def answer(**fields):
        params = SamplingParams(temperature=0, max_tokens=3, logit_bias={indent: 100}, **fields)
        return llm.generate("a", params, use_tqdm=False)[0].outputs[0]

    with LLM(folder, enforce_eager=True) as llm:
        plain = answer(logprobs=0)
        assert (plain.text, plain.logprobs[0][indent].decoded_token) == (" " * 12, " " * 4)
        assert answer(stop=" " * 5).token_ids == [indent] * 2
        assert answer(structured_outputs={"regex": "[ a]+"}).token_ids == [indent] * 3
        assert indent not in answer(structured_outputs={"regex": "[^ ]+"}).token_ids
