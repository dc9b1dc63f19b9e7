"""The Lark grammar of an answer that is made of calls, spelled as the model was trained to spell them."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from jumar.config.structured import embedded_schema
from jumar.parsers.formats import CallFormat
from jumar.parsers.tools import ToolUse

# Models put an empty line between their thinking and what follows.
_START = r"start: /\n{1,2}/? "


def call_grammar(
    form: CallFormat, use: ToolUse, marker_ids: Mapping[str, int], otherwise: Mapping[str, Any] | None = None
) -> str:
    """`otherwise` is the schema of an answer that may stand in place of the calls."""

    def spelled(pieces: Iterable[str]) -> str:
        return " ".join(
            f"<[{marker_ids[piece]}]>" if piece in marker_ids else _quoted(piece) for piece in pieces
        )

    def member(key: str) -> str:
        # The lexer never backs up, so these are cut as JSON's own lexemes are, which `otherwise` may begin with.
        return spelled([_quoted(key), ":", " "])

    more = f"({spelled(form.between)} call)*" if use.parallel else ""
    rules = [
        _START + ("calls" if otherwise is None else "(calls | answer)"),
        f"calls: {spelled(form.begin)} call {more} {spelled(form.end)}",
        f'call: "{{" {member("name")} ({" | ".join(f"tool_{i}" for i in range(len(use.schemas)))}) "}}"',
        f'key: "," " " {member(form.arguments_key)}',
    ]
    for index, (name, schema) in enumerate(use.schemas.items()):
        rules.append(f"tool_{index}: {_quoted(_quoted(name))} key arguments_{index}")
        rules.append(f"arguments_{index}: {embedded_schema(schema, whitespace=None)}")
    if otherwise is not None:
        rules.append(f"answer: {embedded_schema(otherwise)}")
    return "\n".join(rules)


def _quoted(text: str) -> str:
    """A string of JSON, which is also one of Lark."""
    return json.dumps(text, ensure_ascii=False)
