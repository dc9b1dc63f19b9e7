"""What one client's request costs the others, with SmolLM2 under `jumar serve` and llama-server.

`long-prompt` sends 6,000 tokens three times: alone, with short requests arriving, and beside a running stream.
Each other case sends one costly request, and beside it two-token requests and /health, one after another. It is
dropped after `--seconds`. Every figure is the worst that was seen.
"""

import argparse
import http.client
import json
import multiprocessing
import random
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from threading import Event

import psutil
from comparison.shapes import SMOLLM2
from comparison.workspace import DEFAULT_FOLDER, Workspace

from jumar.loading.hub import ModelSource

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
LONG_PROMPT = 6000
VOCAB_SIZE = SMOLLM2.config["vocab_size"]
PATIENCE = 600

_rng = random.Random(0)


def completion(tokens: int, max_tokens: int, **fields: object) -> dict:
    """A body with a new random prompt, of which no cache has any part."""
    prompt = _rng.choices(range(100, VOCAB_SIZE), k=tokens)
    return {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "seed": 0} | fields


def chat(messages: list, **fields: object) -> dict:
    return {"messages": messages, "max_tokens": 16} | fields


def flat_schema() -> dict:
    schema = {"type": "object", "properties": {f"p{i}": {"type": "string"} for i in range(5000)}}
    return {"type": "json_schema", "json_schema": {"name": "flat", "schema": schema}}


COSTLY: dict[str, Callable[[], dict]] = {
    "echo": lambda: completion(1500, 1, echo=True, logprobs=20, n=64, stream=True),
    "logprobs": lambda: completion(16, 128, logprobs=20, n=32),
    "logit-bias": lambda: completion(16, 64, n=32, logit_bias=dict.fromkeys(range(VOCAB_SIZE), 0.5)),
    "penalty": lambda: completion(2000, 32, n=64, repetition_penalty=1.1, repeat_penalty=1.1),
    "grammar": lambda: completion(16, 64, n=16, guided_grammar="start: e\ne: e e | e e e | /[a-z ]/"),
    "messages": lambda: chat([{"role": "user", "content": ""}] * 150_000),
    "schema": lambda: chat([{"role": "user", "content": "Hello"}], response_format=flat_schema()),
    "long-chat": lambda: chat([{"role": "user", "content": ""}] * 65_000),
    "long-text": lambda: chat([{"role": "user", "content": "<|im_end|>" * 1_600_000}]),
    "token-ids": lambda: completion(1, 1, prompt=[100] * 3_300_000),
    "wide-json": lambda: chat(
        [{"role": "user", "content": "Hello"}], chat_template_kwargs=dict.fromkeys(range(299_000), 0)
    ),
    "bad-words": lambda: completion(16, 8, n=128, bad_words=[f"w{i} " * 40 for i in range(4096)]),
    "stop": lambda: completion(16, 64, n=32, stop=[f"{i:4}" * 256 for i in range(256)], stream=True),
    "seats": lambda: completion(1, 64, n=128, prompt=[[100], [101]]),
}
NOT_IN_LLAMA_SERVER = {
    "echo": "it scores no prompt",
    "bad-words": "it has no such field",
    "grammar": "it takes no left recursion",
}


