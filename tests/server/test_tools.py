"""Tools and reasoning through the openai client, against a model that follows a script."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from jumar import LLM, RequestError, SamplingParams
from tests.support.caller import CITIES, REMARK, REPORT, SCRIPTS, STRICT_TOOLS, THOUGHT, TOOLS, save_caller
from tests.support.server import HELLO, Server

WEATHER = [("weather", {"city": city}) for city in CITIES]
CLOCK = {"type": "function", "function": {"name": "clock"}}
PARSERS = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


class Verdict(BaseModel):
    name: Literal["mild", "harsh"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("caller"))


@pytest.fixture(scope="module")
def caller(folder):
    with Server(folder, *PARSERS) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(params=["whole", "streamed"])
def ask(request, caller):
    def ask(messages=HELLO, extra=None, **fields):
        fields = {
            "model": caller.model,
            "messages": messages,
            "extra_body": extra,
            "max_tokens": 400,
        } | fields
        if request.param == "whole":
            return caller.client.chat.completions.create(**fields)
        with caller.client.chat.completions.stream(**fields) as stream:
            done = [event for event in stream if event.type == "tool_calls.function.arguments.done"]
            completion = stream.current_completion_snapshot
        assert len(done) == sum(len(choice.message.tool_calls or ()) for choice in completion.choices)
        return completion

    return ask


def calls_of(choice):
    return [
        (call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()
    ]


def test_a_round_trip(caller, ask):
    (choice,) = ask(tools=TOOLS).choices
    message = choice.message
    assert (message.reasoning, message.reasoning_content, message.content) == (THOUGHT, THOUGHT, REMARK)
    assert (calls_of(choice), choice.finish_reason) == (WEATHER, "tool_calls")
    assert len({call.id for call in message.tool_calls}) == 2

    results = [{"role": "tool", "tool_call_id": call.id, "content": "18 °C"} for call in message.tool_calls]
    conversation = [*HELLO, message, *results]
    (choice,) = ask(conversation, tools=TOOLS).choices
    assert (choice.message.content, calls_of(choice), choice.finish_reason) == (REPORT, [], "stop")

    shown = caller.chat([*HELLO, message.to_dict(), *results], tools=TOOLS, return_token_ids=True)
    assert caller.request("/detokenize", {"tokens": shown.prompt_token_ids}).json()["prompt"] == (
        f"weather clock[user]|Hello[assistant]{THOUGHT}|{REMARK}|weather(Paris)|weather(Zürich)"
        "[tool]|18 °C[tool]|18 °C<|informed|>"
    )


@pytest.mark.parametrize(
    ("extra", "reasoning"),
    [
        (NO_THINKING, None),
        ({"chat_template_kwargs": {"opens_thinking": True}}, THOUGHT),
        ({"include_reasoning": False}, None),
    ],
)
def test_ways_of_thinking(ask, extra, reasoning):
    (choice,) = ask(tools=TOOLS, extra=extra).choices
    assert getattr(choice.message, "reasoning", None) == reasoning
    assert (choice.message.content.strip(), calls_of(choice)) == (REMARK, WEATHER)


def test_each_choice_has_its_calls_and_the_logprobs_of_all_its_tokens(ask):
    completion = ask(tools=TOOLS, n=3, logprobs=True)
    assert [calls_of(choice) for choice in completion.choices] == [WEATHER] * 3
    for choice in completion.choices:
        tokens = [entry.token for entry in choice.logprobs.content]
        assert (len(tokens), tokens[0], tokens[-1]) == (14, "<think>", "<|im_end|>")


def test_one_call_or_none(ask):
    assert calls_of(ask(tools=TOOLS, parallel_tool_calls=False).choices[0]) == WEATHER[:1]
    (choice,) = ask(tools=TOOLS, tool_choice="none").choices
    assert (calls_of(choice), choice.finish_reason) == ([], "stop")
    assert '"Paris"' in choice.message.content


def test_a_call_that_is_cut_short(caller):
    (choice,) = caller.chat(tools=TOOLS, max_tokens=9).choices
    assert (choice.message.tool_calls[0].function.arguments, choice.finish_reason) == (
        '{"city": "Pa',
        "length",
    )
    (choice,) = caller.chat(tools=TOOLS, max_tokens=2).choices
    assert (choice.message.reasoning, choice.message.content) == ("Two cities, ", None)


@pytest.mark.parametrize("extra", [{}, NO_THINKING], ids=["thinking", "not thinking"])
def test_a_forced_call_follows_the_thinking(ask, extra):
    for choice in ask(tools=TOOLS, tool_choice=CLOCK, n=4, seed=1, extra=extra).choices:
        assert calls_of(choice) in ([("clock", {"zone": "UTC"})], [("clock", {"zone": "CET"})])
        assert getattr(choice.message, "reasoning", None) == (None if extra else THOUGHT)
        assert (choice.message.content or None, choice.finish_reason) == (None, "stop")
    only_clock = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}
    for tool_choice, expected in [("required", "weather"), (only_clock, "clock")]:
        choices = ask(tools=TOOLS, tool_choice=tool_choice, n=4, seed=1, extra=extra).choices
        assert {choice.finish_reason for choice in choices} == {"tool_calls"}
        assert {calls_of(choice)[0][0] for choice in choices} == {expected}


def test_strict_tools_bind_the_calls_and_not_the_rest(ask):
    """Left alone, the model would ask for the weather."""
    for choice in ask(tools=STRICT_TOOLS[1:], n=4, seed=1).choices:
        assert (choice.message.reasoning, choice.message.content) == (THOUGHT, REMARK)
        assert choice.finish_reason == "tool_calls"
        assert all(
            call in [("clock", {"zone": "UTC"}), ("clock", {"zone": "CET"})] for call in calls_of(choice)
        )
    (choice,) = ask([{"role": "tool", "content": "18 °C"}], tools=STRICT_TOOLS).choices
    assert (choice.message.content, choice.finish_reason) == (REPORT, "stop")


def test_a_schema_binds_the_answer_and_not_the_thinking(caller):
    parse = caller.client.chat.completions.parse
    message = parse(model=caller.model, messages=HELLO, response_format=Verdict, seed=1).choices[0].message
    assert message.reasoning == THOUGHT
    assert isinstance(message.parsed, Verdict)


def test_a_schema_binds_a_model_that_does_not_think(caller):
    informed = [{"role": "tool", "content": "18 °C"}]
    parse = caller.client.chat.completions.parse
    for choice in parse(model=caller.model, messages=informed, response_format=Verdict, n=4, seed=1).choices:
        assert isinstance(choice.message.parsed, Verdict)


def test_a_schema_leaves_room_for_calls(caller):
    fields = {"response_format": Verdict, "tools": STRICT_TOOLS, "n": 16, "seed": 1}
    choices = caller.client.chat.completions.parse(model=caller.model, messages=HELLO, **fields).choices
    kinds = {(bool(choice.message.tool_calls), choice.message.parsed is not None) for choice in choices}
    assert kinds == {(True, False), (False, True)}


@pytest.mark.heavy
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_thinking_calls_a_schema_and_speculation_together(folder, caller, method):
    def replies(server, **fields):
        """Whole and streamed. The script is in the prompt, where n-gram lookup finds it."""
        fields |= {
            "model": server.model,
            "messages": [{"role": "user", "content": script}],
            "n": 8,
            "seed": 1,
        }
        whole = server.client.chat.completions.parse(**fields)
        with server.client.chat.completions.stream(**fields) as stream:
            streamed = stream.get_final_completion()
        first, second = (
            [(c.message.reasoning, c.message.parsed, calls_of(c), c.finish_reason) for c in reply.choices]
            for reply in (whole, streamed)
        )
        assert first == second
        return first

    script = "".join(SCRIPTS[0])
    source = {"prompt_lookup_min": 1} if method == "ngram" else {"model": str(folder)}
    config = json.dumps({"method": method, "num_speculative_tokens": 4, **source})
    with Server(folder, *PARSERS, "--speculative-config", config) as speculating:
        either = {"tools": STRICT_TOOLS, "response_format": Verdict}
        expected = replies(caller, **either)
        assert {thought for thought, *_ in expected} == {THOUGHT}
        assert {(bool(calls), bool(parsed)) for _, parsed, calls, _ in expected} == {
            (True, False),
            (False, True),
        }
        assert replies(speculating, **either) == expected
        for choice in ("auto", "required"):
            fields = {"tools": STRICT_TOOLS, "tool_choice": choice}
            assert replies(speculating, **fields) == replies(caller, **fields)
        accepted = speculating.metric("vllm:spec_decode_num_accepted_tokens_total")
        assert 0 < accepted < speculating.metric("vllm:spec_decode_num_draft_tokens_total")
        assert speculating.request("/v1/graphs").json()["steps"]["eager"] == 0


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice", '"required"'),
        (
            {"tools": TOOLS, "tool_choice": {"function": {"name": "clocks"}}},
            "tool_choice",
            "did you mean clock",
        ),
        ({"tool_choice": "required"}, "tool_choice", "needs tools"),
        ({"tools": TOOLS, "structured_outputs": {"regex": "a"}}, "tool_choice", "only a JSON constraint"),
        ({"tools": TOOLS * 2}, "tools", "repeats the name"),
        ({"tools": [CLOCK] * 1025}, "tools", "at most 1024"),
        ({"tools": [{"function": {"name": ""}}]}, "tools", "tools[0] must be"),
        ({"tools": [{"function": {"name": "f", "parameters": {"type": "array"}}}]}, "tools", '"object"'),
        (
            {
                "tools": [{"function": {"name": "f", "parameters": {"$ref": "#/lost"}}}],
                "tool_choice": "required",
            },
            "tools",
            "lost",
        ),
        ({"tools": [{"function": {"name": "f", "parameters": {"not": {}}, "strict": True}}]}, "tools", "not"),
    ],
)
def test_refusals(caller, fields, param, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        caller.chat(**fields)
    assert refusal.value.param == param
    assert words in refusal.value.body["message"]


def test_a_server_without_a_parser_enforces_calls_but_leaves_none_to_the_model(server):
    with pytest.raises(openai.BadRequestError, match="tool_call_parser"):
        server.chat(tools=TOOLS)
    (choice,) = server.chat(tools=TOOLS, tool_choice=CLOCK, seed=1).choices
    assert [name for name, _ in calls_of(choice)] == ["clock"]


def test_offline_the_text_stays_whole_beside_the_servers_message(folder, caller):
    params = SamplingParams(max_tokens=200, seed=1)
    with LLM(folder, tool_call_parser="hermes", reasoning_parser="qwen3") as llm:
        for choice in ("auto", "required"):
            (answer,) = llm.chat(HELLO, params, False, tools=TOOLS, tool_choice=choice)[0].outputs
            served = caller.chat(tools=TOOLS, tool_choice=choice, seed=1).choices[0].message.to_dict()
            for ours, theirs in zip(answer.message["tool_calls"], served["tool_calls"], strict=True):
                theirs["id"] = ours["id"]
            assert answer.message == served
            assert answer.text.startswith(f"<think>\n{THOUGHT}\n</think>")

        (output,) = llm.chat([*HELLO, answer.message, {"role": "tool", "content": "18 °C"}], params, False)
        assert output.outputs[0].message == {"role": "assistant", "content": REPORT}

        bound = SamplingParams(max_tokens=200, structured_outputs={"choice": ["yes"]})
        outputs = llm.generate(["<|asked|>", "<think>", "<think></think>"], bound, use_tqdm=False)
        assert [output.outputs[0].text for output in outputs] == [f"\n{THOUGHT}\nyes"] * 2 + ["yes"]
        with pytest.raises(RequestError, match="needs after_token"):
            SamplingParams(structured_outputs={"regex": "a", "opening_token": 1})
