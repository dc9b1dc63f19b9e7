"""The Python front door for coroutines: requests join the running batch, and their answers stream."""

import asyncio
import time
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any, TypeVar

from typing_extensions import Self

from jumar.config.declarations import brief, check_keywords
from jumar.config.engine_args import EngineArgs
from jumar.config.lora import LoRARequest
from jumar.config.options import EngineOptions
from jumar.config.pooling import PoolingParams
from jumar.config.prompts import Prompt
from jumar.config.sampling import RequestOutputKind, SamplingParams
from jumar.config.vllm_keywords import CALLS
from jumar.errors import ConfigError, EngineError, RequestError
from jumar.frontend.async_engine import AsyncEngine, AsyncGeneration
from jumar.frontend.inputs import CheckedRequest
from jumar.frontend.pooling import check_pooling, pooled_output
from jumar.frontend.script_tokenizer import ScriptTokenizer, require_tokenizer
from jumar.frontend.startup import start_engines
from jumar.frontend.tracing import open_tracer
from jumar.logs import log
from jumar.outputs import CompletionOutput, PoolingOutput, PoolingRequestOutput, RequestOutput
from jumar.replicas.loop_thread import LoopThread
from jumar.replicas.process import CLOSING_SECONDS

_Result = TypeVar("_Result")
_SHUT_DOWN = "this AsyncLLM has been shut down; make a new one"


@dataclass(eq=False)
class _Call:
    """One call of `generate` or `encode`. It can be aborted while its prompt is still being encoded."""

    request_id: str
    arrived: float
    generation: AsyncGeneration | None = None
    stopped: bool = False


