"""An answer as the blocks and the events of a message."""

import json
from collections.abc import Iterator, Sequence

from jumar.frontend.async_engine import AsyncGeneration, Delta
from jumar.frontend.inputs import CheckedRequest
from jumar.frontend.outputs import ChoiceDelta, OutputAssembler
from jumar.frontend.parsers.events import CallStart, Reasoning, Text
from jumar.server.anthropic.errors import error_body
from jumar.server.anthropic.reader import MessagesBody
from jumar.server.anthropic.signatures import signature
from jumar.server.blocks import Block, BlockWriter
from jumar.server.bodies import Json, encode
from jumar.server.errors import ApiError
from jumar.server.served import ServedModel


class MessageWriter(BlockWriter):
    id_prefix = "msg"

    def __init__(self, served: ServedModel, body: MessagesBody, request: CheckedRequest) -> None:
        super().__init__(request)
        self._model = served.answering_name(body.model)
        self._room = served.inputs.max_model_len - len(request.prompt.token_ids)
        self._max_tokens = body.max_tokens
        self._omits_thinking = body.omits_thinking
        self._content: list[Json] = []
        self._has_started = False

    def events(self, batch: Sequence[Delta], generation: AsyncGeneration) -> Iterator[bytes]:
        if not self._has_started:  # The usage needs the cache hits, which come with the first token.
            self._has_started = True
            yield from self.send({"type": "message_start", "message": self._message(*generation.assemblers)})
        yield from super().events(batch, generation)

    def heartbeat(self) -> Iterator[bytes]:
        return self.send({"type": "ping"})

    def opened(self, block: Block) -> Iterator[Json]:
        content: Json
        match block.start:
            case Reasoning():
                content = {"type": "thinking", "thinking": "", "signature": ""}
            case Text():
                content = {"type": "text", "text": ""}
            case CallStart(name, id_):
                content = {"type": "tool_use", "id": id_, "name": name, "input": {}}
        self._content.append(content)
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def extended(self, block: Block, text: str) -> Iterator[Json]:
        if isinstance(block.start, Text):
            yield _delta(block, "text_delta", text=text)
        elif isinstance(block.start, Reasoning) and not self._omits_thinking:
            yield _delta(block, "thinking_delta", thinking=text)

    def closed(self, block: Block, is_complete: bool) -> Iterator[Json]:
        content = self._content[-1]
        match block.start:
            case Reasoning():
                shown, omitted = ("", block.text) if self._omits_thinking else (block.text, "")
                content |= {"thinking": shown, "signature": signature(omitted)}
                yield _delta(block, "signature_delta", signature=content["signature"])
            case Text():
                content["text"] = block.text
            case CallStart():  # Clients raise on invalid JSON, so the arguments wait until they are checked.
                content["input"] = _input(block.text)
                yield _delta(block, "input_json_delta", partial_json=encode(content["input"]).decode())
        yield {"type": "content_block_stop", "index": block.index}

    def result(self, assembler: OutputAssembler) -> Json:
        (answer,) = assembler.answers()
        message: Json = self._message(assembler) | {"content": self._content} | self._stop(answer)
        message["usage"]["output_tokens"] = len(answer.token_ids)
        return message

    def ending(self, generation: AsyncGeneration) -> Iterator[bytes]:
        message = self.result(*generation.assemblers)
        stop = {name: message[name] for name in ("stop_reason", "stop_sequence")}
        yield from self.send({"type": "message_delta", "delta": stop, "usage": message["usage"]})
        yield from self.send({"type": "message_stop"})

    def failure(self, error: ApiError) -> Iterator[bytes]:
        return self.send(error_body(error))

    def _message(self, assembler: OutputAssembler) -> Json:
        """The message before its first token."""
        cached = assembler.num_cached_tokens or 0
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "input_tokens": len(assembler.request.prompt.token_ids) - cached,
                "cache_read_input_tokens": cached,
                "cache_creation_input_tokens": 0,
                "output_tokens": 0,
            },
        }

    def _stop(self, answer: ChoiceDelta) -> Json:
        if answer.finish_reason != "stop":
            is_full = len(answer.token_ids) == self._room != self._max_tokens
            return {"stop_reason": "model_context_window_exceeded" if is_full else "max_tokens"}
        if isinstance(answer.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": answer.stop_reason}
        has_calls = any(isinstance(block.start, CallStart) for block in self.blocks)
        return {"stop_reason": "tool_use" if has_calls else "end_turn"}


def _delta(block: Block, kind: str, **members: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, **members}}


def _input(arguments: str) -> Json:
    """An object, whatever the model wrote. A tool must not run on a guess at broken arguments."""
    try:
        parsed = json.loads(arguments, strict=False)
        json.dumps(parsed, allow_nan=False, ensure_ascii=False).encode()  # NaN and lone surrogates fail
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {"INVALID_JSON": arguments}
