"""How tokens are chosen."""

# `option` returns a dataclass field, not a shared default.
# ruff: noqa: RUF009

import math
from collections.abc import Mapping
from dataclasses import InitVar, dataclass, replace
from enum import Enum
from typing import Any

from jumar.config.declarations import also_accepts, brief, normalize_fields, option
from jumar.config.structured import FIELD, StructuredOutputsParams, checked_constraint
from jumar.config.vllm_keywords import SAMPLING
from jumar.errors import RequestError

MAX_CHOICES = 16384
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1024
MAX_BAD_WORDS = 4096
MAX_BAD_WORD_LENGTH = 256
MAX_BIAS = 100.0
MIN_TEMPERATURE = 0.01


class RequestOutputKind(Enum):
    """What `AsyncLLM.generate` yields: all so far, only what is new, or one output at the end."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return [value] if isinstance(value, str) else value


def _flag_as_count(value: Any) -> Any:
    if isinstance(value, bool):
        return 1 if value else None
    return value


def _bias_table(value: Any) -> Any:
    """JSON spells token ids as strings, and an infinite bias is the usual way to ban a token."""
    if not isinstance(value, Mapping):
        return value
    table = {}
    for key, bias in value.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() else key
        is_infinite = isinstance(bias, float) and math.isinf(bias)
        table[token] = math.copysign(MAX_BIAS, bias) if is_infinite else bias
    return table


@also_accepts(SAMPLING)
@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """How to answer a prompt, with vLLM's names and defaults. A wrong value raises `RequestError`.

    Fields may be changed afterwards; they are checked again when the request is made.
    """

    n: int = option(1, "Answers for each prompt.", at_least=1, at_most=MAX_CHOICES)
    temperature: float = option(1.0, "Divides the logits; 0 is greedy.", at_least=0)
    top_p: float = option(1.0, "Keep the likeliest tokens up to this total probability.", above=0, at_most=1)
    top_k: int = option(0, "Keep this many of the likeliest tokens; 0 or -1 keeps all.", at_least=-1)
    min_p: float = option(0.0, "Drop tokens below this share of the top probability.", at_least=0, at_most=1)
    repetition_penalty: float = option(1.0, "Above 1, discourages tokens of the prompt and answer.", above=0)
    presence_penalty: float = option(0.0, "Taken off tokens already in the answer.", at_least=-2, at_most=2)
    frequency_penalty: float = option(0.0, "Taken off for each use in the answer.", at_least=-2, at_most=2)
    logit_bias: dict[int, float] | None = option(None, "Added to logits, by token id.", prepare=_bias_table)
    seed: int | None = option(None, "Makes sampling repeatable; -1 is no seed.")
    stop: list[str] | str | None = option(None, "Strings that end the answer.", prepare=_as_list)
    stop_token_ids: list[int] | None = option(None, "Tokens that end the answer.", prepare=_as_list)
    include_stop_str_in_output: bool = option(False, "Keep the stop string or stop token in the text.")
    ignore_eos: bool = option(False, "Go on after an end-of-sequence token.")
    min_tokens: int = option(0, "Nothing stops the answer before this many tokens.", at_least=0)
    max_tokens: int | None = option(16, "Most tokens in one answer.", at_least=0)
    logprobs: int | None = option(
        None, "Report this many of the likeliest tokens too; -1 for all.", at_least=-1, prepare=_flag_as_count
    )
    prompt_logprobs: int | None = option(
        None, "The same for the prompt's tokens.", at_least=-1, prepare=_flag_as_count
    )
    truncate_prompt_tokens: int | None = option(
        None, "Keep only the prompt's last tokens; -1 for as many as fit beside max_tokens.", at_least=-1
    )
    skip_special_tokens: bool = option(True, "Leave special tokens out of the text.")
    detokenize: bool = option(True, "Turn the answer's tokens into text.")
    structured_outputs: StructuredOutputsParams | None = option(
        None, "A schema, pattern, choice or grammar that the answer keeps to.", checked=False
    )
    allowed_token_ids: list[int] | None = option(None, "The only tokens that may be sampled.")
    bad_words: list[str] | None = option(
        None, "Words whose tokens the answer never completes.", prepare=_as_list
    )
    output_kind: RequestOutputKind = option(
        RequestOutputKind.CUMULATIVE, "What AsyncLLM yields; LLM returns whole outputs.", checked=False
    )
    guided_decoding: InitVar[StructuredOutputsParams | None] = None
    """The older name of `structured_outputs`."""
    spaces_between_special_tokens: InitVar[bool] = True
    """vLLM's callers pass it. It has no effect: no space is ever added between tokens."""

    def __post_init__(
        self, guided_decoding: StructuredOutputsParams | None, spaces_between_special_tokens: bool
    ) -> None:
        normalize_fields(self, RequestError)
        self._take_constraint(guided_decoding)
        if not isinstance(self.output_kind, RequestOutputKind):
            raise RequestError(
                f"output_kind must be a RequestOutputKind, got {brief(self.output_kind)}", "output_kind"
            )
        if self.seed == -1:
            self.seed = None
        if 0 < self.temperature < MIN_TEMPERATURE:
            self.temperature = MIN_TEMPERATURE
        if self.logit_bias:
            self.logit_bias = {
                token: min(max(bias, -MAX_BIAS), MAX_BIAS) for token, bias in self.logit_bias.items()
            }
        if self.temperature == 0 and self.n > 1:
            raise RequestError(f"n must be 1 when temperature is 0: all {self.n} answers would be equal", "n")
        self._check_lengths()
        self._check_stop_strings()
        self._check_bans()

    def clone(self) -> "SamplingParams":
        """A checked copy that shares nothing with this one."""
        return replace(self)

    def _take_constraint(self, older: StructuredOutputsParams | None) -> None:
        given = [constraint for constraint in (self.structured_outputs, older) if constraint is not None]
        if len(given) > 1:
            raise RequestError(f"guided_decoding is the older name of {FIELD}; give only one", FIELD)
        self.structured_outputs = checked_constraint(given[0]) if given else None

    def _check_lengths(self) -> None:
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens must be -1 or at least 1", "truncate_prompt_tokens")
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise RequestError(
                "max_tokens must be at least 1, or 0 together with prompt_logprobs to score the prompt",
                "max_tokens",
            )
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) must be at most max_tokens ({self.max_tokens})", "min_tokens"
            )

    def _check_bans(self) -> None:
        if self.allowed_token_ids == []:
            raise RequestError("allowed_token_ids is empty; None allows every token", "allowed_token_ids")
        words = self.bad_words or []
        if len(words) > MAX_BAD_WORDS:
            raise RequestError(f"bad_words may hold {MAX_BAD_WORDS} words, got {len(words)}", "bad_words")
        if not all(word.strip() and len(word) <= MAX_BAD_WORD_LENGTH for word in words):
            raise RequestError(
                f"each of bad_words must have 1 to {MAX_BAD_WORD_LENGTH} characters, and not only spaces",
                "bad_words",
            )

    def _check_stop_strings(self) -> None:
        if not self.stop:
            return
        if len(self.stop) > MAX_STOP_STRINGS:
            raise RequestError(f"stop may hold {MAX_STOP_STRINGS} strings, got {len(self.stop)}", "stop")
        if not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stop):
            raise RequestError(f"each stop string must have 1 to {MAX_STOP_LENGTH} characters", "stop")
        if not self.detokenize:
            raise RequestError("stop strings need detokenize=True; or use stop_token_ids", "stop")
