"""The start-up log."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jumar.config.compilation import GraphSettings
from jumar.config.graphs import GraphMode
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.logs import format_bytes, log
from jumar.quantization import format_of
from jumar.worker.sizing import MemoryProfile, Sizing

if TYPE_CHECKING:  # these import torch, which a cached start does not
    from jumar.graphs.plan import GraphPlan
    from jumar.worker.spec import WorkerSpec

_SHOWN_HAZARDS = 5


def option_notes(profile: MemoryProfile, sizing: Sizing, compilation: GraphSettings) -> list[str]:
    """Where the engine departs from what the model or the user's options say."""
    notes = list(profile.notes)
    if sizing.shortened_from:
        is_step = sizing.capacity.least_chunk == sizing.capacity.max_num_batched_tokens > 1
        room, option = (
            ("one step", "max_num_batched_tokens") if is_step else ("the KV cache", "kv_cache_memory_bytes")
        )
        notes.append(
            f"The context is shortened from {sizing.shortened_from:,} to {sizing.capacity.max_model_len:,} tokens "
            f"to fit {room}. Set max_model_len or {option} for more."
        )
    capacity = sizing.capacity
    if capacity.window:
        notes.append(
            f"Sliding-window layers keep the last {capacity.window:,} tokens of a sequence, and have room for "
            f"{capacity.num_window_blocks * capacity.block_size:,} in all."
        )
    if capacity.num_states:
        notes.append(
            f"Recurrent state takes {format_bytes(capacity.num_states * sizing.footprint.state)} of the KV cache's "
            f"memory: {capacity.num_states} slots, for {capacity.max_num_seqs} sequences at a time and their snapshots."
        )
    if compilation.ignored:
        notes.append(
            f"These keys of compilation_config have no effect: {', '.join(map(str, compilation.ignored))}."
        )
    return notes


def describe_stages(spec: WorkerSpec, sizing: Sizing) -> str:
    counts = ", ".join(str(len(stage.layers)) for stage in spec.stages)
    return f"{len(spec.stages)} stages with {counts} layers; sizes are those of stage {sizing.stage}, the tightest"


def log_memory(
    profile: MemoryProfile,
    sizing: Sizing,
    options: EngineOptions,
    model: ModelConfig,
    compilation: GraphSettings,
) -> None:
    length = sizing.capacity.max_model_len
    ranks = options.ranks
    log.info(
        "device: %s%s", profile.device, f" for each of {ranks} ranks; sizes below are per rank" * (ranks > 1)
    )
    stored = format_of(model.quantization).describe(profile.dtype)
    log.info("weights: %s in %s", format_bytes(sizing.footprint.weights), stored)
    log.info(
        "KV cache: %s tokens (%s in %s), enough for %.1f requests of %s tokens",
        *(f"{sizing.cache_tokens:,}", format_bytes(sizing.cache_bytes), profile.cache_dtype),
        *(sizing.cache_tokens / length, f"{length:,}"),
    )
    for note in option_notes(profile, sizing, compilation):
        log.info("%s", note)


def describe_sizes(sizes: list[int]) -> str:
    if len(sizes) > 8:
        return f"{len(sizes)} sizes from {sizes[0]} to {sizes[-1]}"
    return f"size{'s' * (len(sizes) > 1)} {', '.join(map(str, sizes))}"


def graph_warnings(plan: GraphPlan, most_sequences: int) -> list[str]:
    lines = []
    if plan.fallbacks:
        lines += [f"The graph mode is {plan.mode.value}.", *(f"  {item}" for item in plan.fallbacks)]
    if plan.hazards:
        eager = f"{len(plan.hazard_pieces)} module(s) run eagerly between graphs:"
        found = list({(hazard.file, hazard.line): hazard for hazard in reversed(plan.hazards)}.values())[::-1]
        lines += [eager if plan.graphs else "Hazards:", *(f"  {hazard}" for hazard in found[:_SHOWN_HAZARDS])]
        lines += ["  The graph report lists the rest."] * (len(found) > _SHOWN_HAZARDS)
    warnings = ["\n".join(lines)] if lines else []
    if plan.graphs and plan.graphs[0].size < most_sequences:
        warnings.append(
            f"Batches of more than {plan.graphs[0].size} tokens have no graph and run eagerly, and max_num_seqs is "
            f"{most_sequences}. Add a larger capture size."
        )
    return warnings


def log_graphs(plan: GraphPlan, verified: bool, most_sequences: int) -> None:
    for warning in graph_warnings(plan, most_sequences):
        log.warning("%s", warning)
    if plan.mode is GraphMode.NONE:
        log.info("graphs: NONE")
    else:
        sizes = describe_sizes(sorted({key.size for key in plan.graphs}))
        log.info("graphs: %s, %s, %s", plan.mode.value, sizes, "verified" if verified else "not verified")
