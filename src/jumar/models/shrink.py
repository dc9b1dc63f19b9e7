"""A model cut down to one layer of each kind, to rehearse start-up without its weights or its memory."""

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from jumar.config.model import ModelConfig
from jumar.layers import LayerContext, PagedAttention
from jumar.models.decoder import CausalLM
from jumar.models.pipeline import Stage
from jumar.models.settings import Settings


def _kind(layer: nn.Module) -> tuple[object, ...]:
    return tuple((name, type(part), getattr(part, "spec", None)) for name, part in layer.named_modules())


def layer_kinds(model: nn.Module, stages: Sequence[Stage] = ()) -> dict[str, int]:
    """The first layer of each kind in each stage by name, and how many layers it stands for."""
    first: dict[tuple[object, ...], str] = {}
    counts: dict[str, int] = {}
    for path, stack in _layer_stacks(model):
        for index, layer in stack.named_children():
            stage = next((stage for stage in stages if int(index) in stage.layers), None)
            name = first.setdefault((path, stage, *_kind(layer)), f"{path}.{index}")
            counts[name] = counts.get(name, 0) + 1
    return counts


def _layer_stacks(model: nn.Module) -> list[tuple[str, nn.ModuleList]]:
    return [
        (path, module)
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and any(isinstance(m, PagedAttention) for m in module.modules())
    ]


def shrink(
    model: ModelConfig, model_class: type[CausalLM], stages: Sequence[Stage] = ()
) -> tuple[ModelConfig, type[CausalLM]]:
    def build(self: CausalLM, config: Settings, context: LayerContext) -> None:
        model_class.__init__(self, config, context)
        kept = layer_kinds(self, stages)
        for path, stack in _layer_stacks(self):
            # `del stack[i]` would renumber the rest, and hazards should name layers as the real model does.
            for index in [index for index in stack._modules if f"{path}.{index}" not in kept]:
                del stack._modules[index]

    smaller = {key: most for key, most in model_class.shrinkable.items() if (model.hf.get(key) or 0) > most}
    config = replace(model, hf=model.hf | smaller, vocab_size=smaller.get("vocab_size", model.vocab_size))
    config = replace(config, images=None)  # a tower runs outside the graphs
    return config, type(model_class.__name__, (model_class,), {"__init__": build})
