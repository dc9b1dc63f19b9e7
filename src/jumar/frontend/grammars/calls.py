"""The grammars that enforce tool calls, in the format that the model was trained on."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from jumar.config.structured import FIELD, embedded_schema
from jumar.errors import RequestError
from jumar.frontend.chat.call_formats import HARMONY, NAME, CallFormat
from jumar.frontend.grammars.arguments import ArgumentRules
from jumar.frontend.grammars.lark import ANY_TEXT, BLANKS, Grammar, either, lacking, quoted
from jumar.frontend.grammars.schemas import Schema, enforceable

_ID = "/[a-zA-Z0-9]{9}/"


@dataclass(frozen=True)
class Functions:
    """What an answer may call."""

    schemas: Mapping[str, Schema]
    strict: Collection[str]
    """Those whose schemas must be enforced in full."""
    parallel: bool


class CallGrammar:
    """Writes one grammar. `marker_ids` has the markers of the format that are tokens of the model."""

    def __init__(self, form: CallFormat, functions: Functions, marker_ids: Mapping[str, int]) -> None:
        self._form = form
        self._functions = functions
        self._grammar = Grammar(marker_ids)

    def calls(self, otherwise: Schema | None = None, may_think: bool = False) -> str:
        """Calls, or else an answer with the schema `otherwise`. `may_think` is for thinking that is a message."""
        form, grammar = self._form, self._grammar
        if otherwise is not None and form.bare and not form.begin:
            # Both would begin with a brace, and llguidance cannot follow two ways of spacing at once.
            return grammar.text(f"{BLANKS} {grammar.rule(embedded_schema(self._call_or(otherwise)))}")
        answer = None if otherwise is None else grammar.rule(embedded_schema(otherwise))
        if form is HARMONY:
            return grammar.text(self._messages(["analysis"] if may_think else [], answer))
        calls = f"{'' if form.bare else grammar.exactly(form.opener)} {self._after_opener()}"
        return grammar.text(f"{BLANKS} {either([calls, answer]) if answer else calls}")

    def text_then_calls(self, special_ids: Collection[int]) -> str:
        """Free text, which calls may follow. No text matches a special token, so those are named."""
        form, grammar = self._form, self._grammar
        if form is HARMONY:
            return grammar.text(self._messages(["analysis", "commentary"], grammar.terminal(ANY_TEXT)))
        text, calls = ANY_TEXT, self._after_opener()
        if form.unmarked:
            # The bracket that may begin a call always does.
            text = rf"/[ \t\r\n]*([^ \t\r\n\{(form.begin or form.head)[0]}](?s:.*))?/"
        if form.stray_head:
            text = f"{text} & {lacking(form.stray_head)}"
        free = grammar.terminal(text)
        in_openers = {id_ for marker, id_ in grammar.marker_ids.items() if marker in "".join(form.openers)}
        others = ",".join(map(str, sorted(set(special_ids) - in_openers)))
        prose = f"({free} <[{others}]>)*" if others else ""
        openers = either(grammar.until(opener, free) for opener in form.openers)
        start = f"{prose} ({free} | {openers} {calls})"
        return grammar.text(f"{start} | {BLANKS} {calls}" if form.unmarked else start)

    def _after_opener(self) -> str:
        form, grammar = self._form, self._grammar
        group = grammar.rule(either(self._group(own) for own in (form, form.older) if own))
        more = ""
        if self._functions.parallel and form.separator is None:
            more = f"({BLANKS if form.between else ''} {grammar.exactly(form.opener)} {group})*"
        # A model that ends its last call with a newline must not be held to another call by that.
        return grammar.rule(f"{group} {more} {BLANKS if form.between else ''}")

    def _group(self, form: CallFormat) -> str:
        spelled = self._grammar.spelled
        call = self._grammar.rule(either(self._call(form, name) for name in self._functions.schemas))
        repeats = self._functions.parallel and form.separator is not None
        more = f"({spelled(form.separator or '')} {call})*" if repeats else ""
        return f"{spelled(form.begin)} {call} {more} {spelled(form.end)}"

    def _call(self, form: CallFormat, name: str) -> str:
        grammar, arguments = self._grammar, self._arguments(form, name)
        before, _, after = form.head.partition(NAME)
        head = grammar.spelled(form.head_of(name))
        if form.numbered:
            head = grammar.between(f"{before}functions.{name}:", "/[0-9]{1,4}/", after)
        elif form.before_id and form.is_object:
            arguments += f""" ({grammar.between(form.before_id + '"', _ID, '"')})?"""
        elif form.before_id:
            with_id = f"{grammar.exactly(before + name)} {grammar.between(form.before_id, _ID, after)}"
            head = either([f"{grammar.exactly(before + name)} {grammar.exactly(after)}", with_id])
        return grammar.rule(f"{head} {arguments} {grammar.spelled(form.tail)}")

    def _arguments(self, form: CallFormat, name: str) -> str:
        schema, strict = self._functions.schemas[name], name in self._functions.strict
        try:
            return ArgumentRules(self._grammar, form.arguments, schema, strict).arguments()
        except RecursionError:
            raise RequestError(f"the schema of {quoted(name)} is nested too deeply", FIELD) from None

    def _messages(self, asides: list[str], answer: str | None) -> str:
        """gpt-oss's answer: messages in the channels `asides`, and then one call or the final message."""
        grammar = self._grammar
        kind = f"""" "? ({grammar.exactly("<|constrain|>")}? "json")? {grammar.exactly("<|message|>")}"""
        channel = grammar.exactly("<|channel|>") + ' "commentary"'
        endings = [f"{_final_header(grammar)} {answer}"] if answer else []
        for name in self._functions.schemas:
            address = quoted(f" to=functions.{name}")
            # The model writes the address after the channel, and its template before.
            header = f"({channel} {address} | {address} {channel}) {kind}"
            endings.append(grammar.rule(f"{header} {self._arguments(HARMONY, name)}"))
        return f"{_asides(grammar, asides)} {either(endings)}"

    def _call_or(self, answer: Schema) -> dict[str, Any]:
        """One schema for a single call or the answer. Each part has an `$id`, which keeps its references its own."""
        key = self._form.head.split('"')[-2]
        parts = {}
        for name, schema in self._functions.schemas.items():
            self._grammar.check_size()
            parts[name] = enforceable(schema, name in self._functions.strict)
        calls = [
            {
                "type": "object",
                "properties": {"name": {"const": name}, key: {"$id": f"tool-{index}", **schema}},
                "required": ["name", key],
                "additionalProperties": False,
            }
            for index, (name, schema) in enumerate(parts.items())
        ]
        lenient = any(part.get("x-guidance", {}).get("lenient") for part in (*parts.values(), answer))
        return {"anyOf": [*calls, {"$id": "answer", **answer}], "x-guidance": {"lenient": lenient}}


def final_message(marker_ids: Mapping[str, int], may_think: bool) -> str:
    """A grammar for gpt-oss's answer that lacks the rule `answer`, which is the text of the final message."""
    grammar = Grammar(marker_ids)
    return grammar.text(
        f"{_asides(grammar, ['analysis'] if may_think else [])} {_final_header(grammar)} answer"
    )


def _asides(grammar: Grammar, channels: list[str]) -> str:
    if not channels:
        return ""
    header = (
        f"{grammar.exactly('<|channel|>')} {either(map(quoted, channels))} {grammar.exactly('<|message|>')}"
    )
    return f"({header} {grammar.until('<|end|>')} {grammar.exactly('<|start|>assistant')})*"


def _final_header(grammar: Grammar) -> str:
    kind = f"""(" " {grammar.exactly("<|constrain|>")} "json")?"""
    return f"""{grammar.exactly("<|channel|>")} "final" {kind} {grammar.exactly("<|message|>")}"""
