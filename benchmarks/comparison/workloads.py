"""What is timed. Prompts are random token ids, and answers are greedy and run to full length."""

from collections.abc import Mapping

from comparison.shapes import GRANITE, QWEN3, Shape
from jumar.cli import bench

WORKLOADS = bench.WORKLOADS | {"long": bench.Workload(1, 4096, 33)}
START_UP = "start-up"
FIRST_START = "first start"
"""A figure of the start-up workload, whose own figure is the second start."""


def applies(workload: str, shape: Shape) -> bool:
    return workload != "long" or shape in (QWEN3, GRANITE)


def figures(workload: str) -> tuple[str, ...]:
    """The rows of the table that one run of the workload fills."""
    several = {"long": ("long prefill", "long decode"), START_UP: (FIRST_START, START_UP)}
    return several.get(workload, (workload,))


def rates(workload: str, reply: Mapping[str, float]) -> dict[str, float]:
    """Tokens a second, for each of the workload's figures."""
    job = WORKLOADS[workload]
    if workload != "long":
        return {workload: job.counted_tokens / reply["seconds"]}
    first, last = reply["first_token_seconds"], reply["seconds"]
    return {
        "long prefill": job.prompt_tokens / first,
        "long decode": (job.output_tokens - 1) / (last - first),
    }
