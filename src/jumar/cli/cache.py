"""`jumar cache`: lists or clears the saved starts."""

import argparse
import time

from jumar.cli.flags import Flag
from jumar.errors import ConfigError
from jumar.executor.startup_cache.store import Store, Unusable
from jumar.logs import format_bytes

FLAGS: list[Flag] = []


def _store() -> Store:
    try:
        return Store()
    except Unusable as error:
        raise ConfigError(f"The cache cannot be found: {error}.") from None


def show(_: argparse.Namespace) -> None:
    store = _store()
    entries = store.entries()
    for entry in entries:
        last_used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        print(f"{last_used}  {format_bytes(entry.size):>10}  {entry.model}")
    print(
        f"{format_bytes(sum(entry.size for entry in entries))} of {format_bytes(store.cap)} in {store.folder}"
    )


def clear(arguments: argparse.Namespace) -> None:
    store = _store()
    try:
        store.clear()
    except (Unusable, OSError) as error:
        raise ConfigError(f"The cache cannot be cleared: {error}. Delete {store.folder} yourself.") from None
    show(arguments)
