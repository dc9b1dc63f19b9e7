import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jumar import Logprob, SamplingParams
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.engine.messages import SequenceUpdate
from jumar.frontend.inputs import InputProcessor
from jumar.frontend.outputs import OutputAssembler
from jumar.loading.hub import ModelSource
from jumar.loading.tokenizer import load_tokenizer
from jumar.steps import ScoreArray, TokenScores
from tests.support.checkpoints import SMOLLM

EOS = 2


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(ModelSource(SMOLLM))


def assembler_for(tokenizer, **params):
    """For a request whose choices have the ids 0, 1 and so on."""
    inputs = InputProcessor(EngineOptions("m"), ModelConfig("m", (), {}, 49152, 512), tokenizer, 512)
    checked = inputs.check(inputs.encode([100, 101]), SamplingParams(max_tokens=None, **params))
    return OutputAssembler(inputs.admit(checked), tokenizer)


def answer(tokenizer, text, finish_reason="length", **params):
    tokens = tokenizer.encode(text)
    stop_token = tokens[-1] if finish_reason == "stop" else None
    assembler = assembler_for(tokenizer, **params)
    delta = assembler.absorb(SequenceUpdate(0, tokens, finish_reason=finish_reason, stop_token=stop_token))
    return delta.text, len(delta.token_ids), delta.finish_reason, delta.stop_reason


@settings(max_examples=200)
@given(
    text=st.text("a 中🧗", min_size=1, max_size=10),
    stops=st.lists(st.text("a 中🧗", min_size=1, max_size=3), max_size=2),
    include=st.booleans(),
    min_tokens=st.integers(0, 3),
    cuts=st.sets(st.integers(1, 20)),
)
def test_deltas_join_to_the_same_output_however_updates_are_cut(
    tokenizer, text, stops, include, min_tokens, cuts
):
    tokens = tokenizer.encode(text)

    def deliver(ends):
        assembler = assembler_for(
            tokenizer, stop=stops, include_stop_str_in_output=include, min_tokens=min_tokens, logprobs=0
        )
        deltas = []
        for start, end in zip([0, *ends], ends, strict=False):
            scores = ScoreArray.of(TokenScores(token, -0.5, 1, [], []) for token in tokens[start:end])
            reason = "length" if end == len(tokens) else None
            if not assembler.finished:
                update = SequenceUpdate(0, tokens[start:end], scores, finish_reason=reason)
                deltas.append(assembler.absorb(update))
        return assembler.output().outputs[0], deltas

    whole, _ = deliver([len(tokens)])
    output, deltas = deliver([*sorted(cut for cut in cuts if cut < len(tokens)), len(tokens)])
    assert output == whole
    assert text.startswith(whole.text) and (whole.text == text or whole.stop_reason in stops)
    assert "".join(delta.text for delta in deltas) == whole.text
    assert [token for delta in deltas for token in delta.token_ids] == whole.token_ids
    assert [entry.token for delta in deltas for entry in delta.scores] == whole.token_ids
    assert [list(table) for table in whole.logprobs] == [[token] for token in whole.token_ids]
    assert whole.cumulative_logprob == -0.5 * len(whole.token_ids)
    assert [delta.finished() for delta in deltas] == [False] * (len(deltas) - 1) + [True]


def test_a_stop_string_drops_the_tokens_after_it(tokenizer):
    assert answer(tokenizer, "one two three four", stop="o th") == ("one tw", 3, "stop", "o th")


def test_a_stop_string_in_the_last_token_outranks_length(tokenizer):
    assert answer(tokenizer, "one two", stop="two") == ("one ", 2, "stop", "two")


def test_held_text_is_released_at_the_end(tokenizer):
    assert answer(tokenizer, "one two", stop="two three") == ("one two", 2, "length", None)


def test_stop_strings_wait_for_min_tokens(tokenizer):
    assert answer(tokenizer, " a a a a", stop="a", min_tokens=2) == (" a a ", 3, "stop", "a")


def test_a_stop_token_is_counted_but_not_spelt(tokenizer):
    (two,) = tokenizer.encode(" two")
    assert answer(tokenizer, "one two", "stop", stop_token_ids=[two]) == ("one", 2, "stop", two)
    kept = answer(tokenizer, "one two", "stop", stop_token_ids=[two], include_stop_str_in_output=True)
    assert kept == ("one two", 2, "stop", two)


def test_end_of_sequence_has_no_stop_reason(tokenizer):
    assert answer(tokenizer, "one<|im_end|>", "stop", skip_special_tokens=False) == ("one", 2, "stop", None)
    assert answer(tokenizer, "one<|im_end|>", "stop", ignore_eos=True, stop_token_ids=[EOS])[3] == EOS


def test_without_detokenizing_there_is_no_text(tokenizer):
    assert answer(tokenizer, "one two", detokenize=False) == ("", 2, "length", None)


def test_choices_finish_in_any_order_and_the_first_speaks_for_the_prompt(tokenizer):
    one, two, three = tokenizer.encode("one two three")
    assembler = assembler_for(tokenizer, n=2, prompt_logprobs=2)
    assembler.absorb(SequenceUpdate(1, [two], finish_reason="length", cached_tokens=1))
    assert [answer.finished() for answer in assembler.output().outputs] == [False, True]
    assert not assembler.output().finished
    prompt_scores = ScoreArray.of([TokenScores(three, -3.0, 7, [one, two], [-1.0, -2.0])])
    assembler.absorb(SequenceUpdate(0, [one], prompt_scores=prompt_scores))
    assembler.absorb(SequenceUpdate(0, [two], finish_reason="length"))

    output = assembler.output()
    assert output.finished and output.num_cached_tokens == 0
    assert [(choice.index, choice.text) for choice in output.outputs] == [(0, "one two"), (1, " two")]
    assert output.outputs[0].logprobs is output.outputs[0].cumulative_logprob is None
    assert output.prompt_logprobs[0] is None
    assert list(output.prompt_logprobs[1].items()) == [
        (three, Logprob(-3.0, 7, " three")),
        (one, Logprob(-1.0, 1, "one")),
        (two, Logprob(-2.0, 2, " two")),
    ]
