"""The answers to one caller's prompts, as they grow."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from jumar.errors import EngineError, JumarError
from jumar.frontend.observer import Progress
from jumar.frontend.outputs import OutputAssembler
from jumar.outputs import CompletionOutput


@dataclass(slots=True)
class Delta:
    prompt_index: int
    output: CompletionOutput


class Generation:
    """Fed by the engine whether or not anyone reads. There is no queue: a slow reader gets longer deltas."""

    def __init__(self, assemblers: Sequence[OutputAssembler]) -> None:
        self.assemblers = assemblers
        self.choices: list[Progress] = []
        self._unfinished = len(assemblers)
        self._grown: dict[int, None] = {}  # prompt indexes, as an ordered set
        self._failure: tuple[type[JumarError], str] | None = None
        """Not the exception: its traceback would tie the answers into a cycle, and keep them in memory."""
        self._news = asyncio.Event()
        self._over = asyncio.Event()

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        """What each choice has gained since the last batch. Raises `JumarError` if it was cut short."""
        while True:
            await self._news.wait()
            self._news.clear()
            over = self._over.is_set()
            grown, self._grown = self._grown, {}
            if batch := [
                Delta(index, output) for index in grown for output in self.assemblers[index].unread()
            ]:
                yield batch
            if over:
                await self.finished()
                return

    async def finished(self) -> None:
        await self._over.wait()
        if self._failure:
            kind, reason = self._failure
            raise kind(reason)

    def grew(self, prompt_index: int) -> None:
        self._grown[prompt_index] = None
        self._news.set()
        if self.assemblers[prompt_index].finished:
            self._unfinished -= 1
            if not self._unfinished:
                self._over.set()

    def fail(self, reason: str, kind: type[JumarError] = EngineError) -> None:
        if not self._over.is_set():
            self._failure = kind, reason
            self._news.set()
            self._over.set()
