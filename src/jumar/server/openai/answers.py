"""What the chat and completion routes share: from a body to the engine's requests, and from those to a response."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jumar.config.declarations import brief
from jumar.config.sampling import SamplingParams
from jumar.config.structured import FIELD
from jumar.errors import JumarError, RequestError
from jumar.frontend.async_engine import AsyncGeneration
from jumar.frontend.inputs import CheckedRequest, EncodedPrompt
from jumar.frontend.outputs import OutputAssembler
from jumar.outputs import CompletionOutput, RequestOutput
from jumar.server.bodies import Json, JsonResponse, event
from jumar.server.errors import as_api_error
from jumar.server.openai.schemas import GenerationBody, StreamOptions
from jumar.server.served import ServedModel, fields_named

MAX_TOKEN_SETTINGS = 2**18
"""Entries of each list of tokens or words in one request. Each prompt counts, since each gets a copy."""
MAX_CONSTRAINT_COPIES = 2**24
"""The same for the characters of a constraint."""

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
    with fields_named({"max_tokens": limit}):
        params = SamplingParams(**keywords, structured_outputs=body.constraint())
    field = body.constraint_field() or FIELD
    if len(prompts) > 1 and len(prompts) * len(repr(params.structured_outputs)) > MAX_CONSTRAINT_COPIES:
        raise RequestError(
            f"{field} may have {MAX_CONSTRAINT_COPIES} characters, counted once for each prompt", field
        )
    with fields_named({FIELD: field}):
        return [served.inputs.check(body.salted(prompt, tenant), params, wait=False) for prompt in prompts]


class Writer(ABC):
    """Gives one request's answers the shape of its route. Choices are numbered across all prompts."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    @abstractmethod
    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        """The choices, and whatever else the route adds to the body."""

    @abstractmethod
    def chunks(self, index: int, delta: CompletionOutput, assembler: OutputAssembler) -> list[Json]:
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
            "id": body.response_id(writer.id_prefix),
            "object": writer.chunk_object if body.stream else writer.whole_object,
            "created": int(time.time()),
            "model": served.names[0],
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with fields_named({FIELD: self._request.constraint_field() or "tools"}):
            await self._served.await_grammars(self._requests)
        http = Request(scope, receive)
        with self._served.submitted(self._requests, self._head["id"], self._arrived, http) as generation:
            if self._request.stream:
                await self._stream(generation, send)
            else:
                response = await self._whole(generation)
                await response(scope, receive, send)

    async def _whole(self, generation: AsyncGeneration) -> Response:
        await generation.finished()

        def render() -> Response:
            outputs = [assembler.output() for assembler in generation.assemblers]
            return JsonResponse(self._head | self._writer.whole(outputs) | {"usage": _usage(generation)})

        params = self._requests[0].params
        # Logprobs can run to megabytes, and other clients' streams must go on meanwhile.
        scored = params.logprobs is not None or params.prompt_logprobs is not None
        return await asyncio.to_thread(render) if scored else render()

    async def _stream(self, generation: AsyncGeneration, send: Send) -> None:
        options = self._request.stream_options or StreamOptions()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        ending = b""
        try:
            async for batch in generation.deltas():
                head: Json = self._head
                if options.include_usage or options.continuous_usage_stats:
                    head = head | {"usage": _usage(generation) if options.continuous_usage_stats else None}
                events = []
                for delta in batch:
                    index = delta.prompt_index * self._request.n + delta.output.index
                    chunks = self._writer.chunks(
                        index, delta.output, generation.assemblers[delta.prompt_index]
                    )
                    events += [event(head | chunk) for chunk in chunks]
                # This waits while the client's buffers are full, and the next batch grows instead.
                await send({"type": "http.response.body", "body": b"".join(events), "more_body": True})
            if options.include_usage:
                ending = event(self._head | {"choices": [], "usage": _usage(generation)})
        except JumarError as error:
            ending = event(as_api_error(error).body())
        await send({"type": "http.response.body", "body": ending + _DONE})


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
