"""Following calls of modules."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

Modules = Mapping[str, nn.Module]
Handler = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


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
