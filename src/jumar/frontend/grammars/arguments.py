"""Grammar rules that hold a call's arguments to a JSON schema, in notations that are not JSON.

llguidance compiles whatever is spelled as in JSON. Where these rules are simpler than the schema, they allow less:
an object that lists properties gets no others unless it asks for them.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from jumar.config.structured import FIELD, embedded_schema
from jumar.errors import RequestError
from jumar.frontend.chat.call_formats import Literals, Tags
from jumar.frontend.grammars.lark import ANY_TEXT, Grammar, either, lacking, quoted, regex
from jumar.frontend.grammars.schemas import FORMATS, Schema, branches, enforceable, leave_unenforced

# Templates print these as Python does, or as JSON does, and their models have learned the same.
_CONSTANTS = {True: ("true", "True"), False: ("false", "False"), None: ("null", "None")}
# Words without the punctuation at which some notation's parser ends a key.
_BARE_KEY = "C+( +C+)*".replace("C", r"""[^\s:=,()\[\]{}<>"'\\]""")
_ESCAPE = r"""\\([\\'"nrtbf]|u[0-9a-cA-C][0-9a-fA-F]{3})"""
# LFM2's template escapes nothing, so an apostrophe may stand inside single quotes.
_PYTHON_STRING = regex(rf""""([^"\\]|{_ESCAPE})*"|'([^'\\]|'[a-zA-Z]|{_ESCAPE})*\'""")
_MOST_ITEMS = 1000

Member = Callable[[str | None, str, Any], str | None]
"""The rule for a key, or else for the keys of a terminal, and a value of some schema. None if no value fits."""


