"""The listening socket, which is opened before the model loads. Clients that come early wait in its backlog."""

import errno
import ipaddress
import resource
import socket
from contextlib import suppress

from jumar.config.server import ServerOptions
from jumar.errors import ConfigError
from jumar.logs import log

BACKLOG = 2048
_WANTED_FILES = 65535


def listen(options: ServerOptions) -> socket.socket:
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
    _allow_many_connections()
    if not (options.api_key or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
        log.warning("anyone who can reach %s can use the model; set --api-key to require a key", host)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


def _allow_many_connections() -> None:
    """Raise the soft limit on open files, as the usual 1,024 is less than the queue holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(_WANTED_FILES, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower ceiling than the one it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
