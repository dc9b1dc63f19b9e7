"""What the workers will run, checked as far as it can be before any of them starts."""

from dataclasses import replace

import torch

from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.errors import ConfigError
from jumar.executor.draft import describe_draft
from jumar.executor.overrides import check_overrides
from jumar.executor.pipeline import with_stages
from jumar.loading.quantization import choose_quantization
from jumar.models.transformers.origin import choose_model_class
from jumar.ops.backend import Backend, find_backend
from jumar.ops.group import Group, Indivisible
from jumar.ops.operators import Operators
from jumar.worker.spec import WorkerSpec

_MOST_SUGGESTED_RANKS = 128


def make_spec(options: EngineOptions, model: ModelConfig, backend: type[Backend] | None = None) -> WorkerSpec:
    quantization = choose_quantization(
        model.quantization, options.quantization, options.load_format == "dummy"
    )
    # The overrides are already in `model`, and a function among them might not reach a child.
    options, model = replace(options, hf_overrides=None), replace(model, quantization=quantization)
    spec = WorkerSpec(
        options, model, choose_model_class(options, model), backend or find_backend(options.device)
    )
    if options.ranks > 1 and options.distributed_executor_backend == "uni":
        raise ConfigError("distributed_executor_backend='uni' runs one rank. Leave it out, or choose mp.")
    if options.pipeline_parallel_size > 1:
        spec = with_stages(spec)
    if options.tensor_parallel_size > 1:
        _check_ranks(spec, options.tensor_parallel_size)
    check_overrides(spec)
    return _with_draft(spec)


def _with_draft(spec: WorkerSpec) -> WorkerSpec:
    if spec.options.speculation and spec.model.pooling:
        raise ConfigError("speculative_config: a pooling model draws no tokens, so leave it out.")
    if (config := spec.options.speculation) and config.method == "mtp":
        # The head comes from the model's own files, and is shared among the ranks as the model is.
        options = replace(spec.options, speculative_config=None, enforce_eager=config.enforce_eager)
        return replace(spec, draft=replace(spec, options=options))
    if not (described := describe_draft(spec.options, spec.model)):
        return spec
    options, model = described
    draft = make_spec(replace(options, tensor_parallel_size=1), model, spec.backend)
    if (ranks := options.tensor_parallel_size) > 1:
        if obstacle := _obstacle(draft, ranks):
            raise ConfigError(
                f"speculative_config: the draft model does not fit {ranks} ranks: {obstacle}. "
                "Set draft_tensor_parallel_size to 1, and each rank holds all of it."
            )
        draft = replace(draft, options=replace(draft.options, tensor_parallel_size=ranks))
    return replace(spec, draft=draft)


def _obstacle(spec: WorkerSpec, ranks: int) -> Indivisible | None:
    """The layers know what they can share, so the way to ask is to lay the model out."""
    try:
        spec.build(Operators(torch.device("cpu")), torch.float32, Group(0, ranks))
    except Indivisible as error:
        return error
    return None


def _check_ranks(spec: WorkerSpec, ranks: int) -> None:
    if obstacle := _obstacle(spec, ranks):
        sizes = [str(size) for size in range(1, _MOST_SUGGESTED_RANKS + 1) if not _obstacle(spec, size)]
        raise ConfigError(
            f"tensor_parallel_size={ranks} does not fit: {obstacle}. Use one of: {', '.join(sizes)}."
        )
