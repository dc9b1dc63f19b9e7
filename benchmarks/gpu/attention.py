"""Our paged attention against torch's flash kernel, which gets the same lengths in contiguous memory."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from statistics import median

import torch

from gpu.report import ATTENTION, Row
from gpu.workload import Workload
from jumar.ops.backend import find_backend
from jumar.ops.batch import Batch, HostLengths
from jumar.ops.operators import Operators
from jumar.ops.types import AttentionSpec, CacheSpec

_HEADS, _SPEC, _BLOCK, _SCALE = 16, CacheSpec(8, 128, 128), 16, 128**-0.5  # Qwen3-0.6B's
_BYTES_TO_ROTATE = 200 << 20  # four times an H100's L2 cache
_ROUNDS = 5


def _batches() -> dict[str, list[tuple[int, int]]]:
    """Each sequence as its rows and its length."""
    rng = random.Random(0)
    decodes = [(1, rng.randint(100, 1700)) for _ in range(256)]
    return {
        "1 decode at 2,048": [(1, 2048)],
        "1 decode at 32,000": [(1, 32_000)],
        "16 decodes": decodes[:16],
        "256 decodes": decodes,
        "256 decodes at 1,024": [(1, 1024)] * 256,
        "127 decodes at 200 and one at 32,000": [(1, 200)] * 127 + [(1, 32_000)],
        "prompt of 512": [(512, 512)],
        "14 prompts": [(n, n) for n in (rng.randint(100, 1024) for _ in range(14))],
        "4 prompts of 2,048": [(2048, 2048)] * 4,
        "prompt of 8,192": [(8192, 8192)],
        "last 8,192 of 32,000": [(8192, 32_000)],
        "last 64 of 32,000": [(64, 32_000)],
        "128 decodes and 2 prompts of 1,024": decodes[:128] + [(1024, 1024)] * 2,
    }


def _timer(calls: list[Callable[[], object]]) -> Callable[[], float]:
    """Microseconds a call, in a graph."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()

    def time() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / len(calls)

    return time


def _compare(ops: Operators, name: str, sequences: list[tuple[int, int]]) -> Row:
    counts, lengths = zip(*sequences, strict=True)
    ints = partial(torch.tensor, dtype=torch.int32)
    needed = [-(-length // _BLOCK) for length in lengths]
    size = sum(needed) * _BLOCK * ops.cache_bytes_per_token(_SPEC, torch.bfloat16)
    caches = [
        ops.new_cache(_SPEC, sum(needed), _BLOCK, torch.bfloat16)
        for _ in range(max(2, min(24, _BYTES_TO_ROTATE // size)))
    ]
    for cache in caches:
        for part in cache.data:
            part.normal_()
    tables = torch.nn.utils.rnn.pad_sequence(torch.randperm(sum(needed)).int().split(needed), True)
    starts, ends = ints([0, *accumulate(counts)]), ints([0, *accumulate(lengths)])
    batch = Batch(starts, starts, starts, ints(lengths), tables, HostLengths(), max(counts) == 1)
    query = torch.randn(sum(counts), _HEADS, _SPEC.head_dim, dtype=torch.bfloat16)

    def flash(cache, ragged: bool) -> object:
        inputs = [query, *(part[: sum(lengths)] for part in cache.data)]
        if not ragged:
            inputs = [tensor.unflatten(0, (len(sequences), -1)) for tensor in inputs]
        bounds = (starts, ends) if ragged else (None, None)
        return torch.ops.aten._flash_attention_forward(
            *inputs, *bounds, max(counts), max(lengths), 0.0, True, False
        )

    # Equal lengths can also take flash's other form, which splits long contexts. The faster form counts.
    kernels = [
        lambda cache: ops.attention(query.flatten(1), cache, batch, AttentionSpec(_SCALE)),
        partial(flash, ragged=True),
    ]
    kernels += [partial(flash, ragged=False)] * (len(set(sequences)) == 1)
    timers = [_timer([partial(kernel, cache) for cache in caches]) for kernel in kernels]
    rounds = [[time() for time in timers] for _ in range(_ROUNDS)]
    ours, *others = map(median, zip(*rounds, strict=True))
    ratio = min(others) / ours
    return Row(f"{ATTENTION}: {name}", "", f"{ours:,.1f} us, {ratio:.2f} times flash's speed", ratio)


def compare(workload: Workload) -> Iterator[Row]:
    if workload.device != "cuda":
        yield Row(ATTENTION, "skipped", "torch's flash kernel needs a GPU")
        return
    ops = find_backend("cuda")().operators(torch.bfloat16)
    with ops.device:
        for name, sequences in _batches().items():
            yield _compare(ops, name, sequences)
