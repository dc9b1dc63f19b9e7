"""nomic-bert: BERT with rotary positions, a gated MLP and no biases in its projections."""

from typing import Any, ClassVar

from torch import Tensor, nn

from jumar.layers import GatedMLP, LayerContext, Rotary
from jumar.models.decoder import FULL, DecoderConfig
from jumar.models.encoder import Encoder


class NomicBertModel(Encoder):
    learns_positions = False
    projections = ("Wqkv",)
    names: ClassVar[dict[str, str]] = {
        "embeddings.norm": "emb_ln",
        "layers": "encoder.layers",
        "attention.qkv_proj": "attn.Wqkv",
        "attention.o_proj": "attn.out_proj",
        "attention_norm": "norm1",
        "mlp.down_proj": "mlp.fc2",
        "mlp_norm": "norm2",
    }

    def __init__(self, config: DecoderConfig, context: LayerContext) -> None:
        super().__init__(config, context)
        theta = config.number("rotary_emb_base", 1000, positive=True)
        self.rotary_emb = Rotary(context, self.head_dim, config.rope_of(FULL, {"rope_theta": theta}))

    def build_attention(self, index: int, bias: bool = False, **features: Any) -> nn.Module:
        return super().build_attention(index, bias, **features)

    def build_mlp(self) -> nn.Module:
        size, activation = self.config.size("intermediate_size"), self.activation("silu", "gelu", "gelu_tanh")
        return GatedMLP(self.context, self.hidden_size, size, activation=activation, names=("fc12", "fc11"))

    def angles(self, x: Tensor, positions: Tensor) -> Tensor:
        return self.rotary_emb(positions)
