"""A checkpoint that writes a few characters of one to four bytes in random order, a byte to each token."""

from itertools import pairwise

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tests.support.checkpoints import save_tiny

# No two share a byte, so each token tells which must follow. U+2028 is a line break to `splitlines`.
CHARACTERS = "ab\né\u2028한😁"


def save_babbler(folder):
    """The layers add nothing, so the logits depend on the last token alone."""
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
