"""The fields that the bodies of several protocols share. Null always stands for the default.

A field that is declared here is applied; `fields.py` decides what becomes of any other.
A field under `SkipValidation` is checked by the code that reads it, which stops at the first fault and names
it. pydantic would collect one error for each item of a huge list, times each member of a union.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    SkipValidation,
    field_validator,
    model_validator,
)

from jumar.config.declarations import brief
from jumar.config.server import ServerOptions
from jumar.config.structured import FIELD, StructuredOutputsParams
from jumar.errors import RequestError
from jumar.frontend.chat.template import with_thinking_switches
from jumar.frontend.chat.tokenizer import ChatText
from jumar.frontend.inputs import CheckedRequest
from jumar.server.answers import AnswerSettings
from jumar.server.constraints import CONSTRAINT_KINDS, SCHEMA_PLACES, format_fields, read_constraint
from jumar.server.fields import CONVERSING, applied_fields, log_unknown
from jumar.server.served import ServedModel

MAX_TOKEN_SETTINGS = 2**18
"""Entries of each list of tokens or words in one request. Each prompt counts, since each gets a copy."""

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
        if given.get("messages") is None and cls.route not in CONVERSING and issubclass(cls, TemplateFields):
            applied = [name for name in applied if name not in _FOR_MESSAGES]
        return applied_fields(given, cls.route, applied)


class RunFields(BaseModel):
    """The fields of every route that runs the model."""

    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    request_id: Annotated[str, Field(max_length=256, coerce_numbers_to_str=True)] | None = None
    priority: int = 0

    def salt(self, tenant: int) -> str | None:
        """The prompt's cache salt. The tenant comes first, so that no salt reaches another's cache."""
        return f"{tenant}:{self.cache_salt or ''}" if tenant or self.cache_salt else None

    def placed(self, checked: CheckedRequest, tenant: int) -> CheckedRequest:
        """A pooling request with its salt and its priority."""
        salt = self.salt(tenant)
        return replace(
            checked, prompt=checked.prompt.salted(salt) if salt else checked.prompt, priority=self.priority
        )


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
            log_unknown(given, "response_format", ("type", "strict", *SCHEMA_PLACES))
            if isinstance(inner := given.get("json_schema"), dict):
                log_unknown(inner, "response_format", ("schema", "strict"))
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

    def template_settings(self, options: ServerOptions, **variables: Any) -> dict[str, Any]:
        """The keywords for rendering a conversation, over the server's defaults and a protocol's `variables`."""
        if self.chat_template is not None and not options.trust_request_chat_template:
            # The sandbox keeps a template from the system, but not from looping for ever.
            raise RequestError(
                "a request may bring a chat_template only under --trust-request-chat-template",
                "chat_template",
            )
        named = {name: getattr(self, name) for name in ("documents", "reasoning_effort", "enable_thinking")}
        asked = {name: value for name, value in (*variables.items(), *named.items()) if value is not None}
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


class AnswerFields(SamplingFields, ConstraintFields, RunFields):
    """The fields of every route that generates."""

    stream: bool = False

    def answer_settings(self, tenant: int, limit_field: str, **scoring: int | None) -> AnswerSettings:
        return AnswerSettings(
            model=self.model,
            sampling=self.sampling_keywords() | scoring,
            max_tokens=getattr(self, limit_field),
            limit_field=limit_field,
            constraint=self.constraint(),
            constraint_field=self.constraint_field(),
            salt=self.salt(tenant),
            priority=self.priority,
            stream=self.stream,
            request_id=self.request_id,
        )

    def check_early(self, served: ServedModel, prompts: int = 1) -> None:
        """Refuses whatever can be refused before any text is tokenized."""
        served.check_name(self.model)
        served.inputs.require_task("generate")
        options = served.options
        if self.n > options.max_n:
            raise RequestError(f"n must be at most {options.max_n} (--max-n), got {brief(self.n)}", "n")
        if prompts * self.n > options.max_num_queued_reqs:
            raise RequestError(
                f"the request has {prompts} prompts with n = {self.n}, but the queue holds only "
                f"{options.max_num_queued_reqs} answers (--max-num-queued-reqs); split it",
                "prompt" if prompts > 1 else "n",
            )
        for field in ("logit_bias", "stop_token_ids", "allowed_token_ids", "bad_words"):
            entries = getattr(self, field)
            if isinstance(entries, dict | list) and prompts * len(entries) > MAX_TOKEN_SETTINGS:
                raise RequestError(
                    f"{field} may have {MAX_TOKEN_SETTINGS} entries, counted once for each prompt", field
                )
        served.check_room(prompts * self.n)
