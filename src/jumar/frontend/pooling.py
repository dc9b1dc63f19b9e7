"""Pooling requests. To the core, each is a prompt that samples no token."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jumar.config.declarations import brief
from jumar.config.model import ModelConfig
from jumar.config.pooling import PER_TOKEN_TASKS, PoolingParams, PoolingSpec
from jumar.config.prompts import Prompt
from jumar.config.sampling import SamplingParams
from jumar.errors import RequestError
from jumar.frontend.chat.tokenizer import ChatText
from jumar.frontend.inputs import CheckedRequest, EncodedPrompt, InputProcessor, PromptTooLongError
from jumar.frontend.outputs import OutputAssembler
from jumar.frontend.truncation import PROBE_CHARS_PER_TOKEN, Truncation
from jumar.outputs import PoolingOutput, PoolingRequestOutput

_TASKS = ("embed", "classify", "reward", *PER_TOKEN_TASKS, "encode")
_TEXTS_AT_ONCE = 256  # which bounds what is tokenized in vain before a refusal

_NO_ANSWER = SamplingParams(detokenize=False)
_NO_ANSWER.max_tokens = 0


class PoolingInputs:
    """Checks the requests of one call. `task` is what the caller asks for; None takes the model's own."""

    def __init__(self, inputs: InputProcessor, model: ModelConfig, task: str | None) -> None:
        if task is not None and task not in _TASKS:
            raise RequestError(
                f"the pooling task must be one of {', '.join(_TASKS)}, got {brief(task)}", "task"
            )
        any_task = ("embed", "classify", "reward")
        inputs.require_task(*(any_task if task in (None, "encode") else PER_TOKEN_TASKS.get(task, (task,))))
        assert model.pooling
        task = task or model.pooling.default_task
        self._inputs = inputs
        self._vocab_size = model.vocab_size
        self.pooling = model.pooling
        self._defaults = defaults = model.pooling.defaults
        if task in PER_TOKEN_TASKS and not defaults.per_token:
            self._defaults = replace(defaults, method="ALL")
        elif task == "embed" and defaults.per_token:
            raise RequestError(
                f"pooler_config asks for a value per token ({defaults.method}), so use encode or /pooling"
            )

    def check(self, prompt: Prompt, params: PoolingParams) -> CheckedRequest:
        return next(self.check_all([prompt], params))

    def check_all(
        self,
        prompts: Sequence[Any],
        params: PoolingParams,
        add_special_tokens: bool = True,
        lead: str | None = None,
    ) -> Iterator[CheckedRequest]:
        """Prompts that share their parameters, in much less time than each alone. A fault is raised in its turn.

        `lead` goes before each text, in place of any of the checkpoint's named prompts.
        """
        if not isinstance(params, PoolingParams):
            raise RequestError(f"expected PoolingParams, got {brief(params)}", "pooling_params")
        params = params.clone()
        spec = self.pooling.spec(params, self._defaults, self._vocab_size)
        context = self._inputs.max_model_len
        asked = params.truncate_prompt_tokens
        truncation = Truncation.of(asked, params.truncation_side, context) if asked else None
        limit = truncation.limit if truncation else context
        before = self._named_prompt(params.prompt_name) if lead is None else lead
        for first in range(0, len(prompts), _TEXTS_AT_ONCE):
            some = prompts[first : first + _TEXTS_AT_ONCE]
            ready = self._tokenize_together(some, before, add_special_tokens, limit)
            for prompt in some:
                own = before if _is_text(prompt) else ""
                if params.prompt_name and not _is_text(prompt):
                    raise RequestError(
                        "prompt_name needs a text, and not token ids or messages", "prompt_name"
                    )
                if isinstance(prompt, str) and prompt in ready:
                    prompt = {"prompt": prompt, "prompt_token_ids": ready[prompt]}
                yield self._check(prompt, spec, add_special_tokens, truncation, own)

    def _tokenize_together(
        self, prompts: Sequence[Any], lead: str, add_special_tokens: bool, limit: int
    ) -> dict[str, list[int]]:
        """The tokens of the plain texts that fit. Those that need cutting or a refusal are left to go one by one."""
        longest = PROBE_CHARS_PER_TOKEN * limit
        texts = [text for text in prompts if isinstance(text, str) and 0 < len(text) <= longest]
        if len(texts) < 2 or self.pooling.template_variables is not None:
            return {}
        try:
            encoded = self._inputs.require_tokenizer().encode_all(
                [lead + t for t in texts], add_special_tokens
            )
        except RequestError:
            return {}
        return {text: tokens for text, tokens in zip(texts, encoded, strict=True) if len(tokens) <= limit}

    def _check(
        self,
        prompt: Any,
        spec: PoolingSpec,
        add_special_tokens: bool,
        truncation: Truncation | None,
        lead: str,
    ) -> CheckedRequest:
        try:
            encoded = self._encode(prompt, add_special_tokens, truncation, lead)
        except PromptTooLongError:
            raise PromptTooLongError(
                f"the prompt is too long: the model's maximum context length is {self._inputs.max_model_len} "
                "tokens; shorten it, set truncate_prompt_tokens to -1, or raise max_model_len",
                "prompt",
            ) from None
        if lead and not (self.pooling.includes_prompt or spec.per_token):
            first = min(self._lead_tokens(lead, add_special_tokens), len(encoded.token_ids) - 1)
            spec = replace(spec, first_position=first)
        return CheckedRequest(self._without_padding(encoded, spec), _NO_ANSWER, pooling=spec)

    def values(self, request: CheckedRequest) -> int:
        """How many numbers the result will hold."""
        spec, tokens = request.pooling, request.prompt.token_ids
        assert spec
        width = len(spec.columns) if spec.columns else spec.dimensions or self.pooling.out_features
        if not spec.per_token:
            return width
        return width * (len(tokens) if spec.step_tag_id is None else tokens.count(spec.step_tag_id))

    def _named_prompt(self, name: str | None) -> str:
        """Without a name, the checkpoint's default, if it has one."""
        prompts = self.pooling.prompts
        if name is not None and name not in prompts:
            known = f"only {', '.join(prompts)}" if prompts else "none"
            raise RequestError(
                f"there is no prompt {brief(name)}: the checkpoint names {known}; write it into the text",
                "prompt_name",
            )
        return prompts.get(name or self.pooling.default_prompt_name or "", "")

    def _lead_tokens(self, lead: str, add_special_tokens: bool) -> int:
        """Counted as sentence-transformers does: with the special tokens before it, and none after it."""
        tokens = self._inputs.tokenize_unchecked(lead, add_special_tokens)
        return len(tokens) - bool(tokens and tokens[-1] in self._inputs.require_tokenizer().special_ids)

    def _encode(
        self, prompt: Any, add_special_tokens: bool, truncation: Truncation | None, lead: str
    ) -> EncodedPrompt:
        if isinstance(prompt, ChatText):
            return self._inputs.encode(self._encode_text(prompt, add_special_tokens, truncation, None))
        given = dict(prompt) if isinstance(prompt, Mapping) else {}
        if not given:
            given["prompt" if isinstance(prompt, str) else "prompt_token_ids"] = prompt
        text, token_ids = given.get("prompt"), given.get("prompt_token_ids")
        if token_ids is None and isinstance(text, str):
            token_ids = self._encode_text(
                text, add_special_tokens, truncation, self.pooling.template_variables, lead
            )
        checkable: Any = given | {"prompt_token_ids": token_ids}
        return self._inputs.encode(checkable, truncation)

    def _encode_text(
        self,
        text: str | ChatText,
        add_special_tokens: bool,
        truncation: Truncation | None,
        variables: dict[str, Any] | None,
        lead: str = "",
    ) -> list[int]:
        """With template `variables`, the text becomes a user's message, and the template adds special tokens."""
        special = add_special_tokens and variables is None

        def written(content: str | ChatText) -> str | ChatText:
            if not content or isinstance(content, ChatText):
                return content
            if variables is None:
                return lead + content
            messages = [{"role": "system", "content": lead}] if lead else []
            return self._inputs.render_chat(
                [*messages, {"role": "user", "content": content}],
                chat_template_kwargs=variables,
                add_generation_prompt=False,
            )[0]

        if truncation is None or not text:
            return self._inputs.tokenize(written(text), special)
        tokenize = self._inputs.tokenize_unchecked
        return truncation.of_text(lambda content: tokenize(written(content), special), text)[0]

    def _without_padding(self, prompt: EncodedPrompt, spec: PoolingSpec) -> EncodedPrompt:
        tokens, end = prompt.token_ids, len(prompt.token_ids)
        while spec.method == "LAST" and end > 1 and tokens[end - 1] == self.pooling.pad_token_id:
            end -= 1
        return prompt if end == len(tokens) else replace(prompt, token_ids=tokens[:end])


