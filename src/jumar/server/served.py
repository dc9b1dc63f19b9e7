"""The model as every protocol's routes see it: its names, the limits of its queue, and the way to its engine."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple, TypeVar

from fastapi import Depends, Request

from jumar.config.declarations import brief
from jumar.config.server import ServerOptions
from jumar.errors import RequestError
from jumar.frontend.async_engine import AsyncEngine, AsyncGeneration
from jumar.frontend.chat.messages import has_images
from jumar.frontend.chat.tokenizer import ChatText
from jumar.frontend.inputs import CheckedRequest, PromptTooLongError
from jumar.server.errors import ApiError
from jumar.server.exchanges import exchange_of
from jumar.server.metrics import Metrics
from jumar.steps import Adapter

MAX_READING = 256
"""The most requests whose images are being read, or wait for a thread."""
MAX_QUEUED_BYTES = 2**32
"""The most bytes of image patches in unfinished requests. A file of a kilobyte can become tens of megabytes."""
MAX_CHARACTERS = 2**21
"""Of a text that is only counted. It may exceed the context, but a megabyte takes about a second."""

_IMAGE_THREADS = 8
_LONG_CHAT_THREADS = 4
_LONG_CHAT_MESSAGES = 256

_Result = TypeVar("_Result")


class NamedAdapter(NamedTuple):
    path: str
    adapter: Adapter


class ServedModel:
    def __init__(self, engine: AsyncEngine, options: ServerOptions) -> None:
        self.engine = engine
        self.inputs = engine.inputs
        self.options = options
        self.names = list(dict.fromkeys(options.served_model_name or [engine.options.model]))
        self.adapters = {
            name: NamedAdapter(path, self.inputs.require_adapters().read(path))
            for name, path in options.adapter_paths.items()
        }
        self._awaiting_grammar = 0  # choices whose grammar is being checked
        self.readers = PromptReaders(engine.image_bytes)
        self.created = int(time.time())
        self.metrics = engine.outputs.observer = Metrics(engine, self.names[0])
        self.inputs.default_params()  # a broken generation_config.json stops the start, not each request

    def check_name(self, name: str | None) -> None:
        self.adapter_named(name)

    def adapter_named(self, name: str | None) -> Adapter | None:
        """The adapter that a request's `model` chooses, or None for the base model."""
        if not name or name in self.names:
            return None
        if named := self.adapters.get(name):
            return named.adapter
        known = ", ".join([*self.names, *self.adapters])
        message = f"The model {brief(name)} does not exist; this server has {known}."
        raise ApiError(404, message, "model", "model_not_found")

    def answering_name(self, name: str | None) -> str:
        """What a response calls the model, given a checked name: the adapter's, or the base model's first."""
        return name if name and name not in self.names else self.names[0]

    def check_room(self, choices: int) -> None:
        self.engine.check_alive()
        limit = self.options.max_num_queued_reqs
        if self.engine.unfinished + self._awaiting_grammar + choices > limit:
            raise _queue_full(f"The queue is full: it holds {limit} answers (--max-num-queued-reqs).")

    def check_batch(self, prompts: int, field: str) -> None:
        """Like `check_room`, but tells a batch that could never fit from one that must wait."""
        if prompts > (limit := self.options.max_num_queued_reqs):
            raise RequestError(
                f"{field} has {prompts} items, but the queue holds only {limit} (--max-num-queued-reqs); split it",
                field,
            )
        self.check_room(prompts)

    def check_fit(self, prompt_tokens: int, field: str, count: int) -> None:
        context = self.inputs.max_model_len
        if prompt_tokens + count > context:
            raise PromptTooLongError(
                f"{field} is {brief(count)}, but the model's maximum context length is {context} tokens "
                f"and the prompt takes {prompt_tokens}; ask for fewer, or shorten the prompt",
                field,
            )

    def capped(self, max_tokens: int | None, min_tokens: int) -> int | None:
        """An answer's most tokens, within the operator's cap."""
        if (cap := self.engine.model.max_tokens_cap) is None:
            return max_tokens
        if min_tokens > cap:
            raise RequestError(
                f"min_tokens must be at most {cap}, this server's max_new_tokens", "min_tokens"
            )
        return cap if max_tokens is None else min(max_tokens, cap)

    def tokenize(
        self, text: str | ChatText, add_special_tokens: bool, images: Sequence[Any], mm_processor_kwargs: Any
    ) -> list[int]:
        """A prompt's tokens, whether or not its text fits the context."""
        if len(text) > MAX_CHARACTERS:
            raise RequestError(f"the text has more than {MAX_CHARACTERS} characters; split it", "prompt")
        tokens = self.inputs.tokenize_unchecked(text, add_special_tokens)
        return self.inputs.images.place(tokens, images, mm_processor_kwargs)[0] if images else tokens

    async def await_grammars(self, requests: Sequence[CheckedRequest]) -> None:
        """Wait until each grammar has been checked, without holding a thread, which other requests may need."""
        choices = sum(request.params.n for request in requests)
        for constraint in filter(None, (request.constraint for request in requests)):
            if constraint.check and not constraint.check.done():
                self.check_room(choices)
                self._awaiting_grammar += choices
                try:
                    await asyncio.shield(asyncio.wrap_future(constraint.check))
                finally:
                    self._awaiting_grammar -= choices
            constraint.settled()

    @contextmanager
    def submitted(
        self, requests: Sequence[CheckedRequest], arrived: float, http: Request
    ) -> Iterator[AsyncGeneration]:
        """Runs the requests until the block ends or the client leaves. The body must have been read."""
        engine = self.engine
        self.check_room(sum(request.params.n for request in requests))
        generation = engine.submit(requests, arrived)

        async def abort_on_disconnect() -> None:
            while (await http.receive())["type"] != "http.disconnect":
                pass
            engine.abort(generation)

        watcher = asyncio.create_task(abort_on_disconnect())
        try:
            exchange_of(http.scope).generation = generation
            yield generation
        finally:
            watcher.cancel()
            engine.abort(generation)


