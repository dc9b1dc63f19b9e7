import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from jumar.frontend.detokenizer import Detokenizer, StopFilter
from jumar.loading.hub import ModelSource
from jumar.loading.tokenizer import load_tokenizer
from jumar.tokenizer import Tokenizer
from tests.support.checkpoints import SMOLLM

thorough = settings(max_examples=200)
texts = st.text("ab é中😀\n", max_size=12)


@pytest.fixture(scope="module")
def byte_level():
    return load_tokenizer(ModelSource(SMOLLM)), AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture(scope="module")
def sentencepiece():
    """Put together as Llama 2's is: a marked first word, and bytes for whatever the vocabulary lacks."""
    pieces = ["<s>", "▁", "a", "b", "▁a", "▁ab", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "a"), ("▁a", "b")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(["<s>"])
    return Tokenizer(backend, {"bos_token": "<s>"}), PreTrainedTokenizerFast(tokenizer_object=backend)


def spell(tokenizer, prompt, tokens, skip_special_tokens=True):
    detokenizer = Detokenizer(tokenizer, prompt, skip_special_tokens)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@thorough
@given(tokens=st.lists(st.integers(0, 280) | st.integers(0, 49151), max_size=20), skip=st.booleans())
def test_any_tokens_spell_what_transformers_decodes(byte_level, tokens, skip):
    ours, theirs = byte_level
    assert "".join(spell(ours, [100], tokens, skip)) == theirs.decode(tokens, skip_special_tokens=skip)


def test_a_character_split_over_tokens_comes_out_whole(byte_level):
    ours, theirs = byte_level
    tokens = theirs.encode("🧗")
    assert len(tokens) > 1
    assert spell(ours, [100], tokens) == [""] * (len(tokens) - 1) + ["🧗", ""]


def test_an_id_in_the_models_padding_spells_nothing(byte_level):
    assert spell(byte_level[0], [100], [60000]) == ["", ""]


@thorough
@given(start=texts, rest=texts, skip=st.booleans())
def test_sentencepiece_text_continues_its_prompt(sentencepiece, start, rest, skip):
    ours, theirs = sentencepiece
    prompt, tokens = [0, *theirs.encode(start)], theirs.encode(rest)
    before = theirs.decode(prompt, skip_special_tokens=skip)
    whole = theirs.decode(prompt + tokens, skip_special_tokens=skip)
    assert before + "".join(spell(ours, prompt, tokens, skip)) == whole


@thorough
@given(
    pieces=st.lists(st.text("abc", max_size=3), max_size=10),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
    include=st.booleans(),
    quiet=st.integers(0, 3),
)
def test_stop_filter_agrees_with_searching_the_whole_text(pieces, stops, include, quiet):
    stop_filter = StopFilter(stops, include)
    text = passed = ""
    for index, piece in enumerate(pieces):
        old, text = len(text), text + piece
        passed += stop_filter.push(piece, may_stop=index >= quiet)
        matches = [
            (start, len(stop), stop)
            for stop in stops
            for start in range(len(text))
            if text.startswith(stop, start) and start + len(stop) > old and index >= quiet
        ]
        if matches:
            start, _, stop = min(matches)
            assert (passed, stop_filter.matched) == (text[:start] + stop * include, stop)
            assert stop_filter.flush() == ""
            return
        assert stop_filter.matched is None
    assert passed + stop_filter.flush() == text


def test_only_what_could_become_a_stop_string_is_held_back():
    stop_filter = StopFilter(["</end>"], include_stop=False)
    assert [stop_filter.push(piece) for piece in ("ab", "c</", "e", "x<")] == ["ab", "c", "", "</ex"]


@settings(max_examples=1000)
@given(
    pieces=st.lists(st.sampled_from(["a", "b", "ab", "<", "s>", "<s>"]), max_size=8),
    stops=st.lists(st.lists(st.sampled_from(["a", "b", "s", "<s>"]), min_size=1, max_size=3).map("".join)),
    include=st.booleans(),
    quiet=st.integers(0, 3),
)
def test_a_hidden_token_counts_for_the_stop_strings_that_contain_it(pieces, stops, include, quiet):
    stop_filter = StopFilter(stops, include)
    text = written = passed = ""
    places = []  # in `text`, of each character of `written`
    for index, piece in enumerate(pieces):
        hidden, old, old_written = piece == "<s>", len(text), len(written)
        places += [old + offset * (not hidden) for offset in range(len(piece))]
        text, written = text + piece * (not hidden), written + piece
        passed += stop_filter.push(piece, index >= quiet, hidden)
        matches = [
            (start, stop)
            for stop in stops
            for start in range(len(text))
            if text.startswith(stop, start) and start + len(stop) > old
        ] + [
            (places[start], stop)
            for stop in stops
            for start in range(len(written))
            if "<s>" in stop and written.startswith(stop, start) and start + len(stop) > old_written
        ]
        if matches and index >= quiet:
            start, stop = min(matches)
            assert (passed, stop_filter.matched) == (text[:start] + stop * include, stop)
            return
        assert stop_filter.matched is None
    assert passed + stop_filter.flush() == text