def _is_text(prompt: Any) -> bool:
    """Token ids and conversations are taken as they are, with no named prompt before them."""
    return isinstance(prompt, str) or (isinstance(prompt, Mapping) and prompt.get("prompt_token_ids") is None)


def check_pooling(
    inputs: InputProcessor, model: ModelConfig, prompt: Prompt, params: PoolingParams, task: str | None = None
) -> CheckedRequest:
    """One request of the Python API."""
    return pooling_inputs(inputs, model, params, task).check(prompt, params)


def pooling_inputs(
    inputs: InputProcessor, model: ModelConfig, params: Any, task: str | None
) -> PoolingInputs:
    """For the Python API, where either the call or the parameters may name the task."""
    own = getattr(params, "task", None)
    if task and own and task != own:
        raise RequestError(
            f"the call is for the task {task}, but pooling_params asks for {brief(own)}", "task"
        )
    return PoolingInputs(inputs, model, own if task is None else task)


def pooled_output(result: OutputAssembler) -> PoolingRequestOutput[PoolingOutput]:
    """A finished request in the form of the Python API."""
    import torch

    request, data = result.request, PoolingOutput(torch.as_tensor(result.pooled))
    cached = result.num_cached_tokens or 0
    return PoolingRequestOutput(request.request_id, data, request.prompt.token_ids, cached, finished=True)
