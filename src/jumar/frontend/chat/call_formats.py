"""How each family of models writes its tool calls. The parser, the grammar and the prompt all follow this.

A newline in a format is where the model was trained to write one. The grammar lets it be left out, and the parser
takes any blanks there.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any

NAME = "{name}"


@dataclass(frozen=True)
class Tags:
    """Each argument is a key and a value between tags. A string is bare, so only the schema tells it from JSON."""

    before_key: str
    before_text: str
    before_json: str
    """Between the key and a string, and between the key and any other value."""
    after_value: str
    padding: str = ""
    """At both ends of a value, and no part of it."""
    gap: str = "\n"

    def write(self, arguments: dict[str, Any]) -> str:
        def one(key: str, value: Any) -> str:
            before, text = (
                (self.before_text, value) if isinstance(value, str) else (self.before_json, _json(value))
            )
            return f"{self.before_key}{key}{before}{self.padding}{text}{self.padding}{self.after_value}{self.gap}"

        return "".join(one(key, value) for key, value in arguments.items())


@dataclass(frozen=True)
class Literals:
    """The arguments are bare keys with values that nest as JSON's do, but are spelled otherwise."""

    brackets: str
    assign: str
    quote: str | None = None
    """What stands around a string, which has no escapes. Without it, values are Python's."""

    def write(self, arguments: dict[str, Any]) -> str:
        members = (f"{key}{self.assign}{self._value(arguments[key])}" for key in self.in_order(arguments))
        return self.brackets[0] + ("," if self.quote else ", ").join(members) + self.brackets[1]

    def in_order(self, keys: Iterable[str]) -> list[str]:
        """Gemma's template sorts the keys, both of a schema and of a call."""
        return sorted(keys, key=str.lower) if self.quote else list(keys)

    def _value(self, value: Any) -> str:
        if not self.quote:
            return _json(value) if isinstance(value, str) else repr(value)
        if isinstance(value, dict):
            return self.write(value)
        if isinstance(value, list):
            return f"[{','.join(map(self._value, value))}]"
        return f"{self.quote}{value}{self.quote}" if isinstance(value, str) else _json(value)


@dataclass(frozen=True, eq=False)
class CallFormat:
    """Calls come in groups: `opener`, `begin`, the calls, `end`. Each is `head`, its arguments, and `tail`."""

    opener: str = ""
    begin: str = ""
    head: str = NAME
    arguments: Tags | Literals | None = None
    """None for a JSON object."""
    tail: str = ""
    separator: str | None = None
    """Between the calls of a group. Without one, each call has its own group, and `between` parts those."""
    end: str = ""
    between: str = ""

    other_openers: tuple[str, ...] = ()
    unmarked: bool = False
    """Whether an answer may also begin with calls that no opener announces."""
    bare: bool = False
    """Whether it usually does."""
    stray_head: str | None = None
    """The start of `head`, if models write calls that lack their opener anywhere in an answer."""
    before_id: str | None = None
    """What precedes an id, which the model may write after the name, or last in a call that is a JSON object."""
    numbered: bool = False
    """Whether the name is written as `functions.NAME:NUMBER`, which is then the call's id."""
    ends_thinking: bool = False
    """Whether the opener also ends thinking that the model has left open."""
    older: "CallFormat | None" = None
    """What earlier models of the family write after the same opener."""
    hints: tuple[str, ...] = ()
    """Text by which a template that writes no calls itself shows that its model has this format."""

    @cached_property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, *self.other_openers) if self.opener else ()

    @cached_property
    def is_object(self) -> bool:
        """Whether a whole call is one JSON object, with a name and arguments."""
        return self.head.startswith('{"name"')

    @cached_property
    def markers(self) -> tuple[str, ...]:
        """All the fixed text. Any of the model's special tokens may be part of it."""
        inner = astuple(self.arguments) if self.arguments else ()
        return tuple(filter(None, (*self.openers, self.head, self.tail, self.end, self.before_id, *inner)))

    def write(self, calls: Sequence[tuple[str, str]], text: str = "") -> str:
        """An answer of `text` and then the calls, each given as its name and the JSON of its arguments."""
        written = [self._call(number, *call) for number, call in enumerate(calls)]
        groups = written if self.separator is None else [self.separator.join(written)]
        opener = "" if self.bare and not text else self.opener
        answer = self.between.join(f"{opener}{self.begin}{group}{self.end}" for group in groups)
        return f"{text}\n{answer}" if text else answer

    def head_of(self, name: str) -> str:
        return self.head.replace(NAME, _json(name)[1:-1] if self.is_object else name)

    def _call(self, number: int, name: str, arguments: str) -> str:
        if self.arguments:
            try:
                arguments = self.arguments.write(json.loads(arguments))
            except (
                ValueError,
                AttributeError,
                RecursionError,
            ):  # The model was cut short, or wrote no object.
                arguments = self.arguments.write({"arguments": arguments})
        return self.head_of(f"functions.{name}:{number}" if self.numbered else name) + arguments + self.tail


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


