"""`jumar bench`: throughput, start-up time and peak memory, each measured in a fresh child process.

That child is this module too: python -m jumar.cli.bench OPTIONS_JSON
"""

import argparse
import json
import math
import os
import random
import re
import resource
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, redirect_stdout, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any

from jumar.cli.flags import ENGINE_FLAGS, JSON_OUTPUT, Flag, engine_keywords
from jumar.config.environment import cache_cap
from jumar.config.options import EngineOptions
from jumar.config.sampling import SamplingParams
from jumar.config.vllm_flags import Shape
from jumar.errors import ConfigError, EngineError, JumarError
from jumar.frontend.offline import OfflineEngine
from jumar.logs import format_bytes, log


@dataclass(frozen=True)
class Workload:
    """Requests of random token ids, sent at once, answered greedily and to their full length."""

    requests: int
    prompt_tokens: int
    output_tokens: int

    @property
    def counted_tokens(self) -> int:
        """The output tokens; or the prompt's, where the clock stops at the first output."""
        return self.requests * (self.prompt_tokens if self.output_tokens == 1 else self.output_tokens)


WORKLOADS = {"prefill": Workload(1, 512, 1), "decode": Workload(1, 1, 128), "16-way": Workload(16, 128, 64)}
WARM_UP = Workload(2, 32, 4)
FIRST_TOKEN = Workload(1, 8, 1)
OUTSIDE = "outside kernels"
"""A profile's row for all the Python: scheduling, filling buffers and detokenizing."""


class BenchProcess:
    """A child that holds one engine. For each workload, a line of JSON goes in and one comes back.

    A reply has `seconds` and `peak_bytes`, or else `error`. Jumar's also has `weight_bytes`, and
    `kv_bytes`, the most that were in use so far. The child exits when its input ends.
    """

    def __init__(self, command: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        started = time.perf_counter()
        self._child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=os.environ | dict(env or {}),
        )
        try:
            self.run(FIRST_TOKEN)
        except BaseException:
            self._child.kill()
            self._child.communicate()
            raise
        self.start_seconds = time.perf_counter() - started
        """From the start of the process to its first token."""

    def run(self, workload: Workload) -> dict[str, Any]:
        assert self._child.stdin and self._child.stdout
        with suppress(BrokenPipeError):  # if the child has exited, its last reply says why
            self._child.stdin.write(json.dumps(asdict(workload)).encode() + b"\n")
        line = self._child.stdout.readline()
        if not line:
            raise EngineError(f"the benchmark's child process exited with status {self._child.wait()}")
        reply = json.loads(line)
        if "error" in reply:
            raise JumarError(reply["error"])
        return reply

    def __enter__(self) -> "BenchProcess":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            self._child.kill()
        self._child.communicate()


def start_jumar(keywords: Mapping[str, Any], quiet: bool = False) -> BenchProcess:
    command = [sys.executable, "-m", "jumar.cli.bench", json.dumps(keywords)]
    return BenchProcess(command, {"JUMAR_LOGGING_LEVEL": "WARNING"} if quiet else None)


def save_start(keywords: Mapping[str, Any]) -> None:
    """Fill the start-up cache now, since saving would slow whatever is timed beside it."""
    if EngineOptions(**keywords).enable_startup_cache and cache_cap():
        with start_jumar(keywords, quiet=True):
            pass


