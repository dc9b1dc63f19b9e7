"""What the writers of Responses and Messages share: an answer as a row of blocks, of which one is open at a time."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from jumar.frontend.async_engine import AsyncGeneration, Delta
from jumar.frontend.inputs import CheckedRequest
from jumar.frontend.outputs import ChoiceDelta, OutputAssembler
from jumar.frontend.parsers.answer import AnswerParser
from jumar.frontend.parsers.events import Arguments, CallEnd, CallStart, Reasoning, Text
from jumar.server.answers import Writer
from jumar.server.bodies import Json, event


@dataclass
class Block:
    """A run of reasoning, a run of text, or a call."""

    index: int
    start: Reasoning | Text | CallStart
    pieces: list[str] = field(default_factory=list)
    """Its text, or a call's arguments."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(Writer):
    """A whole answer is what a stream of one delta ends with, so the two cannot disagree."""

    has_unique_id = has_heartbeat = True

    def __init__(self, request: CheckedRequest) -> None:
        assert request.prompt.plan
        self._parser = AnswerParser(request.prompt.plan)
        self._open: Block | None = None
        self.blocks: list[Block] = []

    @abstractmethod
    def opened(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def extended(self, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def closed(self, block: Block, is_complete: bool) -> Iterable[Json]: ...

    @abstractmethod
    def result(self, assembler: OutputAssembler) -> Json:
        """The whole body, once every block is closed."""

    def whole(self, generation: AsyncGeneration) -> Json:
        (assembler,) = generation.assemblers
        deque(self._follow(*assembler.answers()), maxlen=0)
        return self.result(assembler)

    def events(self, batch: Sequence[Delta], generation: AsyncGeneration) -> Iterator[bytes]:
        for delta in batch:
            for content in self._follow(delta.output):
                yield from self.send(content)

    def send(self, content: Json) -> Iterator[bytes]:
        return event(content, named=True)

    def _follow(self, delta: ChoiceDelta) -> Iterator[Json]:
        for found in self._parser.feed(delta.text, delta.finished()):
            if isinstance(found, CallEnd):
                yield from self._close(is_complete=True)
                continue
            if not isinstance(found, Arguments) and not self._continues(found):
                yield from self._close(is_complete=not self._is_in_call)
                self._open = Block(len(self.blocks), found)
                self.blocks.append(self._open)
                yield from self.opened(self._open)
            if not isinstance(found, CallStart):
                assert self._open
                self._open.pieces.append(found.text)
                yield from self.extended(self._open, found.text)
        if delta.finished():
            yield from self._close(is_complete=delta.finish_reason == "stop" and not self._is_in_call)

    @property
    def _is_in_call(self) -> bool:
        return self._open is not None and isinstance(self._open.start, CallStart)

    def _continues(self, found: Reasoning | Text | CallStart) -> bool:
        return self._open is not None and not self._is_in_call and type(self._open.start) is type(found)

    def _close(self, is_complete: bool) -> Iterable[Json]:
        block, self._open = self._open, None
        return self.closed(block, is_complete) if block else ()
