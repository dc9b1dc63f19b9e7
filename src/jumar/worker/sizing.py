"""Fitting the weights, the KV cache and the context into memory, before any weight is fetched."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.config.vllm_environment import allows_any_length
from jumar.errors import ConfigError
from jumar.logs import format_bytes
from jumar.ops.backend import Backend, Memory
from jumar.steps import Capacity

_MOST_SLOTS = 2**31 - 1  # slots are int32
_MOST_DRAFT_ROWS = (
    256  # a step with more is bound by arithmetic on any device, and each takes a row of logits
)
_STEADY_SHARE = 0.98  # of free memory, which differs a little from one start to the next


@dataclass(frozen=True)
class Footprint:
    """One rank's needs, in bytes."""

    weights: int
    cache_per_token: int
    work_per_row: int
    work_per_sample: int
    measured_work: int | None = None
    """All but the weights and the cache: the largest step, the graphs and the libraries' workspaces."""
    image_work: int = 0
    """What the vision tower takes for the largest image, beside any step."""


@dataclass(frozen=True)
class Sizing:
    capacity: Capacity
    footprint: Footprint
    shortened_from: int | None
    """The model's own context length, if it did not fit."""
    stage: int = 0
    """In a pipeline, the stage that has room for the fewest blocks. The footprint is its own."""

    @property
    def cache_tokens(self) -> int:
        return self.capacity.num_blocks * self.capacity.block_size

    @property
    def cache_bytes(self) -> int:
        return self.cache_tokens * self.footprint.cache_per_token


def _usable_memory(options: EngineOptions, memory: Memory) -> int:
    # As in vLLM, a cache size that the user names is not held to gpu_memory_utilization.
    if options.kv_cache_memory_bytes or options.num_gpu_blocks_override:
        return memory.free
    return min(memory.free, int(memory.total * options.gpu_memory_utilization))


def _check_context(model: ModelConfig, length: int, room: int, steady_room: int, remedy: str) -> None:
    """`room` is the cache's size in tokens, of which `steady_room` will be there on the next start too."""
    longest = length if allows_any_length() else model.max_model_len
    if length > longest:
        problem = f"is longer than the {longest} tokens that {model.name} was made for"
        remedy = "add rotary scaling with hf_overrides"
    elif length > room:
        problem = f"does not fit the KV cache, which has room for {room} tokens"
    else:
        return
    working = min(longest, steady_room)
    raise ConfigError(f"max_model_len={length} {problem}. Use max_model_len={working}, or {remedy}.")


def fit(
    options: EngineOptions,
    model: ModelConfig,
    backend: type[Backend],
    memory: Memory,
    footprint: Footprint,
    ranks: int = 1,
) -> Sizing:
    block_size = options.block_size or backend.default_block_size
    sequences = options.max_num_seqs or backend.default_max_num_seqs
    rows = options.max_num_batched_tokens or max(backend.default_max_num_batched_tokens, sequences)
    sequences = min(sequences, rows)
    drafts = sequences * options.speculation.num_speculative_tokens if options.speculation else 0
    samples = min(sequences + min(drafts, _MOST_DRAFT_ROWS), rows)

    work = footprint.measured_work or rows * footprint.work_per_row + samples * footprint.work_per_sample
    work += footprint.image_work
    fixed, usable = footprint.weights + work, _usable_memory(options, memory)
    remedy = "raise gpu_memory_utilization" if usable < memory.free else "free some memory"
    if fixed >= usable:
        raise ConfigError(
            f"The model does not fit: its weights take {format_bytes(footprint.weights)} and a step "
            f"{format_bytes(work)}, but {format_bytes(usable)} of memory is usable. {remedy.capitalize()}, "
            f"lower {'max_pixels, ' if footprint.image_work else ''}max_num_seqs and max_num_batched_tokens, "
            "spread it over more devices with tensor_parallel_size or pipeline_parallel_size, or choose a "
            "smaller model or a 16-bit dtype."
        )

    block_bytes = block_size * footprint.cache_per_token
    blocks = affordable = (usable - fixed) // block_bytes
    if options.num_gpu_blocks_override or options.kv_cache_memory_bytes:
        named_by = "num_gpu_blocks_override" if options.num_gpu_blocks_override else "kv_cache_memory_bytes"
        blocks = options.num_gpu_blocks_override or (options.kv_cache_memory_bytes or 0) // block_bytes
        remedy = f"raise {named_by}"
        if blocks > affordable:
            raise ConfigError(
                f"{named_by} asks for a KV cache of {format_bytes(blocks * block_bytes)}, but there is room "
                f"for {affordable} blocks ({affordable * block_bytes} bytes) beside the weights. Lower it."
            )
    elif backend.default_cache_limit:
        asked_for = -(-(options.max_model_len or 1) // block_size)
        blocks = min(blocks, max(backend.default_cache_limit // ranks // block_bytes, asked_for))
    blocks = min(blocks, _MOST_SLOTS // block_size)
    if not blocks:
        raise ConfigError(f"The KV cache has no room for one block of {block_bytes} bytes; {remedy}.")

    length, tokens = options.max_model_len or model.max_model_len, blocks * block_size
    if options.max_model_len:
        steady_blocks = max(1, (int(memory.free * _STEADY_SHARE) - fixed) // block_bytes)
        _check_context(model, length, tokens, min(blocks, steady_blocks) * block_size, remedy)
    capacity = Capacity(min(length, tokens), sequences, rows, block_size, blocks, samples)
    return Sizing(capacity, footprint, length if tokens < length else None)


def fit_stages(
    options: EngineOptions,
    model: ModelConfig,
    backend: type[Backend],
    stages: Sequence[tuple[Memory, Footprint]],
    ranks: int,
) -> Sizing:
    """A block is the same tokens on every stage, so there are as many as the tightest stage can hold."""

    def fit_stage(stage: int) -> Sizing:
        try:
            return replace(fit(options, model, backend, *stages[stage], ranks), stage=stage)
        except ConfigError as error:
            raise ConfigError(f"In pipeline stage {stage}: {error}") from None

    def spare_tokens(stage: int) -> float:
        memory, footprint = stages[stage]
        taken = footprint.weights + footprint.image_work + (footprint.measured_work or 0)
        return (_usable_memory(options, memory) - taken) / footprint.cache_per_token

    if len(stages) == 1:
        return fit(options, model, backend, *stages[0], ranks)
    # The tightest first, so that the size which an error suggests suits the others too.
    sizings = [fit_stage(stage) for stage in sorted(range(len(stages)), key=spare_tokens)]
    return min(sizings, key=lambda sizing: sizing.capacity.num_blocks)
