"""The parsers, on text alone."""

import ast
import json
import random
import re
import sys
from collections import Counter
from dataclasses import replace
from itertools import count as count_up
from itertools import pairwise, product
from typing import get_args

import pytest
from openai.lib.streaming._deltas import accumulate_delta

from jumar.config.declarations import declarations
from jumar.config.options import EngineOptions
from jumar.frontend.chat.call_formats import CALL_FORMATS, HARMONY, PLAIN_LIST
from jumar.frontend.parsers.answer import AnswerParser
from jumar.frontend.parsers.events import Arguments, CallEnd, MessageDeltas, Reasoning, Text, as_message
from jumar.frontend.parsers.plan import AnswerPlan
from jumar.frontend.parsers.thinking import CHANNELS, THINK_TAGS, THINKING_FORMATS, Start
from jumar.frontend.parsers.tools import ToolUse

FORMATS = CALL_FORMATS | {"plain": PLAIN_LIST}
DISTINCT = list({form: name for name, form in FORMATS.items()}.values())
F = '{"name": "f", "arguments": {"a": 1}}'
G = '{"name": "g", "parameters": {}}'
CALL_F, CALL_G = ("f", '{"a": 1}'), ("g", "{}")


def plan_for(form=None, start=Start.ANSWERING, parallel=True, schema=None):
    if form is None:
        return AnswerPlan(start)
    use = ToolUse({"f": schema or {}, "g": {}}, False, False, parallel)
    return AnswerPlan(start, use, FORMATS[form], CHANNELS if FORMATS[form] is HARMONY else THINK_TAGS)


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
        ("qwen3_xml", "So.\n<function=f><parameter=a>1</parameter></function></tool_call>", "So.", [CALL_F]),
        ("qwen3_xml", "<tool_call><function=g></tool_call> Done.", "Done.", [CALL_G]),
        (
            "glm45",
            "<tool_call>g</tool_call><tool_call>f <arg_key>a</arg_key> <arg_value>1</arg_value></tool_call>",
            "",
            [CALL_G, CALL_F],
        ),
        ("mistral", '[TOOL_CALLS]f{"a": 1}[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{}', "", [CALL_F, CALL_G]),
        ("mistral", f"Well.[TOOL_CALLS] [{F}, {G}]", "Well.", [CALL_F, CALL_G]),
        ("pythonic", "[f(a = 1,), g( )]", "", [CALL_F, CALL_G]),
        ("gemma4", '<|tool_call>call:f{ <|"|>a<|"|>: 1 }<tool_call|>', "", [CALL_F]),
        (
            "minimax_m2",
            '<minimax:tool_call><invoke name="f"><parameter name="a">1</parameter></invoke>',
            "",
            [CALL_F],
        ),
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
        ("qwen3_xml", "Write <function=name></function> there."),
        ("qwen3_xml", "<tool_call>\n<function=f>\n<param"),
        ("glm45", "<tool_call>is a tag</tool_call>"),
        ("pythonic", "[print(1)] or [a link](there)"),
        ("mistral", "[TOOL_CALLS][TOOL_CALLS]f[ARGS]"),
    ],
)
def test_what_is_no_call_stays_content(form, text):
    assert parsed(plan_for(form), text) == ("", text, [], "stop")


@pytest.mark.parametrize("ending", ["", "</tool_call>"])
def test_unclosed_arguments_are_kept_and_not_called_finished(ending):
    text = '<tool_call>{"name": "f", "arguments": {"a": [1' + ending
    assert parsed(plan_for("hermes"), text) == ("", "", [("f", '{"a": [1')], "stop")


