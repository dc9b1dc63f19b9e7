"""Where a prompt leaves the model, and the grammars of calls under llguidance itself."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

from jumar.config.options import EngineOptions
from jumar.config.structured import StructuredOutputsParams
from jumar.errors import RequestError
from jumar.frontend.chat.call_formats import CALL_FORMATS
from jumar.frontend.chat.template import ChatTemplate
from jumar.frontend.parsers.answer import AnswerParser
from jumar.frontend.parsers.events import as_message
from jumar.frontend.parsers.plan import AnswerPlanner
from jumar.frontend.parsers.thinking import Start
from jumar.loading.hub import ModelSource
from jumar.loading.tokenizer import load_tokenizer
from jumar.steps import Constraint, SamplingSpec
from jumar.worker.masks import Grammars, Masker
from tests.support.caller import CITIES, STRICT_TOOLS, TOOLS
from tests.support.checkpoints import DATA

PLAIN = ChatTemplate("{% for m in messages %}{{ m.content }}{% endfor %}", {})
PARIS = '{"name": "weather", "arguments": {"city": "Paris"}}'
UTC = '{"name": "clock", "arguments": {"zone": "UTC"}}'
BOTH = {
    "hermes": f"<tool_call>\n{PARIS}\n</tool_call>\n<tool_call>\n{UTC}\n</tool_call>",
    "llama3_json": f"{PARIS}; {UTC}".replace("arguments", "parameters"),
    "granite": f"<|tool_call|>[{PARIS}, {UTC}]",
    None: f"[{PARIS}, {UTC}]",
}


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(ModelSource(str(DATA / "tiny-qwen3-moe")))


def plan_for(tokenizer, options, prompt="", content="", choice=None, parallel=True, **variables):
    planner = AnswerPlanner(EngineOptions("m", **options), tokenizer)
    return planner.for_chat(
        prompt, PLAIN, [{"role": "assistant", "content": content}], variables, choice, parallel
    )


def accepts(tokenizer, constraint, text):
    matcher = LLMatcher(
        LLTokenizer(tokenizer.backend.to_str(), eos_token=258), constraint.grammar, log_level=0
    )
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(tokenizer.encode(text)) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("parser", "prompt", "variables", "start"),
    [
        ("qwen3", "assistant\n", {}, Start.UNDECIDED),
        ("qwen3", "user: <think>\nassistant\n", {}, Start.UNDECIDED),
        ("qwen3", "assistant\n<think>\n", {"enable_thinking": False}, Start.THINKING),
        ("qwen3", "assistant\n<think>\n\n</think>\n\n", {}, Start.ANSWERING),
        ("deepseek_r1", "user: </think>\nassistant", {}, Start.THINKING),
        ("deepseek_r1", "assistant", {"enable_thinking": False}, Start.UNDECIDED),
        ("deepseek_r1", "It is", {"continue_final_message": True, "content": "It is"}, Start.ANSWERING),
        ("qwen3", "<think>Hm", {"continue_final_message": True, "content": "<think>Hm"}, Start.THINKING),
        ("deepseek_v3", "assistant", {}, Start.UNDECIDED),
        ("deepseek_v3", "assistant", {"thinking": True}, Start.THINKING),
        ("gemma4", "model\n<|channel>thought\n", {}, Start.THINKING),
        ("gemma4", "model\n<|channel>thought\n<channel|>", {}, Start.ANSWERING),
        ("auto", "assistant\n<think>\n", {}, Start.THINKING),
        ("none", "assistant\n<think>\n", {}, Start.ANSWERING),
    ],
)
def test_where_the_model_starts(tokenizer, parser, prompt, variables, start):
    assert plan_for(tokenizer, {"reasoning_parser": parser}, prompt, **variables).start is start


@pytest.mark.parametrize("parser", BOTH)
def test_required_calls_are_in_the_models_format_and_keep_to_their_schemas(tokenizer, parser):
    def bound(choice, parallel=True):
        return plan_for(tokenizer, {"tool_call_parser": parser}, "", "", choice, parallel, tools=TOOLS).bind(
            None
        )

    text = BOTH[parser]
    assert accepts(tokenizer, bound("required"), text)
    for wrong in ("", "Sure.", text.replace("Paris", "UTC"), text.replace("clock", "weather"), text + " So."):
        assert not accepts(tokenizer, bound("required"), wrong)
    assert not accepts(tokenizer, bound("required", parallel=False), text)
    assert not accepts(tokenizer, bound({"function": {"name": "weather"}}), text)


@pytest.mark.parametrize(
    ("parser", "opener"), [("hermes", ""), ("llama3_json", "<|python_tag|>"), ("granite", "")]
)
@pytest.mark.parametrize("markers_are_tokens", [False, True])
def test_under_auto_text_is_free_and_strict_calls_are_bound(parser, opener, markers_are_tokens):
    tokenizer = load_tokenizer(ModelSource(str(DATA / "tiny-qwen3-moe")))
    if markers_are_tokens:
        tokenizer.backend.add_tokens([*CALL_FORMATS[parser].openers, "</tool_call>"])

    def bound(*tools):
        return plan_for(tokenizer, {"tool_call_parser": parser}, tools=tools).bind(None)

    assert bound(*TOOLS) is None
    constraint, calls = bound(STRICT_TOOLS[0], TOOLS[1]), BOTH[parser]
    prose = "Is {a} <b>\n[1] 是?<|im_start|> So. "
    for text in ("", "\n", prose, calls, f"\n\n{calls}", prose + opener + calls, calls.replace("UTC", "any")):
        assert accepts(tokenizer, constraint, text), text
    for wrong in (calls.replace("Paris", "Rome"), calls.replace("clock", "watch"), calls[:-1]):
        assert not accepts(tokenizer, constraint, wrong), wrong
        assert not accepts(tokenizer, constraint, prose + opener + wrong), wrong


def referring(value):
    schema = {"$defs": {"V": {"const": value}}, "properties": {"name": {"$ref": "#/$defs/V"}}}
    return schema | {"type": "object", "additionalProperties": False}


@pytest.mark.parametrize(
    ("parser", "call"),
    [
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"name": 1}}\n</tool_call>'),
        ("llama3_json", '{"name": "f", "parameters": {"name": 1}}'),
        ("granite", '<|tool_call|>[{"name": "f", "arguments": {"name": 1}}]'),
    ],
)
def test_an_answer_in_json_may_stand_for_the_calls(tokenizer, parser, call):
    plan = plan_for(
        tokenizer, {"tool_call_parser": parser}, tools=[{"name": "f", "parameters": referring(1)}]
    )
    constraint = plan.bind(StructuredOutputsParams(json=referring("fox")))
    for text in (call, '{"name": "fox"}', '{\n  "name":"fox"\n}'):
        assert accepts(tokenizer, constraint, text), text
    for text in ("Sure.", '{"name": 1}', call.replace("1", '"fox"')):
        assert not accepts(tokenizer, constraint, text), text
    assert accepts(tokenizer, plan.bind(StructuredOutputsParams(json_object=True)), call)


def test_a_tools_name_and_references_stay_its_own(tokenizer):
    odd = 'a" | "\\é'
    tools = [
        {"name": odd, "parameters": referring(1)},
        {"name": "b", "parameters": referring(2)},
        {"name": "bare"},
    ]
    constraint = plan_for(tokenizer, {}, choice="required", tools=tools).bind(None)
    cases = [
        (odd, {"name": 1}, True),
        ("b", {"name": 2}, True),
        ("b", {"name": 1}, False),
        ("a", {"name": 1}, False),
    ]
    for name, arguments, valid in [*cases, ("bare", {}, True), ("bare", {"name": 1}, False)]:
        text = json.dumps([{"name": name, "arguments": arguments}], ensure_ascii=False)
        assert accepts(tokenizer, constraint, text) == valid, text


@pytest.mark.parametrize(
    ("parameters", "takes_any"),
    [({}, False), ({"type": "object", "properties": {}}, False), ({"type": "object"}, True)],
)
def test_an_empty_list_of_parameters_takes_none(tokenizer, parameters, takes_any):
    tools = [{"name": "f", "parameters": parameters}]
    constraint = plan_for(tokenizer, {}, choice="required", tools=tools).bind(None)
    assert accepts(tokenizer, constraint, '[{"name": "f", "arguments": {}}]')
    assert accepts(tokenizer, constraint, '[{"name": "f", "arguments": {"a": 1}}]') == takes_any


def test_thinking_that_no_token_ends_cannot_precede_a_constraint(tokenizer):
    constraint = StructuredOutputsParams(regex="a")
    assert plan_for(tokenizer, {"reasoning_parser": "qwen3"}).bind(constraint) == constraint
    with pytest.raises(RequestError, match="is no token of this model"):
        plan_for(tokenizer, {"reasoning_parser": "deepseek_r1"}).bind(constraint)


def test_automatic_calls_need_a_parser(tokenizer):
    with pytest.raises(RequestError, match="tool_call_parser"):
        plan_for(tokenizer, {}, choice="auto", tools=TOOLS)


@pytest.mark.parametrize("parser", BOTH)
def test_whatever_the_grammar_lets_through_is_parsed(tokenizer, parser):
    """Random walks through the grammars of calls alone, and of calls or an answer."""
    rng, tokens = random.Random(0), LLTokenizer(tokenizer.backend.to_str(), eos_token=258)
    valid = [("weather", {"city": city}) for city in CITIES] + [
        ("clock", {"zone": z}) for z in ("UTC", "CET")
    ]
    answer = StructuredOutputsParams(json=referring("fox"))
    for choice, asked in [("required", None), ("auto", answer)][: 2 if parser else 1]:
        plan = plan_for(tokenizer, {"tool_call_parser": parser}, choice=choice, tools=TOOLS)
        start = LLMatcher(tokens, plan.bind(asked).grammar, log_level=0)
        for _ in range(30):
            matcher, drawn = start.deep_copy(), []
            while drawn[-1:] != [258]:
                drawn.append(
                    rng.choice([t for t, allowed in enumerate(matcher.compute_logit_bias()) if allowed])
                )
                assert matcher.consume_token(drawn[-1]), matcher.get_error()
            message = as_message(AnswerParser(plan).feed(tokenizer.decode(drawn)))
            if asked and message["content"]:
                assert json.loads(message["content"]) in ({}, {"name": "fox"})
                continue
            assert message["content"] is None
            for call in message["tool_calls"]:
                assert (call["function"]["name"], json.loads(call["function"]["arguments"])) in valid


@pytest.mark.parametrize("guess", ["a", "<|im_start|>"])
def test_a_rejected_draft_does_not_decide_whether_the_model_thinks(tokenizer, guess):
    a, b, opening, closing = tokenizer.encode("ab<|im_start|><|endoftext|>")
    tokens = LLTokenizer(tokenizer.backend.to_str(), eos_token=258)
    grammars = Grammars(None, SimpleNamespace(vocab_size=259), most_in_use=1, leads=True)
    grammars.matcher = lambda grammar: LLMatcher(tokens, grammar)
    constraint = Constraint('start: "ab"', after_token=closing, opening_token=opening)
    spec = SamplingSpec(stop_token_ids=frozenset([258]), constraint=constraint)
    cases = [([], {a, opening}), ([a], {b}), ([opening, b], set(range(258))), ([opening, b, closing], {a})]
    for answer, allowed in cases:
        masker = Masker(grammars, spec, prompt_len=0)
        assert len(masker.masks([], tokenizer.encode(guess))[0]) == 2
        (mask,), _ = masker.masks(answer, [])
        assert set(np.flatnonzero(np.unpackbits(mask, bitorder="little"))) == allowed
