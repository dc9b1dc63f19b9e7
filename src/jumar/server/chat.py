"""The chat request that every protocol's reader makes, and its way to the engine."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jumar.config.structured import FIELD
from jumar.frontend.inputs import CheckedRequest, Conversation
from jumar.frontend.truncation import Truncation
from jumar.server.answers import AnswerSettings, make_requests
from jumar.server.served import ServedModel, fields_named


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """Messages, tools and `tool_choice` have the form that chat templates take, which is that of Chat Completions."""

    messages: Conversation
    template: Mapping[str, Any]
    """The keywords of `InputProcessor.render_chat`, with the tools."""
    tool_choice: Any
    parallel_tool_calls: bool
    split_thinking: bool = False
    """Whether thinking is set apart even without a reasoning parser."""
    add_special_tokens: bool
    mm_processor_kwargs: Any
    truncation: Truncation | None = None
    answer: AnswerSettings
    field_names: Mapping[str, str]
    """The client's name for each field that the engine names otherwise."""


def check_chat(served: ServedModel, chat: ChatRequest) -> CheckedRequest:
    """Writes the prompt and checks the settings. It is run by `PromptReaders`."""
    names = dict(chat.field_names)
    with fields_named(names):
        prompt = served.inputs.encode_chat(
            chat.messages,
            add_special_tokens=chat.add_special_tokens,
            tool_choice="auto" if chat.tool_choice is None else chat.tool_choice,
            parallel_tool_calls=chat.parallel_tool_calls,
            split_thinking=chat.split_thinking,
            mm_processor_kwargs=chat.mm_processor_kwargs,
            truncation=chat.truncation,
            **chat.template,
        )
        if prompt.plan and prompt.plan.tools and (prompt.plan.tools.forced or not chat.answer.constraint):
            names[FIELD] = "tools"
        default_max_tokens = served.engine.model.sampling_defaults.get("max_tokens")
        return make_requests(served, chat.answer, [prompt], default_max_tokens)[0]


def count_tokens(served: ServedModel, chat: ChatRequest) -> int:
    """The length of the prompt, whether or not it fits the context."""
    with fields_named(chat.field_names):
        text, images = served.inputs.render_chat(chat.messages, **chat.template)
        return len(served.tokenize(text, chat.add_special_tokens, images, chat.mm_processor_kwargs))
