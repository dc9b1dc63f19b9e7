"""From text, token ids or a conversation to sequences for the engine core, which trusts whatever passes here."""

import hashlib
import itertools
import operator
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from jumar.config.declarations import brief
from jumar.config.lora import LoRARequest
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.config.pooling import PoolingSpec
from jumar.config.prompts import Prompt
from jumar.config.sampling import SamplingParams
from jumar.engine.messages import CacheKey, SequenceRequest
from jumar.errors import ModelError, RequestError
from jumar.forks import after_fork, fork_number
from jumar.frontend.chat.messages import media_types
from jumar.frontend.chat.template import ChatTemplate, with_thinking_switches
from jumar.frontend.chat.tokenizer import ChatText, ChatTokenizer
from jumar.frontend.grammars.constraints import ConstraintMaker, PendingConstraint
from jumar.frontend.images.inputs import ImageInputs
from jumar.frontend.parsers.plan import AnswerPlan, AnswerPlanner
from jumar.frontend.truncation import PROBE_CHARS_PER_TOKEN, PROBE_SLACK, Truncation
from jumar.steps import Adapter, AdapterTarget, LogitBias, PlacedImage, SamplingSpec
from jumar.tokenizer import end_tokens

if TYPE_CHECKING:
    from jumar.frontend.adapters import AdapterStore

Conversation = Sequence[Mapping[str, Any]]

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs")
_ENTRANCES = {
    "generate": "generate, chat or the completion routes",
    "embed": "embed or /v1/embeddings",
    "classify": "classify or /classify",
    "reward": "reward or /pooling",
}


class PromptTooLongError(RequestError):
    """The prompt leaves no room in the context. A chat can cure this by dropping its oldest turns."""


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    """A prompt as token ids that fit the model, with its images and cache keys."""

    text: str | None
    token_ids: list[int]
    cache_keys: tuple[CacheKey, ...] = ()
    plan: AnswerPlan | None = None
    """For a conversation: how its answers are read."""
    images: tuple[PlacedImage, ...] = ()
    salt: bytes = b""
    adapter: Adapter | None = None

    def salted(self, salt: str) -> "EncodedPrompt":
        """The same prompt, which shares cached blocks, images and grammars only with prompts of the same salt."""
        key = hashlib.sha256(salt.encode()).digest()
        images = tuple(replace(i, digest=hashlib.sha256(key + i.digest).digest()) for i in self.images)
        # Block hashes are chained, so a key on the first position reaches them all.
        return replace(self, cache_keys=(*self.cache_keys, (0, 1, key)), images=images, salt=key)


@dataclass(frozen=True, slots=True)
class CheckedRequest:
    """A request that is certain to be admitted, once its constraint has settled."""

    prompt: EncodedPrompt
    params: SamplingParams
    """A private copy, with `max_tokens` cut to what the context leaves."""
    pooling: PoolingSpec | None = None
    constraint: PendingConstraint | None = None
    priority: int = 0

    def with_adapter(self, adapter: Adapter | None) -> "CheckedRequest":
        """The same request, which shares cached blocks only with those whose adapter has the same contents."""
        if adapter is None:
            return self
        keys = *self.prompt.cache_keys, (0, 1, b"adapter" + adapter.digest)
        return replace(self, prompt=replace(self.prompt, cache_keys=keys, adapter=adapter))

    def with_priority(self, priority: Any) -> "CheckedRequest":
        try:
            return replace(self, priority=operator.index(priority))
        except TypeError:
            raise RequestError(f"priority must be an integer, got {brief(priority)}", "priority") from None


@dataclass(frozen=True, slots=True)
class Request:
    """An admitted request: it has its id and its seed, and a sequence for each choice."""

    request_id: str
    prompt: EncodedPrompt
    params: SamplingParams
    eos_token_ids: frozenset[int]
    """Empty under `ignore_eos`, unless a grammar needs them to end."""
    sequences: list[SequenceRequest]
    """One for each choice, in order. Only the first scores the prompt."""


