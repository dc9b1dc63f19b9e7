"""Schemas as pydantic generates them, in each notation of arguments. pydantic judges what the grammars let through."""

import datetime
import decimal
import enum
import ipaddress
import json
import random
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import pytest
from pydantic import AnyUrl, BaseModel, ConfigDict, Field, HttpUrl, Json, SecretStr, create_model

from jumar.config.structured import StructuredOutputsParams
from jumar.errors import RequestError
from jumar.frontend.chat.call_formats import CALL_FORMATS
from jumar.frontend.grammars.constraints import grammar_source
from tests.support.call_grammars import Model, function, model, read
from tests.support.checkpoints import SMOLLM

NOTATIONS = ["hermes", "qwen3_xml", "glm45", "deepseek_v4", "gemma4", "lfm2"]


class Colour(enum.Enum):
    RED = "red"
    REDDISH = "reddish"


class Cat(BaseModel):
    model_config = ConfigDict(extra="forbid")
    kind: Literal["cat"]
    lives: Annotated[int, Field(ge=1, le=9)] = 9


class Tree(BaseModel):
    model_config = ConfigDict(extra="forbid")
    kind: Literal["tree"]
    children: Annotated[list["Tree"], Field(max_length=1)] = []


class Bounded(BaseModel):
    model_config = ConfigDict(extra="forbid")
    colour: Colour
    code: Annotated[str, Field(pattern=r"^[A-Z]{2}/\d$")] | None
    cost: Annotated[int, Field(gt=0, lt=500, multiple_of=5)] | Literal["free"] = "free"
    short: Annotated[str, Field(min_length=1, max_length=3)]
    pair: tuple[bool, Literal[1, "a"]]
    pet: Annotated[Cat | Tree, Field(discriminator="kind")]
    by_colour: dict[Colour, bool] = {}
    few: Annotated[list[Colour], Field(min_length=2, max_length=3)]
    key: uuid.UUID
    host: ipaddress.IPv4Address


@pytest.mark.parametrize("special", [True, pytest.param(False, marks=pytest.mark.heavy)])
@pytest.mark.parametrize("parser", NOTATIONS)
def test_whatever_a_strict_grammar_lets_through_is_valid(parser, special):
    own, rng = model(special), random.Random(0)
    plan = own.plan(
        [function("f", Bounded.model_json_schema(), strict=True)], parallel=False, tool_call_parser=parser
    )
    grammar = plan.bind(None).grammar
    for _ in range(6):
        message = read(plan, text := own.walk(grammar, rng))
        assert message["content"] is None, text
        (call,) = message["tool_calls"]
        Bounded.model_validate_json(call["function"]["arguments"])


# A type, a value, and one that is still ruled out.
BEYOND = [
    (set[int], [1, 2], ["a"]),
    (dict[Annotated[str, Field(max_length=2)], int], {"ab": 1}, {"ab": "x"}),
    (dict[uuid.UUID, int], {"a": 1}, [1]),
    (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], 5, 0.5),
    (Annotated[float, Field(multiple_of=1e-12)], 0.5, [1]),
    (Annotated[str, Field(json_schema_extra={"pattern": r"^(?!-)\w+\b"})], "ab", None),
]
ANNOTATED = [
    (Path, "/a/b", None),
    (bytes, "abc", None),
    (SecretStr, "abc", None),
    (Json[list[int]], "[1]", None),
    (
        Annotated[int, Field(deprecated=True, examples=[{"not": 1}], json_schema_extra={"x-unit": "m"})],
        1,
        0.5,
    ),
    (dict[Colour, int], {"red": 1}, {"blue": 1}),
    # pydantic-ai gives every object a list of properties.
    (Annotated[dict[Colour, int], Field(json_schema_extra={"properties": {}})], {"red": 1}, {"blue": 1}),
    (dict[int, list[Any]], {"7": [{"a": None}]}, {"7": 1}),
    (datetime.datetime, "2024-02-29T10:00:00Z", "today"),
    (datetime.timedelta, "PT5M", "5 minutes"),
    (AnyUrl, "https://example.org/a?b=1", "no url"),
]


def schema_with(kind):
    return create_model("Arguments", uniqueItems=(kind, ...)).model_json_schema()


def verdicts(parser, kind, values, strict):
    own, schema = model(True), schema_with(kind)
    if parser is None:
        grammar = grammar_source(StructuredOutputsParams(json=schema, strict=strict)).text
    else:
        grammar = own.plan([function("f", schema, strict=strict)], tool_call_parser=parser).bind(None).grammar
    texts = [json.dumps({"uniqueItems": value}) for value in values]
    return [own.accepts(grammar, CALL_FORMATS[parser].write([("f", t)]) if parser else t) for t in texts]


