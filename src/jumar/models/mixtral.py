"""Mixtral: Mistral with a mixture of experts in every layer."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import nn

from jumar.layers import SparseMLP
from jumar.loading.weights import Checkpoint
from jumar.models.mistral import MistralForCausalLM


class MixtralForCausalLM(MistralForCausalLM):
    defaults: ClassVar[dict[str, Any]] = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}

    def build_mlp(self, index: int, **features: Any) -> nn.Module:
        intermediate_size = self.config.size("intermediate_size")
        mlp = SparseMLP(
            self.context, self.hidden_size, intermediate_size, *self.config.experts(), renormalize=True
        )
        mlp.experts.projections = "w1", "w3", "w2"
        return mlp

    def checkpoint_name(self, path: str) -> str:
        return path.replace(".mlp", ".block_sparse_moe")

    def names_in(self, checkpoint: Checkpoint) -> Callable[[str], str]:
        """transformers can also save its modules as it names them in memory."""
        rename = super().names_in(checkpoint)
        if any(".mlp." in name for name in checkpoint.unread()):
            return lambda path: rename(path).replace(".block_sparse_moe", ".mlp")
        return rename
