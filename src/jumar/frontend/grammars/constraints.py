"""From a request's `structured_outputs`, `allowed_token_ids` and `bad_words` to a `Constraint`."""

import json
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from jumar.config.declarations import brief
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.config.sampling import SamplingParams
from jumar.config.structured import (
    BOUNDED_WHITESPACE,
    FIELD,
    MAX_CONSTRAINT_LENGTH,
    StructuredOutputsParams,
    embedded_schema,
    engine_defaults,
)
from jumar.errors import RequestError
from jumar.frontend.grammars.checker import CheckedGrammar, GrammarChecker, GrammarSource
from jumar.frontend.grammars.lark import BLANKS
from jumar.frontend.grammars.schemas import enforceable
from jumar.steps import Constraint
from jumar.tokenizer import Tokenizer, end_tokens

Spellings = tuple[tuple[int, ...], ...]


@dataclass(frozen=True, slots=True)
class PendingConstraint:
    """A constraint whose grammar may still be being checked."""

    without_grammar: Constraint
    check: Future[CheckedGrammar] | None = None

    def settled(self) -> Constraint:
        """Wait for the grammar's check, and raise `RequestError` if it failed."""
        if self.check is None:
            return self.without_grammar
        grammar, problem = self.check.result()
        if problem:
            raise RequestError(f"the constraint cannot be used: {problem}", FIELD)
        return replace(self.without_grammar, grammar=grammar)


class ConstraintMaker:
    def __init__(self, options: EngineOptions, model: ModelConfig, tokenizer: Tokenizer | None) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._defaults = engine_defaults(options.structured_outputs_config)
        self._checker = GrammarChecker(replace(options, hf_overrides=None), model)
        self.close = self._checker.close
        self._last_spelt: tuple[list[str], Spellings] = [], ()  # the prompts of a batch share their words

    def begin(self, params: SamplingParams, salt: bytes, frame: str = "") -> PendingConstraint:
        """Make the request's constraint. Its grammar is checked in the background."""
        shape, allowed = params.structured_outputs, params.allowed_token_ids
        constraint = Constraint(
            allowed_tokens=tuple(allowed) if allowed else None,
            bad_words=self._spellings(params.bad_words or []),
        )
        if shape is None:
            return PendingConstraint(constraint)
        ends = end_tokens(self._model, self._tokenizer_for(FIELD))
        shunned = ends.difference(params.stop_token_ids or ()) if params.ignore_eos else frozenset()
        after = self._one_token(shape.after_token, "after_token")
        opening = self._one_token(shape.opening_token, "opening_token")
        constraint = replace(constraint, after_token=after, opening_token=opening, shunned=shunned)
        source = grammar_source(replace(shape, **self._defaults) if self._defaults else shape)
        return PendingConstraint(constraint, self._checker.check(source._replace(salt=salt, frame=frame)))

    def _one_token(self, given: int | str | None, name: str) -> int | None:
        if given is None:
            return None
        token = given
        if isinstance(token, str):
            tokens = self._encode(token, FIELD)
            token = tokens[0] if len(tokens) == 1 else -1
        if not 0 <= token < self._model.vocab_size:
            raise RequestError(f"{name} must be one token of this model, got {brief(given)}", FIELD)
        return token

    def _spellings(self, words: list[str]) -> Spellings:
        """The tokens of each word, both at the start of a text and after a space."""
        known, spellings = self._last_spelt
        if words != known:
            texts = (space + word.lstrip() for word in words for space in ("", " "))
            spellings = tuple(
                {tuple(tokens) for text in texts if (tokens := self._encode(text, "bad_words"))}
            )
            self._last_spelt = words, spellings
        return spellings

    def _encode(self, text: str, field: str) -> list[int]:
        tokenizer = self._tokenizer_for(field)
        try:
            return tokenizer.encode(text, add_special_tokens=False)
        except RequestError:
            raise RequestError(f"{field} holds text that is not valid Unicode", field) from None

    def _tokenizer_for(self, field: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(f"{field} needs a tokenizer, but skip_tokenizer_init is set", field)
        return self._tokenizer


def grammar_source(params: StructuredOutputsParams) -> GrammarSource:
    """A schema, pattern, list of choices or grammar as text for the grammar compiler."""
    if params.regex is not None:
        return GrammarSource("regex", _limited(params.regex))
    if params.grammar is not None:
        return GrammarSource("grammar", _limited(params.grammar).removeprefix("\ufeff").replace("\r\n", "\n"))
    if params.choice is not None:
        # As one terminal, which has no limit on its branches.
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in params.choice)
        return GrammarSource("lark", f"start: CHOICE\nCHOICE: {_limited(choices)}")
    schema = schema_of(params)
    assert schema is not None
    gaps = BOUNDED_WHITESPACE if params.whitespace_pattern is None else _limited(params.whitespace_pattern)
    value = embedded_schema(schema, None if params.disable_any_whitespace else gaps)
    opening = "" if params.after_token is None else BLANKS
    return GrammarSource("lark", f"start: {opening} value\nvalue: {value}")


def schema_of(params: StructuredOutputsParams) -> dict[str, Any] | None:
    """The schema to enforce, if the constraint is one of JSON."""
    if params.json is None:
        return {"type": "object"} if params.json_object else None
    return enforceable(_own_copy(params.json), params.strict, params.disable_additional_properties)


def _limited(text: str) -> str:
    if len(text) > MAX_CONSTRAINT_LENGTH:
        raise RequestError(
            f"the constraint has {len(text)} characters, and may have {MAX_CONSTRAINT_LENGTH}", FIELD
        )
    return text


def _own_copy(given: str | dict[str, Any]) -> dict[str, Any]:
    try:
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False, allow_nan=False)
        schema = json.loads(_limited(text).removeprefix("\ufeff"))
    except RequestError:
        raise
    except RecursionError:
        raise RequestError("the schema is nested too deeply; use $defs and $ref", FIELD) from None
    except (TypeError, ValueError) as error:
        raise RequestError(f"the schema is not JSON: {error}", FIELD) from None
    if not isinstance(schema, dict):
        raise RequestError('the schema must be a JSON object, such as {"type": "array"}', FIELD)
    return schema
