"""What a model asks of attention, and whether our operator gives the same."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from jumar.models.transformers.origin import Unsupported
from jumar.models.transformers.sketch import alike
from jumar.models.transformers.stages import attend
from jumar.ops.types import CacheSpec

WITH_MASKS = "jumar_with_masks"

# transformers' eager attention goes by the mask, and ignores `sliding_window`.
_HARMLESS = {"dropout", "scaling", "sliding_window", "is_causal", "position_ids", "position_embeddings"}
_FEATURES = {
    "softcap": "soft-capped scores",
    "s_aux": "sinks",
    "sinks": "sinks",
    "alibi": "ALiBi",
    "position_bias": "a bias by position",
}

MaskRule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""transformers' form of a mask: whether (sequence, head, query position, key position) is allowed."""

_rule_of_mask: ContextVar[dict[Tensor, MaskRule]] = ContextVar("rule_of_mask")


def _allowed(rule: MaskRule, queries: Tensor, keys: int) -> Tensor:
    first = torch.tensor(0)
    return rule(first, first, queries.unsqueeze(1), torch.arange(keys)).expand(len(queries), keys)


def _additive(rule: MaskRule, length: int) -> Tensor:
    hidden = ~_allowed(rule, torch.arange(length), length)
    return torch.zeros(1, 1, length, length).masked_fill(hidden, torch.finfo(torch.float32).min)


def _make_mask(q_length: int, mask_function: MaskRule, **_: Any) -> Tensor:
    mask = _additive(mask_function, q_length)
    _rule_of_mask.get()[mask] = mask_function
    return mask


AttentionInterface.register(WITH_MASKS, attend)
AttentionMaskInterface.register(WITH_MASKS, _make_mask)


def _window(rule: MaskRule, longest: int) -> int | None:
    window = int(_allowed(rule, torch.tensor([longest - 1]), longest).sum())
    queries = torch.tensor([0, 1, window - 1, window, longest // 2, longest - 2, longest - 1])
    queries = queries.clamp(0, longest - 1)
    distance = queries.unsqueeze(1) - torch.arange(longest)
    if not torch.equal(_allowed(rule, queries, longest), (distance >= 0) & (distance < window)):
        raise Unsupported("its attention mask is neither causal nor a causal sliding window")
    return window if window < longest else None


def _plain_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    return ((query @ key.mT * scale + mask).softmax(-1) @ value).transpose(1, 2).contiguous()


class AttentionCall(NamedTuple):
    spec: CacheSpec
    scale: float
    inputs: list[Tensor]
    """Query, key and value, each [rows, heads, width]."""
    output: Tensor


def as_rows(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


class AttentionCalls:
    """An `Attend` for one ordinary pass over one sequence, under the implementation `WITH_MASKS`."""

    def __init__(self, longest: int) -> None:
        self.by_module: dict[nn.Module, AttentionCall] = {}
        self._longest = longest
        self._rules: dict[Tensor, MaskRule] = {}
        self._windows: dict[MaskRule, int | None] = {}

    def __enter__(self) -> "AttentionCalls":
        self._token = _rule_of_mask.set(self._rules)
        return self

    def __exit__(self, *_: object) -> None:
        _rule_of_mask.reset(self._token)

    def __call__(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        name, length = type(module).__name__, query.shape[2]
        for option, given in options.items():
            if option not in _HARMLESS and given is not None and given is not False:
                feature = _FEATURES.get(option, f"the option {option}")
                raise Unsupported(f"{name} uses {feature}, which Jumar's attention lacks")
        if module in self.by_module:
            raise Unsupported(f"{name} attends more than once in a step")
        rule = self._rules.get(mask) if isinstance(mask, Tensor) else None
        if rule is None or not torch.equal(mask, _additive(rule, length)):
            raise Unsupported(f"{name} has a mask of its own making, as ALiBi and sparse attention do")
        if key.shape[:3] != value.shape[:3] or key.shape[2] != length:
            raise Unsupported(f"{name} does not have one key and one value for each token")
        if rule not in self._windows:
            self._windows[rule] = _window(rule, self._longest)

        scale = float(options.get("scaling") or query.shape[-1] ** -0.5)
        output = _plain_attention(query, key, value, mask, scale)
        # A model's own formula may read more from its module than it passes as options.
        if own := getattr(sys.modules[type(module).__module__], "eager_attention_forward", None):
            for sharp in (query, query * 30):
                expected = own(module, sharp, key, value, mask, **options)[0]
                if not alike([expected], [_plain_attention(sharp, key, value, mask, scale)]):
                    raise Unsupported(f"{name} computes something other than softmax attention")
        spec = CacheSpec(key.shape[1], key.shape[-1], value.shape[-1], self._windows[rule])
        inputs = [as_rows(x).clone() for x in (query, key, value)]
        self.by_module[module] = AttentionCall(spec, scale, inputs, output[0].clone())
        return output
