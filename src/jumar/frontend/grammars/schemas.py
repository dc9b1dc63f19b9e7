"""Reads JSON schemas: which part of one can be enforced, and which kinds of value it allows."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any
from urllib.parse import unquote

from jumar.config.structured import FIELD
from jumar.errors import RequestError
from jumar.logs import log

Schema = Mapping[str, Any]

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_HOST = r"[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*(\.[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*)*"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P([0-9]+[YMWD]|([0-9]+D)?T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S))",
    "hostname": _HOST,
    "email": rf"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{_HOST}",
    "ipv4": r"(B\.){3}B".replace("B", "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"),
    "ipv6": "(H:){7}H|(H(:H){0,3})?::(H(:H){0,2})?".replace("H", "[0-9a-fA-F]{1,4}"),
    "uuid": "H{8}(-H{4}){3}-H{12}".replace("H", "[0-9a-fA-F]"),
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~:/?#@!$&()*+,;=-]|%[0-9a-fA-F]{2})+",
}
"""The formats that are enforced. llguidance has its own patterns for JSON; these are for other notations."""

# The keywords that hold schemas: one or a list, and a table by name.
_NESTING = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAMING = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "$schema", "discriminator"}
_BEYOND_GRAMMARS = {
    *(
        "uniqueItems",
        "contains",
        "minContains",
        "maxContains",
        "unevaluatedItems",
        "not",
        "if",
        "then",
        "else",
    ),
    *("propertyNames", "unevaluatedProperties", "dependencies", "dependentRequired", "dependentSchemas"),
}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LARGEST_BOUND = 2**62  # llguidance makes its patterns for numbers from 64-bit integers
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
# References let a small schema stand for a huge one, so the work on each is bounded.
_MOST_WORK = 50_000
_WORK_A_STEP = 50
_MOST_LISTED_KEYS = 64

_ATOM = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]?", re.DOTALL)
_LOOKS_AROUND = re.compile(r"\(\?(<?[=!]|P=|>)|\\[1-9bBZk<>]|\{,")
_GROUPING = re.compile(r"\((\?P?<\w+>|\?[a-z]*:?)?|\)")
_INNER_ANCHOR = re.compile(r"[^|]\^|\$[^|]")


def enforceable(schema: Schema, strict: bool, closed: bool = False) -> dict[str, Any]:
    """A copy with what a grammar can enforce. If it is `strict`, losing anything but annotations is an error.

    With `closed`, an object that lists properties gets no others, unless it says so.
    """
    own = schema.get("x-guidance")  # llguidance's options
    options = own if isinstance(own, dict) else {}
    strict = strict and not options.get("lenient")

    listings = iter(range(_MOST_LISTED_KEYS))

    def copy(node: Any) -> Any:
        if isinstance(node, list):
            return [copy(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "propertyNames" in node and next(listings, None) is not None:
            node = _with_listed_keys(node, schema)
        kept = {}
        for keyword, value in node.items():
            if keyword in _NESTING:
                kept[keyword] = copy(value)
            elif _is_beyond_grammars(keyword, value):
                leave_unenforced(keyword, strict)
            elif keyword in _NAMING and isinstance(value, dict):
                kept[keyword] = {name: copy(inner) for name, inner in value.items()}
            elif not _is_annotation(keyword, value):
                kept[keyword] = value
        if "discriminator" in node and "oneOf" in kept and "anyOf" not in kept:
            kept["anyOf"] = kept.pop(
                "oneOf"
            )  # The branches cannot overlap, but llguidance would not see that.
        if closed and ("properties" in kept or "patternProperties" in kept):
            kept.setdefault("additionalProperties", False)
        return kept

    try:
        return {**copy(dict(schema)), "x-guidance": options | {"lenient": not strict}}
    except RecursionError:
        raise RequestError("the schema is nested too deeply; use $defs and $ref", FIELD) from None


def leave_unenforced(keyword: str, strict: bool) -> None:
    if strict:
        raise RequestError(
            f'a strict schema has a "{keyword}" that cannot be enforced; remove that, or set strict to false '
            "to have the rest enforced",
            FIELD,
        )
    _log_once(keyword)


@cache
def _log_once(keyword: str) -> None:
    log.info('a schema has a "%s" that cannot be enforced, so answers may break it', keyword)


def _is_annotation(keyword: str, value: Any) -> bool:
    """JSON Schema makes a format that a validator does not know an annotation, as pydantic's `path` is."""
    if keyword == "format":
        return not (isinstance(value, str) and value in FORMATS)
    return keyword in _ANNOTATIONS or keyword in _BEYOND_GRAMMARS


def _is_beyond_grammars(keyword: str, value: Any) -> bool:
    if keyword == "pattern":
        return isinstance(value, str) and not _is_regular(value)
    if keyword == "patternProperties":
        return isinstance(value, dict) and not all(map(_is_regular, value))
    if keyword in _BOUNDS:
        return isinstance(value, int | float) and abs(value) > _LARGEST_BOUND
    if keyword == "multipleOf":
        return isinstance(value, int | float) and not (value < 2**31 and round(value, 6) == value)
    if keyword == "propertyNames" and isinstance(value, dict):
        return not all(_is_annotation(*item) or item == ("type", "string") for item in value.items())
    return keyword in _BEYOND_GRAMMARS and (keyword, value) != ("uniqueItems", False)


