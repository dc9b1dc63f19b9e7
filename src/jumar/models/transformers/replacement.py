"""Putting our layers in the place of a model's modules, wherever the sketch shows that both compute the same."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from jumar.layers import LayerContext
from jumar.models.transformers import adapters
from jumar.models.transformers.examination import Usage
from jumar.models.transformers.sketch import Sketching, alike, made_up
from jumar.ops.operators import Operators
from jumar.ops.types import Norm

_SIZES = (1e-3, 1.0, 1e3)  # an epsilon shows on small inputs, and a clamp on large ones
_REFERENCE = Operators(torch.device("cpu"))
_MLP_PARTS = ("gate_proj", "up_proj", "down_proj")


def _computes(module: nn.Module, formula: Callable[..., Tensor], width: int, *others: Tensor) -> bool:
    inputs = [made_up(3, width) * size for size in _SIZES]
    with suppress(Exception):  # a module that takes other inputs is simply not the one looked for
        return alike((formula(x, *others) for x in inputs), (module(x.clone(), *others) for x in inputs))
    return False


def _parameter_names(module: nn.Module) -> set[str]:
    return set(module.state_dict(keep_vars=True))


class Replacer:
    def __init__(self, model: Any, context: LayerContext, usage: Usage) -> None:
        self._model = model
        self._context = context
        self._usage = usage
        self._embedding, self._head = model.get_input_embeddings(), model.get_output_embeddings()
        self._is_tied = getattr(self._head, "weight", None) is getattr(self._embedding, "weight", False)
        self._made: dict[nn.Module, nn.Module | None] = {}

    @torch.no_grad()
    def replace(self) -> list[nn.Module]:
        """Returns the modules whose place ours took."""
        with Sketching():
            self._replace_under(self._model)
        return [module for module, ours in self._made.items() if ours]

    def _replace_under(self, parent: nn.Module) -> None:
        for name, module in list(parent._modules.items()):
            if module is not None and (ours := self._replacement(module)):
                setattr(parent, name, ours)
            elif module is not None:
                self._replace_under(module)

    def _replacement(self, module: Any) -> nn.Module | None:
        if module not in self._made:
            makers = self._as_embedding, self._as_linear, self._as_norm, self._as_mlp, self._as_experts
            found = (make(module) for make in makers if module not in self._usage.exposed)
            self._made[module] = ours = next(filter(None, found), None)
            for key, value in vars(module).items() if ours else ():
                if isinstance(value, int | float) and not hasattr(ours, key):
                    setattr(ours, key, value)  # such as out_features, which a parent may read
        return self._made[module]

    def _takes(self, module: nn.Module, count: int) -> bool:
        """Whether it is always called with that many arguments, by position."""
        return self._usage.signatures[module] <= {(count,)}

    def _as_embedding(self, module: Any) -> nn.Module | None:
        if module is not self._embedding or not isinstance(module, nn.Embedding):
            return None
        if _parameter_names(module) != {"weight"} or not self._takes(module, 1):
            return None
        count, width = module.weight.shape
        ids = torch.tensor([0, count // 2, count - 1])
        found, stored = module(ids), module.weight[ids]
        gain = float(found.double().norm() / stored.double().norm())
        if not alike([found], [stored * gain]):
            return None
        ours = adapters.EmbeddingAdapter(self._context, count, width, "lm_head" if self._is_tied else None)
        ours.gain = gain
        return ours

    def _as_linear(self, module: Any) -> nn.Module | None:
        if type(module) is Conv1D:
            return adapters.LinearAdapter(self._context, module.weight.shape[0], module.nf, bias=True)
        if not (isinstance(module, nn.Linear) and self._takes(module, 1)):
            return None
        (outputs, inputs), bias = module.weight.shape, module.bias is not None
        if type(module) is not nn.Linear and not (
            _parameter_names(module) <= {"weight", "bias"}
            and _computes(module, lambda x: F.linear(x, module.weight, module.bias), inputs)
        ):
            return None
        if module is not self._head or bias:
            return adapters.LinearAdapter(self._context, inputs, outputs, bias)
        if self._is_tied and isinstance(
            shared := self._replacement(self._embedding), adapters.EmbeddingAdapter
        ):
            return adapters.TiedHead(shared)
        return adapters.HeadAdapter(self._context, inputs, outputs)

    def _as_norm(self, module: Any) -> nn.Module | None:
        eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if not isinstance(eps, float) or _parameter_names(module) != {"weight"} or not self._takes(module, 1):
            return None
        # In 16 bits, adding 1 to a weight would round most of it away.
        offsets = (0.0, 1.0) if self._context.ops.activation_dtype == torch.float32 else (0.0,)
        for offset in offsets if module.weight.dim() == 1 else ():
            norm = Norm(module.weight + offset, None, eps)
            if _computes(module, lambda x, norm=norm: _REFERENCE.rms_norm(x, norm), len(norm.weight)):
                ours = adapters.NormAdapter(self._context, len(norm.weight), eps)
                ours.offset = offset
                return ours
        return None

    def _as_mlp(self, module: Any) -> nn.Module | None:
        parts: list[Any] = [getattr(module, name, None) for name in _MLP_PARTS]
        usage = self._usage
        if not all(
            type(part) is nn.Linear and part not in usage.exposed and usage.callers[part] <= {module}
            for part in parts
        ):
            return None
        gate, up, down = parts
        bias = gate.bias is not None
        names = {f"{part}.{kind}" for part in _MLP_PARTS for kind in ("weight", "bias")[: 1 + bias]}
        if _parameter_names(module) != names or not self._takes(module, 1):
            return None
        if not _computes(module, lambda x: down(F.silu(gate(x)) * up(x)), gate.in_features):
            return None
        if down.out_features != gate.in_features:
            return None
        return adapters.MLPAdapter(self._context, gate.in_features, gate.out_features, bias)

    def _as_experts(self, module: Any) -> nn.Module | None:
        if "gate_up_proj" not in module._parameters or not self._takes(module, 3):
            return None
        if _parameter_names(module) != {"gate_up_proj", "down_proj"} or module.down_proj.dim() != 3:
            return None
        count, width, inner = module.down_proj.shape
        if (
            module.gate_up_proj.shape != (count, 2 * inner, width)
            or getattr(module, "num_experts", 0) != count
        ):
            return None

        def expert(index: int, x: Tensor) -> Tensor:
            return F.linear(
                _REFERENCE.silu_mul(F.linear(x, module.gate_up_proj[index])), module.down_proj[index]
            )

        def first_and_last(x: Tensor, _: Tensor, weights: Tensor) -> Tensor:
            return expert(0, x) * weights[:, :1] + expert(count - 1, x) * weights[:, 1:]

        if not _computes(module, first_and_last, width, torch.tensor([[0, count - 1]] * 3), made_up(3, 2)):
            return None
        return adapters.ExpertsAdapter(self._context, count, width, inner)
