"""A bounded soak of `jumar serve`, through the official client: python -m benchmarks.soak

Good requests of every kind, bad ones and disconnects all compete for a KV pool that holds few of them, while the
engine is killed now and then. The run fails unless every good answer is the offline engine's, every request is
counted, every block comes back and memory stays flat.
"""

import argparse
import asyncio
import gc
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import openai
import psutil

from jumar import LLM, SamplingParams
from tests.support.checkpoints import save_tiny
from tests.support.server import Server, is_gone

CONTEXT = 256
POOL = ("--max-model-len", CONTEXT, "--block-size", 16, "--num-gpu-blocks-override", 32)
MOST_GROWTH_MIB = 4
REQUESTS_A_SAMPLE = 20
OFFLINE_BATCH = 2000
# Few, or the tokenizer's bounded cache of words would still be filling when the run ends.
WORDS = ["a", "rope", "knot", "été", "한글", "山", "up", "clamp"]
KINDS = {"whole": 4, "streamed": 4, "leaves whole": 1, "leaves streamed": 1, "bad": 1}
FAULTS = [{"temperature": -1}, {"max_tokens": CONTEXT}, {"n": 1000}, {"stop": [""]}, {"guided_regex": "("}]


@dataclass
class Case:
    kind: str
    is_chat: bool
    text: str
    fields: dict[str, Any]
    expected: list[str] = field(default_factory=list)

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": "user", "content": self.text}]


