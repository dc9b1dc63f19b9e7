"""`jumar generate`: answers on stdout, and everything else on stderr."""

import argparse
from contextlib import closing
from dataclasses import replace

from jumar.cli.flags import ENGINE_FLAGS, SAMPLING_FLAGS, Flag, engine_keywords, sampling_keywords
from jumar.config.options import EngineOptions
from jumar.config.vllm_flags import Shape
from jumar.frontend.offline import OfflineEngine
from jumar.outputs import CompletionOutput

# SamplingParams' own 16 would cut almost every answer short.
DEFAULT_MAX_TOKENS = 256


FLAGS = [
    Flag("prompt", "May be given several times.", metavar="TEXT", required=True, repeats=True),
    Flag("chat", "Send each prompt through the chat template.", Shape.SWITCH, default=False),
    *SAMPLING_FLAGS,
    *ENGINE_FLAGS,
]


def run(args: argparse.Namespace) -> None:
    sampling = sampling_keywords(args)
    with closing(OfflineEngine(EngineOptions(**engine_keywords(args)))) as engine:
        inputs = engine.inputs
        max_tokens = engine.model.sampling_defaults.get("max_tokens", DEFAULT_MAX_TOKENS)
        sampling.setdefault("max_tokens", max(max_tokens, sampling.get("min_tokens", 0)))
        params = replace(inputs.default_params(), **sampling)
        prompts = [
            inputs.encode_chat([{"role": "user", "content": text}]) if args.chat else inputs.encode(text)
            for text in args.prompt
        ]
        requests = [inputs.check(prompt, params) for prompt in prompts]
        if len(requests) * params.n == 1:
            engine.run(requests, print_delta)
            print()
            return
        for number, output in enumerate(engine.run(requests), 1):
            for answer in output.outputs:
                print(f"--- prompt {number}, answer {answer.index + 1}\n{answer.text}")


def print_delta(delta: CompletionOutput) -> None:
    print(delta.text, end="", flush=True)
