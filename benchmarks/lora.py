"""How much of the base model's speed requests keep when they are spread over LoRA adapters."""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from peft import LoraConfig, get_peft_model_state_dict, inject_adapter_in_model
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from jumar import LLM, LoRARequest, SamplingParams

SHAPES = Path(__file__).parent / "shapes"
BLOCK = 32


def save_adapters(shape: Path, folder: Path, count: int, rank: int) -> list[LoRARequest]:
    """Random adapters for every linear layer of the decoder, with the names and shapes that PEFT gives."""
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
    with torch.device("meta"):
        model = inject_adapter_in_model(
            config, AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(shape))
        )
    empty = get_peft_model_state_dict(model, save_embedding_layers=False)
    for index in range(count):
        config.save_pretrained(str(folder / str(index)))
        tensors = {f"base_model.model.{name}": torch.randn(own.shape) / 100 for name, own in empty.items()}
        save_file(tensors, folder / str(index) / "adapter_model.safetensors")
    return [LoRARequest(str(index), index + 1, str(folder / str(index))) for index in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape", default="qwen3-0.6b", choices=sorted(path.name for path in SHAPES.iterdir())
    )
    parser.add_argument("--quantization", choices=["int8"])
    for name, default in {
        "requests": 16,
        "adapters": 4,
        "rank": 16,
        "prompt": 128,
        "answer": 64,
        "repeats": 3,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine, with JUMAR_NUM_THREADS=1"
    )
    args = parser.parse_args()
    if min(args.requests, args.adapters, args.rank, args.prompt, args.answer - 1, args.repeats) < 1:
        parser.error("each count must be at least 1, and --answer at least 2")
    clock: Callable[[], float] = time.process_time if args.cpu_time else time.perf_counter
    shape = SHAPES / args.shape
    tokens = range(json.loads((shape / "config.json").read_text()).get("vocab_size", 1000))
    prompts = [random.Random(seed).choices(tokens, k=args.prompt) for seed in range(args.requests)]
    options = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "quantization": args.quantization,
        "max_model_len": args.prompt + args.answer,
        "enable_prefix_caching": False,
        "block_size": BLOCK,
        "num_gpu_blocks_override": args.requests * ((args.prompt + args.answer) // BLOCK + 2),
    }

    def seconds(llm: LLM, loras: list[LoRARequest] | None, answer: int) -> float:
        params = SamplingParams(temperature=0, max_tokens=answer, ignore_eos=True, detokenize=False)
        start = clock()
        llm.generate(prompts, params, lora_request=loras, use_tqdm=False)
        return clock() - start

    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(shape, **options) as plain,
        LLM(shape, **options, enable_lora=True, max_loras=args.adapters, max_lora_rank=args.rank) as enabled,
    ):
        adapters = save_adapters(shape, Path(folder), args.adapters, args.rank)
        spread = [adapters[index % args.adapters] for index in range(args.requests)]
        cases = {
            "without enable_lora": (plain, None),
            "no adapter in use": (enabled, None),
            f"{args.adapters} adapters of rank {args.rank}": (enabled, spread),
        }
        for case in cases.values():
            seconds(*case, 2)
        rounds = [
            {
                name: (seconds(*cases[name], 1), seconds(*cases[name], args.answer))
                for name in (reversed(cases) if repeat % 2 else cases)
            }
            for repeat in range(args.repeats)
        ]

    print(f"{args.shape}: {args.requests} requests of {args.prompt} + {args.answer} tokens")
    print(f"{'':<26}{'tokens/s':>9}{'whole':>8}{'prefill':>9}{'decode':>8}")
    for name in cases:
        pairs = [(times["without enable_lora"], times[name]) for times in rounds]
        whole = median(base[1] / own[1] for base, own in pairs)
        prefill = median(base[0] / own[0] for base, own in pairs)
        decode = median((base[1] - base[0]) / (own[1] - own[0]) for base, own in pairs)
        speed = args.requests * args.answer / median(own[1] for _, own in pairs)
        print(f"{name:<26}{speed:>9.1f}{whole:>8.0%}{prefill:>9.0%}{decode:>8.0%}")


if __name__ == "__main__":
    main()
