"""The small helpers that vLLM's examples import. `vllm_paths.py` gives them their paths."""

import gc
import re
import sys
import uuid
from argparse import ArgumentParser
from collections.abc import Sequence
from typing import Any


class FlexibleArgumentParser(ArgumentParser):
    """Also takes `--max_model_len` for `--max-model-len`."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        def dashed(flag: re.Match[str]) -> str:
            spelt = flag[0].replace("_", "-")
            return spelt if spelt in self._option_string_actions else flag[0]

        words = [re.sub(r"^--[\w-]+", dashed, word) for word in (sys.argv[1:] if args is None else args)]
        return super().parse_known_args(words, namespace)


def cleanup_dist_env_and_memory() -> None:
    """Closes the engines that only reference cycles still hold. Any other closes when it is dropped."""
    gc.collect()


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    shown = [*map(str, embeds[:4]), *["..."] * (len(embeds) > 4)]
    print(f"{prefix}: [{', '.join(shown)}] (size={len(embeds)})")


def random_uuid() -> str:
    return uuid.uuid4().hex