class PromptReaders:
    """Encodes prompts in threads. Images and long conversations have their own, so that neither holds up the rest."""

    def __init__(self, queued_bytes: Callable[[], int]) -> None:
        self._queued_bytes = queued_bytes
        self._threads = ThreadPoolExecutor(_IMAGE_THREADS, "images")
        self._long_chat_threads = ThreadPoolExecutor(_LONG_CHAT_THREADS, "long-chats")
        self._reading = 0

    async def run(self, messages: Any, encode: Callable[[], _Result]) -> _Result:
        if not has_images(messages):
            if isinstance(messages, list) and len(messages) > _LONG_CHAT_MESSAGES:
                return await asyncio.wrap_future(self._long_chat_threads.submit(encode))
            return await asyncio.to_thread(encode)
        self._check_room()
        self._reading += 1
        try:
            result = await asyncio.wrap_future(self._threads.submit(encode))
        finally:
            self._reading -= 1
        self._check_room()  # others have come in meanwhile
        return result

    def _check_room(self) -> None:
        if self._reading >= MAX_READING or self._queued_bytes() >= MAX_QUEUED_BYTES:
            raise _queue_full("The queue holds as many images as it can.")


def _queue_full(reason: str) -> ApiError:
    return ApiError(429, f"{reason} Try again soon.", code="queue_full", headers={"Retry-After": "1"})


@contextmanager
def fields_named(names: Mapping[str, str]) -> Iterator[None]:
    """Renames the field in a `RequestError` from the engine's name for it to the client's."""
    try:
        yield
    except RequestError as error:
        error.field = names.get(error.field or "", error.field)
        raise


async def _served_model(request: Request) -> ServedModel:
    return request.app.state.served


Served = Annotated[ServedModel, Depends(_served_model)]
