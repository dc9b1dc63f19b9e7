"""Layers that carry a state of fixed size from token to token, where attention keeps a KV cache."""

from torch import Tensor

from jumar.layers.base import Layer


class RecurrentLayer(Layer):
    """Declares a sequence's state. Its `forward` reads and writes the slots that `batch.states` names."""

    state_shape: tuple[int, ...]
    state: Tensor
    """fp32 [slots, *state_shape], set by the worker. A slot holds anything until it is written."""
