"""What the chat and completion routes share: from a body to the engine's requests, and from those to a response."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jumar.config.declarations import brief
from jumar.config.sampling import SamplingParams
from jumar.config.structured import FIELD
from jumar.errors import JumarError, RequestError
from jumar.frontend.async_engine import AsyncGeneration, Delta
from jumar.frontend.inputs import CheckedRequest, EncodedPrompt
from jumar.frontend.outputs import ChoiceDelta, OutputAssembler
from jumar.server.bodies import Json, encode_lazily, event, send_json, send_pieces
from jumar.server.errors import as_api_error
from jumar.server.exchanges import exchange_of
from jumar.server.openai.schemas import GenerationBody, StreamOptions
from jumar.server.served import ServedModel, fields_named

MAX_TOKEN_SETTINGS = 2**18
"""Entries of each list of tokens or words in one request. Each prompt counts, since each gets a copy."""
MAX_CONSTRAINT_COPIES = 2**24
"""The same for the characters of a constraint."""
MAX_LOGPROBS = 2**25
"""Logprobs in one response, which take 8 bytes each until they are written."""

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]
_DONE = b"data: [DONE]\n\n"


def check_generation(served: ServedModel, body: GenerationBody, prompts: int) -> None:
    """Refuses whatever can be refused before any text is tokenized."""
    served.check_name(body.model)
    served.inputs.require_task("generate")
    options = served.options
    if body.n > options.max_n:
        raise RequestError(f"n must be at most {options.max_n} (--max-n), got {brief(body.n)}", "n")
    if prompts * body.n > options.max_num_queued_reqs:
        raise RequestError(
            f"the request has {prompts} prompts with n = {body.n}, but the queue holds only "
            f"{options.max_num_queued_reqs} answers (--max-num-queued-reqs); split it",
            "prompt" if prompts > 1 else "n",
        )
    for field in ("logit_bias", "stop_token_ids", "allowed_token_ids", "bad_words"):
        entries = getattr(body, field)
        if isinstance(entries, dict | list) and prompts * len(entries) > MAX_TOKEN_SETTINGS:
            raise RequestError(
                f"{field} may have {MAX_TOKEN_SETTINGS} entries, counted once for each prompt", field
            )
    if body.stream_options and not body.stream:
        raise RequestError("stream_options needs stream to be true", "stream_options")
    if body.stream and body.prompt_logprobs is not None:
        raise RequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
    served.check_room(prompts * body.n)


def make_requests(
    served: ServedModel,
    body: GenerationBody,
    prompts: Sequence[EncodedPrompt],
    tenant: int,
    default_max_tokens: int | None,
    **scoring: int | None,
) -> list[CheckedRequest]:
    """A checked request for each prompt. The client's lengths must fit the context; a default is cut to fit."""
    keywords = {**served.engine.model.sampling_defaults, **body.sampling_keywords(), **scoring}
    longest = max(len(prompt.token_ids) for prompt in prompts)
    limit = body.limit_field()
    if (max_tokens := getattr(body, limit)) is not None:
        keywords["max_tokens"] = max_tokens
        served.check_fit(longest, limit, max_tokens)
    elif default_max_tokens is None:
        keywords["max_tokens"] = None
    else:
        keywords["max_tokens"] = max(default_max_tokens, body.min_tokens)
    served.check_fit(longest, "min_tokens", body.min_tokens)
    keywords["max_tokens"] = served.capped(keywords["max_tokens"], body.min_tokens)
    with fields_named({"max_tokens": limit}):
        params = SamplingParams(**keywords, structured_outputs=body.constraint())
    field = body.constraint_field() or FIELD
    if len(prompts) > 1 and len(prompts) * len(repr(params.structured_outputs)) > MAX_CONSTRAINT_COPIES:
        raise RequestError(
            f"{field} may have {MAX_CONSTRAINT_COPIES} characters, counted once for each prompt", field
        )
    with fields_named({FIELD: field}):
        requests = [
            replace(
                served.inputs.check(body.salted(prompt, tenant), params, wait=False), priority=body.priority
            )
            for prompt in prompts
        ]
    _limit_logprobs(requests, may_cut=max_tokens is None)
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
    """Gives one request's answers the shape of its route. Choices are numbered across all prompts.

    Long arrays are given as iterators, which are run in the order of the JSON while it is sent.
    """

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    @abstractmethod
    def whole(self, assemblers: Sequence[OutputAssembler]) -> Json:
        """The choices, and whatever else the route adds to the body."""

    @abstractmethod
    def chunks(self, index: int, delta: ChoiceDelta, assembler: OutputAssembler) -> list[Json]:
        """The choices of each event that one delta makes."""


class AnswerResponse(Response):
    """Sends a generation whole or as events.

    It submits only when it is sent, so that no way in which a request can end leaves it in the engine.
    """

    def __init__(
        self,
        served: ServedModel,
        body: GenerationBody,
        requests: Sequence[CheckedRequest],
        writer: Writer,
        arrived: float,
    ) -> None:
        super().__init__()
        self._served = served
        self._request = body
        self._requests = requests
        self._writer = writer
        self._arrived = arrived
        self._head: Json = {
            "object": writer.chunk_object if body.stream else writer.whole_object,
            "created": int(time.time()),
            "model": served.names[0],
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response_id = exchange_of(scope).name_response(self._writer.id_prefix, self._request.request_id)
        self._head = {"id": response_id, **self._head}
        with fields_named({FIELD: self._request.constraint_field() or "tools"}):
            await self._served.await_grammars(self._requests)
        http = Request(scope, receive)
        with self._served.submitted(self._requests, self._arrived, http) as generation:
            if self._request.stream:
                await self._stream(generation, send)
            else:
                await self._whole(generation, send)

    async def _whole(self, generation: AsyncGeneration, send: Send) -> None:
        await generation.finished()
        content = self._head | self._writer.whole(generation.assemblers) | {"usage": _usage(generation)}
        await send_json(send, encode_lazily(content), lambda: generation.aborted)

    async def _stream(self, generation: AsyncGeneration, send: Send) -> None:
        options = self._request.stream_options or StreamOptions()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        ending = b""
        try:
            async for batch in generation.deltas():
                head: Json = self._head
                if options.include_usage or options.continuous_usage_stats:
                    head = head | {"usage": _usage(generation) if options.continuous_usage_stats else None}
                # While this waits for the client, the next batch grows instead.
                await send_pieces(send, self._events(head, batch, generation), lambda: generation.aborted)
            if options.include_usage:
                ending = b"".join(event(self._head | {"choices": [], "usage": _usage(generation)}))
        except JumarError as error:
            ending = b"".join(event(as_api_error(error).body()))
        await send({"type": "http.response.body", "body": ending + _DONE})

    def _events(self, head: Json, batch: Sequence[Delta], generation: AsyncGeneration) -> Iterator[bytes]:
        for delta in batch:
            index = delta.prompt_index * self._request.n + delta.output.index
            for chunk in self._writer.chunks(index, delta.output, generation.assemblers[delta.prompt_index]):
                yield from event(head | chunk)


def _usage(generation: AsyncGeneration) -> Json:
    assemblers = generation.assemblers
    prompt = sum(len(assembler.request.prompt.token_ids) for assembler in assemblers)
    completion = sum(sum(assembler.token_counts()) for assembler in assemblers)
    cached = sum(assembler.num_cached_tokens or 0 for assembler in assemblers)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