def make_case(rng: random.Random) -> Case:
    (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
    words = rng.choices(WORDS, k=rng.randint(1, 8))
    text = rng.choice(["", "One shared beginning. " * 2]) + " ".join(words)
    fields = {"seed": rng.getrandbits(32), "max_tokens": rng.randint(1, 12)}
    fields |= rng.choice([{}, {"temperature": 0}, {"n": 3}, {"top_k": 20, "repetition_penalty": 1.2}])
    fields |= rng.choice([{}, {}, {"stop": rng.sample("abcdefgh", 3)}])
    if kind == "bad":
        fields |= rng.choice(FAULTS)
    elif kind.startswith("leaves"):
        fields |= {"max_tokens": 40, "ignore_eos": True, "stop": []}
    return Case(kind, rng.random() < 0.5, text, fields)


def answer_offline(model: str, cases: list[Case]) -> None:
    with LLM(model) as llm:
        for start, is_chat in product(range(0, len(cases), OFFLINE_BATCH), (False, True)):
            batch = cases[start : start + OFFLINE_BATCH]
            good = [case for case in batch if case.kind in ("whole", "streamed") and case.is_chat == is_chat]
            params = [SamplingParams(**case.fields) for case in good]
            prompts = [case.messages if is_chat else case.text for case in good]
            outputs = (llm.chat if is_chat else llm.generate)(prompts, params, use_tqdm=False)
            for case, output in zip(good, outputs, strict=True):
                case.expected = [answer.text for answer in output.outputs]


async def is_served_right(client: openai.AsyncOpenAI, model: str, case: Case) -> bool:
    stream = case.kind.endswith("streamed")
    body = {"model": model, "stream": stream, **case.fields}
    body |= {"messages": case.messages} if case.is_chat else {"prompt": case.text}
    # The typed methods would spend more time on their types than the server does on the answer.
    path = "/chat/completions" if case.is_chat else "/completions"
    call = client.post(path, body=body, cast_to=object, stream=stream, stream_cls=openai.AsyncStream[object])
    try:
        if case.kind == "leaves whole":
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(call, random.uniform(0, 0.5))
            return True
        reply = await call
    except openai.BadRequestError as error:
        return case.kind == "bad" and error.param in case.fields
    if case.kind == "bad":
        return False
    if case.kind == "whole":
        return [
            c["message"]["content"] if case.is_chat else c["text"] for c in reply["choices"]
        ] == case.expected
    texts, finishes = [""] * len(case.expected), 0
    async with reply:
        async for chunk in reply:
            if case.kind == "leaves streamed":
                return True
            (choice,) = chunk["choices"]
            texts[choice["index"]] += choice["delta"]["content"] if case.is_chat else choice["text"]
            finishes += choice["finish_reason"] is not None
    return (texts, finishes) == (case.expected, len(case.expected))


@dataclass
class Watch:
    """Samples resident memory as requests end, and kills the engine after each `period` of them."""

    server: Server
    total: int
    period: int
    ended: int = 0
    front: list[float] = field(default_factory=list)
    engines: list[list[float]] = field(default_factory=lambda: [[]])
    """MiB, with a list for each engine that has lived."""

    def note_request(self) -> None:
        self.ended += 1
        if self.ended % REQUESTS_A_SAMPLE:
            return
        self.front.append(psutil.Process(self.server.process.pid).memory_info().rss / 2**20)
        with suppress(psutil.Error, OSError, IndexError):  # it is being restarted
            if is_gone(self.server.engine):
                self.server.engine = self.server.engines()[0]
            self.engines[-1].append(self.server.engine.memory_info().rss / 2**20)
            # A kill hides a leak in the engine, so the last one lives for half of the run.
            if len(self.engines) * self.period <= self.ended <= self.total // 2:
                self.server.engine.kill()
                self.engines.append([])


async def drive(server: Server, cases: Iterator[Case], concurrency: int, watch: Watch) -> Counter[str]:
    """The wrong outcomes by kind."""
    wrong = Counter[str]()

    async def work() -> None:
        # A client each, since one pool of so many connections costs more than the server does.
        # By default the client gives a connection 5 s, and its own event loop can lag by that much here.
        http = openai.DefaultAsyncHttpxClient(verify=False)  # spares loading the authorities; there is no TLS
        settings = {"base_url": f"{server.url}/v1", "api_key": "unused", "max_retries": 0, "timeout": 600}
        async with openai.AsyncOpenAI(**settings, http_client=http) as client:
            for case in cases:
                try:
                    if not await is_served_right(client, server.model, case):
                        wrong[case.kind] += 1
                except openai.APIError as error:
                    wrong[f"{case.kind}: {error}"] += 1
                watch.note_request()

    await asyncio.gather(*(work() for _ in range(concurrency)))
    return wrong


def is_flat(name: str, samples: list[float]) -> bool:
    """Compares the second fifth with the last. The first fills the queue and sees the first full collections."""
    fifth = len(samples) // 5
    early, late = statistics.median(samples[fifth : 2 * fifth]), statistics.median(samples[-fifth:])
    print(f"{name:13}{early:.1f} MiB early, {late:.1f} MiB late, {max(samples):.1f} MiB at most")
    return late - early <= MOST_GROWTH_MIB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    period = (
        args.requests // 2 // REQUESTS_A_SAMPLE // args.kills * REQUESTS_A_SAMPLE
        if args.kills
        else args.requests
    )
    if period < max(4 * args.concurrency, 200):
        parser.error("too few requests for each engine to serve a few full queues; lower --kills")
    rng = random.Random(args.seed)
    cases = [make_case(rng) for _ in range(args.requests)]
    kinds = Counter(case.kind for case in cases)

    with tempfile.TemporaryDirectory() as model:
        save_tiny(model)
        answer_offline(model, cases)
        gc.freeze()
        with Server(model, *POOL) as server:
            started, watch = time.perf_counter(), Watch(server, len(cases), period)
            wrong = asyncio.run(drive(server, iter(cases), args.concurrency, watch))
            seconds = time.perf_counter() - started
            server.wait_until_idle()
            preemptions = server.metric("vllm:num_preemptions_total")
            aborts = server.metric("vllm:request_success_total", finished_reason="abort")
            restarts = server.metric("jumar:replica_restarts_total")
            resumed = server.metric("jumar:resumed_requests_total")
            statuses = Counter[str]()
            for sample in server.samples():
                if sample.name == "http_requests_total" and sample.labels["method"] == "POST":
                    statuses[sample.labels["status"]] += int(sample.value)
            is_sound = server.request("/health").status == 200 and "Traceback" not in server.log

    kills = len(watch.engines) - 1
    print(f"requests     {len(cases)} in {seconds:.0f} s: {dict(kinds)}")
    print(f"wrong        {dict(wrong) or 0}")
    print(f"statuses     {dict(statuses)}")
    print(f"engine       {preemptions:.0f} preemptions, {aborts:.0f} aborted choices, every block free")
    print(f"faults       {kills} kills, {restarts:.0f} restarts, {resumed:.0f} resumed choices")
    flat = [is_flat("front end", watch.front), is_flat("last engine", watch.engines[-1])]
    # A client may leave before its request has been sent.
    is_counted = statuses["400"] == kinds["bad"] and statuses["200"] >= kinds["whole"] + kinds["streamed"]
    recovered = restarts == kills >= args.kills and (resumed > 0 or not kills)
    passed = is_sound and is_counted and recovered and not wrong and all(flat)
    print("passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
