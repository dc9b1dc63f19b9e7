"""Tiny checkpoints, mostly random and saved by transformers, and model folders written by hand."""

import json
from copy import deepcopy
from itertools import pairwise
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from jumar.loading.hub import ModelSource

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
            elif name.endswith("A_log"):  # a delta rule's heads remember from a few tokens to hundreds
                parameter.copy_(torch.linspace(-6, -1, len(parameter)))
            else:  # a norm that multiplies by 1 + w starts at zero
                parameter.normal_(int(name.endswith("weight") and parameter.any()), 0.3)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0, 0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (Path(folder) / name).write_bytes((DATA / "tiny-qwen3-moe" / name).read_bytes())
    return Path(folder)


def write_folder(folder, files):
    """Writes text as it is and anything else as JSON, and returns the folder as a source."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return ModelSource(folder)


def index_of(*shards):
    return json.dumps({"weight_map": {f"tensor{i}": shard for i, shard in enumerate(shards)}})


def as_windows_saves(text):
    return "\ufeff" + text.replace("\n", "\r\n")


# No two share a byte, so each token tells which must follow. U+2028 is a line break to `splitlines`.
CHARACTERS = "ab\né\u2028한😁"


def save_babbler(folder):
    """A checkpoint that writes `CHARACTERS` in random order, a byte to each token.

    The layers add nothing, so the logits depend on the last token alone.
    """
    save_tiny(folder, tie_word_embeddings=False)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    spellings = [tokenizer.encode(character).ids for character in CHARACTERS]
    inner = [pair for spelling in spellings for pair in pairwise(spelling)]

    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        weight.fill_(1 if "norm" in name else 0)
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embedding[:, 0] = 1  # state 0 is between two characters
    head[[spelling[0] for spelling in spellings], 0] = 5
    for state, (token, following) in enumerate(inner, start=1):
        embedding[token] = torch.eye(embedding.shape[1])[state]
        head[following, state] = 5
    save_file(weights, folder / "model.safetensors")
    return folder
