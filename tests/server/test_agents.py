"""What Responses and Messages owe to agents alike: the prefix cache, the server's limits, and no silence."""

import select
import uuid
from itertools import pairwise

import pytest
from pydantic import ValidationError

from jumar.config.server import ServerOptions
from jumar.errors import RequestError
from jumar.frontend.chat.call_formats import CALL_FORMATS, PLAIN_LIST
from jumar.frontend.chat.messages import check_chat
from jumar.frontend.chat.template import ChatTemplate
from jumar.frontend.parsers.detection import tool_call_parser
from jumar.server.anthropic import reader as messages
from jumar.server.errors import ApiError
from jumar.server.responses import reader as responses
from jumar.server.responses.history import History
from jumar.server.responses.store import ResponseStore
from jumar.server.responses.tools import Toolbox
from tests.support.agent import (
    CITY,
    MAX_BODY_BYTES,
    MESSAGES,
    OTHER_KEY,
    QUEUE,
    RESPONSES,
    THOUGHT,
    script,
    streamed_message,
    streamed_response,
)
from tests.support.conversations import SAMPLES
from tests.support.server import HELLO, PATIENCE, eventually, reply_to

RULES = " ".join(f"Rule {number}: read before you write." for number in range(40))
GOOD = {RESPONSES: {"input": "Hello"}, MESSAGES: {"messages": HELLO}}
OPTIONS = ServerOptions()
either_route = pytest.mark.parametrize("path", GOOD)


def item(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


def block(text):
    return {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}


def responses_agent(history):
    function = {
        "type": "function",
        "name": "weather",
        "description": RULES,
        "strict": False,
        "parameters": CITY,
    }
    opening = [
        item("developer", RULES),
        item("developer", "Ask first."),
        item("user", "In /src."),
        item("user", "Go."),
    ]
    return {
        "input": [*opening, *history],
        "tools": [
            function,
            {
                "type": "namespace",
                "name": "team",
                "description": "Helpers.",
                "tools": [function | {"description": ""}],
            },
            {"type": "custom", "name": "apply_patch", "format": {"type": "text"}},
            {"type": "web_search"},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "stream": True,
        "prompt_cache_key": "session",
        "client_metadata": {"turn": uuid.uuid4().hex},
    }


def messages_agent(history):
    reminder = {"role": "system", "content": "Plan first." if history else [block("Plan first.")]}
    return {
        "system": [block(f"x-anthropic-billing-header: hash={uuid.uuid4().hex};"), block(RULES)],
        "messages": [{"role": "user", "content": "Go." if history else [block("Go.")]}, reminder, *history],
        "tools": [
            {"name": "weather", "description": RULES, "input_schema": CITY},
            {"name": "later", "input_schema": CITY, "defer_loading": True},
        ],
        "max_tokens": 32000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "someone"},
        "stream": True,
    }


def read(path, body):
    if path == MESSAGES:
        return messages.read(messages.MessagesBody.model_validate(body), OPTIONS, 0)
    checked = responses.ResponsesBody.model_validate(body)
    return responses.read(checked, OPTIONS, 0, History(ResponseStore(0), 0, None, 0), Toolbox())


def responses_turn(server, history):
    """Extends the history, and gives the prompt's tokens and the cached ones."""
    response = streamed_response(server.request(RESPONSES, responses_agent(history)))
    history += [own | {"encrypted_content": None} if "summary" in own else own for own in response["output"]]
    if call_id := history[-1].get("call_id"):
        history.append({"type": "function_call_output", "call_id": call_id, "output": "23"})
    else:
        history += [item("developer", "The history was compacted."), item("user", "Go on.")]
    return response["usage"]["input_tokens"], response["usage"]["input_tokens_details"]["cached_tokens"]


def messages_turn(server, history):
    message = streamed_message(server.request(f"{MESSAGES}?beta=true", messages_agent(history)))
    call_id = message["content"][-1].get("id")
    result = {"type": "tool_result", "tool_use_id": call_id, "content": "23"} if call_id else block("Go on.")
    history += [
        {"role": "assistant", "content": message["content"]},
        {"role": "user", "content": [result]},
        {"role": "system", "content": [block(f"{len(history)} messages so far.")]},
    ]
    cached = message["usage"]["cache_read_input_tokens"]
    return message["usage"]["input_tokens"] + cached, cached


@pytest.mark.parametrize("turn", [responses_turn, messages_turn])
def test_a_coding_agents_turns_come_from_the_cache(agent, turn):
    history, logged = [], len(agent.log)
    (first, _), (second, from_first), (third, from_second) = (turn(agent, history) for _ in range(3))
    assert 2 * len(RULES) < first < second < third
    assert from_first >= 0.98 * first and from_second >= 0.98 * second
    assert "unknown field" not in agent.log[logged:]


def prompts_of_a_tool_loop(template, path):
    """The prompts of a coding agent's first three turns, where the model thinks and calls a tool in each."""
    form, history = CALL_FORMATS.get(tool_call_parser(template), PLAIN_LIST), []
    for id_ in "abc":
        chat = read(path, (responses_agent if path == RESPONSES else messages_agent)(history))
        settings = chat.template
        yield template.write(
            check_chat(chat.messages, settings["tools"]), settings["chat_template_kwargs"], form
        )
        if path == RESPONSES:
            history += [
                {"type": "reasoning", "content": [{"type": "reasoning_text", "text": THOUGHT}]},
                {"type": "function_call", "call_id": id_, "name": "weather", "arguments": '{"city": "Bern"}'},
                {"type": "function_call_output", "call_id": id_, "output": "23"},
            ]
        else:
            call = {"type": "tool_use", "id": id_, "name": "weather", "input": {"city": "Bern"}}
            history += [
                {"role": "assistant", "content": [{"type": "thinking", "thinking": THOUGHT}, call]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id_, "content": "23"}]},
                {"role": "system", "content": f"{len(history)} messages so far."},
            ]


