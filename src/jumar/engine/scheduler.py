"""Decides what each step runs, by continuous batching with chunked prefill.

There are no prefill and decode phases. Each step spends one token budget on every decode, and then on prompts, in
the order and for the time that `policy.py` gives. On a CPU, batch invariance means that no choice made here changes a
sequence's tokens.

Workers run plans in order. A block may therefore be handed on while an earlier plan in flight still uses it.
"""

import math
from collections.abc import Callable, Iterable

from jumar.engine.hybrid import HybridTables
from jumar.engine.kv_blocks import BlockTables
from jumar.engine.messages import EngineStats, SequenceRequest, SequenceUpdate
from jumar.engine.policy import FairQueue, StepTimes, Ticket, by_rank
from jumar.engine.sequence import Sequence
from jumar.errors import RequestError
from jumar.steps import Adapter, Admission, Capacity, Chunk, StepPlan, StepResult

# The stages idle for about one plan as the pipe fills, so prompts are cut finer than the stages alone ask for.
_PROMPT_PLANS_PER_STAGE = 4
# They are cut no finer than this part of the budget, at which a device's products are still near their peak.
_FINEST_CUT = 8


class Scheduler:
    def __init__(
        self,
        capacity: Capacity,
        enable_prefix_caching: bool = True,
        longest_chunk: int = 0,
        load_adapter: Callable[[int, Adapter], object] | None = None,
    ) -> None:
        """`load_adapter` fills a slot on the workers, if the capacity has any."""
        self._load_adapter = load_adapter
        self._longest_chunk = max(longest_chunk or capacity.max_num_batched_tokens, capacity.least_chunk)
        self._capacity = capacity
        self._caching = enable_prefix_caching
        # Few enough that every running sequence gets a token in every step.
        self._max_running = min(capacity.max_num_seqs, capacity.max_num_batched_tokens)

        self._sequences: dict[int, Sequence] = {}  # waiting or running, in order of arrival
        self._tables = self._empty_tables()
        self._running: dict[int, Sequence] = {}  # by priority, then in order of admission
        self._queue = FairQueue()
        self._times = StepTimes(capacity.least_chunk)
        self._short_of_blocks = False  # the queue's head did not fit, and nothing has been released since

        # A release is kept until its plan's result is in, so that it can be sent again if the plan is lost.
        self._releases: list[int] = []
        self._releases_sent = 0
        self._steps_planned = 0
        self._steps_done = 0
        self._has_seen_drafts = False

        self._preemptions = 0
        self._prefix_queries = 0
        self._prefix_hits = 0

    def add(self, request: SequenceRequest) -> None:
        if request.seq_id in self._sequences:
            raise RequestError(f"Sequence id {request.seq_id} is in use; give each sequence its own.")
        if not 0 < len(request.prompt) <= self._capacity.max_model_len:
            raise RequestError(
                f"The prompt has {len(request.prompt)} tokens; give 1 to {self._capacity.max_model_len}.",
                field="prompt",
            )
        if not self._sequences:
            self._queue = FairQueue()  # Ctrl-C in an earlier `add` or `abort` may have left a ticket behind
        seq = Sequence(request, self._capacity.max_model_len)
        self._enqueue(seq)
        self._sequences[seq.seq_id] = seq

    def abort(self, seq_id: int) -> None:
        """Drop a sequence, with whatever is in flight for it. An unknown or finished one is ignored."""
        if seq := self._sequences.pop(seq_id, None):
            self._queue.leave(seq.ticket)
            self._short_of_blocks = False  # it may have been the one that did not fit
            if seq_id in self._running:
                self._release(seq)

    def fail(self, failures: dict[int, str]) -> list[SequenceUpdate]:
        """End sequences with an error each. Before `update`, so that their step's blocks are never cached."""
        updates = []
        for seq_id, error in failures.items():
            if seq := self._sequences.get(seq_id):
                cached = seq.cached_tokens or 0
                updates.append(
                    SequenceUpdate(seq_id, [], finish_reason="error", cached_tokens=cached, error=error)
                )
                self.abort(seq_id)
        return updates

    def propose(self, seq_id: int, draft: Iterable[int]) -> None:
        """Offer a draft of the tokens after those reported so far; the next chunk that samples verifies them.

        Drafts use only what a step has left over, so they may be cut short. An empty one is ignored.
        """
        seq = self._sequences.get(seq_id)
        if seq is not None:
            seq.draft = list(draft) or seq.draft
            self._has_seen_drafts = True

    def look_ahead(self, chunk: Chunk, positions: int) -> int:
        """Give a chunk of the latest plan free blocks for up to that many more positions; returns how many."""
        seq = self._running[chunk.seq_id]
        positions = min(positions, min(seq.max_positions, self._tables.reach(seq)) - seq.scheduled)
        chunk.new_blocks = [*chunk.new_blocks, *self._tables.grow(seq, seq.scheduled + positions)]
        return positions

    def has_work(self) -> bool:
        return bool(self._sequences or self._releases)

    def schedule(self) -> StepPlan:
        """Plan the next step. Unless the plan is empty, it must be run, and its result given to `update`."""
        plan = StepPlan()
        if self._queue.waiting and (self._short_of_blocks or len(self._running) == self._max_running):
            self._share_seats()
        budget = self._fill(plan, self._capacity.max_num_batched_tokens)
        if self._has_seen_drafts:
            self._attach_drafts(plan, budget)
        self._tables.place(plan.chunks, self._running)
        plan.released = self._releases[self._releases_sent :]
        self._releases_sent = len(self._releases)
        if plan.chunks:
            self._steps_planned += 1
        return plan

    def update(self, plan: StepPlan, result: StepResult) -> list[SequenceUpdate]:
        """Take in the result of the oldest plan in flight."""
        del self._releases[: len(plan.released)]
        self._releases_sent -= len(plan.released)
        step = self._steps_done
        if plan.chunks:
            self._steps_done += 1

        updates = []
        for chunk, sampled in zip(plan.chunks, result.tokens, strict=True):
            seq = self._running.get(chunk.seq_id)
            if seq is None or seq.first_valid_step > step:
                # Released or set back since. If it goes on it will sample these tokens again, from the same seed.
                continue
            if chunk.score_prompt:
                seq.add_prompt_scores(chunk.start, result.prompt_scores[seq.seq_id])
            rejected = chunk.samples - len(sampled)
            seq.scheduled -= rejected
            confirmed = chunk.start + chunk.count - rejected
            if not sampled and confirmed < seq.max_len:
                if chunk.samples:  # it runs again, and later plans have built on a token that never came
                    seq.draft, seq.scheduled, seq.first_valid_step = [], confirmed, self._steps_planned
                self._tables.publish(seq, confirmed)
                continue
            update = seq.advance(sampled, result.scores.get(seq.seq_id))
            update.pooled = result.pooled.get(seq.seq_id)
            updates.append(update)
            # Draft tokens accepted after a stop token have KV, but are no part of the sequence.
            self._tables.publish(seq, min(confirmed, len(seq.tokens)))
            if update.finish_reason is not None:
                self.abort(seq.seq_id)
        return updates

    def record_time(self, plan: StepPlan, seconds: float) -> None:
        """Learn from how long a plan took."""
        if plan.chunks and None not in self._queue.groups:
            self._times.record(plan.chunks, seconds)

    def recover(self) -> None:
        """Give up the plans in flight and all KV. Unfinished sequences resume from their reported tokens.

        Everything is rebuilt rather than undone, because an interrupt can also land inside this class.
        """
        self._releases += self._running
        self._releases_sent = 0
        self._steps_done = self._steps_planned
        self._tables = self._empty_tables()
        self._running = {}
        self._queue = FairQueue()
        for seq in self._sequences.values():
            seq.blocks = []
            self._enqueue(seq)

    def reset_prefix_cache(self) -> None:
        self._tables.unpublish_all()

    def stats(self) -> EngineStats:
        return EngineStats(
            running=len(self._running),
            waiting=len(self._queue.waiting),
            used_blocks=self._tables.num_used,
            total_blocks=self._capacity.num_blocks,
            preemptions=self._preemptions,
            prefix_queries=self._prefix_queries,
            prefix_hits=self._prefix_hits,
        )

    def _enqueue(self, seq: Sequence) -> None:
        tokens, size, choice = len(seq.tokens), self._capacity.block_size, 0
        if seq.group is not None and self._tables.reads_cache(seq):
            # Only what the cache lacks makes a prompt long. A later choice will find the first one's blocks.
            choice = seq.sampling.choice
            hits = (tokens - 1) // size if choice else len(self._tables.cached_prefix(seq) or ())
            tokens -= hits * size
        seq.ticket = self._queue.enter(seq.seq_id, seq.group, seq.priority, tokens, choice)

    def _share_seats(self) -> None:
        queue = self._queue
        if queue.is_uneven and (ticket := queue.claim_seat([seq.ticket for seq in self._running.values()])):
            self._preempt(self._running[ticket.seq_id])

    def _fill(self, plan: StepPlan, budget: int) -> int:
        """Add the step's chunks to the plan. Returns the budget that is left."""
        return self._run(plan, list(self._running.values()), budget)

    def _run(self, plan: StepPlan, sequences: list[Sequence], budget: int) -> int:
        """Plan the decodes among these running sequences, and then their prompts and the queue's."""
        prompts, size = [], self._capacity.block_size
        for seq in sequences:
            if seq.seq_id not in self._running:
                continue  # preempted just now
            if (count := seq.runnable_positions()) > 1:
                prompts.append(seq)
            elif count and seq.scheduled < len(seq.blocks) * size:
                plan.chunks.append(seq.next_chunk(1, []))
            elif count and self._make_room(seq, seq.scheduled + 1):
                plan.chunks.append(seq.next_chunk(1, self._tables.grow(seq, seq.scheduled + 1)))
        budget -= len(plan.chunks)
        prompts = [seq for seq in prompts if seq.seq_id in self._running]
        queued = self._queue.waiting[: self._max_running - len(self._running)]
        return self._run_prompts(plan, prompts, queued, budget) if budget and (prompts or queued) else budget

    def _make_room(self, seq: Sequence, positions: int) -> bool:
        """Preempt later sequences until `positions` fit. The last keeps its blocks and waits instead.

        The first is never preempted and the pool can hold any one sequence, so the first always advances.
        """
        while self._tables.reach(seq) < positions:
            last = next(reversed(self._running.values()))
            if last is seq:
                return False
            self._preempt(last)
        return True

    def _preempt(self, seq: Sequence) -> None:
        self._release(seq)
        self._queue.unseat(seq.ticket)
        self._preemptions += 1

    def _run_prompts(self, plan: StepPlan, begun: list[Sequence], queued: list[Ticket], budget: int) -> int:
        tables, groups = self._tables, self._queue.groups
        seconds = math.inf if None in groups else self._times.for_prompts(plan.chunks, len(groups) == 1)
        leader, headroom, images_wait, self._short_of_blocks = None, None, False, False
        for ticket in sorted([seq.ticket for seq in begun] + queued, key=by_rank):
            seq, new_blocks = self._sequences[ticket.seq_id], []
            if seq.seq_id not in self._running:
                if self._short_of_blocks or (hits := tables.prefix_to_enter_with(seq)) is None:
                    continue  # waiting for a prefix or a slot, it keeps its seat and its place in the queue
                if seq.images and (images_wait or any(s.is_amid_images for s in self._running.values())):
                    images_wait = True  # a worker keeps the embeddings of only one prompt's image
                    continue
                # A spare block for each sequence that may need one, or a newcomer would soon be preempted.
                if headroom is None:
                    headroom = sum(map(tables.may_outgrow, self._running.values()))
                headroom += tables.may_outgrow(seq)
                if not tables.fits(seq, hits, headroom):
                    self._short_of_blocks = True
                    continue
                plan.admitted.append(self._admit(seq, hits))
                new_blocks = list(seq.blocks)
            count = min(seq.runnable_positions(), budget, self._longest_chunk)
            if seconds < math.inf:
                count, seconds = self._times.fit(seconds, seq.scheduled, count, seq.needs_prompt_scores)
            plan.chunks.append(seq.next_chunk(count, new_blocks))
            self._queue.serve(ticket, len(seq.tokens) - seq.scheduled)
            leader = leader or ticket
            budget -= count
            if not budget or seconds <= 0:
                break
        if leader and seconds < math.inf:
            self._queue.end_step(leader, [seq.ticket for seq in begun if seq.scheduled < len(seq.tokens)])
        return budget

    def _admit(self, seq: Sequence, hits: list[int]) -> Admission:
        last = next(reversed(self._running.values()), seq)
        self._running[seq.seq_id] = seq
        if seq.priority < last.priority:
            self._running = dict(sorted(self._running.items(), key=lambda item: item[1].priority))
        self._tables.open(seq, hits)
        seq.first_valid_step = self._steps_planned
        seq.scheduled = len(hits) * self._capacity.block_size
        seq.tokens_sent = len(seq.tokens)
        self._queue.seat(seq.ticket)
        if seq.cached_tokens is None:
            seq.cached_tokens = seq.scheduled
            if self._tables.reads_cache(seq):
                self._prefix_queries += seq.prompt_len
                self._prefix_hits += seq.cached_tokens
        return Admission(seq.seq_id, list(seq.tokens), seq.prompt_len, seq.sampling, seq.images_to_send())

    def _attach_drafts(self, plan: StepPlan, budget: int) -> None:
        """Spend what is left on drafts, so that a draft never displaces or preempts certain work."""
        budget = min(budget, self._capacity.max_samples - len(plan.chunks))
        for chunk in plan.chunks:
            seq = self._running[chunk.seq_id]
            if not (seq.draft and chunk.samples):
                continue
            count = self._tables.room_for_draft(chunk, self.look_ahead(chunk, min(len(seq.draft), budget)))
            chunk.draft = seq.draft[:count]
            chunk.count += count
            chunk.samples += count
            seq.scheduled += count
            budget -= count

    def _release(self, seq: Sequence) -> None:
        self._releases.append(seq.seq_id)
        del self._running[seq.seq_id]
        self._tables.close(seq)
        self._short_of_blocks = False

    def _empty_tables(self) -> BlockTables:
        if self._capacity.max_loras and self._load_adapter:
            from jumar.engine.adapters import tables_with_adapters

            return tables_with_adapters(self._capacity, self._caching, self._load_adapter, self._sequences)
        if self._capacity.is_hybrid:
            return HybridTables(self._capacity, self._caching)
        return BlockTables(self._capacity.num_blocks, self._capacity.block_size, self._caching)