@pytest.mark.parametrize("parser", [None, *NOTATIONS])
def test_what_cannot_be_enforced_fails_only_a_strict_schema_and_annotations_never_do(parser):
    for cases, strict in [(BEYOND, False), (ANNOTATED, True)]:
        for kind, right, wrong in cases:
            values = [right] if wrong is None else [right, wrong]
            assert verdicts(parser, kind, values, strict) == [True, False][: len(values)], kind
    assert verdicts(parser, decimal.Decimal, ["1.5"], False) == [True]
    for kind, *_ in BEYOND:
        with pytest.raises(RequestError, match=r'strict schema has a "\w+" that cannot be enforced'):
            verdicts(parser, kind, [], True)


@pytest.mark.parametrize("parser", NOTATIONS)
def test_free_keys_need_not_be_identifiers(parser):
    names = dict.fromkeys(["text/plain", "-n", "#größe", "two words"], 1)
    # Gemma writes even a nested key bare, so there it cannot hold a colon.
    arguments = names | {"nested": names | ({} if parser == "gemma4" else {"https://example.org": 2})}
    plan = model(True).plan([function("f", {"type": "object"})], tool_call_parser=parser)
    text = CALL_FORMATS[parser].write([("f", json.dumps(arguments, ensure_ascii=False))])
    assert model(True).accepts(plan.bind(None).grammar, text)
    assert json.loads(read(plan, text)["tool_calls"][0]["function"]["arguments"]) == arguments


@pytest.mark.parametrize("parser", ["deepseek_v4", "lfm2"])
def test_a_malformed_schema_is_at_worst_refused(parser):
    rng = random.Random(0)
    keywords = (
        "type enum const $ref anyOf allOf oneOf properties patternProperties additionalProperties required"
    )
    keywords += " items prefixItems minItems maxItems pattern format minLength propertyNames x-guidance"

    def junk(depth):
        if not depth or rng.random() < 0.3:
            return rng.choice(
                [None, True, False, -1, 2, "#", "#/properties/a", "object", "array", "(", [], {}]
            )
        if rng.random() < 0.2:
            return [junk(depth - 1) for _ in range(2)]
        return {key: junk(depth - 1) for key in rng.sample(keywords.split(), 3)}

    deep = {}
    for _ in range(300):
        deep = {"type": "array", "items": deep}
    outcomes = set()
    for schema in [deep, *(junk(3) for _ in range(60))]:
        try:
            plan = model(True).plan(
                [function("f", {"properties": {"a": schema}, "required": ["a"]})], tool_call_parser=parser
            )
            assert read(plan, CALL_FORMATS[parser].write([("f", '{"a": 1}')]))["tool_calls"]
            outcomes.add(type(plan.bind(None)))
        except RequestError:
            outcomes.add(RequestError)
    assert StructuredOutputsParams in outcomes


def test_a_schema_whose_grammar_would_be_huge_is_refused():
    members = {
        f"p{i}": {"type": "array", "items": {"$ref": "#/$defs/Long"}, "maxItems": i} for i in range(300)
    }
    schema = {"properties": members, "$defs": {"Long": {"const": "x" * 10_000}}}
    with pytest.raises(RequestError, match="too large to enforce"):
        model(True).plan([function("f", schema)], tool_call_parser="glm47").bind(None)


@pytest.mark.heavy
@pytest.mark.parametrize("parser", NOTATIONS)
def test_long_strings_and_free_keys_stay_within_the_lexers_limits_on_a_real_vocabulary(parser):
    own = Model(special=False, source=SMOLLM)
    fields = {
        "a_page": (Annotated[str, Field(min_length=1, max_length=5000)], "<p>Some </para> text.</p>\n" * 3),
        "b_url": (HttpUrl, "https://example.org/a/long/path?with=1"),
        "c_tags": (dict[Colour, str], {"reddish": "a b"}),
    }
    kinds = {name: (kind, ...) for name, (kind, _) in fields.items()}
    schema = create_model("Arguments", __config__=ConfigDict(extra="allow"), **kinds).model_json_schema()
    arguments = {name: value for name, (_, value) in fields.items()} | {"c_tags_too": "more"}
    grammar = (
        own.plan([function("f", schema, strict=True)], "auto", tool_call_parser=parser).bind(None).grammar
    )
    assert own.accepts(grammar, CALL_FORMATS[parser].write([("f", json.dumps(arguments))], "Let me see."))


@pytest.mark.parametrize("parser", ["qwen3_xml", "glm47", "gemma4"])
def test_a_bounded_string_cannot_hold_the_marker_that_ends_it(parser):
    form, own = CALL_FORMATS[parser], model(False)
    closer = getattr(form.arguments, "quote", None) or form.arguments.after_value
    schema = {"properties": {"a": {"type": "string", "minLength": 20}}}
    grammar = own.plan([function("f", schema)], tool_call_parser=parser).bind(None).grammar
    for inner, fits in [(closer, False), (f"<{closer}", False), (closer[:-1] * 2, True)]:
        assert own.accepts(grammar, form.write([("f", json.dumps({"a": inner + "x" * 20}))])) == fits
