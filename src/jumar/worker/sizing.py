"""How large a KV cache and how long a context a device has room for, given a rank's needs. No torch."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, replace

from jumar.config.environment import allows_any_length
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.errors import ConfigError
from jumar.logs import format_bytes
from jumar.ops.limits import Defaults, Memory
from jumar.steps import Capacity
from jumar.worker.hybrid_sizing import least_window_blocks, with_states, with_window

_MOST_DRAFT_ROWS = 256  # with more, a step is compute-bound on any device, and each takes a row of logits
_LONGEST_WHOLE_PROMPT = 8192  # by default, as every step's buffers must have room for one
_SCRATCH_BLOCK_SIZE = 16  # as what a prompt leaves of its last block is lost to the step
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
    work_per_sequence: int = 0
    """Its token counts and biases."""
    most_slots: int = 2**31 - 1
    """Not in bytes: how many tokens the device's operators can address in one layer's cache."""
    window_per_token: int = 0
    """The part of `cache_per_token` that is for sliding-window layers."""
    window: int = 0
    """Not in bytes: the widest of their windows."""
    state: int = 0
    """One slot of recurrent state."""
    is_recurrent: bool = False
    """Also where only another stage of the pipeline has any."""

    def cache_bytes(self, capacity: Capacity) -> int:
        """The KV cache and the recurrent states."""
        windowed = self.window_per_token if capacity.window else 0
        blocks = (
            capacity.num_blocks * (self.cache_per_token - windowed) + capacity.num_window_blocks * windowed
        )
        return blocks * capacity.block_size + capacity.num_states * self.state


@dataclass(frozen=True)
class Sizing:
    """The capacity that fits, and what it was worked out from."""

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
        return self.footprint.cache_bytes(self.capacity)

    def reported(self, ranks: Sequence[Footprint]) -> Capacity:
        """The capacity, with the sizes for reports summed over a replica's ranks."""
        return replace(
            self.capacity,
            weight_bytes=sum(rank.weights for rank in ranks),
            kv_bytes_per_token=sum(rank.cache_bytes(self.capacity) for rank in ranks) // self.cache_tokens,
        )


def _usable_memory(options: EngineOptions, memory: Memory) -> int:
    # As in vLLM, a cache size that the user names is not held to gpu_memory_utilization.
    if options.kv_cache_memory_bytes or options.num_gpu_blocks_override:
        return memory.free
    return min(memory.free, int(memory.total * options.gpu_memory_utilization))


