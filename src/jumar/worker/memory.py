"""What a rank needs of its device's memory, estimated and measured."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle, islice

import torch

from jumar.config.model import ModelConfig
from jumar.config.pooling import PoolingSpec
from jumar.errors import ModelError
from jumar.layers import Linear, OutputHead, SparseMLP
from jumar.layers.mla import LatentAttention
from jumar.loading.model_loader import weight_bytes
from jumar.models.decoder import VisionTower
from jumar.ops.backend import Backend
from jumar.ops.packed import PackedOperators
from jumar.steps import Admission, Capacity, Chunk, SamplingSpec, StepPlan
from jumar.worker.hybrid_sizing import least_states
from jumar.worker.penalties import ROWS_PER_SEQUENCE
from jumar.worker.shard import ModelShard, ModelStep
from jumar.worker.sizing import Footprint, MemoryProfile

_PLAIN = SamplingSpec(temperature=1, top_p=0.9)
_COSTLIEST = replace(_PLAIN, repetition_penalty=1.1, logprobs=1)
"""Penalties and logprobs each work on a copy of the logits, and any penalty makes the whole table of counts."""
_POOLED = SamplingSpec(pooling=PoolingSpec("ALL"))
"""Every row goes through the head."""


def profile_shard(shard: ModelShard, backend: Backend) -> MemoryProfile:
    spec, step, cache_dtype = shard.spec, shard.step, shard.cache_dtype
    footprint = _footprint(spec.model, step, cache_dtype)
    dtype, notes = step.model.context.dtype, []
    if spec.options.dtype == "auto" and dtype != spec.stored_as:
        notes.append(f"The checkpoint is in {_name(spec.stored_as)}; this device runs it in {_name(dtype)}.")
    if isinstance(step.ops, PackedOperators):
        notes += [
            f"Some packed weights are expanded to {_name(dtype)}: {why}." for why in step.ops.expansions
        ]
    elif step.model.context.weight_format.has_packed_layers():
        notes.append(
            f"This device has no kernels for packed weights, so they are expanded to {_name(dtype)}."
        )
    caches = dict.fromkeys(layer.spec for layer in step.attention.values())
    block_size = spec.options.block_size or backend.default_block_size
    notes += backend.review_caches(caches, block_size, step.ops.activation_dtype, cache_dtype)
    names = _name(dtype), _name(cache_dtype)
    return MemoryProfile(
        backend.describe(), *names, backend.memory(), footprint, frozenset(step.attention), tuple(notes)
    )


def _footprint(config: ModelConfig, step: ModelStep, cache_dtype: torch.dtype) -> Footprint:
    ops, model = step.ops, step.model
    specs = list({layer.cache_key: layer.spec for layer in step.attention.values()}.values())
    if not specs and step.is_first_stage and step.is_last_stage and not step.recurrent:
        raise ModelError(f"{type(model).__name__} has no PagedAttention layer, so it keeps no KV cache.")
    layers = [m for m in model.modules() if not isinstance(m, OutputHead)]
    # A row's peak: the widest product, as much again for what is made from it, and a few hidden states.
    widest = max(
        [0]
        + [2 * sum(layer.output_sizes) for layer in layers if isinstance(layer, Linear)]
        + [layer.values_per_row() for layer in layers if isinstance(layer, SparseMLP | LatentAttention)]
    )
    return Footprint(
        weights=weight_bytes(model, model.context, model.checkpoint_name),
        cache_per_token=sum(ops.cache_bytes_per_token(spec, cache_dtype) for spec in specs),
        work_per_row=(widest + (6 + model.deepstack_layers) * model.hidden_size)
        * ops.activation_dtype.itemsize,
        work_per_sample=4 * (model.hidden_size if config.pooling else config.vocab_size),
        image_work=sum(tower.work_bytes() for tower in model.children() if isinstance(tower, VisionTower)),
        work_per_sequence=0 if config.pooling else ROWS_PER_SEQUENCE * 4 * config.vocab_size,
        most_slots=min(map(ops.most_cache_slots, specs), default=Footprint.most_slots),
        window_per_token=sum(
            ops.cache_bytes_per_token(spec, cache_dtype) for spec in specs if spec.frees_blocks
        ),
        window=max((spec.window or 0 for spec in specs if spec.frees_blocks), default=0),
        state=sum(4 * math.prod(layer.state_shape) for layer in step.recurrent.values()),
        is_recurrent=bool(step.recurrent),
    )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def with_scratch_cache(capacity: Capacity, blocks: int | None = None) -> Capacity:
    """The same limits, with only that many blocks, or enough for one step."""
    blocks = blocks or capacity.max_num_batched_tokens // capacity.block_size + capacity.max_num_seqs
    blocks = min(blocks, capacity.num_blocks, capacity.num_window_blocks or blocks)
    return replace(
        capacity,
        num_blocks=blocks,
        num_window_blocks=capacity.window and blocks,
        num_states=capacity.num_states and least_states(capacity),
    )


def peak_work(
    backend: Backend,
    execute: Callable[[StepPlan], object],
    model: ModelConfig,
    capacity: Capacity,
    graph_rows: int,
    is_draft: bool = False,
) -> int:
    """Measure the memory of the largest step and of the graphs, by running such steps on a scratch cache."""

    def peak(rows: int, sampling: SamplingSpec) -> int:
        plan = _fullest_plan(capacity, rows, _POOLED if model.pooling else sampling, model.vocab_size)
        return backend.peak_memory(partial(execute, plan))

    step = peak(capacity.max_num_batched_tokens, _PLAIN if is_draft else _COSTLIEST)
    # The graphs' pool stays beside what eager steps take, and is as large as its largest graph needs.
    return step + (peak(graph_rows, _PLAIN) + backend.graph_overhead if graph_rows else 0)


def _fullest_plan(capacity: Capacity, rows: int, sampling: SamplingSpec, vocab_size: int) -> StepPlan:
    """A plan of `rows` rows with as many prompts and samples as allowed. If blocks are few, they are shared."""
    plan, sequences = StepPlan(), min(rows, capacity.max_num_seqs)
    tokens, blocks = cycle(range(vocab_size)), cycle(range(capacity.num_blocks))
    for seq_id in range(sequences):
        count = min((rows + seq_id) // sequences, capacity.max_model_len)
        own_blocks = list(islice(blocks, -(-count // capacity.block_size)))
        plan.admitted.append(Admission(seq_id, list(islice(tokens, count)), count, sampling))
        samples = 0 if sampling.pooling else min(count, (capacity.max_samples + seq_id) // sequences)
        plan.chunks.append(Chunk(seq_id, 0, count, own_blocks, samples, draft=[0] * (samples - 1)))
    return plan