class ArgumentRules:
    """The rules for one function."""

    def __init__(
        self, grammar: Grammar, notation: Tags | Literals | None, schema: Schema, strict: bool
    ) -> None:
        self._grammar = grammar
        self._notation = notation
        self._root = enforceable(schema, strict)
        self._lose = partial(leave_unenforced, strict=not self._root["x-guidance"]["lenient"])
        self._values: dict[str, str] = {}

    def arguments(self) -> str:
        notation = self._notation
        if notation is None:
            return self._json(self._root)
        if not (objects := self._branches(self._root)):
            raise RequestError("no arguments can satisfy a function's schema", FIELD)
        if isinstance(notation, Tags):
            return either(self._members(kind, partial(self._tagged, notation), "") for kind in objects)
        return either(self._object(notation, kind, notation.brackets, notation.assign) for kind in objects)

    def _branches(self, schema: Any) -> list[Schema]:
        self._grammar.check_size()
        return branches(schema, self._root, self._lose)

    def _json(self, schema: Schema) -> str:
        if schema is not self._root and '"$ref": "#' in json.dumps(schema):
            whole = json.dumps({**schema, "$defs": {"root": self._root}})
            schema = json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        # Some templates write "é" as an escape, so their models do.
        schema = {
            **schema,
            "x-guidance": {"json_allow_general_unicode_escapes": True} | self._root["x-guidance"],
        }
        return self._grammar.rule(embedded_schema(schema, whitespace=None))

    def _members(self, schema: Schema, member: Member, comma: str, quotes_keys: bool = False) -> str:
        """An object's properties in order, and then any others that it allows."""
        listed = _keyword(schema, "properties", dict) or {}
        patterns = _keyword(schema, "patternProperties", dict) or {}
        required = [key for key in _keyword(schema, "required", list) or () if isinstance(key, str)]
        others = schema.get("additionalProperties", not (listed or patterns))
        listed = listed | {
            key: schema.get("additionalProperties", True) for key in required if key not in listed
        }
        for keyword in schema.keys() & {"minProperties", "maxProperties"}:
            self._lose(keyword)

        free = ANY_TEXT if quotes_keys else regex(_BARE_KEY)
        free += f" & ~{either(map(quoted, listed))}" if listed else ""
        extras = [member(None, f"{free} & {_searching(p)}", value) for p, value in patterns.items()]
        extras.append(member(None, " & ~".join([free, *map(_searching, patterns)]), others))
        # From the last member to the first: `rest` follows some member, and `first` follows none.
        rest = first = '""'
        if any(extras):
            extra = either(filter(None, extras))
            rest = self._grammar.rule(f"({comma} {extra})*")
            first = f"({extra} {rest})?"
        notation = self._notation
        for key in reversed(notation.in_order(listed) if isinstance(notation, Literals) else listed):
            if own := member(key, "", listed[key]):
                first = self._grammar.rule(f"{own} {rest}" + ("" if key in required else f" | {first}"))
                rest = self._grammar.rule(f"({comma} {own}){'' if key in required else '?'} {rest}")
            elif key in required:
                raise RequestError(f"no value can satisfy the required property {quoted(key)}", FIELD)
        return first

    def _key(self, before: str, key: str | None, keys: str, after: str) -> str:
        """Whole, as one terminal, since a listed key may be the beginning of another."""
        first, newline, rest = after.partition("\n")
        named = self._grammar.between(before, keys if key is None else quoted(key), first)
        return f"{named} {self._grammar.spelled(newline + rest)}"

    def _tagged(self, tags: Tags, key: str | None, keys: str, schema: Any) -> str | None:
        grammar, kinds = self._grammar, self._branches(schema)
        padding, closing = grammar.exactly(tags.padding), tags.padding + tags.after_value
        texts = [_text(kind) for kind in kinds if kind["type"] == "string"]
        options = []
        if texts:
            if None in texts:
                value = f"{padding} {grammar.until(tags.after_value)}"
            else:
                pattern = f"{either(filter(None, texts))} & {lacking(tags.after_value)}"
                value = grammar.between(tags.padding, pattern, closing)
            options.append(f"{self._key(tags.before_key, key, keys, tags.before_text)} {value}")
        others = [kind for kind in kinds if kind["type"] != "string"]
        # Where no tag tells them apart, a free string already spells every other value.
        if others and (None not in texts or tags.before_json != tags.before_text):
            values = [self._constant(kind) for kind in others if kind["type"] in ("boolean", "null")]
            if nested := [kind for kind in others if kind["type"] not in ("boolean", "null")]:
                values.append(self._json({"anyOf": nested}))
            value = f"{padding} {either(values)} {grammar.exactly(closing)}"
            options.append(f"{self._key(tags.before_key, key, keys, tags.before_json)} {value}")
        return grammar.rule(f"{either(options)} {grammar.spelled(tags.gap)}") if options else None

    def _constant(self, schema: Schema) -> str:
        values = schema.get("enum", [None] if schema["type"] == "null" else [True, False])
        return either(quoted(spelling) for value in values for spelling in _CONSTANTS[value])

    def _object(self, literals: Literals, schema: Schema, brackets: str, assign: str) -> str:
        in_python_dict = assign != literals.assign

        def member(key: str | None, keys: str, values: Any) -> str | None:
            if not (value := self._literal(literals, values)):
                return None
            if key is not None and (in_python_dict or not re.fullmatch(_BARE_KEY, key)):
                named = f"{self._listed_string(literals, key)} {quoted(assign)}"
            elif in_python_dict:
                named = f"{self._string(literals, keys)} {quoted(assign)}"
            else:
                named = self._key("", key, keys, assign)
            return self._grammar.rule(f"""{named} {'" "?' if in_python_dict else ""} {value}""")

        members = self._members(schema, member, _comma(literals), in_python_dict)
        return f"{quoted(brackets[0])} {members} {quoted(brackets[1])}"

    def _literal(self, literals: Literals, schema: Any) -> str | None:
        if (key := json.dumps(schema)) not in self._values:
            if not (kinds := self._branches(schema)):
                return None
            self._values[key] = name = self._grammar.reserve()
            self._grammar.define(name, either(self._literal_of_type(literals, kind) for kind in kinds))
        return self._values[key]

    def _literal_of_type(self, literals: Literals, schema: Schema) -> str:
        match schema["type"], schema.get("enum"):
            case "boolean" | "null", _:
                return self._constant(schema)
            case "string", list(values):
                return either(self._listed_string(literals, value) for value in values)
            case "string", _ if literals.quote or _text(schema) is None:
                return self._string(literals, _text(schema))
            case (
                "string",
                _,
            ):  # JSON's strings are Python's too, and only they can both be bound and have escapes.
                return either([self._json(schema), self._string(literals, _text(schema))])
            case "object" | "array", list(values):
                return either(self._literal_of_type(literals, _only(value)) for value in values)
            case "object", _:
                return self._object(literals, schema, "{}", ":")
            case "array", _:
                return self._array(literals, schema)
            case _, list(values):
                return either(quoted(json.dumps(value)) for value in values)
        return self._json(schema)

    def _array(self, literals: Literals, schema: Schema) -> str:
        prefix, others = _keyword(schema, "prefixItems", list) or [], schema.get("items", True)
        if isinstance(others, list):  # as drafts before 2020 write a tuple
            prefix, others = others, schema.get("additionalItems", True)
        least, most = max(_keyword(schema, "minItems", int) or 0, 0), _keyword(schema, "maxItems", int)
        if least > _MOST_ITEMS:
            self._lose("minItems")
            least = 0
        comma = _comma(literals)
        placed = [self._literal(literals, item) for item in prefix or [others]][:most]
        repeated = self._literal(literals, others)
        items = ""
        if repeated and (most is None or most > len(placed)):
            more = "" if most is None else min(most, _MOST_ITEMS) - len(placed)
            items = f"({comma} {repeated}){{{max(least - len(placed), 0)},{more}}}"
        for place, item in reversed(list(enumerate(placed))):
            ending = "?" if place >= least else ""
            items = self._grammar.rule(f"({comma if place else ''} {item} {items}){ending}") if item else ""
        return f'"[" {items} "]"'

    def _string(self, literals: Literals, pattern: str | None) -> str:
        grammar = self._grammar
        if quote := literals.quote:
            if pattern is None:
                return f"{grammar.exactly(quote)} {grammar.until(quote)}"
            return grammar.between(quote, f"{pattern} & {lacking(quote)}", quote)
        if pattern is None:
            return grammar.terminal(_PYTHON_STRING)
        return either(grammar.between(quote, rf"{pattern} & /[^{quote}\\]*/", quote) for quote in "\"'")

    def _listed_string(self, literals: Literals, value: str) -> str:
        if literals.quote:
            return self._grammar.between(literals.quote, quoted(value), literals.quote)
        return either(map(quoted, (quoted(value), repr(value))))


