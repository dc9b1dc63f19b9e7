"""An engine that the caller's thread steps: in its own process, or replicas in theirs."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.engine.core import EngineCore
from jumar.engine.messages import SequenceUpdate
from jumar.engine.startup import load_config_and_tokenizer, model_source, start_core
from jumar.errors import EngineError
from jumar.executor import torch_imported
from jumar.forks import after_fork
from jumar.frontend.inputs import CheckedRequest, InputProcessor
from jumar.frontend.outputs import OutputAssembler
from jumar.frontend.tracing import open_tracer
from jumar.frontend.tracing.offline import TracedCall
from jumar.loading.hub import ModelSource
from jumar.loading.revisions import on_latest_revisions
from jumar.loading.tokenizer import Tokenizer
from jumar.logs import log
from jumar.outputs import CompletionOutput, RequestOutput

if TYPE_CHECKING:
    from jumar.replicas.threaded import ThreadedPool

DeltaCallback = Callable[[CompletionOutput], object]


class OfflineEngine:
    """Threads take turns, and a turn leaves no sequence behind, however it ends."""

    def __init__(self, options: EngineOptions) -> None:
        started = time.perf_counter()
        with ExitStack() as opened:
            self._tracer = opened.enter_context(open_tracer(options))
            with on_latest_revisions(options, _prepare) as (options, source, self.model, self.tokenizer):
                self._core = _start(options, self.model, source)
            self._close_tracer = opened.pop_all().close
        self.capacity = self._core.capacity
        self.inputs = InputProcessor(options, self.model, self.tokenizer, self.capacity.max_model_len)
        self._lock = threading.Lock()
        self._closed = False
        self._is_self_contained = _is_self_contained(options)
        self._lost_in_fork: str | None = None
        """In a forked child, why the engine is of use only to the parent."""
        after_fork(self, OfflineEngine._forked)
        log.info("ready in %.1f s", time.perf_counter() - started)

    def run(
        self, requests: Sequence[CheckedRequest], on_delta: DeltaCallback | None = None
    ) -> list[RequestOutput]:
        return [assembler.output() for assembler in self.complete(requests, on_delta)]

    def complete(
        self, requests: Sequence[CheckedRequest], on_delta: DeltaCallback | None = None
    ) -> list[OutputAssembler]:
        """Answer the requests together. `on_delta` must not call back into the engine, except to close it."""
        arrived = time.monotonic()
        with self._turn():
            assemblers = [OutputAssembler(self.inputs.admit(request), self.tokenizer) for request in requests]
            running = {
                sequence.seq_id: assembler
                for assembler in assemblers
                for sequence in assembler.request.sequences
            }
            traced = TracedCall(self._tracer, self.model.name, assemblers, arrived) if self._tracer else None
            try:
                for assembler in assemblers:
                    for sequence in assembler.request.sequences:
                        self._core.add(sequence)
                while running or self._core.has_work():
                    self._check_open()
                    self._step(running, on_delta, traced)
            except BaseException as error:
                self._core.abort(list(running))
                if traced:
                    traced.interrupted(error)
                raise
        return assemblers

    def reset_prefix_cache(self) -> bool:
        with self._turn():
            self._core.control("reset_prefix_cache")
        return True

    def graph_report(self) -> dict[str, Any]:
        with self._turn():
            return self._core.control("graph_report")

    def profile(self, keep_measuring: bool) -> dict[str, float]:
        with self._turn():
            return self._core.control("profile", keep_measuring)

    def close(self) -> None:
        """Never waits, so a signal handler may call it: a turn in progress closes the core as it ends."""
        self._closed = True
        if not self._lost_in_fork and self._lock.acquire(blocking=False):
            try:
                self._core.close()
                self.inputs.close()
                self._close_tracer()
            finally:
                self._lock.release()

    def _forked(self) -> None:
        if not self._is_self_contained:
            self._lost_in_fork = "its workers belong to the parent process"
        elif self._lock.locked():
            self._lost_in_fork = "the parent process was in the middle of a call to it"
        self._lock = threading.Lock()

    def _step(
        self, running: dict[int, OutputAssembler], on_delta: DeltaCallback | None, traced: TracedCall | None
    ) -> None:
        for update in self._traced_updates(traced) if traced else self._core.step():
            assembler = running.get(update.seq_id)
            delta = assembler.absorb(update) if assembler else None
            if delta is None:
                continue
            if traced:
                traced.advanced(update.seq_id, delta)
            if update.error and self.model.pooling:  # whose outputs have no place for an error
                raise EngineError(update.error)
            if update.error:
                log.warning("an answer ended early: %s", update.error)
            if delta.finished():
                if update.finish_reason is None:
                    self._core.abort([update.seq_id])
                del running[update.seq_id]
            if on_delta:
                on_delta(delta)

    def _traced_updates(self, traced: TracedCall) -> list[SequenceUpdate]:
        if isinstance(self._core, EngineCore):
            return self._core.step(traced.planned)
        self._core.progress = traced.progress
        return self._core.step()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        try:
            with self._lock:
                self._check_open()
                yield
        finally:
            if self._closed:
                self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise EngineError("this LLM is closed; make a new one")
        if self._lost_in_fork:
            raise EngineError(
                f"this LLM cannot be used after the fork, as {self._lost_in_fork}; make a new one"
            )


@contextmanager
def _prepare(
    options: EngineOptions,
) -> Iterator[tuple[EngineOptions, ModelSource, ModelConfig, Tokenizer | None]]:
    """The part of start-up that runs while the hub is asked for newer commits."""
    source = model_source(options)
    model, tokenizer = load_config_and_tokenizer(options, source)
    with torch_imported(options, model) if options.data_parallel_size == 1 else nullcontext():
        yield options, source, model, tokenizer


def _is_self_contained(options: EngineOptions) -> bool:
    """Whether the model is in this process's own memory, so that a fork makes a whole copy of the engine."""
    if options.data_parallel_size > 1 or options.workers_are_children:
        return False
    from jumar.ops.backend import find_backend

    return not find_backend(options.device).isolated


def _start(options: EngineOptions, model: ModelConfig, source: ModelSource) -> "EngineCore | ThreadedPool":
    if options.data_parallel_size == 1:
        return start_core(options, model, source)
    from jumar.replicas.process import EngineProcesses
    from jumar.replicas.threaded import ThreadedPool

    return ThreadedPool(EngineProcesses(options, model, source))
