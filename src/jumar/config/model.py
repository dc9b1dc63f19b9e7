"""What is known about a model before its weights are fetched."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jumar.config.images import ImageSettings
from jumar.config.pooling import Pooling
from jumar.config.quantization import Quantization
from jumar.config.reader import Key


@dataclass(frozen=True)
class ModelConfig:
    name: str
    """The folder or hub id as the user gave it."""
    architectures: tuple[str, ...]
    hf: dict[str, Any]
    """config.json with `hf_overrides` applied, in transformers 5's spelling: `dtype` is a name or None, and
    `rope_parameters` is a dict that holds `rope_type`, and `rope_theta` where the file gives one."""
    vocab_size: int
    max_model_len: int
    """The longest context that the model was made for, rotary scaling included."""
    eos_token_ids: tuple[int, ...] = ()
    """From config.json and generation_config.json together."""
    sampling_defaults: dict[str, Any] = field(default_factory=dict)
    """generation_config.json's choices, under SamplingParams' names."""
    max_tokens_cap: int | None = None
    """A `max_new_tokens` that the operator chose, which no served answer exceeds. The model's own is only a default."""
    quantization: Quantization = field(default_factory=Quantization)
    is_gguf: bool = False
    is_causal: bool = True
    """False for an encoder, and for a decoder that is set to attend in both directions. Those only pool."""
    text_type: str | None = None
    """For a multimodal model, the `model_type` of its language model, whose settings are at the top of `hf`."""
    needs_probe: bool = False
    """Whether only transformers knows the wrapper, so that what it computes on text must be found by running it."""
    tensor_name: Callable[[str], str] | None = None
    """From a stored tensor's name to the one that the model's class reads, where transformers decides that."""
    pooling: Pooling | None = None
    """None for a model that generates."""
    images: ImageSettings | None = None
    """None for a model that takes only text."""
    overridden: tuple[Key, ...] = ()
    """The keys that `hf_overrides` has changed or added."""
    keys_read: frozenset[Key] = frozenset()
    """The keys that were read from `hf` for the fields above."""

    @property
    def is_alone(self) -> bool:
        """Whether it is a language model without the rest, although it may have kept a wrapper's type."""
        return self.is_gguf or any(name.endswith("ForCausalLM") for name in self.architectures)
