from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checkpoints import CHARACTERS
from tests.support.server import events_of


def by_choice(stream):
    """Each choice's chunks, of which the last alone may finish it."""
    choices = defaultdict(list)
    for chunk in stream:
        for choice in chunk.choices:
            choices[choice.index].append(choice)
    for chunks in choices.values():
        assert [chunk.finish_reason is not None for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    return [choices[index] for index in range(len(choices))]


def cut_at_stop(text, stops, include_stop):
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end if include_stop else end - len(max(found, key=len))]
    return text


@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**32),
    n=st.integers(1, 3),
    max_tokens=st.integers(1, 60),
    stops=st.lists(st.text(CHARACTERS, min_size=1, max_size=3), max_size=3),
    include_stop=st.booleans(),
    is_chat=st.booleans(),
)
def test_joined_chunks_are_the_whole_answer(guarded, seed, n, max_tokens, stops, include_stop, is_chat):
    """Every token is one byte, so each character and stop string is cut in every place."""
    ask = guarded.chat if is_chat else guarded.complete
    fields = {"seed": seed, "n": n, "max_tokens": max_tokens, "return_token_ids": True}
    stopping = {"stop": stops, "include_stop_str_in_output": include_stop}
    unstopped, whole = ask(**fields).choices, ask(**fields, **stopping).choices
    streamed = by_choice(ask(stream=True, **fields, **stopping))

    for free, choice, chunks in zip(unstopped, whole, streamed, strict=True):
        free_text, text = (c.message.content if is_chat else c.text for c in (free, choice))
        assert set(free_text.removesuffix("\ufffd")) <= set(CHARACTERS)
        assert text == cut_at_stop(free_text, stops, include_stop)
        assert "".join(chunk.delta.content if is_chat else chunk.text for chunk in chunks) == text
        assert [token for chunk in chunks for token in getattr(chunk, "token_ids", [])] == choice.token_ids
        assert (chunks[-1].finish_reason, chunks[-1].stop_reason) == (
            choice.finish_reason,
            choice.stop_reason,
        )


def test_an_event_is_one_line_to_any_reader(guarded):
    body = {"prompt": "a", "seed": 0, "max_tokens": 200, "stream": True}
    reply = guarded.request("/v1/completions", body)
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert "\u2028" in "".join(event["choices"][0]["text"] for event in events_of(reply))


@pytest.mark.parametrize("max_tokens", [0, 20])
def test_streamed_echo_and_logprobs_of_several_prompts(guarded, max_tokens):
    fields = {
        "prompt": ["é😁", "ab"],
        "n": 2,
        "seed": 0,
        "echo": True,
        "logprobs": 2,
        "max_tokens": max_tokens,
    }
    streamed = by_choice(guarded.complete(stream=True, **fields))
    for choice, chunks in zip(guarded.complete(**fields).choices, streamed, strict=True):
        assert "".join(chunk.text for chunk in chunks) == choice.text
        for name, column in choice.logprobs:
            assert [item for chunk in chunks for item in getattr(chunk.logprobs, name)] == column
        for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
            assert token.startswith("bytes:") or choice.text[offset] == token


def test_the_clients_own_accumulator_rebuilds_the_answer(guarded):
    fields = {"seed": 0, "n": 2, "max_tokens": 30, "logprobs": True, "top_logprobs": 2}
    messages = [{"role": "user", "content": "Hello"}]
    with guarded.client.chat.completions.stream(model="alias", messages=messages, **fields) as stream:
        rebuilt = stream.until_done().current_completion_snapshot
    for choice, whole in zip(rebuilt.choices, guarded.chat(messages, **fields).choices, strict=True):
        assert (choice.message.role, choice.message.content) == ("assistant", whole.message.content)
        assert choice.logprobs.model_dump() == whole.logprobs.model_dump()


def test_usage_comes_last_and_only_when_asked_for(guarded):
    fields = {"seed": 0, "n": 2, "max_tokens": 9}
    assert not any(chunk.usage for chunk in guarded.chat(stream=True, **fields))

    *chunks, last = guarded.chat(stream=True, stream_options={"include_usage": True}, **fields)
    assert not any(chunk.usage for chunk in chunks)
    assert (last.choices, last.usage) == ([], guarded.chat(**fields).usage)
    assert {(chunk.id, chunk.object) for chunk in chunks} == {(last.id, "chat.completion.chunk")}

    options = {"include_usage": True, "continuous_usage_stats": True}
    counts = [
        chunk.usage.completion_tokens for chunk in guarded.chat(stream=True, stream_options=options, **fields)
    ]
    assert counts == sorted(counts)
    assert counts[-1] == 18
