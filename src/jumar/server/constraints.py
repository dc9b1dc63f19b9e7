"""The several ways in which a request can constrain its answer, as one `StructuredOutputsParams`."""

from typing import Any

from jumar.config.declarations import brief
from jumar.config.structured import FIELD, StructuredOutputsParams, checked_constraint
from jumar.errors import RequestError

# vLLM's older fields, then llama.cpp's and SGLang's.
CONSTRAINT_KINDS = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "grammar": "grammar",
    "regex": "regex",
    "ebnf": "grammar",
}
# OpenAI's place for a schema in response_format, then llama.cpp's and TGI's.
SCHEMA_PLACES = ("json_schema", "schema", "value")


def read_constraint(field: str, value: Any, whitespace_pattern: str | None) -> StructuredOutputsParams | None:
    if field != FIELD:
        value = format_fields(value) if field == "response_format" else {CONSTRAINT_KINDS[field]: value}
    if isinstance(value, dict) and value.get("whitespace_pattern") is None:
        value = value | {"whitespace_pattern": whitespace_pattern}
    try:
        return checked_constraint(value)
    except RequestError as error:
        raise RequestError(str(error), field) from None


def format_fields(given: Any) -> dict[str, Any]:
    """A response_format as keywords of `StructuredOutputsParams`; none for plain text."""
    places = given.items() if isinstance(given, dict) else ()
    schemas = [(place, value) for place, value in places if place in SCHEMA_PLACES and value is not None]
    match given, schemas:
        case {"type": "text"}, []:
            return {}
        case {"type": "json_object"}, _ if not any(schema for _, schema in schemas):
            return {"json_object": True}
        case {"type": "json_object" | "json_schema"}, [
            ("json_schema", {"schema": dict(schema)}) | ("schema" | "value", dict(schema))
        ]:
            holders = given, given.get("json_schema") or {}
            return {"json": schema, "strict": any(holder.get("strict") is True for holder in holders)}
        case {"type": "text" | "json_object" | "json_schema"}, _:
            problem = (
                'takes one schema, as {"type": "json_schema", "json_schema": {"name": ..., "schema": {...}}}'
            )
        case {"type": "structural_tag"}, _:
            problem = "cannot be a structural_tag; use guided_grammar, which can embed schemas"
        case _:
            problem = f"must be an object whose type is text, json_object or json_schema, got {brief(given)}"
    raise RequestError(f"response_format {problem}", "response_format")
