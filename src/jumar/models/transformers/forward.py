"""Calling a transformers model as a step does: the body on all rows, then the head on some.

Each row goes in as a sequence of its own, of length one. So nothing but attention can mix rows, and a row's
position reaches the model only as its `position_ids`.
"""

import copy
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from jumar.errors import GraphError

IMPLEMENTATION = "jumar"
"""No mask function has this name, so under it transformers builds no mask."""

Attend = Callable[..., Tensor]
"""(module, query, key, value, mask, options) to [sequences, length, heads, head_dim]. The inputs have heads second."""

_attending: ContextVar[Attend | None] = ContextVar("attending", default=None)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    jumar_attend: Attend | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if not (attention := jumar_attend or _attending.get()):
        raise GraphError(
            f"{type(module).__name__} is inside an eager piece, and is not told the step's batch"
        )
    return attention(module, query, key, value, attention_mask, options), None


AttentionInterface.register(IMPLEMENTATION, attend)


def call_with(attention: Attend, module: nn.Module, **inputs: Any) -> Any:
    """Call `module` with `attention` as its attention function.

    It goes as an argument, which an eager piece keeps for its replays, and in a context for models that drop those.
    """
    token = _attending.set(attention)
    try:
        return module(**inputs, use_cache=False, jumar_attend=attention)
    finally:
        _attending.reset(token)


def body_name(model: Any) -> str:
    """The attribute that holds the decoder. In some models `base_model_prefix` names only the checkpoint's prefix."""
    return next(name for name, child in model.named_children() if isinstance(child, PreTrainedModel))


def run_body(body: nn.Module, tokens: Tensor, positions: Tensor, attention: Attend) -> Any:
    """`tokens` are embeddings or ids. Returns transformers' output, whose first item is [rows, 1, hidden_size]."""
    inputs = {"inputs_embeds": tokens} if tokens.is_floating_point() else {"input_ids": tokens.long()}
    inputs = {name: rows.unsqueeze(1) for name, rows in (inputs | {"position_ids": positions.long()}).items()}
    return call_with(attention, body, **inputs)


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
    hidden, twin, name = hidden.unsqueeze(1), copy.copy(model), body_name(model)
    vars(twin)[name] = _FinishedBody(getattr(model, name), output_class(last_hidden_state=hidden))
    return type(model).forward(twin, inputs_embeds=hidden, use_cache=False).logits.squeeze(1)
