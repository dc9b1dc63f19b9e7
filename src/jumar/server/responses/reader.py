"""From the body of /v1/responses to a chat request."""

from typing import Annotated, Any

from pydantic import Field, SkipValidation

from jumar.config.server import ServerOptions
from jumar.errors import RequestError
from jumar.server.bodies import Json
from jumar.server.chat import ChatRequest
from jumar.server.fields import CHAT, RESPONSES
from jumar.server.reading import AgentBody, Limit, Node, Transcript, image_part, nodes, text_part, wrong_value
from jumar.server.responses.history import History
from jumar.server.responses.tools import HARMLESS_IN_TOOLS, Toolbox, custom_arguments, function_name

_ITEMS = (
    *("message", "reasoning", "function_call", "function_call_output"),
    *("custom_tool_call", "custom_tool_call_output", "additional_tools"),
)
_HARMLESS_IN_ITEMS = "id status phase role caller async name namespace encrypted_content parsed_arguments"
_HARMLESS_IN_PARTS = "annotations logprobs parsed detail"
# Open models have no such setting, so they are asked.
_VERBOSITY = {"low": "Keep your answers brief.", "medium": None, "high": "Answer in detail."}


class ResponsesBody(AgentBody):
    route = RESPONSES

    input: SkipValidation[str | list[dict[str, Any]] | None] = None
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Limit | None = None
    tool_choice: SkipValidation[str | dict[str, Any] | None] = None
    parallel_tool_calls: bool = True
    reasoning: dict[str, Any] | None = None
    text: dict[str, Any] | None = None
    include: Annotated[list[str], Field(fail_fast=True)] | None = None
    store: bool = True
    metadata: dict[str, Any] | None = None
    stream_options: dict[str, Any] | None = None
    """Harmless, since the usage is always sent."""


def read(
    body: ResponsesBody, options: ServerOptions, tenant: int, history: History, toolbox: Toolbox
) -> ChatRequest:
    """Fills the toolbox, and tells the history what to store."""
    if "message.output_text.logprobs" in (body.include or ()):
        raise RequestError(f"include cannot give logprobs here; use {CHAT}", "include")
    text, reasoning = Node(body.text or {}, "text"), Node(body.reasoning or {}, "reasoning")
    transcript = Transcript()
    verbosity = _VERBOSITY[text.choice("verbosity", *_VERBOSITY, default="medium")]
    if instructions := "\n\n".join(filter(None, (body.instructions, verbosity))):
        transcript.say("system", [text_part(instructions)])
    toolbox.add(nodes(body.tools, "tools", HARMLESS_IN_TOOLS))

    given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if not isinstance(given, list | None):
        raise wrong_value("input", "a string or a list", given)
    items = [history.resolved(item) for item in given or ()]
    for own, path in ((history.earlier_items(), "previous_response_id"), (items, "input")):
        for item in nodes(own, path, _HARMLESS_IN_ITEMS):
            _read_item(item, transcript, toolbox)
    if not (messages := transcript.messages()):
        raise RequestError("input must be a string, or a list with at least one message", "input")
    if body.store:
        history.keep(items)

    reasoning.choice("mode", "standard", default="standard")
    template = body.template_settings(options, reasoning_effort=reasoning.get("effort", str))
    answer = body.settings(tenant, "max_output_tokens", text.child("format"))
    # The reasoning is given in full, and the template decides which earlier turns keep theirs.
    reasoning.finish("summary generate_summary context")
    text.finish()
    return ChatRequest(
        messages=messages,
        template=template | {"tools": toolbox.functions or None},
        tool_choice=toolbox.choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        split_thinking=True,
        add_special_tokens=body.add_special_tokens,
        mm_processor_kwargs=body.mm_processor_kwargs,
        answer=answer,
        field_names={"prompt": "input", "messages": "input"},
    )


def _read_item(item: Node, transcript: Transcript, toolbox: Toolbox) -> None:
    match item.choice("type", *_ITEMS, default="message"):
        case "message":
            role = item.choice("role", "user", "assistant", "system", "developer")
            transcript.say(role, _parts(item, "content"))
        case "reasoning":
            content, summary = (
                [part.need("text", str) for part in item.children(name, "type")]
                for name in ("content", "summary")
            )
            transcript.think("\n".join(content or summary))
        case "function_call":
            transcript.call(item.need("call_id", str), function_name(item), item.need("arguments", str))
        case "custom_tool_call":
            arguments = custom_arguments(item.need("input", str))
            transcript.call(item.need("call_id", str), function_name(item), arguments)
        case "function_call_output" | "custom_tool_call_output":
            transcript.result(item.get("call_id", str), _parts(item, "output"))
        case "additional_tools":
            toolbox.add(item.children("tools", HARMLESS_IN_TOOLS))


def _parts(item: Node, name: str) -> list[Json]:
    if item.given.get(name) is None:
        raise item.refusal(f"needs {name}, which is a string or a list")
    return [_part(part) for part in item.children(name, _HARMLESS_IN_PARTS, "input_text")]


def _part(part: Node) -> Json:
    kind = part.choice("type", "input_text", "output_text", "text", "refusal", "input_image")
    if kind == "input_image":
        return image_part(part.need("image_url", str))
    return text_part(part.need("refusal" if kind == "refusal" else "text", str))
