"""Quantizes SmolLM2-135M with one of `make.py`'s recipes, and prints Jumar's mean logprob error on four chats.

The oracle is transformers in fp32, on the weights as the format's tool dequantizes them. It needs `make.py`'s tools:

    PYTHONPATH=. python tests/data/quantized/measure.py awq
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
from make import RECIPES, quantize
from transformers import AutoTokenizer

from jumar import LLM, SamplingParams
from tests.support.checkpoints import SMOLLM
from tests.support.parity import load_oracle, mean_error

QUESTIONS = [
    "What is the capital of France, and what is it known for?",
    "Write a Python function that reverses a list.",
    "A train travels 120 km in 90 minutes. What is its speed?",
    "Tell me a short story about a lighthouse.",
]
SCORED = SamplingParams(seed=0, max_tokens=48, logprobs=3, prompt_logprobs=3)


def measure(tool, scratch):
    torch.manual_seed(0)
    source, out = scratch / "source", scratch / "out"
    load_oracle(SMOLLM).save_pretrained(source)
    AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(source)
    oracle = quantize(source, out, tool)
    shutil.copy(source / "generation_config.json", out)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    for dtype in ("float16", "float32"):
        with LLM(out, tokenizer=SMOLLM, dtype=dtype, max_model_len=512) as llm:
            print(f"{dtype}: {mean_error(oracle, llm.chat(chats, SCORED, use_tqdm=False)):.5f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(RECIPES[sys.argv[1]][1], Path(scratch))
