"""`audit` and `capture` for any module, outside the engine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from jumar.config.graphs import GraphMode
from jumar.errors import GraphError
from jumar.graph_reports import Fallback, Hazard, graph_report
from jumar.graphs.findings import OUTSIDE, audit_pass
from jumar.graphs.guard import Guard
from jumar.graphs.recorder import Graph, LateHazard, Mismatch, PieceChanged, Recorder, require_same
from jumar.logs import log
from jumar.ops.backend import backend_of
from jumar.ops.dispatch import tensors_in

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, slice, range)


def audit(module: nn.Module, *inputs: Any, **keywords: Any) -> list[Hazard]:
    """Everything in `module(*inputs)` that a graph cannot hold. The module and inputs are left as they were."""
    modules = _modules_of(module)
    with torch.inference_mode(False), _ModuleState(Guard(modules, thorough=True)).preserved():
        args, kwargs = _clone((inputs, keywords))
        return list(
            audit_pass(lambda: module(*args, **kwargs), modules, _device(module, args, kwargs)).hazards
        )


def capture(module: nn.Module, *inputs: Any, **keywords: Any) -> "CapturedModule":
    """Audit, capture and verify `module(*inputs)`, and return a callable that replays it."""
    return CapturedModule(module, inputs, keywords)


def _modules_of(module: nn.Module) -> dict[str, nn.Module]:
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected an nn.Module, got {type(module).__name__}; wrap it in one")
    return dict(module.named_modules())


def _autocast(device: torch.device) -> torch.dtype | None:
    active = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if active else None


def _clone(values: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), values)


def _device(module: nn.Module, *inputs: Any) -> torch.device:
    devices = [t.device for t in (*module.parameters(), *module.buffers(), *tensors_in(inputs))]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


class _ModuleState:
    """What running a module may change: its attributes, its buffers' values and the random generator."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.buffers = [tensor for tensor in self.guard.tensors if not isinstance(tensor, nn.Parameter)]
        self._saved = _clone(self.buffers)
        self._random = torch.get_rng_state()

    def reset_values(self) -> None:
        torch.set_rng_state(self._random)
        with torch.no_grad():
            for buffer, saved in zip(self.buffers, self._saved, strict=True):
                if buffer.shape == saved.shape and not torch.equal(buffer, saved):
                    buffer.copy_(saved)

    @contextmanager
    def preserved(self) -> Iterator["_ModuleState"]:
        try:
            yield self
        finally:
            self.guard.rebind()
            self.reset_values()


