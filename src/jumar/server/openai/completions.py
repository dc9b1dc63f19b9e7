"""POST /v1/completions"""

import asyncio
import time
from collections.abc import Sequence
from itertools import chain
from typing import Any

from fastapi import APIRouter, Response

from jumar.errors import RequestError
from jumar.frontend.detokenizer import Detokenizer
from jumar.frontend.inputs import CheckedRequest, EncodedPrompt
from jumar.frontend.outputs import ChoiceDelta, OutputAssembler
from jumar.server.answers import AnswerResponse, AnswerSettings, make_requests
from jumar.server.auth import Tenant
from jumar.server.bodies import Json, StrictRoute
from jumar.server.openai.choices import ChoicesWriter
from jumar.server.openai.logprobs import AnswerOffsets, LogprobWriter, prompt_logprobs, prompt_offsets
from jumar.server.openai.schemas import CompletionBody
from jumar.server.served import Served, ServedModel

_DEFAULT_MAX_TOKENS = 16

router = APIRouter(route_class=StrictRoute)


@router.post("/v1/completions")
async def create_completion(body: CompletionBody, served: Served, tenant: Tenant) -> Response:
    """Continue one prompt or several, each given as text or as token ids."""
    arrived = time.monotonic()
    prompts = _as_list(body.prompt)
    body.check_early(served, len(prompts))
    settings, requests = await asyncio.to_thread(_read_prompts, served, body, prompts, tenant)
    return AnswerResponse(served, settings, requests, _CompletionWriter(served, body), arrived)


def _as_list(prompt: Any) -> list[Any]:
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if is_batch else [prompt]


def _read_prompts(
    served: ServedModel, body: CompletionBody, prompts: list[Any], tenant: int
) -> tuple[AnswerSettings, list[CheckedRequest]]:
    truncation = body.truncation(served, _DEFAULT_MAX_TOKENS)

    def encode(prompt: Any) -> EncodedPrompt:
        if isinstance(prompt, str):
            return served.inputs.encode_text(prompt, body.add_special_tokens, truncation=truncation)
        if not isinstance(prompt, list):
            raise RequestError("prompt must be a string, a list of token ids, or a list of either", "prompt")
        return served.inputs.encode(prompt, truncation)

    scored = body.prompt_logprobs
    # The engine runs a prompt without answering it only in order to score it.
    if body.echo and (body.logprobs is not None or getattr(body, body.limit_field()) == 0):
        scored = max(scored or 0, body.logprobs or 0)
    encoded = [encode(prompt) for prompt in prompts]
    settings = body.answer_settings(
        tenant, body.limit_field(), logprobs=body.logprobs, prompt_logprobs=scored
    )
    return settings, make_requests(served, settings, encoded, _DEFAULT_MAX_TOKENS)


class _CompletionWriter(ChoicesWriter):
    """Writes completions. A whole choice is a stream of one delta, so the two forms cannot disagree."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, served: ServedModel, body: CompletionBody) -> None:
        super().__init__(served, body)
        self._body = body
        self._logprobs = LogprobWriter(self._tokenizer, body.logprobs or 0, body.return_tokens_as_token_ids)
        self._started: dict[int, AnswerOffsets] = {}

    def choices(self, assemblers: Sequence[OutputAssembler]) -> Json:
        answers = ((answer, assembler) for assembler in assemblers for answer in assembler.answers())
        return {"choices": (self._choice(index, *answer) for index, answer in enumerate(answers))}

    def chunks(self, index: int, delta: ChoiceDelta, assembler: OutputAssembler) -> list[Json]:
        return [{"choices": [self._choice(index, delta, assembler)]}]

    def _choice(self, index: int, delta: ChoiceDelta, assembler: OutputAssembler) -> Json:
        """What concerns the prompt comes with a choice's first delta."""
        body, tokenizer, prompt = self._body, self._tokenizer, assembler.request.prompt
        tokens, is_first = prompt.token_ids, index not in self._started
        echo = self._text_of(prompt) if body.echo and is_first else ""
        if is_first:
            detokenizer = Detokenizer(tokenizer, tokens, body.skip_special_tokens) if tokenizer else None
            self._started[index] = AnswerOffsets(detokenizer, len(echo))
        choice: Json = {
            "index": index,
            "text": echo + delta.text,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if delta.scores is not None:
            arrays, offsets, unscored = [delta.scores], self._started[index].of(delta.token_ids), []
            if body.echo and is_first:
                arrays, unscored = [assembler.prompt_scores, delta.scores], tokens[:1]
                offsets = chain(prompt_offsets(tokenizer, tokens, echo), offsets)
            choice["logprobs"] = self._logprobs.for_completion(arrays, offsets, unscored)
        if body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        if is_first and (count := body.prompt_logprobs) is not None:
            choice["prompt_logprobs"] = prompt_logprobs(tokenizer, assembler.prompt_scores, count)
        if is_first and body.return_token_ids:
            choice["prompt_token_ids"] = tokens
        return choice

    def _text_of(self, prompt: EncodedPrompt) -> str:
        if prompt.text is None and self._tokenizer:
            return self._tokenizer.decode(prompt.token_ids, skip_special_tokens=False)
        return prompt.text or ""
