"""How far bfloat16 takes logprobs from fp32, in Jumar and in transformers, on Python's manual.

The error is the mean difference in the logprob of each position's likeliest token.
"""

import argparse
import pydoc_data.topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from jumar import LLM, SamplingParams


@torch.no_grad()
def transformers_logprobs(name, ids, dtype):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, experts_implementation="eager")
    return model(torch.tensor([ids])).logits[0, :-1].float().log_softmax(-1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--kv-cache-dtype", default="auto")
    args = parser.parse_args()
    manual = "\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))
    for name in args.models:
        ids = AutoTokenizer.from_pretrained(name).encode(manual[: 10 * args.tokens])[: args.tokens]
        exact, likeliest = transformers_logprobs(name, ids, torch.float32).max(-1)
        theirs = transformers_logprobs(name, ids, torch.bfloat16)[range(len(likeliest)), likeliest]
        types = {"dtype": "bfloat16", "kv_cache_dtype": args.kv_cache_dtype}
        with LLM(name, **types, max_model_len=len(ids) + 1, enforce_eager=True) as llm:
            (output,) = llm.generate([ids], SamplingParams(max_tokens=1, prompt_logprobs=20), use_tqdm=False)
        tables = zip(output.prompt_logprobs[1:], likeliest.tolist(), strict=True)
        ours = torch.tensor([table[token].logprob for table, token in tables])
        errors = [(each - exact).abs().mean() for each in (ours, theirs)]
        print("{}: Jumar {:.4f}, transformers {:.4f}".format(name, *errors), flush=True)


if __name__ == "__main__":
    main()
