"""Noting which keys of config.json are read, so that an override of any other can be refused."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

Key = tuple[str, ...]
"""The names that lead to a value, such as `("rope_parameters", "factor")`."""

_reads: ContextVar[set[Key] | None] = ContextVar("reads", default=None)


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
    """Settings that note each key that is looked up. So do those nested in them, and their unions with `|`."""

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