@pytest.mark.heavy
@pytest.mark.skipif(not SAMPLES.exists(), reason="needs the published templates")
def test_published_templates_keep_a_coding_agents_prefix():
    moving = set()
    for file in SAMPLES.glob("*.jinja"):
        if file.stem == "MiroThinker":  # which fails on any turn of an assistant
            continue
        template = ChatTemplate(file.read_text(), {"bos_token": "<s>", "eos_token": "</s>"})
        for path in GOOD:
            for earlier, later in pairwise(prompts_of_a_tool_loop(template, path)):
                if not later.startswith(earlier[: int(0.98 * len(earlier))]):
                    moving.add((file.stem, path))
    assert moving == {
        ("Mistral-Small-3.2-24B-Instruct-2506", MESSAGES),
        ("mistralai-Mistral-Nemo-Instruct-2407", MESSAGES),
        *(("CohereForAI-c4ai-command-r-plus-tool_use", path) for path in GOOD),
    }


def damaged(value):
    """Copies with one value, at any depth, replaced by one of each type."""
    yield from (None, True, 7, "a", [], [7], {}, {"type": []})
    places = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for place in places:
        for own in damaged(value[place]):
            changed = value.copy()
            changed[place] = own
            yield changed


@pytest.mark.parametrize("turn", [responses_turn, messages_turn])
def test_a_wrong_value_anywhere_is_read_or_refused(agent, turn):
    turn(agent, history := [])
    refused = 0
    for body in damaged((responses_agent if turn is responses_turn else messages_agent)(history)):
        try:
            read(RESPONSES if turn is responses_turn else MESSAGES, body)
        except (RequestError, ApiError, ValidationError):
            refused += 1
    assert refused > 200


@either_route
def test_keys_share_no_prefix(agent, path):
    def cached(key, **fields):
        headers = {"Content-Type": "application/json", "X-Api-Key": key}
        usage = agent.request(path, GOOD[path] | {name: text} | fields, headers).json()["usage"]
        return usage.get("cache_read_input_tokens") or usage.get("input_tokens_details", {}).get(
            "cached_tokens", 0
        )

    name, text = "instructions" if path == RESPONSES else "system", f"{path} {RULES}"
    assert [cached(agent.key), cached(OTHER_KEY), cached(agent.key, cache_salt="a")] == [0, 0, 0]
    assert cached(agent.key) > 0 and cached(OTHER_KEY) > 0


@either_route
def test_the_limits_hold_and_clients_that_leave_are_aborted(agent, path):
    def aborted():
        return agent.metric("vllm:request_success_total", finished_reason="abort")

    assert agent.request(path, GOOD[path] | {"user": "x" * MAX_BODY_BYTES}).status == 413
    before, body = aborted(), GOOD[path] | script("endless")
    with agent.engine_frozen():
        connections = [agent.send(path, body | {"stream": True}) for _ in range(QUEUE - 1)]
        streams = [connection.getresponse() for connection in connections]
        rivals = [agent.send(path, body) for _ in range(2)]
        (answered,), _, _ = select.select([rival.sock for rival in rivals], [], [], PATIENCE)
        full = reply_to(next(rival for rival in rivals if rival.sock is answered))
        assert (full.status, full.json()["error"]["type"]) == (429, "rate_limit_error")
        for own in (*streams, *connections, *rivals):
            own.close()
        eventually(lambda: agent.log.count(f"POST {path} 499") == QUEUE)
    assert aborted() == before + QUEUE
    assert agent.metric("http_requests_total", handler=path, status="499") == QUEUE


@either_route
def test_a_stream_is_not_silent_while_the_engine_is(agent, path):
    with agent.engine_frozen():
        connection = agent.send(path, GOOD[path] | {"stream": True})
        response = connection.getresponse()
        names = [response.readline() for _ in range(12)][::3]
    assert names[-1] == (b"event: ping\n" if path == MESSAGES else b"event: response.in_progress\n")
    assert b"One moment." in response.read()
    connection.close()
