"""A worker with no model. A position's KV is a digest of all that precedes it, and draws come from that."""

import pickle
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from jumar.engine.messages import SequenceRequest, SequenceUpdate
from jumar.executor.executor import Executor
from jumar.steps import Admission, Capacity, SamplingSpec, ScoreArray, StepResult, TokenScores

VOCAB = 6  # small, so that stop tokens, equal blocks and right guesses are common


def capacity(**limits):
    defaults = {
        "max_model_len": 64,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 64,
        "block_size": 4,
        "num_blocks": 64,
        "max_samples": 32,
    }
    return Capacity(**defaults | limits)


def request(seq_id, prompt, max_tokens=4, cache_keys=(), **sampling):
    return SequenceRequest(seq_id, list(prompt), SamplingSpec(**sampling), max_tokens, cache_keys)


def digests(tokens, cache_keys):
    result, digest = [], 0
    for position, token in enumerate(tokens):
        keys = [int.from_bytes(key, "big") for start, end, key in cache_keys if start <= position < end]
        digest = hash((digest, token, *keys))
        result.append(digest)
    return result


def draw(digest, sampling):
    return hash((digest, sampling.seed, sampling.choice)) % VOCAB


def score(digest, token):
    return TokenScores(token, -float(digest % 1000), 1, [], [])


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    prompt_scores: list | None = None
    finish_reason: str | None = None
    stop_token: int | None = None

    def add(self, update: SequenceUpdate):
        assert self.finish_reason is None
        assert update.tokens or update.finish_reason
        if self.tokens:
            assert update.prompt_scores is None
        else:
            self.prompt_scores = None if update.prompt_scores is None else list(update.prompt_scores)
        self.tokens += update.tokens
        self.scores += update.scores or []
        self.finish_reason, self.stop_token = update.finish_reason, update.stop_token


def reference(request, max_model_len=64):
    """The answer of one sequence run alone, a token at a time, with no cache."""
    answer, sampling = Answer(finish_reason="length"), request.sampling
    if sampling.prompt_logprobs is not None:
        answer.prompt_scores = list(
            map(score, digests(request.prompt, request.cache_keys), request.prompt[1:])
        )
    for _ in range(min(request.max_tokens, max_model_len - len(request.prompt))):
        digest = digests(request.prompt + answer.tokens, request.cache_keys)[-1]
        token = draw(digest, sampling)
        answer.tokens.append(token)
        if sampling.logprobs is not None:
            answer.scores.append(score(digest, token))
        if token in sampling.stop_token_ids:
            answer.finish_reason, answer.stop_token = "stop", token
            break
    return answer


def finish(core, answers=None, max_steps=5000):
    """Step until no work is left, and return the answers by sequence id."""
    answers = {} if answers is None else answers
    for _ in range(max_steps):
        if not core.has_work():
            return answers
        for update in core.step():
            answers.setdefault(update.seq_id, Answer()).add(update)
    raise AssertionError(f"still busy after {max_steps} steps: {core.stats()}")


@dataclass
class Resident:
    admission: Admission
    cache_keys: tuple
    blocks: list = field(default_factory=list)
    misled: int = 0
    """How many chunks in flight build on a token that never came."""
    told: list = field(default_factory=list)
    """The tokens that a pipeline's earlier stages know."""


