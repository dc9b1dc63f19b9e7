"""Fitting the weights, the KV cache and the context into memory, before any weight is fetched."""

import os
from dataclasses import dataclass

from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.errors import ConfigError
from jumar.logs import format_bytes
from jumar.ops.backend import Backend, Memory
from jumar.steps import Capacity

_MOST_SLOTS = 2**31 - 1  # slots are int32


@dataclass(frozen=True)
class Footprint:
    """One rank's needs, in bytes."""

    weights: int
    cache_per_token: int
    work_per_row: int
    work_per_sample: int


@dataclass(frozen=True)
class Sizing:
    capacity: Capacity
    footprint: Footprint
    shortened_from: int | None
    """The model's own context length, if it did not fit."""

    @property
    def cache_tokens(self) -> int:
        return self.capacity.num_blocks * self.capacity.block_size

    @property
    def cache_bytes(self) -> int:
        return self.cache_tokens * self.footprint.cache_per_token


def _context_length(options: EngineOptions, model: ModelConfig) -> int:
    length = options.max_model_len or model.max_model_len
    if length > model.max_model_len and os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "0") == "0":
        raise ConfigError(
            f"max_model_len={length} is longer than the {model.max_model_len} tokens that {model.name} was made "
            f"for. Use max_model_len={model.max_model_len}, or add rotary scaling with hf_overrides."
        )
    return length


def _room_for_cache(options: EngineOptions, memory: Memory, weights: int, work: int) -> int:
    allowed = int(memory.total * options.gpu_memory_utilization)
    # As in vLLM, a cache size that the user names is not held to gpu_memory_utilization.
    named_size = options.kv_cache_memory_bytes or options.num_gpu_blocks_override
    usable = memory.free if named_size else min(memory.free, allowed)
    if weights + work >= usable:
        remedy = "Raise gpu_memory_utilization" if usable < memory.free else "Free some memory"
        raise ConfigError(
            f"The model does not fit: its weights take {format_bytes(weights)} and a step {format_bytes(work)}, "
            f"but {format_bytes(usable)} of memory is usable. {remedy}, lower max_num_seqs and "
            "max_num_batched_tokens, or choose a smaller model or a 16-bit dtype."
        )
    return usable - weights - work


def fit(
    options: EngineOptions,
    model: ModelConfig,
    backend: type[Backend],
    memory: Memory,
    footprint: Footprint,
    ranks: int = 1,
) -> Sizing:
    length = _context_length(options, model)
    block_size = options.block_size or backend.default_block_size
    sequences = options.max_num_seqs or backend.default_max_num_seqs
    rows = options.max_num_batched_tokens or max(backend.default_max_num_batched_tokens, sequences)
    sequences = min(sequences, rows)

    work = rows * footprint.work_per_row + sequences * footprint.work_per_sample
    block_bytes = block_size * footprint.cache_per_token
    affordable = _room_for_cache(options, memory, footprint.weights, work) // block_bytes
    if options.num_gpu_blocks_override:
        limited_by, blocks = "num_gpu_blocks_override", options.num_gpu_blocks_override
    elif options.kv_cache_memory_bytes:
        limited_by, blocks = "kv_cache_memory_bytes", options.kv_cache_memory_bytes // block_bytes
    else:
        limited_by, blocks = "gpu_memory_utilization", affordable
        if backend.default_cache_limit:
            asked_for = -(-(options.max_model_len or 1) // block_size)
            blocks = min(blocks, max(backend.default_cache_limit // ranks // block_bytes, asked_for))
    if blocks > affordable:
        raise ConfigError(
            f"{limited_by} asks for a KV cache of {format_bytes(blocks * block_bytes)}, but there is room for "
            f"{affordable} blocks ({affordable * block_bytes} bytes) beside the weights. Lower it."
        )
    blocks = min(blocks, _MOST_SLOTS // block_size)
    tokens = blocks * block_size
    if not blocks:
        raise ConfigError(
            f"The KV cache has no room for one block of {block_bytes} bytes. Raise {limited_by}."
        )
    if tokens < length and options.max_model_len:
        raise ConfigError(
            f"max_model_len={length} needs a KV cache of {format_bytes(length * footprint.cache_per_token)}, but "
            f"it has {format_bytes(blocks * block_bytes)}. Use max_model_len={tokens}, or raise {limited_by}."
        )
    capacity = Capacity(min(length, tokens), sequences, rows, block_size, blocks, max_samples=sequences)
    return Sizing(capacity, footprint, length if tokens < length else None)
