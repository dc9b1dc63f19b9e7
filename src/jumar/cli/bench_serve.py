"""`jumar bench serve`: throughput and latency of a running server, ours or any with OpenAI's interface."""

import argparse
import json
import os
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from itertools import pairwise
from statistics import fmean, median, quantiles
from typing import Any
from urllib.parse import urlsplit

from jumar.cli.flags import JSON_OUTPUT, flags_of, keywords
from jumar.config.declarations import brief, normalize_fields, option
from jumar.errors import ConfigError, JumarError

# Every vocabulary has these, and the server does not tell its size.
_TOKEN_IDS = range(256)
_SILENCE_SECONDS = 600


@dataclass(frozen=True)
class Load:
    """The requests to send, and where to. The defaults are the 16-way workload of `jumar bench`."""

    base_url: str | None = option(None, "The server's URL, in place of --host and --port.")
    host: str = option("127.0.0.1", "The server's address.")
    port: int = option(8000, "The server's port.", at_least=1, at_most=65535)
    api_key: str | None = option(None, "The server's key; by default VLLM_API_KEY.")
    model: str | None = option(None, "The model's name; by default the server's first.")
    num_prompts: int = option(16, "How many requests to send.", at_least=1)
    max_concurrency: int = option(256, "Most requests at once.", at_least=1)
    request_rate: float | None = option(
        None,
        "Mean requests a second, at random intervals; by default all at once.",
        above=0,
        prepare=lambda rate: None if rate == float("inf") else rate,
    )
    random_input_len: int = option(128, "Tokens in each prompt.", at_least=1)
    random_output_len: int = option(64, "Tokens in each answer.", at_least=1)
    seed: int | None = option(None, "Repeats the prompts, which then hit the prefix cache.")

    def __post_init__(self) -> None:
        normalize_fields(self, lambda message, _: ConfigError(message))


@dataclass(frozen=True)
class Timing:
    sent: float
    chunks: list[float]
    """When each chunk with tokens arrived."""
    tokens: int


class CompletionsClient:
    """Streams completions through the standard library, which takes little of the server's cores."""

    def __init__(self, load: Load) -> None:
        host = f"[{load.host}]" if ":" in load.host else load.host
        self._base_url = (load.base_url or f"http://{host}:{load.port}").rstrip("/").removesuffix("/v1")
        if not self._base_url.startswith(("http://", "https://")):
            raise ConfigError(f"base_url must start with http:// or https://, got {brief(load.base_url)}")
        self._headers = {"Content-Type": "application/json"}
        if key := load.api_key or os.environ.get("VLLM_API_KEY"):
            self._headers["Authorization"] = f"Bearer {key.strip()}"

    def first_model(self) -> str:
        with self._request("GET", "/v1/models") as response:
            return json.load(response)["data"][0]["id"]

    def complete(self, model: str, prompt: list[int], tokens: int) -> Timing:
        sampling = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        body = json.dumps({"model": model, "prompt": prompt, **sampling, **streaming})
        sent = time.perf_counter()
        with self._request("POST", "/v1/completions", body) as response:
            # Parsing waits until the end, so that it delays no other stream's clock.
            events = [(time.perf_counter(), line[5:]) for line in response if line.startswith(b"data:")]
            parsed = [(when, json.loads(data)) for when, data in events if data.strip() != b"[DONE]"]
            last = parsed[-1][1]
            if "error" in last:
                raise JumarError(f"the server failed a request: {last['error']['message']}")
            chunks = [when for when, chunk in parsed if chunk["choices"]]
            return Timing(sent, chunks, last["usage"]["completion_tokens"])

    @contextmanager
    def _request(self, method: str, path: str, body: str | None = None) -> Iterator[HTTPResponse]:
        where = self._base_url + path
        try:
            url = urlsplit(where)
            connect = HTTPSConnection if url.scheme == "https" else HTTPConnection
            with closing(connect(url.netloc, timeout=_SILENCE_SECONDS)) as connection:
                connection.request(method, url.path, body, self._headers)
                response = connection.getresponse()
                if response.status != 200:
                    raise JumarError(f"{where} answered {response.status}: {response.read(500)!r}")
                yield response
        except (OSError, HTTPException) as error:
            raise JumarError(f"cannot reach {where}: {error}; is the server running?") from None
        except (ValueError, LookupError, TypeError) as error:
            raise JumarError(
                f"{where} did not answer as OpenAI's API does ({type(error).__name__})"
            ) from None


_LOAD_FLAGS = flags_of(Load, "load")
FLAGS = [JSON_OUTPUT, *_LOAD_FLAGS]


def run(args: argparse.Namespace) -> None:
    results = measure(Load(**keywords(args, _LOAD_FLAGS)))
    print(json.dumps(results, indent=2) if args.json else format_table(results))


def measure(load: Load) -> dict[str, Any]:
    """Send the load and time it. A failed request is an error, as the rest would flatter the server."""
    client, rng = CompletionsClient(load), random.Random(load.seed)
    model = load.model or client.first_model()
    warm_up, *prompts = [
        rng.choices(_TOKEN_IDS, k=load.random_input_len) for _ in range(load.num_prompts + 1)
    ]
    client.complete(model, warm_up, min(load.random_output_len, 4))
    pool = ThreadPoolExecutor(load.max_concurrency)
    try:
        futures: list[Future[Timing]] = []
        for prompt in prompts:
            if futures and load.request_rate:
                time.sleep(rng.expovariate(load.request_rate))
            futures.append(pool.submit(client.complete, model, prompt, load.random_output_len))
        return summarize(model, [future.result() for future in futures])
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def summarize(model: str, timings: Sequence[Timing]) -> dict[str, Any]:
    seconds = max(timing.chunks[-1] for timing in timings) - min(timing.sent for timing in timings)
    tokens = sum(timing.tokens for timing in timings)
    return {
        "model": model,
        "requests": len(timings),
        "seconds": seconds,
        "output_tokens": tokens,
        "requests_per_second": len(timings) / seconds,
        "tokens_per_second": tokens / seconds,
        "first_token_ms": _spread([timing.chunks[0] - timing.sent for timing in timings]),
        "between_tokens_ms": _spread([b - a for timing in timings for a, b in pairwise(timing.chunks)]),
        "end_to_end_ms": _spread([timing.chunks[-1] - timing.sent for timing in timings]),
    }


def _spread(seconds: Sequence[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    p99 = quantiles(seconds, n=100, method="inclusive")[-1] if len(seconds) > 1 else seconds[0]
    return {"mean": 1000 * fmean(seconds), "median": 1000 * median(seconds), "p99": 1000 * p99}


def format_table(results: Mapping[str, Any]) -> str:
    rows = {
        "requests": f"{results['requests']} in {results['seconds']:.2f} s, "
        f"{results['requests_per_second']:.2f} a second",
        "throughput": f"{results['tokens_per_second']:.1f} output tokens/s",
    }
    for name in ("first token", "between tokens", "end to end"):
        if spread := results[f"{name.replace(' ', '_')}_ms"]:
            rows[name] = ", ".join(f"{figure} {value:.1f} ms" for figure, value in spread.items())
    return "\n".join(f"{name:<16}{value}" for name, value in rows.items())
