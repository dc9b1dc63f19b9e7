"""A model through the general path, beside transformers' own `generate` and Jumar's own model."""

import argparse
import random
import time
from collections.abc import Callable
from statistics import median

import torch
from transformers import AutoModelForCausalLM

from jumar import LLM, SamplingParams

# As in compare.py: requests, tokens in and tokens out. Only the tokens out are counted.
WORKLOADS = {"decode": (1, 1, 128), "16-way": (16, 128, 64)}
GENERAL = "general path"

Generate = Callable[[list[list[int]], int], None]


def start_jumar(model: str, model_impl: str) -> Generate:
    llm = LLM(model, model_impl=model_impl, enable_prefix_caching=False, enable_startup_cache=False)

    def generate(prompts: list[list[int]], tokens: int) -> None:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        outputs = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
        assert all(len(output.outputs[0].token_ids) == tokens for output in outputs)

    return generate


def start_transformers(model: str, dtype: str) -> Generate:
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)

    def generate(prompts: list[list[int]], tokens: int) -> None:
        ids = torch.tensor(prompts)
        with torch.inference_mode():
            output = loaded.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                do_sample=False,
                max_new_tokens=tokens,
                eos_token_id=[],
                pad_token_id=0,
            )
        assert output.shape[1] == ids.shape[1] + tokens

    return generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtypes", nargs="*", default=["bfloat16", "float32"], help="for transformers")
    parser.add_argument("--no-native", action="store_true", help="for a model that Jumar has no class for")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    starters = [(f"transformers, {dtype}", start_transformers, dtype) for dtype in args.dtypes]
    starters += [(GENERAL, start_jumar, "transformers")]
    starters += [] if args.no_native else [("Jumar's own model", start_jumar, "jumar")]
    sides = {}
    for name, start, choice in starters:
        started = time.perf_counter()
        sides[name] = start(args.model, choice)
        print(f"{name} started in {time.perf_counter() - started:.1f} s")
        sides[name]([[1, 2, 3]], 4)

    rng = random.Random(0)
    for workload, (requests, length, tokens) in WORKLOADS.items():
        speeds: dict[str, list[float]] = {name: [] for name in sides}
        for _ in range(args.repeats):  # the sides take turns, as a machine's speed drifts
            prompts = [rng.choices(range(100, 10_000), k=length) for _ in range(requests)]
            for name, generate in sides.items():
                started = time.perf_counter()
                generate(prompts, tokens)
                speeds[name].append(requests * tokens / (time.perf_counter() - started))
        for name, own in speeds.items():
            ratios = [ours / theirs for ours, theirs in zip(speeds[GENERAL], own, strict=True)]
            spread = f"{median(ratios):.2f} times that ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"{workload}, {name}: {median(own):.1f} tokens/s; the {GENERAL} is {spread}", flush=True)


if __name__ == "__main__":
    main()
