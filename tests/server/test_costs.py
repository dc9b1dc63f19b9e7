"""A costly request is refused early, or does its work in pieces between which other clients get a turn."""

import asyncio
import json
import pickle
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jumar import SamplingParams
from jumar.errors import RequestError
from jumar.frontend.inputs import CheckedRequest, EncodedPrompt
from jumar.server import answers, bodies
from jumar.server.errors import ApiError
from jumar.steps import ScoreArray, TokenScores
from tests.support.server import HELLO, events_of

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
JSON = st.recursive(
    st.none() | st.integers() | st.text('a"\\[{,\u2028'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('a"\\:'), inner, max_size=3),
)


def test_logprobs_take_eight_bytes_each():
    rows = [TokenScores(i, -i / 4, i, [*range(20)], [-j / 8 for j in range(20)]) for i in range(1000)]
    array = ScoreArray()
    for start in range(0, 1000, 300):
        array.extend(ScoreArray.of(rows[start : start + 300]))
    assert list(array) == rows and list(array[990:2000]) == rows[990:] and not array[1000:]
    assert len(pickle.dumps(array)) < 8.5 * 21 * len(rows)


@given(JSON)
def test_iterators_are_written_as_arrays(value):
    def lazy(part):
        if isinstance(part, dict):
            return {key: lazy(item) for key, item in part.items()}
        return map(lazy, part) if isinstance(part, list) else part

    (line, _) = b"".join(bodies.event({"value": [lazy(value)]})).decode().splitlines()
    assert json.loads(line.removeprefix("data: ")) == {"value": [value]}


def test_others_get_a_turn_after_each_piece_and_a_client_that_leaves_ends_the_work():
    progress = SimpleNamespace(made=0, seen=[])

    def items():
        for progress.made in range(1, 1000):
            yield "a" * (bodies.PIECE_BYTES // 4)

    async def send(_):
        """A client whose buffers are never full."""

    async def main():
        sending = asyncio.create_task(
            bodies.send_json(send, bodies.encode_lazily(items()), lambda: len(progress.seen) >= 5)
        )
        while not sending.done():
            await asyncio.sleep(0)
            progress.seen.append(progress.made)

    asyncio.run(main())
    assert progress.seen[:5] == [4, 8, 12, 16, 20] and progress.made == 20


def test_a_response_of_many_pieces_is_the_same_whole_and_streamed(server, offline):
    prompt = [*range(100)]
    body = {"prompt": prompt, "echo": True, "logprobs": 20, "n": 3, "seed": 1, "max_tokens": 1}
    reply = server.request(COMPLETIONS, body)
    assert len(reply.content) > 3 * bodies.PIECE_BYTES and reply.headers["transfer-encoding"] == "chunked"
    choices = reply.json()["choices"]
    streamed = [
        event["choices"][0] for event in events_of(server.request(COMPLETIONS, body | {"stream": True}))
    ]
    assert sorted(streamed, key=lambda choice: choice["index"]) == choices
    (scored,) = offline.generate(
        {"prompt_token_ids": prompt}, SamplingParams(max_tokens=0, prompt_logprobs=0)
    )
    expected = [
        table and table[token].logprob for token, table in zip(prompt, scored.prompt_logprobs, strict=True)
    ]
    assert all(choice["logprobs"]["token_logprobs"][:-1] == expected for choice in choices)
    small = server.request(COMPLETIONS, {"prompt": "a", "max_tokens": 1})
    assert int(small.headers["content-length"]) == len(small.content)


def test_a_default_length_is_cut_to_the_limit_on_logprobs():
    def limited(may_cut, **fields):
        params = SamplingParams(n=128, logprobs=15, max_tokens=2**17, **fields)
        answers._limit_logprobs([CheckedRequest(EncodedPrompt(None, [0] * 1024), params)], may_cut)
        return params.max_tokens

    assert limited(True) == 2**14
    assert limited(True, prompt_logprobs=15) == 2**14 - 1024
    for may_cut, min_tokens in ((False, 0), (True, 2**14 + 1)):
        with pytest.raises(RequestError, match="33554432 logprobs"):
            limited(may_cut, min_tokens=min_tokens)


@given(JSON)
def test_a_body_is_counted_without_the_punctuation_in_its_strings(value):
    def count(part):
        if isinstance(part, dict):
            return 1 + len(part) + sum(map(count, part.values()))
        return 1 + sum(map(count, part)) if isinstance(part, list) else int(isinstance(part, str))

    content = json.dumps([value]).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "MAX_VALUES", count([value]))
        bodies._check_counts(content, 1)
        patch.setattr(bodies, "MAX_VALUES", count([value]) - 1)
        with pytest.raises(ApiError):
            bodies._check_counts(content, 1)


def _called_with(arguments):
    return [
        *HELLO,
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]},
    ]


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (COMPLETIONS, lambda: {"prompt": "a", "user": [[]] * 2**19}, 413, "objects, arrays and strings"),
        (COMPLETIONS, lambda: {"prompt": [1] * (2**22 + 1)}, 413, "The body holds more than 4194304 values"),
        (CHAT, lambda: {"messages": HELLO, "chat_template_kwargs": {"a": [1] * 2**19}}, 413, "kwargs holds"),
        (COMPLETIONS, lambda: dict.fromkeys(map(str, range(300_000))), 413, "300000 keys"),
        (CHAT, lambda: {"messages": HELLO * (2**16 + 1)}, 400, "65536 messages"),
        (
            "/tokenize",
            lambda: {"messages": [{"role": "user", "content": ["a"] * 2**16}]},
            400,
            "65536 messages",
        ),
        (CHAT, lambda: {"messages": HELLO, "documents": [{}] * (2**16 + 1)}, 400, "65536 objects"),
        (CHAT, lambda: {"messages": _called_with("a" * (2**20 + 1))}, 400, "characters of arguments"),
    ],
)
def test_what_exceeds_a_limit_is_refused_with_that_limit(server, path, body, status, message):
    reply = server.request(path, body() | {"max_tokens": 1})
    assert reply.status == status and message in reply.error["message"]
