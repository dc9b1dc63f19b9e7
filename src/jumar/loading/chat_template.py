"""From chat messages to the text of a prompt, with the results of transformers' apply_chat_template."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from jumar.errors import ModelError, RequestError
from jumar.loading.files import read_json, read_text
from jumar.loading.hub import ModelSource
from jumar.loading.messages import Message, check_messages, plain_copy

_NAMED_TEMPLATES_FOLDER = "additional_chat_templates"


class ChatTemplate:
    """`source` is one Jinja template, or several by name, of which `default` and `tool_use` are used."""

    def __init__(self, source: str | dict[str, str], special_tokens: dict[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens
        self._content_forms: dict[str, tuple[bool, bool]] = {}

    def render(
        self,
        /,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> str:
        """`kwargs` become variables of the template, such as Qwen3's `enable_thinking`."""
        if add_generation_prompt and continue_final_message:
            raise RequestError(
                "continue_final_message extends the last message and add_generation_prompt starts a new "
                "one. Set add_generation_prompt to false.",
                "continue_final_message",
            )
        conversation = check_messages(messages)
        tools = plain_copy(tools, "tools")
        if tools is not None and not (isinstance(tools, list) and all(isinstance(t, dict) for t in tools)):
            raise RequestError("tools must be a list of objects.", "tools")
        variables = plain_copy(kwargs, "chat_template_kwargs")
        variables.update(tools=tools, add_generation_prompt=add_generation_prompt)

        source = self._select(has_tools=tools is not None)
        self._adapt_content(source, conversation)
        if continue_final_message:
            return self._render_unfinished(source, conversation, variables)
        return self._render(source, conversation, variables)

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

    def _render(self, source: str, messages: list[Message], variables: dict[str, Any]) -> str:
        from jinja2 import TemplateSyntaxError

        from jumar.loading.sandbox import compile_template

        context = {
            "tools": None,
            "documents": None,
            **self._special_tokens,
            **variables,
            "messages": messages,
        }
        try:
            return compile_template(source).render(context)
        except TemplateSyntaxError as error:
            raise RequestError(
                f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}",
                "chat_template",
            ) from error
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RequestError(f"The chat template failed on these messages: {error}", "messages") from error

    def _render_unfinished(self, source: str, messages: list[Message], variables: dict[str, Any]) -> str:
        """Renders with a marker after the last message's text, and cuts there."""
        marker = str(uuid.uuid4().int)
        last = messages[-1]
        holder, key = (
            (last["content"][-1], "text") if isinstance(last["content"], list) else (last, "content")
        )
        holder[key] += f"{marker} "
        prompt, found, rest = self._render(source, messages, variables).rpartition(marker)
        if not found:
            raise RequestError(
                "The chat template leaves out the last message, so it cannot be continued.",
                "continue_final_message",
            )
        # A template that trimmed the marker's space would have trimmed the message's own.
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _adapt_content(self, source: str, messages: list[Message]) -> None:
        """Joins text parts or wraps strings, if the template understands only the other form."""
        if source not in self._content_forms:
            self._content_forms[source] = self._probe_content_forms(source)
        takes_strings, takes_parts = self._content_forms[source]
        for message in messages:
            content = message["content"]
            if isinstance(content, list) and not (takes_parts and content):
                content = "\n".join(part["text"] for part in content)
            if isinstance(content, str) and takes_parts and not takes_strings:
                content = [{"type": "text", "text": content}]
            message["content"] = content

    def _probe_content_forms(self, source: str) -> tuple[bool, bool]:
        """Whether a user's text comes out intact when given as a string, and as a list of parts."""
        text = str(uuid.uuid4().int)

        def comes_out(content: Any) -> bool:
            try:
                prompt = self._render(source, [{"role": "user", "content": content}], {})
            except RequestError:
                return False
            # A template that expects a string prints the list itself, keys and all.
            return text in prompt and f"'text': '{text}" not in prompt and f'"text": "{text}' not in prompt

        return comes_out(text), comes_out([{"type": "text", "text": text}])


def load_chat_template(
    source: ModelSource, tokenizer_config: dict[str, Any], special_tokens: dict[str, str]
) -> ChatTemplate | None:
    """Prefers .jinja files, then tokenizer_config.json's entry, then chat_template.json."""
    paths = {
        name.removesuffix(".jinja"): source.file(f"{_NAMED_TEMPLATES_FOLDER}/{name}")
        for name in source.filenames(_NAMED_TEMPLATES_FOLDER)
        if name.endswith(".jinja") and not name.startswith(".")
    }
    paths["default"] = source.file("chat_template.jinja") or paths.get("default")
    templates = {name: read_text(path) for name, path in paths.items() if path}
    # chat_template.json is the image processor's. Beside it, the tokenizer's may be one for text alone.
    if not (templates or {"chat_template.json", "preprocessor_config.json"} <= set(source.filenames())):
        templates = _templates_in(tokenizer_config, f"tokenizer_config.json of {source.name}")
    if not templates and (path := source.file("chat_template.json")):
        templates = _templates_in(read_json(path), str(path))
    if not templates:
        return None
    return ChatTemplate(templates["default"] if list(templates) == ["default"] else templates, special_tokens)


def _templates_in(settings: dict[str, Any], origin: str) -> dict[str, str]:
    entry = settings.get("chat_template") or {}
    if isinstance(entry, str):
        return {"default": entry}
    if isinstance(entry, list) and all(isinstance(item, dict) for item in entry):
        entry = {str(item.get("name")): item.get("template") for item in entry}
    if not isinstance(entry, dict) or not all(isinstance(template, str) for template in entry.values()):
        raise ModelError(f"chat_template in {origin} must be a string, or a list of names and templates.")
    return entry
