"""What is run, at full size and in a rehearsal."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

SHAPES = Path(__file__).resolve().parents[1] / "shapes"
STAGES = {
    "device": 60,
    "operators": 180,
    "answers": 240,
    "collectives": 40,
    "attention": 60,
    "graphs": 150,
    "eager": 90,
    "transformers": 90,
    "int4": 120,
    "w8a8": 180,
    "qwen3.5": 240,
}
"""In order, each with the most seconds that it may take. `answers` leaves the caches warm for `graphs`."""

_TINY = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_TINY_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "full_attention_interval": 2}
_TINY_DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_TINY_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@dataclass(frozen=True)
class Workload:
    device: str
    rehearsal: bool
    scratch: str
    spawned: float
    """When this stage's process was started, by `time.time`."""

    def folder(self, shape: str, name: str | None = None, **changes: object) -> Path:
        """One that holds the shape's config.json."""
        config = json.loads((SHAPES / shape / "config.json").read_text())
        if self.rehearsal:
            config |= _TINY | (_TINY_EXPERTS if "num_experts" in config else {})
            config |= _TINY_DELTA if "linear_num_key_heads" in config else {}
        folder = Path(self.scratch, name or shape)
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config | changes))
        return folder

    @property
    def options(self) -> dict:
        options = {"device": self.device, "skip_tokenizer_init": True, "seed": 0}
        few_sizes = {"compilation_config": {"cudagraph_capture_sizes": [16]}, "max_num_seqs": 8}
        return options | few_sizes if self.rehearsal else options

    def prompts(self, lengths: list[int]) -> list[list[int]]:
        rng, vocabulary = random.Random(str(lengths)), _TINY["vocab_size"] if self.rehearsal else 100_000
        return [rng.choices(range(vocabulary), k=length) for length in lengths]

    def one_stream(self) -> list[tuple[list[int], int]]:
        """Requests, as their prompts and the lengths of their answers."""
        return [(self.prompts([16])[0], 4 if self.rehearsal else 256)]

    def long_prompt(self) -> list[tuple[list[int], int]]:
        return [(self.prompts([40 if self.rehearsal else 32_000])[0], 1)]

    def batch(self) -> list[tuple[list[int], int]]:
        rng, (count, least, most) = random.Random(0), (4, 2, 6) if self.rehearsal else (256, 100, 1024)
        prompts = self.prompts([rng.randint(least, most) for _ in range(count)])
        return [(prompt, rng.randint(least, most)) for prompt in prompts]
