"""`jumar check`: will this model start with these flags on this machine?"""

import argparse
import json
import re
from dataclasses import asdict
from typing import TYPE_CHECKING

from jumar.cli import serve
from jumar.cli.flags import JSON_OUTPUT, Flag, engine_keywords, keywords
from jumar.config.options import EngineOptions
from jumar.config.server import ServerOptions
from jumar.errors import ConfigError, JumarError
from jumar.executor.startup import (
    check_room_for_replicas,
    describe_replicas,
    load_chosen_config,
    model_source,
)
from jumar.frontend.chat.tokenizer import load_chosen_tokenizer
from jumar.frontend.tracing import open_tracer
from jumar.graph_reports import Fallback, Hazard
from jumar.loading.revisions import resolve_revisions
from jumar.logs import format_bytes
from jumar.server.listener import tls_context

if TYPE_CHECKING:
    from jumar.executor.dry_run import CheckReport

_CONFIGS = {"config.json", "generation_config.json", "hf_quant_config.json"}
_UNITS = {
    "": 1,
    "M": 2**20,
    "MiB": 2**20,
    "G": 2**30,
    "GiB": 2**30,
    "m": 10**6,
    "MB": 10**6,
    "g": 10**9,
    "GB": 10**9,
}


def _memory_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(\w*)", text)
    if not match or match[2] not in _UNITS or not float(match[1]):
        raise ConfigError(f"{text!r} is no size; write 32G, 32GiB, 32GB or a number of bytes")
    number = float(match[1])
    # No device has so few bytes, and cards are sold by the GiB.
    return max(1, int(number * _UNITS[match[2] or ("G" if number < 4096 else "")]))


FLAGS = [
    JSON_OUTPUT,
    Flag(
        "device_memory",
        "The memory of one device that is not in this machine, as with --device ascend-a2: 32G, for example.",
        metavar="SIZE",
        read=_memory_size,
        default=None,
    ),
    *serve.FLAGS,
]


def run(args: argparse.Namespace) -> None:
    report = _check(args)
    print(json.dumps(asdict(report), indent=2) if args.json else _describe(report))
    if report.problems:
        raise SystemExit(1)


def _check(args: argparse.Namespace) -> "CheckReport":
    from jumar.executor.dry_run import CheckReport, dry_run
    from jumar.ops.planned import find_planned_device

    report = CheckReport(args.model)
    server_flags = keywords(args, serve.SERVER_FLAGS)
    server = None
    try:
        server = ServerOptions(**server_flags)
        serve.chat_template(server)
        tls_context(server)
    except JumarError as error:
        report.problems.append(str(error))
    if server_flags.keys() & {"host", "port", "uds"}:
        report.not_checked.append("Whether the server's address is free.")
    try:
        options = EngineOptions(**engine_keywords(args))
        if server and server.lora_modules:
            serve.check_adapters(server, options)
            report.not_checked.append("Whether the adapters' tensors fit the model.")
        with open_tracer(options) as tracer:
            if tracer:
                report.not_checked.append("Whether the collector of traces answers.")
        options = resolve_revisions(options)
        source = model_source(options)
        model = load_chosen_config(options, source)
    except JumarError as error:
        report.problems.append(str(error))
        return report
    report.task = model.pooling.task if model.pooling else "generate"
    report.replicas = options.data_parallel_size
    if options.data_parallel_size > 1:
        report.notes.append(f"{describe_replicas(options)} The sizes are those of one worker.")
    try:
        load_chosen_tokenizer(options, source)
    except JumarError as error:
        # A lone config.json asks about a shape, whose tokenizer will come with its weights.
        if not source.gguf and _CONFIGS.issuperset(source.filenames()) and not options.tokenizer:
            report.not_checked.append("The tokenizer: there is only a config.json.")
        else:
            report.problems.append(str(error))
    dry_run(options, model, report, args.device_memory)
    try:
        if not report.problems and not find_planned_device(options.device, args.device_memory):
            check_room_for_replicas(options)
    except JumarError as error:
        report.problems.append(str(error))
    return report


def _describe(report: "CheckReport") -> str:
    from jumar.executor.summary import describe_sizes

    graphs = report.graphs
    rows = [("model", f"{report.model} ({report.architecture})" if report.architecture else report.model)]
    if report.task not in (None, "generate"):
        rows.append(("task", str(report.task)))
    if report.device:
        rows.append(("device", f"{report.device}, {format_bytes(report.free_memory_bytes or 0)} free"))
        rows.append(("weights", f"{format_bytes(report.weight_bytes or 0)} in {report.weight_format}"))
    if report.kv_cache_tokens:
        size = format_bytes(report.kv_cache_bytes or 0)
        rows.append(("KV cache", f"{report.kv_cache_tokens:,} tokens ({size} in {report.kv_cache_dtype})"))
        rows.append(("context", f"{report.max_model_len:,} tokens"))
    if graphs["sizes"]:
        verified = "verified on a shrunken model" if graphs["verified"] else "not verified"
        rows.append(("graphs", f"{graphs['mode']}, {describe_sizes(graphs['sizes'])}, {verified}"))
    elif graphs["mode"] and not report.problems:
        rows.append(("graphs", graphs["mode"]))
    rows += [("hazard", str(Hazard(**hazard))) for hazard in graphs["hazards"]]
    rows += [("eager piece", piece) for piece in graphs["pieces"]]
    rows += [("fallback", str(Fallback(**fallback))) for fallback in graphs["fallbacks"]]
    for label, lines in (
        ("note", report.notes),
        ("not checked", report.not_checked),
        ("problem", report.problems),
    ):
        rows += [(label, line) for line in lines]
    conclusion = "It would not start." if report.problems else "It should start."
    return "\n".join([*(f"{label:<12} {text}" for label, text in rows), conclusion])
