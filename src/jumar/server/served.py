"""The model as the routes see it: its names, its engine, and the checks between a body and a request."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

from fastapi import Depends, Request

from jumar.config.declarations import brief
from jumar.config.sampling import SamplingParams
from jumar.config.server import ServerOptions
from jumar.config.structured import FIELD
from jumar.errors import RequestError
from jumar.frontend.async_engine import EngineClient
from jumar.frontend.chat.control_tokens import ChatText
from jumar.frontend.chat.template import with_thinking_switches
from jumar.frontend.inputs import CheckedRequest
from jumar.frontend.prompts import EncodedPrompt, PromptTooLongError
from jumar.server.errors import ApiError
from jumar.server.images import ImageReaders
from jumar.server.metrics import Metrics
from jumar.server.schemas import Body, GenerationBody, TemplateFields

MAX_TOKEN_SETTINGS = 2**18
"""Entries of each list of tokens or words in one request. Each prompt counts, since each gets a copy."""
MAX_CONSTRAINT_COPIES = 2**24
"""The same for the characters of a constraint."""


class ServedModel:
    def __init__(self, engine: EngineClient, options: ServerOptions) -> None:
        self.engine = engine
        self.inputs = engine.inputs
        self.options = options
        self.names = list(dict.fromkeys(options.served_model_name or [engine.options.model]))
        self._on_trial = 0  # choices whose grammar is being checked
        self.readers = ImageReaders(engine.image_bytes)
        self.created = int(time.time())
        self.metrics = engine.observer = Metrics(engine, self.names[0])
        self.inputs.default_params()  # a broken generation_config.json stops the start, not each request

    def check_name(self, body: Body) -> None:
        if body.model and body.model not in self.names:
            message = (
                f"The model {brief(body.model)} does not exist; this server has {', '.join(self.names)}."
            )
            raise ApiError(404, message, "model", "model_not_found")

    def check_generation(self, body: GenerationBody, prompts: int) -> None:
        """Whatever can be refused before any text is tokenized."""
        self.check_name(body)
        self.inputs.require_task("generate")
        options = self.options
        if body.n > options.max_n:
            raise RequestError(f"n must be at most {options.max_n} (--max-n), got {brief(body.n)}", "n")
        if prompts * body.n > options.max_num_queued_reqs:
            raise RequestError(
                f"the request has {prompts} prompts with n = {body.n}, but the queue holds only "
                f"{options.max_num_queued_reqs} answers (--max-num-queued-reqs); split it",
                "prompt" if prompts > 1 else "n",
            )
        for field in ("logit_bias", "stop_token_ids", "allowed_token_ids", "bad_words"):
            entries = getattr(body, field)
            if isinstance(entries, dict | list) and prompts * len(entries) > MAX_TOKEN_SETTINGS:
                raise RequestError(
                    f"{field} may have {MAX_TOKEN_SETTINGS} entries, counted once for each prompt", field
                )
        if body.stream_options and not body.stream:
            raise RequestError("stream_options needs stream to be true", "stream_options")
        if body.stream and body.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        self.check_room(prompts * body.n)

    def check_room(self, choices: int) -> None:
        self.engine.check_alive()
        limit = self.options.max_num_queued_reqs
        if self.engine.unfinished + self._on_trial + choices > limit:
            message = f"The queue is full: it holds {limit} answers (--max-num-queued-reqs). Try again soon."
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})

    def render_chat(self, messages: Any, fields: TemplateFields) -> tuple[ChatText, list[Any]]:
        return self.inputs.render_chat(messages, **self.template_settings(fields))

    def template_settings(self, fields: TemplateFields) -> dict[str, Any]:
        if fields.chat_template is not None and not self.options.trust_request_chat_template:
            # The sandbox keeps a template from the system, but not from looping for ever.
            raise RequestError(
                "a request may bring a chat_template only under --trust-request-chat-template",
                "chat_template",
            )
        named = {name: getattr(fields, name) for name in ("documents", "reasoning_effort", "enable_thinking")}
        asked = {name: value for name, value in named.items() if value is not None}
        return {
            "chat_template": fields.chat_template,
            "chat_template_kwargs": {
                **(self.options.default_chat_template_kwargs or {}),
                **with_thinking_switches(asked | (fields.chat_template_kwargs or {})),
            },
            "add_generation_prompt": fields.add_generation_prompt,
            "continue_final_message": fields.continue_final_message,
            "tools": fields.tools,
        }

    def make_requests(
        self,
        body: GenerationBody,
        prompts: Sequence[EncodedPrompt],
        tenant: int,
        default_max_tokens: int | None,
        **scoring: int | None,
    ) -> list[CheckedRequest]:
        """The lengths that the client gave must fit in the context. A default is cut to fit."""
        keywords = {**self.engine.model.sampling_defaults, **body.sampling_keywords(), **scoring}
        longest = max(len(prompt.token_ids) for prompt in prompts)
        limit = body.limit_field()
        if (max_tokens := getattr(body, limit)) is not None:
            keywords["max_tokens"] = max_tokens
            self._check_fit(longest, limit, max_tokens)
        elif default_max_tokens is None:
            keywords["max_tokens"] = None
        else:
            keywords["max_tokens"] = max(default_max_tokens, body.min_tokens)
        self._check_fit(longest, "min_tokens", body.min_tokens)
        with fields_named({"max_tokens": limit}):
            params = SamplingParams(**keywords, structured_outputs=body.constraint())
        field = body.constraint_field() or FIELD
        if len(prompts) > 1 and len(prompts) * len(repr(params.structured_outputs)) > MAX_CONSTRAINT_COPIES:
            raise RequestError(
                f"{field} may have {MAX_CONSTRAINT_COPIES} characters, counted once for each prompt", field
            )
        with fields_named({FIELD: field}):
            return [self.inputs.check(body.salted(prompt, tenant), params, wait=False) for prompt in prompts]

    async def settle_constraints(self, body: GenerationBody, requests: Sequence[CheckedRequest]) -> None:
        """Wait for the verdict on a grammar without holding a thread, which other requests may need."""
        choices = len(requests) * body.n
        for constraint in filter(None, (request.constraint for request in requests)):
            if constraint.verdict and not constraint.verdict.done():
                self.check_room(choices)
                self._on_trial += choices
                try:
                    await asyncio.shield(asyncio.wrap_future(constraint.verdict))
                finally:
                    self._on_trial -= choices
            with fields_named({FIELD: body.constraint_field() or "tools"}):
                constraint.settled()

    def _check_fit(self, prompt_tokens: int, field: str, count: int) -> None:
        context = self.inputs.max_model_len
        if prompt_tokens + count > context:
            raise PromptTooLongError(
                f"{field} is {brief(count)}, but the model's maximum context length is {context} tokens "
                f"and the prompt takes {prompt_tokens}; ask for fewer, or shorten the prompt",
                field,
            )


@contextmanager
def fields_named(names: Mapping[str, str]) -> Iterator[None]:
    """Blames a field under the name that the client used, where the engine knows it by another."""
    try:
        yield
    except RequestError as error:
        error.field = names.get(error.field or "", error.field)
        raise


async def _served_model(request: Request) -> ServedModel:
    return request.app.state.served


Served = Annotated[ServedModel, Depends(_served_model)]
