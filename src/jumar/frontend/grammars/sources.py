"""A request's schema, pattern, choices or grammar as text for the grammar compiler."""

import json
from typing import Any

from jumar.config.structured import (
    BOUNDED_WHITESPACE,
    FIELD,
    MAX_CONSTRAINT_LENGTH,
    StructuredOutputsParams,
    embedded_schema,
)
from jumar.errors import RequestError
from jumar.frontend.grammars.checker import Source

# The keywords of JSON Schema that hold schemas: one or a list, and a table by name.
_NESTING = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAMING = ("properties", "patternProperties", "$defs", "definitions")
_BLANK_LINE = r"/\n{1,2}/?"  # which models write after their thinking


def grammar_source(params: StructuredOutputsParams) -> Source:
    if params.regex is not None:
        return Source("regex", _limited(params.regex))
    if params.grammar is not None:
        return Source("grammar", _limited(params.grammar).removeprefix("\ufeff").replace("\r\n", "\n"))
    if params.choice is not None:
        # As one terminal, which has no limit on its branches.
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in params.choice)
        return Source("lark", f"start: CHOICE\nCHOICE: {_limited(choices)}")
    schema = {"type": "object"} if params.json is None else _own_copy(params.json)
    if params.disable_additional_properties:
        _close_objects(schema)
    gaps = BOUNDED_WHITESPACE if params.whitespace_pattern is None else _limited(params.whitespace_pattern)
    value = embedded_schema(schema, None if params.disable_any_whitespace else gaps)
    opening = "" if params.after_token is None else _BLANK_LINE
    return Source("lark", f"start: {opening} value\nvalue: {value}")


def _limited(text: str) -> str:
    if len(text) > MAX_CONSTRAINT_LENGTH:
        raise RequestError(
            f"the constraint has {len(text)} characters, and may have {MAX_CONSTRAINT_LENGTH}", FIELD
        )
    return text


def _own_copy(given: str | dict[str, Any]) -> dict[str, Any]:
    try:
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False, allow_nan=False)
        schema = json.loads(_limited(text).removeprefix("\ufeff"))
    except RequestError:
        raise
    except RecursionError:
        raise RequestError("the schema is nested too deeply; use $defs and $ref", FIELD) from None
    except (TypeError, ValueError) as error:
        raise RequestError(f"the schema is not JSON: {error}", FIELD) from None
    if not isinstance(schema, dict):
        raise RequestError('the schema must be a JSON object, such as {"type": "array"}', FIELD)
    return schema


def _close_objects(schema: dict[str, Any]) -> None:
    unseen: list[Any] = [schema]
    while unseen:
        node = unseen.pop()
        if isinstance(node, list):
            unseen += node
        elif isinstance(node, dict):
            if "properties" in node or "patternProperties" in node:
                node.setdefault("additionalProperties", False)
            unseen += [node.get(keyword) for keyword in _NESTING]
            unseen += [list(node[name].values()) for name in _NAMING if isinstance(node.get(name), dict)]
