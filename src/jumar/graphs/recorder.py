"""Capturing a graph, as runs on the device with eager calls of modules between them, and checking its replay."""

import gc
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from jumar.errors import GraphError
from jumar.graph_reports import Hazard
from jumar.graphs.findings import AllowedHazard, Modules, Stack, intercept
from jumar.graphs.watcher import Watcher
from jumar.ops.batch import Batch
from jumar.ops.graph import GraphPool, Run


class Mismatch(GraphError):
    """A graph was captured without complaint, and is wrong."""


def require_same(what: str, eager: Tensor, replayed: Tensor, tolerance: float) -> None:
    """Compare a replay with eager execution. NaN equals NaN. `tolerance` is relative to the largest finite value."""
    if eager.shape != replayed.shape or eager.dtype != replayed.dtype:
        outlines = [f"{tensor.dtype} {tuple(tensor.shape)}" for tensor in (replayed, eager)]
        raise Mismatch(f"{what} is {outlines[0]} under replay, but {outlines[1]} in eager execution")
    eager, replayed = eager.cpu(), replayed.cpu()
    if torch.equal(eager, replayed):
        return
    if not (eager.is_floating_point() or eager.is_complex()):
        raise Mismatch(f"{what} differs from eager execution")
    if not torch.equal(eager.isnan(), replayed.isnan()):
        raise Mismatch(f"{what} has NaN where eager execution has none, or the reverse")
    error = float(torch.where((eager == replayed) | eager.isnan(), 0, (eager - replayed).abs()).max())
    if error > tolerance * float(eager.abs().nan_to_num(0, 0).max()):
        raise Mismatch(f"{what} differs from eager execution by up to {error:.3g}")


class LateHazard(GraphError):
    """Capture met a hazard on a branch that the audit had not taken, and stopped short of the device."""

    def __init__(self, hazard: Hazard, stack: Stack) -> None:
        super().__init__(str(hazard))
        self.hazard = hazard
        self.stack = stack


class PieceChanged(GraphError):
    """An eager piece returned what the captured code after it cannot take."""

    def __init__(self, piece: str, detail: str) -> None:
        super().__init__(f"the eager piece {piece or 'at the root'} {detail}")
        self.piece = piece


def _outline(value: Any) -> Any:
    return (tuple(value.shape), value.dtype) if isinstance(value, Tensor) else value


def _place(tensor: Tensor) -> tuple[int, list[int]]:
    steps = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tensor.data_ptr(), steps


class _Piece:
    def __init__(
        self, name: str, call: Callable[[], Any], result: Any, handed_back: list[bool], pool: GraphPool
    ) -> None:
        self._handed_back = handed_back
        """For each result, whether it is one of the arguments, whose memory a new value must not overwrite."""
        self._name = name
        self._call = call
        self._targets, self._structure = tree_flatten(result)
        self._outlines = list(map(_outline, self._targets))
        self._pool = pool

    def replay(self) -> None:
        values, structure = tree_flatten(self._call())
        outlines = list(map(_outline, values))
        if structure != self._structure or outlines != self._outlines:
            raise PieceChanged(self._name, f"returned {outlines}, but {self._outlines} at capture")
        for target, value, handed_back in zip(self._targets, values, self._handed_back, strict=True):
            if isinstance(value, Tensor) and _place(value) != _place(target):
                if handed_back:
                    raise PieceChanged(self._name, "returned a new tensor, but its argument at capture")
                self._pool.copy(target, value)


class Graph:
    """A captured call, ready to replay. Any graph of the same pool may overwrite the tensors of its `result`."""

    def __init__(self, steps: list[Run | _Piece], result: Any) -> None:
        self._steps = steps
        self.runs = [step for step in steps if isinstance(step, Run)]
        self.has_pieces = len(self.runs) < len(steps)
        self.result = result

    def refresh(self, batch: Batch) -> None:
        for run in self.runs:
            run.refresh(batch)

    def replay(self) -> Any:
        for step in self._steps:
            step.replay()
        return self.result


