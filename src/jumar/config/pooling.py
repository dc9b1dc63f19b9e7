"""How hidden states become embeddings, class probabilities and rewards."""

# `option` returns a dataclass field, not a shared default.
# ruff: noqa: RUF009

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jumar.config.declarations import also_accepts, brief, normalize_fields, option, suggestion
from jumar.config.vllm_keywords import POOLING
from jumar.errors import ConfigError, RequestError

PoolingTask = Literal["embed", "classify", "reward"]
Method = Literal["LAST", "CLS", "MEAN", "WEIGHTED_MEAN", "MAX", "ALL", "STEP"]
PER_TOKEN: tuple[Method, ...] = ("ALL", "STEP")
PER_TOKEN_TASKS = {"token_embed": ("embed",), "token_classify": ("classify", "reward")}
"""vLLM's names for a value per token, and the tasks that can give it."""


def _upper(value: Any) -> Any:
    return value.upper() if isinstance(value, str) else value


@dataclass(kw_only=True, slots=True)
class _Choices:
    """What both a request and the engine's options may set. None leaves the choice to the next in line."""

    dimensions: int | None = option(None, "Keep only the first values of an embedding.", at_least=1)
    normalize: bool | None = option(None, "Scale each vector to length 1.")
    use_activation: bool | None = option(None, "Turn scores into probabilities; for embeddings, normalize.")
    activation: bool | None = option(None, "An older name for turning scores into probabilities.")
    softmax: bool | None = option(None, "The oldest name for it.")
    step_tag_id: int | None = option(None, "Give values only at this token.", at_least=0)
    returned_token_ids: list[int] | None = option(None, "Keep only these columns of each token's values.")


@also_accepts(POOLING)
@dataclass(kw_only=True, slots=True)
class PoolingParams(_Choices):
    """How to pool a prompt, with vLLM's names. A wrong value raises `RequestError`."""

    truncate_prompt_tokens: int | None = option(
        None, "Cut the prompt to its first tokens; -1 for as many as the context holds.", at_least=-1
    )
    truncation_side: Literal["left", "right"] = option("right", "With left, the last tokens stay instead.")
    task: str | None = option(None, "What to pool for, where the call does not say.")
    prompt_name: str | None = option(None, "Which of the checkpoint's named prompts goes before a text.")

    def __post_init__(self) -> None:
        normalize_fields(self, RequestError)
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens must be -1 or at least 1", "truncate_prompt_tokens")

    def clone(self) -> "PoolingParams":
        """A checked copy that shares nothing with this one."""
        return replace(self)


@dataclass(kw_only=True, slots=True)
class PoolerConfig(_Choices):
    """The option `pooler_config`: which positions are pooled, and the defaults of `PoolingParams`."""

    task: Literal["embed", "classify", "token_embed", "token_classify"] | None = option(
        None, "What a request that names no task pools for."
    )
    pooling_type: Method | None = option(None, "Which positions make the result.", prepare=_upper)
    seq_pooling_type: Method | None = option(None, "A newer name, for embed and classify.", prepare=_upper)
    tok_pooling_type: Method | None = option(None, "A newer name, for reward.", prepare=_upper)

    def __post_init__(self) -> None:
        normalize_fields(self, lambda message, _: ConfigError(f"pooler_config: {message}"))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "PoolerConfig":
        known = [member.name for member in fields(cls)]
        for name, value in keywords.items():
            if name not in known and value not in (None, False):
                hint = suggestion(name, known) or f"; it takes {', '.join(known)}"
                raise ConfigError(f"pooler_config does not support {brief(name)}{hint}")
        return cls(**{name: value for name, value in keywords.items() if name in known})


def pooler_keywords(value: Any) -> Any:
    return asdict(value) if isinstance(value, PoolerConfig) else value


