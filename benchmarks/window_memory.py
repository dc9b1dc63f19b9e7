"""The memory that one long prompt makes resident in Gemma 3 4B's KV cache, with and without freeing window blocks.

The layers and the window are the real model's. Widths are cut, as they cost time and leave the ratio as it is.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import psutil

from jumar import LLM, SamplingParams

CONFIG = {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "dtype": "bfloat16",
    "num_hidden_layers": 34,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "sliding_window": 1024,
    "max_position_embeddings": 131_072,
    "hidden_size": 64,
    "intermediate_size": 64,
    "vocab_size": 256,
}


def growth(folder, tokens, **options):
    prompt = random.Random(0).choices(range(256), k=tokens)
    with LLM(
        folder, load_format="dummy", skip_tokenizer_init=True, max_model_len=tokens + 16, **options
    ) as llm:
        before = psutil.Process().memory_info().rss
        llm.generate([prompt], SamplingParams(max_tokens=8, ignore_eos=True), use_tqdm=False)
        return psutil.Process().memory_info().rss - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32_000)
    tokens = parser.parse_args().tokens
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        freed = growth(folder, tokens)
        kept = growth(folder, tokens, num_gpu_blocks_override=tokens // 16 + 2)
    print(
        f"{tokens:,} tokens: {freed >> 20} MiB, against {kept >> 20} MiB with every block kept: {freed / kept:.2f}"
    )


if __name__ == "__main__":
    main()
