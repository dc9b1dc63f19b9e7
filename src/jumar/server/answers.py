"""What all generating routes share: from settings to the engine's requests, and from those to a response."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jumar.config.sampling import SamplingParams
from jumar.config.structured import FIELD, StructuredOutputsParams
from jumar.errors import JumarError, RequestError
from jumar.frontend.async_engine import AsyncGeneration, Delta
from jumar.frontend.inputs import CheckedRequest, EncodedPrompt
from jumar.server.bodies import Json, encode_lazily, send_json, send_pieces
from jumar.server.errors import ApiError, as_api_error
from jumar.server.exchanges import exchange_of
from jumar.server.served import ServedModel, fields_named

MAX_CONSTRAINT_COPIES = 2**24
"""Characters of a request's constraint. Each prompt counts, since each gets a copy."""
MAX_LOGPROBS = 2**25
"""Logprobs in one response, which take 8 bytes each until they are written."""
HEARTBEAT_SECONDS = 15.0
"""Agents give up on a stream that is silent for minutes, as it is while a CPU reads their long prompts."""

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


@dataclass(frozen=True, kw_only=True)
class AnswerSettings:
    """How to answer, in no protocol's terms. The `_field` members are the client's names, for errors."""

    model: str | None
    sampling: Mapping[str, Any]
    """Keywords of `SamplingParams`."""
    max_tokens: int | None
    limit_field: str
    cuts_limit: bool = False
    """Whether a `max_tokens` that exceeds the context is cut to fit, or refused."""
    constraint: StructuredOutputsParams | None
    constraint_field: str | None
    salt: str | None
    priority: int
    stream: bool
    request_id: str | None


def make_requests(
    served: ServedModel,
    settings: AnswerSettings,
    prompts: Sequence[EncodedPrompt],
    default_max_tokens: int | None,
) -> list[CheckedRequest]:
    """A checked request for each prompt. A default length is cut to fit the context."""
    keywords = {**served.engine.model.sampling_defaults, **settings.sampling}
    longest = max(len(prompt.token_ids) for prompt in prompts)
    max_tokens, min_tokens = settings.max_tokens, settings.sampling.get("min_tokens", 0)
    if max_tokens is None:
        max_tokens = None if default_max_tokens is None else max(default_max_tokens, min_tokens)
    elif not settings.cuts_limit:
        served.check_fit(longest, settings.limit_field, max_tokens)
    served.check_fit(longest, "min_tokens", min_tokens)
    keywords["max_tokens"] = served.capped(max_tokens, min_tokens)
    with fields_named({"max_tokens": settings.limit_field}):
        params = SamplingParams(**keywords, structured_outputs=settings.constraint)
    field = settings.constraint_field or FIELD
    if len(prompts) > 1 and len(prompts) * len(repr(params.structured_outputs)) > MAX_CONSTRAINT_COPIES:
        raise RequestError(
            f"{field} may have {MAX_CONSTRAINT_COPIES} characters, counted once for each prompt", field
        )
    if settings.salt:
        prompts = [prompt.salted(settings.salt) for prompt in prompts]
    adapter = served.adapter_named(settings.model)
    with fields_named({FIELD: field}):
        requests = [
            replace(served.inputs.check(prompt, params, wait=False), priority=settings.priority).with_adapter(
                adapter
            )
            for prompt in prompts
        ]
    _limit_logprobs(requests, may_cut=settings.max_tokens is None)
    return requests


def _limit_logprobs(requests: Sequence[CheckedRequest], may_cut: bool) -> None:
    """Refuses requests that could give more than `MAX_LOGPROBS`, unless their `max_tokens` can be cut to fit."""
    params, spare = requests[0].params, MAX_LOGPROBS
    if params.prompt_logprobs is not None:
        spare -= (params.prompt_logprobs + 1) * params.n * sum(len(r.prompt.token_ids) for r in requests)
    fits = spare >= 0
    if params.logprobs is not None:
        most = spare // ((params.logprobs + 1) * params.n * len(requests))
        fits = most >= (max(params.min_tokens, 1) if may_cut else params.max_tokens or 0)
        for request in requests:
            request.params.max_tokens = min(most, request.params.max_tokens or 0)
    if not fits:
        raise RequestError(
            f"the response could hold more than {MAX_LOGPROBS} logprobs, counted over all tokens of all "
            "choices; ask for fewer, lower n or max_tokens, or split the request",
            "prompt_logprobs" if params.logprobs is None else "logprobs",
        )


class Writer(ABC):
    """Gives one request's answers the shape of a protocol: a whole body, or server-sent events in fragments.

    Iterators, also those that stand for long arrays in a body, are run while they are sent.
    """

    id_prefix: ClassVar[str]
    has_unique_id: ClassVar[bool] = False
    """Whether clients refer to responses by id, so that they may not choose it."""
    has_heartbeat: ClassVar[bool] = False

    id: str
    """The response's id, which is set before any method is called."""

    @abstractmethod
    def whole(self, generation: AsyncGeneration) -> Json: ...

    def opening(self) -> Iterable[bytes]:
        return ()

    @abstractmethod
    def events(self, batch: Sequence[Delta], generation: AsyncGeneration) -> Iterable[bytes]: ...

    def heartbeat(self) -> Iterable[bytes]:
        return ()

    @abstractmethod
    def ending(self, generation: AsyncGeneration) -> Iterable[bytes]: ...

    @abstractmethod
    def failure(self, error: ApiError) -> Iterable[bytes]:
        """What ends a stream in place of `ending`."""


class AnswerResponse(Response):
    """Sends a generation whole or as events.

    It submits only when it is sent, so that no way in which a request can end leaves it in the engine.
    """

    def __init__(
        self,
        served: ServedModel,
        settings: AnswerSettings,
        requests: Sequence[CheckedRequest],
        writer: Writer,
        arrived: float,
    ) -> None:
        super().__init__()
        self._served = served
        self._settings = settings
        self._requests = requests
        self._writer = writer
        self._arrived = arrived

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, settings, writer = exchange_of(scope), self._settings, self._writer
        writer.id = exchange.name_response(writer.id_prefix, settings.request_id, writer.has_unique_id)
        with fields_named({FIELD: settings.constraint_field or "tools"}):
            await self._served.await_grammars(self._requests)
        with self._served.submitted(self._requests, self._arrived, Request(scope, receive)) as generation:
            if settings.stream:
                await self._stream(generation, send)
            else:
                await generation.finished()
                await send_json(send, encode_lazily(writer.whole(generation)), lambda: generation.aborted)

    async def _stream(self, generation: AsyncGeneration, send: Send) -> None:
        writer, sending = self._writer, asyncio.Lock()

        async def write(fragments: Iterable[bytes]) -> None:
            async with sending:
                await send_pieces(send, fragments, lambda: generation.aborted)

        async def beat() -> None:
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                await write(writer.heartbeat())

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await write(writer.opening())
        beating = asyncio.create_task(beat()) if writer.has_heartbeat else None
        try:
            async for batch in generation.deltas():
                # While this waits for the client, the next batch grows instead.
                await write(writer.events(batch, generation))
            ending = () if generation.aborted else writer.ending(generation)
        except JumarError as error:
            ending = writer.failure(as_api_error(error))
        finally:
            if beating:
                async with sending:  # never in the middle of an event
                    beating.cancel()
        await send({"type": "http.response.body", "body": b"".join(ending)})
