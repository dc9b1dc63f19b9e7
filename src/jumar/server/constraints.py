"""The several ways in which a request can constrain its answer, as one `StructuredOutputsParams`."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, SkipValidation, field_validator

from jumar.config.declarations import brief
from jumar.config.structured import FIELD, StructuredOutputsParams, checked_constraint
from jumar.errors import RequestError
from jumar.server.fields import log_unknown

# vLLM's older fields, then llama.cpp's and SGLang's.
_KINDS = {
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
_SCHEMA_PLACES = ("json_schema", "schema", "value")


class ConstraintFields(BaseModel):
    response_format: SkipValidation[dict[str, Any] | None] = None
    structured_outputs: SkipValidation[dict[str, Any] | None] = None
    guided_json: SkipValidation[dict[str, Any] | str | None] = None
    guided_regex: str | None = None
    guided_choice: SkipValidation[list[str] | None] = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    json_schema: SkipValidation[dict[str, Any] | str | None] = None
    grammar: Annotated[str | None, AfterValidator(lambda text: text or None)] = None  # llama.cpp's "" is none
    regex: str | None = None
    ebnf: str | None = None

    @field_validator("response_format", mode="before")
    @classmethod
    def _log_unknown(cls, given: Any) -> Any:
        if isinstance(given, dict):
            log_unknown(given, "response_format", ("type", *_SCHEMA_PLACES))
            if isinstance(inner := given.get("json_schema"), dict):
                log_unknown(inner, "response_format", ("schema",))
        return given

    def constraint_field(self) -> str | None:
        """The field that holds the constraint, which is the one to blame for it."""
        given = [name for name in (FIELD, *_KINDS) if getattr(self, name) is not None]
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
            value = _format_fields(value) if field == "response_format" else {_KINDS[field]: value}
        if isinstance(value, dict) and value.get("whitespace_pattern") is None:
            value = value | {"whitespace_pattern": self.guided_whitespace_pattern}
        try:
            return checked_constraint(value)
        except RequestError as error:
            raise RequestError(str(error), field) from None


def _format_fields(given: Any) -> dict[str, Any]:
    places = given.items() if isinstance(given, dict) else ()
    schemas = [(place, value) for place, value in places if place in _SCHEMA_PLACES and value is not None]
    match given, schemas:
        case None | {"type": "text"}, []:
            return {}
        case {"type": "json_object"}, _ if not any(schema for _, schema in schemas):
            return {"json_object": True}
        case {"type": "json_object" | "json_schema"}, [
            ("json_schema", {"schema": dict(schema)}) | ("schema" | "value", dict(schema))
        ]:
            return {"json": schema}
        case {"type": "text" | "json_object" | "json_schema"}, _:
            problem = (
                'takes one schema, as {"type": "json_schema", "json_schema": {"name": ..., "schema": {...}}}'
            )
        case {"type": "structural_tag"}, _:
            problem = "cannot be a structural_tag; use guided_grammar, which can embed schemas"
        case _:
            problem = f"must be an object whose type is text, json_object or json_schema, got {brief(given)}"
    raise RequestError(f"response_format {problem}", "response_format")
