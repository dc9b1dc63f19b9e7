"""The listening socket, which is opened before the model loads. Clients that come early wait in its backlog."""

import errno
import ipaddress
import resource
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from jumar.config.server import ServerOptions
from jumar.errors import ConfigError
from jumar.logs import log

BACKLOG = 2048
_WANTED_FILES = 65535


class Listener(NamedTuple):
    socket: socket.socket
    tls: ssl.SSLContext | None
    url: str


@contextmanager
def listen(options: ServerOptions) -> Iterator[Listener]:
    tls = tls_context(options)
    _allow_many_connections()
    if options.uds:
        with _on_path(Path(options.uds)) as listener:
            yield Listener(listener, tls, f"unix:{options.uds}")
        return
    with _on_port(options) as listener:
        host, port, *_ = listener.getsockname()
        host = f"[{host}]" if listener.family == socket.AF_INET6 else host
        yield Listener(listener, tls, f"{'https' if tls else 'http'}://{host}:{port}")


def tls_context(options: ServerOptions) -> ssl.SSLContext | None:
    if not options.ssl_certfile:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    try:
        wanted = (
            "--ssl-certfile and --ssl-keyfile must be a certificate and its unencrypted key, in PEM files"
        )
        # Without a password, OpenSSL would ask for one at the terminal.
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile or None, password="")
        if options.ssl_ca_certs:
            wanted = "--ssl-ca-certs must be a PEM file of certificates"
            context.load_verify_locations(options.ssl_ca_certs)
        if options.ssl_ciphers:
            wanted = "--ssl-ciphers must be a list of ciphers in OpenSSL's format"
            context.set_ciphers(options.ssl_ciphers)
    except OSError as error:
        raise ConfigError(f"{wanted}: {error}") from None
    return context


@contextmanager
def _on_path(path: Path) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()  # left by a server that was killed
            probe.close()
            listener.bind(str(path))
        except OSError as error:
            raise ConfigError(f"cannot listen on {path}: {error}; pass another --uds") from None
        own = path.stat()
        try:
            listener.listen(BACKLOG)
            yield listener
        finally:
            with suppress(OSError):
                # The next server may have taken the path while this one drained.
                if (path.stat().st_ino, path.stat().st_mtime_ns) == (own.st_ino, own.st_mtime_ns):
                    path.unlink()


def _on_port(options: ServerOptions) -> socket.socket:
    host, port = options.host, options.port
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # Of localhost's two addresses, IPv4 is the one that every client tries.
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        both = host == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise ConfigError(
                f"port {port} on {host} is in use; stop its owner, or pass another --port"
            ) from None
        raise ConfigError(f"cannot listen on {host}, port {port}: {error}; check --host and --port") from None

    # Connections inherit these. The second has the kernel drop a peer that takes no data for that long.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(options.send_timeout * 1000))
    is_guarded = options.api_key or options.ssl_cert_reqs == ssl.CERT_REQUIRED
    if not (is_guarded or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
        log.warning("anyone who can reach %s can use the model; set --api-key to require a key", host)
    return listener


def _allow_many_connections() -> None:
    """Raise the soft limit on open files, as the usual 1,024 is less than the queue holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(_WANTED_FILES, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower ceiling than the one it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
