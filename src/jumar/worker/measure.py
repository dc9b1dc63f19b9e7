"""Measuring the memory that steps take, by running the largest ones on a scratch cache."""

from dataclasses import replace
from itertools import cycle, islice

from jumar.config.pooling import PoolingSpec
from jumar.steps import Admission, Capacity, Chunk, SamplingSpec, StepPlan

PLAIN = SamplingSpec(temperature=1, top_p=0.9)
COSTLIEST = replace(PLAIN, repetition_penalty=1.1, logprobs=1)
"""Penalties and logprobs each work on a copy of the logits."""
POOLED = SamplingSpec(pooling=PoolingSpec("ALL"))
"""Every row goes through the head."""


def with_scratch_cache(capacity: Capacity) -> Capacity:
    """Enough blocks for one step."""
    blocks = capacity.max_num_batched_tokens // capacity.block_size + capacity.max_num_seqs
    return replace(capacity, num_blocks=min(blocks, capacity.num_blocks))


def fullest_plan(capacity: Capacity, rows: int, sampling: SamplingSpec, vocab_size: int) -> StepPlan:
    """As many prompts as may sample at once, which share `rows` rows. They share blocks too, if those are few."""
    plan, sequences = StepPlan(), min(rows, capacity.max_num_seqs)
    tokens, blocks = cycle(range(vocab_size)), cycle(range(capacity.num_blocks))
    for seq_id in range(sequences):
        count = min((rows + seq_id) // sequences, capacity.max_model_len)
        own_blocks = list(islice(blocks, -(-count // capacity.block_size)))
        plan.admitted.append(Admission(seq_id, list(islice(tokens, count)), count, sampling))
        samples = 0 if sampling.pooling else min(count, (capacity.max_samples + seq_id) // sequences)
        plan.chunks.append(Chunk(seq_id, 0, count, own_blocks, samples, draft=[0] * (samples - 1)))
    return plan
