"""An answer as the items and the events of a response."""

import itertools
import time
from bisect import bisect_left
from collections.abc import Iterator

from jumar.frontend.async_engine import AsyncGeneration
from jumar.frontend.inputs import CheckedRequest
from jumar.frontend.outputs import OutputAssembler
from jumar.frontend.parsers.events import CallStart, Reasoning, Text
from jumar.server.blocks import Block, BlockWriter
from jumar.server.bodies import Json
from jumar.server.errors import ApiError
from jumar.server.responses.history import History, item_id
from jumar.server.responses.reader import ResponsesBody
from jumar.server.responses.tools import Toolbox, custom_input
from jumar.server.served import ServedModel

# For each type of item: the prefix of its id, the name of its events, and the member that holds its text.
_FORMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class ResponseWriter(BlockWriter):
    id_prefix = "resp"

    def __init__(
        self,
        served: ServedModel,
        body: ResponsesBody,
        request: CheckedRequest,
        history: History,
        toolbox: Toolbox,
    ) -> None:
        super().__init__(request)
        self._tokenizer = served.inputs.require_tokenizer()
        self._history = history
        self._toolbox = toolbox
        self._output: list[Json] = []
        self._numbers = itertools.count()
        echoed = "instructions max_output_tokens parallel_tool_calls previous_response_id reasoning store"
        self._settings = {name: getattr(body, name) for name in echoed.split()} | {
            "object": "response",
            "created_at": int(time.time()),
            "model": served.answering_name(body.model),
            "metadata": body.metadata or {},
            "temperature": request.params.temperature,
            "top_p": request.params.top_p,
            "text": {"format": {"type": "text"}} | (body.text or {}),
            "tool_choice": body.tool_choice or "auto",
            "tools": toolbox.shown,
            "truncation": "disabled",
        }

    def opening(self) -> Iterator[bytes]:
        yield from self.send({"type": "response.created", "response": self._response("in_progress")})
        yield from self.heartbeat()

    def heartbeat(self) -> Iterator[bytes]:
        yield from self.send({"type": "response.in_progress", "response": self._response("in_progress")})

    def opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress", "")
        added = item | {"content": []} if "content" in item else item
        yield {"type": "response.output_item.added", "output_index": block.index, "item": added}
        if "content" in item:
            yield self._about(block, "content_part.added", part=item["content"][0])

    def extended(self, block: Block, text: str) -> Iterator[Json]:
        if self._kind(block) != "custom_tool_call":  # whose input is known only when its JSON is whole
            yield self._text_event(block, "delta", text)

    def closed(self, block: Block, is_complete: bool) -> Iterator[Json]:
        text = block.text
        if self._kind(block) == "custom_tool_call":
            yield self._text_event(block, "delta", text := custom_input(text))
        yield self._text_event(block, "done", text)
        self._output.append(item := self._item(block, "completed" if is_complete else "incomplete", text))
        if "content" in item:
            yield self._about(block, "content_part.done", part=item["content"][0])
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def result(self, assembler: OutputAssembler) -> Json:
        (answer,) = assembler.answers()
        prompt, output = len(assembler.request.prompt.token_ids), len(answer.token_ids)
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": assembler.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens(answer.token_ids)},
            "total_tokens": prompt + output,
        }
        if answer.finish_reason == "stop":
            response = self._response("completed", usage=usage, completed_at=int(time.time()))
        else:
            response = self._response(
                "incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"}
            )
        self._history.record(response)
        return response

    def ending(self, generation: AsyncGeneration) -> Iterator[bytes]:
        response = self.result(*generation.assemblers)
        return self.send({"type": f"response.{response['status']}", "response": response})

    def failure(self, error: ApiError) -> Iterator[bytes]:
        # The openai client raises what it finds under "error", and agents wait for the failed response.
        body = error.body()
        yield from self.send(body["error"] | body | {"type": "error"})
        code = "server_error" if error.status_code >= 500 else "invalid_prompt"
        response = self._response("failed", error={"code": code, "message": error.detail})
        yield from self.send({"type": "response.failed", "response": response})

    def send(self, content: Json) -> Iterator[bytes]:
        return super().send(content | {"sequence_number": next(self._numbers)})

    def _response(self, status: str, **outcome: object) -> Json:
        unknown = dict.fromkeys(("error", "incomplete_details", "usage"))
        return {
            "id": self.id,
            **self._settings,
            "status": status,
            "output": self._output,
            **unknown,
            **outcome,
        }

    def _kind(self, block: Block) -> str:
        if isinstance(block.start, CallStart):
            return "custom_tool_call" if self._toolbox.called(block.start.name).is_custom else "function_call"
        return "message" if isinstance(block.start, Text) else "reasoning"

    def _id(self, block: Block) -> str:
        return item_id(_FORMS[self._kind(block)][0], self.id, block.index)

    def _item(self, block: Block, status: str, text: str) -> Json:
        item: Json = {"id": self._id(block), "type": self._kind(block), "status": status}
        if isinstance(block.start, Reasoning):
            return item | {"summary": [], "content": [{"type": "reasoning_text", "text": text}]}
        if isinstance(block.start, Text):
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            return item | {"role": "assistant", "content": [part]}
        tool = self._toolbox.called(block.start.name)
        item |= {"call_id": block.start.id, "name": tool.name, _FORMS[item["type"]][2]: text}
        return item | {"namespace": tool.namespace} if tool.namespace else item

    def _text_event(self, block: Block, stage: str, text: str) -> Json:
        _, name, member = _FORMS[self._kind(block)]
        content = self._about(block, f"{name}.{stage}", **{"delta" if stage == "delta" else member: text})
        return content | {"logprobs": []} if isinstance(block.start, Text) else content

    def _about(self, block: Block, name: str, **members: object) -> Json:
        place = {} if isinstance(block.start, CallStart) else {"content_index": 0}
        return {
            "type": f"response.{name}",
            "item_id": self._id(block),
            "output_index": block.index,
            **place,
            **members,
        }

    def _reasoning_tokens(self, token_ids: list[int]) -> int:
        """The tokens up to the reasoning's last character."""
        thought = "".join(block.text for block in self.blocks if isinstance(block.start, Reasoning)).encode()
        if not thought:
            return 0
        spellings = {token: self._tokenizer.token_bytes(token) for token in set(token_ids)}
        pieces = [spellings[token] for token in token_ids]
        end = max(b"".join(pieces).find(thought), 0) + len(thought)
        return min(bisect_left(list(itertools.accumulate(map(len, pieces))), end) + 1, len(pieces))
