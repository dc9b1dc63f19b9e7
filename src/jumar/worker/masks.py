"""Structured output: which tokens a constrained sequence may sample next."""

import threading
import time
from collections import OrderedDict
from collections.abc import Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.errors import RequestError
from jumar.forks import after_fork
from jumar.steps import Chunk, SamplingSpec

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_THREADS = 4
_SPARE = 32  # kept beyond those that may be in use
_MOST_CHARACTERS = 2**24
_IDLE_WAIT_SECONDS = 0.01
# How long a step waits for its masks, and how long if it has nothing else to sample.
_WAIT_SECONDS, _WAIT_SECONDS_A_MASK, _LONE_WAIT_SECONDS = 0.01, 0.001, 0.05
# The processor time that one answer's masks may take. Those of a large schema take up to 2 ms a token.
_BUDGET_SECONDS, _BUDGET_SECONDS_A_TOKEN = 1.0, 0.05

LATE = -2
"""In place of a sample whose mask was not ready. Its position runs again."""

Mask = NDArray[np.uint8]
"""Token t is allowed if bit t % 8 of byte t // 8 is set."""


class _TokenLists:
    """A constraint's lists of tokens and words, in the form in which masks are made of them."""

    def __init__(self, spec: SamplingSpec, vocab_size: int) -> None:
        assert spec.constraint is not None
        constraint = spec.constraint
        self.source = constraint, spec.stop_token_ids
        self.allowed = _mask_of(constraint.allowed_tokens, vocab_size)
        self.stops = _mask_of(spec.stop_token_ids, vocab_size)
        self.shunned = _mask_of(constraint.shunned, vocab_size) if constraint.shunned else None
        lists: dict[tuple[int, ...], list[int]] = {}
        for word in constraint.bad_words:
            if word[-1] < vocab_size:
                lists.setdefault(word[:-1], []).append(word[-1])
        _ban(self.allowed, np.array(lists.pop((), []), np.int64))
        self.last_tokens = {before: np.array(last) for before, last in lists.items()}
        """Of longer bad words, by the tokens before them."""
        self.lookbacks = {len(before) for before in self.last_tokens}


class Grammars:
    """A rank's LRU cache of compiled grammars. They and their masks are made in thread pools, while steps go on.

    Whether a mask is in time differs from rank to rank, so only the rank that `leads` follows grammars, and the
    others take its tokens.
    """

    def __init__(self, options: EngineOptions, model: ModelConfig, most_in_use: int, leads: bool) -> None:
        self.leads = leads
        self.vocab_size = model.vocab_size
        self._options = options
        self._model = model
        self._most_kept = most_in_use + _SPARE
        self._tokens: LLTokenizer | None = None
        self._last_lists: _TokenLists | None = None
        self._start()
        after_fork(self, Grammars._start)

    def _start(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "jumar-grammar")
        self._compiled: OrderedDict[str, Future[LLMatcher]] = OrderedDict()  # the least recently used first
        self._compiled_lock, self._tokens_lock = threading.Lock(), threading.Lock()
        # A thread for each grammar at work, so that a slow one holds up no other.
        self._mask_threads = ThreadPoolExecutor(self._most_kept, "jumar-mask")
        self._masking: dict[str, Future[None]] = {}

    def token_lists(self, spec: SamplingSpec) -> _TokenLists:
        """The choices of a request arrive together and share these, as long lists take milliseconds to convert."""
        if self._last_lists is None or self._last_lists.source != (spec.constraint, spec.stop_token_ids):
            self._last_lists = _TokenLists(spec, self.vocab_size)
        return self._last_lists

    def index_if_expected(self) -> None:
        """Index the vocabulary at start-up. llguidance holds the GIL for that, so later it would hold up steps."""
        if self.leads and (
            self._options.structured_outputs_config is not None or self._options.tool_call_parser
        ):
            with suppress(Exception):  # a request that needs the index is told what is wrong
                self._index()

    def prepare(self, grammars: Sequence[str], idle: bool) -> None:
        """Begin to compile these grammars. An idle worker waits a little, so as not to spin."""
        futures = [self._future(grammar) for grammar in grammars if self.leads]
        if idle:
            wait(futures, _IDLE_WAIT_SECONDS, FIRST_COMPLETED)

    def is_ready(self, grammar: str) -> bool:
        future = self._compiled.get(grammar)
        return future is not None and future.done()

    def make_masks(self, wanted: "dict[str, list[_MaskRequest]]", alone: bool) -> None:
        """Begin each grammar's masks, unless it is still busy with earlier ones, and wait a little for them."""
        self._masking = busy = {grammar: job for grammar, job in self._masking.items() if not job.done()}
        new = {
            grammar: self._mask_threads.submit(_make_masks, requests)
            for grammar, requests in wanted.items()
            if grammar not in busy
        }
        busy |= new
        wait(
            new.values(), _WAIT_SECONDS + _WAIT_SECONDS_A_MASK * sum(len(wanted[grammar]) for grammar in new)
        )
        if alone and not any(request.made() for requests in wanted.values() for request in requests):
            wait([busy[grammar] for grammar in wanted], _LONE_WAIT_SECONDS, FIRST_COMPLETED)

    def matcher(self, grammar: str) -> "LLMatcher":
        """A new matcher, at the start of an answer. This waits if the grammar was not prepared."""
        try:
            return self._future(grammar).result().deep_copy()
        except Exception:
            with self._compiled_lock:
                self._compiled.pop(grammar, None)
            raise

    def _future(self, grammar: str) -> "Future[LLMatcher]":
        compiled = self._compiled
        with self._compiled_lock:
            if grammar in compiled:
                compiled.move_to_end(grammar)
                return compiled[grammar]
            while len(compiled) >= self._most_kept or sum(map(len, compiled)) > _MOST_CHARACTERS:
                compiled.popitem(last=False)
            compiled[grammar] = self._threads.submit(self._compile, grammar)
            return compiled[grammar]

    def _compile(self, grammar: str) -> "LLMatcher":
        from jumar.grammar_matchers import compile_grammar

        return compile_grammar(self._index(), grammar)

    def _index(self) -> "LLTokenizer":
        from jumar.grammar_matchers import index_tokens

        with self._tokens_lock:
            if self._tokens is None:
                self._tokens = index_tokens(self._options, self._model)
            return self._tokens