class PipelineScheduler(Scheduler):
    """Keeps all stages of a pipeline busy, which takes as many plans of like size in flight.

    A sequence waits while its next token is in flight, as only the last stage would have that token in time.

    Each plan takes an equal share of all decodes, or less if that leaves some for stages that would be idle. That
    starves none: as many plans in a row as there are stages have no sequence in common, and have room for all.
    """

    def __init__(
        self,
        capacity: Capacity,
        enable_prefix_caching: bool,
        longest_chunk: int,
        stages: int,
        load_adapter: Callable[[int, Adapter], object] | None = None,
    ) -> None:
        super().__init__(capacity, enable_prefix_caching, longest_chunk, load_adapter)
        self._stages = stages

    def _fill(self, plan: StepPlan, budget: int) -> int:
        running = self._running.values()
        decodes = [seq for seq in running if len(seq.tokens) - seq.scheduled <= 1]
        prompts = [seq for seq in running if len(seq.tokens) - seq.scheduled > 1]
        ready = [seq for seq in decodes if seq.scheduled < len(seq.tokens)]
        idle_stages = max(1, self._stages - (self._steps_planned - self._steps_done))
        chosen = ready[: math.ceil(min(len(decodes) / self._stages, len(ready) / idle_stages))]

        admissible = self._queue.waiting[: self._max_running - len(running)]
        backlog = sum(len(seq.tokens) - seq.scheduled for seq in prompts)
        backlog += sum(len(self._sequences[ticket.seq_id].tokens) for ticket in admissible)
        prompt_rows = max(
            math.ceil(budget / _FINEST_CUT), backlog // (_PROMPT_PLANS_PER_STAGE * self._stages)
        )
        allowed = min(budget, len(chosen) + prompt_rows)

        left = self._run(plan, prompts + chosen, allowed)
        for chunk in plan.chunks:
            chunk.new_tokens = self._running[chunk.seq_id].take_unsent_tokens()
        return budget - allowed + left
