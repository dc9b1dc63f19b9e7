"""How far each way of running a model in 8 bits takes its distributions from fp32, on Python's manual.

Every matrix of transformers' own model but the routers is replaced, the output head included.
"""

import argparse
import pydoc_data.topics

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoTokenizer

from jumar.ops import int8
from jumar.ops.operators import Operators
from jumar.ops.types import MOST_INPUT_LEVELS, DynamicInt8

MOST_EXPERTS = 63  # a matrix with no more outputs than this is taken for a router


def q8_0(x, weight):
    """llama.cpp's scheme: both sides in groups of 32, with a float16 scale each."""

    def rounded(values):
        groups = values.unflatten(-1, (-1, 32))
        step = groups.abs().amax(-1, keepdim=True) / 127
        return ((groups / step).nan_to_num().round() * step.half()).flatten(-2)

    return rounded(x) @ rounded(weight).T


def jumar(rotated):
    def product(x, weight):
        levels, scale = Operators(x.device).quantize_rows(int8.hadamard(weight) if rotated else weight)
        input_levels = 127 if rotated else min(MOST_INPUT_LEVELS, (2**31 - 1) // (127 * x.shape[-1]))
        return int8.linear(x, levels, DynamicInt8(scale, input_levels, rotated), lambda a, b: a @ b.float().T)

    return product


SCHEMES = {"Q8_0": q8_0, "wide inputs": jumar(rotated=False), "rotated": jumar(rotated=True)}


class Replacing(TorchFunctionMode):
    def __init__(self, product):
        super().__init__()
        self.product = product

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not F.linear or len(args[1]) <= MOST_EXPERTS:
            return function(*args, **(kwargs or {}))
        x, weight, bias = (*args, None)[:3]
        return self.product(x, weight) + (0 if bias is None else bias)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--tokens", type=int, default=768)
    args = parser.parse_args()
    manual = "\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))
    for name in args.models:
        model = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, experts_implementation="eager"
        )
        ids = torch.tensor(
            [AutoTokenizer.from_pretrained(name).encode(manual[: 10 * args.tokens])[: args.tokens]]
        )
        exact = model(ids).logits[0].log_softmax(-1)
        divergences = {}
        for scheme, product in SCHEMES.items():
            with Replacing(product):
                found = model(ids).logits[0].log_softmax(-1)
            divergences[scheme] = F.kl_div(found, exact, log_target=True, reduction="batchmean").item()
            ratio = divergences[scheme] / divergences["Q8_0"]
            print(f"{name}, {scheme}: KL {divergences[scheme]:.5f}, {ratio:.2f} times Q8_0's", flush=True)


if __name__ == "__main__":
    main()
