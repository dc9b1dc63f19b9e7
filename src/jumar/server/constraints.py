"""The several ways in which a request can constrain its answer, as one `StructuredOutputsParams`."""

from typing import Any

from pydantic import BaseModel, SkipValidation

from jumar.config.declarations import brief
from jumar.config.structured import FIELD, StructuredOutputsParams, checked_constraint
from jumar.errors import RequestError

_GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")
_NOTHING: tuple[Any, ...] = (None, False, "", [])  # not {}, which as a schema asks for any JSON


class ConstraintFields(BaseModel):
    response_format: SkipValidation[dict[str, Any] | None] = None
    structured_outputs: SkipValidation[dict[str, Any] | None] = None
    guided_json: SkipValidation[dict[str, Any] | str | None] = None
    guided_regex: str | None = None
    guided_choice: SkipValidation[list[str] | None] = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    def constraint_field(self) -> str | None:
        """The field that holds the constraint, which is the one to blame for it."""
        given = [name for name in (FIELD, *_GUIDED) if getattr(self, name) not in _NOTHING]
        if _format_fields(self.response_format):
            given.insert(0, "response_format")
        if len(given) > 1:
            raise RequestError(f"{' and '.join(given)} each constrain the answer; give only one", given[1])
        return given[0] if given else None

    def constraint(self) -> StructuredOutputsParams | None:
        if (field := self.constraint_field()) is None:
            return None
        value = getattr(self, field)
        if field != FIELD:
            value = (
                _format_fields(value)
                if field == "response_format"
                else {field.removeprefix("guided_"): value}
            )
            value["whitespace_pattern"] = self.guided_whitespace_pattern
        try:
            return checked_constraint(value)
        except RequestError as error:
            raise RequestError(str(error), field) from None


def _format_fields(given: Any) -> dict[str, Any]:
    match given:
        case None | {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json": schema}
        case {"type": "json_schema"}:
            problem = 'of type json_schema needs "json_schema": {"name": ..., "schema": {...}}'
        case _:
            problem = f"must be an object whose type is text, json_object or json_schema, got {brief(given)}"
    raise RequestError(f"response_format {problem}", "response_format")