class InputProcessor:
    """Encodes, checks, then admits. Only `admit` has state, so a refused request leaves no trace."""

    def __init__(
        self, options: EngineOptions, model: ModelConfig, tokenizer: ChatTokenizer | None, max_model_len: int
    ) -> None:
        self.max_model_len = max_model_len
        self._model = model
        self._tokenizer = tokenizer
        self._planner = AnswerPlanner(options, tokenizer)
        self.images = ImageInputs(options, model, max_model_len, self._too_long)
        self._max_logprobs = options.max_logprobs
        self._by_priority = options.scheduling_policy == "priority"
        self._eos_token_ids = end_tokens(model, tokenizer)
        self._constraints = ConstraintMaker(options, model, tokenizer)
        self.close = self._constraints.close
        self._seeds = random.Random(None if options.seed is None else options.seed % 2**64)
        after_fork(self._seeds, random.Random.seed if options.seed is None else _branch_off)
        self._request_ids = itertools.count()
        self._seq_ids = itertools.count()
        self._options = options
        self._adapters: AdapterStore | None = None

    def enable_adapters(self, targets: dict[str, AdapterTarget]) -> None:
        """Take the adapters that change only these layers."""
        from jumar.frontend import adapters

        self._adapters = adapters.AdapterStore(self._options, targets)

    def require_adapters(self) -> "AdapterStore":
        if self._adapters is None:
            raise RequestError(
                "an adapter needs an engine with enable_lora=True (--enable-lora)", "lora_request"
            )
        return self._adapters

    def adapter_for(self, request: LoRARequest | None) -> Adapter | None:
        if not isinstance(request, LoRARequest | None):
            raise RequestError(f"lora_request must be a LoRARequest, got {brief(request)}", "lora_request")
        return self.require_adapters().get(request) if request else None

    def encode(self, prompt: Prompt, truncation: Truncation | None = None) -> EncodedPrompt:
        if isinstance(prompt, str):
            return self.encode_text(prompt, add_special_tokens=True, truncation=truncation)
        if not isinstance(prompt, Mapping):
            return self._encode_tokens(None, prompt, (), None, truncation)
        for key, value in prompt.items():
            if key not in _PROMPT_KEYS and value is not None:
                raise RequestError(f"a prompt takes {', '.join(_PROMPT_KEYS)}, not {brief(key)}", "prompt")
        text, token_ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
        images, sizes = (
            self.images.of_prompt(prompt.get("multi_modal_data")),
            prompt.get("mm_processor_kwargs"),
        )
        if token_ids is not None and isinstance(text, str | None):
            return self._encode_tokens(text, token_ids, images, sizes, truncation)
        if not isinstance(text, str):
            raise RequestError(f"a prompt's text must be a string, got {brief(text)}", "prompt")
        return self.encode_text(text, True, images, sizes, truncation)

    def encode_text(
        self,
        text: str | ChatText,
        add_special_tokens: bool,
        images: Sequence[Any] = (),
        mm_processor_kwargs: Any = None,
        truncation: Truncation | None = None,
    ) -> EncodedPrompt:
        if truncation and text and not images:
            encode = partial(self.tokenize_unchecked, add_special_tokens=add_special_tokens)
            tokens, is_cut = truncation.of_text(encode, text)
            kept = self.require_tokenizer().decode(tokens, skip_special_tokens=False) if is_cut else str(text)
            prompt = EncodedPrompt(kept, self._token_ids(tokens))
        else:
            prompt = EncodedPrompt(str(text), self.tokenize(text, add_special_tokens))
        return self._with_images(prompt, images, mm_processor_kwargs, truncation)

    def tokenize(self, text: str | ChatText, add_special_tokens: bool) -> list[int]:
        self.require_tokenizer()
        if not text:
            raise RequestError("the prompt is empty", "prompt")
        # Encoding takes about a second a megabyte, so a huge text is judged by its beginning.
        probe = PROBE_CHARS_PER_TOKEN * (self.max_model_len + PROBE_SLACK)
        while probe < len(text):
            if len(self.tokenize_unchecked(text[:probe], True)) > self.max_model_len + PROBE_SLACK:
                raise self._too_long(f"more than {self.max_model_len}")
            probe *= 2
        return self._token_ids(self.tokenize_unchecked(text, add_special_tokens))

    def tokenize_unchecked(self, text: str | ChatText, add_special_tokens: bool) -> list[int]:
        """The token ids, whether or not they fit the model."""
        if isinstance(text, str):
            return self.require_tokenizer().encode(text, add_special_tokens=add_special_tokens)
        return self.require_tokenizer().encode_chat(text, add_special_tokens)

    def encode_chat(
        self,
        messages: Conversation,
        *,
        add_special_tokens: bool = False,  # the template writes BOS itself where the model wants one
        tool_choice: Any = None,
        parallel_tool_calls: bool = True,
        split_thinking: bool = False,  # even without a reasoning_parser
        mm_processor_kwargs: Any = None,
        truncation: Truncation | None = None,
        **settings: Any,
    ) -> EncodedPrompt:
        text, images = self.render_chat(messages, **settings)
        variables = with_thinking_switches({**settings, **(settings.get("chat_template_kwargs") or {})})
        template = self._chat_template(settings.get("chat_template"))
        asked = template, messages, variables, tool_choice, parallel_tool_calls, split_thinking
        plan = self._planner.for_chat(str(text), *asked)
        prompt = self.encode_text(text, add_special_tokens, images, mm_processor_kwargs, truncation)
        if truncation and prompt.text:  # the start of the thinking may have been cut off
            plan = self._planner.for_chat(prompt.text, *asked)
        return replace(prompt, plan=plan)

    def render_chat(
        self,
        messages: Conversation,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> tuple[ChatText, list[Any]]:
        """The conversation's text, with a marker for each of its images, and the images."""
        messages, images = self.images.of_chat(messages) if media_types(messages) else (messages, [])
        extra = {} if chat_template_kwargs is None else chat_template_kwargs
        if not isinstance(extra, Mapping) or any(not isinstance(k, str) or k == "messages" for k in extra):
            raise RequestError(
                "chat_template_kwargs must be a dict of template variables other than messages",
                "chat_template_kwargs",
            )
        variables: dict[str, Any] = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **extra,
        }
        template = self._chat_template(chat_template)
        call_format = self._planner.written_format(template, messages, variables["tools"])
        text = self.require_tokenizer().write_chat(messages, variables, template, call_format)
        return text, images

    def require_tokenizer(self) -> ChatTokenizer:
        if self._tokenizer is None:
            raise RequestError(
                "text needs a tokenizer, but skip_tokenizer_init is set; pass prompt_token_ids", "prompt"
            )
        return self._tokenizer

    def default_params(self) -> SamplingParams:
        try:
            return SamplingParams(**self._model.sampling_defaults)
        except RequestError as error:
            raise ModelError(
                f"generation_config.json of {self._model.name} cannot be used: {error}; pass SamplingParams"
            ) from None

    def truncation(self, params: SamplingParams) -> Truncation | None:
        """How the parameters have their prompt cut. Anything but `SamplingParams` is left for `check` to refuse."""
        if not isinstance(params, SamplingParams) or params.truncate_prompt_tokens is None:
            return None
        params = params.clone()
        answer = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
        return Truncation.of(params.truncate_prompt_tokens or 0, "left", self.max_model_len, answer)

    def check(self, prompt: EncodedPrompt, params: SamplingParams, wait: bool = True) -> CheckedRequest:
        """Check the parameters. Without `wait`, the caller must let the constraint settle before `admit`."""
        self.require_task("generate")
        if not isinstance(params, SamplingParams):
            raise RequestError(f"expected SamplingParams, got {brief(params)}", "sampling_params")
        params = params.clone()
        plan = prompt.plan
        if plan or params.structured_outputs:
            plan = plan or self._planner.for_tokens(prompt.token_ids)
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
        if not (params.structured_outputs or params.allowed_token_ids or params.bad_words):
            return CheckedRequest(prompt, params)
        constraint = self._constraints.begin(params, prompt.salt, plan.frame() if plan else "")
        if wait:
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
            logit_bias=LogitBias.of(params.logit_bias) if params.logit_bias else None,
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
                priority=checked.priority if self._by_priority else 0,
                adapter=prompt.adapter,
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

    def _encode_tokens(
        self, text: str | None, given: Any, images: Sequence[Any], sizes: Any, truncation: Truncation | None
    ) -> EncodedPrompt:
        token_ids = self._token_ids(truncation.of_tokens(given) if truncation and not images else given)
        prompt = EncodedPrompt(text if len(token_ids) == len(given) else None, token_ids)
        return self._with_images(prompt, images, sizes, truncation)

    def _with_images(
        self, prompt: EncodedPrompt, images: Sequence[Any], sizes: Any, truncation: Truncation | None
    ) -> EncodedPrompt:
        if self._model.images is None:
            return prompt
        token_ids, placed = self.images.place(prompt.token_ids, images, sizes)
        if truncation and len(token_ids) > truncation.limit:
            raise PromptTooLongError(
                f"a prompt with images is never cut, and this one has {len(token_ids)} tokens, where "
                f"truncate_prompt_tokens allows {truncation.limit}; shorten it",
                "truncate_prompt_tokens",
            )
        keys = tuple((image.start, image.end, image.digest) for image in placed)
        return replace(prompt, token_ids=token_ids, cache_keys=keys, images=placed)

    def _chat_template(self, source: str | None) -> ChatTemplate:
        if (template := self.require_tokenizer().template_for(source)) is None:
            raise RequestError(
                f"{self._model.name} has no chat template; pass chat_template, or use generate",
                "chat_template",
            )
        return template

    def _token_ids(self, given: Any) -> list[int]:
        if hasattr(given, "tolist"):
            given = given.tolist()
        if not isinstance(given, list | tuple | range):
            raise RequestError(f"a prompt is a string or a list of token ids, got {brief(given)}", "prompt")
        if not given:
            raise RequestError("the prompt is empty", "prompt")
        if len(given) > self.max_model_len:
            raise self._too_long(str(len(given)))
        is_plain = set(map(type, given)) == {int}
        token_ids = list(given if is_plain else map(_token_id, given))
        self._check_vocabulary(token_ids, "prompt")
        return token_ids

    def _check_vocabulary(self, token_ids: Sequence[int], field: str) -> None:
        size = self._model.vocab_size
        for token in token_ids:
            if not 0 <= token < size:
                raise RequestError(
                    f"token id {brief(token)} in {field} is out of range: the vocabulary is 0 to {size - 1}",
                    field,
                )

    def _too_long(self, count: str) -> PromptTooLongError:
        return PromptTooLongError(
            f"the prompt is too long: it has {count} tokens, and prompt and answer together must fit in "
            f"max_model_len, {self.max_model_len}; shorten the prompt or raise max_model_len",
            "prompt",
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


def _token_id(value: Any) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise RequestError(f"a prompt's token ids must be integers, got {brief(value)}", "prompt")
