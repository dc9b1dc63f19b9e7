"""The machine's bandwidth and arithmetic peaks, and the rates that they allow."""

import json
import os
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

from comparison.shapes import Shape
from comparison.workloads import WORKLOADS

LIMITS = {"bandwidth": "GB/s", "bf16 peak": "GFLOP/s", "int8 peak": "GOP/s"}


class Gauge:
    def __init__(self, folder: Path, threads: int) -> None:
        program = folder / "limits"
        folder.mkdir(parents=True, exist_ok=True)
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        flags = ("-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-pthread")
        subprocess.run([*compiler, *flags, Path(__file__).with_suffix(".cpp"), "-o", program], check=True)
        self._command = [program, str(threads)]

    def read(self) -> dict[str, float]:
        return json.loads(subprocess.check_output(self._command))


def rate_at_limit(shape: Shape, bits: int, figure: str, limits: Mapping[str, float]) -> float | None:
    """Tokens a second, for the figures that a single resource bounds."""
    job = WORKLOADS.get("long" if figure.startswith("long") else figure)
    if job and figure.endswith("decode"):
        return limits["bandwidth"] / shape.bytes_per_decode(bits, job.prompt_tokens + job.output_tokens / 2)
    if job and figure.endswith("prefill"):
        tokens = job.prompt_tokens
        matrices = shape.matrix_operations(tokens) / limits["int8 peak" if bits <= 8 else "bf16 peak"]
        return tokens / (matrices + shape.attention_operations(tokens) / limits["bf16 peak"])
    return None
