"""Tiny random checkpoints, saved by transformers."""

from copy import deepcopy
from pathlib import Path

import torch

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(__file__).parents[1] / "data"

TINY = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "bos_token_id": 256,
    "eos_token_id": 258,
}


def save_tiny(folder, model_type="qwen3", dtype=torch.float32, shard_size="1GB", nulls=(), **changes):
    """Saves a model with a byte-level tokenizer and a chat template, and returns the folder.

    Norms and biases are random too, and the logits spread over several units, so that a tensor that is
    dropped or misplaced shows in the logprobs. A change to None leaves a key out; `nulls` are set to None.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {key: value for key, value in deepcopy(TINY | changes).items() if value is not None}
    settings |= dict.fromkeys(nulls)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(0, 1.2 * parameter.shape[-1] ** -0.5)
            else:
                parameter.normal_(1 if name.endswith("weight") else 0, 0.3)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0, 0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (Path(folder) / name).write_bytes((DATA / "tiny-qwen3-moe" / name).read_bytes())
    return Path(folder)
