"""A transformers model, called in the stages of a step.

Each row goes in as a sequence of its own, of length one. So nothing but attention can mix rows, and a row's
position reaches the model only as its `position_ids`.
"""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from jumar.models.general.origin import Unsupported

IMPLEMENTATION = "jumar"
"""No mask function has this name, so under it transformers builds no mask."""

Attend = Callable[..., Tensor]
"""(module, query, key, value, mask, options) to [sequences, length, heads, width]. The inputs have heads second."""


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    jumar_attend: Attend | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The step's state travels as an argument, which an eager piece around this call keeps for its replays."""
    if jumar_attend is None:
        raise Unsupported(f"its keyword arguments do not reach {type(module).__name__}")
    return jumar_attend(module, query, key, value, attention_mask, options), None


AttentionInterface.register(IMPLEMENTATION, attend)


def run_body(model: Any, embeddings: Tensor, positions: Tensor, attention: Attend) -> Any:
    """transformers' output object, whose first item is [rows, 1, width]."""
    return model.base_model(
        inputs_embeds=embeddings.unsqueeze(1),
        position_ids=positions.long().unsqueeze(1),
        use_cache=False,
        jumar_attend=attention,
    )


class _FinishedBody:
    """Takes the body's place, and hands back the hidden states that it is given."""

    def __init__(self, body: nn.Module, output: Any) -> None:
        self._body = body
        self._output = output

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._output

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._body, name)
        return self if isinstance(value, PreTrainedModel) else value


def run_head(model: Any, hidden: Tensor, output_class: type) -> Tensor:
    """All that the model's `forward` does after its body, such as scaling or capping the logits."""
    hidden, twin = hidden.unsqueeze(1), copy.copy(model)
    vars(twin)[model.base_model_prefix] = _FinishedBody(
        model.base_model, output_class(last_hidden_state=hidden)
    )
    return type(model).forward(twin, inputs_embeds=hidden, use_cache=False).logits.squeeze(1)
