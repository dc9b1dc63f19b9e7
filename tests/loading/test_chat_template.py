import copy

import pytest
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from jumar.errors import ModelError, RequestError
from jumar.frontend.chat.template import ChatTemplate
from jumar.frontend.chat.tokenizer import load_chat_tokenizer
from tests.support.checkpoints import as_windows_saves, write_folder
from tests.support.conversations import prompt_from

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
BACKEND = tokenizers.Tokenizer(tokenizers.models.BPE())
TOOLS = [{"type": "function", "function": {"name": "météo", "description": "a <b> & 'c'"}}]
HELLO = [{"role": "user", "content": "Hello"}]
CHAT = [
    {"role": "system", "content": "Be brief.", "name": None},
    {"role": "user", "content": "{{ 7 * 7 }} {% raw %} <b>&"},
    {"role": "assistant", "content": " It is ", "reasoning": "Hmm."},
]
PARTS = [{"role": "user", "content": [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]}]

PLAIN = """{{ bos_token }}
{% for message in messages %}
    {% if loop.first and tools %}
{{ tools | tojson }}{{ tools[0] | tojson(indent=2) }}
    {% endif %}
[{{ message.role + message.name | default('') }}]{{ message['content'] + eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% if enable_thinking is false %}<no thought>{% endif %}{% endif %}
"""
FANCY = """{%- set state = namespace(turns=0) %}{{ strftime_now('%Y') | length }} {{ documents is none }} {{ tools }}
{%- for message in messages %}
    {%- if message.role == 'narrator' %}{% continue %}{% endif %}
    {%- set state.turns = state.turns + 1 %}
    {% generation %}
    ({{ message.reasoning_content }}){{ message.content | trim }}.
    {% endgeneration %}
    {%- if state.turns > 5 %}{% break %}{% endif %}
{%- endfor %}{{ state.turns }}"""
PARTS_ONLY = "{% for part in messages[0].content %}<{{ part.text }}>{% endfor %}"
EITHER = (
    "{% if messages[0].content is string %}{{ messages[0].content }}{% else %}" + PARTS_ONLY + "{% endif %}"
)


def render(source, messages=HELLO, **options):
    return prompt_from(ChatTemplate(source, SPECIAL_TOKENS), messages, **options)


def render_with_transformers(source, messages, **options):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=BACKEND, chat_template=source, **SPECIAL_TOKENS)
    return tokenizer.apply_chat_template(
        messages, tokenize=False, **{"add_generation_prompt": True} | options
    )


@pytest.mark.parametrize("source", [PLAIN, FANCY, {"default": FANCY, "tool_use": PLAIN}], ids=range(3))
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_generation_prompt": False},
        {"add_generation_prompt": False, "continue_final_message": True},
        {"tools": TOOLS},
        {"enable_thinking": False, "bos_token": "<other>"},
    ],
)
def test_prompts_match_transformers(source, options):
    messages = copy.deepcopy(CHAT)
    assert render(source, messages, **options) == render_with_transformers(source, CHAT, **options)
    assert messages == CHAT


@pytest.mark.parametrize("options", [{}, {"add_generation_prompt": False, "continue_final_message": True}])
@pytest.mark.parametrize("source", [PARTS_ONLY, EITHER])
def test_parts_reach_a_template_that_reads_them(source, options):
    assert render(source, PARTS, **options) == render_with_transformers(source, PARTS, **options)


@pytest.mark.parametrize(
    "expression", ["content", "content + ''", "content | trim", "content if content is string else ''"]
)
def test_parts_are_joined_for_a_template_that_wants_strings(expression):
    assert render("{% set content = messages[0].content %}{{ " + expression + " }}", PARTS) == "one\ntwo"


def test_a_string_is_wrapped_only_for_a_template_that_wants_parts():
    assert (render(PARTS_ONLY), render(EITHER)) == ("<Hello>", "Hello")


