"""Tiny checkpoints of the models with recurrent layers, and Qwen's prediction head, which transformers drops."""

from contextlib import contextmanager

import pytest
import torch

from jumar.worker.speculation.draft_model import HeadProposer
from tests.support.checkpoints import save_tiny
from tests.support.deepseek import rewrite
from tests.support.parity import ODD
from tests.support.speculation import whimsical_drafts

LINEAR, FULL = "linear_attention", "full_attention"
DELTA = {"num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR]}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32}
ODD_DELTA = DELTA | ODD | {"head_dim": 24, "linear_key_head_dim": 10, "linear_value_head_dim": 37}
ODD_DELTA |= {"linear_num_key_heads": 1, "linear_num_value_heads": 3, "linear_conv_kernel_dim": 3}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
EXPERTS |= {"shared_expert_intermediate_size": 64}
CONV = {
    "num_hidden_layers": 3,
    "layer_types": ["conv", FULL, "conv"],
    "head_dim": None,
    "block_multiple_of": 32,
}

CHECKPOINTS = {
    "qwen3.5": ("qwen3_5_text", DELTA),
    "qwen3.5 odd": ("qwen3_5_text", ODD_DELTA | {"attention_bias": True, "tie_word_embeddings": True}),
    "qwen3.5 moe": ("qwen3_5_moe_text", DELTA | EXPERTS | {"intermediate_size": None}),
    "qwen3-next": ("qwen3_next", DELTA | EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "lfm2": ("lfm2", CONV),
    "lfm2 odd": (
        "lfm2",
        CONV | ODD | {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False},
    ),
}


def save(folder, name="qwen3.5", **changes):
    model_type, own = CHECKPOINTS[name]
    return save_tiny(folder, model_type, **own | changes)


def add_head(tensors):
    """The head's decoder layer is a copy of the model's attention layer, and the rest of it is random."""
    own = {key.partition(".layers.1.")[2]: values for key, values in tensors.items() if ".layers.1." in key}
    generator, width = torch.Generator().manual_seed(0), len(own["input_layernorm.weight"])
    tensors |= {f"mtp.layers.0.{key}": values for key, values in own.items()}
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        tensors[f"mtp.{norm}.weight"] = 0.3 * torch.randn(width, generator=generator)
    tensors["mtp.fc.weight"] = 0.1 * torch.randn(width, 2 * width, generator=generator)


def save_with_head(folder, name="qwen3.5", **changes):
    return rewrite(save(folder, name, **changes), add_head)


@contextmanager
def head_drafts():
    """Collects each draft that a head makes, after the tokens that it follows."""
    made, propose = [], HeadProposer.propose

    def recording(self, advances, hidden):
        drafts = propose(self, advances, hidden)
        made.extend((a.tokens[: a.confirmed + 1], drafts[a.seq_id]) for a in advances if a.seq_id in drafts)
        return drafts

    with pytest.MonkeyPatch.context() as patch, whimsical_drafts():
        patch.setattr(HeadProposer, "propose", recording)
        yield made
