"""Tries each new grammar in a child process, before any worker sees it.

A grammar can take minutes to compile, or overflow the compiler's stack. A thread survives neither.
"""

import queue
import signal
import threading
import weakref
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Literal, NamedTuple

from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.errors import EngineError
from jumar.forks import after_fork
from jumar.processes import Child

COMPILE_SECONDS = 5.0
"""Of processor time, so that a busy machine refuses no more than an idle one."""
_PATIENCE_SECONDS = 120
_MOST_CHILDREN = 4
_WAIT_FOR_A_CHILD_SECONDS = 1.0
_STACK_BYTES = 2**20  # less than any thread of a worker has
_REMEMBERED = 64


class GrammarSource(NamedTuple):
    language: Literal["lark", "regex", "grammar"]
    """The last is Lark or GBNF."""
    text: str
    salt: bytes = b""
    """Becomes part of the grammar's text, by which every cache of grammars is keyed."""
    frame: str = ""
    """Lark in which this grammar is to be the rule `answer`."""


class CheckedGrammar(NamedTuple):
    """A grammar that compiles, or the problem with it."""

    grammar: str = ""
    """In the form that workers compile."""
    problem: str = ""


class GrammarChecker:
    """A pool of grammar compilers. Thread-safe; it starts no thread or process until it is first asked."""

    def __init__(self, options: EngineOptions, model: ModelConfig) -> None:
        self._main = partial(_check_grammars, options, model)
        self._children: set[Child] = set()
        self.close = weakref.finalize(self, _stop_all, self._children)
        self._start()
        after_fork(self, GrammarChecker._start)

    def _start(self) -> None:
        self._children.clear()  # after a fork, they are the parent's
        self._threads = ThreadPoolExecutor(_MOST_CHILDREN, "jumar-grammar-check")
        self._idle: queue.LifoQueue[Child] = queue.LifoQueue()
        self._checks: OrderedDict[GrammarSource, Future[CheckedGrammar]] = OrderedDict()
        self._lock = threading.Lock()

    def check(self, source: GrammarSource) -> Future[CheckedGrammar]:
        """Start compiling the grammar. Callers with the same one share the future, so none may cancel it."""
        with self._lock:
            known = self._checks.pop(source, None)
            # A refusal is not remembered, as its cause may have been a lack of memory.
            if known is None or (known.done() and (known.exception() or known.result().problem)):
                known = self._threads.submit(self._ask_a_child, source)
            self._checks[source] = known
            if len(self._checks) > _REMEMBERED:
                self._checks.popitem(last=False)
            return known

    def _ask_a_child(self, source: GrammarSource) -> CheckedGrammar:
        self._check_open()
        child = self._free_child()
        checked: CheckedGrammar | None = None
        with suppress(EOFError, OSError):
            child.connection.send((source, COMPILE_SECONDS))
            if child.connection.poll(_PATIENCE_SECONDS):
                checked = child.connection.recv()
        if checked is not None:
            self._idle.put(child)
            return checked
        self._check_open()
        fate = child.fate()
        self._children.discard(child)
        child.stop(grace=0)
        if signal.SIGPROF.name in fate:
            return CheckedGrammar(
                problem=f"it takes more than {COMPILE_SECONDS:g} s to compile; make it smaller"
            )
        if signal.SIGSEGV.name in fate or signal.SIGBUS.name in fate:
            return CheckedGrammar(
                problem="it overflows the compiler's stack; give each object fewer properties, and shorten "
                "chains of references"
            )
        return CheckedGrammar(problem=f"its compiler {fate}; make it smaller")

    def _check_open(self) -> None:
        if not self.close.alive:
            raise EngineError("The engine is closed; create a new one.")

    def _free_child(self) -> Child:
        """Most grammars take milliseconds, so a short wait is cheaper than another child."""
        with suppress(queue.Empty):
            return self._idle.get(block=bool(self._children), timeout=_WAIT_FOR_A_CHILD_SECONDS)
        child = Child(self._main)
        self._children.add(child)
        return child


def _stop_all(children: set[Child]) -> None:
    for child in list(children):
        child.stop(grace=0)


def _check_grammars(options: EngineOptions, model: ModelConfig, connection: Connection) -> None:
    from llguidance import grammar_from, regex_to_lark

    from jumar.grammar_matchers import STACK_BYTES, compile_grammar, index_tokens

    tokens = cache(partial(index_tokens, options, model))

    def compile_one(source: GrammarSource, seconds: float) -> CheckedGrammar:
        try:
            index = tokens()
            signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
            language, text, salt, frame = source
            lark = f"start: /{regex_to_lark(text)}/" if language == "regex" else grammar_from(language, text)
            if frame:
                lark = f"{frame}\nanswer: %lark {{\n{lark}\n}}"
            # An empty salt is written too, or a user's own comment could pass for another's salt.
            grammar = f"{lark}\n// {salt.hex()}"
            compile_grammar(index, grammar, STACK_BYTES // 2)  # which leaves workers a margin
        except Exception as error:
            return CheckedGrammar(problem=str(error)[:500] or type(error).__name__)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        return CheckedGrammar(grammar)

    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as small_stack:
        while True:
            connection.send(small_stack.submit(compile_one, *connection.recv()).result())
