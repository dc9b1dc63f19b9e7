"""POST /v1/completions"""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Response

from jumar.errors import RequestError
from jumar.frontend.detokenizer import Detokenizer
from jumar.frontend.inputs import CheckedRequest, EncodedPrompt
from jumar.frontend.outputs import OutputAssembler
from jumar.outputs import CompletionOutput, RequestOutput
from jumar.server.auth import Tenant
from jumar.server.bodies import Json, StrictRoute
from jumar.server.openai.answers import AnswerResponse, Writer, check_generation, make_requests
from jumar.server.openai.logprobs import AnswerOffsets, LogprobWriter, Table, prompt_logprobs, prompt_offsets
from jumar.server.openai.schemas import CompletionBody
from jumar.server.served import Served, ServedModel
from jumar.tokenizer import Tokenizer

_DEFAULT_MAX_TOKENS = 16

router = APIRouter(route_class=StrictRoute)


@router.post("/v1/completions")
async def create_completion(body: CompletionBody, served: Served, tenant: Tenant) -> Response:
    """Continue one prompt or several, each given as text or as token ids."""
    arrived = time.monotonic()
    prompts = _as_list(body.prompt)
    check_generation(served, body, len(prompts))
    requests = await asyncio.to_thread(_read_prompts, served, body, prompts, tenant)
    return AnswerResponse(served, body, requests, _CompletionWriter(body, served.engine.tokenizer), arrived)


def _as_list(prompt: Any) -> list[Any]:
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if is_batch else [prompt]


def _read_prompts(
    served: ServedModel, body: CompletionBody, prompts: list[Any], tenant: int
) -> list[CheckedRequest]:
    def encode(prompt: Any) -> EncodedPrompt:
        if isinstance(prompt, str):
            return served.inputs.encode_text(prompt, body.add_special_tokens)
        if not isinstance(prompt, list):
            raise RequestError("prompt must be a string, a list of token ids, or a list of either", "prompt")
        return served.inputs.encode(prompt)

    scored = body.prompt_logprobs
    # The engine runs a prompt without answering it only in order to score it.
    if body.echo and (body.logprobs is not None or getattr(body, body.limit_field()) == 0):
        scored = max(scored or 0, body.logprobs or 0)
    encoded = [encode(prompt) for prompt in prompts]
    return make_requests(
        served, body, encoded, tenant, _DEFAULT_MAX_TOKENS, logprobs=body.logprobs, prompt_logprobs=scored
    )


class _CompletionWriter(Writer):
    """Writes completions. A whole choice is a stream of one delta, so the two forms cannot disagree."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, tokenizer: Tokenizer | None) -> None:
        self._body = body
        self._tokenizer = tokenizer
        self._logprobs = LogprobWriter(tokenizer, body.logprobs or 0, body.return_tokens_as_token_ids)
        self._started: dict[int, AnswerOffsets] = {}

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        answers = [(answer, output) for output in outputs for answer in output.outputs]
        choices = []
        for index, (answer, output) in enumerate(answers):
            prompt = EncodedPrompt(output.prompt, output.prompt_token_ids)
            choices.append(self._first(index, answer, prompt, output.prompt_logprobs or ()))
        return {"choices": choices}

    def chunks(self, index: int, delta: CompletionOutput, assembler: OutputAssembler) -> list[Json]:
        if index in self._started:
            return [{"choices": [self._next(index, delta)]}]
        return [
            {
                "choices": [
                    self._first(index, delta, assembler.request.prompt, assembler.prompt_logprobs or ())
                ]
            }
        ]

    def _first(
        self, index: int, delta: CompletionOutput, prompt: EncodedPrompt, tables: Sequence[Table | None]
    ) -> Json:
        body, tokenizer, tokens = self._body, self._tokenizer, prompt.token_ids
        echo = self._text_of(prompt) if body.echo else ""
        detokenizer = Detokenizer(tokenizer, tokens, body.skip_special_tokens) if tokenizer else None
        self._started[index] = AnswerOffsets(detokenizer, len(echo))
        choice = self._next(index, delta)
        choice["text"] = echo + choice["text"]
        if body.echo and body.logprobs is not None:
            echoed = self._logprobs.for_completion(tokens, tables, prompt_offsets(tokenizer, tokens, echo))
            choice["logprobs"] = {name: echoed[name] + column for name, column in choice["logprobs"].items()}
        if body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = prompt_logprobs(tokens, tables, body.prompt_logprobs)
        if body.return_token_ids:
            choice["prompt_token_ids"] = tokens
        return choice

    def _next(self, index: int, delta: CompletionOutput) -> Json:
        choice: Json = {
            "index": index,
            "text": delta.text,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if delta.logprobs is not None:
            offsets = self._started[index].of(delta.token_ids)
            choice["logprobs"] = self._logprobs.for_completion(delta.token_ids, delta.logprobs, offsets)
        if self._body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _text_of(self, prompt: EncodedPrompt) -> str:
        if prompt.text is None and self._tokenizer:
            return self._tokenizer.decode(prompt.token_ids, skip_special_tokens=False)
        return prompt.text or ""
