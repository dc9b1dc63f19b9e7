"""What all drivers share, so that every engine gets the same prompts and the same clock.

A driver is a child of `jumar.cli.bench.BenchProcess`, started with its settings as one JSON argument. Its engine has
`vocab_size`, and `generate(prompts, output_tokens, clock)`, which answers greedily and to full length.
"""

import json
import os
import random
import re
import sys
import time
from collections import Counter
from pathlib import Path


class Clock:
    """An engine calls `start` once it is set up, `tick` as new tokens come out, and nothing else."""

    def start(self):
        self.ticks = []
        self._started = time.perf_counter()

    def tick(self):
        self.ticks.append(time.perf_counter() - self._started)


def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def random_prompts(job, vocab_size, seed):
    rng = random.Random(seed)
    return [rng.choices(range(vocab_size), k=job["prompt_tokens"]) for _ in range(job["requests"])]


def replies(engine):
    runs = Counter()
    for line in sys.stdin:
        job = json.loads(line)
        runs[line] += 1
        prompts = job.get("prompts") or random_prompts(job, engine.vocab_size, seed=f"{line}{runs[line]}")
        clock = Clock()
        answers = engine.generate(prompts, job["output_tokens"], clock)
        if [len(answer) for answer in answers] != [job["output_tokens"]] * len(prompts):
            raise RuntimeError("the engine's answers are not of the length asked for")
        yield {
            "first_token_seconds": clock.ticks[0],
            "seconds": clock.ticks[-1],
            "peak_bytes": peak_bytes(),
            "answers": answers,
        }


def serve(engine_class):
    # Whatever a native library prints must not be taken for a reply.
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        for reply in replies(engine_class(**json.loads(sys.argv[1]))):
            print(json.dumps(reply), file=channel, flush=True)
    except Exception as error:
        print(json.dumps({"error": " ".join(str(error).split()) or repr(error)}), file=channel, flush=True)
