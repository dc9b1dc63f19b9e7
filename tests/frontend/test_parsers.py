"""The parsers, on text alone."""

import json
import random
from collections import Counter
from itertools import pairwise
from typing import get_args

import pytest
from openai.lib.streaming._deltas import accumulate_delta

from jumar.config.declarations import declarations
from jumar.config.options import EngineOptions
from jumar.frontend.chat.call_formats import CALL_FORMATS, PLAIN_LIST
from jumar.frontend.parsers.answer import AnswerParser
from jumar.frontend.parsers.events import Arguments, CallEnd, MessageDeltas, Reasoning, Text, as_message
from jumar.frontend.parsers.plan import DEFAULT_STARTS, AnswerPlan, Start
from jumar.frontend.parsers.tools import ToolUse

FORMATS = CALL_FORMATS | {"plain": PLAIN_LIST}
F = '{"name": "f", "arguments": {"a": 1}}'
G = '{"name": "g", "parameters": {}}'
CALL_F, CALL_G = ("f", '{"a": 1}'), ("g", "{}")


def plan_for(form=None, start=Start.ANSWERING, parallel=True):
    if form is None:
        return AnswerPlan(start)
    return AnswerPlan(start, ToolUse({"f": {}, "g": {}}, False, False, parallel), FORMATS[form])


def summary(message):
    calls = [(c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls", [])]
    return message.get("reasoning", ""), message.get("content") or "", calls


def whole(plan, text):
    parser = AnswerParser(plan)
    return *summary(as_message(parser.feed(text))), parser.finish_reason("stop")


def streamed(plan, pieces):
    parser, deltas, message = AnswerParser(plan), MessageDeltas(), {}
    for piece in pieces:
        accumulate_delta(message, deltas.of(parser.feed(piece, False)))
    accumulate_delta(message, deltas.of(parser.feed("")))
    return *summary(message), parser.finish_reason("stop")


def parsed(plan, text):
    assert streamed(plan, text) == whole(plan, text)
    return whole(plan, text)


@pytest.mark.parametrize(
    ("start", "text", "reasoning", "content"),
    [
        (Start.UNDECIDED, "<think>\nHm.\n\nYes.\n</think>\n\n  Four.\n", "Hm.\n\nYes.", "  Four.\n"),
        (Start.UNDECIDED, "\n<think>\n\n</think>\n\nFour.", "", "Four."),
        (Start.UNDECIDED, " Write <think> and </think>.", "", " Write <think> and </think>."),
        (Start.UNDECIDED, "<think>Cut short </thi", "Cut short </thi", ""),
        (Start.UNDECIDED, "<thin", "", "<thin"),
        (Start.THINKING, " Hm.</think>Four.</think>", " Hm.", "Four.</think>"),
        (Start.THINKING, "<think>\nHm.</think>Four.", "Hm.", "Four."),
        (Start.THINKING, "Cut short", "Cut short", ""),
        (Start.ANSWERING, "\n<think>a</think>b", "", "\n<think>a</think>b"),
    ],
)
def test_reasoning(start, text, reasoning, content):
    assert parsed(plan_for(start=start), text) == (reasoning, content, [], "stop")


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        ("hermes", f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>\n", "", [CALL_F, CALL_G]),
        ("hermes", f"Before.\n<tool_call>{F}</tool_call> After.", "Before.\n After.", [CALL_F]),
        ("hermes", f"<tool_call>{F}</tool_call>\nAfter.", "After.", [CALL_F]),
        ("hermes", f"<tool_call>{F}", "", [CALL_F]),
        ("hermes", f"<tool_call>{F[:-1]}\n</tool_call>", "", [CALL_F]),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', "", [CALL_F]),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', "", [CALL_F]),
        ("hermes", '<tool_call>{"name": "g", "arguments": null}</tool_call>', "", [CALL_G]),
        ("hermes", '<tool_call>{"name": "unlisted"}</tool_call>', "", [("unlisted", "{}")]),
        ("hermes", f"<tool_call>oops</tool_call><tool_call>{F}", "<tool_call>oops</tool_call>", [CALL_F]),
        ("hermes", f'<tool_call>{F[:-1]}, "b": 2}}', ', "b": 2}', [CALL_F]),
        ("llama3_json", f" {F}; {G}", "", [CALL_F, CALL_G]),
        ("llama3_json", f"Sure. <|python_tag|>{G}\n{F} Done.", "Sure.  Done.", [CALL_G, CALL_F]),
        ("llama3_json", '{"type": "function", "name": "g", "parameters": {}}', "", [CALL_G]),
        ("granite", f"<|tool_call|>[{F}, {G}]", "", [CALL_F, CALL_G]),
        ("granite", f"<tool_call> [\n  {F}\n]", "", [CALL_F]),
        ("plain", f"[{F}, {G}]", "", [CALL_F, CALL_G]),
    ],
)
def test_calls(form, text, content, calls):
    assert parsed(plan_for(form), text) == ("", content, calls, "tool_calls")


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", f" {F} if a <b \n"),
        ("hermes", "<tool_ca"),
        ("hermes", '<tool_call>\n{"name": "f", "argum'),
        ("hermes", '<tool_call>{"name": "f", "args": {"a": 1}}</tool_call>'),
        ("hermes", '<tool_call>{"name": 3, "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"arguments": {"a": 1}}</tool_call>'),
        ("hermes", "<tool_call>{'name': 'f'}</tool_call>"),
        ("llama3_json", '{"name": "Alice", "parameters": {}}'),
        ("llama3_json", '{"name": "f"}'),
        ("llama3_json", f"For example: {F}"),
        ("llama3_json", "<|python_tag|>print(1)"),
        ("granite", "[1, 2]"),
    ],
)
def test_what_is_no_call_stays_content(form, text):
    assert parsed(plan_for(form), text) == ("", text, [], "stop")


