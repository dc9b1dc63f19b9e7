"""A multi-token prediction (MTP) head: one more decoder layer, which drafts the token after the next."""

from torch import Tensor

from jumar.errors import ConfigError
from jumar.layers import Linear
from jumar.models.decoder import CausalLM, DecoderLM
from jumar.ops.batch import Batch


class PredictionHead(CausalLM):
    """An MTP head. At each position it reads the target's hidden state and the token that follows.

    It borrows the target's embedding and output head, of which a checkpoint holds copies. They are kept as
    methods, so that they are not loaded or counted again.
    """

    def __init__(self, target: CausalLM) -> None:
        if not isinstance(target, DecoderLM) or target.prediction_layer is None:
            raise ConfigError(
                f"speculative_config: method mtp needs a multi-token prediction layer, and this "
                f"{type(target).__name__} has none. Choose ngram or draft_model."
            )
        super().__init__(target.config, target.context)
        self.hidden_size = target.hidden_size
        self._embed, self._logits, self._name = target.embed, target.logits, target.prediction_name
        index = target.prediction_layer
        self.enorm, self.hnorm, self.norm = (target.build_norm() for _ in range(3))
        self.eh_proj = Linear(self.context, 2 * self.hidden_size, self.hidden_size)
        self.rotary_emb = target.build_rotary()
        self.block = target.build_layer(index)
        self.unused_tensors = (
            *self.unused_tensors,
            rf"^(?!(model\.)?layers\.{index}\.|mtp\.)",
            r"^mtp\.layers\.[1-9]",  # the first layer makes every draft
            r"\.(embed_tokens|shared_head\.head)\.",
        )

    def checkpoint_name(self, path: str) -> str:
        return self._name(path)

    def embed(self, ids: Tensor) -> Tensor:
        return self._embed(ids)

    def combine(self, embeddings: Tensor, hidden: Tensor) -> Tensor:
        """Join the next token's embedding and the target's hidden state into the input of `forward`."""
        return self.eh_proj(self.context.ops.join(self.enorm(embeddings)[0], self.hnorm(hidden)[0]))

    def forward(self, embeddings: Tensor, batch: Batch) -> Tensor:
        return self.norm(*self.block(embeddings, None, self.rotary_emb(batch.positions), batch))[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._logits(hidden)
