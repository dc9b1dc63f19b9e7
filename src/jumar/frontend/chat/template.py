"""Writes a conversation out through its chat template.

The prompt is the one that transformers writes, unless that would leave out part of the conversation.
"""

import time
import uuid
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from jumar.errors import RequestError
from jumar.frontend.chat.call_formats import PLAIN_LIST, CallFormat
from jumar.frontend.chat.messages import Chat, Json, plain_copy
from jumar.frontend.chat.probes import Traced, learn
from jumar.frontend.chat.reshape import Takes, reshape

RENDER_SECONDS = 30.0
"""Of processor time for one conversation. Some published templates are quadratic in its length."""

_CALLS = Takes.CALLS | Takes.RESULTS
_SYSTEM = Takes.SYSTEM | Takes.DEVELOPER
# What to do without, least first, where a template that passed a probe fails a conversation all the same.
_FALLBACKS = (
    Takes(0),
    Takes.TEXT_BESIDE_CALLS,
    Takes.LATE_SYSTEM | Takes.LATER_DEVELOPER,
    _SYSTEM,
    _CALLS,
    Takes.TOOLS,
    _SYSTEM | _CALLS,
    ~(Takes.USUAL_VARIABLES | Takes.STRINGS | Takes.NO_TOOLS | Takes.USER_PARTS | Takes.REASONING_FIELD),
)
# Templates have no one name for their switch.
_NO_THINKING = {"enable_thinking": False, "thinking": False, "thinking_budget": 0}


def with_thinking_switches(variables: Mapping[str, Any]) -> dict[str, Any]:
    """The template's variables, with what `reasoning_effort` means to a template that does not read it."""
    effort = variables.get("reasoning_effort")
    if effort is None or variables.keys() & _NO_THINKING.keys():
        return dict(variables)
    return {**(_NO_THINKING if effort == "none" else {"enable_thinking": True}), **variables}


class _TemplateFailure(RequestError):
    """A template has raised, perhaps only on this form of the conversation."""


