"""Converting a model before its weights load: to a pipeline's stage, a pooling model, or a miniature.

Each conversion works on any architecture, so that no model's file needs to know of them.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from jumar.config.model import ModelConfig
from jumar.config.pooling import HeadNorm, Pooling, Projection
from jumar.errors import ConfigError, ModelError
from jumar.layers import LayerContext, LayerNorm, Linear, OutputHead, PagedAttention, Weights
from jumar.layers.linear import SlicedLinear
from jumar.layers.recurrent import RecurrentLayer
from jumar.layers.shared_cache import SharedCache
from jumar.loading.model_loader import weight_bytes
from jumar.loading.weights import Checkpoint
from jumar.models.decoder import CausalLM, Decoder, DecoderConfig, DecoderLM
from jumar.ops.group import Share
from jumar.quantization.base import FloatFormat

# Every row passes through the layers, but only those that sample a token pass through the head.
_SHARE_OF_SAMPLED_ROWS = 0.6

HEAD = "pooling_head"
"""Where a converted model keeps the module that takes hidden states to results."""


class Stage(NamedTuple):
    """One pipeline stage's share of a model."""

    layers: range
    is_first: bool
    is_last: bool


def decoder_of(model: CausalLM) -> Decoder:
    """The part that a pipeline divides. The model must do nothing else between `embed` and `logits`."""
    name = type(model).__name__
    if not model.context.causal:
        raise ConfigError(
            f"pipeline_parallel_size: {name} attends in both directions here, and a pipeline cuts prompts into "
            "chunks. Set pipeline_parallel_size to 1, and use data_parallel_size or tensor_parallel_size."
        )
    if not isinstance(model, DecoderLM) or not isinstance(model.model, Decoder):
        raise ConfigError(
            f"pipeline_parallel_size: {name} runs through transformers or is otherwise not built on DecoderLM, so "
            "its layers cannot be divided. Set pipeline_parallel_size to 1, or register a class that is built on "
            "it (docs/plugins.md)."
        )
    if model.pipeline_obstacle:
        raise ConfigError(
            f"pipeline_parallel_size: {name} {model.pipeline_obstacle}, so its layers cannot be divided. Set "
            "pipeline_parallel_size to 1, and use tensor_parallel_size."
        )
    if type(model).forward is not DecoderLM.forward or type(model.model).forward is not Decoder.forward:
        raise ConfigError(
            f"pipeline_parallel_size: {name} overrides forward, which a pipeline's stages do not call. Move "
            "that work into embed, the layers or logits, or set pipeline_parallel_size to 1."
        )
    return model.model


def layer_costs(model: CausalLM, with_head: bool) -> list[float]:
    """Each layer's cost, as the bytes that a step reads. The output head counts towards the last layer."""
    decoder = decoder_of(model)

    def cost(path: str) -> float:
        def rename(own: str) -> str:
            return model.checkpoint_name(f"{path}.{own}".rstrip("."))

        return weight_bytes(model.get_submodule(path), model.context, rename)

    costs = [cost(f"model.layers.{index}") for index in range(len(decoder.layers))]
    if with_head:
        costs[-1] += _SHARE_OF_SAMPLED_ROWS * cost("lm_head" if model.lm_head else "model.embed_tokens")
    return costs


def balanced_counts(costs: Sequence[float], stages: int) -> list[int]:
    """How many layers each stage takes, at least one, for the least sum of the squares of the stages' costs."""
    before = list(accumulate(costs, initial=0))
    best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0, (0,))}  # by where the stages so far end
    for done in range(1, stages + 1):
        best = {
            end: min(
                (squares + (before[end] - before[start]) ** 2, (*bounds, end))
                for start, (squares, bounds) in best.items()
                if start < end
            )
            for end in range(done, len(costs) - (stages - done) + 1)
        }
    return [end - start for start, end in pairwise(best[len(costs)][1])]


