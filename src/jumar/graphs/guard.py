"""Checks, before a replay, that a module still holds what its graph reads."""

import operator
from collections.abc import Collection
from itertools import compress
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from jumar.graphs.findings import Modules
from jumar.ops.dispatch import tensors_in

_MEMBERS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BOOKKEEPING = vars(nn.Module()).keys() - {"training", *_HOOKS}
_DEPTH, _THOROUGH_DEPTH = 2, 4
_address = operator.methodcaller("data_ptr")


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _contents(value: set[Any] | np.ndarray) -> Any:
    return frozenset(value) if isinstance(value, set) else (value.shape, value.tobytes())


def _is_record(value: Any) -> bool:
    """An object that carries settings or tensors, such as a model's config."""
    return hasattr(value, "__dict__") and not (callable(value) or isinstance(value, Tensor | ModuleType))


class TrackedModule(nn.Module):
    """A module whose attributes a guard need not look at again until one has been set."""

    changes = 0
    """Counts every such assignment, and every new submodule of any module."""

    def __setattr__(self, name: str, value: Any) -> None:
        TrackedModule.count()
        super().__setattr__(name, value)

    @staticmethod
    def count(*_: object) -> None:
        TrackedModule.changes += 1


register_module_module_registration_hook(TrackedModule.count)


class Guard:
    """Watches tensors and submodules. A `thorough` one also watches Python values and tensors' layouts.

    A step's weights push everything else out of the caches, so each object looked at costs several misses. The
    checks are therefore flat lists under `map`, and leave out the attributes whose changes a `TrackedModule` counts.
    """

    def __init__(self, modules: Modules, thorough: bool = False, skip: Collection[str] = ()) -> None:
        self._thorough = thorough
        self._skip = skip
        self._describe = _layout if thorough else _address
        self._names: list[str] = []
        self._holders: list[Any] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._lengths: list[tuple[str, Any, int]] = []
        self._snapshots: list[tuple[str, Any, Any]] = []
        self._tensor_names: list[str] = []
        self.tensors: list[Tensor] = []
        self._untracked_tensors: list[Tensor] = []
        depth = _THOROUGH_DEPTH if thorough else _DEPTH
        for path, module in modules.items():
            attributes, first_tensor = vars(module), len(self.tensors)
            for holder in (attributes, *(attributes[members] for members in _MEMBERS)):
                if thorough:
                    self._lengths.append((f"the attributes of {path or 'the root'}", holder, len(holder)))
                for key in holder.keys() - (_BOOKKEEPING if holder is attributes else set()):
                    self._watch(f"{path}.{key}".lstrip("."), holder, key, depth)
            if thorough or not isinstance(module, TrackedModule):
                self._untracked_tensors += self.tensors[first_tensor:]
        tracked = {id(vars(m)["_modules"]) for m in modules.values()}
        tracked |= {id(vars(m)) for m in modules.values() if isinstance(m, TrackedModule)}
        self._slots = self._holders, self._keys, self._values
        untracked = [thorough or id(holder) not in tracked for holder in self._holders]
        self._untracked_slots = tuple(list(compress(column, untracked)) for column in self._slots)
        self._changes_seen = TrackedModule.changes
        self._descriptions = list(map(self._describe, self.tensors))
        self._untracked_descriptions = list(map(self._describe, self._untracked_tensors))
        # While these hold the old memory, nothing else can come to have its address.
        self.held = [tensor.detach() for tensor in self.tensors]

    def _watch(self, name: str, holder: Any, key: Any, depth: int) -> None:
        value = holder[key]
        nested = isinstance(value, list | dict) and depth > 0
        tensors = tensors_in(value) if isinstance(value, Tensor | tuple) or nested else []
        if name in self._skip or not (tensors or self._thorough or isinstance(value, nn.Module)):
            return
        self._names.append(name)
        self._holders.append(holder)
        self._keys.append(key)
        self._values.append(value)
        if self._thorough and depth > 0 and not nested:
            nested = isinstance(value, tuple) or _is_record(value)
            value = vars(value) if nested and not isinstance(value, tuple) else value
        if isinstance(value, set | np.ndarray):
            self._snapshots.append((name, value, _contents(value)))
        elif nested:
            self._lengths.append((name, value, len(value)))
            for inner in value if isinstance(value, dict) else range(len(value)):
                self._watch(f"{name}[{inner!r}]", value, inner, depth - 1)
        else:
            self.tensors += tensors
            self._tensor_names += [name] * len(tensors)

    def changed(self, in_passing: bool = False) -> list[str]:
        """The names of whatever was replaced, moved or resized.

        `in_passing` skips the changes that `TrackedModule` does not count, such as its tensor being given other
        memory, or a layer being deleted. No forward pass makes them, so the check can wait for a new sequence.
        """
        changes = TrackedModule.changes
        (holders, keys, values), looked_at, descriptions = (
            (self._untracked_slots, self._untracked_tensors, self._untracked_descriptions)
            if in_passing and changes == self._changes_seen
            else (self._slots, self.tensors, self._descriptions)
        )
        try:
            if (
                all(map(operator.is_, map(operator.getitem, holders, keys), values))
                and list(map(self._describe, looked_at)) == descriptions
                and all(len(value) == length for _, value, length in self._lengths)
                and all(_contents(value) == contents for _, value, contents in self._snapshots)
            ):
                self._changes_seen = changes
                return []
        except LookupError:
            pass
        slots = zip(self._names, self._holders, self._keys, self._values, strict=True)
        tensors = zip(self._tensor_names, self.tensors, self._descriptions, strict=True)
        return [
            *(name for name, holder, key, value in slots if not _still_holds(holder, key, value)),
            *(name for name, tensor, description in tensors if self._describe(tensor) != description),
            *(name for name, value, length in self._lengths if len(value) != length),
            *(name for name, value, contents in self._snapshots if _contents(value) != contents),
        ]

    def rebind(self) -> None:
        """Put each watched value back where it was."""
        for _, value, length in self._lengths:
            if isinstance(value, list):
                del value[length:]
        for holder, key, value in zip(self._holders, self._keys, self._values, strict=True):
            if isinstance(holder, dict) or (isinstance(holder, list) and key < len(holder)):
                holder[key] = value


def _still_holds(holder: Any, key: Any, value: Any) -> bool:
    try:
        return holder[key] is value
    except LookupError:
        return False
