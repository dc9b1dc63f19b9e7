"""Every format of calls: found from a template, read back, and enforced."""

import json
import logging
import random
import re

import pytest

from jumar.config.options import EngineOptions
from jumar.config.structured import StructuredOutputsParams
from jumar.errors import RequestError
from jumar.frontend.chat.call_formats import CALL_FORMATS
from jumar.frontend.chat.messages import check_chat
from jumar.frontend.chat.template import ChatTemplate
from jumar.frontend.grammars.checker import GrammarChecker
from jumar.frontend.grammars.constraints import grammar_source
from jumar.frontend.parsers.detection import reasoning_parser, tool_call_parser
from jumar.loading.hub import ModelSource
from jumar.loading.model_config import load_model_config
from tests.support.call_grammars import function, model, read
from tests.support.checkpoints import DATA
from tests.support.conversations import SAMPLES

PARSERS = list({form: name for name, form in reversed(CALL_FORMATS.items())}.values())

ARGUMENTS = {
    "text": '\n  if a < b: print("it\'s é")\n\n',
    "digits": "007",
    "count": -12,
    "ratio": 0.25,
    "sure": True,
    "nothing": None,
    "items": [1, "two\nlines", False],
    "nested": {"deep": {"list": [{"on": True}, 2.5]}, "name": "x"},
}
TYPES = ["string", "string", "integer", "number", "boolean", "null", "array", "object"]
PROPERTIES = {key: {"type": kind, "description": "It."} for key, kind in zip(ARGUMENTS, TYPES, strict=True)}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(ARGUMENTS)}
TOOLS = [function("edit_file", SCHEMA, strict=True), function("edit", {"type": "object", "properties": {}})]
CALLS = [("edit_file", ARGUMENTS), ("edit", {})]


def calls_in(message):
    calls = message.get("tool_calls", [])
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]


def written_by(template, calls, form):
    """The prompt, and the answer with these calls as the template writes it, without the end of its turn."""
    made = [
        {
            "id": f"functions.{name}:{number}",
            "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
        }
        for number, (name, arguments) in enumerate(calls)
    ]
    turns = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "tool_calls": made}]
    turns += [{"role": "tool", "tool_call_id": call["id"], "content": "RESULT"} for call in made]
    prompt, whole = (template.write(check_chat(some, TOOLS), {}, form) for some in (turns[:1], turns))
    # A template may open the thinking in a prompt, and leave it out of an earlier turn.
    header = re.sub(r"(</?think>|<\|channel>).*", "", prompt.rpartition("QUESTION")[2], flags=re.DOTALL)
    answer = whole.rpartition("QUESTION")[2].partition("RESULT")[0].removeprefix(header)
    answer = re.sub(r"^\s*(<think>)?\s*</think>", "", answer)
    ends = "<|im_end|> <|eot_id|> <|end_of_text|> </s> <｜end▁of <|observation|> <sep> <turn|>"
    ends += " <|tool_response> <|call|>"
    return prompt, re.split("|".join(map(re.escape, ends.split())), answer)[0]


def check_round_trip(template, parser):
    assert tool_call_parser(template) == parser
    prompt, text = written_by(template, CALLS, CALL_FORMATS[parser])
    calls = CALLS if text.count("edit") > 1 else CALLS[:1]  # Some templates take one call a turn.
    rng = random.Random(0)
    for special in (True, False):
        plan = model(special).plan(TOOLS, "auto", template, prompt)
        cuts = [[], range(len(text)), *(sorted(rng.sample(range(len(text)), 20)) for _ in range(3))]
        for cut in cuts:
            message = read(plan, text, cut)
            assert (message["content"], calls_in(message)) == (None, calls), text
        for choice in ("auto", "required"):
            grammar = model(special).plan(TOOLS, choice, template, prompt).bind(None).grammar
            assert model(special).accepts(grammar, text), (special, choice, text)
            for right, wrong in [("-12", "1.5"), ("count", "cost"), ("edit_file", "edit_it")]:
                assert not model(special).accepts(grammar, text.replace(right, wrong)), (
                    special,
                    choice,
                    wrong,
                )


# The first pattern that a file's name has. The other samples' formats are not Jumar's, or they have none.
PUBLISHED = {
    "Qwen3-Coder|[Qq]wen3[._][56]|[Nn]emotron|StepFun": "qwen3_coder",
    "R1-Distill|deepseekv3": "deepseek_v3",
    "Bielik|MiMo|Hermes|Qwen-|trl-qwen3|Reka|Miro": "hermes",
    "GLM|glm": "glm45",
    "Kimi": "kimi_k2",
    "LFM|lfm": "lfm2",
    "[Mm]istral": "mistral",
    "V3.1": "deepseek_v31",
    "V3.2": "deepseek_v32",
    "V4": "deepseek_v4",
    "gemma-4|diffusion_gemma": "gemma4",
    "granite": "granite",
    "meta-llama": "llama3_json",
    "gpt-oss": "openai",
}


