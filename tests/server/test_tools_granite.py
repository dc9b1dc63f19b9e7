"""A model that was trained to call tools, through the openai client."""

import json

import pytest

from tests.support.server import Server

pytestmark = pytest.mark.heavy

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


@pytest.fixture(scope="module")
def granite():
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "granite", "--max-model-len", 1024]
    with Server("ibm-granite/granite-3.1-1b-a400m-instruct", *flags) as server:
        yield server


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_round_trip(granite, tool_choice):
    completions = granite.client.chat.completions
    fields = {"model": granite.model, "tools": TOOLS, "temperature": 0, "max_tokens": 60}
    (whole,) = completions.create(messages=QUESTION, tool_choice=tool_choice, **fields).choices
    with completions.stream(messages=QUESTION, tool_choice=tool_choice, **fields) as stream:
        (streamed,) = stream.get_final_completion().choices
    for choice in (whole, streamed):
        assert choice.finish_reason == "tool_calls", choice
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})

    result = {"role": "tool", "tool_call_id": call.id, "content": '{"city": "Paris", "celsius": 23}'}
    (answer,) = completions.create(messages=[*QUESTION, streamed.message, result], **fields).choices
    assert "23" in answer.message.content, answer
