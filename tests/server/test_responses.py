"""/v1/responses, against a model that follows a script."""

import json
from typing import Literal

import openai
import pytest
from openai.types.responses import Response
from pydantic import BaseModel

from jumar.config.server import ServerOptions
from jumar.server.responses.history import History
from jumar.server.responses.reader import ResponsesBody, read
from jumar.server.responses.store import ENTRY_BYTES, ResponseStore, StoredResponse
from jumar.server.responses.tools import Toolbox
from tests.support.agent import (
    CITY,
    CONTEXT,
    MAX_BODY_BYTES,
    OTHER_KEY,
    PATCH,
    REMARK,
    REPORT,
    RESPONSES,
    THOUGHT,
    script,
    streamed_response,
)

OPTIONS = ServerOptions()
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
CLOCK = {"type": "function", "name": "clock", "parameters": None}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
APPLY_PATCH = {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": GRAMMAR}
TEAM = {"type": "namespace", "name": "team", "description": "Helpers.", "tools": [CLOCK | {"name": "spawn"}]}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, agent):
    def ask(input="Hello", **fields):
        reply = agent.request(RESPONSES, {"input": input, "stream": request.param == "streamed", **fields})
        if request.param == "streamed":
            return streamed_response(reply)
        Response.model_validate(reply.json(), strict=True)
        return reply.json()

    return ask


def summary(response):
    return [
        (item["type"], item["content"][0]["text"])
        if "content" in item
        else (item["type"], item.get("namespace"), item["name"], item.get("arguments") or item["input"])
        for item in response["output"]
    ]


def result_of(response):
    return {"type": "function_call_output", "call_id": response["output"][-1]["call_id"], "output": "23"}


def read_body(**fields):
    history = History(ResponseStore(0), 0, None, 0)
    return read(ResponsesBody(**fields), OPTIONS, 0, history, Toolbox())


def test_a_tool_loop_with_the_history_sent_stored_or_referred_to(ask):
    first = ask(tools=[WEATHER], instructions="Be kind.")
    call = "function_call", None, "weather", '{"city": "Zürich"}'
    assert summary(first) == [("reasoning", THOUGHT), ("message", REMARK), call]
    assert {first["status"], *(item["status"] for item in first["output"])} == {"completed"}
    assert (first["usage"]["output_tokens"], first["usage"]["output_tokens_details"]) == (
        14,
        {"reasoning_tokens": 3},
    )

    hello, result = {"role": "user", "content": "Hello"}, result_of(first)
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    seconds = [
        ask([hello, *first["output"], result], tools=[WEATHER]),
        ask([hello, *references, result], tools=[WEATHER]),
        ask(
            [result], tools=[WEATHER], previous_response_id=first["id"]
        ),  # which leaves the instructions behind
    ]
    assert [summary(second) for second in seconds] == [[("message", REPORT)]] * 3
    assert len({second["usage"]["input_tokens"] for second in seconds}) == 1
    thirds = [ask(previous_response_id=second["id"]) for second in seconds]
    assert len({third["usage"]["input_tokens"] for third in thirds}) == 1


def test_custom_namespace_and_hosted_tools(agent, ask):
    tools = [APPLY_PATCH, TEAM, {"type": "web_search", "external_web_access": True}]
    first = ask(tools=tools, **script("busy"))
    patch, text, spawn = summary(first)
    assert patch == ("custom_tool_call", None, "apply_patch", PATCH)
    assert (text[1].strip(), spawn) == ("And then:", ("function_call", "team", "spawn", '{"count": 2}'))
    assert ask(tools=tools[:2], **script("busy"))["usage"]["input_tokens"] == first["usage"]["input_tokens"]
    assert agent.log.count("/v1/responses leaves tools of type 'web_search' out") == 1

    chat = read_body(input=[*first["output"], result_of(first)], tools=tools)
    assert [call["function"] for call in chat.messages[0]["tool_calls"]] == [
        {"name": "apply_patch", "arguments": {"input": PATCH}},
        {"name": "team__spawn", "arguments": '{"count": 2}'},
    ]
    patching, spawning = (tool["function"] for tool in chat.template["tools"])
    assert GRAMMAR["definition"] in patching["description"]
    assert spawning == {"name": "team__spawn", "description": "Helpers."}


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"tool_choice": "none"}, []),
        ({"tool_choice": {"type": "function", "name": "clock"}}, ["clock"]),
        ({"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [TEAM]}}, ["spawn"]),
        (script("busy") | {"tools": [APPLY_PATCH, TEAM]}, ["apply_patch"]),
    ],
)
def test_the_choice_of_tools(ask, fields, names):
    response = ask(**{"tools": [WEATHER, CLOCK, TEAM], "parallel_tool_calls": False} | fields)
    assert [item["name"] for item in response["output"] if "name" in item] == names


def test_thinking_can_be_turned_off(ask):
    assert [item["type"] for item in ask(reasoning={"effort": "none"})["output"]] == ["message"]


def test_the_clients_own_stream_reader_and_parser(agent):
    class Verdict(BaseModel):
        name: Literal["mild", "harsh"]

    with agent.client.responses.stream(model=agent.model, input="Hello", text_format=Verdict) as stream:
        response = stream.get_final_response()
    assert isinstance(response.output_parsed, Verdict)
    assert response.output[0].content[0].text == THOUGHT


