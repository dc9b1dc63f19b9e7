"""Runs the checks in child processes, so that one that crashes or hangs costs only itself."""

import logging
import os
import platform
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

from jumar import __version__
from jumar.cli.self_test import model
from jumar.cli.self_test.problems import PROBLEMS, compare_operator
from jumar.cli.self_test.report import CheckResult, SelfTestReport, publishable
from jumar.errors import ConfigError
from jumar.logs import log
from jumar.ops.backend import Backend, find_backend
from jumar.plugins import plannable_devices
from jumar.processes import Child

_OPERATOR_SECONDS = 60.0
"""Enough to compile a kernel on first use."""
_START_SECONDS = 180.0


class _ChildLost(Exception):
    """The child will not answer."""


def self_test(device: str, dtype: str) -> SelfTestReport:
    if device in plannable_devices():
        raise ConfigError(
            f"The self-test needs the device itself, and {device!r} only names one to plan for. "
            "Run it on that machine, without --device."
        )
    started, backend = time.monotonic(), find_backend(device)
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    report = SelfTestReport(
        {
            "jumar": __version__,
            "python": platform.python_version(),
            "torch": torch.__version__,
            "system": system,
        }
    )
    try:
        _check_operators(backend, dtype, report)
    except _ChildLost as error:
        report.results.append(CheckResult("opening the device", False, str(error)))
    else:
        report.results += _check_model(backend, device, report.environment["dtype"])
    report.seconds = round(time.monotonic() - started, 1)
    return report


def _check_operators(backend: type[Backend], dtype: str, report: SelfTestReport) -> None:
    remaining = list(PROBLEMS)
    while remaining:
        with _child(partial(_serve_operators, backend, dtype)) as child:
            report.environment |= _receive(child, _START_SECONDS)
            usable = True
            while usable and remaining:
                name = remaining.pop(0)
                try:
                    result, usable = _receive(child, _OPERATOR_SECONDS, request=name)
                except _ChildLost as error:
                    result, usable = CheckResult(name, False, str(error)), False
                report.results.append(result)


def _check_model(backend: type[Backend], device: str, dtype: str) -> list[CheckResult]:
    with (
        tempfile.TemporaryDirectory() as cache,
        _child(partial(_serve_model, backend, device, dtype, cache)) as child,
    ):
        try:
            return list(_receive(child, _START_SECONDS))
        except _ChildLost as error:
            return [CheckResult(model.NAME, False, str(error))]


@contextmanager
def _child(main: Callable[[Connection], None]) -> Iterator[Child]:
    child = Child(main)
    try:
        yield child
    finally:
        child.stop()


def _receive(child: Child, seconds: float, request: str | None = None) -> Any:
    try:
        if request:
            child.connection.send(request)
        if not child.connection.poll(seconds):
            raise _ChildLost(f"no answer within {seconds:g} s")
        reply = child.connection.recv()
    except (EOFError, OSError):
        raise _ChildLost(f"the process {child.fate()}") from None
    if isinstance(reply, _ChildLost):
        raise reply
    return reply


def _keep_out_of_the_report() -> None:
    os.dup2(2, 1)  # drivers print to stdout
    log.setLevel(logging.WARNING)


def _describe(backend: type[Backend], error: Exception) -> str:
    known = backend.recognize(error)
    return f"{known.reason.rstrip('.')}. {known.remedy}" if known else f"{type(error).__name__}: {error}"


def _serve_operators(backend_class: type[Backend], dtype_name: str, connection: Connection) -> None:
    _keep_out_of_the_report()
    try:
        backend = backend_class()
        dtype = backend.storage_dtype(torch.bfloat16) if dtype_name == "auto" else getattr(torch, dtype_name)
        backend.operators(dtype)  # which refuses a dtype that the device lacks
        facts = {"device": backend.describe(), "driver": backend.fingerprint()}
    except Exception as error:
        connection.send(_ChildLost(_describe(backend_class, error)))
        return
    if facts["driver"] == backend.device_type:  # it has none
        del facts["driver"]
    facts["dtype"] = str(dtype).removeprefix("torch.")
    connection.send({label: publishable(text) for label, text in facts.items()})
    while name := connection.recv():
        try:
            connection.send((compare_operator(backend, name, dtype), True))
        except Exception as error:
            connection.send(
                (CheckResult(name, False, _describe(backend_class, error)), _still_works(backend))
            )


def _still_works(backend: Backend) -> bool:
    """Whether the device still computes. After some faults, a driver fails every later call."""
    try:
        return (torch.ones(2, device=backend.device) + 1).tolist() == [2, 2]
    except Exception:
        return False


def _serve_model(backend: type[Backend], device: str, dtype: str, cache: str, connection: Connection) -> None:
    _keep_out_of_the_report()
    os.environ["JUMAR_CACHE_DIR"] = cache  # so that the probe runs, and no earlier answer is taken for it
    try:
        connection.send(model.check_model(device, getattr(torch, dtype)))
    except Exception as error:
        connection.send(_ChildLost(_describe(backend, error)))
