"""/v1/messages, against a model that follows a script."""

import json

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message

from jumar.config.server import ServerOptions
from jumar.server.anthropic.reader import MessagesBody, read
from tests.support.agent import (
    CITY,
    CONTEXT,
    KEY,
    MESSAGES,
    REMARK,
    REPORT,
    THOUGHT,
    script,
    streamed_message,
)
from tests.support.server import HELLO

WEATHER = {"name": "weather", "input_schema": CITY}
CLOCK = {"name": "clock", "input_schema": {"type": "object", "properties": {}}}


@pytest.fixture(scope="module")
def client(agent):
    with anthropic.Anthropic(base_url=agent.url, api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, agent):
    def ask(messages=HELLO, **fields):
        body = {"messages": messages, "max_tokens": 32000, "stream": request.param == "streamed", **fields}
        reply = agent.request(f"{MESSAGES}?beta=true", body)
        message = streamed_message(reply) if body["stream"] else reply.json()
        Message.model_validate(message, strict=True)
        return message

    return ask


def summary(message):
    return [block.get("input", block.get("text", block.get("thinking"))) for block in message["content"]]


def read_body(messages=HELLO, **fields):
    return read(MessagesBody(messages=messages, **fields), ServerOptions(), 0)


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def test_a_tool_loop_through_the_sdk(agent, client):
    def streamed(**fields):
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    for create in (client.messages.create, streamed):
        fields = {"model": agent.model, "tools": [WEATHER], "system": "Be kind."}
        first = create(messages=HELLO, max_tokens=1024, **fields)
        thinking, text, call = first.content
        assert (thinking.thinking, text.text, first.stop_reason) == (THOUGHT, REMARK, "tool_use")
        assert (call.name, call.input, first.usage.output_tokens) == ("weather", {"city": "Zürich"}, 14)
        result = user({"type": "tool_result", "tool_use_id": call.id, "content": "23"})
        messages = [*HELLO, {"role": "assistant", "content": first.content}, result]
        second = create(messages=messages, max_tokens=1024, **fields)
        assert (second.content[0].text, second.stop_reason) == (REPORT, "end_turn")
        counted = client.messages.count_tokens(messages=messages, **fields).input_tokens
        assert second.usage.cache_read_input_tokens == counted - second.usage.input_tokens > 0


def test_the_sdks_tool_runner_goes_on_without_a_thread(agent, client):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """The weather in a city."""
        return "23"

    runner = client.beta.messages.tool_runner(
        model=agent.model, max_tokens=99, tools=[weather], messages=HELLO
    )
    assert runner.until_done().content[0].text == REPORT


def test_thinking_is_shown_omitted_or_off(ask):
    shown = ask(thinking={"type": "enabled", "budget_tokens": 1024}, tools=[WEATHER])
    omitted = ask(thinking={"type": "adaptive", "display": "omitted"}, tools=[WEATHER])
    assert (summary(shown)[0], summary(omitted)[0]) == (THOUGHT, "")
    for message in (shown, omitted):
        (turn,) = read_body([{"role": "assistant", "content": message["content"]}]).messages
        assert turn["reasoning_content"] == THOUGHT
    off = ask(thinking={"type": "disabled"}, tools=[WEATHER])
    assert [block["type"] for block in off["content"]] == ["text", "tool_use"]


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"tool_choice": {"type": "none"}}, []),
        ({"tool_choice": {"type": "tool", "name": "clock"}}, ["clock"]),
        ({"tool_choice": {"type": "any", "disable_parallel_tool_use": True}, "tools": [CLOCK]}, ["clock"]),
        (script("busy"), ["apply_patch", "team__spawn"]),
        (
            script("busy") | {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
            ["apply_patch"],
        ),
    ],
)
def test_the_choice_of_tools(ask, fields, names):
    message = ask(
        **{"tools": [WEATHER, CLOCK, {"type": "web_search_20250305", "name": "web_search"}]} | fields
    )
    assert [block["name"] for block in message["content"] if "name" in block] == names
    assert message["stop_reason"] == ("tool_use" if names else "end_turn")


def test_arguments_that_are_no_json_still_make_an_object(ask):
    assert summary(ask(tools=[WEATHER], **script("broken"))) == [{"INVALID_JSON": '{"city": Paris}'}]
    cut = ask(tools=[WEATHER], max_tokens=11)
    assert (summary(cut)[-1], cut["stop_reason"]) == ({"INVALID_JSON": '{"city": "Zü'}, "max_tokens")