class AsyncLLM:
    """A model that answers requests as they arrive. It takes the options of `LLM`, and blocks until it has loaded.

    The engine has an event loop of its own, so any loop of any thread may call it. Dropping it shuts it down.
    """

    def __init__(self, model: str | PathLike[str], **options: Any) -> None:
        started = time.perf_counter()
        checked = EngineOptions.from_keywords({"model": model, **options})
        with ExitStack() as opened:
            tracer = opened.enter_context(open_tracer(checked))
            processes, config, tokenizer = opened.enter_context(start_engines(checked))
            self._engine = engine = AsyncEngine(processes, config, tokenizer)
            engine.outputs.observer = tracer.observer(config.name) if tracer else None
            stack = opened.pop_all()
        self._thread = LoopThread(partial(engine.close, _SHUT_DOWN), stack.close)
        self._finalize = weakref.finalize(self, self._thread.close, _SHUT_DOWN)
        try:
            self._thread.submit(engine.start).result()
        except BaseException:
            self.shutdown()
            raise
        stack.callback(processes.stop, CLOSING_SECONDS)
        self.tokenizer = ScriptTokenizer(tokenizer) if tokenizer else None
        self._calls: dict[str, set[_Call]] = {}  # by request id; only the engine's thread touches them
        log.info("ready in %.1f s", time.perf_counter() - started)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, **unsupported: Any) -> Self:
        check_keywords(unsupported, CALLS)
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        **unsupported: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Continue one prompt, and yield the output as it grows, in the form that `output_kind` asks for.

        A slow reader gets fewer and longer steps. Cancelling, closing or dropping the generator aborts the request.
        """
        check_keywords(unsupported, CALLS)
        inputs = self._engine.inputs

        def check() -> CheckedRequest:
            inputs.require_task("generate")
            encoded = inputs.encode(prompt, inputs.truncation(sampling_params))
            return inputs.check(encoded, sampling_params, wait=False)

        with self._tracked(request_id) as call:
            generation = await self._start(call, check, lora_request, priority)
            kind = generation.assemblers[0].request.params.output_kind
            whole, finished = None, False
            while not finished:
                output = await self._on_loop(_next_output, generation, kind is RequestOutputKind.FINAL_ONLY)
                output.request_id, output.lora_request, finished = request_id, lora_request, output.finished
                if kind is RequestOutputKind.CUMULATIVE:
                    output = whole = _joined(whole, output)
                yield output

    async def encode(
        self,
        prompt: Prompt,
        pooling_params: PoolingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        **unsupported: Any,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        """Pool one prompt, and yield the result; or nothing, if it is aborted first."""
        check_keywords(unsupported, CALLS)
        check = partial(check_pooling, self._engine.inputs, self._engine.model, prompt, pooling_params)
        with self._tracked(request_id) as call:
            generation = await self._start(call, check, lora_request, priority)
            await self._on_loop(generation.finished)
        if (result := generation.assemblers[0]).pooled is not None:
            # On a thread, since the first one imports torch.
            yield replace(await asyncio.to_thread(pooled_output, result), request_id=request_id)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End these requests, whose last outputs get the `finish_reason` "abort". Unknown ids are ignored."""
        request_ids = [request_id] if isinstance(request_id, str) else list(request_id)

        async def stop() -> None:
            for call in [call for name in request_ids for call in self._calls.get(name, ())]:
                self._stop(call)

        if not self.is_stopped:
            await self._on_loop(stop)

    def get_tokenizer(self) -> ScriptTokenizer:
        return require_tokenizer(self.tokenizer)

    def get_default_sampling_params(self) -> SamplingParams:
        """A fresh `SamplingParams` with the choices of the model's generation_config.json."""
        return self._engine.inputs.default_params()

    def get_num_unfinished_requests(self) -> int:
        """How many answers are running or waiting; each choice counts."""
        return self._engine.unfinished

    async def reset_prefix_cache(self, **unsupported: Any) -> bool:
        check_keywords(unsupported, CALLS)
        await self._on_loop(self._engine.pool.control, "reset_prefix_cache")
        return True

    async def graph_report(self) -> dict[str, Any]:
        """As `LLM.graph_report`."""
        report: dict[str, Any] = await self._on_loop(self._engine.pool.control, "graph_report")
        return report

    async def check_health(self) -> None:
        """Raises `EngineError` unless a replica works or is expected back."""
        await self._on_loop(self._engine.pool.check_health)

    @property
    def is_stopped(self) -> bool:
        return self._thread.closed_because is not None

    @property
    def is_running(self) -> bool:
        return not self.errored

    @property
    def errored(self) -> bool:
        """Whether requests fail at once: it is shut down, or no replica has come back in time."""
        try:
            self._engine.check_alive()
        except EngineError:
            return True
        return self.is_stopped

    def shutdown(self, timeout: float | None = None) -> None:
        """Stop the engine's processes, which takes two seconds at most. Unfinished requests raise `EngineError`."""
        if timeout:
            raise ConfigError("shutdown takes no timeout; await the requests that should finish first")
        self._finalize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    async def _on_loop(self, function: Callable[..., Awaitable[_Result]], *args: Any) -> _Result:
        return await asyncio.wrap_future(self._thread.submit(function, *args))

    @contextmanager
    def _tracked(self, request_id: str) -> Iterator[_Call]:
        """Leaving awaits nothing, so the request ends even if the caller's loop is gone."""
        if not isinstance(request_id, str):
            raise RequestError(f"request_id must be a string, got {brief(request_id)}", "request_id")
        if reason := self._thread.closed_because:
            raise EngineError(reason)
        call = _Call(request_id, time.monotonic())
        self._thread.post(lambda: self._calls.setdefault(request_id, set()).add(call))
        try:
            yield call
        finally:
            self._thread.post(self._forget, call)

    async def _start(
        self, call: _Call, check: Callable[[], CheckedRequest], lora: LoRARequest | None, priority: int
    ) -> AsyncGeneration:
        request = (await asyncio.to_thread(check)).with_priority(priority)
        if lora is not None:
            request = request.with_adapter(await asyncio.to_thread(self._engine.inputs.adapter_for, lora))
        if request.constraint and request.constraint.check:  # which other requests may share
            await asyncio.shield(asyncio.wrap_future(request.constraint.check))

        async def submit() -> AsyncGeneration:
            call.generation = generation = self._engine.submit([request], call.arrived)
            if call.stopped:
                self._stop(call)
            return generation

        return await self._on_loop(submit)

    def _stop(self, call: _Call) -> None:
        call.stopped = True
        if call.generation:
            self._engine.cut_short(call.generation)

    def _forget(self, call: _Call) -> None:
        self._stop(call)
        self._calls[call.request_id].remove(call)
        if not self._calls[call.request_id]:
            del self._calls[call.request_id]


AsyncLLMEngine = AsyncLLM
"""Its older name in vLLM."""


async def _next_output(generation: AsyncGeneration, only_final: bool) -> RequestOutput:
    """What the choices have gained since the last call."""
    (answers,) = generation.assemblers
    if only_final:
        await generation.finished()
        return answers.output()
    deltas = await generation.next_deltas()
    if answers.finished:
        await generation.finished()  # which raises if a choice ended with an error
    return answers.output([delta.output for delta in deltas])


def _joined(earlier: RequestOutput | None, delta: RequestOutput) -> RequestOutput:
    """A new output with both, since the caller may have kept the earlier one."""
    if earlier is None:
        return delta
    choices: dict[int, CompletionOutput] = {choice.index: choice for choice in earlier.outputs}
    for new in delta.outputs:
        if old := choices.get(new.index):
            new.text, new.token_ids = old.text + new.text, old.token_ids + new.token_ids
            if old.logprobs and new.logprobs is not None:
                new.logprobs = old.logprobs + new.logprobs
        choices[new.index] = new
    outputs = [choices[index] for index in sorted(choices)]
    return replace(delta, prompt_logprobs=earlier.prompt_logprobs, outputs=outputs)
