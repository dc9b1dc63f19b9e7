"""The audit: one eager pass that finds hazards, and the eager pieces that they call for."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from jumar.graph_reports import Hazard
from jumar.graphs.watcher import Watcher

Modules = Mapping[str, nn.Module]
Handler = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
OUTSIDE = "<outside every module>"
"""As a piece, it means that nothing can be captured."""

Stack = tuple[str, ...]
AllowedHazard = Callable[[Hazard, Stack], bool]
"""Whether a hazard is one that the back end has declared, and deals with itself."""


def _relay(handler: Handler, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return handler(name, forward, args, kwargs)


@contextmanager
def intercept(modules: Modules, handler: Handler) -> Iterator[None]:
    """Route each module's `forward` through handler(name, forward, args, kwargs).

    Hooks would not do: they cannot replace a call, and `module.forward(x)` skips them.
    """
    shadowed = [(vars(module), vars(module).get("forward")) for module in modules.values()]
    for name, module in modules.items():
        vars(module)["forward"] = partial(_relay, handler, name, module.forward)
    try:
        yield
    finally:
        for attributes, forward in shadowed:
            if forward is None:
                del attributes["forward"]
            else:
                attributes["forward"] = forward


@dataclass(frozen=True)
class Findings:
    """What an audit saw."""

    hazards: tuple[Hazard, ...]
    pieces: frozenset[str]
    calls: tuple[Stack, ...]
    """The stack at each call of a module, that module last."""
    leaky: frozenset[str]
    """Modules that return something other than tensors of fixed shape, and so cannot be pieces."""
    operators: frozenset[tuple[str, Stack]]
    error: str = ""
    """Why the pass could not be audited, although it runs."""

    def enclose(self, stack: Stack) -> str:
        """The innermost module of the stack that can be a piece."""
        return next((name for name in reversed(stack) if name not in self.leaky), OUTSIDE)

    def widen(self, piece: str) -> frozenset[str]:
        """The pieces around each call of this one."""
        return frozenset(self.enclose(call[:-1]) for call in self.calls if call[-1] == piece) or frozenset(
            [OUTSIDE]
        )

    def outermost(self, pieces: Collection[str]) -> list[str]:
        """The calls at which capture pauses."""
        return [c[-1] for c in self.calls if c[-1] in pieces and not any(name in pieces for name in c[:-1])]


def merge_findings(all_findings: Iterable[Findings]) -> Findings:
    """What holds for several passes or ranks together."""
    parts = list(all_findings)
    return Findings(
        hazards=tuple(dict.fromkeys(hazard for part in parts for hazard in part.hazards)),
        pieces=frozenset().union(*(part.pieces for part in parts)),
        calls=tuple(reduce(or_, (Counter(part.calls) for part in parts)).elements()),
        leaky=frozenset().union(*(part.leaky for part in parts)),
        operators=frozenset().union(*(part.operators for part in parts)),
        error=next((part.error for part in parts if part.error), ""),
    )


def audit_pass(
    run: Callable[[], Any], modules: Modules, device: torch.device, allowed: AllowedHazard | None = None
) -> Findings:
    """Run once, eagerly and on real tensors, which alone take the real branches."""
    hazards: dict[tuple[Hazard, Stack], None] = {}
    stack: list[str] = []
    calls: list[Stack] = []
    leaky: set[str] = set()

    def found(hazard: Hazard) -> None:
        if not (allowed and allowed(hazard, tuple(stack))):
            hazards[hazard, tuple(stack)] = None

    def crosses_safely(value: Any, arguments: Any) -> bool:
        if isinstance(value, Tensor):
            return not watcher.shaped_by_data(value) and not watcher.on_host(value)
        passed_through = not isinstance(value, int | float | str) and any(
            value is a for a in tree_leaves(arguments)
        )
        return value is None or passed_through

    def follow(name: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        stack.append(name)
        calls.append(tuple(stack))
        try:
            result = forward(*args, **kwargs)
        finally:
            stack.pop()
        if not all(crosses_safely(leaf, (args, kwargs)) for leaf in tree_leaves(result)):
            leaky.add(name)
        return result

    watcher = Watcher(device, stack, found)
    # inference_mode would hide `bool(t)` and `where(mask)` from the dispatcher.
    with torch.inference_mode(False), torch.no_grad(), intercept(modules, follow), watcher.watching():
        run()
    distinct = tuple(dict.fromkeys(hazard for hazard, _ in hazards))
    seen = Findings(distinct, frozenset(), tuple(calls), frozenset(leaky), frozenset(watcher.operators))
    pieces = frozenset(seen.enclose(where) for _, where in hazards)
    return Findings(distinct, pieces, seen.calls, seen.leaky, seen.operators)
