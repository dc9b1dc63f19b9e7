"""The bodies of requests, with OpenAI's fields and vLLM's. Null always stands for the default.

A field that is declared here is applied; `fields.py` decides what becomes of any other.
A field under `SkipValidation` is checked by the code that reads it, which stops at the first fault and names
it. pydantic would collect one error for each item of a huge list, times each member of a union.
"""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    SkipValidation,
    field_validator,
    model_validator,
)
from typing_extensions import NotRequired, TypedDict

from jumar.config.server import ServerOptions
from jumar.config.structured import FIELD, StructuredOutputsParams
from jumar.errors import RequestError
from jumar.frontend.chat.template import with_thinking_switches
from jumar.frontend.chat.tokenizer import ChatText
from jumar.frontend.inputs import EncodedPrompt
from jumar.frontend.truncation import Truncation
from jumar.server.openai.constraints import CONSTRAINT_KINDS, SCHEMA_PLACES, format_fields, read_constraint
from jumar.server.openai.fields import CHAT, COMPLETIONS, DETOKENIZE, TOKENIZE, applied_fields, log_unknown
from jumar.server.served import ServedModel, fields_named

Count = Annotated[int, Field(ge=0)]


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())

    route: ClassVar[str]

    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _only_applied(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        applied: Collection[str] = cls.model_fields
        if given.get("messages") is None and cls.route != CHAT:
            applied = [name for name in applied if name not in _FOR_MESSAGES]
        return applied_fields(given, cls.route, applied)


class RunFields(BaseModel):
    """The fields of every route that runs the model."""

    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    request_id: Annotated[str, Field(max_length=256, coerce_numbers_to_str=True)] | None = None
    priority: int = 0

    def salted(self, prompt: EncodedPrompt, tenant: int) -> EncodedPrompt:
        """The prompt with its cache salt. The tenant comes first, so that no salt reaches another's cache."""
        return prompt.salted(f"{tenant}:{self.cache_salt or ''}") if tenant or self.cache_salt else prompt


class SamplingFields(Body):
    """The fields that go to `SamplingParams` as they are."""

    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: SkipValidation[dict[str, float] | None] = None
    seed: int | None = None
    stop: SkipValidation[str | list[str] | None] = None
    stop_token_ids: SkipValidation[list[int] | None] = None
    allowed_token_ids: SkipValidation[list[int] | None] = None
    bad_words: SkipValidation[list[str] | None] = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: int = 0
    skip_special_tokens: bool = True

    def sampling_keywords(self) -> dict[str, Any]:
        given = (SamplingFields.model_fields.keys() - Body.model_fields.keys()) & self.model_fields_set
        return {name: getattr(self, name) for name in given}


class ConstraintFields(BaseModel):
    """The fields that constrain an answer. A request may give one."""

    response_format: SkipValidation[dict[str, Any] | None] = None
    structured_outputs: SkipValidation[dict[str, Any] | None] = None
    guided_json: SkipValidation[dict[str, Any] | str | None] = None
    guided_regex: str | None = None
    guided_choice: SkipValidation[list[str] | None] = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    json_schema: SkipValidation[dict[str, Any] | str | None] = None
    grammar: Annotated[str | None, AfterValidator(lambda text: text or None)] = None  # llama.cpp's "" is none
    regex: str | None = None
    ebnf: str | None = None

    @field_validator("response_format", mode="before")
    @classmethod
    def _log_unknown(cls, given: Any) -> Any:
        if isinstance(given, dict):
            log_unknown(given, "response_format", ("type", *SCHEMA_PLACES))
            if isinstance(inner := given.get("json_schema"), dict):
                log_unknown(inner, "response_format", ("schema",))
        return given

    def constraint_field(self) -> str | None:
        """The field that holds the constraint, for errors to name."""
        given = [name for name in (FIELD, *CONSTRAINT_KINDS) if getattr(self, name) is not None]
        if self.response_format is not None and format_fields(self.response_format):
            given.insert(0, "response_format")
        if len(given) > 1:
            raise RequestError(f"{' and '.join(given)} each constrain the answer; give only one", given[1])
        return given[0] if given else None

    def constraint(self) -> StructuredOutputsParams | None:
        field = self.constraint_field()
        return read_constraint(field, getattr(self, field), self.guided_whitespace_pattern) if field else None


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _log_unknown(cls, given: Any) -> Any:
        if isinstance(given, dict):
            log_unknown(given, "stream_options", cls.model_fields)
        return given


class GenerationBody(SamplingFields, ConstraintFields, RunFields):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    prompt_logprobs: Count | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"

    def truncation(self, served: ServedModel, default_max_tokens: int) -> Truncation | None:
        if self.truncate_prompt_tokens is None:
            return None
        if (answer := getattr(self, self.limit_field())) is None:
            answer = max(default_max_tokens, self.min_tokens)
        with fields_named({"max_tokens": self.limit_field()}):
            return Truncation.of(
                self.truncate_prompt_tokens, self.truncation_side, served.inputs.max_model_len, answer
            )

    def limit_field(self) -> str:
        """The field that limits the answer's length."""
        return "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"


class CompletionBody(GenerationBody):
    route = COMPLETIONS

    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    logprobs: Count | None = None
    add_special_tokens: bool = True


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class ImageUrl(TypedDict):
    url: str


class ImagePart(TypedDict):
    type: Literal["image_url"]
    image_url: ImageUrl


class Message(TypedDict):
    role: str
    content: NotRequired[str | list[TextPart | ImagePart] | None]
    name: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]
    tool_call_id: NotRequired[str]


class TemplateFields(Body):
    """The fields that shape a conversation's prompt."""

    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: SkipValidation[list[dict[str, Any]] | None] = None
    documents: SkipValidation[list[dict[str, str]] | None] = None
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None

    def render(self, messages: Any, served: ServedModel) -> tuple[ChatText, list[Any]]:
        """A conversation's text and images."""
        return served.inputs.render_chat(messages, **self.template_settings(served.options))

    def template_settings(self, options: ServerOptions) -> dict[str, Any]:
        """The keywords for rendering a conversation, over the server's defaults."""
        if self.chat_template is not None and not options.trust_request_chat_template:
            # The sandbox keeps a template from the system, but not from looping for ever.
            raise RequestError(
                "a request may bring a chat_template only under --trust-request-chat-template",
                "chat_template",
            )
        named = {name: getattr(self, name) for name in ("documents", "reasoning_effort", "enable_thinking")}
        asked = {name: value for name, value in named.items() if value is not None}
        return {
            "chat_template": self.chat_template,
            "chat_template_kwargs": {
                **(options.default_chat_template_kwargs or {}),
                **with_thinking_switches(asked | (self.chat_template_kwargs or {})),
            },
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
            "tools": self.tools,
        }


_FOR_MESSAGES = TemplateFields.model_fields.keys() - {"model", "add_generation_prompt", "mm_processor_kwargs"}


class ChatBody(GenerationBody, TemplateFields):
    route = CHAT

    messages: SkipValidation[list[Message]]
    return_prompt_text: bool = False
    logprobs: bool = False
    top_logprobs: Count = 0
    add_special_tokens: bool = False
    tool_choice: SkipValidation[Literal["none", "auto", "required"] | dict[str, Any] | None] = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True


class TokenizeBody(TemplateFields):
    route = TOKENIZE

    prompt: str | None = None
    messages: SkipValidation[list[Message] | None] = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    route = DETOKENIZE

    tokens: Annotated[list[Count], Field(fail_fast=True)]
    skip_special_tokens: bool = False
