"""Builds the spec of what the workers will run, and checks it as far as possible before any of them starts.

The layers know what they read, cost and can share, so the checks lay the model out, without weights.
"""

import os
from dataclasses import replace

import torch

from jumar.config.declarations import suggestion
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.config.reader import Key, noting_reads
from jumar.errors import ConfigError, MissingFeature, ModelError
from jumar.loading.hub import ModelSource
from jumar.loading.model_config import load_model_config, with_longrope
from jumar.models import is_builtin
from jumar.models.conversions import balanced_counts, layer_costs, stages_of
from jumar.models.registry import choose_model, through_transformers
from jumar.ops.backend import Backend, find_backend
from jumar.ops.group import Group, Indivisible
from jumar.ops.operators import Operators
from jumar.quantization import choose_quantization
from jumar.worker.spec import DTYPES, WorkerSpec

_MOST_PADDING = 512  # models of one family pad one tokenizer's vocabulary to different sizes
_PARTITION = "VLLM_PP_LAYER_PARTITION"
_READ_ELSEWHERE = {("dtype",), ("auto_map",)}
# The model reads these under their newer names.
_OLDER_SPELLINGS = {("rope_theta",), ("rope_scaling",), ("torch_dtype",), ("rope_parameters", "type")}
_MOST_SUGGESTED_RANKS = 128


def make_spec(options: EngineOptions, model: ModelConfig, backend: type[Backend] | None = None) -> WorkerSpec:
    quantization = choose_quantization(
        model.quantization, options.quantization, options.load_format == "dummy"
    )
    # The overrides are already in `model`, and a function among them might not reach a child.
    options, model = replace(options, hf_overrides=None), replace(model, quantization=quantization)
    model = with_longrope(model, options.max_model_len)
    spec = WorkerSpec(options, *choose_model(options, model), backend or find_backend(options.device))
    spec = _with_capable_class(spec)
    if options.ranks > 1 and options.distributed_executor_backend == "uni":
        raise ConfigError("distributed_executor_backend='uni' runs one rank. Leave it out, or choose mp.")
    if options.pipeline_parallel_size > 1:
        spec = _with_stages(spec)
    if options.tensor_parallel_size > 1:
        _check_ranks(spec, options.tensor_parallel_size)
    _check_overrides(spec)
    return _with_draft(spec)


def _with_capable_class(spec: WorkerSpec) -> WorkerSpec:
    """Go through transformers where a built-in class lacks one of the config's settings."""
    if spec.options.model_impl != "auto" or not is_builtin(spec.model_class):
        return spec
    try:
        spec.build(Operators(torch.device("cpu")), torch.float32, Group())
    except MissingFeature as error:
        model, model_class = through_transformers(spec.options, spec.model, f"{error} ")
        return replace(spec, model=model, model_class=model_class)
    return spec


def _with_draft(spec: WorkerSpec) -> WorkerSpec:
    if spec.options.speculation and spec.model.pooling:
        raise ConfigError("speculative_config: a pooling model generates no tokens, so leave it out.")
    if (config := spec.options.speculation) and config.method == "mtp":
        # The head comes from the model's own files, and is shared among the ranks as the model is.
        options = replace(spec.options, speculative_config=None, enforce_eager=config.enforce_eager)
        return replace(spec, draft=replace(spec, options=options))
    if not (described := _describe_draft(spec.options, spec.model)):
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
    """Why the model cannot be split among that many tensor-parallel ranks, if it cannot."""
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


def draft_source(draft: EngineOptions) -> ModelSource:
    return ModelSource(draft.model, draft.revision, draft.download_dir)


def _describe_draft(options: EngineOptions, target: ModelConfig) -> tuple[EngineOptions, ModelConfig] | None:
    """The draft model's options and config, as if it had its own engine. None if there is no draft model."""
    config = options.speculation
    if not (config and config.model):
        return None
    ranks = config.draft_tensor_parallel_size or options.tensor_parallel_size
    if ranks not in (1, options.tensor_parallel_size):
        raise ConfigError(
            f"speculative_config: draft_tensor_parallel_size={ranks} must be 1 or the engine's "
            f"tensor_parallel_size, {options.tensor_parallel_size}."
        )
    draft = replace(
        options,
        model=config.model,
        revision=config.revision,
        quantization=config.quantization,
        max_model_len=config.max_model_len,
        enforce_eager=config.enforce_eager,
        tensor_parallel_size=ranks,
        hf_overrides=None,
        speculative_config=None,
    )
    try:
        model = load_model_config(draft_source(draft))
    except ModelError as error:
        raise ModelError(f"speculative_config: {error}") from None
    if abs(model.vocab_size - target.vocab_size) > _MOST_PADDING:
        raise ConfigError(
            f"speculative_config: the draft model has {model.vocab_size} tokens and {target.name} has "
            f"{target.vocab_size}. Choose a draft model with the same tokenizer."
        )
    return draft, model


def _with_stages(spec: WorkerSpec) -> WorkerSpec:
    """Divide the layers among the stages of a pipeline."""
    options, stages = spec.options, spec.options.pipeline_parallel_size
    dtype = DTYPES.get(options.dtype, spec.stored_as)
    whole = spec.build(Operators(torch.device("cpu")), dtype, Group())
    costs = layer_costs(whole, with_head=not spec.model.pooling)
    if stages > len(costs):
        raise ConfigError(
            f"pipeline_parallel_size={stages} is more than the model's {len(costs)} layers, and every stage "
            f"needs one. Use at most {len(costs)}."
        )
    together, counts = max(whole.deepstack_layers, 1), _chosen_counts(len(costs), stages)
    if together > (counts[0] if counts else len(costs) - stages + 1):
        raise ConfigError(
            f"The vision tower feeds the first {together} layers, so the first pipeline stage must hold them all. "
            f"Give it more in {_PARTITION}, use fewer stages, or set limit_mm_per_prompt to {{'image': 0}}."
        )
    if not counts:
        counts = balanced_counts([sum(costs[:together]), *costs[together:]], stages)
        counts[0] += together - 1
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


def _check_overrides(spec: WorkerSpec) -> None:
    """Refuse the keys of `hf_overrides` that nothing reads."""
    known = spec.model.keys_read | _READ_ELSEWHERE
    hf = spec.model.hf
    if (
        ("id2label",) in known
        and isinstance(hf.get("id2label"), dict)
        and len(hf["id2label"]) == hf.get("num_labels")
    ):
        known |= {("num_labels",)}  # the names count, and this agrees with them
    if known.issuperset(spec.model.overridden):
        return
    with noting_reads() as reads:
        spec.build(Operators(torch.device("cpu")), torch.float32, Group(0, 1))
    known |= reads
    if unread := [key for key in spec.model.overridden if key not in known]:
        raise ConfigError(
            f"hf_overrides: nothing reads {', '.join(map('.'.join, unread))} in {spec.model.name} with these "
            f"settings{_remedy(unread[0], known | _OLDER_SPELLINGS)}"
        )


def _remedy(key: Key, known: frozenset[Key]) -> str:
    if elsewhere := sorted(other for other in known if other[-1] == key[-1] and other != key):
        return f"; did you mean {'.'.join(elsewhere[0])}?"
    if key[-1] in ("bos_token_id", "pad_token_id"):  # no misspellings of eos_token_id
        return "; leave that out."
    beside = sorted(other[-1] for other in known if other[:-1] == key[:-1] and other != key)
    return suggestion(key[-1], beside) or "; leave that out."
