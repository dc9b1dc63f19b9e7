"""How the layers are divided among the stages of a pipeline, and what cannot be."""

import os
from dataclasses import replace

import torch

from jumar.errors import ConfigError
from jumar.models.pipeline import balanced_counts, layer_costs, stages_of
from jumar.ops.group import Group
from jumar.ops.operators import Operators
from jumar.worker.spec import DTYPES, WorkerSpec

_PARTITION = "VLLM_PP_LAYER_PARTITION"


def with_stages(spec: WorkerSpec) -> WorkerSpec:
    options, stages = spec.options, spec.options.pipeline_parallel_size
    if options.speculation and options.speculation.runs_a_model:
        raise ConfigError(
            f"pipeline_parallel_size does not combine with speculative_config's method "
            f"{options.speculation.method}. Choose ngram, or split the model with tensor_parallel_size."
        )
    dtype = DTYPES.get(options.dtype, spec.stored_as)
    whole = spec.build(Operators(torch.device("cpu")), dtype, Group())
    costs = layer_costs(whole, with_head=not spec.model.pooling)
    if stages > len(costs):
        raise ConfigError(
            f"pipeline_parallel_size={stages} is more than the model's {len(costs)} layers, and every stage "
            f"needs one. Use at most {len(costs)}."
        )
    counts = _chosen_counts(len(costs), stages) or balanced_counts(costs, stages)
    return replace(spec, stages=stages_of(counts))


def _chosen_counts(layers: int, stages: int) -> list[int] | None:
    if not (text := os.environ.get(_PARTITION, "").strip()):
        return None
    try:
        counts = [int(count) for count in text.split(",")]
    except ValueError:
        counts = []
    if len(counts) != stages or min(counts) < 1 or sum(counts) != layers:
        example = ",".join(map(str, balanced_counts([1] * layers, stages)))
        raise ConfigError(
            f"{_PARTITION}={text!r} must list {stages} positive numbers, one for each stage, that add up to the "
            f"model's {layers} layers, as in {example}. Unset it to have the stages balanced."
        )
    return counts
