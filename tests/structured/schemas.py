"""Varied schemas. They bound their values, so that a model that draws at random comes to an end."""

WORD = {"type": "string", "maxLength": 6}
SMALL = {"type": "integer", "minimum": -40, "maximum": 1200}


def record(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def some(items, least=0, most=3):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


# These two bound neither the digits nor the depth.
FRACTION = {"type": "number", "minimum": -1.5, "maximum": 2.25}
CHAIN = record(value=SMALL, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]})

SCHEMAS = [
    record(name=WORD, age=SMALL),
    record(["b"], a={"type": "boolean"}, b={"type": "null"}, c=WORD),
    record(**{'quo"te': SMALL, "naïve 名": WORD, "a/b\\c": {"const": "\n"}}),
    record(outer=record(inner=record(leaf=some(SMALL, 1)))),
    record(day={"type": "string", "format": "date"}, host={"type": "string", "format": "ipv4"}),
    some(record(id=SMALL, tags=some(WORD, 0, 2)), 1, 2),
    some(some({"type": "boolean"}, 2, 2), 2, 3),
    {"type": "array", "prefixItems": [SMALL, WORD, {"const": [1]}], "items": False, "minItems": 3},
    {"enum": ["red", "rød", 3, None, {"a": [1.5]}, True]},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3,5}$"},
    {"type": "string", "minLength": 3, "maxLength": 5},
    {"type": "string", "format": "uuid"},
    {"type": "integer", "exclusiveMinimum": 7, "maximum": 700, "multipleOf": 7},
    FRACTION,
    {"type": ["string", "null"], "maxLength": 2},
    {"anyOf": [WORD, SMALL, some(SMALL, 1, 2)]},
    {"oneOf": [record(kind={"const": "cat"}, lives=SMALL), record(kind={"const": "dog"}, name=WORD)]},
    {"allOf": [SMALL, {"minimum": 100}, {"maximum": 130}]},
    {"$defs": {"point": record(x=SMALL, y=SMALL)}, **some({"$ref": "#/$defs/point"}, 2, 2)},
    CHAIN,
]
