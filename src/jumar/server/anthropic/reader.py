"""From the body of /v1/messages to a chat request."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import SkipValidation

from jumar.config.server import ServerOptions
from jumar.errors import RequestError
from jumar.server.anthropic.signatures import omitted_thinking
from jumar.server.bodies import Json
from jumar.server.chat import ChatRequest
from jumar.server.fields import COUNT_TOKENS, MESSAGES, log_hosted_tool
from jumar.server.reading import (
    AgentBody,
    Limit,
    Node,
    Transcript,
    function_tool,
    image_part,
    named_tool,
    nodes,
    text_part,
)

_MATERIAL = ("text", "image", "document", "search_result")
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_BLOCKS = {
    "system": ("text", *_TOOL_CHANGES),
    "user": (*_MATERIAL, "tool_result", *_TOOL_CHANGES),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}
_HARMLESS_IN_BLOCKS = "citations parsed_output caller toolset_name status transformations"
# Every tool is shown at once, so that the prompt's beginning stays the same, and is called directly.
_HARMLESS_IN_TOOLS = "defer_loading allowed_callers eager_input_streaming"
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# One agent puts this first, and varies it with each request, which would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class MessagesBody(AgentBody):
    route = MESSAGES

    messages: SkipValidation[list[dict[str, Any]]]
    system: SkipValidation[str | list[dict[str, Any]] | None] = None
    max_tokens: Limit | None = None
    tool_choice: dict[str, Any] | None = None
    thinking: dict[str, Any] | None = None
    output_config: dict[str, Any] | None = None
    output_format: dict[str, Any] | None = None
    """The older place of `output_config.format`."""

    @property
    def omits_thinking(self) -> bool:
        return (self.thinking or {}).get("display") == "omitted"


class CountTokensBody(MessagesBody):
    route = COUNT_TOKENS


def read(body: MessagesBody, options: ServerOptions, tenant: int) -> ChatRequest:
    transcript, tools = Transcript(), _Tools(nodes(body.tools, "tools", _HARMLESS_IN_TOOLS))
    _read_blocks("system", nodes(body.system, "system", _HARMLESS_IN_BLOCKS, "text"), transcript, tools)
    for message in nodes(body.messages, "messages"):
        role = message.choice("role", *_BLOCKS)
        if message.given.get("content") is None:
            raise message.refusal("needs content, which is a string or a list")
        _read_blocks(role, message.children("content", _HARMLESS_IN_BLOCKS, "text"), transcript, tools)
    if not (messages := transcript.messages()) or not body.messages:
        raise RequestError("messages must hold at least one message with content", "messages")

    config = Node(body.output_config or {}, "output_config")
    if config.get("task_budget", dict):
        raise config.refusal("cannot have a task_budget; use max_tokens")
    template = body.template_settings(options, **_thinking(body.thinking, config.get("effort", str)))
    form = config.child("format") or (
        Node(body.output_format, "output_format") if body.output_format else None
    )
    config.finish()
    last = messages[-1]
    if last["role"] == "assistant" and last["content"] and not last["tool_calls"]:  # a prefilled answer
        template |= {"add_generation_prompt": False, "continue_final_message": True}

    choice = Node(body.tool_choice or {"type": "auto"}, "tool_choice")
    kind = choice.choice("type", *_CHOICES, "tool")
    chat = ChatRequest(
        messages=messages,
        template=template | {"tools": tools.offered() or None},
        tool_choice=_CHOICES.get(kind) or named_tool(choice.need("name", str)),
        parallel_tool_calls=not choice.get("disable_parallel_tool_use", bool),
        split_thinking=True,
        add_special_tokens=body.add_special_tokens,
        mm_processor_kwargs=body.mm_processor_kwargs,
        answer=body.settings(tenant, "max_tokens", form),
        field_names={"prompt": "messages", "stop": "stop_sequences"},
    )
    choice.finish()
    return chat


def _thinking(given: Json | None, effort: str | None) -> Json:
    """The template's variables. Without a word from the client, the model does as it would by default."""
    if given is None:
        return {"reasoning_effort": effort}
    thinking = Node(given, "thinking")
    kind = thinking.choice("type", "enabled", "adaptive", "between_tools", "disabled")
    budget = thinking.get("budget_tokens", int)
    thinking.finish("display")
    if kind == "disabled":
        return {"reasoning_effort": "none"}
    return {"reasoning_effort": effort, "enable_thinking": True, "thinking": True, "thinking_budget": budget}


