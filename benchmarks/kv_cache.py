"""What an int8 KV cache does to speed at a long context, beside the 16-bit one. The two take turns.

Without a model, attention alone is timed on one thread, by that thread's CPU time, over more layers than L3 holds.
With one, whole decode steps are timed by the clock.
"""

import argparse
import time
from contextlib import ExitStack
from functools import partial
from statistics import median

import torch

from jumar import LLM, SamplingParams
from jumar.backends.cpu.launcher import CpuLauncher
from jumar.backends.cpu.native import Kernels
from jumar.backends.cpu.operators import CpuOperators
from jumar.backends.cpu.self_check import choose_build
from jumar.cli.self_test.problems import batch_of
from jumar.ops.types import AttentionSpec, CacheSpec

DTYPES = ("bfloat16", "int8")
HEADS = {"Qwen3-0.6B": (16, 8, 128), "Qwen3-4B": (32, 8, 128), "SmolLM2-135M": (9, 3, 64)}
BLOCK_SIZE, WORKING_SET, DECODED = 16, 256 << 20, 32


def compare(label, timers, repeats):
    rounds = [[timer() for timer in timers] for _ in range(repeats + 1)][1:]
    wide, narrow = (1000 * median(times) for times in zip(*rounds, strict=True))
    ratio = median(a / b for a, b in rounds)
    print(f"{label}: bfloat16 {wide:.3f} ms, int8 {narrow:.3f} ms, {ratio:.2f} times as fast", flush=True)


def filled_caches(ops, spec, dtype, batch, context):
    blocks = -(-context // BLOCK_SIZE)
    layers = -(-WORKING_SET // (context * ops.cache_bytes_per_token(spec, torch.bfloat16)))
    rows = torch.randn(context, spec.num_kv_heads * spec.head_dim)
    caches = [ops.new_cache(spec, blocks, BLOCK_SIZE, getattr(torch, dtype)) for _ in range(layers)]
    for cache in caches:
        ops.rotate_and_cache(rows, rows, rows, torch.empty(context, 0), None, None, cache, batch)
    return caches


def layer_seconds(ops, query, caches, batch):
    start = time.thread_time()
    for cache in caches:
        ops.attention(query, cache, batch, AttentionSpec(cache.spec.head_dim**-0.5))
    return (time.thread_time() - start) / len(caches)


def attention_alone(context, repeats):
    ops, tables = (
        CpuOperators(CpuLauncher(Kernels(choose_build(), 1))),
        [list(range(-(-context // BLOCK_SIZE)))],
    )
    for name, (heads, kv_heads, head_dim) in HEADS.items():
        spec, whole = CacheSpec(kv_heads, head_dim, head_dim), batch_of([range(context)], tables, BLOCK_SIZE)
        caches = [filled_caches(ops, spec, dtype, whole, context) for dtype in DTYPES]
        for rows in (1, 24):
            query = torch.randn(rows, heads * head_dim)
            batch = batch_of([range(context - rows, context)], tables, BLOCK_SIZE)
            timers = [partial(layer_seconds, ops, query, own, batch) for own in caches]
            compare(f"A layer of {name}, {rows} row(s)", timers, repeats)


def token_seconds(llm, prompt):
    """The prompt is in the prefix cache after the first call. A run of one token takes away what remains of it."""
    times = []
    for tokens in (1, 1 + DECODED):
        start = time.perf_counter()
        llm.generate([prompt], SamplingParams(max_tokens=tokens, ignore_eos=True), use_tqdm=False)
        times.append(time.perf_counter() - start)
    return (times[1] - times[0]) / DECODED


def whole_model(args):
    prompt, length = [100 + i % 100 for i in range(args.context)], args.context + DECODED + 1
    options = {"max_model_len": length, "quantization": args.quantization, "load_format": args.load_format}
    options["enable_startup_cache"] = False  # saving would run beside the first rounds
    with ExitStack() as stack:
        llms = [stack.enter_context(LLM(args.model, kv_cache_dtype=dtype, **options)) for dtype in DTYPES]
        compare("A decoded token", [partial(token_seconds, llm, prompt) for llm in llms], args.repeats)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--context", type=int, default=8000)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--quantization")
    parser.add_argument("--load-format", default="auto")
    args = parser.parse_args()
    if args.model:
        whole_model(args)
    else:
        attention_alone(args.context, args.repeats)


if __name__ == "__main__":
    main()
