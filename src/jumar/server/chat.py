"""POST /v1/chat/completions"""

import asyncio
import time
from collections.abc import Sequence

from fastapi import APIRouter, Response

from jumar.engine.assembly import OutputAssembler
from jumar.engine.inputs import CheckedRequest
from jumar.errors import RequestError
from jumar.loading.messages import check_messages
from jumar.loading.tokenizer import Tokenizer
from jumar.outputs import CompletionOutput, RequestOutput
from jumar.server.answers import AnswerResponse, Writer
from jumar.server.bodies import StrictRoute
from jumar.server.encoding import Json
from jumar.server.logprobs import LogprobWriter, prompt_logprobs
from jumar.server.schemas import ChatBody
from jumar.server.served import Served, ServedModel, fields_named

_ROLE = "assistant"

router = APIRouter(route_class=StrictRoute)


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatBody, served: Served) -> Response:
    """Answer a conversation, written out by the chat template."""
    arrived = time.monotonic()
    served.check_generation(body, prompts=1)
    requests = await asyncio.to_thread(_make_requests, served, body)
    return AnswerResponse(served, body, requests, _ChatWriter(body, served.engine.tokenizer), arrived)


def _make_requests(served: ServedModel, body: ChatBody) -> list[CheckedRequest]:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    with fields_named({"prompt": "messages", "logprobs": "top_logprobs", "max_tokens": limit}):
        prompt = served.inputs.encode_text(served.render_chat(body.messages, body), body.add_special_tokens)
        return served.make_requests(
            body,
            [prompt],
            getattr(body, limit),
            served.engine.model.sampling_defaults.get("max_tokens"),
            logprobs=body.top_logprobs if body.logprobs else None,
            prompt_logprobs=body.prompt_logprobs,
        )


def _unfinished_text(body: ChatBody) -> str:
    """What `echo` repeats: the last message, if it is the assistant's own."""
    (last,) = check_messages(body.messages[-1:])
    content = last["content"] if last["role"] == _ROLE else ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


class _ChatWriter(Writer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, tokenizer: Tokenizer | None) -> None:
        self._body = body
        self._logprobs = LogprobWriter(tokenizer, body.top_logprobs, body.return_tokens_as_token_ids)
        self._echo = _unfinished_text(body) if body.echo else ""
        self._started: set[int] = set()

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        (output,) = outputs
        choices = [
            self._choice(answer, message={"role": _ROLE, "content": self._echo + answer.text})
            for answer in output.outputs
        ]
        whole: Json = {"choices": choices}
        tokens, count = output.prompt_token_ids, self._body.prompt_logprobs
        if count is not None:
            whole["prompt_logprobs"] = prompt_logprobs(tokens, output.prompt_logprobs or (), count)
        if self._body.return_token_ids:
            whole["prompt_token_ids"] = tokens
        return whole

    def chunks(self, index: int, delta: CompletionOutput, assembler: OutputAssembler) -> list[Json]:
        chunk = {"choices": [self._choice(delta, delta={"content": delta.text})]}
        if index in self._started:
            return [chunk]
        self._started.add(index)
        role = {"role": _ROLE, "content": self._echo}
        opening: Json = {
            "choices": [{"index": index, "delta": role, "logprobs": None, "finish_reason": None}]
        }
        if self._body.return_token_ids:
            opening["prompt_token_ids"] = assembler.request.prompt.token_ids
        return [opening, chunk]

    def _choice(self, answer: CompletionOutput, /, **content: Json) -> Json:
        choice: Json = {
            "index": answer.index,
            **content,
            "logprobs": None,
            "finish_reason": answer.finish_reason,
            "stop_reason": answer.stop_reason,
        }
        if answer.logprobs is not None:
            choice["logprobs"] = self._logprobs.for_chat(answer.token_ids, answer.logprobs)
        if self._body.return_token_ids:
            choice["token_ids"] = answer.token_ids
        return choice
