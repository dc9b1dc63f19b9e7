"""Conversations reach the model whole, whatever the template's habits."""

import copy
import json
import math
import re

import jinja2
import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from jumar.errors import RequestError
from jumar.frontend.chat import sandbox, template
from jumar.frontend.chat.call_formats import CALL_FORMATS
from jumar.frontend.chat.messages import check_chat
from jumar.frontend.chat.template import ChatTemplate, with_thinking_switches
from jumar.frontend.parsers.answer import AnswerParser
from jumar.frontend.parsers.events import as_message
from jumar.frontend.parsers.plan import AnswerPlan
from jumar.frontend.parsers.tools import tool_use
from tests.support.conversations import (
    AGAIN,
    ANSWER,
    ASK,
    DEVELOPER,
    ORDINARY,
    SAMPLES,
    SHAPES,
    SYSTEM,
    TOOLS,
    TRIP,
    call,
    calls,
    faults,
    parts,
    prompt_from,
    result,
    says,
)

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}

# Each has habits that published templates have.
ANY_ROLE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}"
ALTERNATING = """{% for m in messages %}
{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('Take turns') }}{% endif %}
<{{ m.role }}>{{ m.content | trim }}</>{% endfor %}"""
ONE_SYSTEM = """{% if messages[0].role == 'system' %}<system>{{ messages[0].content + '' }}</>{% endif %}
{% for t in tools or [] %}<tool>{{ t.function.name }} {{ t.function.description + '' }}</>{% endfor %}
{% for m in messages if m.role in ('user', 'assistant', 'tool') %}<{{ m.role }}>{{ m.content + '' }}
{%- for c in m.tool_calls %}<call>{{ c.function.name }}
{%- for key, value in c.function.arguments | items %} {{ key }}={{ value }}{% endfor %}{% endfor %}</>{% endfor %}"""
ONE_CALL = """{% if tools is not none %}<tools>{{ tools | tojson }}</>{% endif %}
{% for m in messages %}{% if 'tool_calls' in m %}
{% if m.tool_calls | length != 1 %}{{ raise_exception('One call at a time') }}{% endif %}
<call>{{ m.tool_calls[0].function | tojson }}</>
{%- elif m.role == 'tool' %}<result>{{ m.content | tojson }}</>
{%- else %}<{{ m.role }}>{{ m.content | trim }}</>{% endif %}{% endfor %}"""
TEXT_ARGUMENTS = """{% for m in messages if m.role == 'system' %}<system>{{ m.content }}</>{% endfor %}
{% for m in messages if m.role != 'system' %}{% if m.content is none %}
{% for c in m.tool_calls %}<call>{{ c.function.name + ' ' + c.function.arguments }}</>{% endfor %}
{% elif m.role != 'developer' %}<{{ m.role }}>{{ m.content + '' }}</>{% endif %}{% endfor %}"""
SHORT_IDS = """{% if tools %}<tools>{{ tools | tojson }}</>{% endif %}{% for m in messages %}
{% for id in m.tool_calls | map(attribute='id') | list + ([m.tool_call_id] if m.role == 'tool' else []) %}
{% if id | length != 9 %}{{ raise_exception('Nine') }}{% endif %}[{{ id }}]{% endfor %}
{% if m.role == 'user' %}<user>{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}
{{ m.content + '' }}</>{% elif m.role in ('assistant', 'tool') %}<{{ m.role }}>{{ m.content + '' }}
{%- for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}</>{% endif %}{% endfor %}"""
PARTS_ONLY = """{% for m in messages %}<{{ m.role }}>
{%- for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}</>{% endfor %}"""
OWN_VARIABLES = "{{ functions + datetime[:0] }}" + ANY_ROLE
NEEDS_TOOLS = "{% for t in tools %}{{ t | tojson }}{% endfor %}" + ANY_ROLE
KNOWS_DEVELOPER = """{% for m in messages if m.role in ('system', 'developer', 'user', 'assistant') %}
<{{ m.role }}>{{ m.content }}</>{% endfor %}"""
TEMPLATES = {name: source for name, source in globals().items() if isinstance(source, str) and "{%" in source}


def render(source, messages, tools=None, **variables):
    return prompt_from(ChatTemplate(source, SPECIAL_TOKENS), messages, tools=tools, **variables)