@pytest.mark.parametrize(("arguments", "printed"), [('{"a":1}', '{"a": 1}'), ("", "{}"), ("{a", '"{a"')])
def test_a_tool_call_as_openai_clients_send_it(arguments, printed):
    function = {"name": "f", "arguments": arguments}
    message = {"role": "assistant", "content": None, "tool_calls": [{"function": function}]}
    source = """{% for m in messages %}{{ m.content }}
    {%- for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}
    {%- endfor %}{% endfor %}"""
    assert render(source, [message]) == f"f{printed}"


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "at least one"),
        ("Hello", "must be a list"),
        (["Hello"], r"messages\[0\] must be an object"),
        ([*HELLO, {"content": "a"}], r"messages\[1\] needs a role"),
        ([{"role": "user", "content": 3}], "must be a string or a list"),
        ([{"role": "user", "content": object()}], "only JSON data"),
        ([{"role": "user", "content": [3]}], r"content\[0\] must be an object"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "type 'image_url'"),
        ([{"role": "user", "content": [{"type": "text"}]}], "text must be a string"),
        ([{"role": "assistant", "tool_calls": "f()"}], "tool_calls must be a list"),
    ],
)
def test_bad_messages_are_refused(messages, message):
    with pytest.raises(RequestError, match=message) as refusal:
        render(PLAIN, messages)
    assert refusal.value.field == "messages"


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", {}, "Roles must alternate"),
        ("\n{% for %}", {}, "not valid Jinja, at line 2"),
        ("{{ 1 / 0 }}", {}, "division by zero"),
        ("{{ messages.__class__.__name__ }}", {}, "unsafe"),
        ("{{ messages.append(1) }}", {}, "unsafe"),
        ("{{ namespace(_a=1) }}", {}, "private attribute"),
        ({"rag": "a"}, {}, "no default"),
        (PLAIN, {"tools": "weather"}, "tools must be a list"),
        (PLAIN, {"continue_final_message": True}, "Set add_generation_prompt to false"),
        ("a", {"continue_final_message": True, "add_generation_prompt": False}, "cannot be continued"),
    ],
)
def test_every_failure_is_a_request_error(source, options, message):
    template = ChatTemplate(source, {})
    with pytest.raises(RequestError, match=message):
        prompt_from(template, HELLO, **options)


def tokenizer_folder(path, template=None, files=None):
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template, **SPECIAL_TOKENS}
    base = {"config.json": {"model_type": "llama"}, "tokenizer.json": BACKEND.to_str()}
    return write_folder(path, base | {"tokenizer_config.json": settings} | (files or {}))


@pytest.mark.parametrize(
    ("template", "files"),
    [
        (PLAIN, {"chat_template.json": {"chat_template": "unused"}}),
        ([{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": FANCY}], {}),
        ("unused", {"chat_template.jinja": PLAIN}),
        (None, {"chat_template.jinja": PLAIN, "additional_chat_templates/tool_use.jinja": FANCY}),
    ],
    ids=["entry", "named entries", "file", "named files"],
)
def test_templates_are_found_where_transformers_finds_them(tmp_path, template, files):
    ours = load_chat_tokenizer(tokenizer_folder(tmp_path, template, files)).chat_template
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    for tools in (None, TOOLS):
        expected = theirs.apply_chat_template(CHAT, tools=tools, tokenize=False, add_generation_prompt=True)
        assert prompt_from(ours, CHAT, tools=tools) == expected


@pytest.mark.parametrize(
    "files",
    [{"chat_template.json": {"chat_template": PLAIN}}, {"chat_template.jinja": as_windows_saves(PLAIN)}],
)
def test_a_processors_template_and_one_saved_on_windows(tmp_path, files):
    template = load_chat_tokenizer(tokenizer_folder(tmp_path, files=files)).chat_template
    assert prompt_from(template, CHAT) == render(PLAIN, CHAT)


def test_a_malformed_entry_names_its_file(tmp_path):
    with pytest.raises(ModelError, match=r"chat_template in tokenizer_config\.json"):
        load_chat_tokenizer(tokenizer_folder(tmp_path, [{"name": "default"}]))
