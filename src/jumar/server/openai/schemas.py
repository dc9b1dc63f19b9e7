"""The bodies of Chat Completions, Completions and the tokenizer's routes, with OpenAI's fields and vLLM's."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    Field,
    SkipValidation,
    model_validator,
)
from typing_extensions import NotRequired, TypedDict

from jumar.errors import RequestError
from jumar.frontend.truncation import Truncation
from jumar.server.fields import CHAT, COMPLETIONS, DETOKENIZE, TOKENIZE, log_unknown
from jumar.server.schemas import AnswerFields, Body, Count, TemplateFields
from jumar.server.served import ServedModel, fields_named


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _log_unknown(cls, given: Any) -> Any:
        if isinstance(given, dict):
            log_unknown(given, "stream_options", cls.model_fields)
        return given


class GenerationBody(AnswerFields):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stream_options: StreamOptions | None = None
    echo: bool = False
    prompt_logprobs: Count | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"

    def check_early(self, served: ServedModel, prompts: int = 1) -> None:
        if self.stream_options and not self.stream:
            raise RequestError("stream_options needs stream to be true", "stream_options")
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        super().check_early(served, prompts)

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
