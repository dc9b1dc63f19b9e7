"""Pooling requests. To the core, each is a prompt that samples no token."""

from collections.abc import Mapping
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
from jumar.frontend.truncation import Truncation
from jumar.outputs import PoolingOutput, PoolingRequestOutput

_TASKS = ("embed", "classify", "reward", *PER_TOKEN_TASKS, "encode")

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

    def check(
        self,
        prompt: Prompt | ChatText,
        params: PoolingParams,
        add_special_tokens: bool = True,
        lead: str | None = None,
    ) -> CheckedRequest:
        """`lead` goes before a text, in place of any of the checkpoint's named prompts."""
        if not isinstance(params, PoolingParams):
            raise RequestError(f"expected PoolingParams, got {brief(params)}", "pooling_params")
        params = params.clone()
        spec = self.pooling.spec(params, self._defaults, self._vocab_size)
        context = self._inputs.max_model_len
        asked = params.truncate_prompt_tokens
        truncation = Truncation.of(asked, params.truncation_side, context) if asked else None
        lead = self._lead(prompt, params.prompt_name) if lead is None else lead
        try:
            encoded = self._encode(prompt, add_special_tokens, truncation, lead)
        except PromptTooLongError:
            raise PromptTooLongError(
                f"the prompt is too long: the model's maximum context length is {context} tokens; shorten it, "
                "set truncate_prompt_tokens to -1, or raise max_model_len",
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

    def _lead(self, prompt: Any, name: str | None) -> str:
        """The named prompt, or the checkpoint's default. Token ids and conversations are taken as they are."""
        prompts = self.pooling.prompts
        is_text = isinstance(prompt, str) or (
            isinstance(prompt, Mapping) and prompt.get("prompt_token_ids") is None
        )
        if name is None:
            return prompts.get(self.pooling.default_prompt_name or "", "") if is_text else ""
        if name not in prompts:
            known = f"only {', '.join(prompts)}" if prompts else "none"
            raise RequestError(
                f"there is no prompt {brief(name)}: the checkpoint names {known}; write it into the text",
                "prompt_name",
            )
        if not is_text:
            raise RequestError("prompt_name needs a text, and not token ids or messages", "prompt_name")
        return prompts[name]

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
        return replace(prompt, token_ids=tokens[:end])


def check_pooling(
    inputs: InputProcessor, model: ModelConfig, prompt: Prompt, params: PoolingParams, task: str | None = None
) -> CheckedRequest:
    """One request of the Python API, where either the call or the parameters may name the task."""
    own = getattr(params, "task", None)
    if task and own and task != own:
        raise RequestError(
            f"the call is for the task {task}, but pooling_params asks for {brief(own)}", "task"
        )
    return PoolingInputs(inputs, model, own if task is None else task).check(prompt, params)


def pooled_output(result: OutputAssembler) -> PoolingRequestOutput[PoolingOutput]:
    """A finished request in the form of the Python API."""
    import torch

    request, data = result.request, PoolingOutput(torch.as_tensor(result.pooled))
    cached = result.num_cached_tokens or 0
    return PoolingRequestOutput(request.request_id, data, request.prompt.token_ids, cached, finished=True)
