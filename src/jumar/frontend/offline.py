"""The engine behind `LLM` and the commands, which the caller's own thread steps."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.engine.core import make_core
from jumar.engine.messages import SequenceRequest, SequenceUpdate
from jumar.errors import EngineError, JumarError
from jumar.executor.startup import (
    load_chosen_config,
    model_source,
    start_executor,
    torch_imported,
    with_stack_room,
)
from jumar.executor.startup_cache.cache import StartupCache
from jumar.forks import after_fork
from jumar.frontend.chat.tokenizer import ChatTokenizer, load_chosen_tokenizer
from jumar.frontend.inputs import CheckedRequest, InputProcessor, Request
from jumar.frontend.outputs import Generation, OutputAssembler, OutputProcessor
from jumar.frontend.tracing import open_tracer
from jumar.loading.hub import ModelSource
from jumar.loading.revisions import on_latest_revisions
from jumar.logs import log
from jumar.outputs import CompletionOutput, RequestOutput
from jumar.replicas.channel import PoolEvent
from jumar.steps import Capacity, StepPlan
from jumar.tokenizer import Tokenizer

DeltaCallback = Callable[[CompletionOutput], object]


class Core(Protocol):
    """What `OfflineEngine` steps: an `EngineCore` in this process, or a `ThreadedPool` of replicas."""

    capacity: Capacity

    def add(self, request: SequenceRequest) -> None: ...

    def abort(self, seq_ids: Iterable[int]) -> None: ...

    def has_work(self) -> bool: ...

    def step(self, on_event: Callable[[StepPlan | PoolEvent], object], /) -> list[SequenceUpdate]:
        """Wait for a step's updates. After an exception, the caller must abort its sequences."""

    def control(self, name: str, *args: Any) -> Any: ...

    def close(self) -> None: ...


class OfflineEngine:
    """Answers batches of requests. Threads take turns, and a turn leaves no sequence behind, however it ends."""

    @with_stack_room
    def __init__(self, options: EngineOptions) -> None:
        started = time.perf_counter()
        with ExitStack() as opened:
            self._tracer = opened.enter_context(open_tracer(options))
            with on_latest_revisions(options, _prepare) as (options, source, self.model, self.tokenizer):
                self.core = _start(options, self.model, source)
            self._close_tracer = opened.pop_all().close
        self.capacity = self.core.capacity
        self.inputs = InputProcessor(options, self.model, self.tokenizer, self.capacity.max_model_len)
        if options.enable_lora:
            self.inputs.enable_adapters(self.core.control("adapter_targets"))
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
            admitted = [self.inputs.admit(request) for request in requests]
            generation = _BlockingGeneration(admitted, self.tokenizer, arrived, on_delta)
            observer = self._tracer.observer(self.model.name) if self._tracer else None
            outputs = OutputProcessor(self.core.abort, observer)
            outputs.add(generation)
            try:
                for sequence in generation.sequences:
                    self.core.add(sequence)
                while outputs.unfinished or self.core.has_work():
                    self._check_open()
                    outputs.process(self.core.step(outputs.handle))
            except BaseException as error:
                outputs.abort(generation, "error" if isinstance(error, Exception) else "abort")
                raise
        return generation.assemblers

    def control(self, name: str, *args: Any) -> Any:
        """Make a control call, such as "graph_report", on the engine and its workers."""
        with self._turn():
            return self.core.control(name, *args)

    def close(self) -> None:
        """Waits for no turn, so a signal handler may call it: one in progress closes the core as it ends."""
        self._closed = True
        if not self._lost_in_fork and self._lock.acquire(blocking=False):
            try:
                self.core.close()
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


class _BlockingGeneration(Generation):
    """Answers for a caller that is stepping the engine, so a failure is simply raised."""

    def __init__(
        self,
        requests: Sequence[Request],
        tokenizer: Tokenizer | None,
        arrived: float,
        on_delta: DeltaCallback | None,
    ) -> None:
        super().__init__(requests, tokenizer, arrived)
        self._on_delta = on_delta

    def advanced(self, prompt_index: int, delta: CompletionOutput, error: str | None) -> None:
        if error and self.sequences[0].sampling.pooling:  # whose outputs have no place for an error
            self.fail(error)
        if error:
            log.warning("an answer ended early: %s", error)
        if self._on_delta:
            self._on_delta(delta)

    def fail(self, reason: str, kind: type[JumarError] = EngineError) -> None:
        raise kind(reason)


@contextmanager
def _prepare(
    options: EngineOptions,
) -> Iterator[tuple[EngineOptions, ModelSource, ModelConfig, ChatTokenizer | None]]:
    """The part of start-up that runs while the hub is asked for newer commits."""
    source = model_source(options)
    model, tokenizer = load_chosen_config(options, source), load_chosen_tokenizer(options, source)
    needs_torch = options.data_parallel_size == 1 and not StartupCache(options, model).has_entry()
    with torch_imported(options, model) if needs_torch else nullcontext():
        yield options, source, model, tokenizer


def _is_self_contained(options: EngineOptions) -> bool:
    """Whether the model is in this process's own memory, so that a fork makes a whole copy of the engine."""
    if options.data_parallel_size > 1 or options.workers_are_children:
        return False
    if "torch" not in sys.modules:  # so it is a saved start, on a CPU
        return True
    from jumar.ops.backend import find_backend

    return not find_backend(options.device).isolated


def _start(options: EngineOptions, model: ModelConfig, source: ModelSource) -> Core:
    if options.data_parallel_size == 1:
        return make_core(start_executor(options, model, source), options, model)
    from jumar.replicas.process import EngineProcesses
    from jumar.replicas.threaded import ThreadedPool

    return ThreadedPool(EngineProcesses(options, model, source))
