"""Grammars as llguidance's matchers over a model's tokens. Import this only once a request has a grammar."""

import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.errors import RequestError
from jumar.loading.hub import ModelSource
from jumar.loading.tokenizer import end_tokens, load_chosen_tokenizer

_LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error quotes the answer so far
_LONGEST_MESSAGE = 400
# The place of a schema or a pattern in the grammar that was made of it.
_PLACE = re.compile(r"^at \d+\(\d+\): (?=failed to compile JSON schema|invalid regex)")
_IGNORABLE = re.compile("Unimplemented keys|Unknown format")
_LENIENCE = '; remove that, or add "x-guidance": {"lenient": true} to the schema to leave it unenforced'


def index_tokens(options: EngineOptions, model: ModelConfig) -> LLTokenizer:
    """Ids that the model has beyond the tokenizer's match no text."""
    source = ModelSource(options.model, options.revision, options.download_dir)
    tokenizer = load_chosen_tokenizer(options, source)
    assert tokenizer is not None
    ends = sorted(token for token in end_tokens(model, tokenizer) if token < tokenizer.vocab_size)
    if not ends:
        raise RequestError(f"{model.name} has no end-of-sequence token; set eos_token_id in its config.json")
    size = max(model.vocab_size, tokenizer.vocab_size)
    return LLTokenizer(tokenizer.backend.to_str(), n_vocab=size, eos_token=ends)


def compile_grammar(tokens: LLTokenizer, grammar: str) -> LLMatcher:
    """A matcher at the start of an answer. Other threads run meanwhile."""
    matcher = LLMatcher(tokens, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()
    check_matcher(matcher)
    return matcher


def check_matcher(matcher: LLMatcher) -> None:
    if not matcher.is_error():
        return
    error = matcher.get_error().replace("<non-verbose/>", "")
    if error.startswith("NoExtension"):
        raise RequestError("no text can satisfy it")
    # What follows the cause is an excerpt of a grammar that the user may never have seen.
    lines = [line.strip() for line in error.partition(" | ")[0].splitlines()]
    cause = " ".join(line for line in lines if line.strip("^0123456789"))
    cause = _PLACE.sub("", cause).partition("; following special tokens")[0][:_LONGEST_MESSAGE]
    raise RequestError(cause + _LENIENCE if _IGNORABLE.search(cause) else cause)
