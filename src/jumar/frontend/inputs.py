"""From a prompt and its settings to sequences for the engine core, which trusts whatever passes here."""

import itertools
import random
from dataclasses import dataclass, replace

from jumar.config.declarations import brief
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.config.pooling import PoolingSpec
from jumar.config.sampling import SamplingParams
from jumar.engine.messages import SequenceRequest
from jumar.errors import ModelError, RequestError
from jumar.forks import after_fork, fork_number
from jumar.frontend.grammars.constraints import ConstraintMaker, PendingConstraint
from jumar.frontend.prompts import EncodedPrompt, PromptEncoder
from jumar.loading.tokenizer import Tokenizer, end_tokens
from jumar.steps import SamplingSpec

_ENTRANCES = {
    "generate": "generate, chat or the completion routes",
    "embed": "embed or /v1/embeddings",
    "classify": "classify or /classify",
    "reward": "reward or /pooling",
}


@dataclass(frozen=True, slots=True)
class CheckedRequest:
    """A request that is certain to be admitted, once its constraint has settled."""

    prompt: EncodedPrompt
    params: SamplingParams
    """A private copy, with `max_tokens` cut to what the context leaves."""
    pooling: PoolingSpec | None = None
    constraint: PendingConstraint | None = None


@dataclass(frozen=True, slots=True)
class Request:
    request_id: str
    prompt: EncodedPrompt
    params: SamplingParams
    eos_token_ids: frozenset[int]
    """Empty under `ignore_eos`, unless a grammar needs them to end."""
    sequences: list[SequenceRequest]
    """One for each choice, in order. Only the first scores the prompt."""


class InputProcessor(PromptEncoder):
    """Encodes, checks, then admits. Only `admit` has state, so a refused request leaves no trace."""

    def __init__(
        self, options: EngineOptions, model: ModelConfig, tokenizer: Tokenizer | None, max_model_len: int
    ) -> None:
        super().__init__(options, model, tokenizer, max_model_len)
        self._max_logprobs = options.max_logprobs
        self._eos_token_ids = end_tokens(model, tokenizer)
        self._constraints = ConstraintMaker(options, model, tokenizer)
        self.close = self._constraints.close
        self._seeds = random.Random(None if options.seed is None else options.seed % 2**64)
        after_fork(self._seeds, random.Random.seed if options.seed is None else _branch_off)
        self._request_ids = itertools.count()
        self._seq_ids = itertools.count()

    def default_params(self) -> SamplingParams:
        try:
            return SamplingParams(**self._model.sampling_defaults)
        except RequestError as error:
            raise ModelError(
                f"generation_config.json of {self._model.name} cannot be used: {error}; pass SamplingParams"
            ) from None

    def check(self, prompt: EncodedPrompt, params: SamplingParams, wait: bool = True) -> CheckedRequest:
        """Without `wait`, the caller must see the request's constraint settle before it is admitted."""
        self.require_task("generate")
        if not isinstance(params, SamplingParams):
            raise RequestError(f"expected SamplingParams, got {brief(params)}", "sampling_params")
        params = params.clone()
        if prompt.plan or params.structured_outputs:
            plan = prompt.plan or self._planner.for_tokens(prompt.token_ids)
            params.structured_outputs = plan.bind(params.structured_outputs)
        room = self.max_model_len - len(prompt.token_ids)
        if room == 0 and params.max_tokens != 0:
            raise self._too_long(str(len(prompt.token_ids)))
        if params.stop and self._tokenizer is None:
            raise RequestError("stop strings need a tokenizer, but skip_tokenizer_init is set", "stop")
        self._check_vocabulary(params.stop_token_ids or [], "stop_token_ids")
        self._check_vocabulary(list(params.logit_bias or ()), "logit_bias")
        self._check_vocabulary(params.allowed_token_ids or [], "allowed_token_ids")
        params.logprobs = self._logprob_count(params.logprobs, "logprobs")
        params.prompt_logprobs = self._logprob_count(params.prompt_logprobs, "prompt_logprobs")
        params.max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        params.min_tokens = min(params.min_tokens, params.max_tokens)
        constraint = self._constraints.begin(params, prompt.salt)
        if constraint and wait:
            constraint.settled()
        return CheckedRequest(prompt, params, constraint=constraint)

    def admit(self, checked: CheckedRequest) -> Request:
        """Give the request its ids and its seed, and make a sequence of each choice."""
        params = checked.params
        assert params.max_tokens is not None
        endless = params.ignore_eos and not params.structured_outputs
        eos_token_ids = frozenset() if endless else self._eos_token_ids
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed % 2**64
        first = SamplingSpec(
            seed=seed,
            temperature=params.temperature,
            top_k=params.top_k if 0 < params.top_k < self._model.vocab_size else 0,
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=tuple((params.logit_bias or {}).items()),
            min_tokens=params.min_tokens,
            stop_token_ids=eos_token_ids.union(params.stop_token_ids or ()),
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
            constraint=checked.constraint.settled() if checked.constraint else None,
            pooling=checked.pooling,
        )
        specs = [first, *(replace(first, choice=index, prompt_logprobs=None) for index in range(1, params.n))]
        prompt = checked.prompt
        sequences = [
            SequenceRequest(
                next(self._seq_ids),
                prompt.token_ids,
                spec,
                params.max_tokens,
                prompt.cache_keys,
                prompt.images,
            )
            for spec in specs
        ]
        return Request(str(next(self._request_ids)), prompt, params, eos_token_ids, sequences)

    def require_task(self, *tasks: str) -> None:
        own = self._model.pooling.task if self._model.pooling else "generate"
        if own not in tasks:
            raise RequestError(
                f"this needs the task {' or '.join(tasks)}, but the model was started for the task {own}; "
                f"use {_ENTRANCES[own]}, or start it with task={tasks[0]} (--task {tasks[0]})"
            )

    def _logprob_count(self, asked: int | None, field: str) -> int | None:
        if asked is None:
            return None
        size = self._model.vocab_size
        count = size if asked == -1 else min(asked, size)
        if 0 <= self._max_logprobs < count:
            raise RequestError(
                f"{field} asks for {count} tokens, but max_logprobs is {self._max_logprobs}; "
                "ask for fewer, or raise max_logprobs",
                field,
            )
        return count


def _branch_off(seeds: random.Random) -> None:
    """Gives a forked child seeds of its own, which are the same in each run of the script."""
    seeds.seed(fork_number() << 64 | seeds.getrandbits(64))
