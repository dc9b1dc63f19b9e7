"""What a front end and the engine core say to each other: plain, picklable data."""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from jumar.steps import PlacedImage, Pooled, SamplingSpec, TokenScores

FinishReason = Literal["stop", "length", "error"]

CacheKey = tuple[int, int, bytes]
"""(start, end, key): the KV of positions start to end - 1 depends on `key` as well as on the tokens."""


@dataclass(slots=True)
class SequenceRequest:
    """One choice of a request, with its lengths and token ids already checked."""

    seq_id: int
    prompt: list[int]
    """Never changed by the engine, so the choices of one request may share it."""
    sampling: SamplingSpec
    max_tokens: int
    """0 only runs the prompt: the sequence finishes with "length" and no token."""
    cache_keys: tuple[CacheKey, ...] = ()
    """Images and cache salts. Each enters the hash of every block that its span touches."""
    images: tuple[PlacedImage, ...] = ()
    generated: tuple[int, ...] = ()
    """What a lost engine had delivered. These count against `max_tokens`, and are not reported again."""
    priority: int = 0
    """Lower is sooner."""
    group: int | None = None
    """The first seq_id of a client's request. None in an offline batch, where only throughput counts."""


@dataclass(slots=True)
class ScoreArray:
    """The `TokenScores` of consecutive positions, packed into 8 bytes a logprob."""

    count: int = 0
    """How many of the most likely tokens each position has."""
    rows: bytearray = field(default_factory=bytearray)

    @classmethod
    def of(cls, scores: Iterable[TokenScores]) -> "ScoreArray":
        packed = cls()
        for own in scores:
            packed.count = len(own.top_tokens)
            values = (own.token, own.logprob, own.rank, *own.top_tokens, *own.top_logprobs)
            packed.rows += struct.pack(packed._format, *values)
        return packed

    def extend(self, following: "ScoreArray") -> None:
        if following.rows:
            self.count = following.count
            self.rows += following.rows

    def __len__(self) -> int:
        return len(self.rows) // self._row_bytes

    def __getitem__(self, positions: slice) -> "ScoreArray":
        start, stop, _ = positions.indices(len(self))
        return ScoreArray(self.count, self.rows[start * self._row_bytes : stop * self._row_bytes])

    def __iter__(self) -> Iterator[TokenScores]:
        for token, logprob, rank, *top in struct.iter_unpack(self._format, self.rows):
            yield TokenScores(token, logprob, rank, top[: self.count], top[self.count :])

    @property
    def _format(self) -> str:
        return f"=ifi{self.count}i{self.count}f"

    @property
    def _row_bytes(self) -> int:
        return 12 + 8 * self.count


@dataclass(slots=True)
class SequenceUpdate:
    """What one step added to a sequence."""

    seq_id: int
    tokens: list[int]
    """The new tokens, with the stop token if there is one."""
    scores: ScoreArray | None = None
    """One for each of `tokens`, if the sequence asked for logprobs."""
    prompt_scores: ScoreArray | None = None
    """One for each prompt token after the first; only in the sequence's first update, if it asked."""
    finish_reason: FinishReason | None = None
    stop_token: int | None = None
    cached_tokens: int = 0
    """How many prompt tokens came from the prefix cache."""
    pooled: "Pooled | None" = None
    error: str | None = None
    """With the finish reason "error", its cause."""


@dataclass(frozen=True, slots=True)
class DraftStats:
    """Counts of the drafts that were verified since the engine started."""

    drafts: int
    tokens: int
    accepted: tuple[int, ...]
    """How many tokens were accepted at each position in the draft."""


@dataclass(frozen=True, slots=True)
class EngineStats:
    running: int
    waiting: int
    used_blocks: int
    """Blocks that a sequence holds. A cached block that none holds counts as free."""
    total_blocks: int
    preemptions: int
    """Since the engine started, like the next two."""
    prefix_queries: int
    """Prompt tokens looked up in the prefix cache. Resuming after a preemption does not count."""
    prefix_hits: int
    drafts: DraftStats | None = None
