"""What a front end and the engine core say to each other: plain, picklable data."""

from dataclasses import dataclass
from typing import Literal

from jumar.steps import Adapter, PlacedImage, Pooled, SamplingSpec, ScoreArray

FinishReason = Literal["stop", "length", "error", "abort"]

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
    """Images, adapters and cache salts. Each enters the hash of every block that its span touches."""
    images: tuple[PlacedImage, ...] = ()
    generated: tuple[int, ...] = ()
    """What a lost engine had delivered. These count against `max_tokens`, and are not reported again."""
    priority: int = 0
    """Lower is sooner."""
    group: int | None = None
    """The first seq_id of a client's request. None in an offline batch, where only throughput counts."""
    adapter: Adapter | None = None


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
