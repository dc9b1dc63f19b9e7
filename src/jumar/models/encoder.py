"""The post-norm encoder that BERT and most of its descendants are."""

import re
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from jumar.errors import ModelError
from jumar.layers import Attention, Embedding, LayerContext, LayerNorm
from jumar.layers.mlp import ACTIVATIONS, MLP
from jumar.loading.encoders import first_position
from jumar.loading.weights import Checkpoint
from jumar.models.decoder import CausalLM, DecoderConfig
from jumar.ops.batch import Batch
from jumar.ops.types import Activation

_IN_A_LAYER = re.compile(r"layers\.(\d+)\.(.+)")


class InputEmbeddings(nn.Module):
    """Adds to each word's embedding those of its position and its token type, if the model has them."""

    def __init__(self, model: "Encoder") -> None:
        super().__init__()
        config, context, size = model.config, model.context, model.hidden_size
        self.ops = context.ops
        self.word_embeddings = Embedding(context, config.size("vocab_size"), size)
        self.position_embeddings = self.token_type_embeddings = None
        if model.learns_positions:
            self.position_embeddings = Embedding(context, config.size("max_position_embeddings"), size)
            self.position_embeddings.first_row = first_position(config)
        if model.token_types:
            self.token_type_embeddings = Embedding(context, model.token_types, size)
        self.norm = model.build_norm()

    def forward(self, x: Tensor, positions: Tensor, types: Tensor) -> Tensor:
        if self.token_type_embeddings:
            x = self.ops.add(x, self.token_type_embeddings(types))
        if self.position_embeddings:
            return self.norm(x, self.position_embeddings(positions))
        return self.norm(x)


class EncoderLayer(nn.Module):
    def __init__(self, model: "Encoder", index: int) -> None:
        super().__init__()
        self.attention, self.attention_norm = model.build_attention(index), model.build_norm()
        self.mlp, self.mlp_norm = model.build_mlp(), model.build_norm()

    def forward(self, x: Tensor, angles: Tensor, batch: Batch, relative_bias: Tensor | None = None) -> Tensor:
        x = self.attention_norm(self.attention(x, angles, batch, relative_bias), x)
        return self.mlp_norm(self.mlp(x), x)


class Encoder(CausalLM):
    """A model whose tokens all see each other, and which only pools. An architecture overrides what differs.

    `loading/encoders.py` has each one's heads, and its other names for config.json's keys.
    """

    names: ClassVar[dict[str, str]] = {}
    """What checkpoints call our modules. `layers` is the stack, and those of a layer are given without it."""
    projections: ClassVar[tuple[str, ...]]
    """Their names for the projections to queries, keys and values, or for the one that holds all three."""
    learns_positions = True
    has_token_types = True
    shrinkable: ClassVar[dict[str, int]] = {"vocab_size": 2048}  # its heads must divide its hidden size
    unused_tensors = (
        r"embeddings\.(position|token_type)_ids$",
        r"(^|\.)pooler\.dense\.",
        r"^(cls|(pre_)?classifier|head|decoder|vocab_\w+)\.",
    )

    def __init__(self, config: DecoderConfig, context: LayerContext) -> None:
        super().__init__(config, context)
        self.hidden_size, self.num_heads = config.size("hidden_size"), config.size("num_attention_heads")
        if self.hidden_size % self.num_heads:
            raise config.refuse("num_attention_heads", f"a divisor of the hidden size, {self.hidden_size}")
        self.head_dim = self.hidden_size // self.num_heads
        self.token_types = config.size("type_vocab_size", 2, least=0) if self.has_token_types else 0
        self.position_axes = 2 if self.token_types else 1
        self.embeddings = InputEmbeddings(self)
        self.layers = nn.ModuleList(map(self.build_layer, range(config.size("num_hidden_layers"))))

    def activation(self, *allowed: str, key: str = "hidden_act") -> Activation:
        """The one that config.json names, which must be one of these functions. The first is the default."""
        known = [name for name, each in ACTIVATIONS.items() if each.function in allowed]
        if (name := self.config.get(key, allowed[0])) not in known:
            raise self.config.refuse(key, f"one of {', '.join(known)}")
        return ACTIVATIONS[name]

    def build_layer(self, index: int) -> nn.Module:
        return EncoderLayer(self, index)

    def build_norm(self) -> LayerNorm:
        return LayerNorm(self.context, self.hidden_size, self.config.number("layer_norm_eps", 1e-12))

    def build_attention(self, index: int, bias: bool = True, **features: Any) -> nn.Module:
        shape = self.hidden_size, self.num_heads, self.num_heads, self.head_dim
        return Attention(
            self.context, *shape, qkv_bias=bias, out_bias=bias, names=self.projections, **features
        )

    def build_mlp(self) -> nn.Module:
        size = self.config.size("intermediate_size")
        return MLP(self.context, self.hidden_size, size, self.activation("gelu", "gelu_tanh"))

    def checkpoint_name(self, path: str) -> str:
        if match := _IN_A_LAYER.fullmatch(path):
            return f"{self.names['layers']}.{match[1]}.{self.names.get(match[2], match[2])}"
        return self.names.get(path, path)

    def names_in(self, checkpoint: Checkpoint) -> Callable[[str], str]:
        """A checkpoint with a head has the body under a prefix, such as `bert.`."""
        words = f"{self.checkpoint_name('embeddings.word_embeddings')}.weight"
        prefix = next((name.removesuffix(words) for name in checkpoint.unread() if name.endswith(words)), "")
        return lambda path: prefix + self.checkpoint_name(path)

    def embed(self, ids: Tensor) -> Tensor:
        return self.embeddings.word_embeddings(ids)

    def forward(self, embeddings: Tensor, batch: Batch) -> Tensor:
        # A token's type is its position along a second axis, which says to which text of a pair it belongs.
        positions, types = batch.positions if self.token_types else (batch.positions,) * 2
        return self.run_layers(self.embeddings(embeddings, positions, types), positions, batch)

    def run_layers(self, x: Tensor, positions: Tensor, batch: Batch) -> Tensor:
        angles = self.angles(x, positions)
        for layer in self.layers:
            x = layer(x, angles, batch, self.relative_bias())
        return x

    def angles(self, x: Tensor, positions: Tensor) -> Tensor:
        """With no columns, nothing rotates."""
        return x[:, :0]

    def relative_bias(self) -> Tensor | None:
        return None

    def logits(self, hidden: Tensor) -> Tensor:
        raise ModelError(f"{type(self).__name__} is an encoder, and generates no tokens.")
