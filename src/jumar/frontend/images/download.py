"""One HTTP download for a request: from allowed hosts only, and within one deadline for all of it."""

import http.client
import socket
import string
import threading
import time
import urllib.request
from collections.abc import Collection
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urljoin, urlsplit, urlunsplit

from jumar.config.declarations import brief
from jumar.errors import RequestError

_MOST_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": "jumar", "Accept": "image/*, */*;q=0.1"}


def download(url: str, hosts: Collection[str], seconds: float, most_bytes: int, redirects: bool) -> bytes:
    """The content, cut off at `most_bytes`."""
    with _Deadline(seconds) as deadline:
        # urllib's default opener would follow redirects unchecked, and to other schemes too.
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.ProxyHandler())
        opener.add_handler(deadline)
        try:
            for hop in range(_MOST_REDIRECTS + 1):
                request = urllib.request.Request(_allowed(url, hosts, hop > 0), headers=_HEADERS)
                with opener.open(request, timeout=deadline.remaining()) as response:
                    if response.status == 200:
                        content = response.read(most_bytes)
                        deadline.remaining()  # a connection that was cut looks like the content's end
                        return content
                    if not (redirects and response.status in _REDIRECTS and response.headers["Location"]):
                        raise RequestError(f"could not be fetched: its server answered {response.status}")
                    url = urljoin(url, response.headers["Location"])
        except RequestError:
            raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            deadline.remaining()
            # The text of a protocol error would repeat whatever the other end sent.
            reason = getattr(error, "reason", type(error).__name__)
            raise RequestError(f"could not be fetched: {reason}") from None
    raise RequestError(f"is redirected more than {_MOST_REDIRECTS} times; give its final URL")


def _allowed(url: str, hosts: Collection[str], is_redirect: bool) -> str:
    """The URL, written again from the parts that were checked, so that no parser can find another host in it."""
    parts, verb = urlsplit(url), "is redirected to" if is_redirect else "is at"
    if parts.scheme not in ("http", "https") or "@" in parts.netloc:
        raise RequestError(f"{verb} a URL that is not plain http or https, or that has a user name")
    if not parts.hostname or parts.hostname not in hosts:
        raise RequestError(
            f"{verb} the host {brief(parts.hostname)}, which is not among --allowed-media-domains; "
            "add it there, or send a data URL"
        )
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    path, query = (quote(part, safe=string.punctuation) for part in (parts.path, parts.query))
    return urlunsplit((parts.scheme, f"{host}:{parts.port}" if parts.port else host, path, query, ""))


class _Deadline(urllib.request.AbstractHTTPHandler):
    """Opens connections, and cuts them when time is up. A socket's own timeout starts again with each byte."""

    http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._seconds = seconds
        self._end = time.monotonic() + seconds
        self._sockets: list[socket.socket] = []
        self._timer = threading.Timer(seconds, self._cut)

    def __enter__(self) -> "_Deadline":
        self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()

    def remaining(self) -> float:
        if (seconds := self._end - time.monotonic()) <= 0:
            raise RequestError(f"did not arrive within {self._seconds:g} s (VLLM_IMAGE_FETCH_TIMEOUT)")
        return seconds

    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(self._watched(http.client.HTTPConnection), request)

    def https_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(self._watched(http.client.HTTPSConnection), request)

    def _watched(self, kind: Any) -> Any:
        def connect(connection: http.client.HTTPConnection) -> None:
            kind.connect(connection)
            self._sockets.append(connection.sock)
            self.remaining()

        return type(kind.__name__, (kind,), {"connect": connect})

    def _cut(self) -> None:
        for connection in self._sockets:
            with suppress(OSError):
                socket.socket.shutdown(
                    connection, socket.SHUT_RDWR
                )  # beneath TLS, which another thread is in