@pytest.mark.heavy
@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.jinja")), ids=lambda path: path.stem)
def test_published_templates(path):
    template = ChatTemplate(path.read_text(), {"bos_token": "<s>", "eos_token": "</s>"})
    parser = next((name for pattern, name in PUBLISHED.items() if re.search(pattern, path.stem)), None)
    if parser is None or path.stem == "MiroThinker":  # which fails on any turn of an assistant
        assert tool_call_parser(template) == parser
    else:
        check_round_trip(template, parser)


def template_of(call, before="", after="", between="", macros=""):
    source = (
        macros + "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}"
        "{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}"
        "{% set name, args = c.function.name, c.function.arguments %}" + call + "{% if not loop.last %}" + between +
        "{% endif %}{% endfor %}" + after + "{% endif %}<|im_end|>{% endfor %}<|im_start|>assistant:"
    )  # fmt: skip
    return ChatTemplate(source.replace("\n", "{{ '\\n' }}"), {})


def each(member, between=""):
    return (
        "{% for k, v in args.items() %}" + member + "{{ '' if loop.last else '" + between + "' }}{% endfor %}"
    )


JSON, BARE = "{{ args | tojson }}", "{{ v if v is string else v | tojson }}"
OBJECT = '{"name": "{{ name }}", "arguments": ' + JSON + "}"
DSML = '<｜DSML｜invoke name="{{ name }}">\n' + each(
    '<｜DSML｜parameter name="{{ k }}" string="{{ v is string | tojson }}">' + BARE + "</｜DSML｜parameter>\n"
) + "</｜DSML｜invoke>\n"  # fmt: skip
PYTHON = "{{ name }}(" + each("{{ k }}={{ '%r' % (v,) }}", ", ") + ")"
GEMMA = (
    '{% macro w(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v | dictsort %}{{ k }}:{{ w(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ w(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
OWN = [
    ("hermes", template_of(f"<tool_call>\n{OBJECT}\n</tool_call>", between="\n")),
    ("llama3_json", template_of(OBJECT.replace("arguments", "parameters"), between="; ")),
    ("granite", template_of(OBJECT, "<|tool_call|>[", "]", ", ")),
    (
        "qwen3_coder",
        template_of(
            "<tool_call>\n<function={{ name }}>\n"
            + each(
                "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n"
            )
            + "</function>\n</tool_call>\n"
        ),
    ),
    (
        "glm45",
        template_of(
            "<tool_call>{{ name }}"
            + each("<arg_key>{{ k }}</arg_key><arg_value>" + BARE + "</arg_value>")
            + "</tool_call>"
        ),
    ),
    (
        "kimi_k2",
        template_of(
            "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + JSON + "<|tool_call_end|>",
            "<|tool_calls_section_begin|>",
            "<|tool_calls_section_end|>",
        ),
    ),
    (
        "deepseek_v3",
        template_of(
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ name }}\n```json\n"
            + JSON
            + "\n```<｜tool▁call▁end｜>",
            "<｜tool▁calls▁begin｜>",
            "<｜tool▁calls▁end｜>",
            "\n",
        ),
    ),
    (
        "deepseek_v31",
        template_of(
            "<｜tool▁call▁begin｜>{{ name }}<｜tool▁sep｜>" + JSON + "<｜tool▁call▁end｜>",
            "<｜tool▁calls▁begin｜>",
            "<｜tool▁calls▁end｜>",
        ),
    ),
    ("deepseek_v32", template_of(DSML, "\n\n<｜DSML｜function_calls>\n", "</｜DSML｜function_calls>")),
    ("deepseek_v4", template_of(DSML, "<｜DSML｜tool_calls>\n", "</｜DSML｜tool_calls>")),
    (
        "minimax_m2",
        template_of(
            '<invoke name="{{ name }}">\n'
            + each('<parameter name="{{ k }}">' + BARE + "</parameter>\n")
            + "</invoke>\n",
            "\n<minimax:tool_call>\n",
            "</minimax:tool_call>",
        ),
    ),
    ("gemma4", template_of("<|tool_call>call:{{ name }}{{ w(args) }}<tool_call|>", macros=GEMMA)),
    ("lfm2", template_of(PYTHON, "<|tool_call_start|>[", "]<|tool_call_end|>", ", ")),
    ("pythonic", template_of(PYTHON, "[", "]", ", ")),
    ("mistral", template_of("[TOOL_CALLS]{{ name }}[ARGS]" + JSON)),
    ("mistral", template_of(OBJECT[:-1] + ', "id": "a1b2c3d4e"}', "[TOOL_CALLS][", "]", ", ")),
    (
        "openai",
        template_of(
            "<|channel|>commentary to=functions.{{ name }} <|constrain|>json<|message|>" + JSON + "<|call|>"
        ),
    ),
    (
        "granite",
        ChatTemplate(
            "Use <|tool_call|>.{{ tools | tojson }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}",
            {},
        ),
    ),
]


