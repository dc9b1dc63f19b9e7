"""From a request's `structured_outputs`, `allowed_token_ids` and `bad_words` to a `Constraint`."""

from concurrent.futures import Future
from dataclasses import dataclass, replace

from jumar.config.declarations import brief
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.config.sampling import SamplingParams
from jumar.config.structured import FIELD, engine_defaults
from jumar.errors import RequestError
from jumar.frontend.grammars.checker import GrammarChecker, Verdict
from jumar.frontend.grammars.sources import grammar_source
from jumar.loading.tokenizer import Tokenizer, end_tokens
from jumar.steps import Constraint

Spellings = tuple[tuple[int, ...], ...]


@dataclass(frozen=True, slots=True)
class PendingConstraint:
    """A constraint whose grammar may still be on trial."""

    without_grammar: Constraint
    verdict: Future[Verdict] | None = None

    def settled(self) -> Constraint:
        """Waits for the verdict, and raises `RequestError` if it is a refusal."""
        if self.verdict is None:
            return self.without_grammar
        grammar, problem = self.verdict.result()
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

    def begin(self, params: SamplingParams, salt: bytes) -> PendingConstraint | None:
        """Returns at once. None if the request is free."""
        shape, allowed = params.structured_outputs, params.allowed_token_ids
        if not (shape or allowed or params.bad_words):
            return None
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
        return PendingConstraint(constraint, self._checker.check(source._replace(salt=salt)))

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
        """A word has other tokens at the start of a text than after a space."""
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
