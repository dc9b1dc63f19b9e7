"""Starts the engines' processes for a front end that has an event loop: the server, a batch or `AsyncLLM`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.executor.startup import load_chosen_config, model_source
from jumar.frontend.chat.template import ChatTemplate
from jumar.frontend.chat.tokenizer import ChatTokenizer, load_chosen_tokenizer
from jumar.loading.revisions import on_latest_revisions
from jumar.replicas.process import EngineProcesses

Started = tuple[EngineProcesses, ModelConfig, ChatTokenizer | None]
"""The arguments of `AsyncEngine`."""


def start_engines(options: EngineOptions, template: str | None = None) -> AbstractContextManager[Started]:
    """The processes load while the caller goes on, and stop when it leaves. `template` replaces the model's."""
    return on_latest_revisions(options, partial(_start, template))


@contextmanager
def _start(template: str | None, options: EngineOptions) -> Iterator[Started]:
    source = model_source(options)
    model = load_chosen_config(options, source)
    processes = EngineProcesses(options, model, source)
    try:
        tokenizer = load_chosen_tokenizer(options, source)
        if tokenizer and template:
            tokenizer.chat_template = ChatTemplate(template, tokenizer.special_tokens)
        yield processes, model, tokenizer
    finally:
        processes.stop()