@pytest.mark.parametrize(("parser", "template"), OWN, ids=[parser for parser, _ in OWN])
def test_a_templates_own_call_is_detected_read_and_accepted(parser, template):
    check_round_trip(template, parser)


def test_an_unknown_format_is_refused_unless_an_option_names_one():
    template = template_of("<tool_call></tool_call><call>{{ name }} " + JSON)
    with pytest.raises(RequestError, match="no format that Jumar has; name one as tool_call_parser"):
        model(True).plan(TOOLS, "auto", template)
    assert model(True).plan(TOOLS, None, template).tools is None
    for other in (template, OWN[0][1]):
        assert (
            model(True).plan(TOOLS, "auto", other, tool_call_parser="lfm2").call_format
            is CALL_FORMATS["lfm2"]
        )
    with pytest.raises(RequestError, match="tool_call_parser"):
        model(True).plan(TOOLS, "auto", OWN[0][1], tool_call_parser="none")


@pytest.mark.parametrize(
    ("parser", "thought"),
    [
        ("qwen3", "<think>Hm.</think>"),
        ("mistral", "[THINK]Hm.[/THINK]"),
        ("gemma4", "<|channel>thought\nHm.<channel|>"),
    ],
)
def test_thinking_is_split_off_only_on_request_and_the_formats_are_logged_once(parser, thought, caplog):
    template = template_of(f"<tool_call>{OBJECT}</tool_call>", macros="{# " + thought + " #}")
    assert reasoning_parser(template) == parser

    def reasoning(**settings):
        return read(model(True).plan(TOOLS, "auto", template, **settings), thought + "Four.").get("reasoning")

    with caplog.at_level(logging.INFO, "jumar"):
        assert (reasoning(), reasoning(split=True)) == (None, "Hm.")
    assert caplog.messages == [f"from the chat template: tool_call_parser hermes, reasoning_parser {parser}"]
    assert reasoning(reasoning_parser="auto") == "Hm."
    assert reasoning(reasoning_parser="openai_gptoss") is None


def allowing(mode, *names):
    listed = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": listed}}


@pytest.mark.parametrize("parser", PARSERS)
def test_only_allowed_tools_can_be_called(parser):
    own, tools = model(True), [function(name, {"type": "object"}) for name in ("a", "ab", "c")]
    prose = "<|channel|>final<|message|>No." if parser == "openai" else "No <b>."
    for mode in ("auto", "required"):
        grammar = own.plan(tools, allowing(mode, "ab", "c"), tool_call_parser=parser).bind(None).grammar
        for name in ("a", "ab", "c"):
            text = CALL_FORMATS[parser].write([(name, '{"x": [1]}')]).removesuffix("<|call|>")
            assert own.accepts(grammar, text) == (name != "a"), text
        assert own.accepts(grammar, prose) == (mode == "auto")


def test_choices_and_names_that_cannot_work_are_refused():
    for choice, message in [
        (allowing("auto", "edi"), "not in tools"),
        (allowing("required"), "must be"),
        (allowing("any", "edit"), "must be"),
    ]:
        with pytest.raises(RequestError, match=message):
            model(True).plan(TOOLS, choice)
    assert model(True).plan(TOOLS, allowing("auto"), tool_call_parser="hermes").tools is None
    with pytest.raises(RequestError, match="cannot write the name"):
        model(True).plan([function("a>b", {})], tool_call_parser="qwen3_xml")


@pytest.mark.parametrize("parser", PARSERS)
def test_an_answer_in_json_may_stand_for_a_call_in_any_format(parser):
    own, text = model(True), CALL_FORMATS[parser].write([("edit", "{}")]).removesuffix("<|call|>")
    plan = own.plan(TOOLS, "auto", tool_call_parser=parser)
    grammar = plan.bind(StructuredOutputsParams(json={"type": "array", "items": {"type": "integer"}})).grammar
    header = "<|channel|>final<|message|>" * (parser == "openai")
    assert own.accepts(grammar, text) and own.accepts(grammar, header + "[1]")
    assert not own.accepts(grammar, header + "[1.5]")
    assert read(plan, header + "[1]")["content"] == "[1]"


@pytest.mark.parametrize("split", [True, False])
def test_a_constraint_binds_only_gpt_osss_final_message(split):
    own, folder = model(False), str(DATA / "tiny-qwen3-moe")
    template = template_of("", macros="{# <|channel|>analysis #}")
    plan = own.plan(None, None, template, "<|start|>assistant", split)
    source = grammar_source(plan.bind(StructuredOutputsParams(regex="4|5")))._replace(frame=plan.frame())
    checker = GrammarChecker(EngineOptions(folder), load_model_config(ModelSource(folder)))
    grammar, problem = checker.check(source).result()
    checker.close()
    thought, final = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
    )
    assert not problem and own.accepts(grammar, final + "4") and not own.accepts(grammar, final + "6")
    assert own.accepts(grammar, thought + final + "5") == split  # Otherwise it would be part of the content.
    assert read(plan, final + "4")["content"] == "4"
