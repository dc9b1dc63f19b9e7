"""What a rank knows before it has any weights."""

from dataclasses import dataclass

import torch

from jumar.errors import ModelError
from jumar.layers import Linear, OutputHead, SparseMLP
from jumar.layers.mla import LatentAttention
from jumar.loading.model_loader import weight_bytes
from jumar.models.tower import Tower
from jumar.ops.backend import Backend, Memory
from jumar.worker.sizing import Footprint
from jumar.worker.spec import WorkerSpec
from jumar.worker.step import Step


@dataclass(frozen=True)
class MemoryProfile:
    device: str
    dtype: str
    cache_dtype: str
    memory: Memory
    footprint: Footprint
    attention: frozenset[str]
    notes: tuple[str, ...]
    modules: frozenset[str] = frozenset()
    """In a pipeline, those of this stage."""


def take_survey(spec: WorkerSpec, backend: Backend, step: Step, cache_dtype: torch.dtype) -> MemoryProfile:
    footprint = _footprint(spec, step, cache_dtype)
    dtype, notes = step.model.context.dtype, []
    if spec.options.dtype == "auto" and dtype != spec.stored_as:
        notes.append(f"The checkpoint is in {_name(spec.stored_as)}; this device runs it in {_name(dtype)}.")
    caches = dict.fromkeys(layer.spec for layer in step.attention.values())
    block_size = spec.options.block_size or backend.default_block_size
    notes += backend.review_caches(caches, block_size, step.ops.activation_dtype, cache_dtype)
    names = _name(dtype), _name(cache_dtype)
    return MemoryProfile(
        backend.describe(), *names, backend.memory(), footprint, frozenset(step.attention), tuple(notes)
    )


def _footprint(spec: WorkerSpec, step: Step, cache_dtype: torch.dtype) -> Footprint:
    ops, model = step.ops, step.model
    cache = sum(ops.cache_bytes_per_token(layer.spec, cache_dtype) for layer in step.attention.values())
    if not cache:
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
        cache_per_token=cache,
        work_per_row=(widest + 6 * model.hidden_size) * ops.activation_dtype.itemsize,
        work_per_sample=4 * (model.hidden_size if spec.model.pooling else spec.model.vocab_size),
        image_work=sum(tower.work_bytes() for tower in model.children() if isinstance(tower, Tower)),
    )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
