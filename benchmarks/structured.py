"""Decoding speed under a JSON schema, as a share of the speed without one."""

import argparse
import time
from statistics import median

from jumar import LLM, SamplingParams, StructuredOutputsParams

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["engineer", "teacher", "doctor"]},
        "biography": {"type": "string"},
    },
    "required": ["name", "age", "role", "biography"],
    "additionalProperties": False,
}
# More people than fit, so that both sides decode the same number of tokens.
PEOPLE = StructuredOutputsParams(json={"type": "array", "items": PERSON, "minItems": 50})
QUESTION = [{"role": "user", "content": "List fifty invented people as JSON: name, age, role and biography."}]


def tokens_per_second(llm: LLM, batch: int, tokens: int, seed: int, constrained: bool) -> float:
    params = SamplingParams(
        n=batch,
        temperature=0.7,
        seed=seed,
        max_tokens=tokens,
        ignore_eos=True,
        structured_outputs=PEOPLE if constrained else None,
    )
    started = time.perf_counter()
    (output,) = llm.chat(QUESTION, params, use_tqdm=False)
    seconds = time.perf_counter() - started
    assert all(len(answer.token_ids) == tokens for answer in output.outputs)
    return batch * tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32], help="sequences at once")
    parser.add_argument("--tokens", type=int, default=64, help="for each sequence; default: 64")
    parser.add_argument("--repeats", type=int, default=5, help="pairs of runs for each median; default: 5")
    args = parser.parse_args()
    if min(args.repeats, args.tokens, *args.batches) < 1:
        parser.error("every count must be at least 1")

    with LLM(args.model, enable_startup_cache=False) as llm:
        tokens_per_second(llm, 1, 1, 0, constrained=False)
        print(
            f"The first constrained token took {1 / tokens_per_second(llm, 1, 1, 0, constrained=True):.2f} s"
        )
        print(
            f"Tokens a second, medians of {args.repeats}\n{'batch':>5}{'plain':>9}{'schema':>9}{'share':>8}"
        )
        for batch in args.batches:
            pairs = [
                {
                    side: tokens_per_second(llm, batch, args.tokens, seed, side)
                    for side in (seed % 2 == 0, seed % 2 == 1)
                }
                for seed in range(args.repeats)
            ]
            plain, bound = (median(pair[side] for pair in pairs) for side in (False, True))
            share = median(pair[True] / pair[False] for pair in pairs)
            print(f"{batch:>5}{plain:>9.1f}{bound:>9.1f}{share:>8.1%}")


if __name__ == "__main__":
    main()