def test_a_value_that_is_cut_short_or_goes_wrong_is_kept():
    cases = [
        ("qwen3_xml", "<tool_call><function=f><parameter=a>\n[1, ", "", '{"a": "[1, "'),
        (
            "qwen3_xml",
            "<tool_call><function=f><parameter=a>1</parameter><parameter=b",
            "<parameter=b",
            '{"a": 1',
        ),
        ("pythonic", "[f(a=1, 'oops", ", 'oops", '{"a": 1'),
        ("gemma4", '<|tool_call>call:f{a:[<|"|>x', "", '{"a": ["x'),
    ]
    for form, text, content, arguments in cases:
        assert parsed(plan_for(form), text) == ("", content, [("f", arguments)], "stop")


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "\n a \n", "\n a \n"),
        ({"type": "string"}, '"null"', '"null"'),
        ({"enum": ["True", "1"]}, "True", "True"),
        ({"type": "number"}, " 12 ", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"$ref": "#/$defs/Text"}, "[1]", "[1]"),
        ({"$ref": "#/$defs/Loop"}, "[1]", [1]),
        ({"type": "object"}, "{'k': (1., None, 'it\\'s')}", {"k": [1.0, None, "it's"]}),
        ({"type": "array"}, "[1] and more", "[1] and more"),
        ({"type": 7, "anyOf": 1}, "false", False),
    ],
)
def test_a_bare_value_has_the_type_that_its_schema_gives(schema, text, value):
    known = {"Text": {"type": "string"}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}] * 2}}
    plan = plan_for("qwen3_xml", schema={"properties": {"a": schema}, "$defs": known})
    ((_, arguments),) = parsed(
        plan, f"<tool_call><function=f><parameter=a>\n{text}\n</parameter></function>"
    )[2]
    assert json.dumps(json.loads(arguments)) == json.dumps({"a": value})


@pytest.mark.parametrize(
    "literal",
    [
        r"'a\n\x41\u00e9\U0001F601\'\\'",
        '"""a "b"\nc"""',
        "''",
        "(1, -2.5e3, .5)",
        "{'a': {'b': [True, None]}}",
    ],
)
def test_pythons_values_are_read_as_python_reads_them(literal):
    ((_, arguments),) = parsed(plan_for("pythonic"), f"[f(a={literal})]")[2]
    assert json.loads(arguments) == json.loads(json.dumps({"a": ast.literal_eval(literal)}))


@pytest.mark.parametrize("form", DISTINCT)
@pytest.mark.parametrize("filler", ["[", "<", " ", "7"])
def test_any_depth_and_length_take_linear_work(form, filler):
    def function_calls(count):
        text = FORMATS[form].write([("f", '{"a": [555]}')]).replace("555", filler * count)
        made = count_up()
        sys.setprofile(lambda *_: next(made))
        try:
            _, content, ((_, arguments),), _ = streamed(
                plan_for(form), re.findall(".{1,40}", text, re.DOTALL)
            )
        finally:
            sys.setprofile(None)
        assert filler == " " or (content + arguments).count(filler) >= count
        return next(made)

    assert function_calls(400) < 2.2 * function_calls(200)


def test_kimis_call_has_the_id_that_it_wrote_and_may_end_the_thinking():
    text = "Hm." + FORMATS["kimi_k2"].write([CALL_F, CALL_G, CALL_G]).replace(":2", ":1")
    message = as_message(AnswerParser(plan_for("kimi_k2", Start.THINKING)).feed(text))
    first, second, repeated = (call["id"] for call in message["tool_calls"])
    assert (message["reasoning"], first, second) == ("Hm.", "functions.f:0", "functions.g:1")
    assert repeated != second


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("gemma4", "<|channel>thought\nHm.\n<channel|>Four."),
        ("mistral", "[THINK]Hm.[/THINK]Four."),
        ("minimax_m2", "<think>Hm.</think>Four."),
        (
            "openai_gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Four.",
        ),
    ],
)
def test_each_familys_thinking(parser, text):
    plan = AnswerPlan(Start.UNDECIDED, thinking=THINKING_FORMATS[parser])
    assert parsed(plan, text) == ("Hm.", "Four.", [], "stop")
    assert parsed(plan, " Four.") == ("", " Four.", [], "stop")


