"""The engine of the server and `AsyncLLM`: requests go to the replicas, and come back as deltas to await."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from jumar.config.model import ModelConfig
from jumar.engine.messages import SequenceUpdate
from jumar.errors import EngineError, JumarError, NonFiniteError, RequestError
from jumar.frontend.chat.tokenizer import ChatTokenizer
from jumar.frontend.inputs import CheckedRequest, InputProcessor, Request
from jumar.frontend.outputs import ChoiceDelta, Generation, OutputProcessor
from jumar.outputs import CompletionOutput
from jumar.replicas.channel import Dropped
from jumar.replicas.pool import Pool
from jumar.replicas.process import EngineProcesses
from jumar.steps import NOT_FINITE
from jumar.tokenizer import Tokenizer


@dataclass(slots=True)
class Delta:
    prompt_index: int
    output: ChoiceDelta


class AsyncGeneration(Generation):
    """Answers for a coroutine to read. There is no queue: a slow reader gets longer deltas."""

    def __init__(self, requests: Sequence[Request], tokenizer: Tokenizer | None, arrived: float) -> None:
        super().__init__(requests, tokenizer, arrived)
        self.aborted = False
        """Whether its reader has left, which may be after the last token."""
        self._unfinished = len(requests)
        self._grown: dict[int, None] = {}  # prompt indexes, as an ordered set
        self._failure: tuple[type[JumarError], str] | None = None
        """Not the exception: its traceback would tie the answers into a cycle, and keep them in memory."""
        self._news = asyncio.Event()
        self._over = asyncio.Event()

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        """What each choice has gained since the last batch. Raises `JumarError` if it was cut short."""
        while batch := await self.next_deltas():
            yield batch

    async def next_deltas(self) -> list[Delta]:
        """Wait for one such batch. It is empty once all have been read."""
        while True:
            grown, self._grown = self._grown, {}
            if batch := [
                Delta(index, output) for index in grown for output in self.assemblers[index].unread()
            ]:
                return batch
            if self._over.is_set():
                await self.finished()
                return []
            self._news.clear()
            await self._news.wait()

    async def finished(self) -> None:
        await self._over.wait()
        if self._failure:
            kind, reason = self._failure
            raise kind(reason)

    def advanced(self, prompt_index: int, delta: CompletionOutput, error: str | None) -> None:
        if error == NOT_FINITE:
            which = f"Input {prompt_index}: " if len(self.assemblers) > 1 else ""
            self.fail(which + NOT_FINITE, NonFiniteError)
        elif error:
            self.fail(error, RequestError)
        elif not self._failure:
            self._grown[prompt_index] = None
            self._news.set()
            self._unfinished -= self.assemblers[prompt_index].finished
            if not self._unfinished:
                self._over.set()

    def fail(self, reason: str, kind: type[JumarError] = EngineError) -> None:
        if not self._over.is_set():
            self._failure = kind, reason
            self._news.set()
            self._over.set()


class AsyncEngine:
    """Answers requests as they arrive. It is used from one event loop, once `start` has returned."""

    def __init__(
        self, processes: EngineProcesses, model: ModelConfig, tokenizer: ChatTokenizer | None
    ) -> None:
        self.options = processes.options
        self.model = model
        self.tokenizer = tokenizer
        self.outputs = OutputProcessor(lambda seq_ids: self.pool.abort(seq_ids))
        self.pool: Pool = Pool(processes, self.outputs.handle)
        self._closed_because: str | None = None

    async def start(self) -> None:
        """Wait until every replica has loaded, or raise what kept one from that."""
        await self.pool.start()
        self.capacity = self.pool.capacity
        self.inputs = InputProcessor(self.options, self.model, self.tokenizer, self.capacity.max_model_len)
        if self.options.enable_lora:
            self.inputs.enable_adapters(await self.pool.control("adapter_targets"))

    @property
    def unfinished(self) -> int:
        """How many choices are running or waiting."""
        return len(self.outputs.unfinished)

    def image_bytes(self) -> int:
        """What the unfinished requests' images take."""
        prompts = (choice.answers.request.prompt for _, choice in self.outputs.unfinished.values())
        images = {image for prompt in prompts for image in prompt.images}
        return sum(image.patches.nbytes for image in images if image.patches is not None)

    def submit(self, requests: Sequence[CheckedRequest], arrived: float) -> AsyncGeneration:
        """Start the requests. The caller must `abort` the result, unless it has seen it finish."""
        self.check_alive()
        generation = AsyncGeneration([*map(self.inputs.admit, requests)], self.tokenizer, arrived)
        for sequence in generation.sequences:
            sequence.group = generation.sequences[0].seq_id
        self.outputs.add(generation)
        self.pool.add(generation.sequences)
        return generation

    def abort(self, generation: AsyncGeneration) -> None:
        """End a generation, unless it is over already."""
        generation.aborted = True
        generation.fail("The request was aborted.")
        self.outputs.abort(generation)

    def cut_short(self, generation: AsyncGeneration) -> None:
        """End a generation whose reader may still be there, and gets the finish reason "abort"."""
        seq_ids = [choice.seq_id for choice in generation.choices if choice.seq_id in self.outputs.unfinished]
        self.pool.abort(seq_ids)
        self.outputs.process(SequenceUpdate(seq_id, [], finish_reason="abort") for seq_id in seq_ids)

    def check_alive(self) -> None:
        if self._closed_because:
            raise EngineError(self._closed_because)
        self.pool.check_alive()

    def close(self, reason: str) -> None:
        """Hang up, which ends the replicas. Unfinished requests fail with `reason`."""
        if self._closed_because:
            return
        self._closed_because = reason
        self.pool.close()
        if hasattr(self, "inputs"):  # `start` has returned
            self.inputs.close()
        for seq_id in list(self.outputs.unfinished):
            self.outputs.handle(Dropped(seq_id, EngineError(reason)))
