"""A web server on loopback that has an image, and many ways not to deliver it."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.support.images import noise, saved

CONTENT = saved(noise(84, 56))
_STARTS = {
    "/slow-headers": b"HTTP/1.0 200 OK\r\nSlow: ",
    "/slow-content": b"HTTP/1.0 200 OK\r\n\r\n",
    "/endless": b"HTTP/1.0 200 OK\r\n\r\n",
}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        site.asked.append(self.path)
        path, _, query = self.path.partition("?")
        with suppress(ConnectionError):
            if path in _STARTS:
                self.wfile.write(_STARTS[path])
                while not site.closing.wait(0 if path == "/endless" else 0.02):
                    self.wfile.write(b"a" * 4096 if path == "/endless" else b"a")
            elif path == "/garbage":
                self.wfile.write(b"secret\r\n")
            elif path in ("/to", "/loop"):
                self.send_response(302)
                self.send_header("Location", unquote(query) or path)
                self.end_headers()
            else:
                if path == "/held":
                    site.released.wait()
                self.send_response(404 if path == "/missing" else 200)
                self.end_headers()
                self.wfile.write(CONTENT)

    def log_message(self, *_):
        pass


@contextmanager
def image_site():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as site:
        site.asked, site.closing, site.released = [], threading.Event(), threading.Event()
        site.url = f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=(0.01,)).start()
        try:
            yield site
        finally:
            site.closing.set()
            site.released.set()
            site.shutdown()
