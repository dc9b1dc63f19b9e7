"""What the methods of `LLM` return, with vLLM's fields."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from jumar.config.lora import LoRARequest

if TYPE_CHECKING:
    from torch import Tensor

_Output = TypeVar("_Output")


@dataclass
class Logprob:
    logprob: float
    """Under the model's own distribution, before penalties, biases and temperature."""
    rank: int | None = None
    """1 for the likeliest token."""
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    """One answer to a prompt."""

    index: int
    text: str
    token_ids: list[int]
    """Every token sampled, the one that stopped the answer included."""
    cumulative_logprob: float | None
    """None unless `logprobs` was asked for."""
    logprobs: list[dict[int, Logprob]] | None
    """For each token, by token id: that token first, then the likeliest ones."""
    finish_reason: str | None = None
    """One of "stop", "length" and "error"; from `AsyncLLM`, also "abort"."""
    stop_reason: int | str | None = None
    """The stop string or stop token id that ended the answer; None for end of sequence and for length.

    After an error, its cause."""
    lora_request: None = None
    message: dict[str, Any] | None = field(default=None, compare=False)
    """From `chat`: the answer as the conversation's next message, with its reasoning and tool calls apart."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """A prompt and its `n` answers."""

    request_id: str
    prompt: str | None
    """None where the prompt was given as token ids."""
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    """One entry for each prompt token; the first is None, as nothing predicts it."""
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int | None = None
    """How many prompt tokens came from the prefix cache."""
    metrics: None = None
    lora_request: LoRARequest | None = None


@dataclass(eq=False)
class PoolingOutput:
    data: "Tensor"
    """Float32, on the host: one vector, or [tokens, values]."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PoolingOutput) and self.data.equal(other.data)


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[_Output]):
    """A prompt and what was pooled from it."""

    request_id: str
    outputs: _Output
    prompt_token_ids: list[int]
    """Those that the model read, after any truncation."""
    num_cached_tokens: int
    finished: bool


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    """What `embed` returns for each prompt."""


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    """What `classify` returns for each prompt."""


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    """What `score` returns for each pair. From an embedder, `prompt_token_ids` are those of both texts."""
