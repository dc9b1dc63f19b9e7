"""From a caller's text, token ids or conversation to a prompt that fits the model."""

import hashlib
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from jumar.config.declarations import brief
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.config.prompts import Prompt
from jumar.engine.messages import CacheKey
from jumar.errors import RequestError
from jumar.frontend.chat.control_tokens import ChatText
from jumar.frontend.chat.template import ChatTemplate, with_thinking_switches
from jumar.frontend.images.inputs import ImageInputs
from jumar.frontend.parsers.plan import AnswerPlan, AnswerPlanner
from jumar.loading.tokenizer import Tokenizer
from jumar.steps import PlacedImage

Conversation = Sequence[Mapping[str, Any]]

# Ordinary text has about four characters a token, so a prompt that fits is almost always encoded once.
PROBE_CHARS_PER_TOKEN = 8
# More tokens than cutting a text in the middle of a word can add to it.
PROBE_SLACK = 1024

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs")


class PromptTooLongError(RequestError):
    """The prompt leaves no room in the context. A chat can cure this by dropping its oldest turns."""


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    text: str | None
    token_ids: list[int]
    cache_keys: tuple[CacheKey, ...] = ()
    plan: AnswerPlan | None = None
    """For a conversation: how its answers are read."""
    images: tuple[PlacedImage, ...] = ()
    salt: bytes = b""

    def salted(self, salt: str) -> "EncodedPrompt":
        """The same prompt, which shares cached blocks, images and grammars only with prompts of the same salt."""
        key = hashlib.sha256(salt.encode()).digest()
        images = tuple(replace(i, digest=hashlib.sha256(key + i.digest).digest()) for i in self.images)
        # Block hashes are chained, so a key on the first position reaches them all.
        return replace(self, cache_keys=(*self.cache_keys, (0, 1, key)), images=images, salt=key)


