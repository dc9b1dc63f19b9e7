"""The envelope of Chat Completions and Completions: numbered choices, the usage, and `[DONE]`."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import ClassVar

from jumar.frontend.async_engine import AsyncGeneration, Delta
from jumar.frontend.outputs import ChoiceDelta, OutputAssembler
from jumar.server.answers import Writer
from jumar.server.bodies import Json, event
from jumar.server.errors import ApiError
from jumar.server.openai.schemas import GenerationBody, StreamOptions
from jumar.server.served import ServedModel

_DONE = b"data: [DONE]\n\n"


class ChoicesWriter(Writer):
    """Choices are numbered across all prompts."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, served: ServedModel, body: GenerationBody) -> None:
        self._tokenizer = served.engine.tokenizer
        self._n = body.n
        self._options = body.stream_options or StreamOptions()
        self._kind = self.chunk_object if body.stream else self.whole_object
        self._created = int(time.time())
        self._model = served.answering_name(body.model)

    @abstractmethod
    def choices(self, assemblers: Sequence[OutputAssembler]) -> Json:
        """The whole choices, and whatever else the route adds to the body."""

    @abstractmethod
    def chunks(self, index: int, delta: ChoiceDelta, assembler: OutputAssembler) -> list[Json]:
        """The choices of each event that one delta makes."""

    def whole(self, generation: AsyncGeneration) -> Json:
        return self._head | self.choices(generation.assemblers) | {"usage": _usage(generation)}

    def events(self, batch: Sequence[Delta], generation: AsyncGeneration) -> Iterator[bytes]:
        head, options = self._head, self._options
        if options.include_usage or options.continuous_usage_stats:
            head = head | {"usage": _usage(generation) if options.continuous_usage_stats else None}
        for delta in batch:
            index = delta.prompt_index * self._n + delta.output.index
            for chunk in self.chunks(index, delta.output, generation.assemblers[delta.prompt_index]):
                yield from event(head | chunk)

    def ending(self, generation: AsyncGeneration) -> Iterator[bytes]:
        if self._options.include_usage:
            yield from event(self._head | {"choices": [], "usage": _usage(generation)})
        yield _DONE

    def failure(self, error: ApiError) -> Iterator[bytes]:
        yield from event(error.body())
        yield _DONE

    @cached_property
    def _head(self) -> Json:
        return {"id": self.id, "object": self._kind, "created": self._created, "model": self._model}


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
