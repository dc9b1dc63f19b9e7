"""What penalties and biases add to a decode step, on models of one layer, where nothing else hides it."""

import argparse
import random
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

from jumar import LLM
from jumar.engine.messages import SequenceRequest
from jumar.steps import LogitBias, SamplingSpec

SHAPE = Path(__file__).parent / "shapes" / "smollm2-135m"
NARROW = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
MODELS = {
    "width 64, 1,000 tokens": NARROW | {"vocab_size": 1000},
    "width 64, 49,152 tokens": NARROW,
    "width 576, 49,152 tokens": {},
}
STEPS = 4
_seq_ids = count()


def cases(vocab_size: int) -> dict[str, Callable[[], dict[str, Any]]]:
    """Each makes one sequence's settings, so no two sequences share their biases."""
    tokens, biases = LogitBias.of(dict.fromkeys(range(vocab_size), 0.5))
    stops = frozenset(range(vocab_size // 2))
    return {
        "plain": dict,
        "repetition": lambda: {"repetition_penalty": 1.1},
        "all three": lambda: {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.1},
        "every bias": lambda: {"logit_bias": LogitBias(tokens[:], biases[:])},
        "min_tokens": lambda: {"min_tokens": 10**6, "stop_token_ids": stops},
    }


def step_seconds(llm: LLM, prompt: list[int], specs: list[SamplingSpec], clock: Callable[[], float]) -> float:
    """The median of some steps in which all decode. They share the prompt's KV, which makes a plain step cheap."""
    core, seq_ids, times = llm.llm_engine.core, [next(_seq_ids) for _ in specs], []
    for seq_id, spec in zip(seq_ids, specs, strict=True):
        core.add(SequenceRequest(seq_id, prompt, spec, max_tokens=200))
    while len(core.step()) < len(specs):
        pass
    for _ in range(STEPS):
        start = clock()
        core.step()
        times.append(clock() - start)
    core.abort(seq_ids)
    while core.has_work():
        core.step()
    return median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=256, help="default: 256")
    parser.add_argument("--tokens", type=int, default=2000, help="in the prompt; default: 2000")
    parser.add_argument("--temperature", type=float, default=1.0, help="default: 1")
    parser.add_argument("--repeats", type=int, default=3, help="rounds for each median; default: 3")
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine, with JUMAR_NUM_THREADS=1"
    )
    args = parser.parse_args()
    if min(args.sequences, args.tokens, args.repeats) < 1:
        parser.error("--sequences, --tokens and --repeats must be at least 1")
    clock = time.process_time if args.cpu_time else time.perf_counter
    plain = [SamplingSpec(seed, temperature=args.temperature) for seed in range(args.sequences)]
    options = {
        "max_model_len": args.tokens + 200,
        "max_num_seqs": args.sequences,
        "skip_tokenizer_init": True,
    }

    print(f"A step of {args.sequences} sequences of {args.tokens} tokens, and what each setting adds to it")
    for name, sizes in MODELS.items():
        overrides, vocab_size = sizes | {"num_hidden_layers": 1}, sizes.get("vocab_size", 49152)
        prompt, settings = random.Random(0).choices(range(vocab_size), k=args.tokens), cases(vocab_size)
        with LLM(str(SHAPE), load_format="dummy", device="cpu", hf_overrides=overrides, **options) as llm:
            rounds = [
                {
                    case: step_seconds(
                        llm, prompt, [replace(spec, **settings[case]()) for spec in plain], clock
                    )
                    for case in (reversed(settings) if repeat % 2 else settings)
                }
                for repeat in range(args.repeats)
            ]
        added = {
            case: median(times[case] / times["plain"] - 1 for times in rounds) for case in list(settings)[1:]
        }
        milliseconds = 1000 * median(times["plain"] for times in rounds)
        print(
            f"{name:<26}{milliseconds:>7.1f} ms", *(f"  {case} {share:+.0%}" for case, share in added.items())
        )


if __name__ == "__main__":
    main()