def _check_context(model: ModelConfig, length: int, room: int, steady_room: int, remedy: str) -> None:
    """Refuse too long a context. The cache has `room` tokens now, and `steady_room` on any later start."""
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
    backend: type[Defaults],
    memory: Memory,
    footprint: Footprint,
    ranks: int = 1,
) -> Sizing:
    block_size = options.block_size or backend.default_block_size
    sequences = options.max_num_seqs or backend.default_max_num_seqs
    rows = options.max_num_batched_tokens or max(backend.default_max_num_batched_tokens, sequences)
    if not model.is_causal:
        block_size = options.block_size or min(block_size, _SCRATCH_BLOCK_SIZE)
        rows = _rows_for_whole_prompts(options, model, rows, block_size)
    sequences = min(sequences, rows)
    drafts = sequences * options.speculation.num_speculative_tokens if options.speculation else 0
    samples = min(sequences + min(drafts, _MOST_DRAFT_ROWS), rows)

    estimate = rows * footprint.work_per_row + samples * footprint.work_per_sample
    estimate += sequences * footprint.work_per_sequence
    work = (footprint.measured_work or estimate) + footprint.image_work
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

    length = options.max_model_len or model.max_model_len
    in_flight = (
        options.pipeline_parallel_size if options.pipeline_parallel_size > 1 else backend.steps_in_flight
    )
    loras = options.max_loras if options.enable_lora else 0
    limits = Capacity(
        length, sequences, rows, block_size, 0, samples, steps_in_flight=in_flight, max_loras=loras
    )
    named, default_limit = _named_size(options, footprint, limits), backend.default_cache_limit
    if named:
        named_by = "num_gpu_blocks_override" if options.num_gpu_blocks_override else "kv_cache_memory_bytes"
        remedy = f"raise {named_by}"
        if named > usable - fixed:
            affordable = (usable - fixed) // (block_size * footprint.cache_per_token or 1)
            raise ConfigError(
                f"{named_by} asks for a KV cache of {format_bytes(named)}, but there is room for {affordable} blocks "
                f"({affordable * block_size * footprint.cache_per_token} bytes) beside the weights. Lower it."
            )
    limit = default_limit // ranks if default_limit and not named else math.inf
    budget = usable - fixed if options.num_gpu_blocks_override else named or usable - fixed
    if not model.is_causal:  # its KV is of no use after the step
        footprint = replace(footprint, most_slots=min(footprint.most_slots, rows))
    capacity = _divide(options, footprint, limits, budget, limit)
    if capacity.num_blocks < 1:
        needed = footprint.cache_bytes(replace(capacity, num_blocks=1))
        raise ConfigError(f"The KV cache has no room for one block of {needed} bytes; {remedy}.")

    tokens = capacity.num_blocks * block_size
    if options.max_model_len:
        steady = _divide(
            options, footprint, limits, int(memory.free * _STEADY_SHARE) - fixed, limit
        ).num_blocks
        _check_context(model, length, tokens, min(tokens, max(1, steady) * block_size), remedy)
    context = min(length, tokens)
    capacity = replace(capacity, max_model_len=context, least_chunk=1 if model.is_causal else context)
    return Sizing(capacity, footprint, length if tokens < length else None)


