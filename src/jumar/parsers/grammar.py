"""The Lark grammar of an answer that is made of calls, spelled as the model was trained to spell them."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from jumar.config.structured import embedded_schema
from jumar.parsers.formats import CallFormat
from jumar.parsers.tools import ToolUse

# Models put an empty line between their thinking and what follows.
_START = r"start: /\n{1,2}/?"


def call_grammar(
    form: CallFormat, use: ToolUse, marker_ids: Mapping[str, int], otherwise: Mapping[str, Any] | None = None
) -> str:
    """`otherwise` is the schema of an answer that may stand in place of the calls."""
    if otherwise is not None and not form.begin:
        # Both would begin with a brace, and llguidance cannot follow two schemas at once.
        return f"{_START} answer\nanswer: {embedded_schema(_call_or(otherwise, form, use))}"

    def spelled(pieces: Iterable[str]) -> str:
        return " ".join(
            f"<[{marker_ids[piece]}]>" if piece in marker_ids else _quoted(piece) for piece in pieces
        )

    more = f"({spelled(form.between)} call)*" if use.parallel else ""
    rules = [
        f"{_START} {'calls' if otherwise is None else '(calls | answer)'}",
        f"calls: {spelled(form.begin)} call {more} {spelled(form.end)}",
        "call: " + " | ".join(f"call_{index}" for index in range(len(use.schemas))),
    ]
    for index, (name, schema) in enumerate(use.schemas.items()):
        head = f'{{"name": {_quoted(name)}, "{form.arguments_key}": '
        rules.append(f'call_{index}: {_quoted(head)} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {embedded_schema(schema, whitespace=None)}")
    if otherwise is not None:
        rules.append(f"answer: {embedded_schema(otherwise)}")
    return "\n".join(rules)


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
