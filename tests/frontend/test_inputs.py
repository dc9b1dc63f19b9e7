import numpy as np
import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from jumar import ModelError, RequestError, SamplingParams
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.frontend.chat.tokenizer import load_chat_tokenizer
from jumar.frontend.inputs import InputProcessor, PromptTooLongError
from jumar.loading.hub import ModelSource
from tests.support.checkpoints import SMOLLM

VOCAB, CONTEXT = 49152, 64
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def tokenizer():
    return load_chat_tokenizer(ModelSource(SMOLLM))


@pytest.fixture(scope="module")
def oracle():
    return AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture
def inputs(tokenizer):
    return processor(tokenizer)


def processor(tokenizer, defaults=None, **options):
    model = ModelConfig("m", (), {}, VOCAB, CONTEXT, (7, VOCAB), defaults or {})
    return InputProcessor(EngineOptions("m", **options), model, tokenizer, CONTEXT)


def sequences(inputs, prompt=(1, 2), **params):
    return inputs.admit(inputs.check(inputs.encode(prompt), SamplingParams(**params))).sequences


def test_every_form_of_prompt(inputs, oracle):
    ids = oracle.encode("Hé there")
    for prompt in ("Hé there", {"prompt": "Hé there"}, {"prompt": "Hé there", "prompt_token_ids": ids}):
        encoded = inputs.encode(prompt)
        assert (encoded.text, encoded.token_ids) == ("Hé there", ids)
    for prompt in (ids, tuple(ids), np.array(ids), list(np.array(ids)), {"prompt_token_ids": ids}):
        encoded = inputs.encode(prompt)
        assert (encoded.text, repr(encoded.token_ids)) == (None, repr(ids))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        ({"prompt_token_ids": []}, "empty"),
        ([1, VOCAB], "49152 in prompt is out of range"),
        ([-1], "out of range"),
        ([1, 2.0], "integers"),
        ([True], "integers"),
        ([[1]], "integers"),
        ({"prompt_token_ids": "12"}, "list of token ids"),
        (b"hi", "list of token ids"),
        (None, "list of token ids"),
        ({}, "must be a string"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, "multi_modal_data"),
        ("a\ud800", "Unicode"),
        ([1] * (CONTEXT + 1), "65 tokens.*max_model_len, 64"),
        ([1] * CONTEXT, "64 tokens.*max_model_len, 64"),
        ("word " * 100, "too long"),
    ],
)
def test_bad_prompts(inputs, prompt, message):
    with pytest.raises(RequestError, match=message) as caught:
        sequences(inputs, prompt)
    assert caught.value.field == "prompt"


def test_a_huge_text_is_refused_without_encoding_it(inputs, tokenizer, monkeypatch):
    lengths, encode = [], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **_: lengths.append(len(text)) or encode(text))
    with pytest.raises(PromptTooLongError):
        inputs.encode("word " * 200_000)
    assert sum(lengths) < 50_000


def test_a_long_text_of_long_tokens_is_not_mistaken_for_a_huge_one(tokenizer, oracle):
    text = "-" * 30_000
    model = ModelConfig("m", (), {}, VOCAB, 2048)
    assert InputProcessor(EngineOptions("m"), model, tokenizer, 2048).encode(text).token_ids == oracle.encode(
        text
    )


def test_the_answer_is_cut_to_the_context(inputs):
    assert sequences(inputs, max_tokens=None)[0].max_tokens == CONTEXT - 2
    (sequence,) = sequences(inputs, [1] * 60, max_tokens=50, min_tokens=30)
    assert (sequence.max_tokens, sequence.sampling.min_tokens) == (4, 4)
    assert sequences(inputs, [1] * CONTEXT, max_tokens=0, prompt_logprobs=0)[0].max_tokens == 0


def test_stop_ids_join_the_models_the_tokenizers_and_the_requests(inputs, oracle):
    assert sequences(inputs, stop_token_ids=[9])[0].sampling.stop_token_ids == {7, oracle.eos_token_id, 9}
    assert sequences(inputs, stop_token_ids=[9], ignore_eos=True)[0].sampling.stop_token_ids == {9}


