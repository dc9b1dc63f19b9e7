"""The Jinja dialect that chat templates are written in. They come with the model, so they run sandboxed."""

import json
import math
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache
from itertools import count
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)
"""The `time.thread_time` after which a template's loops raise `OutOfTime`."""

_DICT_ATTRIBUTES = frozenset(dir(dict))
_ITERATIONS_BETWEEN_CHECKS = 256
_iterations = count()


class OutOfTime(Exception):
    """A template has run past its `deadline`."""


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with shortcuts to its own verdicts on the objects that templates read most."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) in (LoopContext, _PublicNamespace):
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in the output."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it an instance attribute)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _PublicNamespace(Namespace):
    """Attributes such as `__html__` would be called by library code, outside the sandbox's checks."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold the private attribute {name!r}")
        super().__setitem__(name, value)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """JSON as models were trained on it. Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _in_time(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if not next(_iterations) % _ITERATIONS_BETWEEN_CHECKS and time.thread_time() > deadline.get():
            raise OutOfTime
        yield item


def _add_break(loop: nodes.For) -> None:
    """Ends a search once it has set its flag. Gemma 4's template runs each to the end, which is quadratic.

    The loop's whole body is an `if` on a namespace's flag, with one branch empty. Once that branch is taken,
    nothing can change the flag again.
    """
    match loop:
        case nodes.For(
            target=nodes.Name(name=target),
            iter=nodes.Call(node=nodes.Name(name="range")),
            test=None,
            else_=[],
            body=[nodes.If() as guard],
        ):
            match guard.test.node if isinstance(guard.test, nodes.Not) else guard.test:
                case nodes.Getattr(node=nodes.Name(name=holder)) if holder not in (target, "loop"):
                    if not guard.body:
                        guard.body = [nodes.Break()]
                    elif not (guard.elif_ or guard.else_):
                        guard.else_ = [nodes.Break()]


@lru_cache(maxsize=32)
def compile_template(source: str) -> Template:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    # A filter that takes the context is never run while compiling.
    environment.filters.update(tojson=_tojson, in_time=pass_context(lambda _, items: _in_time(items)))
    environment.globals.update(
        namespace=_PublicNamespace, raise_exception=_raise_exception, strftime_now=_strftime_now
    )
    tree = environment.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        _add_break(loop)
        loop.iter = nodes.Filter(loop.iter, "in_time", [], [], None, None, lineno=loop.lineno)
    tree.set_environment(environment)
    return environment.from_string(tree)
