"""Graphs on a CPU: tapes of kernel launches, with torch's own operators as Python entries between them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from jumar.backends.cpu.launcher import CpuLauncher, current_recording, unobserved
from jumar.backends.cpu.memory import Arena
from jumar.backends.cpu.native import Kernels
from jumar.ops.dispatch import DispatchMode, tensors_in
from jumar.ops.graph import GraphPool, Run


def _call_into(op: Callable[..., Any], args: Any, kwargs: Any, targets: list[Tensor | None]) -> None:
    for target, value in zip(targets, tree_leaves(op(*args, **kwargs)), strict=True):
        if target is not None:
            if target.shape != value.shape:
                raise RuntimeError(
                    f"{op} gave shape {tuple(value.shape)}; it was {tuple(target.shape)} at capture."
                )
            target.copy_(value)


@cache
def _with_out(op: Any) -> Any:
    """The overload that writes the same result where it is told to, which saves an allocation and a copy."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(given.name, str(given.type)) for given in overload._schema.arguments if not given.is_out]

    if op._schema.is_mutable or not (torch.Tag.pointwise in op.tags or op is torch.ops.aten.cat.default):
        return None
    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        if [given.name for given in other._schema.arguments if given.is_out] == ["out"] and inputs(
            other
        ) == inputs(op):
            return other
    return None


class Tape(Run):
    """A CPU graph. Launches are recorded without running. A torch operator must run to show what it returns,
    so the launches before it are run first, and it sees real values."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self._entries: list[Callable[[], None]] = []
        self._settled = 0  # entries that have already run
        self._launches: list[bytes] = []
        self._kernels: Kernels | None = None
        self._sealed: list[bytes] = []
        self.held: list[Tensor] = []  # the tape has only their addresses

    def replay(self) -> None:
        for entry in self._entries:
            entry()

    @property
    def is_native(self) -> bool:
        """Whether it is one native call, with no Python entry."""
        return len(self._entries) == len(self._sealed) == 1

    def launches(self) -> Iterator[tuple[str, str, tuple[Any, ...]]]:
        assert self._kernels
        return self._kernels.decode(b"".join(self._sealed))

    def settle(self) -> None:
        self.seal()
        for entry in self._entries[self._settled :]:
            entry()
        self._settled = len(self._entries)

    def seal(self) -> None:
        """Join the latest launches into one native call."""
        if self._launches and self._kernels:
            self._sealed.append(b"".join(self._launches))
            self._entries.append(partial(self._kernels.run, self._sealed[-1]))
            self._launches = []

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        with unobserved():
            return self.arena.empty(shape, dtype)

    def add_launch(self, kernels: Kernels, launch: bytes, tensors: list[Tensor]) -> None:
        if kernels is not self._kernels:
            self.seal()
            self._kernels = kernels
        self._launches.append(launch)
        with unobserved():
            self.held += [tensor.detach() for tensor in tensors if not self.arena.owns(tensor)]

    def add_call(self, function: Callable[..., None], tensors: Sequence[Tensor]) -> None:
        self.seal()
        self._entries.append(partial(function, *map(self.arena.alias, tensors)))

    def add_operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is torch.ops.aten.lift_fresh.default:
            op = torch.ops.aten.clone.default  # a constant, which each replay must find unmodified
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        self.settle()
        result = op(*args, **kwargs)
        inputs = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(args, kwargs)}
        moved: dict[int, Tensor] = {}

        def move_to_arena(value: Tensor) -> Tensor:
            if value.untyped_storage().data_ptr() in inputs:
                return value
            moved[id(value)] = self.arena.empty(value.shape, value.dtype, value.stride()).copy_(value)
            return moved[id(value)]

        placed = tree_map_only(Tensor, move_to_arena, result)
        if moved or op._schema.is_mutable:
            alias = self.arena.alias
            targets = [alias(moved[id(leaf)]) if id(leaf) in moved else None for leaf in tree_leaves(result)]
            args, kwargs = tree_map_only(Tensor, alias, (args, kwargs))
            if isinstance(result, Tensor) and (direct := _with_out(op)):
                self._entries.append(partial(direct, *args, **kwargs, out=targets[0]))
            else:
                self._entries.append(partial(_call_into, op, args, kwargs, targets))
            self._settled += 1
        return placed


class _OperatorRecorder(DispatchMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return self._tape.add_operator(op, args, kwargs)


class TapePool(GraphPool):
    def __init__(self, launcher: CpuLauncher) -> None:
        self._launcher = launcher
        self._arena = Arena()
        self._recording = ExitStack()

    def begin(self) -> None:
        self._tape = Tape(self._arena)
        self._recording.callback(current_recording.reset, current_recording.set(self._tape))
        self._recording.enter_context(_OperatorRecorder(self._tape))

    def end(self) -> Tape:
        self._recording.close()
        self._tape.seal()
        return self._tape

    def adopt(self, tensor: Tensor) -> Tensor:
        # The copy keeps the original's order of axes, as later views may depend on it.
        strides = torch.empty_like(tensor).stride()
        copy = self._arena.empty(tensor.shape, tensor.dtype, strides)
        self.copy(copy, tensor)
        return copy

    def alias(self, tensor: Tensor) -> Tensor:
        return self._arena.alias(tensor)

    def copy(self, target: Tensor, source: Tensor) -> None:
        live = self._launcher.live_count(len(target)) if target.dim() else None
        if live is None:
            target.copy_(source)
        else:
            target[: int(live)].copy_(source[: int(live)])
