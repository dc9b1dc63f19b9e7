"""Joining a Ray cluster and asking it things, always with a deadline: Ray's own calls wait for minutes."""

import logging
import os
import secrets
import signal
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeVar

from jumar.config.environment import seconds_from_environment
from jumar.errors import ConfigError, EngineError
from jumar.executor.ray.bundles import Host
from jumar.logs import log

T = TypeVar("T")

ANSWER_SECONDS = 60.0
"""For Ray to start, or to start an actor, on a busy host."""

_CONNECT_SECONDS = 2.0
_FAMILY = "_JUMAR_RAY_FAMILY"  # how the names of one engine's placement groups begin
_joining = threading.Lock()


def cluster_timeout() -> float:
    """How long to wait for a cluster to come up, and for resources to come free."""
    return seconds_from_environment("JUMAR_CLUSTER_TIMEOUT_SECONDS", 10)


def require_ray() -> None:
    if not find_spec("ray"):
        raise ConfigError(
            "distributed_executor_backend='ray' needs Ray, which is not installed. Install Jumar's extra on every "
            "host with pip install '.[ray]', or choose mp to stay on this one."
        )


def in_time(action: Callable[[], T], what: str, seconds: float = ANSWER_SECONDS, stay: bool = False) -> T:
    """Run `action` with a deadline, on a thread that is left behind if it hangs.

    With `stay` the thread never ends, as Ray's children would end with it.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(action())
        except BaseException as error:
            outcome.set_exception(error)
        if stay:
            threading.Event().wait()

    threading.Thread(target=run, name="jumar-ray", daemon=True).start()
    if not wait([outcome], seconds).done:
        raise EngineError(f"Ray did not {what} within {seconds:g} s. See `ray status`.")
    return outcome.result()


def join() -> None:
    """Connect to Ray unless the program has: at RAY_ADDRESS, else this host's cluster, else a new local one."""
    require_ray()
    import ray

    with _joining:
        if ray.is_initialized():
            return
        if address := _running_cluster():
            _wait_until_reachable(address)
        else:
            log.info("no Ray cluster is running, so one starts on this host")
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        on_term = signal.getsignal(signal.SIGTERM)
        connect = partial(ray.init, address or "local", include_dashboard=False, logging_level=logging.ERROR)
        try:
            in_time(connect, f"connect to {address}" if address else "start", stay=True)
        except Exception as error:
            raise EngineError(
                f"Could not join a Ray cluster: {_with_causes(error)}. The engine must run on one of the "
                "cluster's hosts, with its versions of Ray and Python, and with its token."
            ) from None
        finally:
            with suppress(ValueError, TypeError):  # off the main thread, or a handler that is not Python's
                signal.signal(signal.SIGTERM, on_term)


def variables_for_replicas() -> dict[str, str]:
    """What leads child engines to one cluster. Left alone, each might start its own, and again at each restart."""
    require_ray()
    import ray

    family = {_FAMILY: name_reservation()}
    if not ray.is_initialized() and _running_cluster():
        return family
    join()
    return family | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}


def name_reservation() -> str:
    return f"{os.environ.get(_FAMILY, 'jumar')}-{secrets.token_hex(8)}"


def _running_cluster() -> str | None:
    from ray._private.services import canonicalize_bootstrap_address

    named = os.environ.get("RAY_ADDRESS", "")
    try:
        if "://" in named:
            raise ValueError("the engine must be on one of the cluster's hosts, so it cannot use Ray Client")
        return canonicalize_bootstrap_address(None)
    except (ValueError, OSError) as error:
        raise ConfigError(
            f"RAY_ADDRESS={named!r} names no cluster: {str(error).rstrip('.')}. Give the head's host:port."
        ) from None


def _wait_until_reachable(address: str) -> None:
    host, _, port = address.rpartition(":")
    deadline = time.monotonic() + cluster_timeout()
    while not _answers(host.strip("[]"), int(port)):
        if time.monotonic() > deadline:
            raise EngineError(
                f"The Ray cluster at {address} did not answer within {cluster_timeout():g} s. Start it with "
                "`ray start --head`, or correct RAY_ADDRESS."
            )
        time.sleep(0.2)


def _answers(host: str, port: int) -> bool:
    with suppress(OSError, OverflowError), socket.create_connection((host, port), _CONNECT_SECONDS):
        return True
    return False


def _with_causes(error: BaseException) -> str:
    own = str(error).strip().rstrip(".")
    return f"{own}: {_with_causes(error.__cause__)}" if error.__cause__ else own


def list_hosts(resource: str) -> tuple[list[Host], list[str]]:
    """The hosts that answer, this one first, and the addresses of the rest: Ray lists a lost one for a minute."""
    import ray
    from ray._private.state import available_resources_per_node

    nodes: list[dict[str, Any]] = [node for node in in_time(ray.nodes, "list its hosts") if node["Alive"]]
    with ThreadPoolExecutor(64) as pool:
        answers = list(pool.map(lambda n: _answers(n["NodeManagerAddress"], n["NodeManagerPort"]), nodes))
    available = in_time(available_resources_per_node, "list its free resources")
    ours = _held_by_replicas(resource)  # asked last, so that what they have just taken is not missed by both
    hosts: dict[str, Host] = {}
    for node in (node for node, answered in zip(nodes, answers, strict=True) if answered):
        address = node["NodeManagerAddress"]
        _, total, free, _ = hosts.get(address, Host(address, 0, 0))  # a host may run several nodes
        total += int(node["Resources"].get(resource, 0))
        free += int(available.get(node["NodeID"], {}).get(resource, 0))
        hosts[address] = Host(address, total, free, ours[f"node:{address}"])
    own = ray.util.get_node_ip_address()
    silent = sorted({node["NodeManagerAddress"] for node in nodes} - hosts.keys())
    return sorted(hosts.values(), key=lambda host: (host.address != own, host.address)), silent


def _held_by_replicas(resource: str) -> Counter[str]:
    """How much this engine's replicas have reserved, by the resource that pins a bundle to its host."""
    import ray

    held = Counter[str]()
    if family := os.environ.get(_FAMILY):
        for group in in_time(ray.util.placement_group_table, "list its reservations").values():
            if group["name"].startswith(family) and group["state"] != "REMOVED":
                for bundle in group["bundles"].values():
                    held.update(dict.fromkeys(bundle, int(bundle[resource])))
    return held
