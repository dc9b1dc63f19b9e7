"""Dataclass fields that check themselves: a field's annotation and rules are all that is written for it."""

import difflib
import math
import numbers
import operator
import os
import reprlib
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import cache, wraps
from typing import Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

from jumar.errors import RequestError

_Class = TypeVar("_Class", bound=type)

_LONGEST_TYPO = 256
_NOUNS = {
    bool: "True or False",
    int: "an integer",
    float: "a finite number",
    str: "a string",
    list: "a list",
    dict: "a dict",
    Callable: "a function",
}


@dataclass(frozen=True)
class FieldRules:
    help: str
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    prepare: Callable[[Any], Any] | None = None
    """Turns other spellings into the declared type, and passes on whatever it does not recognise."""
    checked: bool = True
    """False where the value's reader checks it."""


def option(default: Any, help: str, **rules: Any) -> Any:
    """Declare a field. With `MISSING` as its default it is required."""
    return field(default=default, metadata={"rules": FieldRules(help, **rules)})


@dataclass(frozen=True)
class Declaration:
    name: str
    default: Any
    kinds: tuple[Any, ...]
    """The members of the annotation's union, None left out."""
    optional: bool
    rules: FieldRules

    @property
    def required(self) -> bool:
        return self.default is MISSING

    def normalize(self, given: Any) -> Any:
        """The value in its declared type; None stands for the default. Raises ValueError."""
        if not self.rules.checked:
            return given
        value = given
        if value is None and not (self.optional or self.required):
            value = self.default
        if self.rules.prepare:
            value = self.rules.prepare(value)
        if value is None and self.optional:
            return None
        for kind in self.kinds:
            try:
                converted = _convert(value, kind)
            except (TypeError, OverflowError):
                continue
            if self._in_range(converted):
                return converted
        raise ValueError(f"{self.name} must be {self._expectation()}, got {brief(given)}")

    def _bounds(self) -> list[tuple[str, Callable[[Any, Any], bool], float]]:
        bounds = [
            ("at least", operator.ge, self.rules.at_least),
            ("above", operator.gt, self.rules.above),
            ("at most", operator.le, self.rules.at_most),
        ]
        return [(words, holds, bound) for words, holds, bound in bounds if bound is not None]

    def _in_range(self, value: Any) -> bool:
        return all(holds(value, bound) for _, holds, bound in self._bounds())

    def _expectation(self) -> str:
        # A description with a clause goes last, or the clause would swallow what follows.
        kinds = " or ".join(sorted(map(_describe, self.kinds), key=lambda text: "," in text))
        bounds = " and ".join(f"{words} {bound}" for words, _, bound in self._bounds())
        return f"{kinds} that is {bounds}" if bounds else kinds


@cache
def declarations(owner: type) -> tuple[Declaration, ...]:
    found = []
    for member in fields(owner):
        is_union = get_origin(member.type) in (Union, types.UnionType)
        members = get_args(member.type) if is_union else (member.type,)
        kinds = tuple(kind for kind in members if kind is not type(None))
        optional = len(kinds) < len(members)
        found.append(Declaration(member.name, member.default, kinds, optional, member.metadata["rules"]))
    return tuple(found)


def normalize_fields(instance: object, error: Callable[[str, str], Exception]) -> None:
    """Normalize every field in place, frozen or not. A wrong one raises `error(message, field name)`."""
    owner: type = type(instance)
    for declared in declarations(owner):
        try:
            value = declared.normalize(getattr(instance, declared.name))
        except ValueError as problem:
            raise error(str(problem), declared.name) from None
        object.__setattr__(instance, declared.name, value)


class Lacking(NamedTuple):
    """A keyword of vLLM's that is accepted only while it asks for nothing."""

    neutral: tuple[Any, ...] = ()
    """The values besides None that ask for nothing."""
    remedy: str = "leave it out"


def check_keywords(given: Mapping[str, Any], known: Mapping[str, Lacking]) -> None:
    """Raises `RequestError` for a keyword that asks for something, and `TypeError` for an unknown one."""
    for name, value in given.items():
        if name not in known:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        comparable = isinstance(value, numbers.Number | str | list | dict)  # an array's == gives no bool
        if value is not None and not (comparable and value in known[name].neutral):
            raise RequestError(f"{name} is not supported; {known[name].remedy}", name)


def also_accepts(known: Mapping[str, Lacking]) -> Callable[[_Class], _Class]:
    """Has a dataclass check these keywords. They become no fields, so nobody can set one later."""

    def decorate(owner: Any) -> Any:
        own = owner.__init__

        @wraps(own)
        def init(self: Any, *args: Any, **keywords: Any) -> None:
            foreign = {name: keywords.pop(name) for name in known.keys() & keywords.keys()}
            own(self, *args, **keywords)
            if "best_of" in foreign and foreign["best_of"] == self.n:  # all that are sampled are returned
                del foreign["best_of"]
            check_keywords(foreign, known)

        owner.__init__ = init
        return owner

    return decorate


def suggestion(typo: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, if any is near."""
    nearest = difflib.get_close_matches(typo[:_LONGEST_TYPO], list(known), n=1, cutoff=0.75)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def brief(value: object) -> str:
    """A repr that is short enough for a message, whatever was passed."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return "a huge number"


def _convert(value: Any, kind: Any) -> Any:
    if type(value) is kind and (kind in (int, str) or (kind is float and math.isfinite(value))):
        return value  # the items of a long list
    origin, arguments = get_origin(kind), get_args(kind)
    if hasattr(value, "tolist"):  # numpy's and torch's scalars and arrays
        value = value.tolist()
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if kind is bool and isinstance(value, bool):
        return value
    if kind is int and is_number and value % 1 == 0:
        return int(value)
    if kind is float and is_number and math.isfinite(value):
        return float(value)
    if kind is str and isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if origin is Literal and isinstance(value, str) and value in arguments:
        return value
    if origin is list and isinstance(value, list | tuple | set | frozenset | range):
        return [_convert(item, arguments[0]) for item in value]
    if origin is dict and isinstance(value, Mapping):
        key_kind, item_kind = arguments
        return {
            _convert(key, key_kind): item if item_kind is Any else _convert(item, item_kind)
            for key, item in value.items()
        }
    if origin is Callable and callable(value):
        return value
    raise TypeError


def _describe(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return "one of " + ", ".join(arguments)
    if origin is list:
        return f"a list, each item {_describe(arguments[0])}"
    if origin is dict and arguments[1] is not Any:
        return f"a dict from {_describe(arguments[0])} to {_describe(arguments[1])}"
    return _NOUNS[origin or kind]
