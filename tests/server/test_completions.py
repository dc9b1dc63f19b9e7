import openai
import pytest

from jumar import SamplingParams

LONG = "The rope runs from the anchor through the clamp and down to the climber's harness. " * 2


def answer_of(llm, prompt, **fields):
    return llm.generate([prompt], SamplingParams(**fields), use_tqdm=False)[0]


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"seed": 1, "temperature": 0.7, "top_p": 0.8, "top_k": 30, "min_p": 0.05},
        {"seed": 2, "repetition_penalty": 1.7, "presence_penalty": 1, "frequency_penalty": -1},
        {"seed": 3, "logit_bias": {"65": 6, "258": 4}, "min_tokens": 5},
        {"seed": 4, "logit_bias": {"258": 4}, "ignore_eos": True, "skip_special_tokens": False},
        {"seed": 5, "logit_bias": {"65": 3}, "stop_token_ids": [65], "include_stop_str_in_output": True},
        {"seed": 6, "n": 3},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_answers_are_the_offline_engines(server, offline, fields):
    expected = answer_of(offline, "Hello", max_tokens=40, **fields).outputs
    reply = server.complete(max_tokens=40, return_token_ids=True, **fields)
    assert [(c.index, c.text, c.token_ids, c.finish_reason, c.stop_reason) for c in reply.choices] == [
        (o.index, o.text, o.token_ids, o.finish_reason, o.stop_reason) for o in expected
    ]
    assert reply.usage.completion_tokens == sum(len(output.token_ids) for output in expected)
    assert (reply.usage.prompt_tokens, reply.object, reply.model) == (5, "text_completion", server.model)


def test_every_form_of_prompt(server, offline):
    texts = ["one", "and two"]
    ids = [offline.get_tokenizer().encode(text) for text in texts]
    singly = [choice.text for text in texts for choice in server.complete(text, seed=0, n=2).choices]
    for prompt in (texts, ids):
        reply = server.complete(prompt, seed=0, n=2)
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(singly))
        assert reply.usage.prompt_tokens == 10
    assert server.complete(ids[0], seed=0).choices[0].text == singly[0]


def test_null_is_the_default_and_unknown_fields_are_ignored(server):
    nulls = dict.fromkeys(["max_tokens", "n", "stop", "echo", "logprobs", "suffix", "logit_bias", "top_p"])
    harmless = {"user": "u", "best_of": 1, "response_format": {"type": "text"}, "use_beam_search": False}
    assert server.complete(ignore_eos=True, unheard_of=1, **nulls, **harmless).usage.completion_tokens == 16


def test_logprobs_are_the_offline_engines(server, offline):
    (expected,) = answer_of(offline, "Hello", seed=0, logprobs=3).outputs
    logprobs = server.complete(seed=0, logprobs=3, return_tokens_as_token_ids=True).choices[0].logprobs
    assert logprobs.tokens == [f"token_id:{token}" for token in expected.token_ids]
    assert sum(logprobs.token_logprobs) == expected.cumulative_logprob
    assert logprobs.top_logprobs == [
        {f"token_id:{token}": entry.logprob for token, entry in table.items()} for table in expected.logprobs
    ]


def test_parts_of_characters_have_names_and_offsets_of_their_own(server):
    (choice,) = server.complete("aé<|im_end|>b", echo=True, max_tokens=0, logprobs=0).choices
    assert choice.logprobs.tokens == ["a", r"bytes:\xc3", r"bytes:\xa9", "<|im_end|>", "b"]
    assert choice.logprobs.text_offset == [0, 1, 1, 2, 12]


def test_echo_scores_the_prompt_also_after_a_cache_hit(server, offline):
    expected = answer_of(offline, LONG, max_tokens=0, prompt_logprobs=1)
    scored = list(zip(expected.prompt_token_ids, expected.prompt_logprobs, strict=True))
    plain = server.complete(LONG, temperature=0, max_tokens=3)
    assert server.complete(LONG, max_tokens=1).usage.prompt_tokens_details.cached_tokens > 0

    for prompt, max_tokens in ((LONG, 0), (expected.prompt_token_ids, 0), (LONG, 3)):
        reply = server.complete(prompt, temperature=0, echo=True, logprobs=1, max_tokens=max_tokens)
        (choice,) = reply.choices
        assert choice.text == LONG + (plain.choices[0].text if max_tokens else "")
        assert (choice.finish_reason, reply.usage.completion_tokens) == ("length", max_tokens)
        logprobs = choice.logprobs
        assert logprobs.token_logprobs[: len(LONG)] == [
            table and table[token].logprob for token, table in scored
        ]
        assert logprobs.text_offset[: len(LONG) + 1] == list(range(len(LONG) + bool(max_tokens)))
        assert logprobs.top_logprobs[0] is None
        assert len(logprobs.top_logprobs) == len(logprobs.tokens) == len(LONG) + max_tokens


def test_echo_alone_returns_the_prompt_for_each_choice(server):
    reply = server.complete(["ab", "c"], echo=True, max_tokens=0, n=2)
    assert [(choice.text, choice.logprobs) for choice in reply.choices] == [("ab", None)] * 2 + [
        ("c", None)
    ] * 2


def test_prompt_logprobs_in_vllms_form(server, offline):
    first, *tables = answer_of(offline, "Hello", prompt_logprobs=2).prompt_logprobs
    (choice,) = server.complete(prompt_logprobs=2, echo=True, logprobs=5).choices
    assert choice.prompt_logprobs == [
        first,
        *({str(t): vars(e) for t, e in table.items()} for table in tables),
    ]


def test_only_equal_salts_share_a_prefix(server):
    def cached(**salt):
        return server.complete(
            "Salted. " + LONG, max_tokens=1, **salt
        ).usage.prompt_tokens_details.cached_tokens

    assert cached() == cached(cache_salt="a") == cached(cache_salt="b") == 0
    assert cached(cache_salt="a") == cached() > 0


def test_a_given_max_tokens_must_fit_and_the_default_is_cut(server):
    prompt = [1] * 2040
    assert server.complete(prompt, ignore_eos=True).usage.total_tokens == 2048
    assert server.complete(prompt, ignore_eos=True, max_tokens=8).usage.total_tokens == 2048
    with pytest.raises(openai.BadRequestError) as refusal:
        server.complete(prompt, max_tokens=9)
    assert (refusal.value.param, refusal.value.code) == ("max_tokens", "context_length_exceeded")