@pytest.mark.parametrize("ending", ["", "</tool_call>"])
def test_unclosed_arguments_are_kept_and_not_called_finished(ending):
    text = '<tool_call>{"name": "f", "arguments": {"a": [1' + ending
    assert parsed(plan_for("hermes"), text) == ("", "", [("f", '{"a": [1')], "stop")


def test_a_call_inside_the_thinking_is_only_thought():
    thought = f"<tool_call>{G}</tool_call>"
    text = f"<think>{thought}</think><tool_call>{F}</tool_call>"
    assert parsed(plan_for("hermes", Start.UNDECIDED), text) == (thought, "", [CALL_F], "tool_calls")


def test_without_parallel_calls_the_first_is_the_only_one():
    assert parsed(plan_for("granite", parallel=False), f"[{F}, {G}]") == ("", "", [CALL_F], "tool_calls")


def test_nothing_is_held_back_longer_than_it_must_be():
    parser = AnswerParser(plan_for("hermes", Start.THINKING))
    assert parser.feed("Hm <", False) == [Reasoning("Hm ")]
    assert parser.feed("/think>So <", False) == [Text("So")]
    call, arguments = parser.feed('tool_call>{"name": "f", "arguments": {"a', False)
    assert (call.name, arguments) == ("f", Arguments('{"a'))
    for character in '": "\\"}"':
        assert parser.feed(character, False) == [Arguments(character)]
    assert parser.feed("}", False) == [Arguments("}"), CallEnd()]


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<|tool_call|>", "<tool", "</"),
    *(F, G, '{"name": "f", "arguments": ', '"name"', '"arguments"', '"type": "function"', '"g"', "null"),
    *'{}[]",:;\\< \n\n7é😁',
]


def random_value(rng, depth):
    if depth == 0 or rng.random() < 0.4:
        return rng.choice([None, 1.5, [], "".join(rng.choices(FRAGMENTS, k=3))])
    return {rng.choice(FRAGMENTS): random_value(rng, depth - 1) for _ in range(rng.randrange(3))}


def random_calls(rng, form):
    calls = [(rng.choice("fg"), {"x": random_value(rng, 3)}) for _ in range(rng.randint(1, 3))]
    style = {"indent": rng.choice([None, 2]), "ensure_ascii": rng.random() < 0.5}
    objects = [json.dumps({"name": name, form.arguments_key: value}, **style) for name, value in calls]
    return calls, "".join(form.begin) + "".join(form.between).join(objects) + "".join(form.end)


def damaged(rng, text):
    for _ in range(rng.randrange(4)):
        at = rng.randint(0, len(text))
        text = (
            text[:at]
            + "".join(rng.choices(FRAGMENTS, k=rng.randrange(3)))
            + text[at + rng.choice([0, 1, 9, 999]) :]
        )
    return text


@pytest.mark.parametrize("form", FORMATS)
def test_well_formed_calls_come_back_whatever_their_arguments_hold(form):
    rng = random.Random(form)
    for _ in range(100):
        calls, text = random_calls(rng, FORMATS[form])
        _, content, found, _ = parsed(plan_for(form), text)
        assert (content, [(name, json.loads(arguments)) for name, arguments in found]) == ("", calls)


@pytest.mark.parametrize("start", Start)
@pytest.mark.parametrize("form", [*FORMATS, None])
def test_every_way_of_cutting_gives_one_result_and_no_text_is_lost(form, start):
    rng, plan = random.Random(f"{form} {start}"), plan_for(form, start)
    for round_ in range(70):
        thought = "" if start is Start.ANSWERING else "<think>\nHm 7.\n</think>\n\n"
        text = damaged(rng, thought + random_calls(rng, FORMATS[form or "hermes"])[1])
        expected = reasoning, content, calls, _ = whole(plan, text)
        cuts = [sorted(rng.choices(range(len(text) + 1), k=rng.randrange(30))) for _ in range(3)]
        cuts += [range(len(text))] + [[at] for at in range(len(text)) if round_ < 2]
        for cut in cuts:
            assert streamed(plan, [text[a:b] for a, b in pairwise([0, *cut, len(text)])]) == expected, text
        # These characters belong to no marker and to no key of a call.
        kept = Counter(reasoning + content + "".join(name + arguments for name, arguments in calls))
        assert all(kept[character] >= text.count(character) for character in "7Hx😁"), text
        if not calls and start is Start.ANSWERING:
            assert content == text


def test_each_parser_that_the_options_name_exists():
    choices = {option.name: set(get_args(option.kinds[0])) for option in declarations(EngineOptions)}
    assert choices["tool_call_parser"] == CALL_FORMATS.keys()
    assert choices["reasoning_parser"] == DEFAULT_STARTS.keys()
