"""`jumar bench --profile`: where each workload's time goes."""

import random
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from jumar.cli.bench import WARM_UP, WORKLOADS
from jumar.cli.bench_child import time_workload
from jumar.config.options import EngineOptions
from jumar.frontend.offline import OfflineEngine

OUTSIDE = "outside kernels"
"""Scheduling, filling buffers and detokenizing: all the Python."""


def profile(keywords: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """Seconds by workload and operator, longest first."""
    rng, results = random.Random(0), {}
    with closing(OfflineEngine(EngineOptions(**keywords))) as engine:
        time_workload(engine, WARM_UP, rng)
        for name, workload in WORKLOADS.items():
            engine.control("profile", True)
            total = time_workload(engine, workload, rng)
            kernels = engine.control("profile", False)
            results[name] = dict(sorted(kernels.items(), key=lambda entry: -entry[1]))
            results[name][OUTSIDE] = total - sum(kernels.values())
    return results


def format_profile(results: Mapping[str, Mapping[str, float]]) -> str:
    lines = []
    for workload, parts in results.items():
        total = sum(parts.values())
        lines.append(f"{workload}: {total:.3f} s")
        lines += [
            f"  {name:<20}{seconds * 1e3:10.1f} ms{seconds / total:8.1%}" for name, seconds in parts.items()
        ]
    return "\n".join(lines)