def _rows_for_whole_prompts(options: EngineOptions, model: ModelConfig, rows: int, block_size: int) -> int:
    """A step's rows, in whole blocks, for a model whose prompts cannot be cut into chunks."""
    if not options.max_num_batched_tokens:
        asked = options.max_model_len or _LONGEST_WHOLE_PROMPT
        rows = max(rows, asked if allows_any_length() else min(asked, model.max_model_len))
    elif rows < (options.max_model_len or 0):
        raise ConfigError(
            f"{model.name} attends in both directions, so a step must hold a whole prompt. Raise "
            f"max_num_batched_tokens={rows} to max_model_len, {options.max_model_len}, or leave it out."
        )
    return -(-rows // block_size) * block_size


def _named_size(options: EngineOptions, footprint: Footprint, limits: Capacity) -> int:
    """The bytes of the cache size that the user named, in whole blocks, or 0."""
    block_bytes = max(1, limits.block_size * footprint.cache_per_token)
    if options.num_gpu_blocks_override:
        return options.num_gpu_blocks_override * block_bytes
    named = options.kv_cache_memory_bytes or 0
    return named - named % block_bytes or named


def _divide(
    options: EngineOptions, footprint: Footprint, capacity: Capacity, budget: int, limit: float
) -> Capacity:
    """Spend `budget` bytes on states and blocks. Neither passes `limit`, unless the length asked for takes more."""
    size, override = capacity.block_size, options.num_gpu_blocks_override
    block_bytes = max(1, size * footprint.cache_per_token)
    asked = override or -(-(options.max_model_len or 1) // size)
    if footprint.is_recurrent:
        share = int(min(budget // 2, budget - asked * block_bytes, limit))
        capacity = with_states(capacity, share // max(1, footprint.state))
        budget -= capacity.num_states * footprint.state

    # Window blocks of their own pay only for contexts longer than one sequence's share of them.
    sliding, windowed = replace(capacity, window=footprint.window), size * footprint.window_per_token
    full, least = size * footprint.cache_per_token - windowed, least_window_blocks(sliding)
    if sliding.window and not override and least < min(capacity.max_model_len // size, budget // block_bytes):
        budget = int(min(budget, max(limit, max(asked, least) * full + least * windowed)))
        capacity = with_window(sliding, budget, full, windowed, bool(options.max_model_len))
    else:
        blocks = int(min(budget, max(limit, asked * block_bytes))) // block_bytes
        capacity = replace(capacity, num_blocks=min(blocks, override or blocks))
    most = footprint.most_slots // size
    return replace(
        capacity,
        num_blocks=min(capacity.num_blocks, most),
        num_window_blocks=min(capacity.num_window_blocks, most),
    )


def fit_stages(
    options: EngineOptions,
    model: ModelConfig,
    backend: type[Defaults],
    stages: Sequence[tuple[Memory, Footprint]],
    ranks: int,
) -> Sizing:
    """Size a pipeline's cache. All stages have the same blocks, so the tightest stage sets their number."""

    is_recurrent = any(footprint.is_recurrent for _, footprint in stages)

    def fit_stage(stage: int, window: int) -> Sizing:
        memory, footprint = stages[stage]
        footprint = replace(footprint, window=window, is_recurrent=is_recurrent)
        try:
            return replace(fit(options, model, backend, memory, footprint, ranks), stage=stage)
        except ConfigError as error:
            raise ConfigError(f"In pipeline stage {stage}: {error}") from None

    def spare_tokens(stage: int) -> float:
        memory, footprint = stages[stage]
        taken = footprint.weights + footprint.image_work + (footprint.measured_work or 0)
        return (_usable_memory(options, memory) - taken) / max(1, footprint.cache_per_token)

    if len(stages) == 1:
        return fit(options, model, backend, *stages[0], ranks)
    # The tightest first, so that the size which an error suggests suits the others too.
    order = sorted(range(len(stages)), key=spare_tokens)
    sizings = [fit_stage(stage, max(footprint.window for _, footprint in stages)) for stage in order]
    if len({sizing.capacity.window for sizing in sizings}) > 1:  # a stage has no room for window blocks
        sizings = [fit_stage(stage, 0) for stage in order]
    least = Capacity(*map(min, *(astuple(sizing.capacity) for sizing in sizings)))
    return replace(min(sizings, key=lambda sizing: sizing.capacity.num_blocks), capacity=least)


@dataclass(frozen=True)
class MemoryProfile:
    """What a rank knows of its device and its needs before it has any weights."""

    device: str
    dtype: str
    cache_dtype: str
    memory: Memory
    footprint: Footprint
    attention: frozenset[str]
    notes: tuple[str, ...]
    modules: frozenset[str] = frozenset()
    """In a pipeline, those of this stage."""

    def with_draft(self, draft: "MemoryProfile") -> "MemoryProfile":
        """A draft model's layers all lie on the target's full blocks."""
        own, added = self.footprint, draft.footprint
        footprint = replace(
            own,
            weights=own.weights + added.weights,
            cache_per_token=own.cache_per_token + added.cache_per_token,
            work_per_row=own.work_per_row + added.work_per_row,
            work_per_sample=own.work_per_sample + added.work_per_sample,
            most_slots=min(own.most_slots, added.most_slots),
        )
        notes = tuple(f"The draft model: {note}" for note in draft.notes if note not in self.notes)
        return replace(
            self, footprint=footprint, attention=self.attention | draft.attention, notes=self.notes + notes
        )

    def as_stage(self, modules: Iterable[str], is_last: bool, in_transit_per_row: int) -> "MemoryProfile":
        footprint = replace(
            self.footprint,
            work_per_row=self.footprint.work_per_row + in_transit_per_row,
            work_per_sample=self.footprint.work_per_sample * is_last,
            work_per_sequence=self.footprint.work_per_sequence * is_last,
        )
        return replace(self, footprint=footprint, modules=frozenset(modules))

    def workspaces(self, now: Memory, capacity: Capacity) -> int:
        """What the device's libraries have kept since this profile: all but the weights and the cache."""
        cache = self.footprint.cache_bytes(capacity)
        return max(0, self.memory.free - now.free - self.footprint.weights - cache)