def _is_regular(pattern: str) -> bool:
    """Whether llguidance takes it. pydantic's pattern for a `Decimal`, for one, looks ahead."""
    outline = _ATOM.sub(lambda atom: atom[0] if _LOOKS_AROUND.match(atom[0]) else "a", pattern)
    return not (_LOOKS_AROUND.search(outline) or _INNER_ANCHOR.search(_GROUPING.sub("", outline)))


def _with_listed_keys(node: dict[str, Any], root: Schema) -> dict[str, Any]:
    """A dict whose keys are an enumeration, as an object with a pattern for those."""
    kinds = [kind for kind in branches(node["propertyNames"], root) if kind["type"] == "string"]
    if (
        not kinds
        or not all("enum" in kind for kind in kinds)
        or node.get("properties")
        or node.get("patternProperties")
    ):
        return node
    keys = "|".join(re.escape(key) for kind in kinds for key in kind["enum"])
    rest = {keyword: value for keyword, value in node.items() if keyword != "propertyNames"}
    values = node.get("additionalProperties", {})
    return rest | {"patternProperties": {f"^({keys})$": values}, "additionalProperties": False}


def type_of(value: Any) -> str:
    """JSON Schema's name for the type of a value."""
    return _TYPE_NAMES.get(type(value), "null")


def branches(schema: Any, root: Schema, lose: Callable[[str], None] = lambda keyword: None) -> list[Schema]:
    """The alternatives that a schema allows. Each has one `type`, and no reference or combination at its top.

    `lose` is told of each keyword that could not be kept. A malformed one counts as absent.
    """
    work = 0

    def charge(node: dict[str, Any]) -> None:
        nonlocal work
        work += _WORK_A_STEP + len(node) + sum(len(v) for v in node.values() if isinstance(v, list | dict))
        if work > _MOST_WORK:
            raise RecursionError

    def expand(node: dict[str, Any], others: tuple[Any, ...]) -> Iterator[Schema]:
        """The alternatives that fit `node`, which is flat, and all the others."""
        charge(node)
        if not others:
            yield from _by_type(node)
            return
        first, rest = others[0], others[1:]
        if not isinstance(first, dict):
            yield from () if first is False else expand(node, rest)
            return
        charge(first)
        own = dict(first)
        if isinstance(reference := own.pop("$ref", None), str):
            rest += (_referred(reference, root, lose),)
        if isinstance(parts := own.pop("allOf", None), list):
            rest += tuple(parts)
        options = own.pop("anyOf" if "anyOf" in own else "oneOf", None)
        if "oneOf" in own:
            rest += ({"oneOf": own.pop("oneOf")},)
        merged = _merged(node, own, lose)
        for option in options if isinstance(options, list) else [True]:
            yield from expand(merged, (option, *rest))

    try:
        return list(expand({}, (schema,)))
    except RecursionError:
        lose("$ref")
        return list(_by_type({}))


def _referred(reference: str, root: Schema, lose: Callable[[str], None]) -> Any:
    found: Any = root if reference.partition("/")[0] == "#" else None
    for step in unquote(reference[:1024]).split("/")[1:]:
        try:
            found = found[
                int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")
            ]
        except (LookupError, TypeError, ValueError):
            found = None
            break
    if found is None:
        lose("$ref")
    return found


def _merged(node: dict[str, Any], other: dict[str, Any], lose: Callable[[str], None]) -> dict[str, Any]:
    merged = other | node
    for keyword in node.keys() & other.keys():
        ours, theirs = node[keyword], other[keyword]
        if keyword == "type":
            merged[keyword] = [kind for kind in _types(ours) if kind in _types(theirs)]
        elif keyword == "required" and isinstance(ours, list) and isinstance(theirs, list):
            merged[keyword] = ours + theirs
        elif keyword == "properties" and isinstance(ours, dict) and isinstance(theirs, dict):
            shared = {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
            merged[keyword] = ours | theirs | shared
        elif ours != theirs:
            lose("allOf")
    return merged


def _types(given: Any) -> list[str]:
    """Those that the keyword `type` allows. Every integer is a number."""
    named = given if isinstance(given, list) else [given]
    known = [kind for kind in TYPES if kind in named or (kind == "integer" and "number" in named)]
    return known if known or given == [] else list(TYPES)


def _by_type(node: dict[str, Any]) -> Iterator[Schema]:
    values = [node["const"]] if "const" in node else node.get("enum")
    types = _types(node.get("type"))
    node = {keyword: value for keyword, value in node.items() if keyword != "enum"}
    for kind in types:
        if not isinstance(values, list):
            if kind != "integer" or "number" not in types:
                yield node | {"type": kind}
        elif own := [value for value in values if type_of(value) == kind]:
            yield {"type": kind, "enum": own}
