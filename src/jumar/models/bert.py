"""BERT, RoBERTa, XLM-RoBERTa and DistilBERT, which differ in their names and in where positions start."""

from typing import ClassVar

from jumar.models.encoder import Encoder


class BertModel(Encoder):
    projections: ClassVar[tuple[str, ...]] = "query", "key", "value"
    names: ClassVar[dict[str, str]] = {
        "embeddings.norm": "embeddings.LayerNorm",
        "layers": "encoder.layer",
        "attention.qkv_proj": "attention.self.qkv",
        "attention.o_proj": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "mlp.up_proj": "intermediate.dense",
        "mlp.down_proj": "output.dense",
        "mlp_norm": "output.LayerNorm",
    }


class DistilBertModel(Encoder):
    has_token_types = False
    projections = "q_lin", "k_lin", "v_lin"
    names: ClassVar[dict[str, str]] = {
        "embeddings.norm": "embeddings.LayerNorm",
        "layers": "transformer.layer",
        "attention.o_proj": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "mlp.up_proj": "ffn.lin1",
        "mlp.down_proj": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
    }
