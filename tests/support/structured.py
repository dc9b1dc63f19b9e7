"""Varied JSON schemas, with bounded values so that random sampling ends, and a batch of mixed constraints."""

from jumar import SamplingParams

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

END_OF_TEXT, START, EOS = 256, 257, 258


def shaped(shape, **fields):
    return SamplingParams(**{"seed": 0, "max_tokens": 600, **fields}, structured_outputs=shape)


MIXED = [
    shaped({"json": SCHEMAS[0]}, max_tokens=90, n=2, logprobs=1),
    SamplingParams(seed=1, max_tokens=40, logprobs=1),
    shaped({"regex": "(ab|cd){20}"}, max_tokens=90, temperature=0, logprobs=0),
    shaped({"json": SCHEMAS[5]}, max_tokens=90, top_k=9, repetition_penalty=1.2, logprobs=0),
    SamplingParams(seed=2, max_tokens=40, presence_penalty=1, logprobs=0),
    shaped({"regex": "[0-9]{30}", "after_token": START}, max_tokens=90, logit_bias={START: 3}, logprobs=0),
]


def together(llm):
    return [output.outputs for output in llm.generate(["abcdabab"] * len(MIXED), MIXED, use_tqdm=False)]
