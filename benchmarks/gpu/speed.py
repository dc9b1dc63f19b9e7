"""Output tokens a second, in answers of fixed length, by default greedy. The clock includes the prompts."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

from gpu.report import BATCH, ONE_STREAM, START, Row
from gpu.workload import Workload
from jumar import LLM, ConfigError, SamplingParams

Requests = list[tuple[list[int], int]]
_TRANSFORMERS_BATCH = 32  # it pads all to the longest, and the cache for 256 would fill an H100
_SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}  # Qwen2.5's defaults, as is the penalty
_PENALIZED = _SAMPLED | {"repetition_penalty": 1.05}


def _rate(name: str, answer: Callable[[Requests], int], requests: Requests, runs: int = 1) -> Row:
    """`answer` returns how many of the wanted tokens it made."""
    answer([(prompt, 2) for prompt, _ in requests])
    rates = []
    for _ in range(runs):
        started = time.perf_counter()
        tokens = answer(requests)
        rates.append(tokens / (time.perf_counter() - started))
    rate = median(rates)
    return Row(name, "", f"{rate:,.0f} tokens/s; {len(requests)} request(s), {tokens:,} tokens out", rate)


def _generate(llm: LLM, requests: Requests, **settings: float) -> int:
    llm.reset_prefix_cache()
    settings = {"temperature": 0} | settings
    params = [SamplingParams(max_tokens=length, ignore_eos=True, **settings) for _, length in requests]
    outputs = llm.generate([prompt for prompt, _ in requests], params, use_tqdm=False)
    return sum(len(output.outputs[0].token_ids) for output in outputs)


def _variations(name: str, workload: Workload, llm: LLM) -> Iterator[Row]:
    yield _rate(f"{name}: sampled {BATCH}", partial(_generate, llm, **_SAMPLED), workload.batch())
    yield _rate(f"{name}: penalized {BATCH}", partial(_generate, llm, **_PENALIZED), workload.batch())
    requests = workload.long_prompt()
    seconds = 1 / _rate("", partial(_generate, llm), requests, runs=3).value
    yield Row(f"{name}: long prompt", "", f"{seconds:.2f} s for {len(requests[0][0]):,} tokens", seconds)


def _measure(
    name: str, workload: Workload, folder: Path, vary: bool = False, **options: object
) -> Iterator[Row]:
    with LLM(folder, load_format="dummy", **workload.options, **options) as llm:
        answer = partial(_generate, llm)
        answer([([1], 1)])
        seconds = time.time() - workload.spawned
        yield Row(f"{name}: {START}", "", f"{seconds:.1f} s from the start of the process", seconds)
        yield _rate(f"{name}: {ONE_STREAM}", answer, workload.one_stream(), runs=3)
        yield _rate(f"{name}: {BATCH}", answer, workload.batch())
        if vary:
            yield from _variations(name, workload, llm)
        report = llm.graph_report()
    yield Row(
        f"{name}: steps", "", "{mode}; {replayed} replayed, {eager} eager".format(**report, **report["steps"])
    )


def with_graphs(workload: Workload) -> Iterator[Row]:
    return _measure("graphs", workload, workload.folder("qwen3-0.6b"), vary=True, graph_fallback="error")


def qwen3_5(workload: Workload) -> Iterator[Row]:
    return _measure("Qwen3.5", workload, workload.folder("qwen3.5-0.8b"), vary=True, graph_fallback="error")


def eager(workload: Workload) -> Iterator[Row]:
    return _measure("eager", workload, workload.folder("qwen3-0.6b"), enforce_eager=True)


def int4(workload: Workload) -> Iterator[Row]:
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
    folder = workload.folder("qwen3-4b", quantization_config=awq)
    return _measure("4B AWQ", workload, folder, graph_fallback="error")


def large_w8a8(workload: Workload) -> Iterator[Row]:
    """Static int8 attention and dynamic int8 experts, as ModelSlim makes them."""
    try:
        yield from _measure(
            "30B W8A8",
            workload,
            workload.folder("qwen3-30b-a3b"),
            quantization="ascend",
            graph_fallback="error",
        )
    except ConfigError as error:
        if "does not fit" not in str(error):
            raise
        yield Row("30B W8A8", "skipped", str(error))


def with_transformers(workload: Workload) -> Iterator[Row]:
    import torch

    from gpu.answers import random_model

    model = random_model(workload, workload.folder("qwen3-0.6b"))

    def answer(requests: Requests) -> int:
        width, longest = max(len(prompt) for prompt, _ in requests), max(length for _, length in requests)
        padded = torch.tensor([[-1] * (width - len(p)) + p for p, _ in requests], device=model.device)
        lengths = {"min_new_tokens": longest, "max_new_tokens": longest}
        mask = (padded >= 0).long()
        model.generate(padded * mask, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths).cpu()
        return sum(length for _, length in requests)

    yield _rate(f"transformers: {ONE_STREAM}", answer, workload.one_stream())
    yield _rate(f"transformers: {BATCH}", answer, workload.batch()[:_TRANSFORMERS_BATCH])
