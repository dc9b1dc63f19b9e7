"""The Python front door."""

import numbers
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeVar

from tqdm import tqdm

from jumar.config.declarations import brief, check_keywords
from jumar.config.lora import LoRARequest
from jumar.config.options import EngineOptions
from jumar.config.pooling import PoolingParams
from jumar.config.prompts import Prompt
from jumar.config.sampling import SamplingParams
from jumar.config.vllm_keywords import CALLS
from jumar.errors import RequestError
from jumar.frontend.inputs import CheckedRequest, Conversation, EncodedPrompt
from jumar.frontend.offline import OfflineEngine
from jumar.frontend.outputs import OutputAssembler
from jumar.frontend.parsers.answer import AnswerParser
from jumar.frontend.parsers.events import as_message
from jumar.frontend.pooling import check_pooling, pooled_output, pooling_inputs
from jumar.frontend.scoring import PairScore, ScoreSettings, Scoring
from jumar.frontend.script_tokenizer import ScriptTokenizer, require_tokenizer
from jumar.frontend.truncation import Truncation
from jumar.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from jumar.steps import Adapter

if TYPE_CHECKING:
    from jumar.config.engine_args import EngineArgs

_Item = TypeVar("_Item")
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """A model that answers prompts in batches.

    `model` is a folder or a hub id. The options are those of `jumar generate --help`, with underscores.
    Threads may share an LLM; their calls run one after another. Dropping the last reference closes it.
    """

    def __init__(self, model: str | PathLike[str], **options: Any) -> None:
        self.llm_engine = OfflineEngine(EngineOptions.from_keywords({"model": model, **options}))
        self._finalize = weakref.finalize(self, self.llm_engine.close)
        tokenizer = self.llm_engine.tokenizer
        self._tokenizer = ScriptTokenizer(tokenizer) if tokenizer else None

    @classmethod
    def from_engine_args(cls, engine_args: "EngineArgs") -> "LLM":
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequests = None,
        priority: Sequence[int] | None = None,
        **unsupported: Any,
    ) -> list[RequestOutput]:
        """Continue each prompt, and return the outputs in the prompts' order.

        A prompt is a string, a list of token ids, `{"prompt": ...}` or `{"prompt_token_ids": ...}`.
        A dict may also have `multi_modal_data`, as in `{"image": image}`.
        `sampling_params` is one for all prompts or a list with one each; by default, the model's own.
        `lora_request` is likewise one or a list, in which None stands for the base model.
        `priority` has an integer for each prompt. With `scheduling_policy="priority"`, the lowest run first.
        If any prompt is wrong, `RequestError` is raised and none is run.
        """
        check_keywords(unsupported, CALLS)
        batch = _as_prompts(prompts)
        return self._answer(
            batch, self.llm_engine.inputs.encode, sampling_params, use_tqdm, lora_request, priority
        )

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        *,
        lora_request: LoRARequests = None,
        priority: Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **unsupported: Any,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them, written out by the chat template.

        Each answer's `text` is what the model wrote, and its `message` is what the server would give.
        """
        check_keywords(unsupported, CALLS)

        def encode(conversation: Conversation, truncation: Truncation | None) -> EncodedPrompt:
            return self.llm_engine.inputs.encode_chat(
                conversation,
                chat_template=chat_template,
                chat_template_kwargs=chat_template_kwargs,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                tool_choice=tool_choice,
                parallel_tool_calls=parallel_tool_calls,
                mm_processor_kwargs=mm_processor_kwargs,
                truncation=truncation,
            )

        batch = _as_batch(messages, is_part=lambda first: not isinstance(first, list | tuple))
        return self._answer(batch, encode, sampling_params, use_tqdm, lora_request, priority)

    def encode(
        self,
        prompts: Prompt | Iterable[Prompt],
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequests = None,
        pooling_task: str | None = None,
        **unsupported: Any,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Pool each prompt's hidden states as the model's task says, and return a tensor for each.

        With `pooling_task` "token_embed" or "token_classify", an embedder or a classifier gives a row a token.
        """
        check_keywords(unsupported, CALLS)
        engine = self.llm_engine

        def check(prompt: Prompt, params: PoolingParams) -> CheckedRequest:
            params = _truncating(params, truncate_prompt_tokens)
            return check_pooling(engine.inputs, engine.model, prompt, params, pooling_task)

        given = PoolingParams() if pooling_params is None else pooling_params
        batch = _as_prompts(prompts)
        if isinstance(given, PoolingParams):
            params = _truncating(given, truncate_prompt_tokens)
            checked = pooling_inputs(engine.inputs, engine.model, params, pooling_task).check_all(
                batch, params
            )
            requests = _check_each(batch, given, "pooling_params", lambda *_: next(checked))
        else:
            requests = _check_each(batch, given, "pooling_params", check)
        requests = self._with_adapters(requests, lora_request)
        return [pooled_output(result) for result in self._pool(requests, use_tqdm)]

    def embed(self, prompts: Prompt | Iterable[Prompt], **settings: Any) -> list[EmbeddingRequestOutput]:
        """A vector for each prompt. The settings are `encode`'s."""
        return [
            EmbeddingRequestOutput(**_as_lists(output, EmbeddingOutput))
            for output in self.encode(prompts, pooling_task="embed", **settings)
        ]

    def classify(
        self, prompts: Prompt | Iterable[Prompt], **settings: Any
    ) -> list[ClassificationRequestOutput]:
        """The probability of each class, for each prompt. The settings are `encode`'s."""
        return [
            ClassificationRequestOutput(**_as_lists(output, ClassificationOutput))
            for output in self.encode(prompts, pooling_task="classify", **settings)
        ]

    def reward(
        self, prompts: Prompt | Iterable[Prompt], **settings: Any
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """For each token, the values of the model's head, or else its hidden state. The settings are `encode`'s."""
        return self.encode(prompts, pooling_task="reward", **settings)

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        instruction: str | None = None,
        max_tokens_per_query: int | None = None,
        max_tokens_per_doc: int | None = None,
        chat_template: str | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequest | None = None,
        **unsupported: Any,
    ) -> list[ScoringRequestOutput]:
        """How well each document in `data_2` matches the one query in `data_1`, or its own of as many.

        A cross-encoder reads each pair and gives its one label's value. An embedder gives the cosine.
        """
        check_keywords(unsupported, CALLS)
        inputs = self.llm_engine.inputs
        scoring = Scoring(inputs, self.llm_engine.model, data_1, data_2)
        params = _truncating(
            PoolingParams() if pooling_params is None else pooling_params, truncate_prompt_tokens
        )
        settings = ScoreSettings(
            instruction=instruction,
            max_tokens_per_query=max_tokens_per_query,
            max_tokens_per_doc=max_tokens_per_doc,
        )
        template = None if chat_template is None else inputs.require_tokenizer().template_for(chat_template)
        requests = self._with_adapters(scoring.check(params, settings, template), lora_request)
        results = self._pool(requests, use_tqdm)
        return [_scoring_output(pair) for pair in scoring.scores(results)]

    def get_tokenizer(self) -> ScriptTokenizer:
        return require_tokenizer(self._tokenizer)

    def get_default_sampling_params(self) -> SamplingParams:
        """A fresh `SamplingParams` with the choices of the model's generation_config.json."""
        return self.llm_engine.inputs.default_params()

    def reset_prefix_cache(self, **unsupported: Any) -> bool:
        check_keywords(unsupported, CALLS)
        self.llm_engine.control("reset_prefix_cache")
        return True

    def graph_report(self) -> dict[str, Any]:
        """The graph mode and sizes in use, what was given up and why, and how many steps were replayed."""
        report: dict[str, Any] = self.llm_engine.control("graph_report")
        return report

    def close(self) -> None:
        """Free the weights, the KV cache and the workers. A call running in another thread fails."""
        self._finalize()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer(
        self,
        batch: Sequence[_Item],
        encode: Callable[[_Item, Truncation | None], EncodedPrompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        use_tqdm: bool | Callable[..., Any],
        lora_request: LoRARequests,
        priority: Sequence[int] | None,
    ) -> list[RequestOutput]:
        inputs = self.llm_engine.inputs
        inputs.require_task("generate")
        given = self.get_default_sampling_params() if sampling_params is None else sampling_params

        def check(item: _Item, params: SamplingParams) -> CheckedRequest:
            return inputs.check(encode(item, inputs.truncation(params)), params)

        requests = self._with_adapters(_check_each(batch, given, "sampling_params", check), lora_request)
        if priority is not None:
            requests = _with_priorities(requests, priority)
        if use_tqdm:
            outputs = self._run_with_progress(requests, use_tqdm if callable(use_tqdm) else tqdm)
        else:
            outputs = self.llm_engine.run(requests)
        for request, output, lora in zip(requests, outputs, _one_each(lora_request, requests), strict=True):
            output.lora_request = lora
            if plan := request.prompt.plan:
                for answer in output.outputs:
                    answer.message = as_message(AnswerParser(plan).feed(answer.text))
        return outputs

    def _with_adapters(self, requests: list[CheckedRequest], given: LoRARequests) -> list[CheckedRequest]:
        found: dict[
            object, Adapter | None
        ] = {}  # so that a batch holds one copy of each, however many it names

        def adapt(request: CheckedRequest, lora: LoRARequest | None) -> CheckedRequest:
            key = lora.lora_path if isinstance(lora, LoRARequest) else id(lora)
            if key not in found:
                found[key] = self.llm_engine.inputs.adapter_for(lora)
            return request.with_adapter(found[key])

        return requests if given is None else _check_each(requests, given, "lora_request", adapt)

    def _pool(
        self, requests: Sequence[CheckedRequest], use_tqdm: bool | Callable[..., Any]
    ) -> list[OutputAssembler]:
        if not use_tqdm:
            return self.llm_engine.complete(requests)
        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        with make_bar(total=len(requests), desc="Pooling", unit="prompt", dynamic_ncols=True) as bar:
            return self.llm_engine.complete(requests, lambda _: bar.update(1))

    def _run_with_progress(
        self, requests: Sequence[CheckedRequest], make_bar: Callable[..., Any]
    ) -> list[RequestOutput]:
        total = sum(request.params.n for request in requests)
        tokens = 0
        with make_bar(total=total, desc="Generating", unit="answer", dynamic_ncols=True, miniters=0) as bar:

            def advance(delta: CompletionOutput) -> None:
                nonlocal tokens
                tokens += len(delta.token_ids)
                bar.set_postfix_str(f"{tokens} tokens", refresh=False)
                bar.update(int(delta.finished()))

            return self.llm_engine.run(requests, advance)


def _one_each(given: Any, batch: Sequence[Any]) -> Sequence[Any]:
    return given if isinstance(given, list | tuple) else [given] * len(batch)


def _check_each(
    batch: Sequence[_Item], given: Any, field: str, check: Callable[[_Item, Any], CheckedRequest]
) -> list[CheckedRequest]:
    """`given` is the argument `field`: parameters for the whole batch, or a list with one each."""
    each = _one_each(given, batch)
    if len(each) != len(batch):
        raise RequestError(
            f"got {len(each)} {field} for {len(batch)} prompts; give one for all, or one each", field
        )
    requests = []
    for index, params in enumerate(each):
        try:
            requests.append(check(batch[index], params))
        except RequestError as error:
            where = f"request {index}: " if len(batch) > 1 else ""
            raise RequestError(f"{where}{error}", error.field) from None
    return requests


def _with_priorities(requests: Sequence[CheckedRequest], given: Any) -> list[CheckedRequest]:
    try:
        return [each.with_priority(own) for each, own in zip(requests, given, strict=True)]
    except (TypeError, ValueError):
        raise RequestError(
            f"priority must have an integer for each of the {len(requests)} prompts, got {brief(given)}",
            "priority",
        ) from None


def _truncating(params: Any, count: int | None) -> Any:
    """Anything but `PoolingParams` is left for the usual check to refuse."""
    applies = count is not None and isinstance(params, PoolingParams)
    return replace(params, truncate_prompt_tokens=count) if applies else params


def _scoring_output(pair: PairScore) -> ScoringRequestOutput:
    return ScoringRequestOutput(
        "_".join(part.request.request_id for part in pair.parts),
        ScoringOutput(pair.score),
        [token for part in pair.parts for token in part.request.prompt.token_ids],
        sum(part.num_cached_tokens or 0 for part in pair.parts),
        finished=True,
    )


def _as_lists(
    output: PoolingRequestOutput[PoolingOutput], kind: Callable[[list[float]], Any]
) -> dict[str, Any]:
    """The output's fields, with its tensor as a list inside `kind`."""
    return vars(output) | {"outputs": kind(output.outputs.data.tolist())}


def _as_prompts(given: Any) -> list[Any]:
    return _as_batch(given, is_part=lambda first: isinstance(first, numbers.Number))


def _as_batch(given: Any, is_part: Callable[[Any], bool]) -> list[Any]:
    """A list of requests. `is_part` tells from a list's first item that the whole list is one request."""
    if hasattr(given, "tolist"):
        given = given.tolist()
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return [given]
    items = list(given)
    return [items] if items and is_part(items[0]) else items
