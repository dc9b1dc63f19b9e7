"""The process that `bench.Runner` measures: python -m jumar.cli.bench_child OPTIONS_JSON"""

import json
import math
import random
import re
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import closing, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import psutil

from jumar.cli.bench import Workload
from jumar.config.options import EngineOptions
from jumar.config.sampling import SamplingParams
from jumar.errors import ConfigError, JumarError
from jumar.frontend.offline import OfflineEngine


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
            # The last token is drawn but never run, so it takes no room.
            blocks = min(workload.requests, replicas * capacity.max_num_seqs) * math.ceil(
                (length - 1) / capacity.block_size
            )
            most_blocks = max(most_blocks, min(blocks, replicas * capacity.num_blocks))
            kv_tokens = most_blocks * capacity.block_size
            yield {"seconds": seconds, "peak_bytes": _peak_bytes(), "kv_tokens": kv_tokens}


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
    """With the replicas and workers that are processes of their own."""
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


def main() -> None:
    channel = sys.stdout
    # A plugin's prints must not be taken for replies, and it is the parent that reports Ctrl-C.
    with redirect_stdout(sys.stderr), suppress(KeyboardInterrupt):
        try:
            for reply in _replies(EngineOptions(**json.loads(sys.argv[1]))):
                print(json.dumps(reply), file=channel, flush=True)
        except JumarError as error:
            print(json.dumps({"error": str(error)}), file=channel, flush=True)


if __name__ == "__main__":
    main()
