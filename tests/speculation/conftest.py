import pytest
import torch

from tests.support.checkpoints import save_tiny


@pytest.fixture(scope="session")
def small_draft(tmp_path_factory):
    """Unlike `tiny_model` in every size, its vocabulary's padding included, so nearly always wrong."""
    shape = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 3, "num_key_value_heads": 1}
    return save_tiny(tmp_path_factory.mktemp("draft"), "llama", torch.bfloat16, vocab_size=288, **shape)
