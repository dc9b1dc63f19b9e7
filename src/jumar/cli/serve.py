"""`jumar serve`: whatever is cheap and can fail comes first, and the engine loads while the web stack does."""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

from jumar.cli.flags import ENGINE_FLAGS, engine_keywords, flags_of, keywords
from jumar.config.declarations import brief
from jumar.config.options import EngineOptions
from jumar.config.server import ServerOptions
from jumar.errors import ConfigError
from jumar.frontend.startup import start_engines
from jumar.frontend.tracing import open_tracer
from jumar.loading.files import read_text
from jumar.replicas.process import CLOSING_SECONDS
from jumar.server.listener import listen

SERVER_FLAGS = flags_of(ServerOptions, "server")
FLAGS = [*SERVER_FLAGS, *ENGINE_FLAGS]


def run(args: argparse.Namespace) -> None:
    started = time.perf_counter()
    # Until the server takes over. The first process of a container would otherwise ignore the signal.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    server = ServerOptions(**keywords(args, SERVER_FLAGS))
    options = EngineOptions(**engine_keywords(args))
    template = chat_template(server)
    check_adapters(server, options)
    with (
        listen(server) as listener,
        open_tracer(options) as tracer,
        start_engines(options, template) as (processes, model, tokenizer),
    ):
        import asyncio

        from jumar.frontend.async_engine import AsyncEngine
        from jumar.frontend.parsers.detection import log_parsers
        from jumar.server.lifecycle import serve

        if tokenizer and tokenizer.chat_template and not model.pooling:
            log_parsers(tokenizer.chat_template, options.tool_call_parser, options.reasoning_parser)
        asyncio.run(serve(AsyncEngine(processes, model, tokenizer), server, listener, started, tracer))
        processes.stop(CLOSING_SECONDS)


def check_adapters(server: ServerOptions, options: EngineOptions) -> None:
    """Refuse what is wrong with --lora-modules, as far as that can be told before the model loads."""
    for name, path in server.adapter_paths.items():
        from jumar.frontend.adapters import open_adapter

        if not options.enable_lora:
            raise ConfigError("--lora-modules needs --enable-lora")
        if name in (server.served_model_name or [options.model]):
            raise ConfigError(f"--lora-modules: {brief(name)} is the base model's name; choose another")
        open_adapter(path, options)


def chat_template(server: ServerOptions) -> str | None:
    return None if server.chat_template is None else read_chat_template(server.chat_template)


def read_chat_template(given: str) -> str:
    """The text of --chat-template, a file or the template itself, checked now so that a slip costs no load."""
    from jinja2 import TemplateSyntaxError

    from jumar.frontend.chat.sandbox import compile_template

    path = os.path.expanduser(given)
    if os.path.exists(path):
        if path.endswith(".json"):
            raise ConfigError(f"--chat-template {path} is JSON; give a file that holds only the Jinja text")
        origin, text = f"--chat-template {path}", read_text(Path(path))
    elif "{{" in given or "{%" in given:
        origin, text = "--chat-template", given
    else:
        raise ConfigError(f"--chat-template {given!r} is neither a file nor Jinja text")
    try:
        compile_template(text)
    except TemplateSyntaxError as error:
        raise ConfigError(f"{origin} is not valid Jinja, at line {error.lineno}: {error.message}") from None
    if "messages" not in text:
        raise ConfigError(f"{origin} never reads `messages`, so it is no chat template: {brief(text)}")
    return text