def test_gpt_oss_messages():
    text = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
        '<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}'
    )
    plan = plan_for("openai", Start.UNDECIDED)
    assert parsed(plan, text) == ("Hm.", "Wait.", [CALL_F], "tool_calls")
    assert parsed(replace(plan, splits_thinking=False), text) == ("", "Hm.\n\nWait.", [CALL_F], "tool_calls")
    assert parsed(replace(plan, tools=None), text) == ("Hm.", 'Wait.\n\n{"a": 1}', [], "stop")
    assert parsed(plan, "<|channel|>fin") == ("", "<|channel|>fin", [], "stop")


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
        return rng.choice([None, True, 1.5, -7, [], [0, "x"], "".join(rng.choices(FRAGMENTS, k=3))])
    return {rng.choice(["a", "é 7", "H"]): random_value(rng, depth - 1) for _ in range(rng.randrange(3))}


def random_calls(rng, form):
    """`s` is a string by the schema, and `x` is anything else."""

    def arguments():
        return {"s": "".join(rng.choices(FRAGMENTS, k=rng.randrange(4))), "x": [random_value(rng, 3)]}

    calls = [("f", arguments()) if rng.random() < 0.8 else ("g", {}) for _ in range(rng.randint(1, 3))]
    style = {"indent": rng.choice([None, 2]), "ensure_ascii": rng.random() < 0.5}
    return calls, form.write([(name, json.dumps(value, **style)) for name, value in calls])


def damaged(rng, text):
    for _ in range(rng.randrange(4)):
        at = rng.randint(0, len(text))
        text = (
            text[:at]
            + "".join(rng.choices(FRAGMENTS, k=rng.randrange(3)))
            + text[at + rng.choice([0, 1, 9, 999]) :]
        )
    return text


@pytest.mark.parametrize("form", DISTINCT)
def test_well_formed_calls_come_back_whatever_their_arguments_hold(form):
    rng = random.Random(form)
    plan = plan_for(form, schema={"properties": {"s": {"type": "string"}}})
    for _ in range(15):
        calls, text = random_calls(rng, FORMATS[form])
        _, content, found, _ = parsed(plan, text)
        assert (content, [(name, json.loads(arguments)) for name, arguments in found]) == ("", calls)


@pytest.mark.parametrize(
    ("form", "start"),
    [
        *product(["hermes", "llama3_json", None], [Start.THINKING, Start.UNDECIDED]),
        *product(DISTINCT, [Start.ANSWERING]),
    ],
)
def test_every_way_of_cutting_gives_one_result_and_no_text_is_lost(form, start):
    rng, plan = random.Random(f"{form} {start}"), plan_for(form, start)
    for _ in range(12):
        thought = "" if start is Start.ANSWERING else "<think>\nHm 7.\n</think>\n\n"
        text = damaged(rng, thought + random_calls(rng, FORMATS[form or "hermes"])[1])
        expected = reasoning, content, calls, _ = whole(plan, text)
        cuts = [sorted(rng.choices(range(len(text) + 1), k=rng.randrange(30))) for _ in range(3)]
        cuts += [range(len(text))]
        for cut in cuts:
            assert streamed(plan, [text[a:b] for a, b in pairwise([0, *cut, len(text)])]) == expected, text
        # These characters belong to no marker and to no key of a call.
        kept = Counter(reasoning + content + "".join(name + arguments for name, arguments in calls))
        if form != "openai":  # whose headers are dropped whatever they hold
            assert all(kept[character] >= text.count(character) for character in "Hé😁"), text
        if not calls and start is Start.ANSWERING and form != "openai":
            assert content == text


def test_each_parser_that_the_options_name_exists():
    choices = {option.name: set(get_args(option.kinds[0])) for option in declarations(EngineOptions)}
    assert choices["tool_call_parser"] == {*CALL_FORMATS, "none"}
    assert choices["reasoning_parser"] == {*THINKING_FORMATS, "auto"}
