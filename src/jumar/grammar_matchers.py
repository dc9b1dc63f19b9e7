"""Grammars as llguidance's matchers over a model's tokens. Import this only once a request has a grammar."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.config.structured import is_marker
from jumar.errors import RequestError
from jumar.forks import after_fork
from jumar.loading.hub import ModelSource
from jumar.loading.tokenizer import load_tokenizer, tokenizer_source
from jumar.tokenizer import Tokenizer, end_tokens

_LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error quotes the answer so far
STACK_BYTES = 2**25
"""For the compiler, which recurses once for each property of an object."""

_LONGEST_MESSAGE = 400
_LONGEST_PIECE = 32
_SPECIAL_MARK = b"\xff"  # in no UTF-8, so that no text matches a special token
# The place of a schema or a pattern in the grammar that was made of it.
_PLACE = re.compile(r"^at \d+\(\d+\): (?=failed to compile JSON schema|invalid regex)")
_IGNORABLE = re.compile("Unimplemented keys|oneOf constraints|min/maxProperties")
_LENIENCE = "; remove that, or set strict to false to have the rest enforced"


class _StackSize:
    """Guards `threading.stack_size`. A fork must not inherit the lock while it is held."""

    def __init__(self) -> None:
        self.lock = threading.Lock()


_stack_size = _StackSize()
after_fork(_stack_size, _StackSize.__init__)


def index_tokens(options: EngineOptions, model: ModelConfig) -> LLTokenizer:
    """The vocabulary in llguidance's form. Ids that the model has beyond the tokenizer's match no text."""
    source = ModelSource(options.model, options.revision, options.download_dir)
    tokenizer = load_tokenizer(tokenizer_source(options, source))
    ends = sorted(token for token in end_tokens(model, tokenizer) if token < tokenizer.vocab_size)
    if not ends:
        raise RequestError(f"{model.name} has no end-of-sequence token; set eos_token_id in its config.json")
    vocabulary = _Vocabulary(tokenizer, max(model.vocab_size, tokenizer.vocab_size), ends[0])
    return LLTokenizer(vocabulary, eos_token=ends)


class _Vocabulary(TokenizerWrapper):
    """The tokens as answers spell them. llguidance's reader of tokenizer.json passes added tokens by the decoder."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos_token_id: int) -> None:
        self._tokenizer = tokenizer
        self.is_tokenizer_wrapper = True
        self.bos_token_id, self.eos_token_id = tokenizer.bos_token_id, eos_token_id
        self.special_token_ids = []
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        for token, added in tokenizer.backend.get_added_tokens_decoder().items():
            if token < size and is_marker(added):
                self.tokens[token] = _SPECIAL_MARK + added.content.encode()

    def __call__(self, text: str) -> list[int]:
        """Tokens that spell exactly this text, which a grammar forces in the middle of an answer."""
        wanted = text.encode()
        # Many tokenizers put a space before a text. After a line break, they do not.
        for lead in ("", "\n"):
            tokens = self._tokenizer.encode(lead + text, add_special_tokens=False)
            start, length = len(tokens), 0
            while start and length < len(wanted):
                start -= 1
                length += len(self.tokens[tokens[start]])
            if b"".join(self.tokens[token] for token in tokens[start:]) == wanted:
                return tokens[start:]
        return self._longest_first(wanted)

    def _longest_first(self, text: bytes) -> list[int]:
        """For text that encoding would change, as by normalizing it. It ends where no token fits."""
        tokens, start = [], 0
        while start < len(text):
            pieces = (text[start : start + length] for length in range(_LONGEST_PIECE, 0, -1))
            if not (piece := next((piece for piece in pieces if piece in self._ids), None)):
                break
            tokens.append(self._ids[piece])
            start += len(piece)
        return tokens

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {spelling: token for token, spelling in enumerate(self.tokens)}


def compile_grammar(tokens: LLTokenizer, grammar: str, stack_bytes: int = STACK_BYTES) -> LLMatcher:
    """A matcher at the start of an answer. Other threads run meanwhile."""
    with ThreadPoolExecutor(1) as deep_stack:
        with _stack_size.lock:
            usual = threading.stack_size(stack_bytes)  # a setting of the whole process
            try:
                compiling = deep_stack.submit(LLMatcher, tokens, grammar, log_level=0, limits=_LIMITS)
            finally:
                threading.stack_size(usual)
        matcher = compiling.result()
    matcher.compute_bitmask()
    check_matcher(matcher)
    return matcher


def check_matcher(matcher: LLMatcher) -> None:
    if not matcher.is_error():
        return
    error = matcher.get_error().replace("<non-verbose/>", "")
    if error.startswith("NoExtension"):
        raise RequestError("no text can satisfy it")
    if "Current row has" in error:
        raise RequestError(
            "it allows too many different continuations at once; give an object at most 400 optional "
            "properties, or a rule fewer alternatives"
        )
    # What follows the cause is an excerpt of a grammar that the user may never have seen.
    lines = [line.strip() for line in error.partition(" | ")[0].splitlines()]
    cause = " ".join(line for line in lines if line.strip("^0123456789"))
    cause = _PLACE.sub("", cause).partition("; following special tokens")[0][:_LONGEST_MESSAGE]
    raise RequestError(cause + _LENIENCE if _IGNORABLE.search(cause) else cause)