class FakeExecutor(Executor):
    """Runs a plan when it is collected, and checks it against the contract in `jumar.steps`."""

    def __init__(self, capacity, max_in_flight=1, stages=1):
        self.capacity = capacity
        self.max_in_flight = max_in_flight
        self.stages = stages
        self.cache_keys = {}  # by seq_id; stands for the images that a worker would be sent
        self.residents = {}
        self.slots, self.window_slots, self.states = {}, {}, {}
        self.late = set()  # the sequences whose next sample gives no token, as when a mask is late
        self.queue = deque()
        self.plans = []
        self.closed = False
        self.fail_next_submit = False
        self.fail_after_chunks = None

    def submit(self, plan):
        assert len(self.queue) < self.max_in_flight
        assert plan.chunks or plan.released
        if self.fail_next_submit:
            self.fail_next_submit = False
            raise KeyboardInterrupt
        self.plans.append(plan)
        self.queue.append((pickle.loads(pickle.dumps(plan)), dict(self.cache_keys)))

    def collect(self):
        plan, cache_keys = self.queue.popleft()
        fail_after, self.fail_after_chunks = self.fail_after_chunks, None
        if fail_after == 0:
            raise KeyboardInterrupt
        for seq_id in plan.released:
            self.residents.pop(seq_id, None)
        for admission in plan.admitted:
            keys = cache_keys.get(admission.seq_id, ())
            self.residents[admission.seq_id] = Resident(admission, keys, told=list(admission.tokens))
        self._check_limits(plan)
        result = StepResult([])
        for chunk in plan.chunks[:fail_after]:
            self._run(chunk, result)
        if fail_after is not None:
            raise KeyboardInterrupt
        return result

    def abandon(self):
        while self.queue:
            # These may build on the plan that was lost.
            with suppress(Exception, KeyboardInterrupt):
                self.collect()

    def control(self, name):
        return {"graph_report": {"mode": "NONE"}}[name]

    def close(self):
        self.closed = True

    def _check_limits(self, plan):
        assert len(self.residents) <= self.capacity.max_num_seqs
        assert len({chunk.seq_id for chunk in plan.chunks}) == len(plan.chunks)
        assert sum(chunk.count for chunk in plan.chunks) <= self.capacity.max_num_batched_tokens
        assert sum(chunk.samples for chunk in plan.chunks) <= self.capacity.max_samples
        for chunk in plan.chunks:
            assert chunk.count > len(chunk.draft)
            assert chunk.start + chunk.count + bool(chunk.samples) <= self.capacity.max_model_len
            assert all(0 <= block < self.capacity.num_blocks for block in chunk.new_blocks)
        hybrid = [chunk.hybrid for chunk in plan.chunks if self.capacity.is_hybrid]
        written = [slot for own in hybrid for slot in own.write_states.values()]
        assert len(set(written)) == len(written) and set(written) <= set(range(self.capacity.num_states))
        assert set(written).isdisjoint(own.read_state for own in hybrid)

    def _run_hybrid_layers(self, chunk, kv):
        """`kv` has the digest of every position up to the chunk's end."""
        size, (first, blocks, read, writes) = self.capacity.block_size, chunk.hybrid
        if window := self.capacity.window:
            assert all(0 <= block < self.capacity.num_window_blocks for block in blocks)
            for position in range(max(0, chunk.start - window + 1), len(kv)):
                assert position // size >= first
                slot = blocks[position // size - first], position % size
                if position >= chunk.start:
                    self.window_slots[slot] = kv[position]
                assert self.window_slots.get(slot) == kv[position], f"wrong window KV at position {position}"
        if self.capacity.num_states:
            assert self.states.get(read) == (kv[chunk.start - 1] if chunk.start else None), "wrong state"
            assert all(chunk.start < position <= len(kv) for position in writes)
            self.states |= {slot: kv[position - 1] for position, slot in writes.items()}

    def _run(self, chunk, result):
        seq, size = self.residents[chunk.seq_id], self.capacity.block_size
        tokens, sampling = seq.admission.tokens, seq.admission.sampling
        seq.blocks += chunk.new_blocks
        assert len(set(seq.blocks)) == len(seq.blocks)
        end = chunk.start + chunk.count
        if seq.misled:
            seq.misled -= 1
            self.states |= dict.fromkeys(chunk.hybrid.write_states.values() if chunk.hybrid else (), "void")
            result.tokens.append([0] * chunk.samples)
            return
        if chunk.samples:
            assert chunk.samples == 1 + len(chunk.draft)
            assert end == len(tokens) + len(chunk.draft)
        else:
            assert not chunk.draft
            assert end <= len(tokens)
        if self.stages > 1:
            seq.told += chunk.new_tokens
            assert seq.told == tokens, "the earlier stages cannot know this token"

        written = set(seq.blocks[chunk.start // size : (end - 1) // size + 1])
        for other in self.residents.values():
            assert other is seq or written.isdisjoint(other.blocks), "writing to a shared block"
        kv = digests([*tokens, *chunk.draft][:end], seq.cache_keys)
        for position, digest in enumerate(kv):
            slot = seq.blocks[position // size], position % size
            if position >= chunk.start:
                self.slots[slot] = digest
            assert self.slots.get(slot) == digest, f"wrong KV at position {position}"
        if self.capacity.is_hybrid:
            self._run_hybrid_layers(chunk, kv)

        if chunk.score_prompt:
            scored = range(chunk.start + 1, min(end + 1, seq.admission.prompt_len))
            result.prompt_scores[chunk.seq_id] = ScoreArray.of(score(kv[at - 1], tokens[at]) for at in scored)
        rows = kv[end - chunk.samples :]
        drawn = []
        for digest, guess in zip(rows, [*chunk.draft, None], strict=False):
            drawn.append(draw(digest, sampling))
            if drawn[-1] != guess:
                break
        if drawn and chunk.seq_id in self.late and (sampling.constraint or chunk.draft):
            self.late.remove(chunk.seq_id)
            seq.misled, drawn = sum(chunk.seq_id in [c.seq_id for c in p.chunks] for p, _ in self.queue), []
        if drawn and sampling.logprobs is not None:
            result.scores[chunk.seq_id] = ScoreArray.of(map(score, rows, drawn))
        tokens += drawn
        result.tokens.append(drawn)
