"""Our layers in the place of a model's modules, wherever fake weights show that both compute the same."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from jumar.layers import Embedding, GatedMLP, LayerContext, Linear, OutputHead, RMSNorm, Weights
from jumar.layers.moe import Experts
from jumar.models.transformers.checks import FakeProducts, ModuleUsage, all_close, random_input
from jumar.ops.operators import Operators
from jumar.ops.types import Norm, Routing

_SIZES = (1e-3, 1.0, 1e3)  # an epsilon shows on small inputs, and a clamp on large ones
_REFERENCE = Operators(torch.device("cpu"))
_MLP_PARTS = ("gate_proj", "up_proj", "down_proj")


def _rows(x: Tensor, ops: Operators) -> Tensor:
    """As [rows, features] in our dtype. Models raise some inputs to fp32, a router's for one."""
    return x.reshape(-1, x.shape[-1]).to(ops.activation_dtype)


def _shaped_as(x: Tensor, rows: Tensor) -> Tensor:
    return rows.view(*x.shape[:-1], rows.shape[-1]).to(x.dtype)


class LinearAdapter(Linear):
    def forward(self, x: Tensor) -> Tensor:
        return _shaped_as(x, super().forward(_rows(x, self.ops)))


class HeadAdapter(LinearAdapter, OutputHead):
    pass


class TiedHead(nn.Module):
    def __init__(self, embedding: Embedding) -> None:
        super().__init__()
        self.ops = embedding.ops
        self.project = embedding.project  # the embedding itself would become a submodule twice over

    def forward(self, x: Tensor) -> Tensor:
        return _shaped_as(x, self.project(_rows(x, self.ops)))


class EmbeddingAdapter(Embedding):
    gain = 1.0

    def forward(self, ids: Tensor) -> Tensor:
        rows = super().forward(ids)
        return rows if self.gain == 1 else self.ops.scale(rows, self.gain)


class NormAdapter(RMSNorm):
    offset = 0.0
    """Added to the stored weight, as Gemma does."""

    def load(self, weights: Weights, name: str) -> None:
        super().load(weights, name)
        self.norm = self.norm._replace(weight=self.norm.weight + self.offset)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return _shaped_as(x, self.ops.rms_norm(_rows(x, self.ops), self.norm))


class MLPAdapter(GatedMLP):
    def forward(self, x: Tensor) -> Tensor:
        return _shaped_as(x, super().forward(_rows(x, self.ops)))


class ExpertsAdapter(Experts):
    def forward(self, x: Tensor, top_k_index: Tensor, weights: Tensor) -> Tensor:  # type: ignore[override]
        routing = Routing(weights.float().contiguous(), top_k_index.int().contiguous())
        return _shaped_as(x, super().forward(_rows(x, self.ops), routing))


def _computes(module: nn.Module, formula: Callable[..., Tensor], hidden_size: int, *others: Tensor) -> bool:
    inputs = [random_input(3, hidden_size) * size for size in _SIZES]
    with suppress(Exception):  # a module that takes other inputs is simply not the one looked for
        return all_close((formula(x, *others) for x in inputs), (module(x.clone(), *others) for x in inputs))
    return False


def _parameter_names(module: nn.Module) -> set[str]:
    return set(module.state_dict(keep_vars=True))


class Replacer:
    """Replaces each module whose results match those of one of the adapters above."""

    def __init__(self, model: Any, context: LayerContext, usage: ModuleUsage) -> None:
        self._model = model
        self._context = context
        self._usage = usage
        self._embedding, self._head = model.get_input_embeddings(), model.get_output_embeddings()
        self._is_tied = getattr(self._head, "weight", None) is getattr(self._embedding, "weight", False)
        self._made: dict[nn.Module, nn.Module | None] = {}

    @torch.no_grad()
    def replace(self) -> list[nn.Module]:
        """Returns the modules whose place ours took."""
        with FakeProducts():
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
        count, hidden_size = module.weight.shape
        ids = torch.tensor([0, count // 2, count - 1])
        found, stored = module(ids), module.weight[ids]
        gain = float(found.double().norm() / stored.double().norm())
        if not all_close([found], [stored * gain]):
            return None
        ours = EmbeddingAdapter(self._context, count, hidden_size, "lm_head" if self._is_tied else None)
        ours.gain = gain
        return ours

    def _as_linear(self, module: Any) -> nn.Module | None:
        if type(module) is Conv1D:
            return LinearAdapter(self._context, module.weight.shape[0], module.nf, bias=True)
        if not (isinstance(module, nn.Linear) and self._takes(module, 1)):
            return None
        (outputs, inputs), bias = module.weight.shape, module.bias is not None
        if type(module) is not nn.Linear and not (
            _parameter_names(module) <= {"weight", "bias"}
            and _computes(module, lambda x: F.linear(x, module.weight, module.bias), inputs)
        ):
            return None
        if module is not self._head or bias:
            return LinearAdapter(self._context, inputs, outputs, bias)
        if self._is_tied and isinstance(shared := self._replacement(self._embedding), EmbeddingAdapter):
            return TiedHead(shared)
        return HeadAdapter(self._context, inputs, outputs)

    def _as_norm(self, module: Any) -> nn.Module | None:
        eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if not isinstance(eps, float) or _parameter_names(module) != {"weight"} or not self._takes(module, 1):
            return None
        # In 16 bits, adding 1 to a weight would round most of it away.
        offsets = (0.0, 1.0) if self._context.ops.activation_dtype == torch.float32 else (0.0,)
        for offset in offsets if module.weight.dim() == 1 else ():
            norm = Norm(module.weight + offset, None, eps)
            if _computes(module, lambda x, norm=norm: _REFERENCE.rms_norm(x, norm), len(norm.weight)):
                ours = NormAdapter(self._context, len(norm.weight), eps)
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
        return MLPAdapter(self._context, gate.in_features, gate.out_features, bias)

    def _as_experts(self, module: Any) -> nn.Module | None:
        if "gate_up_proj" not in module._parameters or not self._takes(module, 3):
            return None
        if _parameter_names(module) != {"gate_up_proj", "down_proj"} or module.down_proj.dim() != 3:
            return None
        count, hidden_size, intermediate_size = module.down_proj.shape
        if (
            module.gate_up_proj.shape != (count, 2 * intermediate_size, hidden_size)
            or getattr(module, "num_experts", 0) != count
        ):
            return None

        def expert(index: int, x: Tensor) -> Tensor:
            return F.linear(
                _REFERENCE.silu_mul(F.linear(x, module.gate_up_proj[index])), module.down_proj[index]
            )

        def first_and_last(x: Tensor, _: Tensor, weights: Tensor) -> Tensor:
            return expert(0, x) * weights[:, :1] + expert(count - 1, x) * weights[:, 1:]

        if not _computes(
            module, first_and_last, hidden_size, torch.tensor([[0, count - 1]] * 3), random_input(3, 2)
        ):
            return None
        return ExpertsAdapter(self._context, count, hidden_size, intermediate_size)
