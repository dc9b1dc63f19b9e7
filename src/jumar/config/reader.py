"""Reading the fields of a config, such as config.json: checking each, and noting which are read.

An override of a key that nothing reads can then be refused.
"""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from jumar.config.declarations import brief
from jumar.errors import MissingFeature, ModelError

Key = tuple[str, ...]
"""The names that lead to a value, such as `("rope_parameters", "factor")`."""

_reads: ContextVar[set[Key] | None] = ContextVar("reads", default=None)


@dataclass(frozen=True)
class ConfigReader:
    """Checked access to a JSON object. A null or absent key takes the default given, or else is an error."""

    values: dict[str, Any]
    origin: str = "config.json"
    remedy: str = "Correct it, or use hf_overrides."
    error: Callable[[str], Exception] = ModelError

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def size(self, key: str, default: int | None = None, least: int = 1, most: float = 2**31 - 1) -> int:
        """A whole number, which some files write as 2.0."""
        value = self.get(key, default)
        if not _is_number(value) or value % 1 or not least <= value <= most:
            bounds = f"from {least} to {most}" if most < math.inf else f"of at least {least}"
            raise self.refuse(key, f"a whole number {bounds}")
        return int(value)

    def number(self, key: str, default: float | None = None, positive: bool = False) -> float:
        value = self.get(key, default)
        if not _is_number(value) or value < 0 or (positive and value == 0):
            raise self.refuse(key, "a positive number" if positive else "a number of at least 0")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.refuse(key, "true or false")
        return bool(value)

    def list_of(self, key: str, kind: type, wanted: str) -> list[Any]:
        """A lone item stands for a list of one, and null for an empty one."""
        value = self.get(key, [])
        items = list(value) if isinstance(value, list | tuple) else [value]
        if any(type(item) is not kind for item in items):
            raise self.refuse(key, wanted)
        return items

    def refuse(self, key: str, wanted: str) -> Exception:
        found = brief(self.values[key]) if key in self.values else "missing"
        return self.error(f"{key} in {self.origin} must be {wanted}, but is {found}. {self.remedy}".rstrip())

    def lacks(self, key: str, implemented: str) -> Exception:
        """For a choice that may be sound, but that Jumar's own class for the model does not implement."""
        if not isinstance(value := self.values.get(key), str):
            return self.refuse(key, implemented)
        return MissingFeature(
            f"{key} is {brief(value)}, and Jumar's own class for this model has only {implemented}."
        )


def _is_number(value: Any) -> bool:
    """Finite, and within the range of a float."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max


@contextmanager
def noting_reads() -> Iterator[set[Key]]:
    reads: set[Key] = set()
    token = _reads.set(reads)
    try:
        yield reads
    finally:
        _reads.reset(token)


def is_noting() -> bool:
    return _reads.get() is not None


def note_read(*key: str) -> None:
    if (reads := _reads.get()) is not None:
        reads.add(key)


def holds_settings(key: Key, value: Any) -> bool:
    """Whether this is a dict whose keys are settings, and not data such as `id2label`."""
    is_named = key[0] == "rope_parameters" or key[-1] in ("text_config", "vision_config")
    return isinstance(value, Mapping) and (is_named or "model_type" in value)


class Watched(dict[str, Any]):
    """A config that notes each key that is looked up. So do those nested in it, and its unions with `|`."""

    def __init__(self, values: Mapping[str, Any], place: Key = ()) -> None:
        super().__init__(values)
        self.place = place
        for name, value in self.items():
            if holds_settings((*place, name), value):
                self[name] = Watched(value, (*place, name))

    def __getitem__(self, name: str) -> Any:
        note_read(*self.place, name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        note_read(*self.place, name)
        return super().get(name, default)

    def __or__(self, other: Any) -> Any:
        return Watched({**self, **other}, self.place)

    def __ror__(self, other: Any) -> Any:
        return Watched({**other, **self}, self.place)