_OBJECT = '{"name": "{name}", "arguments": '

PLAIN_LIST = CallFormat(begin="[", head=_OBJECT, tail="}", separator=", ", end="]", unmarked=True, bare=True)
"""For calls that are enforced on a model whose own format is not known."""

HARMONY = CallFormat(
    opener="<|channel|>commentary to=functions.",
    head="{name} <|constrain|>json<|message|>",
    end="<|call|>",
    between="<|start|>assistant",
)
"""gpt-oss addresses a message to the function. `parsers/harmony.py` reads its messages, calls included."""

_QWEN_XML = CallFormat(
    opener="<tool_call>",
    begin="\n",
    head="<function={name}>\n",
    arguments=Tags("<parameter=", ">", ">", "</parameter>", padding="\n"),
    tail="</function>",
    end="\n</tool_call>",
    between="\n",
    stray_head="<function=",
)
_GLM = CallFormat(
    opener="<tool_call>",
    head="{name}\n",
    arguments=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_key>\n<arg_value>", "</arg_value>"),
    end="</tool_call>",
    between="\n",
)
_DEEPSEEK = CallFormat(
    opener="<｜tool▁calls▁begin｜>",
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    separator="\n",
    end="<｜tool▁calls▁end｜>",
)
_DSML = CallFormat(
    opener="<｜DSML｜tool_calls>",
    begin="\n",
    head='<｜DSML｜invoke name="{name}">\n',
    arguments=Tags(
        '<｜DSML｜parameter name="', '" string="true">', '" string="false">', "</｜DSML｜parameter>"
    ),
    tail="</｜DSML｜invoke>",
    separator="\n",
    end="\n</｜DSML｜tool_calls>",
)
_PYTHON = CallFormat(begin="[", arguments=Literals("()", "="), separator=", ")

CALL_FORMATS = {
    "hermes": CallFormat(
        opener="<tool_call>",
        begin="\n",
        head=_OBJECT,
        tail="}",
        end="\n</tool_call>",
        between="\n",
        hints=("<tool_call></tool_call>",),
    ),
    "llama3_json": CallFormat(
        opener="<|python_tag|>",
        head='{"name": "{name}", "parameters": ',
        tail="}",
        separator="; ",
        unmarked=True,
        bare=True,
    ),
    "granite": replace(
        PLAIN_LIST,
        opener="<|tool_call|>",
        other_openers=("<tool_call>",),
        bare=False,
        hints=("<|tool_call|>",),
    ),
    "qwen3_coder": _QWEN_XML,
    "qwen3_xml": _QWEN_XML,
    "glm45": _GLM,
    "glm47": _GLM,
    "kimi_k2": CallFormat(
        opener="<|tool_calls_section_begin|>",
        head="<|tool_call_begin|>{name}<|tool_call_argument_begin|>",
        tail="<|tool_call_end|>",
        separator="",
        end="<|tool_calls_section_end|>",
        numbered=True,
        ends_thinking=True,
        hints=("<|tool_calls_section_begin|>",),
    ),
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v31": replace(
        _DEEPSEEK, head="<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>", tail="<｜tool▁call▁end｜>", separator=""
    ),
    "deepseek_v32": replace(_DSML, opener="<｜DSML｜function_calls>", end="\n</｜DSML｜function_calls>"),
    "deepseek_v4": _DSML,
    "minimax_m2": CallFormat(
        opener="<minimax:tool_call>",
        begin="\n",
        head='<invoke name="{name}">\n',
        arguments=Tags('<parameter name="', '">', '">', "</parameter>"),
        tail="</invoke>",
        separator="\n",
        end="\n</minimax:tool_call>",
    ),
    "gemma4": CallFormat(
        opener="<|tool_call>", head="call:{name}", arguments=Literals("{}", ":", '<|"|>'), end="<tool_call|>"
    ),
    "lfm2": replace(
        _PYTHON, opener="<|tool_call_start|>", end="]<|tool_call_end|>", hints=('"List of tools: ',)
    ),
    "pythonic": replace(_PYTHON, opener="<|python_start|>", end="]", unmarked=True, bare=True),
    "mistral": CallFormat(
        opener="[TOOL_CALLS]",
        head="{name}[ARGS]",
        before_id="[CALL_ID]",
        older=replace(PLAIN_LIST, before_id=', "id": '),
    ),
    "openai": HARMONY,
}
"""By vLLM's names for their parsers."""