@contextmanager
def sent(port: int, body: dict | None) -> Iterator[http.client.HTTPResponse]:
    """The response to a body, or without one to /health."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        if body is None:
            connection.request("GET", "/health")
        else:
            path = CHAT if "messages" in body else COMPLETIONS
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            yield response


def seconds_for(port: int, body: dict | None) -> float:
    started = time.perf_counter()
    with sent(port, body) as response:
        content = response.read()
    if response.status != 200:
        raise RuntimeError(f"status {response.status}: {content[:200]!r}")
    return time.perf_counter() - started


def worst(port: int, body: Callable[[], dict | None], pause: float, over: Event) -> float:
    times = []
    while not over.wait(pause) or not times:
        times.append(seconds_for(port, body()))
    return max(times)


def longest_gap(port: int, running: Event, over: Event) -> float:
    times = []
    with sent(port, completion(8, 2000, stream=True)) as response:
        for line in response:
            if line.startswith(b"data:"):
                times.append(time.perf_counter())
                running.set()
                if over.is_set():
                    break
    return max(later - earlier for earlier, later in pairwise(times))


@contextmanager
def in_threads() -> Iterator[tuple[ThreadPoolExecutor, Event]]:
    """Threads, and an event that tells them when the block ends."""
    over = Event()
    with ThreadPoolExecutor() as threads:
        try:
            yield threads, over
        finally:
            over.set()


def long_prompt(port: int) -> str:
    alone = seconds_for(port, completion(LONG_PROMPT, 1))
    with in_threads() as (threads, over):
        short = threads.submit(worst, port, lambda: completion(3, 1), alone / 10, over)
        with_short = seconds_for(port, completion(LONG_PROMPT, 1))
    running = Event()
    with in_threads() as (threads, over):
        gap = threads.submit(longest_gap, port, running, over)
        running.wait(PATIENCE)
        with_stream = seconds_for(port, completion(LONG_PROMPT, 1))
    return (
        f"alone {alone:.1f} s; a short request's first token {short.result():.2f} s, "
        f"{short.result() / with_short:.1%} of the long one's time; a stream's gap {gap.result():.2f} s; "
        f"the long one beside that stream {with_stream / alone:.2f} times its time alone"
    )


def send_costly(port: int, case: str, status) -> None:
    """In a process of its own, so that its megabytes of JSON do not hold the GIL against the probes."""
    with sent(port, COSTLY[case]()) as response:
        while response.read(2**20):
            pass
        status.value = response.status


def beside_costly(port: int, case: str, seconds: float) -> str:
    status = multiprocessing.Value("i", 0)
    sender = multiprocessing.Process(target=send_costly, args=(port, case, status))
    started = time.perf_counter()
    sender.start()
    _rng.seed(case)  # or the probes would repeat the start of its prompt
    with in_threads() as (threads, over):
        short = threads.submit(worst, port, lambda: completion(3, 2), 0.1, over)
        health = threads.submit(worst, port, lambda: None, 0.05, over)
        sender.join(seconds)
        took = time.perf_counter() - started
        sender.kill()
    sender.join()
    outcome = f"status {status.value}" if status.value else "unfinished"
    return f"two tokens {short.result():.2f} s; /health {health.result():.2f} s; itself {outcome} after {took:.1f} s"


@contextmanager
def serving(command: list) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", port]
    server = subprocess.Popen(list(map(str, command + address)), stdout=sys.stderr)
    try:
        while server.poll() is None:
            with suppress(OSError, RuntimeError):
                seconds_for(port, None)
                break
            time.sleep(0.2)
        seconds_for(port, completion(256, 8))
        yield port
    finally:
        server.kill()
        server.wait()


def llama_server(program: str, workspace: Path) -> list:
    source = ModelSource(SMOLLM2.repository, SMOLLM2.revision)
    source.file("tokenizer_config.json")
    model = Workspace(workspace).gguf_to_serve(SMOLLM2, source.file("tokenizer.json").parent)
    threads = min(psutil.cpu_count(logical=False), len(psutil.Process().cpu_affinity()))
    settings = f"--parallel 256 --kv-unified --ctx-size 32768 --cache-ram 0 --threads {threads} --log-disable"
    return [program, "--model", model, *settings.split()]


def main() -> None:
    cases = ["long-prompt", *COSTLY]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--servers", nargs="+", choices=["jumar", "llama-server"])
    parser.add_argument(
        "--llama-server", default=shutil.which("llama-server"), help="default: the one on PATH"
    )
    parser.add_argument("--seconds", type=float, default=15, help="for each costly request; default: 15")
    parser.add_argument("--workspace", type=Path, default=DEFAULT_FOLDER, help="where the GGUF file is kept")
    args = parser.parse_args()
    for name in args.servers or ["jumar", "llama-server"]:
        if name == "jumar":
            command = [
                sys.executable,
                "-m",
                "jumar",
                "serve",
                SMOLLM2.repository,
                "--revision",
                SMOLLM2.revision,
            ]
            command += ["--disable-log-requests", "--disable-log-stats", "--no-enable-startup-cache"]
        elif args.llama_server:
            command = llama_server(args.llama_server, args.workspace)
        else:
            print("llama-server: not found; install llama.cpp, or give --llama-server")
            continue
        for case in args.cases:
            if name == "llama-server" and case in NOT_IN_LLAMA_SERVER:
                result = f"left out, as {NOT_IN_LLAMA_SERVER[case]}"
            else:
                with serving(
                    command
                ) as port:  # afresh, as a server may still be at work on a dropped request
                    try:
                        result = (
                            beside_costly(port, case, args.seconds) if case in COSTLY else long_prompt(port)
                        )
                    except (OSError, RuntimeError, http.client.HTTPException) as error:
                        result = f"failed: {error}"
            print(f"{name}, {case}: {result}", flush=True)


if __name__ == "__main__":
    main()
