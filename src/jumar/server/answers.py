"""Sends a generation to its client, whole or as events, and aborts it the moment the client leaves."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jumar.errors import JumarError
from jumar.frontend.generation import Generation
from jumar.frontend.inputs import CheckedRequest
from jumar.frontend.outputs import OutputAssembler
from jumar.outputs import CompletionOutput, RequestOutput
from jumar.server.encoding import Json, JsonResponse, event
from jumar.server.errors import as_api_error
from jumar.server.schemas import GenerationBody, StreamOptions
from jumar.server.served import ServedModel
from jumar.server.submission import submitted
from jumar.server.traces import note_answer

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]
_DONE = b"data: [DONE]\n\n"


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
        """The same for each event that one choice's delta makes."""


class AnswerResponse(Response):
    """Submits only when it is sent, so that no way in which a request can end leaves it in the engine."""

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
        await self._served.settle_constraints(self._request, self._requests)
        with submitted(self._served, self._requests, self._arrived, receive) as generation:
            note_answer(scope, self._head["id"], generation)
            if self._request.stream:
                await self._stream(generation, send)
            else:
                response = await self._whole(generation)
                await response(scope, receive, send)

    async def _whole(self, generation: Generation) -> Response:
        await generation.finished()

        def render() -> Response:
            outputs = [assembler.output() for assembler in generation.assemblers]
            return JsonResponse(self._head | self._writer.whole(outputs) | {"usage": _usage(generation)})

        params = self._requests[0].params
        # Logprobs can run to megabytes, and other clients' streams must go on meanwhile.
        scored = params.logprobs is not None or params.prompt_logprobs is not None
        return await asyncio.to_thread(render) if scored else render()

    async def _stream(self, generation: Generation, send: Send) -> None:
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


def _usage(generation: Generation) -> Json:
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