class Recorder:
    def __init__(self, pool: GraphPool, modules: Modules, device: torch.device) -> None:
        self.captured_runs = 0
        self.failed_in: Stack = ()
        """The modules that were being captured when the last capture raised."""
        self._pool = pool
        self._modules = modules
        self._device = device

    def capture(
        self,
        run: Callable[[], Any],
        pieces: Collection[str],
        allowed: AllowedHazard | None = None,
        refresh_from: Batch | None = None,
    ) -> Graph:
        """Runs that feed a piece are replayed on the way, so they too need `refresh_from` where replays do."""
        recording = _Recording(self._pool, self._device, pieces, allowed, refresh_from)
        collecting = gc.isenabled()
        gc.disable()  # a finalizer that touches the device would invalidate the capture
        try:
            with torch.inference_mode(False), torch.no_grad(), intercept(self._modules, recording.follow):
                return recording.record(run)
        finally:
            self.captured_runs += sum(isinstance(step, Run) for step in recording.steps)
            self.failed_in = recording.failed_in
            if collecting:
                gc.enable()


class _Recording:
    def __init__(
        self,
        pool: GraphPool,
        device: torch.device,
        pieces: Collection[str],
        allowed: AllowedHazard | None,
        refresh_from: Batch | None,
    ) -> None:
        self.steps: list[Run | _Piece] = []
        self.failed_in: Stack = ()
        self._refresh_from = refresh_from
        self._pool = pool
        self._pieces = pieces
        self._watching: ExitStack | None = None  # set while a run is being captured
        stack: list[str] = []

        def refuse(hazard: Hazard) -> None:
            if not (allowed and allowed(hazard, tuple(stack))):
                raise LateHazard(hazard, tuple(stack))

        self._watcher = Watcher(device, stack, refuse)

    def record(self, run: Callable[[], Any]) -> Graph:
        self._begin()
        try:
            result = run()
        except BaseException:
            if self._watching:
                with suppress(Exception):  # the first error is the one that names the cause
                    self._end()
            raise
        self.steps.append(self._end())
        return Graph(self.steps, tree_map_only(Tensor, self._pool.alias, result))

    def follow(self, name: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._watching:
            return forward(*args, **kwargs)
        if name in self._pieces:
            return self._run_between(name, forward, args, kwargs)
        self._watcher.stack.append(name)
        try:
            return forward(*args, **kwargs)
        except Exception:
            if self._watching and not self.failed_in:
                self.failed_in = tuple(self._watcher.stack)
            raise
        finally:
            self._watcher.stack.pop()

    def _begin(self) -> None:
        self._pool.begin()
        self._watching = ExitStack()
        self._watching.enter_context(self._watcher.watching())

    def _end(self) -> Run:
        watching, self._watching = self._watching, None
        assert watching
        watching.close()
        return self._pool.end()

    def _run_between(self, name: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        before = self._end()
        self.steps.append(before)
        if self._refresh_from:
            before.refresh(self._refresh_from)
        before.settle()
        fixed_args, fixed_kwargs = tree_map_only(Tensor, self._pool.alias, (args, kwargs))
        given = tree_flatten((args, kwargs))[0]

        def is_argument(value: Any) -> bool:
            return any(value is argument for argument in given)

        def place(value: Tensor) -> Tensor:
            """An argument that is handed back stays itself, so that later writes to it reach both names."""
            return value if is_argument(value) else self._pool.adopt(value)

        result = tree_map_only(Tensor, place, forward(*args, **kwargs))
        targets = tree_map_only(Tensor, self._pool.alias, result)
        handed_back = list(map(is_argument, tree_flatten(result)[0]))
        self.steps.append(
            _Piece(name, lambda: forward(*fixed_args, **fixed_kwargs), targets, handed_back, self._pool)
        )
        self._begin()
        return result