class _Tools:
    """The request's tools, as the conversation adds and removes them."""

    def __init__(self, entries: Iterable[Node]) -> None:
        self._listed = [tool for entry in entries if (tool := _tool(entry))]
        self._added: dict[str, Json] = {}
        self._removed: set[str] = set()

    def change(self, block: Node) -> None:
        tool = block.need_child("tool")
        if tool.choice("type", "tool_reference", "tool_definition") == "tool_reference":
            name = tool.need("name", str)
        elif defined := _tool(tool.need_child("definition")):
            self._added[name := defined["function"]["name"]] = defined
        else:
            return
        if block.given["type"] == "tool_removal":
            self._removed.add(name)
        else:
            self._removed.discard(name)

    def offered(self) -> list[Json]:
        kept = [tool for tool in self._listed if tool["function"]["name"] not in self._added]
        return [
            tool for tool in (*kept, *self._added.values()) if tool["function"]["name"] not in self._removed
        ]


def _tool(entry: Node) -> Json | None:
    if (kind := entry.get("type", str) or "custom") == "function":
        raise entry.refusal('has OpenAI\'s form; here a tool is {"name": ..., "input_schema": {...}}')
    if kind != "custom":
        log_hosted_tool(MESSAGES, kind)
        entry.skip()
        return None
    description = entry.get("description", str)
    if examples := entry.get("input_examples", list):
        description = f"{description or ''}\n\nExamples of input: {json.dumps(examples, ensure_ascii=False)}"
    name, schema = entry.need("name", str), entry.need("input_schema", dict)
    return function_tool(name, description, schema, entry.get("strict", bool))


def _read_blocks(role: str, blocks: Iterable[Node], transcript: Transcript, tools: _Tools) -> None:
    """One message. Its tool results go before its text, since templates want them right after the calls."""
    parts: list[Json] = []
    for block in blocks:
        match block.choice("type", *_BLOCKS[role]):
            case "thinking":
                signed = block.get("signature", str) or ""
                transcript.think(block.get("thinking", str) or omitted_thinking(signed))
            case "redacted_thinking":  # which only the model that wrote it can read
                block.skip()
            case "tool_use":
                transcript.call(block.need("id", str), block.need("name", str), block.need("input", dict))
            case "tool_result":
                failure = [text_part("Error:")] if block.get("is_error", bool) else []
                result = _contents(block, *_MATERIAL, "tool_reference")
                transcript.result(block.need("tool_use_id", str), [*failure, *result])
            case "tool_addition" | "tool_removal":
                tools.change(block)
            case "text" if role != "user":
                text = block.need("text", str)
                if text := _BILLING_LINE.sub("", text) if role == "system" else text:
                    parts.append(text_part(text))
            case _:
                parts += _material(block)
    if parts:
        transcript.say(role, parts)


def _contents(holder: Node, *kinds: str) -> Iterator[Json]:
    for block in holder.children("content", _HARMLESS_IN_BLOCKS, "text"):
        block.choice("type", *kinds)
        yield from _material(block)


def _material(block: Node) -> list[Json]:
    """The parts of something that the model is given to read."""
    kind = block.given["type"]
    if kind == "text":
        return [text_part(block.need("text", str))]
    if kind == "tool_reference":
        return [text_part(f"The tool {block.need('tool_name', str)} is available.")]
    if kind == "image":
        source = block.need_child("source")
        if source.choice("type", "base64", "url") == "url":
            return [image_part(source.need("url", str))]
        return [image_part(f"data:{source.need('media_type', str)};base64,{source.need('data', str)}")]
    if (citations := block.child("citations")) and citations.get("enabled", bool):
        raise citations.refusal("cannot be enabled; ask for quotations in the prompt")
    labels = ("title", "source" if kind == "search_result" else "context")
    heading = [text_part(text) for name in labels if (text := block.get(name, str))]
    if kind == "search_result":
        return [*heading, *_contents(block, "text")]
    source = block.need_child("source")
    if source.choice("type", "text", "content") == "text":
        return [*heading, text_part(source.need("data", str))]
    return [*heading, *_contents(source, "text", "image")]