class PromptEncoder:
    def __init__(
        self, options: EngineOptions, model: ModelConfig, tokenizer: Tokenizer | None, max_model_len: int
    ) -> None:
        self.max_model_len = max_model_len
        self._model = model
        self._tokenizer = tokenizer
        self._planner = AnswerPlanner(options, tokenizer)
        self.images = ImageInputs(options, model, max_model_len, self._too_long)

    def encode(self, prompt: Prompt) -> EncodedPrompt:
        if isinstance(prompt, str):
            return self.encode_text(prompt, add_special_tokens=True)
        if not isinstance(prompt, Mapping):
            return self._with_images(EncodedPrompt(None, self._token_ids(prompt)), (), None)
        for key, value in prompt.items():
            if key not in _PROMPT_KEYS and value is not None:
                raise RequestError(f"a prompt takes {', '.join(_PROMPT_KEYS)}, not {brief(key)}", "prompt")
        text, token_ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
        images, sizes = (
            self.images.of_prompt(prompt.get("multi_modal_data")),
            prompt.get("mm_processor_kwargs"),
        )
        if token_ids is not None and isinstance(text, str | None):
            return self._with_images(EncodedPrompt(text, self._token_ids(token_ids)), images, sizes)
        if not isinstance(text, str):
            raise RequestError(f"a prompt's text must be a string, got {brief(text)}", "prompt")
        return self.encode_text(text, True, images, sizes)

    def encode_text(
        self,
        text: str | ChatText,
        add_special_tokens: bool,
        images: Sequence[Any] = (),
        mm_processor_kwargs: Any = None,
    ) -> EncodedPrompt:
        prompt = EncodedPrompt(str(text), self.tokenize(text, add_special_tokens))
        return self._with_images(prompt, images, mm_processor_kwargs)

    def tokenize(self, text: str | ChatText, add_special_tokens: bool) -> list[int]:
        tokenizer = self.require_tokenizer()
        if not text:
            raise RequestError("the prompt is empty", "prompt")
        # Encoding takes about a second a megabyte, so a huge text is judged by its beginning.
        probe = PROBE_CHARS_PER_TOKEN * (self.max_model_len + PROBE_SLACK)
        while probe < len(text):
            if len(tokenizer.encode(text[:probe])) > self.max_model_len + PROBE_SLACK:
                raise self._too_long(f"more than {self.max_model_len}")
            probe *= 2
        return self._token_ids(tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def encode_chat(
        self,
        messages: Conversation,
        *,
        add_special_tokens: bool = False,  # the template writes BOS itself where the model wants one
        tool_choice: Any = None,
        parallel_tool_calls: bool = True,
        mm_processor_kwargs: Any = None,
        **settings: Any,
    ) -> EncodedPrompt:
        text, images = self.render_chat(messages, **settings)
        variables = with_thinking_switches({**settings, **(settings.get("chat_template_kwargs") or {})})
        plan = self._planner.for_chat(str(text), messages, variables, tool_choice, parallel_tool_calls)
        return replace(self.encode_text(text, add_special_tokens, images, mm_processor_kwargs), plan=plan)

    def render_chat(
        self,
        messages: Conversation,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> tuple[ChatText, list[Any]]:
        """The conversation's text, with a marker for each of its images, and the images."""
        messages, images = self.images.of_chat(messages)
        extra = {} if chat_template_kwargs is None else chat_template_kwargs
        if not isinstance(extra, Mapping) or any(not isinstance(k, str) or k == "messages" for k in extra):
            raise RequestError(
                "chat_template_kwargs must be a dict of template variables other than messages",
                "chat_template_kwargs",
            )
        variables: dict[str, Any] = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **extra,
        }
        template = self._chat_template(chat_template)
        text = self.require_tokenizer().write_chat(messages, variables, template, self._planner.call_format)
        return text, images

    def require_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(
                "text needs a tokenizer, but skip_tokenizer_init is set; pass prompt_token_ids", "prompt"
            )
        return self._tokenizer

    def _with_images(self, prompt: EncodedPrompt, images: Sequence[Any], sizes: Any) -> EncodedPrompt:
        token_ids, placed = self.images.place(prompt.token_ids, images, sizes)
        keys = tuple((image.start, image.end, image.digest) for image in placed)
        return replace(prompt, token_ids=token_ids, cache_keys=keys, images=placed)

    def _chat_template(self, source: str | None) -> ChatTemplate:
        tokenizer = self.require_tokenizer()
        if isinstance(source, str):
            return _given_template(source, tuple(tokenizer.special_tokens.items()))
        if source is not None:
            raise RequestError(f"chat_template must be Jinja text, got {brief(source)}", "chat_template")
        if tokenizer.chat_template is None:
            raise RequestError(
                f"{self._model.name} has no chat template; pass chat_template, or use generate",
                "chat_template",
            )
        return tokenizer.chat_template

    def _token_ids(self, given: Any) -> list[int]:
        if hasattr(given, "tolist"):
            given = given.tolist()
        if not isinstance(given, list | tuple | range):
            raise RequestError(f"a prompt is a string or a list of token ids, got {brief(given)}", "prompt")
        if not given:
            raise RequestError("the prompt is empty", "prompt")
        if len(given) > self.max_model_len:
            raise self._too_long(str(len(given)))
        token_ids = [_token_id(token) for token in given]
        self._check_vocabulary(token_ids, "prompt")
        return token_ids

    def _check_vocabulary(self, token_ids: Sequence[int], field: str) -> None:
        size = self._model.vocab_size
        for token in token_ids:
            if not 0 <= token < size:
                raise RequestError(
                    f"token id {brief(token)} in {field} is out of range: the vocabulary is 0 to {size - 1}",
                    field,
                )

    def _too_long(self, count: str) -> PromptTooLongError:
        return PromptTooLongError(
            f"the prompt is too long: it has {count} tokens, and prompt and answer together must fit in "
            f"max_model_len, {self.max_model_len}; shorten the prompt or raise max_model_len",
            "prompt",
        )


@lru_cache(maxsize=8)
def _given_template(source: str, special_tokens: tuple[tuple[str, str], ...]) -> ChatTemplate:
    """Kept, since a template is probed before its first use."""
    return ChatTemplate(source, dict(special_tokens))


def _token_id(value: Any) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise RequestError(f"a prompt's token ids must be integers, got {brief(value)}", "prompt")