def import_torch_seconds() -> float:
    """The part of start-up that only a saved start avoids."""
    started = time.perf_counter()
    command = [sys.executable, "-c", "import torch; print(flush=True)"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        assert child.stdout
        child.stdout.readline()
        return time.perf_counter() - started


FLAGS = [
    Flag("repeats", "Runs for each median. Default: 3.", metavar="N", read=int, default=3),
    JSON_OUTPUT,
    Flag("profile", "Show the time in each operator, and in Python.", Shape.SWITCH, default=False),
    *ENGINE_FLAGS,
]


def run(args: argparse.Namespace) -> None:
    if args.repeats < 1:
        raise ConfigError(f"--repeats must be at least 1, got {args.repeats}")
    keywords = engine_keywords(args)
    options = EngineOptions(**keywords)
    if options.load_format == "dummy" and options.tokenizer is None:
        keywords.setdefault("skip_tokenizer_init", True)
    if args.profile:
        seconds = profile(keywords)
        print(json.dumps(seconds, indent=2) if args.json else format_profile(seconds))
        return
    results = measure(keywords, args.repeats)
    print(json.dumps(results, indent=2) if args.json else format_table(results))


def measure(keywords: Mapping[str, Any], repeats: int) -> dict[str, Any]:
    rates: dict[str, list[float]] = {name: [] for name in WORKLOADS}
    save_start(keywords)
    with start_jumar(keywords) as runner:
        reply = runner.run(WARM_UP)
        for repeat in range(repeats):
            log.info("round %d of %d", repeat + 1, repeats)
            for name, workload in WORKLOADS.items():
                reply = runner.run(workload)
                rates[name].append(workload.counted_tokens / reply["seconds"])
    # Timed last, when the model is downloaded and its files are in the page cache.
    starts, imports = [], []
    for _ in range(repeats):
        with start_jumar(keywords, quiet=True) as runner:
            starts.append(runner.start_seconds)
        imports.append(import_torch_seconds())
    return {
        "model": keywords["model"],
        "repeats": repeats,
        "tokens_per_second": {name: median(runs) for name, runs in rates.items()},
        "start_seconds": median(starts),
        "import_torch_seconds": median(imports),
        **{name: reply[name] for name in ("peak_bytes", "weight_bytes", "kv_bytes")},
    }


def format_table(results: Mapping[str, Any]) -> str:
    peak, weights, kv = results["peak_bytes"], results["weight_bytes"], results["kv_bytes"]
    rows = {name: f"{rate:.1f} tokens/s" for name, rate in results["tokens_per_second"].items()}
    rows["start-up"] = (
        f"{results['start_seconds']:.2f} s to the first token; "
        f"`import torch` alone takes {results['import_torch_seconds']:.2f} s"
    )
    rows["peak memory"] = (
        f"{format_bytes(peak)}: weights {format_bytes(weights)}, KV in use {format_bytes(kv)}, "
        f"the rest {format_bytes(peak - weights - kv)}"
    )
    return "\n".join(f"{name:<13}{value}" for name, value in rows.items())


def profile(keywords: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """Seconds by workload and operator, longest first."""
    rng, results = random.Random(0), {}
    options = EngineOptions(**{**keywords, "enable_startup_cache": False})  # saving would be timed too
    with closing(OfflineEngine(options)) as engine:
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


def _replies(options: EngineOptions) -> Iterator[dict[str, Any]]:
    rng = random.Random(0)
    most_blocks = 0
    with closing(OfflineEngine(options)) as engine:
        capacity, replicas = engine.capacity, options.data_parallel_size
        for line in sys.stdin:
            workload = Workload(**json.loads(line))
            length = workload.prompt_tokens + workload.output_tokens
            if length > capacity.max_model_len:
                raise ConfigError(f"bench needs a max_model_len of {length}, not {capacity.max_model_len}")
            seconds = time_workload(engine, workload, rng)
            # The last token is sampled but never run, so it takes no room.
            blocks = min(workload.requests, replicas * capacity.max_num_seqs) * math.ceil(
                (length - 1) / capacity.block_size
            )
            most_blocks = max(most_blocks, min(blocks, replicas * capacity.num_blocks))
            yield {
                "seconds": seconds,
                "peak_bytes": _peak_bytes(),
                "weight_bytes": replicas * capacity.weight_bytes,
                "kv_bytes": most_blocks * capacity.block_size * capacity.kv_bytes_per_token,
            }


def time_workload(engine: OfflineEngine, workload: Workload, rng: random.Random) -> float:
    params = SamplingParams(temperature=0, max_tokens=workload.output_tokens, ignore_eos=True)
    images = engine.model.images
    # Placeholders need their images. Only other special tokens come after them.
    vocabulary = range(min(images.token_id, images.video_token_id) if images else engine.model.vocab_size)
    prompts = [rng.choices(vocabulary, k=workload.prompt_tokens) for _ in range(workload.requests)]
    engine.control("reset_prefix_cache")
    started = time.perf_counter()
    engine.run([engine.inputs.check(engine.inputs.encode(prompt), params) for prompt in prompts])
    return time.perf_counter() - started


def _peak_bytes() -> int:
    """The peak resident memory of this process and of its replicas and workers."""
    import psutil

    children = psutil.Process().children(recursive=True)
    if sys.platform == "darwin":  # which tells only the present size of another process
        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return own + sum(child.memory_info().rss for child in children)
    # On Linux, ru_maxrss would start from the parent's size.
    total = 0
    for process in [psutil.Process(), *children]:
        with suppress(OSError):  # it has just exited
            status = Path(f"/proc/{process.pid}/status").read_text()
            total += 1024 * sum(map(int, re.findall(r"VmHWM:\s*(\d+)", status)))
    return total


def _run_child() -> None:
    channel = sys.stdout
    # A plugin's prints must not be taken for replies, and it is the parent that reports Ctrl-C.
    with redirect_stdout(sys.stderr), suppress(KeyboardInterrupt):
        try:
            for reply in _replies(EngineOptions(**json.loads(sys.argv[1]))):
                print(json.dumps(reply), file=channel, flush=True)
        except JumarError as error:
            print(json.dumps({"error": str(error)}), file=channel, flush=True)


if __name__ == "__main__":
    _run_child()
