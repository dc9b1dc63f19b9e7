"""`jumar run-batch`: both files are checked before the model loads."""

import argparse
import os
import signal
import sys
from typing import TYPE_CHECKING

from jumar.cli.flags import ENGINE_FLAGS, Flag, engine_keywords, keywords
from jumar.cli.serve import SERVER_FLAGS, chat_template, check_adapters
from jumar.config.options import EngineOptions
from jumar.config.server import ServerOptions
from jumar.errors import ConfigError, JumarError
from jumar.frontend.startup import start_engines
from jumar.frontend.tracing import open_tracer
from jumar.logs import log
from jumar.replicas.process import CLOSING_SECONDS

if TYPE_CHECKING:
    from jumar.server.batch_files import BatchFiles

_EXIT_SIGTERM = 143
_ABOUT_REQUESTS = (
    "served_model_name chat_template default_chat_template_kwargs trust_request_chat_template "
    "enable_auto_tool_choice max_body_bytes max_n lora_modules max_num_queued_reqs"
)
_SERVER_FLAGS = [flag for flag in SERVER_FLAGS if flag.name in _ABOUT_REQUESTS.split()]
FLAGS = [
    Flag("input_file", "Also -i. Requests in OpenAI's JSONL format.", metavar="FILE", required=True),
    Flag("output_file", "Also -o. Gets a record for each; a run resumes it.", metavar="FILE", required=True),
    Flag("max_inflight", "Most requests at a time. Default: 1024.", metavar="N", read=int, default=1024),
    *_SERVER_FLAGS,
    *ENGINE_FLAGS,
]


def run(args: argparse.Namespace) -> None:
    from jumar.server.batch_files import open_batch

    if args.max_inflight < 1:
        raise ConfigError("--max-inflight must be at least 1")
    os.environ.pop("VLLM_API_KEY", None)  # nothing listens, so there is nobody to keep out
    # No line can know the id of another's response, so storing them would only take memory.
    server = ServerOptions(
        **keywords(args, _SERVER_FLAGS), enable_log_requests=False, max_stored_response_bytes=0
    )
    options = EngineOptions(**engine_keywords(args))
    template = chat_template(server)
    check_adapters(server, options)
    name = (server.served_model_name or [options.model])[0]
    try:
        with open_batch(args.input_file, args.output_file, name, server.max_body_bytes) as files:
            if files.done < files.total:
                _answer(files, options, server, template, args.max_inflight)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise JumarError(f"{error.filename or args.output_file}: {error.strerror}") from None
    log.info("%s has all %d records; errors among them: %d", args.output_file, files.done, files.failed)


def _answer(
    files: "BatchFiles",
    options: EngineOptions,
    server: ServerOptions,
    template: str | None,
    max_inflight: int,
) -> None:
    if files.done:
        log.info("resuming after %d of %d requests", files.done, files.total)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(_EXIT_SIGTERM))  # until the event loop takes over
    with open_tracer(options) as tracer, start_engines(options, template) as (processes, model, tokenizer):
        import asyncio

        from jumar.frontend.async_engine import AsyncEngine
        from jumar.server.batch import run_batch

        try:
            asyncio.run(
                run_batch(AsyncEngine(processes, model, tokenizer), server, tracer, files, max_inflight)
            )
        except asyncio.CancelledError:
            sys.exit(_EXIT_SIGTERM)
        finally:
            if 0 < files.done < files.total:
                log.info("stopped after %d of %d requests; the same command resumes", files.done, files.total)
        processes.stop(CLOSING_SECONDS)
