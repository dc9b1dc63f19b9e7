"""From the core's updates to deltas for streaming and to the final output.

Tokens are taken one by one, so the result does not depend on how updates are cut. Only this side sees stop
strings: the core may have run on past one, and whatever it delivers late is dropped.
"""

from jumar.engine.messages import SequenceUpdate
from jumar.frontend.detokenizer import Detokenizer, StopFilter
from jumar.frontend.inputs import Request
from jumar.loading.tokenizer import Tokenizer
from jumar.outputs import CompletionOutput, Logprob, RequestOutput
from jumar.steps import Pooled, TokenScores


class OutputAssembler:
    """Collects one request's choices."""

    def __init__(self, request: Request, tokenizer: Tokenizer | None) -> None:
        self.request = request
        self.prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self.num_cached_tokens: int | None = None
        """With `prompt_logprobs`, known from the first choice's first update on."""
        self.pooled: Pooled | None = None
        self._tokenizer = tokenizer if request.params.detokenize else None
        self._choices = {
            sequence.seq_id: _Choice(index, request, self._tokenizer)
            for index, sequence in enumerate(request.sequences)
        }
        self._unfinished = set(self._choices)
        self._unread: set[int] = set()

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def unfinished_seq_ids(self) -> list[int]:
        return sorted(self._unfinished)

    def absorb(self, update: SequenceUpdate) -> CompletionOutput | None:
        """What the update adds to its choice, or None if that choice has finished.

        Exactly one delta of each choice has a finish reason. If the update had none, a stop string ended the
        choice, and the caller must abort the sequence.
        """
        if update.seq_id not in self._unfinished:
            return None
        choice = self._choices[update.seq_id]
        if choice.index == 0 and self.num_cached_tokens is None:
            self.num_cached_tokens, self.pooled = update.cached_tokens, update.pooled
            if self.request.params.prompt_logprobs is not None:
                scored = [_logprobs(scores, self._tokenizer) for scores in update.prompt_scores or ()]
                self.prompt_logprobs = [None, *scored]
        delta = choice.absorb(update)
        self._unread.add(update.seq_id)
        if delta.finished():
            self._unfinished.remove(update.seq_id)
        return delta

    def unread(self) -> list[CompletionOutput]:
        """For each choice that has grown since the last call, its deltas joined into one.

        Nothing comes out before the first choice has reported, as that brings the prompt's logprobs.
        """
        if self.num_cached_tokens is None:
            return []
        unread, self._unread = self._unread, set()
        return [self._choices[seq_id].unread() for seq_id in sorted(unread)]

    def token_counts(self) -> list[int]:
        return [choice.token_count for choice in self._choices.values()]

    def output(self) -> RequestOutput:
        """Everything so far: each choice is its deltas, joined."""
        return RequestOutput(
            request_id=self.request.request_id,
            prompt=self.request.prompt.text,
            prompt_token_ids=self.request.prompt.token_ids,
            prompt_logprobs=self.prompt_logprobs,
            outputs=[choice.output() for choice in self._choices.values()],
            finished=self.finished,
            num_cached_tokens=self.num_cached_tokens,
        )


class _Choice:
    def __init__(self, index: int, request: Request, tokenizer: Tokenizer | None) -> None:
        self.index = index
        self._params = params = request.params
        self._eos_token_ids = request.eos_token_ids
        self._tokenizer = tokenizer
        prompt = request.prompt
        markers = prompt.plan.marker_ids.values() if prompt.plan else ()
        self._detokenizer = tokenizer and Detokenizer(
            tokenizer, prompt.token_ids, params.skip_special_tokens, kept=tuple(markers)
        )
        self._stops = StopFilter(params.stop or (), params.include_stop_str_in_output)
        self._pieces: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: list[dict[int, Logprob]] = []
        self._cumulative_logprob = 0.0
        self._finish_reason: str | None = None
        self._stop_reason: int | str | None = None
        self._read = (0, 0)
        """The pieces and tokens that `unread` has given out."""

    @property
    def token_count(self) -> int:
        return len(self._token_ids)

    def absorb(self, update: SequenceUpdate) -> CompletionOutput:
        first_piece, first_token = len(self._pieces), len(self._token_ids)
        for position, token in enumerate(update.tokens):
            self._token_ids.append(token)
            if update.scores:
                scores = update.scores[position]
                self._logprobs.append(_logprobs(scores, self._tokenizer))
                self._cumulative_logprob += scores.logprob
            is_stop_token = update.finish_reason == "stop" and position == len(update.tokens) - 1
            self._spell(token, shown=not is_stop_token or self._params.include_stop_str_in_output)
            if self._finish_reason:
                break
        if update.finish_reason and not self._finish_reason:
            self._finish(update)
        return self.output(first_piece, first_token)

    def unread(self) -> CompletionOutput:
        read, self._read = self._read, (len(self._pieces), len(self._token_ids))
        return self.output(*read)

    def output(self, first_piece: int = 0, first_token: int = 0) -> CompletionOutput:
        scored = self._params.logprobs is not None
        return CompletionOutput(
            index=self.index,
            text="".join(self._pieces[first_piece:]),
            token_ids=self._token_ids[first_token:],
            cumulative_logprob=self._cumulative_logprob if scored else None,
            logprobs=self._logprobs[first_token:] if scored else None,
            finish_reason=self._finish_reason,
            stop_reason=self._stop_reason,
        )

    def _spell(self, token: int, shown: bool) -> None:
        if not (self._tokenizer and self._detokenizer):
            return
        if shown and not self._detokenizer.skips(token):
            self._write(self._detokenizer.push(token))
        elif self._params.stop and token in self._tokenizer.special_ids:
            self._write(self._tokenizer.token_bytes(token).decode(errors="replace"), hidden=True)

    def _write(self, text: str, hidden: bool = False) -> None:
        may_stop = len(self._token_ids) > self._params.min_tokens
        self._pieces.append(self._stops.push(text, may_stop, hidden))
        if self._stops.matched is not None:
            self._finish_reason, self._stop_reason = "stop", self._stops.matched

    def _finish(self, update: SequenceUpdate) -> None:
        self._finish_reason = update.finish_reason
        if update.stop_token not in self._eos_token_ids:
            self._stop_reason = update.error or update.stop_token
        if self._detokenizer:
            self._write(self._detokenizer.flush())
            self._pieces.append(self._stops.flush())


def _logprobs(scores: TokenScores, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    def entry(token: int, logprob: float, rank: int) -> Logprob:
        text = tokenizer.token_bytes(token).decode(errors="replace") if tokenizer else None
        return Logprob(logprob, rank, text)

    table = {scores.token: entry(scores.token, scores.logprob, scores.rank)}
    for rank, (token, logprob) in enumerate(zip(scores.top_tokens, scores.top_logprobs, strict=True), 1):
        table[token] = entry(token, logprob, rank)
    return table
