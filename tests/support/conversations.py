"""Conversations of the shapes that clients send. Each CAPITAL_WORD in one must reach the model."""

import json
import re
from pathlib import Path

from jumar.frontend.chat.messages import check_chat

SAMPLES = Path(__file__).parents[3] / "shared" / "samples" / "templates"
"""Published chat templates, where that folder exists."""


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts, kind="text", key="text"):
    return [{"type": kind, key: text} for text in texts]


def call(number, arguments=None):
    arguments = json.dumps({"city": f"CITY_{number}"}) if arguments is None else arguments
    function = {"name": "get_weather", "arguments": arguments}
    return {"id": f"call_{number:024x}", "type": "function", "function": function}


def calls(*made, content=None):
    return says("assistant", content, tool_calls=list(made))


def result(number, content=None):
    return says("tool", content or f"RESULT_{number}", tool_call_id=call(number)["id"])


def words(*values):
    return re.findall(r"[A-Z]+_[A-Z0-9]+", json.dumps(values))


CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
WEATHER = {"name": "get_weather", "description": "TOOL_PURPOSE", "parameters": CITY | {"required": ["city"]}}
TOOLS = [{"type": "function", "function": WEATHER}]
SYSTEM, DEVELOPER = says("system", "SYSTEM_1"), says("developer", "DEVELOPER_1")
ASK, ANSWER, AGAIN = says("user", "USER_1"), says("assistant", "ANSWER_1"), says("user", "USER_2")
TRIP = [ASK, calls(call(1)), result(1)]

ORDINARY = {
    "one turn": ([ASK], None),
    "system": ([SYSTEM, ASK], None),
    "three turns": ([SYSTEM, ASK, ANSWER, AGAIN], None),
    "tools": ([SYSTEM, ASK], TOOLS),
    "round trip": (TRIP, TOOLS),
    "round trip and on": ([SYSTEM, *TRIP, ANSWER, AGAIN], TOOLS),
}
SHAPES = ORDINARY | {
    "developer": ([DEVELOPER, ASK], None),
    "system and developer": ([SYSTEM, DEVELOPER, ASK], TOOLS),
    "two developers, two users": ([DEVELOPER, says("developer", "SYSTEM_0"), ASK, AGAIN], TOOLS),
    "two systems": ([SYSTEM, says("system", "SYSTEM_2"), ASK], None),
    "late system": ([SYSTEM, ASK, ANSWER, says("system", "SYSTEM_2"), AGAIN], None),
    "late developer": ([ASK, ANSWER, DEVELOPER, AGAIN], None),
    "last system": ([SYSTEM, ASK, says("system", "SYSTEM_2")], TOOLS),
    "system after a result": ([*TRIP, SYSTEM], TOOLS),
    "only system": ([SYSTEM], None),
    "two users": ([ASK, AGAIN], None),
    "two assistants": ([ASK, ANSWER, says("assistant", "ANSWER_2"), AGAIN], None),
    "greeting": ([SYSTEM, ANSWER, ASK], None),
    "no calls": ([ASK, ANSWER | {"tool_calls": []}, AGAIN], []),
    "system and round trip": ([SYSTEM, *TRIP], TOOLS),
    "round trip without tools": ([*TRIP, ANSWER, AGAIN], None),
    "text beside a call": ([SYSTEM, ASK, calls(call(1), content="ANSWER_0"), result(1)], TOOLS),
    "text beside an old call": ([ASK, calls(call(1), content="ANSWER_0"), result(1), ANSWER, AGAIN], TOOLS),
    "parallel calls": ([ASK, calls(call(1), call(2)), result(1), result(2)], TOOLS),
    "two rounds": ([*TRIP, calls(call(2)), result(2)], TOOLS),
    "user after a result": ([*TRIP, AGAIN], TOOLS),
    "unanswered call": ([ASK, calls(call(1)), AGAIN], TOOLS),
    "result of no call": ([ASK, ANSWER, result(1)], TOOLS),
    "arguments cut short": ([ASK, calls(call(1, '{"city": "CITY_1')), result(1)], TOOLS),
    "null arguments": ([ASK, calls(call(1, "null")), result(1)], TOOLS),
    "a list of arguments": ([ASK, calls(call(1, '["CITY_1"]')), result(1)], TOOLS),
    "text parts": (
        [
            says("system", parts("SYSTEM_1", "SYSTEM_0")),
            says("user", parts("USER_1", "USER_2")),
            calls(call(1)),
            result(1, parts("RESULT_1", "RESULT_2")),
            says("assistant", parts("ANSWER_1", "ANSWER_2")),
            says("user", parts("USER_3")),
        ],
        TOOLS,
    ),
    "other parts": (
        [
            says("user", parts("USER_1", kind="input_text")),
            says(
                "assistant",
                parts("hm", kind="thinking", key="thinking") + parts("ANSWER_1", kind="output_text"),
            ),
            AGAIN,
            says("assistant", parts("ANSWER_2", kind="refusal", key="refusal")),
            says("user", "USER_3"),
        ],
        None,
    ),
    "reasoning": ([ASK, calls(call(1), content="ANSWER_0") | {"reasoning": "hm"}, result(1)], TOOLS),
    "only a name": ([ASK], [{"type": "function", "function": {"name": "TOOL_NAME"}}]),
    "bare function": ([ASK], [WEATHER]),
    "loose schema": (
        [ASK],
        [
            {
                "type": "function",
                "function": WEATHER
                | {"parameters": {"properties": {"any": {}, "list": {"type": ["array", "null"]}}}},
            }
        ],
    ),
}


def faults(prompt, messages, tools):
    """What the prompt lacks, has out of order, or shows as Python's or JSON's form of a content part."""
    found = [f"lacks {word}" for word in words(messages, tools) if word not in prompt]
    turns = [
        word for word in words(messages) if word not in ("SYSTEM_0", "SYSTEM_1", "DEVELOPER_1", "ANSWER_0")
    ]
    turns = [word for word in turns if not word.startswith(("CITY", "RESULT"))]
    if not found and sorted(turns, key=prompt.index) != turns:
        found.append("out of order")
    return found + re.findall(r"""['"]type['"]: ?['"]text|\{'city': '""", prompt)


def prompt_from(template, messages, /, tools=None, documents=None, **variables):
    """What a `ChatTemplate` writes, given the keywords of transformers' `apply_chat_template`."""
    return template.write(check_chat(messages, tools, documents), variables)
