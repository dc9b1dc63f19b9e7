"""The actor that holds one rank's resources, and the engine's end of a process that it starts. No torch, no Ray.

The worker is the actor's child, so that a frozen one can be killed and a broken one replaced in the same slot. Two
TCP connections join it to the engine. One carries calls, as a local child's socket pair does. The other, the
lifeline, is silent until the child's fate is known. So the kernel's keep-alive finds a lost host in seconds, however
busy or blocked both sides are, and its end tells the actor to kill the child.
"""

import hmac
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from importlib import metadata
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

from jumar.processes import Interpreter

SILENCE_SECONDS = 10
"""A host that answers no packet for this long counts as lost."""

_SECRET_BYTES = 32
_SECONDS_TO_DIE = 5.0


class Invitation(NamedTuple):
    """How the engine connects to a child. Pickles travel there, so each connection opens with a secret from Ray."""

    port: int
    passes: tuple[bytes, bytes]
    """For the calls, and for the lifeline."""


class ChildEnvironment(NamedTuple):
    defaults: Mapping[str, str]
    """Environment variables that apply unless the host has its own value."""
    overrides: Mapping[str, str]
    search_path: tuple[str, ...]
    """Where to look for modules that the host's own `sys.path` lacks."""


class RayWorkerActor:
    def version(self) -> str:
        return metadata.version("jumar")

    def invite(self, address: str) -> Invitation:
        self._listener = listen_on(address)
        self._passes = secrets.token_bytes(_SECRET_BYTES), secrets.token_bytes(_SECRET_BYTES)
        return Invitation(self._listener.getsockname()[1], self._passes)

    def start(self, settings: ChildEnvironment) -> int:
        """Start the child, once the engine has connected, and return its process id."""
        with self._listener:
            calls, lifeline = _admit(self._listener, self._passes)
        with calls:
            environment = {**settings.defaults, **os.environ, **settings.overrides}
            child = Interpreter(calls, environment, [*sys.path, *settings.search_path])
        for watch in (_report_fate, _kill_when_engine_leaves):
            threading.Thread(target=watch, args=(child, lifeline), daemon=True).start()
        return child.pid


def _admit(listener: socket.socket, passes: Sequence[bytes]) -> list[socket.socket]:
    """The connection that presents each secret. All are read side by side, so a silent one delays no other."""
    admitted: dict[bytes, socket.socket] = {}
    received: dict[socket.socket, bytes] = {}
    deadline = time.monotonic() + SILENCE_SECONDS
    try:
        while len(admitted) < len(passes):
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError("the engine did not connect")
            ready = wait([listener, *received], left)
            for client in [client for client in received if client in ready]:
                more = b""
                with suppress(OSError):
                    more = client.recv(_SECRET_BYTES - len(received[client]))
                sent = received.pop(client) + more
                if any(hmac.compare_digest(sent, expected) for expected in passes):
                    admitted[sent] = _tuned(client)
                elif more and len(sent) < _SECRET_BYTES:
                    received[client] = sent
                else:
                    client.close()
            if listener in ready:
                received[listener.accept()[0]] = b""
    finally:
        for client in received:
            client.close()
    return [admitted[expected] for expected in passes]


def _report_fate(child: Interpreter, lifeline: socket.socket) -> None:
    child.wait()
    with suppress(OSError):
        lifeline.sendall(child.fate().encode())
        lifeline.shutdown(socket.SHUT_WR)


def _kill_when_engine_leaves(child: Interpreter, lifeline: socket.socket) -> None:
    with suppress(OSError):
        lifeline.recv(1)
    child.end(grace=0)


def listen_on(address: str) -> socket.socket:
    """Listen on that address alone, at a port of the system's choice."""
    return socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


def _tuned(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 1), ("TCP_KEEPINTVL", 1), ("TCP_KEEPCNT", SILENCE_SECONDS - 1)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection


class RemoteChild:
    """Like a `Child`, but on another host. Nothing here waits on Ray, or without a bound."""

    def __init__(self, address: str, invitation: Invitation, start: Callable[[], int], main: bytes) -> None:
        """`start` calls `RayWorkerActor.start`, and `main` is the pickle that a `Child` would send."""
        self._address = address
        with ExitStack() as unless_started:
            self._calls, self._lifeline = (
                unless_started.enter_context(_connect(address, invitation.port, secret))
                for secret in invitation.passes
            )
            self.pid = start()
            self.connection = Connection(os.dup(self._calls.fileno()))
            unless_started.pop_all()
        self._fate = "closed its connection"
        self.cut_off = False
        self._watcher = threading.Thread(target=self._watch, name="jumar-lifeline", daemon=True)
        self._watcher.start()
        with suppress(OSError):  # the first call finds out
            self.connection.send_bytes(main)

    def _watch(self) -> None:
        try:
            with self._lifeline.makefile("rb") as file:
                self._fate = file.read().decode() or "ended with its Ray actor"
        except OSError:
            self._fate, self.cut_off = "was cut off, or its host is down", True
            _hang_up(self._calls, socket.SHUT_RDWR)  # which wakes whoever waits to read or to write

    def fate(self) -> str:
        self._watcher.join(_SECONDS_TO_DIE)
        return f"on {self._address} {self._fate}"

    def stop(self, grace: float = 1.0) -> None:
        self.connection.close()
        _hang_up(self._calls, socket.SHUT_RDWR)
        self._watcher.join(grace)
        _hang_up(self._lifeline, socket.SHUT_WR)
        self._watcher.join(_SECONDS_TO_DIE)  # so that its device is free for the next
        _hang_up(self._lifeline, socket.SHUT_RDWR)
        self._watcher.join()
        self._calls.close()
        self._lifeline.close()


def _connect(address: str, port: int, secret: bytes) -> socket.socket:
    connection = _tuned(socket.create_connection((address, port), SILENCE_SECONDS))
    connection.sendall(secret)
    return connection


def _hang_up(connection: socket.socket, how: int) -> None:
    with suppress(OSError):
        connection.shutdown(how)
