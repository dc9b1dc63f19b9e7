"""The Lark grammars of answers with calls, spelled as the model was trained to spell them."""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from jumar.config.structured import embedded_schema
from jumar.frontend.chat.call_formats import CallFormat
from jumar.frontend.parsers.tools import ToolUse

# Models put an empty line between their thinking and what follows.
_BLANK_LINE = r"/\n{1,2}/?"
_START = f"start: {_BLANK_LINE}"


def call_grammar(
    form: CallFormat, use: ToolUse, marker_ids: Mapping[str, int], otherwise: Mapping[str, Any] | None = None
) -> str:
    """`otherwise` is the schema of an answer that may stand in place of the calls."""
    if otherwise is not None and not form.begin:
        # Both would begin with a brace, and llguidance cannot follow two schemas at once.
        return f"{_START} answer\nanswer: {embedded_schema(_call_or(otherwise, form, use))}"

    rules = [f"{_START} {'calls' if otherwise is None else '(calls | answer)'}"]
    rules += _call_rules(form, form.begin, use.schemas, use.parallel, marker_ids)
    if otherwise is not None:
        rules.append(f"answer: {embedded_schema(otherwise)}")
    return "\n".join(rules)


def strict_grammar(
    form: CallFormat, use: ToolUse, marker_ids: Mapping[str, int], added_ids: Collection[int]
) -> str:
    """Free text, which calls may follow. No text matches a tokenizer's added tokens, so they are named."""
    begin = [piece for piece in form.begin if piece not in form.openers]
    opener_ids = {marker_ids[opener] for opener in form.openers if opener in marker_ids}
    others = ",".join(map(str, sorted(set(added_ids) - opener_ids)))
    prose = f"(TEXT <[{others}]>)*" if others else ""
    openers = [f"opener_{index}" for index in range(len(form.openers))]
    start, text = f"start: {prose} (TEXT | ({' | '.join(openers)}) calls)", "(?s:.*)"
    if form.unmarked:
        # The bracket that may begin a call always does.
        bracket = r"\[" if form.listed else r"\{"
        start, text = f"{start} | {_BLANK_LINE} calls", rf"[ \t\r\n]*([^ \t\r\n{bracket}](?s:.*))?"
    rules = [start, f"TEXT: /{text}/"]
    for rule, opener in zip(openers, form.openers, strict=True):
        laziness = "" if opener in marker_ids else "[lazy]"
        rules.append(f"{rule}{laziness}: TEXT {_spelled([opener], marker_ids)}")
    schemas = {name: own if name in use.strict else {"type": "object"} for name, own in use.schemas.items()}
    return "\n".join(rules + _call_rules(form, begin, schemas, use.parallel, marker_ids))


def _call_rules(
    form: CallFormat,
    begin: Iterable[str],
    schemas: Mapping[str, Mapping[str, Any]],
    parallel: bool,
    marker_ids: Mapping[str, int],
) -> list[str]:
    """The rule `calls`, and those that it needs."""
    more = f"({_spelled(form.between, marker_ids)} call)*" if parallel else ""
    rules = [
        f"calls: {_spelled(begin, marker_ids)} call {more} {_spelled(form.end, marker_ids)}",
        "call: " + " | ".join(f"call_{index}" for index in range(len(schemas))),
    ]
    for index, (name, schema) in enumerate(schemas.items()):
        head = f'{{"name": {_quoted(name)}, "{form.arguments_key}": '
        rules.append(f'call_{index}: {_quoted(head)} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {embedded_schema(schema, whitespace=None)}")
    return rules


def _spelled(pieces: Iterable[str], marker_ids: Mapping[str, int]) -> str:
    return " ".join(f"<[{marker_ids[piece]}]>" if piece in marker_ids else _quoted(piece) for piece in pieces)


def _call_or(answer: Mapping[str, Any], form: CallFormat, use: ToolUse) -> dict[str, Any]:
    """One schema for a single call or the answer. Each part has an `$id`, which keeps its references its own."""
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": name}, form.arguments_key: {"$id": f"tool-{index}", **schema}},
            "required": ["name", form.arguments_key],
            "additionalProperties": False,
        }
        for index, (name, schema) in enumerate(use.schemas.items())
    ]
    return {"anyOf": [*calls, {"$id": "answer", **answer}]}


def _quoted(text: str) -> str:
    """A string of JSON, which is also one of Lark."""
    return json.dumps(text, ensure_ascii=False)
