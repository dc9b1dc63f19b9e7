"""POST /v1/chat/completions"""

import time
from collections.abc import Sequence

from fastapi import APIRouter, Response

from jumar.errors import RequestError
from jumar.frontend.chat.messages import message_text
from jumar.frontend.inputs import CheckedRequest, EncodedPrompt
from jumar.frontend.outputs import ChoiceDelta, OutputAssembler
from jumar.frontend.parsers.answer import AnswerParser
from jumar.frontend.parsers.events import MessageDeltas, as_message
from jumar.server.answers import AnswerResponse
from jumar.server.auth import Tenant
from jumar.server.bodies import Json, StrictRoute
from jumar.server.chat import ChatRequest, check_chat
from jumar.server.openai.choices import ChoicesWriter
from jumar.server.openai.logprobs import LogprobWriter, prompt_logprobs
from jumar.server.openai.schemas import ChatBody
from jumar.server.served import Served, ServedModel

_ROLE = "assistant"

router = APIRouter(route_class=StrictRoute)


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatBody, served: Served, tenant: Tenant) -> Response:
    """Answer a conversation, written out by the chat template."""
    arrived = time.monotonic()
    body.check_early(served)

    def read() -> tuple[ChatRequest, CheckedRequest]:
        chat = _chat_request(served, body, tenant)
        return chat, check_chat(served, chat)

    chat, checked = await served.readers.run(body.messages, read)
    return AnswerResponse(served, chat.answer, [checked], _ChatWriter(served, body, checked.prompt), arrived)


def _chat_request(served: ServedModel, body: ChatBody, tenant: int) -> ChatRequest:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    logprobs = body.top_logprobs if body.logprobs else None
    return ChatRequest(
        messages=body.messages,
        template=body.template_settings(served.options),
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        add_special_tokens=body.add_special_tokens,
        mm_processor_kwargs=body.mm_processor_kwargs,
        truncation=body.truncation(served, default_max_tokens=1),
        answer=body.answer_settings(
            tenant, body.limit_field(), logprobs=logprobs, prompt_logprobs=body.prompt_logprobs
        ),
        field_names={"prompt": "messages", "logprobs": "top_logprobs"},
    )


def _unfinished_text(body: ChatBody) -> str:
    """What `echo` repeats: the last message, if it is the assistant's own."""
    last = body.messages[-1]
    return message_text(last) if last["role"] == _ROLE else ""


class _ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, served: ServedModel, body: ChatBody, prompt: EncodedPrompt) -> None:
        super().__init__(served, body)
        assert prompt.plan
        self._plan = prompt.plan
        self._prompt_text = {"prompt_text": prompt.text} if body.return_prompt_text else {}
        self._body = body
        self._echo = _unfinished_text(body) if body.echo else ""
        self._parsers: list[tuple[AnswerParser, MessageDeltas]] = []
        """One for each choice whose stream has begun."""

    def choices(self, assemblers: Sequence[OutputAssembler]) -> Json:
        (assembler,) = assemblers
        whole: Json = {"choices": map(self._whole_choice, assembler.answers()), **self._prompt_text}
        if (count := self._body.prompt_logprobs) is not None:
            whole["prompt_logprobs"] = prompt_logprobs(self._tokenizer, assembler.prompt_scores, count)
        if self._body.return_token_ids:
            whole["prompt_token_ids"] = assembler.request.prompt.token_ids
        return whole

    def chunks(self, index: int, delta: ChoiceDelta, assembler: OutputAssembler) -> list[Json]:
        chunks = []
        # The openai client files choices in the order in which they first appear.
        while len(self._parsers) <= index:
            chunks.append(_bare_chunk(len(self._parsers), {"role": _ROLE, "content": self._echo}))
            if not self._parsers:
                chunks[-1] |= self._prompt_text
            if self._body.return_token_ids:
                chunks[-1]["prompt_token_ids"] = assembler.request.prompt.token_ids
            self._parsers.append((self._parser(), MessageDeltas()))
        parser, deltas = self._parsers[index]
        fields = deltas.of(parser.feed(delta.text, delta.finished()))
        if not self._plan.parses:
            fields.setdefault("content", "")
        if delta.finished() and "tool_calls" in fields:
            # It would not report the end of a call that begins in the last chunk.
            chunks.append(_bare_chunk(index, fields))
            fields = {}
        return [*chunks, {"choices": [self._choice(delta, parser, delta=fields)]}]

    def _parser(self) -> AnswerParser:
        return AnswerParser(self._plan, self._body.include_reasoning)

    def _whole_choice(self, answer: ChoiceDelta) -> Json:
        parser = self._parser()
        message = as_message(parser.feed(answer.text))
        if self._echo:
            message["content"] = self._echo + (message["content"] or "")
        return self._choice(answer, parser, message=message)

    def _choice(self, answer: ChoiceDelta, parser: AnswerParser, /, **content: Json) -> Json:
        choice: Json = {
            "index": answer.index,
            **content,
            "logprobs": None,
            "finish_reason": parser.finish_reason(answer.finish_reason),
            "stop_reason": answer.stop_reason,
        }
        if answer.scores is not None:
            writer = LogprobWriter(
                self._tokenizer, self._body.top_logprobs, self._body.return_tokens_as_token_ids
            )
            choice["logprobs"] = writer.for_chat(answer.scores)
        if self._body.return_token_ids:
            choice["token_ids"] = answer.token_ids
        return choice


def _bare_chunk(index: int, delta: Json) -> Json:
    return {"choices": [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}]}
