"""A bounded soak of `jumar serve`, through the official client: python -m benchmarks.soak

Good requests of every kind, bad ones and disconnects all compete for a KV pool that holds few of them. The run
fails unless every good answer is the offline engine's, every block comes back and memory stays flat.
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import openai
import psutil

from jumar import LLM, SamplingParams
from tests.support.checkpoints import save_tiny
from tests.support.server import Server

CONTEXT = 512
POOL = ("--max-model-len", CONTEXT, "--block-size", 16, "--num-gpu-blocks-override", 96)
MOST_GROWTH_MIB = 4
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
    words = rng.choices(WORDS, k=rng.randint(1, 15))
    text = rng.choice(["", "One shared beginning. " * 3]) + " ".join(words)
    fields = {"seed": rng.getrandbits(32), "max_tokens": rng.randint(1, 100)}
    fields |= rng.choice([{}, {"temperature": 0}, {"n": 3}, {"top_k": 20, "repetition_penalty": 1.2}])
    fields |= rng.choice([{}, {}, {"stop": rng.sample("abcdefgh", 3)}])
    if kind == "bad":
        fields |= rng.choice(FAULTS)
    elif kind.startswith("leaves"):
        fields |= {"max_tokens": 250, "ignore_eos": True, "stop": []}
    return Case(kind, rng.random() < 0.5, text, fields)


def answer_offline(model: str, cases: list[Case]) -> None:
    with LLM(model) as llm:
        for is_chat in (False, True):
            good = [case for case in cases if case.kind in ("whole", "streamed") and case.is_chat == is_chat]
            params = [SamplingParams(**case.fields) for case in good]
            prompts = [case.messages if is_chat else case.text for case in good]
            outputs = (llm.chat if is_chat else llm.generate)(prompts, params, use_tqdm=False)
            for case, output in zip(good, outputs, strict=True):
                case.expected = [answer.text for answer in output.outputs]


async def is_served_right(client: openai.AsyncOpenAI, model: str, case: Case) -> bool:
    common = {"model": model, "stream": case.kind.endswith("streamed"), "extra_body": case.fields}
    if case.is_chat:
        call = client.chat.completions.create(messages=case.messages, **common)
    else:
        call = client.completions.create(prompt=case.text, **common)
    try:
        if case.kind == "leaves whole":
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(call, random.uniform(0, 2))
            return True
        reply = await call
    except openai.BadRequestError as error:
        return case.kind == "bad" and error.param in case.fields
    if case.kind == "bad":
        return False
    if case.kind == "whole":
        return [c.message.content if case.is_chat else c.text for c in reply.choices] == case.expected
    texts, finishes = [""] * len(case.expected), 0
    async with reply:
        async for chunk in reply:
            if case.kind == "leaves streamed":
                return True
            (choice,) = chunk.choices
            texts[choice.index] += choice.delta.content if case.is_chat else choice.text
            finishes += choice.finish_reason is not None
    return (texts, finishes) == (case.expected, len(case.expected))


async def drive(server: Server, cases: list[Case], concurrency: int) -> tuple[Counter[str], list[float]]:
    """The wrong outcomes by kind, and the two processes' resident MiB after each request."""
    processes = [psutil.Process(server.process.pid), server.engine]
    remaining, wrong, memory = iter(cases), Counter[str](), []

    async def work(client: openai.AsyncOpenAI) -> None:
        for case in remaining:
            if not await is_served_right(client, server.model, case):
                wrong[case.kind] += 1
            memory.append(sum(process.memory_info().rss for process in processes) / 2**20)

    # By default the client gives a connection 5 s, and its own event loop can lag by that much here.
    settings = {"base_url": f"{server.url}/v1", "api_key": "unused", "max_retries": 0, "timeout": 600}
    async with openai.AsyncOpenAI(**settings) as client:
        await asyncio.gather(*(work(client) for _ in range(concurrency)))
    return wrong, memory


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--concurrency", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "deprecated$")  # the client's word for /v1/completions
    rng = random.Random(args.seed)
    cases = [make_case(rng) for _ in range(args.requests)]

    with tempfile.TemporaryDirectory() as model:
        save_tiny(model)
        answer_offline(model, cases)
        with Server(model, *POOL) as server:
            started = time.perf_counter()
            wrong, memory = asyncio.run(drive(server, cases, args.concurrency))
            seconds = time.perf_counter() - started
            server.wait_until_idle()
            preemptions = server.metric("vllm:num_preemptions_total")
            aborts = server.metric("vllm:request_success_total", finished_reason="abort")
            is_sound = server.request("/health").status == 200 and "Traceback" not in server.log

    # The first half fills the queue, touches the pool and sees the first full garbage collections.
    half = len(memory) // 2
    early, late = max(memory[: half + 1]), max(memory[half:])
    print(f"requests     {len(cases)} in {seconds:.0f} s: {dict(Counter(case.kind for case in cases))}")
    print(f"wrong        {dict(wrong) or 0}")
    print(f"engine       {preemptions:.0f} preemptions, {aborts:.0f} aborted choices, every block free")
    print(f"peak memory  {early:.1f} MiB in the first half, {late:.1f} MiB in the second")
    passed = is_sound and not wrong and late - early <= MOST_GROWTH_MIB
    print("passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