def _other_inputs(inputs: list[Any]) -> Iterator[list[Any]]:
    """Inputs to verify with, as a broken graph passes on its own: the same values reordered, then new ones."""
    generator = torch.Generator().manual_seed(0)

    def shuffled(tensor: Tensor) -> Tensor:
        values = tensor.cpu().flatten()
        return values[torch.randperm(len(values), generator=generator)].view(tensor.shape).to(tensor.device)

    def resampled(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return torch.randn(tensor.shape, generator=generator).to(tensor.dtype).to(tensor.device)
        return ~tensor if tensor.dtype == torch.bool else shuffled(tensor) // 2

    for change in (shuffled, resampled):
        yield tree_map_only(Tensor, change, inputs)


class CapturedModule:
    """Replays a module's graph when called like it. Results are the caller's own, and carry no gradients.

    Another shape, dtype or device raises a RuntimeError. A moved weight, or a changed attribute or Python
    argument, brings a fresh capture.
    """

    def __init__(self, module: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.module = module
        self._steps = {"replayed": 0, "eager": 0}
        self._extra_pieces: frozenset[str] = frozenset()
        leaves, self._structure = tree_flatten((inputs, dict(sorted(keywords.items()))))
        with torch.inference_mode(False), torch.no_grad():
            self._prepare(leaves)

    @property
    def report(self) -> dict[str, Any]:
        mode = GraphMode.NONE if not self._graph else GraphMode.PIECEWISE if self._pieces else GraphMode.FULL
        sizes = [len(tensor) for tensor in tensors_in(self._inputs)[:1] if self._graph and tensor.dim()]
        return graph_report(
            mode, sizes, self._verified, self._hazards, self._pieces, self._fallbacks, self._steps
        )

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        leaves, structure = tree_flatten((inputs, dict(sorted(keywords.items()))))
        with torch.inference_mode(False), torch.no_grad():
            changed = self._check_inputs(leaves, structure) or self._guard.changed()
            if changed or _autocast(self._device) != self._autocast:
                self._prepare(leaves)
            while self._graph and not self._writes_to_shared_input(leaves):
                # A piece can end a replay half way, after buffers have been written.
                before = _ModuleState(self._guard) if self._pieces else None
                try:
                    result = self._replay(self._graph, leaves)
                except PieceChanged as error:
                    assert before
                    before.reset_values()
                    self._extra_pieces |= self._findings.widen(error.piece)
                    self._prepare(leaves)
                else:
                    self._steps["replayed"] += 1
                    return result
            self._steps["eager"] += 1
            return self._eager(leaves)

    def _check_inputs(self, leaves: list[Any], structure: Any) -> bool:
        """Whether a Python argument differs from the one that the graph holds."""
        if structure != self._structure:
            raise GraphError(
                "The arguments are arranged differently than at capture. Capture again for this call."
            )
        changed = False
        for index, (given, captured) in enumerate(zip(leaves, self._inputs, strict=True)):
            if not (isinstance(given, Tensor) and isinstance(captured, Tensor)):
                changed |= type(given) is not type(captured) or (
                    isinstance(given, _PLAIN) and given != captured
                )
                continue
            for quality in ("shape", "dtype", "device"):
                if getattr(given, quality) != getattr(captured, quality):
                    raise GraphError(
                        f"Input {index} has {quality} {getattr(given, quality)}, but the graph was captured with "
                        f"{getattr(captured, quality)}. Pad or convert the input, or capture again."
                    )
        return changed

    def _writes_to_shared_input(self, leaves: list[Any]) -> bool:
        """The graph has a buffer for each input, so a write to one would not show in the other."""
        storages = [tensor.untyped_storage().data_ptr() for tensor in tensors_in(leaves)]
        return any(storages.count(storages[index]) > 1 for index in self._written_inputs)

    def _eager(self, leaves: list[Any]) -> Any:
        args, kwargs = tree_unflatten(leaves, self._structure)
        return self.module(*args, **kwargs)

    def _replay(self, graph: Graph, leaves: list[Any]) -> Any:
        pairs = list(zip(tensors_in(self._inputs), tensors_in(leaves), strict=True))
        for buffer, given in pairs:
            buffer.copy_(given)
        result = _clone(graph.replay())
        for index in self._written_inputs:
            pairs[index][1].copy_(pairs[index][0])
        return result

    def _prepare(self, leaves: list[Any]) -> None:
        modules = _modules_of(self.module)
        self._graph: Graph | None = None
        self._verified = False
        self._fallbacks: list[Fallback] = []
        self._inputs = _clone(leaves)
        device = self._device = _device(self.module, leaves)
        self._autocast = _autocast(device)
        with _ModuleState(Guard(modules, thorough=True)).preserved() as state:
            trial = _clone(leaves)
            versions = [tensor._version for tensor in tensors_in(trial)]
            self._findings = audit_pass(lambda: self._eager(trial), modules, device)
            self._written_inputs = [i for i, t in enumerate(tensors_in(trial)) if t._version != versions[i]]
            self._hazards = list(self._findings.hazards)
            self._pieces = self._findings.pieces | self._extra_pieces
            try:
                self._capture(modules, device, leaves, state)
            except Mismatch as error:
                self._give_up(
                    str(error), "Look for Python state that the module reads or changes as it runs."
                )
            own_changes = state.guard.changed()
        self._guard = Guard(modules, thorough=True, skip=own_changes)

    def _capture(
        self, modules: dict[str, nn.Module], device: torch.device, leaves: list[Any], state: _ModuleState
    ) -> None:
        if opaque := [leaf for leaf in leaves if not isinstance(leaf, (Tensor, *_PLAIN))]:
            reason = f"a graph cannot see changes inside an argument of type {type(opaque[0]).__name__}"
            return self._give_up(reason, "Pass tensors and plain values, in lists, tuples or dicts.")
        if "" in self._findings.leaky and not self._pieces:
            return self._give_up(
                "the module returns more than tensors", "Return tensors, in lists, tuples or dicts."
            )
        backend = backend_of(device)(device.index or 0)
        while not self._pieces & {"", OUTSIDE}:
            for buffer, given in zip(tensors_in(self._inputs), tensors_in(leaves), strict=True):
                buffer.copy_(given)
            try:
                recorder = Recorder(backend.graph_pool(), modules, device)
                graph = recorder.capture(lambda: self._eager(self._inputs), self._pieces)
                self._verified = self._verify(graph, leaves, state, backend.graph_support(False).tolerance)
            except LateHazard as error:
                self._hazards.append(error.hazard)
                self._pieces |= {self._findings.enclose(error.stack)}
            except PieceChanged as error:
                self._pieces |= self._findings.widen(error.piece)
            else:
                self._graph, self._pieces = graph, frozenset(self._findings.outermost(self._pieces))
                return None
        reason = f"no submodule encloses {self._hazards[0].op}" if self._hazards else "a piece's shape varies"
        return self._give_up(reason, "Rewrite it, or move it into a submodule that returns fixed shapes.")

    def _verify(self, graph: Graph, leaves: list[Any], state: _ModuleState, tolerance: float) -> bool:
        def outcome(run: Callable[[list[Any]], Any], inputs: list[Any]) -> list[Any]:
            state.reset_values()
            own = _clone(inputs)
            return _clone(tree_leaves((run(own), tensors_in(own), state.buffers)))

        compared = False
        for inputs in _other_inputs(leaves):
            try:
                expected = outcome(self._eager, inputs)
            except (RuntimeError, ValueError, IndexError, AssertionError):
                continue  # made-up values may be outside what the module accepts
            replayed = outcome(lambda own: self._replay(graph, own), inputs)
            if len(expected) != len(replayed):
                raise Mismatch("the number of results differs from eager execution")
            for eager_value, value in zip(expected, replayed, strict=True):
                if isinstance(eager_value, Tensor) and isinstance(value, Tensor):
                    rounding = torch.finfo(value.dtype).eps if value.is_floating_point() else 0
                    require_same("a result or buffer", eager_value, value, max(tolerance, rounding))
                elif eager_value is not value:
                    raise Mismatch("a result that is not a tensor differs from eager execution")
            compared = True
        return compared

    def _give_up(self, reason: str, remedy: str) -> None:
        self._fallbacks.append(Fallback("the graph", reason, remedy))
        self._pieces = frozenset()
        log.warning("%s runs eagerly. %s", type(self.module).__name__, self._fallbacks[-1])