class Masker:
    """One sequence's masks. They are a function of its answer's tokens; the matcher is only a cache of that."""

    def __init__(self, grammars: Grammars, spec: SamplingSpec, prompt_len: int) -> None:
        assert spec.constraint is not None
        self._grammars = grammars
        self._spec = spec
        self._constraint = constraint = spec.constraint
        self.grammar = constraint.grammar
        self.latest: _MaskResult | None = None
        self._seconds = 0.0
        self._prompt_len = prompt_len
        self._answer: list[int] = []
        self._lists = grammars.token_lists(spec)
        self.reads_answer = self.grammar is not None or bool(self._lists.last_tokens)
        """Otherwise only the answer's length matters."""

        self._matcher: LLMatcher | None = None
        self._bound_from = 0 if constraint.after_token is None else None
        """Where in the answer the grammar begins, once that is known."""
        self._followed = 0
        """How many of the answer's tokens the two above account for."""

    def masks(
        self, tokens: list[int], draft: Sequence[int], carried: bool = False
    ) -> tuple[list[Mask], str | None]:
        """A mask for the sample after `tokens`, and one after each draft token for as long as they are allowed.

        If the constraint fails at some sample, the masks end before it, and the second value says why.
        `tokens` starts with the prompt, and extends those of the call before. With `carried`, one more is still
        on the device, which will do unless the masker `reads_answer`.
        """
        answer = self._answer
        answer += tokens[self._prompt_len + len(answer) :]
        if answer and answer[-1] in self._spec.stop_token_ids:
            return [], None  # a step that was planned before the end was known
        known, masks = len(answer), []
        if carried:
            answer.append(-1)
        try:
            masks.append(self._mask_after(answer))
            for draft_token in draft:
                if not _has(masks[-1], draft_token) or draft_token in self._spec.stop_token_ids:
                    break
                answer.append(draft_token)
                masks.append(self._mask_after(answer))
        except Exception as error:  # whatever it is, it concerns this sequence alone
            self._restart()
            return masks, f"the constraint failed after {len(answer)} tokens: {error}"
        finally:
            del answer[known:]
        self._go_back_to(known)
        return masks, None

    def _mask_after(self, answer: list[int]) -> Mask:
        mask = self._lists.allowed.copy()
        if self.grammar is not None:
            began = time.thread_time()
            mask &= self._grammar_mask(self.grammar, answer)
            self._seconds += time.thread_time() - began
            if self._seconds > _BUDGET_SECONDS + _BUDGET_SECONDS_A_TOKEN * len(answer):
                raise RequestError(
                    f"its masks took over {_BUDGET_SECONDS:g} s plus {_BUDGET_SECONDS_A_TOKEN * 1000:g} ms a token; "
                    "make the grammar less ambiguous"
                )
        for count in self._lists.lookbacks:
            if (last := self._lists.last_tokens.get(tuple(answer[-count:]))) is not None:
                _ban(mask, last)
        # These give way where the constraint leaves nothing else.
        unwanted = self._lists.stops if len(answer) < self._spec.min_tokens else self._lists.shunned
        if unwanted is not None and (others := mask & ~unwanted).any():
            return others
        if not mask.any():
            raise RequestError("it leaves no token to sample")
        return mask

    def _grammar_mask(self, grammar: str, answer: list[int]) -> Mask:
        """Stop tokens are allowed where the text is complete, and elsewhere only as a part of it."""
        followed, self._followed = self._followed, len(answer)
        if self._bound_from is None:
            opening = self._constraint.opening_token
            if opening is not None and not answer:
                return self._matcher_mask(grammar, []) | _mask_of([opening], self._grammars.vocab_size)
            if opening is not None and answer[0] != opening:
                self._bound_from = 0
            elif self._constraint.after_token in answer[followed:]:
                self._bound_from = answer.index(self._constraint.after_token, followed) + 1
            else:
                return ~self._lists.stops
        return self._matcher_mask(grammar, answer[max(followed, self._bound_from) :])

    def _matcher_mask(self, grammar: str, new: list[int]) -> Mask:
        if self._matcher is None:
            self._matcher = self._grammars.matcher(grammar)
        matcher = self._matcher
        if new:
            matcher.consume_tokens(new)
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8, len(self._lists.stops))
        if matcher.is_error():
            from jumar.grammar_matchers import check_matcher

            check_matcher(matcher)
        return mask | self._lists.stops if matcher.is_accepting() else mask

    def _go_back_to(self, length: int) -> None:
        extra, self._followed = self._followed - length, min(length, self._followed)
        if extra <= 0 or self._bound_from is None:
            return
        # The first token may have decided where the grammar begins, and some grammars cannot be rolled back.
        if max(self._bound_from, 1) > length or not (self._matcher and self._matcher.rollback(extra)):
            self._restart()

    def _restart(self) -> None:
        self._matcher, self._followed = None, 0
        self._bound_from = 0 if self._constraint.after_token is None else None


