"""What the start-up cache gives, and what it costs: python -m benchmarks.startup {commands,failover,decode} [MODEL]

`compare.py --workloads start-up` has the start beside other engines.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from itertools import pairwise
from pathlib import Path
from statistics import median
from threading import Barrier

import psutil

from benchmarks.comparison.environment import as_installed
from jumar.cli.bench import WARM_UP, WORKLOADS, import_torch_seconds, save_start, start_jumar
from jumar.config.environment import cache_dir
from tests.support.checkpoints import SMOLLM
from tests.support.server import PATIENCE, Server

JUMAR = [sys.executable, "-m", "jumar"]
STREAMS, TOKENS_BEFORE_THE_KILL = 4, 32


def report(name: str, values: list[float], unit: str = "s") -> None:
    print(f"{name:<32}{median(values):7.3f} {unit} ({min(values):.3f} to {max(values):.3f})", flush=True)


def in_turns(timers: dict[str, Callable[[], float]], repeats: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in timers}
    for repeat in range(repeats):
        for name in reversed(timers) if repeat % 2 else timers:
            times[name].append(timers[name]())
    return times


def generate_seconds(model: str) -> float:
    """Until the command has printed its answer of one token, and exited."""
    started = time.perf_counter()
    command = [*JUMAR, "generate", model, "--chat", "--prompt", "Hello", "--max-tokens", "1"]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def serve_seconds(model: str) -> float:
    """Until a client that was already knocking has its answer of one token."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1})
    started = time.perf_counter()
    with subprocess.Popen([*JUMAR, "serve", model, "--port", str(port)]) as server:
        try:
            while server.poll() is None:
                client = HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
                with suppress(ConnectionError), closing(client):
                    client.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
                    reply = client.getresponse()
                    if reply.status == 200:
                        return time.perf_counter() - started
                    if reply.status != 503:
                        sys.exit(f"the server answered {reply.read()!r}")
                time.sleep(0.01)
        finally:
            server.terminate()
    sys.exit("the server has exited")


def commands(model: str, repeats: int) -> None:
    generate_seconds(model)
    timers = {
        "jumar generate": lambda: generate_seconds(model),
        "jumar serve": lambda: serve_seconds(model),
        "import torch": import_torch_seconds,
    }
    for name, times in in_turns(timers, repeats).items():
        report(name, times)


def failover(model: str, repeats: int) -> None:
    """The longest gap in any stream when a lone engine is killed, so that all must wait for its restart."""

    def stream(number: int, kill: Barrier | None = None) -> tuple[str, float]:
        fields = {"max_tokens": 4 * TOKENS_BEFORE_THE_KILL, "ignore_eos": True, "seed": number, "logprobs": 0}
        text, arrivals, tokens = "", [], 0
        for event in server.complete(f"Chapter {number}.", stream=True, **fields):
            text += event.choices[0].text
            tokens += len(event.choices[0].logprobs.tokens)
            arrivals.append(time.perf_counter())
            if kill and tokens >= TOKENS_BEFORE_THE_KILL:
                kill.wait(PATIENCE)
                kill = None
        return text, max(later - earlier for earlier, later in pairwise(arrivals))

    generate_seconds(model)
    with Server(model) as server, ThreadPoolExecutor(STREAMS) as clients:
        expected, pauses = [text for text, _ in clients.map(stream, range(STREAMS))], []
        for _ in range(repeats):
            kill = Barrier(STREAMS, server.engines()[0].kill)
            texts, gaps = zip(*clients.map(stream, range(STREAMS), [kill] * STREAMS), strict=True)
            if list(texts) != expected:
                sys.exit("a resumed answer differs")
            pauses.append(max(gaps))
        if server.metric("jumar:resumed_requests_total") != STREAMS * repeats:
            sys.exit("some streams had ended before the kill")
    report(f"longest pause of {STREAMS} streams", pauses)


def decode(model: str, repeats: int) -> None:
    """Weights mapped from the cache, against those that a first start packs into anonymous huge pages."""
    options, workload = {"model": model, "skip_tokenizer_init": True}, WORKLOADS["decode"]
    save_start(options)
    with start_jumar(options, quiet=True) as mapped:
        (child,) = psutil.Process().children()
        if not any(part.path.endswith("/weights") for part in child.memory_maps()):
            sys.exit("this model does not start from the cache; `jumar generate` says why")
        huge = re.findall(r"PmdMapped:\s*(\d+)", Path(f"/proc/{child.pid}/smaps_rollup").read_text())
        with start_jumar(options | {"enable_startup_cache": False}, quiet=True) as packed:
            weights = mapped.run(WARM_UP)["weight_bytes"]
            packed.run(WARM_UP)
            timers = {
                "mapped": lambda: workload.counted_tokens / mapped.run(workload)["seconds"],
                "anonymous": lambda: workload.counted_tokens / packed.run(workload)["seconds"],
            }
            rates = in_turns(timers, repeats)
    for name, values in rates.items():
        report(name, values, "tokens/s")
    report("mapped over anonymous", [a / b for a, b in zip(*rates.values(), strict=True)], "times")
    print(f"the file system gave huge pages to {1024 * sum(map(int, huge)) / weights:.0%} of the weights")


def main() -> None:
    measures = {measure.__name__: measure for measure in (commands, failover, decode)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("--repeats", type=int, default=5, help="rounds for each median; default: 5")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_dir()) as cache:  # on the file system of the real one
        os.environ.update(as_installed(Path(cache)))
        measures[args.measure](args.model, args.repeats)


if __name__ == "__main__":
    main()
