"""POST /v1/chat/completions"""

import time
from collections.abc import Sequence
from functools import partial

from fastapi import APIRouter, Response

from jumar.errors import RequestError
from jumar.frontend.chat.messages import message_text
from jumar.frontend.inputs import CheckedRequest, EncodedPrompt
from jumar.frontend.outputs import ChoiceDelta, OutputAssembler
from jumar.frontend.parsers.answer import AnswerParser
from jumar.frontend.parsers.events import MessageDeltas, as_message
from jumar.server.auth import Tenant
from jumar.server.bodies import Json, StrictRoute
from jumar.server.openai.answers import AnswerResponse, Writer, check_generation, make_requests
from jumar.server.openai.logprobs import LogprobWriter, prompt_logprobs
from jumar.server.openai.schemas import ChatBody
from jumar.server.served import Served, ServedModel, fields_named
from jumar.tokenizer import Tokenizer

_ROLE = "assistant"

router = APIRouter(route_class=StrictRoute)


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatBody, served: Served, tenant: Tenant) -> Response:
    """Answer a conversation, written out by the chat template."""
    arrived = time.monotonic()
    check_generation(served, body, prompts=1)
    requests = await served.readers.run(body.messages, partial(_read_messages, served, body, tenant))
    writer = _ChatWriter(body, requests[0].prompt, served.engine.tokenizer)
    return AnswerResponse(served, body, requests, writer, arrived)


def _read_messages(served: ServedModel, body: ChatBody, tenant: int) -> list[CheckedRequest]:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    may_call = isinstance(body.tools, list) and body.tools and body.tool_choice in (None, "auto")
    if may_call and not served.options.enable_auto_tool_choice:
        raise RequestError(
            'tool_choice "auto", the default with tools, needs a server started with --enable-auto-tool-choice '
            'and --tool-call-parser; here it can be "none", "required" or a function',
            "tool_choice",
        )
    names = {"prompt": "messages", "logprobs": "top_logprobs"}
    with fields_named(names):
        prompt = served.inputs.encode_chat(
            body.messages,
            add_special_tokens=body.add_special_tokens,
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            mm_processor_kwargs=body.mm_processor_kwargs,
            truncation=body.truncation(served, default_max_tokens=1),
            **body.template_settings(served.options),
        )
        if prompt.plan and prompt.plan.tools and (prompt.plan.tools.forced or not body.constraint_field()):
            names["structured_outputs"] = "tools"
        return make_requests(
            served,
            body,
            [prompt],
            tenant,
            served.engine.model.sampling_defaults.get("max_tokens"),
            logprobs=body.top_logprobs if body.logprobs else None,
            prompt_logprobs=body.prompt_logprobs,
        )


def _unfinished_text(body: ChatBody) -> str:
    """What `echo` repeats: the last message, if it is the assistant's own."""
    last = body.messages[-1]
    return message_text(last) if last["role"] == _ROLE else ""


class _ChatWriter(Writer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, prompt: EncodedPrompt, tokenizer: Tokenizer | None) -> None:
        assert prompt.plan
        self._plan = prompt.plan
        self._prompt_text = {"prompt_text": prompt.text} if body.return_prompt_text else {}
        self._body = body
        self._tokenizer = tokenizer
        self._echo = _unfinished_text(body) if body.echo else ""
        self._parsers: list[tuple[AnswerParser, MessageDeltas]] = []
        """One for each choice whose stream has begun."""

    def whole(self, assemblers: Sequence[OutputAssembler]) -> Json:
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