def losses(source):
    template, found = ChatTemplate(source, SPECIAL_TOKENS), {}
    for shape, (messages, tools) in SHAPES.items():
        given = copy.deepcopy((messages, tools))
        try:
            found[shape] = faults(prompt_from(template, messages, tools=tools), messages, tools)
        except RequestError as error:
            found[shape] = [str(error)]
        assert (messages, tools) == given
    return {shape: problems for shape, problems in found.items() if problems}


def compare_with_transformers(source):
    """Returns how many ordinary conversations transformers gives whole, all of which must come out alike."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    theirs = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source, **SPECIAL_TOKENS)
    ours, compared = ChatTemplate(source, SPECIAL_TOKENS), 0
    for messages, tools in ORDINARY.values():
        parsed = [message | {"content": message["content"] or ""} for message in copy.deepcopy(messages)]
        for made in (made for message in parsed for made in message.get("tool_calls", ())):
            made["function"]["arguments"] = json.loads(made["function"]["arguments"])
        try:
            expected = theirs.apply_chat_template(parsed, tools, tokenize=False, add_generation_prompt=True)
        except Exception:
            continue
        if not faults(expected, messages, tools):
            assert prompt_from(ours, messages, tools=tools) == expected
            compared += 1
    return compared


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_shape_arrives_whole(name):
    assert losses(TEMPLATES[name]) == {}


def test_ordinary_conversations_come_out_as_in_transformers():
    assert sum(map(compare_with_transformers, TEMPLATES.values())) >= 3 * len(TEMPLATES) - 3


@pytest.mark.heavy
@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs a folder of published templates")
def test_published_templates():
    sources = {path.stem: path.read_text() for path in sorted(SAMPLES.glob("*.jinja"))}
    failing = {name: found for name, source in sources.items() if (found := losses(source))}
    # This one assigns to its messages' fields, which Jinja does not allow.
    assert set(failing) <= {"MiroThinker"}
    assert all(
        "fails on messages[" in str(problem) for found in failing.values() for problem in found.values()
    )
    assert sum(map(len, failing.values())) <= 0.02 * len(sources) * len(SHAPES)
    assert sum(map(compare_with_transformers, sources.values())) >= 4 * len(sources)


def _search(body):
    """A template that runs `body` for the messages before each, last first."""
    return (
        "{% for m in messages %}{% set ns = namespace(found=false) %}"
        "{% for j in range(loop.index0, -1, -1) %}" + body + "{% endfor %}{{ m.content }}{% endfor %}"
    )


FINDS = "{% if messages[j].role == 'user' %}{{ j }}{% set ns.found = true %}{% endif %}"


@pytest.mark.parametrize(
    ("body", "is_linear"),
    [
        ("{% if not ns.found %}" + FINDS + "{% endif %}", True),
        ("{% if ns.found %}{% elif j < 0 %}never{% else %}" + FINDS + "{% endif %}", True),
        ("{% if not ns.found %}" + FINDS + "{% else %}.{% endif %}", False),
        ("{% if not ns.found %}" + FINDS + "{% elif j == 0 %}.{% endif %}", False),
        ("{% if not ns.found %}" + FINDS + "{% endif %}.", False),
        ("{% if loop.last %}.{% endif %}", False),
        ("{% if not j.real %}.{% endif %}", False),
    ],
)
def test_a_search_ends_early_only_where_the_rest_would_write_nothing(body, is_linear, monkeypatch):
    source, messages, iterations = _search(body), [ASK, ANSWER] * 50, []
    monkeypatch.setattr(sandbox, "_in_time", lambda items: (iterations.append(1) or item for item in items))
    prompt = sandbox.compile_template(source).render(messages=messages)
    assert prompt == jinja2.Template(source).render(messages=messages)
    assert (len(iterations) < 4 * len(messages)) == is_linear


def test_a_template_that_runs_too_long_fails_only_that_conversation(monkeypatch):
    chat, slow = check_chat([ASK, ANSWER] * 50), ChatTemplate(_search("{{ '' }}"), {})
    with monkeypatch.context() as patch, pytest.raises(RequestError, match="these 100 messages"):
        patch.setattr(template, "RENDER_SECONDS", -math.inf)
        slow.write(chat, {})
    assert slow.write(chat, {}) == (ASK["content"] + ANSWER["content"]) * 50


def test_a_developer_is_the_system_unless_the_template_knows_the_role():
    assert render(ANY_ROLE, [DEVELOPER, ASK]) == "<system>DEVELOPER_1</><user>USER_1</>"
    for messages in ([DEVELOPER, ASK], [SYSTEM, DEVELOPER, ASK]):
        assert "<developer>DEVELOPER_1</>" in render(KNOWS_DEVELOPER, messages)


@pytest.mark.parametrize("source", [ANY_ROLE, ALTERNATING, ONE_SYSTEM, TEXT_ARGUMENTS], ids=range(4))
def test_a_late_system_message_leaves_the_earlier_prompt_as_it_was(source):
    earlier = [SYSTEM, ASK, ANSWER]
    assert render(source, [*earlier, says("system", "Later."), AGAIN]).startswith(render(source, earlier))


def test_empty_lists_equal_none():
    assert check_chat([ANSWER | {"tool_calls": []}], [], []) == check_chat([ANSWER])
    assert (
        render(ONE_CALL, [ASK, ANSWER | {"tool_calls": []}], tools=[])
        == "<user>USER_1</><assistant>ANSWER_1</>"
    )


def test_calls_keep_the_form_of_the_template():
    assert '<call>get_weather {"city": "CITY_1"}</>' in render(TEXT_ARGUMENTS, TRIP)
    broken = [ASK, calls(call(1, '{"city": "Par'), call(2, "null"))]
    assert '<call>get_weather arguments={"city": "Par<call>get_weather</>' in render(ONE_SYSTEM, broken)


def test_parallel_calls_are_paired_with_their_results_by_id():
    messages = [ASK, calls(call(1), call(2), content="Wait."), result(2), result(1)]
    order = re.findall(r"<assistant>Wait|<call>|CITY_\d|RESULT_\d", render(ONE_CALL, messages, TOOLS))
    assert order == ["<assistant>Wait", "<call>", "CITY_1", "RESULT_1", "<call>", "CITY_2", "RESULT_2"]
    first, second, *answered = re.findall(r"\[([0-9a-f]{9})\]", render(SHORT_IDS, messages, TOOLS))
    assert first != second and answered == [first, second]


@pytest.mark.parametrize("source", [ONE_SYSTEM, ANY_ROLE], ids=["as calls", "as text"])
def test_results_follow_the_order_of_their_calls(source):
    prompt = render(source, [ASK, calls(call(1), call(2), call(3)), result(3), result(1), result(2)], TOOLS)
    assert re.findall(r"(?:CITY|RESULT)_(\d)", prompt) == list("123123")


def test_empty_turns_keep_roles_in_the_order_that_the_template_needs():
    assert render(ALTERNATING, [ANSWER, ASK]) == "<user></><assistant>ANSWER_1</><user>USER_1</>"
    check = (
        "{{ raise_exception('Answer first') if 'tool user' in messages | map(attribute='role') | join(' ') }}"
    )
    assert render(check + ONE_CALL, [*TRIP, AGAIN], TOOLS).endswith(
        '<result>"RESULT_1"</><assistant></><user>USER_2</>'
    )


def test_names_and_descriptions_that_the_template_needs_are_filled_in():
    needs_name = ONE_CALL.replace("<result>", "<result {{ m.name + '' }}>")
    assert "<result get_weather>" in render(needs_name, TRIP, TOOLS)
    assert render(ONE_SYSTEM, [ASK], [{"function": {"name": "now"}}]).startswith("<tool>now </>")


def test_a_refusal_is_the_content():
    assert render(ANY_ROLE, [ASK, says("assistant", None, refusal="No.")]).endswith("<assistant>No.</>")


def test_arguments_too_deep_to_parse_stay_text():
    assert "[" * 100_000 in render(ONE_CALL, [ASK, calls(call(1, "[" * 100_000))])


def test_a_tool_whose_function_is_no_object_is_refused():
    with pytest.raises(RequestError, match=r"tools\[1\] must be"):
        render(ANY_ROLE, [ASK], [*TOOLS, {"function": "now"}])


def test_the_older_form_of_a_call():
    older = [ASK, says("assistant", None, function_call=call(1)["function"]), says("function", "RESULT_1")]
    assert render(ONE_CALL, older) == render(ONE_CALL, TRIP)


@pytest.mark.parametrize("text", ["", "Let me look."])
@pytest.mark.parametrize("parser", [name for name in CALL_FORMATS if name != "openai"])
def test_calls_written_as_text_are_read_back_by_the_parser(parser, text):
    form, made = CALL_FORMATS[parser], [call(1), call(2)]
    chat = check_chat([ASK, calls(*made, content=text), result(1), result(2)], TOOLS)
    prompt = ChatTemplate(ANY_ROLE, {}).write(chat, {}, form)
    system, _, answer, results = re.findall(r"<(?:system|user|assistant)>(.*?)</>", prompt, re.DOTALL)
    plan = AnswerPlan(tools=tool_use(TOOLS, "auto", True), call_format=form)
    read = as_message(AnswerParser(plan).feed(answer))
    assert [found["function"] for found in read["tool_calls"]] == [each["function"] for each in made]
    assert (read["content"] or "") == text
    assert json.dumps(TOOLS[0]["function"]) in system and form.head_of("FUNCTION_NAME")[
        -12:
    ] in system.replace(":0", "")
    assert results.count("<tool_response>") == 2


def test_documents_reach_the_model_either_way():
    documents = [{"title": "A", "text": "The sky is green."}]
    assert "The sky is green." in render(ANY_ROLE, [ASK], documents=documents)
    source = "{% for d in documents or [] %}[{{ d.text }}]{% endfor %}" + ANY_ROLE
    assert render(source, [ASK], documents=documents) == "[The sky is green.]<user>USER_1</>"


def test_thinking_goes_where_the_template_reads_it():
    thought = says("assistant", parts("Hm.", kind="thinking", key="thinking") + parts("Yes."))
    field = "{% for m in messages %}({{ m.reasoning_content }}){{ m.content }}{% endfor %}"
    part = "{% for m in messages %}{% for p in m.content %}({{ p.thinking }}){{ p.text }}{% endfor %}{% endfor %}"
    assert render(field, [ASK, thought]) == "()USER_1(Hm.)Yes."
    assert render(part, [ASK, thought]) == "()USER_1(Hm.)()Yes."


@pytest.mark.parametrize(
    ("ending", "variables", "expected"),
    [
        ("{{ enable_thinking }}", {"reasoning_effort": "none"}, "False"),
        ("{{ thinking }} {{ thinking_budget }}", {"reasoning_effort": "none"}, "False 0"),
        ("{{ enable_thinking }}", {"reasoning_effort": "low"}, "True"),
        ("{{ enable_thinking }}", {"reasoning_effort": "none", "enable_thinking": True}, "True"),
        ("<think>", {"reasoning_effort": "none"}, "<think>\n\n</think>\n\n"),
        ("<think>", {"reasoning_effort": "high"}, "<think>"),
    ],
)
def test_reasoning_effort_switches_thinking(ending, variables, expected):
    assert (
        render(ANY_ROLE + ending, [ASK], **with_thinking_switches(variables)) == "<user>USER_1</>" + expected
    )


@pytest.mark.parametrize(
    ("source", "messages", "error"),
    [
        (ONE_SYSTEM, [ASK, says("critic", "No."), AGAIN], r"leaves out messages\[1\]"),
        ("{{ messages[-1].content }}", [ASK, ANSWER, AGAIN], r"leaves out messages\[0\]"),
        (ALTERNATING, [ASK, ANSWER, says("critic", "No."), AGAIN], r"fails on messages\[2\]: Take turns"),
        (ANY_ROLE, [SYSTEM, {"role": "user", "contnet": "Hi"}], r"messages\[1\] has 'contnet'.*mean content"),
        (ANY_ROLE, [{"role": "user", "content": None, "text": "Hi"}], r"messages\[0\] has 'text'"),
        (
            ANY_ROLE,
            [says("assistant", "", tool_calls=[{"type": "custom"}])],
            r"\[0\].tool_calls\[0\] must be",
        ),
    ],
    ids=range(6),
)
def test_what_cannot_be_delivered_is_refused_by_name(source, messages, error):
    with pytest.raises(RequestError, match=error) as refusal:
        render(source, messages)
    assert refusal.value.field == "messages"