@dataclass(frozen=True, slots=True)
class PoolingSpec:
    """What a worker needs to pool one sequence: checked, and with every default filled in."""

    method: Method = "LAST"
    step_tag_id: int | None = None
    """With a per-token method, only this token's positions count."""
    columns: tuple[int, ...] | None = None
    dimensions: int | None = None
    normalize: bool = False
    probabilities: bool = False
    """A softmax, or the sigmoid of a lone score."""
    first_position: int = 0
    """The positions before it hold a prompt that is left out of the result."""
    second_text: int | None = None
    """In a pair of texts, the position from which tokens have the second type."""

    @property
    def per_token(self) -> bool:
        return self.method in PER_TOKEN


class HeadNorm(NamedTuple):
    """A LayerNorm after a head's layer."""

    name: str
    eps: float
    bias: bool


@dataclass(frozen=True)
class Projection:
    """One linear layer between a hidden state and the result."""

    name: str
    """Its name in its file."""
    out_features: int
    bias: bool
    activation: str = "Identity"
    """A class in torch.nn."""
    file: Path | None = None
    """None for the model's own checkpoint."""
    norm: HeadNorm | None = None


@dataclass(frozen=True)
class Pooling:
    """What a model does in place of generating."""

    task: PoolingTask
    head: tuple[Projection, ...]
    out_features: int
    """The size of the vectors that leave the head."""
    defaults: PoolingSpec
    labels: tuple[str | None, ...] = ()
    allowed_dimensions: tuple[int, ...] | None = None
    """None allows any."""
    pad_token_id: int | None = None
    """A classifier is trained on the last token that is not this one."""
    template_variables: dict[str, Any] | None = None
    """Set for a model that was trained to read each text as a user's message."""
    default_task: str | None = None
    """For a request that names none, if `pooler_config` has one."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    """By name, the texts that the model was trained to find before its inputs."""
    default_prompt_name: str | None = None
    includes_prompt: bool = True
    """Whether those texts' tokens are pooled too."""
    label_tokens: tuple[int, int] | None = None
    """In place of `head`: the tokens with which a language model says no and yes."""
    is_qwen3_reranker: bool = False

    def spec(self, choices: _Choices, base: PoolingSpec, vocab_size: int) -> PoolingSpec:
        """`base` with the choices applied. Raises `RequestError` if they do not fit the task or the model."""
        normalize, probabilities = choices.normalize, _first(choices.activation, choices.softmax)
        if self.task != "embed":
            probabilities = _first(choices.use_activation, probabilities)
        elif probabilities:
            name = "activation" if choices.activation else "softmax"
            raise RequestError(f"{name} is for scores; an embedding takes normalize", name)
        else:
            normalize = _first(normalize, choices.use_activation)
        self._check_dimensions(choices.dimensions)
        tag, columns = choices.step_tag_id, choices.returned_token_ids
        for name, given, limit in (
            ("step_tag_id", None if tag is None else [tag], vocab_size),
            ("returned_token_ids", columns, self.out_features),
        ):
            if given is not None and not base.per_token:
                raise RequestError(f"{name} needs a value per token, as the task reward gives", name)
            if given is not None and not (0 < len(given) <= limit and 0 <= min(given) <= max(given) < limit):
                raise RequestError(f"{name} must name values from 0 to {limit - 1}", name)
        return PoolingSpec(
            base.method,
            _first(tag, base.step_tag_id),
            tuple(columns) if columns else base.columns,
            _first(choices.dimensions, base.dimensions),
            _first(normalize, base.normalize),
            _first(probabilities, base.probabilities),
        )

    def _check_dimensions(self, dimensions: int | None) -> None:
        allowed = self.allowed_dimensions
        if dimensions is None:
            return
        if self.task != "embed":
            raise RequestError(f"dimensions is for embeddings, but the task is {self.task}", "dimensions")
        if dimensions > self.out_features:
            raise RequestError(
                f"dimensions must be at most {self.out_features}, got {brief(dimensions)}", "dimensions"
            )
        if allowed is not None and dimensions not in (*allowed, self.out_features):
            sizes = " or ".join(map(str, sorted({*allowed, self.out_features})))
            raise RequestError(
                f"dimensions must be {sizes}: by its config.json, the model was trained for no other size",
                "dimensions",
            )


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