def stages_of(counts: Sequence[int]) -> tuple[Stage, ...]:
    bounds = pairwise(accumulate(counts, initial=0))
    return tuple(Stage(range(start, end), start == 0, end == sum(counts)) for start, end in bounds)


def _require_shared_caches(decoder: Decoder, stage: Stage) -> None:
    layer_of = {
        part: int(index) for index, layer in decoder.layers.named_children() for part in layer.modules()
    }
    for part, reader in layer_of.items():
        if (
            isinstance(part, SharedCache)
            and reader in stage.layers
            and layer_of[part.owner] not in stage.layers
        ):
            first = min(index for each, index in layer_of.items() if getattr(each, "is_shared", False))
            raise ConfigError(
                f"pipeline_parallel_size: layer {reader} reads the KV cache of layer {layer_of[part.owner]}, "
                f"which is in another stage. Give the last stage all layers from {first} on with "
                "VLLM_PP_LAYER_PARTITION, or use tensor_parallel_size."
            )


def cut_to_stage(model: CausalLM, stage: Stage, with_head: bool) -> None:
    """Drop the modules that other stages run. The layers that stay keep their numbers."""
    decoder = decoder_of(model)
    whole = {path for path, _ in model.named_modules()}
    _require_shared_caches(decoder, stage)
    for index in [index for index in decoder.layers._modules if int(index) not in stage.layers]:
        del decoder.layers._modules[index]
    projects = stage.is_last and with_head and not model.lm_head
    if not (stage.is_first or projects):
        del decoder.embed_tokens
    if not stage.is_last:
        del decoder.norm
        del model.lm_head
    model.other_stages = tuple(whole.difference(path for path, _ in model.named_modules()))


class _HeadLayer(Linear):
    """A layer of a pooling head. It is small and not sharded, so the rank that pools needs no other."""

    def __init__(self, context: LayerContext, inputs: int, projection: Projection) -> None:
        format = context.weight_format.unconverted() if projection.file is None else FloatFormat()
        super().__init__(context.with_format(format), inputs, projection.out_features, projection.bias)
        self.projection = projection
        self.activation = getattr(nn, projection.activation)()

    def weight_bytes(self, name: str) -> int:
        return super().weight_bytes(self.projection.name)

    def load(self, weights: Weights, name: str) -> None:
        file = self.projection.file
        super().load(Checkpoint([file]) if file else weights, self.projection.name)

    def forward(self, x: Tensor) -> Tensor:
        out = super().forward(x)
        if isinstance(self.activation, nn.Identity | nn.ReLU):
            return self.activation(out)
        # torch takes a tensor's last few values through scalar code, which rounds in its own way. Which
        # row those belong to would depend on the batch.
        return torch.stack([self.activation(row) for row in out])


class _HeadNorm(LayerNorm):
    def __init__(self, context: LayerContext, size: int, norm: HeadNorm) -> None:
        super().__init__(context, size, norm.eps, norm.bias)
        self.name = norm.name

    def load(self, weights: Weights, name: str) -> None:
        super().load(weights, self.name)


class _TokenHead(SlicedLinear):
    """A language model as a classifier: the logit of the second of two tokens, less that of the first."""

    def __init__(self, model: CausalLM, tokens: tuple[int, int]) -> None:
        rows = [Share(model.config.size("vocab_size"), range(token, token + 1)) for token in tokens]
        super().__init__(model.context.with_format(FloatFormat()), model.hidden_size, {"": rows})
        self.embedding = model.checkpoint_name("model.embed_tokens")
        self.is_tied = not getattr(model, "lm_head", None)

    def load(self, weights: Weights, name: str) -> None:
        is_tied = self.is_tied and not weights.has("lm_head.weight")
        super().load(weights, self.embedding if is_tied else "lm_head")

    def forward(self, x: Tensor) -> Tensor:
        logits = super().forward(x).float()
        return logits[:, 1:] - logits[:, :1]