class ChatTemplate:
    """`source` is one Jinja template, or several by name, of which `default` and `tool_use` are used."""

    def __init__(self, source: str | dict[str, str], special_tokens: dict[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens
        self._takes: dict[bool, Takes] = {}
        """What the template accepts, by whether the request has tools."""

    def write(self, chat: Chat, variables: Mapping[str, Any], call_format: CallFormat = PLAIN_LIST) -> str:
        """The prompt's text. `call_format` is for templates without tools."""
        return self._in_time(chat, partial(self._write, chat, variables, call_format))

    def write_unchanged(self, chat: Chat, variables: Mapping[str, Any]) -> str:
        """The same for messages that are no conversation, and so are neither reshaped nor traced."""
        return self._in_time(chat, partial(self._render, self._select(False), variables, vars(chat)))

    def _in_time(self, chat: Chat, write: Callable[[], str]) -> str:
        from jumar.frontend.chat.sandbox import OutOfTime, deadline

        deadline.set(time.thread_time() + RENDER_SECONDS)
        try:
            return write()
        except OutOfTime:
            raise RequestError(
                f"The chat template takes more than {RENDER_SECONDS:g} s to write these "
                f"{len(chat.messages)} messages. Send fewer, or use another template.",
                "messages",
            ) from None

    def _write(self, chat: Chat, variables: Mapping[str, Any], call_format: CallFormat) -> str:
        variables = {"add_generation_prompt": True, **plain_copy(variables, "chat_template_kwargs")}
        if variables.pop("continue_final_message", False):
            return self._write_unfinished(chat, variables, call_format)
        prompt = self._write_whole(chat, variables, call_format)
        is_off = variables.get("reasoning_effort") == "none" and not variables.get("enable_thinking")
        if is_off and variables["add_generation_prompt"] and prompt.rstrip().endswith("<think>"):
            return f"{prompt.rstrip()}\n\n</think>\n\n"  # The template has no switch.
        return prompt

    def _write_unfinished(self, chat: Chat, variables: dict[str, Any], call_format: CallFormat) -> str:
        """Renders with a marker after the last message's text, and cuts there."""
        if variables["add_generation_prompt"]:
            raise RequestError(
                "continue_final_message extends the last message and add_generation_prompt starts a new "
                "one. Set add_generation_prompt to false.",
                "continue_final_message",
            )
        marker = str(uuid.uuid4().int)
        *earlier, last = chat.messages
        content = last["content"]
        if isinstance(content, str):
            content = f"{content}{marker} "
        else:
            content = [*content[:-1], content[-1] | {"text": f"{content[-1]['text']}{marker} "}]
        marked = replace(chat, messages=[*earlier, last | {"content": content}])
        prompt, found, rest = self._write_whole(marked, variables, call_format).rpartition(marker)
        if not found:
            raise RequestError(
                "The chat template leaves out the last message, so it cannot be continued.",
                "continue_final_message",
            )
        # A template that trimmed the marker's space would have trimmed the message's own.
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _write_whole(self, chat: Chat, variables: dict[str, Any], call_format: CallFormat) -> str:
        """Reshapes no more than it takes for a traced copy of the conversation to come out whole."""
        source = self._select(has_tools=chat.tools is not None)
        if "messages" not in source:  # It is written from its variables alone.
            return self._render(source, variables, vars(chat))
        render = partial(self._render, source, variables)
        traced, lost, error = Traced(chat), None, None
        for takes, probe in self._forms(source, traced.chat, call_format):
            try:
                if not (lost := traced.lost(render(probe))):
                    return render(reshape(chat, takes, call_format))
            except _TemplateFailure as failure:
                lost, error = None, failure
        if lost:
            message = f"The chat template leaves out {lost}. Remove it, or use another template."
            raise RequestError(message, lost.partition("[")[0])

        def failure_on(index: int) -> _TemplateFailure | None:
            try:
                render(reshape(replace(chat, messages=chat.messages[: index + 1]), takes, call_format))
            except _TemplateFailure as failure:
                return failure
            return None

        failing = bisect_left(range(len(chat.messages) - 1), True, key=lambda index: bool(failure_on(index)))
        error = failure_on(failing) or error  # The traced copy's error would quote tracers.
        raise RequestError(f"The chat template fails on messages[{failing}]: {error}", "messages")

    def _forms(self, source: str, chat: Chat, call_format: CallFormat) -> Iterator[tuple[Takes, Json]]:
        """The different forms that the conversation can take, from the best to the plainest."""
        with_tools = chat.tools is not None
        if with_tools not in self._takes:
            render = partial(self._render, source, {"add_generation_prompt": True})
            self._takes[with_tools] = learn(
                lambda probe, takes: render(reshape(probe, takes, PLAIN_LIST)), with_tools
            )
        tried: list[Json] = []
        for given_up in _FALLBACKS:
            takes = self._takes[with_tools] & ~given_up
            if (form := reshape(chat, takes, call_format)) not in tried:
                tried.append(form)
                yield takes, form

    def _select(self, has_tools: bool) -> str:
        if isinstance(self.source, str):
            return self.source
        name = "tool_use" if has_tools and "tool_use" in self.source else "default"
        if name not in self.source:
            raise RequestError(
                f"The model has the chat templates {sorted(self.source)}, but no default. "
                "Pass the text of one as chat_template.",
                "chat_template",
            )
        return self.source[name]

    def _render(self, source: str, variables: Mapping[str, Any], chat: Json) -> str:
        from jinja2 import TemplateSyntaxError

        from jumar.frontend.chat.sandbox import OutOfTime, compile_template

        try:
            return compile_template(source).render(
                {**self._special_tokens, **chat, **variables, "messages": chat["messages"]}
            )
        except OutOfTime:
            raise
        except TemplateSyntaxError as error:
            raise RequestError(
                f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}",
                "chat_template",
            ) from error
        except Exception as error:  # A template is a program, and can fail in any way.
            raise _TemplateFailure(str(error), "messages") from error