def test_an_answer_that_is_cut_short(ask):
    response = ask(tools=[WEATHER], max_output_tokens=11)
    assert (response["status"], response["incomplete_details"]) == (
        "incomplete",
        {"reason": "max_output_tokens"},
    )
    assert [item["status"] for item in response["output"]] == ["completed", "completed", "incomplete"]
    assert response["output"][-1]["arguments"] == '{"city": "Zü'


def test_a_limit_beyond_the_context_is_cut_to_fit(ask):
    response = ask("x" * (CONTEXT - 20), max_output_tokens=32000, **script("endless"))
    assert (response["status"], response["usage"]["total_tokens"]) == ("incomplete", CONTEXT)


def test_a_failure_in_mid_stream(agent):
    response = streamed_response(
        agent.request(RESPONSES, {"input": "a", "stream": True} | script("poisoned"))
    )
    assert (response["status"], response["error"]["code"]) == ("failed", "server_error")
    with pytest.raises(openai.APIError, match="not finite"):
        list(agent.client.responses.create(input="a", stream=True, extra_body=script("poisoned")))


def test_only_its_own_key_reaches_a_stored_response(agent):
    mine, theirs = agent.client.responses, agent.client.with_options(api_key=OTHER_KEY).responses
    same_id = {"X-Request-Id": "trace"}
    first, second = (mine.create(input=text, extra_headers=same_id) for text in "ab")
    assert first.id != second.id
    for reach in (theirs.retrieve, theirs.delete):
        with pytest.raises(openai.NotFoundError):
            reach(first.id)
    with pytest.raises(openai.BadRequestError, match="is unknown"):
        theirs.create(input=[{"id": first.output[0].id}])
    assert mine.retrieve(first.id) == first
    mine.delete(first.id)
    for client, gone in ((theirs, second), (mine, first), (mine, mine.create(input="a", store=False))):
        with pytest.raises(openai.BadRequestError) as refusal:
            client.create(input="a", previous_response_id=gone.id)
        assert refusal.value.code == "previous_response_not_found"
    assert first.id not in agent.log


def test_a_stored_history_is_bounded_as_a_body_is(agent):
    heavy = {"role": "user", "content": "a", "id": "x" * (MAX_BODY_BYTES * 2 // 3)}
    previous = None
    for _ in range(2):
        previous = agent.client.responses.create(input=[heavy], previous_response_id=previous).id
    reply = agent.request(RESPONSES, {"input": "a", "previous_response_id": previous})
    assert (reply.status, reply.error["param"]) == (413, "previous_response_id")


def test_the_store_drops_the_least_recently_used_of_the_largest_tenant():
    store, entry = ResponseStore(4 * ENTRY_BYTES), StoredResponse(None, b"", b"", b"")
    store.put(1, "quiet", entry)
    for name in "abcdef":
        store.put(0, name, entry)
        store.get(0, "a")
    store.put(0, "huge", StoredResponse(None, bytes(4 * ENTRY_BYTES), b"", b""))
    assert [name for name in [*"abcdef", "huge"] if store.get(0, name)] == ["a", "e", "f"]
    assert store.get(1, "quiet")


def test_a_chain_stores_each_turn_once():
    store, previous = ResponseStore(2**30), None
    for turn in range(200):
        history = History(store, 0, previous, 2**20)
        read(ResponsesBody(input="a"), OPTIONS, 0, history, Toolbox())
        history.record({"id": (previous := f"{turn:03}"), "output": []})
    assert store.get(0, "199").size == store.get(0, "000").size
    assert len(History(store, 0, previous, 2**20).earlier_items()) == 200


def test_what_the_template_is_given():
    texts = [{"type": "input_text", "text": text} for text in "ab"]
    image = {"type": "input_image", "image_url": "data:,", "detail": "auto"}
    items = [
        {"role": "developer", "content": texts},
        {"role": "user", "content": [texts[0], image]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "encrypted_content": "x"},
        {"role": "assistant", "content": "Yes."},
        {"type": "additional_tools", "role": "developer", "tools": [WEATHER | {"strict": True}]},
    ]
    chat = read_body(input=items, instructions="Be kind.", text={"verbosity": "low"})
    parts = [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    assert chat.messages == [
        {"role": "system", "content": "Be kind.\n\nKeep your answers brief."},
        {"role": "developer", "content": "a\nb"},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm.", "tool_calls": []},
    ]
    assert chat.template["tools"][0]["function"] == {"name": "weather", "parameters": CITY, "strict": True}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": []}, "at least one message"),
        ({"input": 7}, "a string or a list"),
        ({"input": "x" * CONTEXT}, "too long"),
        ({"input": [{"role": "user"}]}, "input[0] needs content"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type must be one of"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0].type"),
        ({"input": [{"type": "function_call", "call_id": "a", "name": "f", "arguments": {}}]}, "a string"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0] needs name"),
        ({"tools": [WEATHER, WEATHER]}, "repeats"),
        ({"tool_choice": {"type": "web_search"}}, "one of function"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "nothing"}}}}, "nothing"),
        ({"text": {"format": {"type": "json_object"}}, "regex": "a"}, "only one"),
        ({"include": ["message.output_text.logprobs"]}, "/v1/chat/completions"),
        ({"background": True}, "stream"),
        ({"truncation": "auto"}, "old turns"),
        ({"n": 2}, "1"),
    ],
    ids=lambda value: json.dumps(value)[:40],
)
def test_refusals(agent, fields, words):
    reply = agent.request(RESPONSES, {"input": "a"} | fields | {"stream": True})
    assert (reply.status, reply.error["param"]) == (400, next(iter(fields)))
    assert words in reply.error["message"]