def _head_layers(model: CausalLM, pooling: Pooling) -> list[nn.Module]:
    if pooling.label_tokens:
        return [_TokenHead(model, pooling.label_tokens)]
    layers: list[nn.Module] = []
    size = model.hidden_size
    for projection in pooling.head:
        layers.append(_HeadLayer(model.context, size, projection))
        size = projection.out_features
        if projection.norm:
            layers.append(_HeadNorm(model.context, size, projection.norm))
    return layers


def convert_for_pooling(model: CausalLM, pooling: Pooling) -> None:
    """Replace the output head with the task's own head. `model.logits` cannot be called afterwards."""
    if not model.context.causal and any(isinstance(module, RecurrentLayer) for module in model.modules()):
        raise ModelError(
            f"{type(model).__name__} has recurrent layers, which cannot look ahead. Leave is_causal out of its config."
        )
    head = nn.Sequential(*_head_layers(model, pooling))
    unused = ["lm_head"] if pooling.head and not pooling.head[0].file else ["lm_head", "score"]
    for path, module in list(model.named_modules()):
        if isinstance(module, OutputHead):
            parent, _, name = path.rpartition(".")
            setattr(model.get_submodule(parent), name, None)
            unused.append(model.checkpoint_name(path))
    model.unused_tensors = (*model.unused_tensors, *(rf"^{re.escape(name)}\." for name in unused))
    model.add_module(HEAD, head)


def _kind(layer: nn.Module) -> tuple[object, ...]:
    """A layer whose cache others read is a kind of its own, so that a miniature keeps it."""
    return tuple(
        (name, type(part), getattr(part, "spec", None), getattr(part, "is_shared", False))
        for name, part in layer.named_modules()
    )


def layer_kinds(model: nn.Module, stages: Sequence[Stage] = ()) -> dict[str, int]:
    """The first layer of each kind in each stage by name, and how many layers it stands for."""
    first: dict[tuple[object, ...], str] = {}
    counts: dict[str, int] = {}
    for path, stack in _layer_stacks(model):
        for index, layer in stack.named_children():
            if not layer._modules:  # emptied, as text skips it
                continue
            stage = next((stage for stage in stages if int(index) in stage.layers), None)
            name = first.setdefault((path, stage, *_kind(layer)), f"{path}.{index}")
            counts[name] = counts.get(name, 0) + 1
    return counts


def _layer_stacks(model: nn.Module) -> list[tuple[str, nn.ModuleList]]:
    return [
        (path, module)
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList)
        and any(isinstance(m, PagedAttention | RecurrentLayer) for m in module.modules())
    ]


def shrink(
    model: ModelConfig, model_class: type[CausalLM], stages: Sequence[Stage] = (), ranks: int = 1
) -> tuple[ModelConfig, type[CausalLM]]:
    """The model with one narrow layer of each kind, for a dry run of start-up without its weights or its memory."""

    def build(self: CausalLM, config: DecoderConfig, context: LayerContext) -> None:
        model_class.__init__(self, config, context)
        kept = layer_kinds(self, stages)
        for path, stack in _layer_stacks(self):
            # `del stack[i]` would renumber the rest, and hazards should name layers as the real model does.
            for index in [index for index in stack._modules if f"{path}.{index}" not in kept]:
                del stack._modules[index]

    smaller = model_class.narrowed(DecoderConfig(model.hf), ranks)
    config = replace(model, hf=model.hf | smaller, vocab_size=smaller.get("vocab_size", model.vocab_size))
    if pooling := model.pooling:  # its own files have the full width
        head = tuple(replace(layer, file=None) for layer in pooling.head)
        size = pooling.out_features if head else smaller.get("hidden_size", pooling.out_features)
        config = replace(config, pooling=replace(pooling, head=head, out_features=size))
    config = replace(config, images=None)  # a tower runs outside the graphs
    return config, type(model_class.__name__, (model_class,), {"__init__": build})
