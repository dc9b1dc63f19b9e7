"""What the scheduler and a worker say to each other: plain, picklable data with no tensors.

A worker keeps each admitted sequence's tokens and block table, and appends the tokens it samples itself.
So a plan may name a position whose token the scheduler has not seen yet, and several plans may be in flight.
In a pipeline only the last stage samples. There a plan names only tokens that the scheduler has seen, and brings them.
A worker runs plans in order, and within a plan applies `released`, then `admitted`, then `chunks`.
"""

import struct
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from jumar.config.pooling import PoolingSpec

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Pooled: TypeAlias = "NDArray[np.float32]"
"""One vector, or one for each of some tokens."""

HUGE = 1e30
"""Extreme settings and logits stop here, short of fp32's infinity, as two of those make a NaN."""

NOT_FINITE = (
    "The model's values for this input are not finite. If it runs in float16, use bfloat16; otherwise check "
    "its weights."
)
"""The failure of a sequence for which the model computed NaN or infinity."""


@dataclass(frozen=True, slots=True)
class Capacity:
    """The limits that the workers settled on, which the scheduler must keep."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    num_blocks: int
    """Blocks 0 to num_blocks - 1 all belong to the scheduler; together they hold max_model_len tokens."""
    max_samples: int
    """The most rows that one step may sample (the sum of `Chunk.samples`); at least max_num_seqs."""
    weight_bytes: int = 0
    kv_bytes_per_token: int = 0
    """These two are for reports. They are summed over a replica's ranks once it has started."""
    steps_in_flight: int = 1
    window: int = 0
    """If set, sliding-window layers have blocks of their own, which are freed once this far behind."""
    num_window_blocks: int = 0
    num_states: int = 0
    """Slots for recurrent state: at least two more than `steps_in_flight`, if the model has any."""
    least_chunk: int = 1
    """No prompt may be cut into fewer rows. For a model that attends both ways it is `max_model_len`, and all blocks
    together then hold no more than one step's rows, so that the prompts which get blocks also fit the step."""
    max_loras: int = 0
    """Slots for LoRA adapters."""

    @property
    def is_hybrid(self) -> bool:
        return bool(self.window or self.num_states)

    @property
    def window_claim(self) -> int:
        """The most window blocks that a sequence holds, apart from its rows in flight."""
        return self.window and -(-self.window // self.block_size) + 3

    @property
    def window_reserve(self) -> int:
        """The window blocks that all rows in flight may take besides."""
        return self.window and self.steps_in_flight * self.max_num_batched_tokens // self.block_size


@dataclass(frozen=True, slots=True)
class Constraint:
    """What a worker needs to tell, from an answer's tokens alone, which may come next."""

    grammar: str | None = None
    """Known to compile."""
    after_token: int | None = None
    """The grammar binds what follows the answer's first such token."""
    opening_token: int | None = None
    """If set, the grammar binds all of an answer that begins with any other."""
    shunned: frozenset[int] = frozenset()
    """Sampled only when nothing else is left: the end-of-sequence tokens, under `ignore_eos`."""
    allowed_tokens: tuple[int, ...] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    """The answer holds none of these runs of tokens."""


class LogitBias(NamedTuple):
    """As arrays, which cross between processes and reach a device without a step for each token."""

    tokens: "array[int]"
    biases: "array[float]"

    @classmethod
    def of(cls, biases: Mapping[int, float]) -> "LogitBias":
        return cls(array("i", biases), array("f", biases.values()))


@dataclass(frozen=True, slots=True)
class SamplingSpec:
    """What a worker needs to sample one sequence's tokens: checked, and with every default filled in."""

    seed: int = 0
    """In [0, 2**64). A sample is a function of (seed, choice, position) and the logits alone."""
    choice: int = 0
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    """0 keeps all; at most the vocabulary size."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: LogitBias | None = None
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    """Every token that ends the sequence, EOS included. None is sampled before `min_tokens` are out."""
    logprobs: int | None = None
    """How many of the best tokens to report beside the sampled one; at most the vocabulary size."""
    prompt_logprobs: int | None = None
    constraint: Constraint | None = None
    pooling: PoolingSpec | None = None
    """For a sequence that samples nothing, and whose hidden states are its result."""


@dataclass(frozen=True, slots=True, eq=False)
class PlacedImage:
    """An image whose tokens take a prompt's positions from `start` on, row by row."""

    start: int
    rows: int
    columns: int
    digest: bytes
    patches: "NDArray[np.uint8] | None"
    """[tokens, patches a token, channels, pixels a patch]. Left out where the cache has all of its KV."""

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


@dataclass(frozen=True, slots=True, eq=False)
class Adapter:
    """A LoRA adapter that is known to fit the model."""

    digest: bytes
    """Of its contents."""
    factors: "dict[str, tuple[NDArray[np.float32], NDArray[np.float32]]] | None"
    """By layer, A [rank, in] and B [out, rank] with the scale in it. Left out where the receiver has them."""


class AdapterTarget(NamedTuple):
    """A layer that takes adapters, at its size before any sharding."""

    out_features: int
    in_features: int
    largest: float
    """The largest magnitude that its slots hold."""


@dataclass(slots=True)
class Admission:
    """A sequence that starts, or resumes after preemption. Its block table starts empty."""

    seq_id: int
    tokens: list[int]
    """The prompt, then whatever was generated before a preemption. The worker takes this list over."""
    prompt_len: int
    sampling: SamplingSpec
    images: Sequence[PlacedImage] = ()


class HybridSlots(NamedTuple):
    """Where a chunk's sliding-window and recurrent layers read and write.

    No plan writes a state that it reads, so a step can always be run again.
    """

    first_window_block: int
    window_blocks: "array[int]"
    """The window layers' block table, from that entry on."""
    read_state: int
    """The slot with the state before the chunk; -1 at the start of a sequence."""
    write_states: dict[int, int]
    """Slots, by the number of positions that their state is to cover."""


@dataclass(slots=True)
class Chunk:
    """Run positions start to start + count - 1 of one sequence. A plan has at most one chunk a sequence."""

    seq_id: int
    start: int
    count: int
    new_blocks: Sequence[int] = ()
    """Appended to the sequence's block table; prefix-cache hits come first in its first chunk."""
    samples: int = 0
    """How many of the last positions sample a token: 0 in the middle of a prompt, else 1 + len(draft)."""
    draft: Sequence[int] = ()
    """Draft tokens, which fill the last positions. Each is accepted if it equals the token sampled before it."""
    score_prompt: bool = False
    """Report the logprobs of the prompt tokens at positions start + 1 to start + count."""
    num_draft_tokens: int = 0
    """Ask for a draft of up to this many tokens, to follow those that this chunk samples."""
    new_tokens: Sequence[int] = ()
    """For a pipeline's earlier stages: the sequence's new tokens, since its admission or its last chunk."""
    hybrid: HybridSlots | None = None
    adapter_slot: int = -1


@dataclass(slots=True)
class StepPlan:
    """What the workers are to do in one step."""

    chunks: list[Chunk] = field(default_factory=list)
    admitted: list[Admission] = field(default_factory=list)
    released: list[int] = field(default_factory=list)
    """Sequences that finished, were aborted or were preempted. A plan may hold nothing else."""
    grammars: Sequence[str] = ()
    """To be compiled beside the steps. Plans name each one until a result says that it is ready."""


@dataclass(slots=True)
class TokenScores:
    """One position's logprobs under the model's own distribution, before penalties and temperature."""

    token: int
    logprob: float
    rank: int
    top_tokens: list[int]
    """The most likely tokens, best first."""
    top_logprobs: list[float]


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
class StepResult:
    tokens: list[list[int]]
    """For each chunk: nothing if it did not sample, else the accepted draft tokens and one more.

    Also nothing if the sequence failed, or must run again: without its draft, or once its mask is ready."""
    scores: dict[int, ScoreArray] = field(default_factory=dict)
    """By seq_id, one for each of its `tokens`, where the sequence asked for logprobs."""
    prompt_scores: dict[int, ScoreArray] = field(default_factory=dict)
    """By seq_id, for chunks with `score_prompt`; positions past the prompt are left out."""
    pooled: dict[int, Pooled] = field(default_factory=dict)
    """By seq_id, for pooling sequences whose last chunk this was. Only the first rank reports them."""
    drafts: dict[int, list[int]] = field(default_factory=dict)
    """By seq_id, for chunks with `num_draft_tokens`, where the proposer had any."""
    drafting_seconds: float = 0.0
    grammars: Sequence[str] = ()
    """The grammars that have been compiled."""
    failures: dict[int, str] = field(default_factory=dict)
    """By seq_id, why a sequence cannot go on. Its tokens and its KV from this step are void."""
