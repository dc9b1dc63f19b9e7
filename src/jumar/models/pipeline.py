"""Cutting a model down to one stage of a pipeline, and choosing where to cut."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from jumar.errors import ConfigError
from jumar.loading.model_loader import weight_bytes
from jumar.models.decoder import CausalLM, Decoder, DecoderLM

# Every row passes through the layers, but only those that draw a token pass through the head.
_SHARE_OF_ROWS_THAT_DRAW = 0.6


class Stage(NamedTuple):
    layers: range
    is_first: bool
    is_last: bool


def decoder_of(model: CausalLM) -> Decoder:
    """The part that is cut, in a model that does nothing else between `embed` and `logits`."""
    name = type(model).__name__
    if not isinstance(model, DecoderLM) or not isinstance(model.model, Decoder):
        raise ConfigError(
            f"pipeline_parallel_size: {name} runs through transformers or is otherwise not built on DecoderLM, so "
            "its layers cannot be divided. Set pipeline_parallel_size to 1, or register a class that is built on "
            "it (docs/models.md)."
        )
    if type(model).forward is not DecoderLM.forward or type(model.model).forward is not Decoder.forward:
        raise ConfigError(
            f"pipeline_parallel_size: {name} overrides forward, which a pipeline's stages do not call. Move "
            "that work into embed, the layers or logits, or set pipeline_parallel_size to 1."
        )
    return model.model


def layer_costs(model: CausalLM, with_head: bool) -> list[float]:
    """By the bytes that a step reads. The output head counts towards the last layer."""
    decoder = decoder_of(model)

    def cost(path: str) -> float:
        def rename(own: str) -> str:
            return model.checkpoint_name(f"{path}.{own}".rstrip("."))

        return weight_bytes(model.get_submodule(path), model.context, rename)

    costs = [cost(f"model.layers.{index}") for index in range(len(decoder.layers))]
    if with_head:
        costs[-1] += _SHARE_OF_ROWS_THAT_DRAW * cost("lm_head" if model.lm_head else "model.embed_tokens")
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


def cut_to_stage(model: CausalLM, stage: Stage, with_head: bool) -> None:
    """Before any weights are loaded. The layers that stay keep their numbers."""
    decoder = decoder_of(model)
    whole = {path for path, _ in model.named_modules()}
    for index in [index for index in decoder.layers._modules if int(index) not in stage.layers]:
        del decoder.layers._modules[index]
    projects = stage.is_last and with_head and not model.lm_head
    if not (stage.is_first or projects):
        del decoder.embed_tokens
    if not stage.is_last:
        del decoder.norm
        del model.lm_head
    model.other_stages = tuple(whole.difference(path for path, _ in model.named_modules()))
