"""`jumar chat`: one message a line, and each answer streamed as it is made."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from importlib import import_module

from jumar.cli.flags import ENGINE_FLAGS, SAMPLING_FLAGS, Flag, engine_keywords, sampling_keywords
from jumar.config.options import EngineOptions
from jumar.config.sampling import SamplingParams
from jumar.frontend.inputs import CheckedRequest, PromptTooLongError
from jumar.frontend.offline import OfflineEngine
from jumar.logs import log
from jumar.outputs import CompletionOutput

# Old turns are forgotten until this share of the context is left for the answer.
_ANSWER_SHARE = 0.25


FLAGS = [
    Flag("system_prompt", "Opens the conversation.", metavar="TEXT", default=None),
    *(flag for flag in SAMPLING_FLAGS if flag.name != "n"),
    *ENGINE_FLAGS,
]


def run(args: argparse.Namespace) -> None:
    sampling = sampling_keywords(args)
    sampling.setdefault("max_tokens", None)
    with closing(OfflineEngine(EngineOptions(**engine_keywords(args)))) as engine:
        chat = ChatSession(engine, replace(engine.inputs.default_params(), **sampling), args.system_prompt)
        for line in _typed_lines() if sys.stdin.isatty() else sys.stdin:
            if not line.strip():
                continue
            try:
                chat.say(line.rstrip("\r\n"))
            except PromptTooLongError as error:
                log.error("%s", error)


class ChatSession:
    """Keeps the history, and forgets its oldest turns when the context is full."""

    def __init__(self, engine: OfflineEngine, params: SamplingParams, system_prompt: str | None) -> None:
        self._engine = engine
        self._params = params
        self._opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._history: list[dict[str, str]] = []
        """Questions and answers, in pairs."""

    def say(self, text: str) -> None:
        """Print the answer. Ctrl-C at a terminal ends it early, and what was printed stays in the history."""
        question = {"role": "user", "content": text}
        request, forgotten = self._fit(question)
        if forgotten:
            log.info("the context is full: forgetting the %d oldest messages", forgotten)
        pieces = []

        def show(delta: CompletionOutput) -> None:
            pieces.append(delta.text)
            print(delta.text, end="", flush=True)

        try:
            self._engine.run([request], show)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
        print(flush=True)
        answer = {"role": "assistant", "content": "".join(pieces)}
        self._history = [*self._history[forgotten:], question, answer]

    def _fit(self, question: dict[str, str]) -> tuple[CheckedRequest, int]:
        """The request with as much history as fits, and how many messages that leaves out."""
        inputs = self._engine.inputs
        room = min(int(inputs.max_model_len * _ANSWER_SHARE), self._params.max_tokens or inputs.max_model_len)
        for forgotten in range(0, len(self._history), 2):
            with suppress(PromptTooLongError):
                prompt = inputs.encode_chat([*self._opening, *self._history[forgotten:], question])
                if len(prompt.token_ids) + room <= inputs.max_model_len:
                    return inputs.check(prompt, self._params), forgotten
        return inputs.check(inputs.encode_chat([*self._opening, question]), self._params), len(self._history)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import_module("readline")  # gives `input` editing keys and history
    print("Ctrl-C stops an answer; Ctrl-D exits.", file=sys.stderr)
    while True:
        try:
            yield input("> ")
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return
