"""A rank's compiled grammars. They are made on other threads, while steps go on."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TYPE_CHECKING

from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.forks import after_fork

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_THREADS = 4
_SPARE = 32  # kept beyond those that may be in use
_MOST_CHARACTERS = 2**24
_IDLE_WAIT_SECONDS = 0.01


class Grammars:
    def __init__(self, options: EngineOptions, model: ModelConfig, most_in_use: int) -> None:
        self.vocab_size = model.vocab_size
        self._options = options
        self._model = model
        self._most_kept = most_in_use + _SPARE
        self._tokens: LLTokenizer | None = None
        self._start()
        after_fork(self, Grammars._start)

    def _start(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "jumar-grammar")
        self._compiled: OrderedDict[str, Future[LLMatcher]] = OrderedDict()  # the least recently used first
        self._tokens_lock = threading.Lock()

    def index_if_expected(self) -> None:
        """llguidance holds the GIL while it indexes the vocabulary, so any later it would hold up steps."""
        if self._options.structured_outputs_config is not None or self._options.tool_call_parser:
            with suppress(Exception):  # a request that needs the index is told what is wrong
                self._index()

    def prepare(self, grammars: Sequence[str], idle: bool) -> None:
        """Begin to compile them. An idle worker waits a little, so as not to spin."""
        futures = [self._future(grammar) for grammar in grammars]
        if idle:
            wait(futures, _IDLE_WAIT_SECONDS, FIRST_COMPLETED)

    def is_ready(self, grammar: str) -> bool:
        return grammar in self._compiled and self._compiled[grammar].done()

    def matcher(self, grammar: str) -> "LLMatcher":
        """A new one, at the start of an answer. This waits if the grammar was not prepared."""
        try:
            return self._future(grammar).result().deep_copy()
        except Exception:
            del self._compiled[grammar]
            raise

    def _future(self, grammar: str) -> "Future[LLMatcher]":
        compiled = self._compiled
        if grammar in compiled:
            compiled.move_to_end(grammar)
            return compiled[grammar]
        while len(compiled) >= self._most_kept or sum(map(len, compiled)) > _MOST_CHARACTERS:
            compiled.popitem(last=False)
        compiled[grammar] = self._threads.submit(self._compile, grammar)
        return compiled[grammar]

    def _compile(self, grammar: str) -> "LLMatcher":
        from jumar.loading.grammars import compile_grammar

        return compile_grammar(self._index(), grammar)

    def _index(self) -> "LLTokenizer":
        from jumar.loading.grammars import index_tokens

        with self._tokens_lock:
            if self._tokens is None:
                self._tokens = index_tokens(self._options, self._model)
            return self._tokens
