"""How tokens are chosen."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class SamplingSpec:
    """What a worker needs to draw one sequence's tokens: checked, and with every default filled in."""

    seed: int = 0
    """In [0, 2**64). A draw is a function of (seed, choice, position) and the logits alone."""
    choice: int = 0
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    """0 keeps all; at most the vocabulary size."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    """Every token that ends the sequence, EOS included. None is drawn before `min_tokens` are out."""
    logprobs: int | None = None
    """How many of the best tokens to report beside the drawn one; at most the vocabulary size."""
    prompt_logprobs: int | None = None
