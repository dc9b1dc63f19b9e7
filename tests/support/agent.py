"""A scripted model for Responses and Messages, and readers of their streams that check each event's type and order."""

import json
import math

from anthropic.types import ErrorResponse, RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter
from safetensors.torch import load_file, save_file

from tests.support.caller import MARKERS, save_caller
from tests.support.server import Server, strict_json

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
KEY, OTHER_KEY = "first-key", "second-key"
CONTEXT, MAX_BODY_BYTES, QUEUE = 8192, 100_000, 4

THOUGHT, REMARK, REPORT = "One city, one call.", "One moment.", "It is 23 degrees."
PATCH = '*** Begin Patch\n+print("é")\n*** End Patch'
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def _call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


_END = "<|im_end|>"
# The last token of the prompt chooses the script. A grammar forces all up to the quote, so that is a token of its own.
_SCRIPTS = {
    "<|asked|>": [
        *("<think>", "\nOne city, ", "one call.\n", "</think>", "\n\nOne moment.\n", "<tool_call>"),
        *(
            '\n{"name": "wea',
            'ther", "arguments": {"ci',
            'ty": ',
            '"',
            "Zü",
            'rich"}}\n',
            "</tool_call>",
            _END,
        ),
    ],
    "<|informed|>": ["It is 23", " degrees.", _END],
    "<|busy|>": [
        _call("apply_patch", json.dumps({"input": PATCH})),
        "\nAnd then:\n",
        _call("team__spawn", '{"count": 2}'),
        _END,
    ],
    "<|broken|>": [_call("weather", '{"city": Paris}'), _END],
    "<|endless|>": ["on and ", "on and "],
    "<|poisoned|>": ["So far", " so good", "<|nan|>", _END],
}
# As strict about roles as Qwen3.5's.
_TEMPLATE = r"""{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}
{%- set state = namespace(cue='<|asked|>') %}
{%- for m in messages %}
{%- if m.role == 'developer' or m.role == 'system' and not loop.first %}{{ raise_exception('role') }}{% endif %}
{%- if m.role == 'assistant' %}{{ state.cue }}{% set state.cue = '<|asked|>' %}
{%- if m.reasoning_content %}{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}{% endif %}{{ m.content + '' }}
{%- for call in m.tool_calls %}{{ '\n<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}{% endfor %}
{%- else %}{{ '<|im_start|>' + m.role + ' ' + m.content }}{% endif %}<|im_end|>
{%- if m.role == 'tool' %}{% set state.cue = '<|informed|>' %}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ script or state.cue }}
{%- if enable_thinking is false and state.cue == '<|asked|>' %}<think></think>{% endif %}{% endif %}"""
# Heartbeats come so often that any test may meet one between two events.
_HASTY = "import sys, jumar.cli.main as c, jumar.server.answers as a; a.HEARTBEAT_SECONDS = 0.02; sys.exit(c.main())"


def save_agent(folder):
    scripts = [[cue, *script] for cue, script in _SCRIPTS.items()]
    markers = list(dict.fromkeys([*MARKERS, *_SCRIPTS, "<|nan|>"]))
    save_caller(folder, scripts, _TEMPLATE, markers, vocab_size=320, max_position_embeddings=CONTEXT)
    weights = load_file(folder / "model.safetensors")
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    weights["model.embed_tokens.weight"][vocabulary["<|nan|>"]] = math.nan
    save_file(weights, folder / "model.safetensors")
    return folder


def agent_server(folder):
    flags = "--api-key", KEY, OTHER_KEY, "--max-body-bytes", MAX_BODY_BYTES, "--max-num-queued-reqs", QUEUE
    return Server(folder, *flags, key=KEY, program=("-c", _HASTY))


def script(name):
    """The request's fields that choose another script than the tool loop."""
    return {"chat_template_kwargs": {"script": f"<|{name}|>"}}


def named_events(reply):
    assert (reply.status, reply.headers.get_content_type()) == (200, "text/event-stream"), reply.content
    events = []
    for text in reply.content.decode().removesuffix("\n\n").split("\n\n"):
        name, data = text.split("\n")
        events.append(strict_json(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


_RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)
_MESSAGE_EVENT = TypeAdapter(RawMessageStreamEvent | ErrorResponse)


def streamed_response(reply):
    """The last event's response, once it is seen to be what the events before it add up to."""
    events, items, text = named_events(reply), [], None
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    for event in events:
        _RESPONSE_EVENT.validate_python(event, strict=True)
        if event["type"] == "response.output_item.added":
            assert (text, event["output_index"]) == (None, len(items))
            opened, text = event["item"], ""
        elif event["type"] == "response.output_item.done":
            items.append(item := event["item"])
            assert all(item.get(name) == opened.get(name) for name in ("id", "call_id", "name", "namespace"))
            assert text == (
                item["content"][0]["text"] if "content" in item else item.get("arguments") or item["input"]
            )
            text = None
        elif "item_id" in event:
            assert (event["item_id"], event["output_index"]) == (opened["id"], len(items))
            text += event.get("delta", "")
            assert all(event.get(name, text) == text for name in ("text", "arguments", "input"))
    response = events[-1]["response"]
    assert (events[-1]["type"], response["output"]) == (f"response.{response['status']}", items)
    return response


def streamed_message(reply):
    """The message that the events add up to, or the error that ends them."""
    events = [event for event in named_events(reply) if event["type"] != "ping"]
    for event in events:
        _MESSAGE_EVENT.validate_python(event, strict=True)
    if events[-1]["type"] == "error":
        return events[-1]
    start, *middle, end, stop = events
    assert [event["type"] for event in (start, end, stop)] == [
        "message_start",
        "message_delta",
        "message_stop",
    ]
    assert start["message"]["usage"] == end["usage"] | {"output_tokens": 0}
    blocks, block = [], None
    for event in middle:
        assert (event["index"], block is None) == (len(blocks), event["type"] == "content_block_start")
        if block is None:
            block = event["content_block"]
        elif event["type"] == "content_block_stop":
            blocks.append(block | {"input": json.loads(block["partial_json"])} if "input" in block else block)
            blocks[-1].pop("partial_json", None)
            block = None
        else:
            block |= {
                name: block.get(name, "") + own for name, own in event["delta"].items() if name != "type"
            }
    assert block is None
    return start["message"] | end["delta"] | {"content": blocks, "usage": end["usage"]}