def _mask_of(tokens: Collection[int] | None, vocab_size: int) -> Mask:
    """A bitmask that allows these tokens, or every token for None."""
    flags = np.full(vocab_size, tokens is None)
    flags[list(tokens or ())] = True
    return np.packbits(flags, bitorder="little")


def _ban(mask: Mask, tokens: NDArray[np.int64]) -> None:
    np.bitwise_and.at(mask, tokens >> 3, ~(1 << (tokens & 7)).astype(np.uint8))


def _has(mask: Mask, token: int) -> bool:
    return 0 <= token < 8 * len(mask) and bool(mask[token >> 3] >> (token & 7) & 1)


class _MaskResult(NamedTuple):
    """The masks after so many `known` tokens and along a draft."""

    known: int
    draft: Sequence[int]
    masks: list[Mask]
    fault: str | None


class _MaskRequest(NamedTuple):
    """The masks that one chunk needs."""

    masker: Masker
    tokens: list[int]
    draft: Sequence[int]
    carried: bool

    def make(self) -> None:
        masker = self.masker
        masker.latest = _MaskResult(
            len(self.tokens), self.draft, *masker.masks(self.tokens, self.draft, self.carried)
        )

    def made(self) -> _MaskResult | None:
        """Masks that were late for an earlier step serve too, though that step may have had a draft."""
        made = self.masker.latest
        fits = made and made.known == len(self.tokens) and (not self.draft or self.draft == made.draft)
        return made if fits else None


def _make_masks(requests: list[_MaskRequest]) -> None:
    for request in requests:
        request.make()


class StepMasks:
    """The masks of one step's samples, from each chunk's masker, if it has one, and its tokens before the draft."""

    def __init__(
        self,
        grammars: Grammars,
        chunks: Sequence[Chunk],
        sequences: Sequence[tuple[Masker | None, list[int]]],
    ) -> None:
        self.by_sample: dict[int, Mask] = {}
        self.late: list[int] = []
        """The samples whose masks are not ready."""
        self.has_grammar = False
        self._faults: list[tuple[int, int, str]] = []  # a chunk's index, its first unmasked sample, and why

        requests: dict[tuple[int, int], _MaskRequest] = {}  # by chunk and first sample
        wanted: dict[str, list[_MaskRequest]] = {}
        sample = 0
        for index, (chunk, (masker, tokens)) in enumerate(zip(chunks, sequences, strict=True)):
            first, sample = sample, sample + chunk.samples
            if not (chunk.samples and masker):
                continue
            self.has_grammar |= masker.grammar is not None
            carried = len(tokens) < chunk.start + chunk.count - len(chunk.draft)
            if carried and masker.reads_answer:
                self.late += range(first, sample)  # it was planned on a token that was late itself
            elif masker.grammar is None or grammars.leads:
                request = requests[index, first] = _MaskRequest(masker, tokens, chunk.draft, carried)
                if masker.grammar is None:
                    request.make()
                elif not request.made():
                    wanted.setdefault(masker.grammar, []).append(request)
        if wanted:
            grammars.make_masks(wanted, alone=sum(map(len, wanted.values())) == len(chunks))

        for (index, first), request in requests.items():
            if (made := request.made()) is None:
                self.late += range(first, first + chunks[index].samples)
                continue
            self.by_sample.update(enumerate(made.masks[: chunks[index].samples], first))
            if made.fault:
                self._faults.append((index, len(made.masks), made.fault))

    def failures(self, chunks: Sequence[Chunk], accepted: Sequence[Sequence[int]]) -> dict[int, str]:
        """Why sequences cannot go on, by seq_id. A fault after a rejected draft token does not count."""
        return {
            chunks[index].seq_id: why for index, first, why in self._faults if first < len(accepted[index])
        }
