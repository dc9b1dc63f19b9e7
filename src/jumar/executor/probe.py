"""Learns whether this driver can capture at all, in a process that may be thrown away."""

import hashlib
import json
import time
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from jumar.config.environment import cache_dir
from jumar.executor.placement import Placement
from jumar.graph_reports import Fallback
from jumar.graphs.recorder import Recorder
from jumar.ops.backend import Backend
from jumar.ops.group import DeviceSlot

_DEADLINE = 120.0
# A failure may be temporary (a full device), so it is remembered for a day and not for ever.
_REMEMBER_FAILURE = 24 * 3600


def _capture_something_tiny(backend_class: type[Backend], slot: DeviceSlot, connection: Connection) -> None:
    backend = backend_class(*slot)
    try:
        x = torch.zeros(8, device=backend.device)
        graph = Recorder(backend.graph_pool(), {}, backend.device).capture(lambda: x + 1, ())
        x.fill_(2)
        if graph.replay().tolist() != [3] * 8:
            raise RuntimeError("a replay did not see its new input")
    except Exception as error:
        failure = backend.explain(error)
        connection.send([failure.reason, failure.remedy])
    else:
        connection.send(None)


def _ask_device(backend: type[Backend], placement: Placement) -> list[str] | None:
    child = placement.start_child(partial(_capture_something_tiny, backend, placement.slots[0]))
    try:
        if child.connection.poll(_DEADLINE):
            return child.connection.recv()
        reason = f"the trial did not end within {_DEADLINE:g} s"
    except (EOFError, OSError):
        reason = f"the trial's process {child.fate()}"
    finally:
        child.stop()
    return [reason, "Update the driver, or pass enforce_eager=True."]


def _record_path(backend: type[Backend]) -> Path:
    stack = f"{backend.__module__} {backend.fingerprint()} {torch.__version__}"
    name = hashlib.sha256(stack.encode()).hexdigest()[:16]
    return cache_dir() / "probes" / f"{name}.json"


def probe(backend: type[Backend], placement: Placement | None = None) -> Fallback | None:
    """Why graphs cannot work, or None. The answer is cached in a file, and any fault of that costs a new probe."""
    path = _record_path(backend)
    with suppress(OSError, ValueError, TypeError):
        failure = json.loads(path.read_bytes())
        if failure is None or time.time() - path.stat().st_mtime < _REMEMBER_FAILURE:
            return _as_fallback(backend, failure, path)
    failure = _ask_device(backend, placement or Placement([DeviceSlot()]))
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(failure))
    return _as_fallback(backend, failure, path)


def _as_fallback(backend: type[Backend], failure: list[str] | None, path: Path) -> Fallback | None:
    if failure is None:
        return None
    reason, remedy = failure
    reason = f"{backend.fingerprint()} cannot capture even a tiny graph: {reason}"
    return Fallback("all graphs", reason, f"{remedy} Delete {path} to probe again.")
