"""The forms that a prompt may take."""

from collections.abc import Sequence
from typing import Any, TypedDict


class _WithImages(TypedDict, total=False):
    multi_modal_data: dict[str, Any]
    mm_processor_kwargs: dict[str, Any]


class TextPrompt(_WithImages):
    prompt: str


class TokensPrompt(_WithImages):
    prompt_token_ids: list[int]


Prompt = str | TextPrompt | TokensPrompt | Sequence[int]
PromptType = Prompt
"""Its name in vLLM."""