@pytest.mark.parametrize(
    "params",
    [{"stop_token_ids": [VOCAB]}, {"logit_bias": {-1: 1}}, {"logprobs": 21}, {"prompt_logprobs": -1}],
)
def test_params_that_do_not_fit_the_model(inputs, params):
    with pytest.raises(RequestError) as caught:
        sequences(inputs, **params)
    assert [caught.value.field] == list(params)


def test_counts_are_held_to_the_vocabulary():
    spec = sequences(processor(None, max_logprobs=-1), logprobs=-1, prompt_logprobs=10**9, top_k=10**9)[
        0
    ].sampling
    assert (spec.logprobs, spec.prompt_logprobs, spec.top_k) == (VOCAB, VOCAB, 0)


def test_params_are_checked_again_and_left_alone(inputs):
    params = SamplingParams(max_tokens=None)
    inputs.check(inputs.encode("a"), params)
    assert params.max_tokens is None
    params.top_p = 2
    with pytest.raises(RequestError, match="top_p"):
        inputs.check(inputs.encode("a"), params)


def test_choices_share_a_seed_and_only_the_first_scores_the_prompt(inputs):
    choices = sequences(inputs, n=3, seed=-2, prompt_logprobs=1)
    assert len({choice.seq_id for choice in choices}) == 3
    facts = [(c.sampling.seed, c.sampling.choice, c.sampling.prompt_logprobs) for c in choices]
    assert facts == [(2**64 - 2, 0, 1), (2**64 - 2, 1, None), (2**64 - 2, 2, None)]


def test_unseeded_requests_follow_the_engines_seed():
    def seeds(**options):
        inputs = processor(None, **options)
        return [sequences(inputs)[0].sampling.seed for _ in range(3)]

    assert seeds(seed=0) == seeds(seed=0) != seeds(seed=1)
    assert len({*seeds(), *seeds()}) == 6


@pytest.mark.parametrize(
    ("messages", "settings"),
    [
        (HELLO, {"add_generation_prompt": True}),
        (HELLO, {"add_generation_prompt": False}),
        (
            [*HELLO, {"role": "assistant", "content": "Well,"}],
            {"add_generation_prompt": False, "continue_final_message": True},
        ),
        (HELLO, {"chat_template": "{{ tools | tojson }}{{ eos_token }}", "tools": [{"type": "function"}]}),
    ],
)
def test_chat_matches_transformers(inputs, oracle, messages, settings):
    expected = oracle.apply_chat_template(messages, return_dict=False, **settings)
    assert inputs.encode_chat(messages, **settings).token_ids == expected


def test_chat_has_one_bos():
    tokenizer = load_chat_tokenizer(ModelSource(SMOLLM))
    tokenizer.backend.post_processor = TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    inputs = processor(tokenizer)
    chat = inputs.encode_chat(HELLO, chat_template="{{ bos_token }}{{ messages[0].content }}")
    assert chat.token_ids == inputs.encode("Hello").token_ids == [1, 19556]


def test_chat_template_kwargs(inputs):
    assert inputs.encode_chat(HELLO, chat_template="{{ x }}", chat_template_kwargs={"x": "y"}).text == "y"
    for wrong in ({"messages": []}, {1: 2}, "x"):
        with pytest.raises(RequestError, match="chat_template_kwargs"):
            inputs.encode_chat(HELLO, chat_template_kwargs=wrong)


def test_chat_without_a_template(inputs, tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", None)
    with pytest.raises(RequestError, match="no chat template"):
        inputs.encode_chat(HELLO)


def test_text_without_a_tokenizer():
    for request in ({"prompt": "a"}, {"stop": "a"}):
        with pytest.raises(RequestError, match="skip_tokenizer_init"):
            sequences(processor(None), **request)


def test_default_params_come_from_the_model():
    assert processor(None, {"top_k": 20}).default_params() == SamplingParams(top_k=20)
    with pytest.raises(ModelError, match=r"generation_config\.json.*top_p"):
        processor(None, {"top_p": 0}).default_params()
