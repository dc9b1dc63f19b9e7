"""One sequence's tokens and progress, as the scheduler knows them."""

from dataclasses import replace

from jumar.engine.messages import SequenceRequest, SequenceUpdate
from jumar.engine.policy import Ticket
from jumar.steps import Chunk, PlacedImage, ScoreArray


class Sequence:
    ticket: Ticket

    def __init__(self, request: SequenceRequest, max_model_len: int) -> None:
        self.seq_id = request.seq_id
        self.group, self.priority = request.group, request.priority
        self.sampling = request.sampling
        self.cache_keys = request.cache_keys
        self.images, self.adapter = request.images, request.adapter
        self.tokens = [*request.prompt, *request.generated]
        """The prompt and the tokens reported so far. With steps in flight, the workers know more."""
        self.prompt_len = len(request.prompt)
        self.max_len = min(self.prompt_len + request.max_tokens, max_model_len)
        self.max_positions = max(self.prompt_len, self.max_len - 1)
        """The last token sampled is never run, so it needs no KV."""
        self.draft: list[int] = []
        """Proposed tokens to follow `tokens`. It stays here while a step verifies it."""
        self.prompt_scores = ScoreArray()
        self.cached_tokens = 0 if request.generated else None
        """Set at the first admission. If that was in another engine, it has been reported already."""
        self.block_hashes: list[bytes] = []
        """The hashes of the first full blocks of `tokens`; extended when needed."""

        # The rest describes the state on the workers, and starts afresh with each admission.
        self.first_valid_step = 0
        """The results of earlier steps are void."""
        self.scheduled = 0
        """Positions that have been run or are in flight."""
        self.tokens_sent = 0
        """How many of `tokens` all stages of a pipeline have been given."""
        self.blocks: list[int] = []
        self.published_blocks = 0

    @property
    def needs_prompt_scores(self) -> bool:
        return self.sampling.prompt_logprobs is not None and len(self.prompt_scores) < self.prompt_len - 1

    @property
    def needs_every_position(self) -> bool:
        """Whether the prompt must be run whole, as a cached position has no hidden state and no logits."""
        pooling = self.sampling.pooling
        return self.needs_prompt_scores or (pooling is not None and pooling.method != "LAST")

    @property
    def is_amid_images(self) -> bool:
        return bool(self.images) and self.scheduled < self.images[-1].end

    def images_to_send(self) -> list[PlacedImage]:
        """The images for an admission. One that lies within the cached prefix goes without its pixels."""
        return [
            image if image.end > self.scheduled else replace(image, patches=None) for image in self.images
        ]

    def runnable_positions(self) -> int:
        """How many positions could be run now, given the budget and the blocks."""
        if self.scheduled >= self.max_positions:
            return 0
        if self.scheduled < len(self.tokens):
            return len(self.tokens) - self.scheduled
        # The next token is still in flight. The workers will have it in time, but a draft must wait for
        # it: a new draft to line up behind it, and one being verified to tell where the sequence stands.
        return 0 if self.draft else 1

    def take_unsent_tokens(self) -> list[int]:
        """The tokens that a pipeline's earlier stages have not been given yet. They now count as sent."""
        sent, self.tokens_sent = self.tokens_sent, len(self.tokens)
        return self.tokens[sent:]

    def next_chunk(self, count: int, new_blocks: list[int]) -> Chunk:
        start = self.scheduled
        end = self.scheduled = start + count
        samples = len(self.tokens) <= end < self.max_len
        scores = start < self.prompt_len - 1 and self.needs_prompt_scores and end > len(self.prompt_scores)
        return Chunk(self.seq_id, start, count, new_blocks, samples=int(samples), score_prompt=scores)

    def add_prompt_scores(self, start: int, scores: ScoreArray) -> None:
        # After a preemption, a chunk may cover positions that were scored before.
        self.prompt_scores.extend(scores[len(self.prompt_scores) - start :])

    def advance(self, sampled: list[int], scores: ScoreArray | None) -> SequenceUpdate:
        """Append a step's tokens, up to the first that ends the sequence."""
        update = SequenceUpdate(self.seq_id, [], cached_tokens=self.cached_tokens or 0)
        if self.sampling.prompt_logprobs is not None and len(self.tokens) == self.prompt_len:
            update.prompt_scores = self.prompt_scores
        for token in sampled:
            update.tokens.append(token)
            if token in self.sampling.stop_token_ids:
                update.finish_reason, update.stop_token = "stop", token
                break
        if self.sampling.logprobs is not None:
            update.scores = (scores or ScoreArray())[: len(update.tokens)]

        self.tokens += update.tokens
        if update.finish_reason is None and len(self.tokens) >= self.max_len:
            update.finish_reason = "stop" if self.sampling.pooling else "length"
        if self.draft:
            self.draft = self.draft[len(sampled) :] if self.draft[: len(sampled)] == sampled else []
        return update
