"""What to put right in the child of a `fork`, which gets its parent's memory and descriptors but no threads."""

import itertools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

_Owner = TypeVar("_Owner")

_repairs: WeakKeyDictionary[Any, Callable[[Any], object]] = WeakKeyDictionary()
_numbers = itertools.count()
_forking = threading.local()  # the thread that forks is the one that lives on in the child


def after_fork(owner: _Owner, repair: Callable[[_Owner], object]) -> None:
    """Each forked child calls `repair(owner)` first of all, for as long as the owner lives."""
    _repairs[owner] = repair


def close_after_fork(*files: Any) -> None:
    """For our ends of pipes and sockets. While a child had a copy, the other end would not see them close."""
    for file in files:
        after_fork(file, type(file).close)


def fork_number() -> int:
    """During a repair, how many forks came before this one."""
    number: int = _forking.number
    return number


def _count() -> None:
    _forking.number = next(_numbers)


def _repair() -> None:
    for owner, repair in list(_repairs.items()):
        repair(owner)


os.register_at_fork(before=_count, after_in_child=_repair)
