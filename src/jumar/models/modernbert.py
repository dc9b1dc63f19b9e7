"""ModernBERT: pre-norm and rotary, with a gated MLP. Most layers see only a window on each side."""

from typing import ClassVar

from torch import Tensor, nn

from jumar.layers import GatedMLP, LayerContext, LayerNorm, Rotary
from jumar.layers.rotary import RotaryByKind
from jumar.models.decoder import FULL, SLIDING, DecoderConfig
from jumar.models.encoder import Encoder
from jumar.ops.batch import Batch

_THETAS = {FULL: ("global_rope_theta", 160_000), SLIDING: ("local_rope_theta", 10_000)}


class ModernBertLayer(nn.Module):
    def __init__(self, model: "ModernBertModel", index: int) -> None:
        super().__init__()
        config = model.config
        self.ops, self.kind = model.context.ops, model.kinds[index]
        window = config.size("local_attention", 128) // 2 if self.kind == SLIDING else None
        self.attn_norm = model.build_norm() if index else nn.Identity()
        self.attn = model.build_attention(index, config.flag("attention_bias"), window=window)
        self.mlp_norm, self.mlp = model.build_norm(), model.build_mlp()

    def forward(self, x: Tensor, angles: dict[str, Tensor], batch: Batch) -> Tensor:
        x = self.ops.add(x, self.attn(self.attn_norm(x), angles[self.kind], batch))
        return self.ops.add(x, self.mlp(self.mlp_norm(x)))


class ModernBertModel(Encoder):
    learns_positions = has_token_types = False
    projections = ("Wqkv",)
    names: ClassVar[dict[str, str]] = {
        "embeddings.word_embeddings": "embeddings.tok_embeddings",
        "layers": "layers",
        "attn.o_proj": "attn.Wo",
        "mlp.down_proj": "mlp.Wo",
    }

    def __init__(self, config: DecoderConfig, context: LayerContext) -> None:
        period = config.size("global_attn_every_n_layers", 3)
        self.kinds = config.attention_kinds(period, first_is_full=True)
        super().__init__(config, context)
        self.rotary_emb = RotaryByKind({kind: self.build_rotary(kind) for kind in dict.fromkeys(self.kinds)})
        self.final_norm = self.build_norm()

    def build_rotary(self, kind: str) -> Rotary:
        theta = self.config.number(*_THETAS[kind], positive=True)
        return Rotary(self.context, self.head_dim, self.config.rope_of(kind, {"rope_theta": theta}))

    def build_layer(self, index: int) -> nn.Module:
        return ModernBertLayer(self, index)

    def build_norm(self) -> LayerNorm:
        eps, bias = self.config.number("norm_eps", 1e-5), self.config.flag("norm_bias")
        return LayerNorm(self.context, self.hidden_size, eps, bias)

    def build_mlp(self) -> nn.Module:
        size, bias = self.config.size("intermediate_size"), self.config.flag("mlp_bias")
        activation = self.activation("gelu", "gelu_tanh", "silu", key="hidden_activation")
        return GatedMLP(self.context, self.hidden_size, size, bias, activation=activation, names=("Wi",))

    def run_layers(self, x: Tensor, positions: Tensor, batch: Batch) -> Tensor:
        angles = self.rotary_emb(positions)
        for layer in self.layers:
            x = layer(x, angles, batch)
        return self.final_norm(x)
