"""The Python front door."""

import numbers
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, TypeVar

from tqdm import tqdm

from jumar.config.options import EngineOptions
from jumar.config.prompts import Prompt
from jumar.config.sampling import SamplingParams
from jumar.engine.inputs import CheckedRequest, Conversation, EncodedPrompt
from jumar.engine.offline import OfflineEngine
from jumar.errors import ConfigError, RequestError
from jumar.loading.tokenizer import Tokenizer
from jumar.outputs import CompletionOutput, RequestOutput
from jumar.parsers.answer import AnswerParser

_Item = TypeVar("_Item")


class LLM:
    """A model that answers prompts in batches.

    `model` is a folder or a hub id. The options are those of `jumar generate --help`, with underscores.
    Threads may share an LLM; their calls run one after another. Dropping the last reference closes it.
    """

    def __init__(self, model: str | PathLike[str], **options: Any) -> None:
        self._engine = OfflineEngine(EngineOptions.from_keywords({"model": model, **options}))
        self._finalize = weakref.finalize(self, self._engine.close)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: None = None,
    ) -> list[RequestOutput]:
        """Continue each prompt, and return the outputs in the prompts' order.

        A prompt is a string, a list of token ids, `{"prompt": ...}` or `{"prompt_token_ids": ...}`.
        `sampling_params` is one for all prompts or a list with one each; by default, the model's own.
        If any prompt is wrong, `RequestError` is raised and none is run.
        """
        _refuse_adapters(lora_request)
        batch = _as_batch(prompts, is_part=lambda first: isinstance(first, numbers.Number))
        return self._answer(batch, self._engine.inputs.encode, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        *,
        lora_request: None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them, written out by the chat template.

        Each answer's `text` is what the model wrote, and its `message` is what the server would give.
        """
        _refuse_adapters(lora_request)

        def encode(conversation: Conversation) -> EncodedPrompt:
            return self._engine.inputs.encode_chat(
                conversation,
                chat_template=chat_template,
                chat_template_kwargs=chat_template_kwargs,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                tool_choice=tool_choice,
                parallel_tool_calls=parallel_tool_calls,
            )

        batch = _as_batch(messages, is_part=lambda first: not isinstance(first, list | tuple))
        return self._answer(batch, encode, sampling_params, use_tqdm)

    def get_tokenizer(self) -> Tokenizer:
        if self._engine.tokenizer is None:
            raise ConfigError("there is no tokenizer, because skip_tokenizer_init is set")
        return self._engine.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """A fresh `SamplingParams` with the choices of the model's generation_config.json."""
        return self._engine.inputs.default_params()

    def reset_prefix_cache(self) -> bool:
        return self._engine.reset_prefix_cache()

    def graph_report(self) -> dict[str, Any]:
        """The graph mode and sizes in use, what was given up and why, and how many steps were replayed."""
        return self._engine.graph_report()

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
        encode: Callable[[_Item], EncodedPrompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        use_tqdm: bool | Callable[..., Any],
    ) -> list[RequestOutput]:
        requests = []
        for index, params in enumerate(self._params_for_each(len(batch), sampling_params)):
            try:
                requests.append(self._engine.inputs.check(encode(batch[index]), params))
            except RequestError as error:
                where = f"request {index}: " if len(batch) > 1 else ""
                raise RequestError(f"{where}{error}", error.field) from None
        if use_tqdm:
            outputs = self._run_with_progress(requests, use_tqdm if callable(use_tqdm) else tqdm)
        else:
            outputs = self._engine.run(requests)
        for request, output in zip(requests, outputs, strict=True):
            if plan := request.prompt.plan:
                for answer in output.outputs:
                    answer.message = AnswerParser(plan).message(answer.text)
        return outputs

    def _params_for_each(self, count: int, given: Any) -> Sequence[SamplingParams]:
        if not isinstance(given, list | tuple):
            return [self.get_default_sampling_params() if given is None else given] * count
        if len(given) != count:
            raise RequestError(
                f"got {len(given)} sampling_params for {count} prompts; give one for all, or one each",
                "sampling_params",
            )
        return given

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

            return self._engine.run(requests, advance)


def _refuse_adapters(lora_request: object) -> None:
    if lora_request is not None:
        raise RequestError("lora_request is not supported; merge the adapter into the model", "lora_request")


def _as_batch(given: Any, is_part: Callable[[Any], bool]) -> list[Any]:
    """A list of requests. `is_part` tells from a list's first item that the whole list is one request."""
    if hasattr(given, "tolist"):
        given = given.tolist()
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return [given]
    items = list(given)
    return [items] if items and is_part(items[0]) else items