def _keyword(schema: Schema, keyword: str, kind: type) -> Any:
    value = schema.get(keyword)
    return value if type(value) is kind else None


def _comma(literals: Literals) -> str:
    return '","' if literals.quote else "/, ?/"


def _text(schema: Schema) -> str | None:
    """A terminal for the text of a string, or None if it may be any."""
    if isinstance(values := schema.get("enum"), list):
        return either(map(quoted, values))
    parts = [regex(FORMATS[schema["format"]])] if _keyword(schema, "format", str) in FORMATS else []
    if pattern := _keyword(schema, "pattern", str):
        parts.append(_searching(pattern))
    least, most = _keyword(schema, "minLength", int), _keyword(schema, "maxLength", int)
    if least or most is not None:
        parts.append(f"/(?s:.{{{least or 0},{'' if most is None else most}}})/")
    return f"({' & '.join(parts)})" if parts else None


def _searching(pattern: str) -> str:
    """A schema's pattern matches anywhere in a string, unless it is anchored."""
    before = "" if re.search(r"(?<![\[\\])\^|\\A", pattern) else ANY_TEXT
    after = "" if re.search(r"(?<!\\)\$|\\z", pattern) else ANY_TEXT
    return f"({before} {regex(pattern)} {after})"


def _only(value: list[Any] | dict[str, Any]) -> Schema:
    """The schema of a constant that has parts."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}
    members = {key: {"const": item} for key, item in value.items()}
    return {"type": "object", "properties": members, "required": list(value), "additionalProperties": False}