def test_stop_sequences_and_the_end_of_the_context(ask):
    stopped = ask(stop_sequences=["degrees"], **script("informed"))
    assert (summary(stopped), stopped["stop_reason"]) == (["It is 23 "], "stop_sequence")
    assert stopped["stop_sequence"] == "degrees"
    full = ask([{"role": "user", "content": "x" * (CONTEXT - 20)}], **script("endless"))
    assert (full["stop_reason"], sum(full["usage"].values())) == ("model_context_window_exceeded", CONTEXT)


def test_a_prefilled_answer_is_continued(ask):
    assert summary(ask([*HELLO, {"role": "assistant", "content": "<|informed|>"}])) == [REPORT]


def test_an_answer_with_a_schema(ask):
    form = {"type": "json_schema", "schema": {"const": {"name": "mild"}}}
    thought, text = summary(ask(output_config={"format": form}))
    assert (thought, json.loads(text)) == (THOUGHT, {"name": "mild"})


def test_counting_goes_beyond_the_context(agent, client):
    messages = [{"role": "user", "content": "x" * 2 * CONTEXT}]
    assert client.messages.count_tokens(model=agent.model, messages=messages).input_tokens > 2 * CONTEXT


def test_a_failure_in_mid_stream(agent, client):
    body = {"model": agent.model, "messages": HELLO, "max_tokens": 9, "stream": True}
    assert (
        streamed_message(agent.request(MESSAGES, body | script("poisoned")))["error"]["type"] == "api_error"
    )
    with pytest.raises(anthropic.APIStatusError, match="not finite"):
        list(client.messages.create(**body, extra_body=script("poisoned")))


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"X-Api-Key": KEY, "Authorization": "Bearer another's"}, 200),
        ({"X-Api-Key": "another's", "Authorization": f"Bearer {KEY}"}, 200),
        ({"X-Api-Key": "wrong"}, 401),
        ({"X-Api-Key": "", "Authorization": f"Basic {KEY}"}, 401),
    ],
)
def test_the_key_in_either_header(agent, headers, status):
    reply = agent.request(MESSAGES, {"messages": HELLO}, {"Content-Type": "application/json"} | headers)
    assert reply.status == status
    assert status == 200 or ErrorResponse(**reply.json()).error.type == "authentication_error"


def test_what_the_template_is_given():
    text = {"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "b"}}
    found = {"type": "search_result", "title": "Page", "source": "here", "content": [text]}
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": CLOCK}},
    ]
    messages = [
        user(document, found),
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, text]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
        user(image, {"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": [text]}),
        {"role": "system", "content": [text, *changes]},
    ]
    chat = read_body(messages, system="x-anthropic-billing-header: 1\nBe kind.", tools=[WEATHER])
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {}}}
    assert chat.messages == [
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": "Notes\nb\nPage\nhere\na"},
        {"role": "assistant", "content": "a", "reasoning_content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Error:\na"},
        user({"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}),
        {"role": "system", "content": "a"},
    ]
    assert [tool["function"]["name"] for tool in chat.template["tools"]] == ["clock"]


@pytest.mark.parametrize(
    ("path", "fields", "status", "words"),
    [
        ("", {"messages": []}, 400, "at least one"),
        ("", {"messages": [{"role": "tool", "content": "a"}]}, 400, "messages[0].role must be one of"),
        ("", {"messages": [user({"type": "tool_use"})]}, 400, "messages[0].content[0].type"),
        ("", {"messages": [user({"type": "document", "source": {"type": "base64"}})]}, 400, "source.type"),
        ("", {"messages": [{"role": "user", "content": "x" * CONTEXT}]}, 400, "prompt is too long"),
        ("", {"tools": [{"type": "function", "function": {}}]}, 400, "input_schema"),
        ("", {"tool_choice": {"type": "tool", "name": "f"}, "tools": [CLOCK]}, 400, "not in tools"),
        ("", {"stop_sequences": [1]}, 400, "stop_sequences"),
        ("", {"max_tokens": "many"}, 400, "max_tokens"),
        ("", {"mcp_servers": [{}]}, 400, "runs no tools"),
        ("", {"context_management": {"edits": [{"type": "compact_20260112"}]}}, 400, "old turns"),
        ("", {"model": "other"}, 404, "does not exist"),
        ("/count_tokens", {"system": 7}, 400, "system must be a string or a list"),
        ("/batches", {}, 404, "no route"),
    ],
    ids=lambda value: json.dumps(value)[:30],
)
def test_refusals(agent, path, fields, status, words):
    reply = agent.request(MESSAGES + path, {"messages": HELLO} | fields)
    refusal = ErrorResponse(**reply.json())
    assert (reply.status, refusal.request_id) == (status, reply.headers["X-Request-Id"])
    assert words in refusal.error.message
