"""The bytes behind a URL in a request, from those places only that the options allow."""

import base64
import os
import stat
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from jumar.config.declarations import brief
from jumar.config.images import MediaRules
from jumar.errors import RequestError

MAX_BYTES = 2**26
MAX_URL_LENGTH = 2**14
"""Data URLs apart. Resolving a path takes a time that grows with the square of its length."""


class MediaReader(MediaRules):
    """Fetches within the rules. An error's message continues the image's name, as in "image 2 is ..."."""

    def read(self, url: str) -> bytes:
        scheme = url[:8].partition(":")[0].lower()
        if scheme == "data":
            content = _inline(url)
        elif len(url) > MAX_URL_LENGTH:
            raise RequestError(f"has a URL of more than {MAX_URL_LENGTH} characters that is not a data URL")
        elif scheme == "file":
            content = self._file(url)
        elif scheme in ("http", "https"):
            from jumar.frontend.images.download import download

            content = download(url, self.domains, self.seconds, MAX_BYTES + 1, self.follows_redirects)
        else:
            raise RequestError(
                f"has the URL {brief(url)}; give one that starts with data:, https:, http: or file:"
            )
        if len(content) > MAX_BYTES:
            raise _too_large()
        return content

    def _file(self, url: str) -> bytes:
        if self.folder is None:
            raise RequestError(
                "is a file, and none may be read; set --allowed-local-media-path, or send a data URL"
            )
        try:
            parts = urlsplit(url)
            path = Path(os.path.realpath(unquote(parts.path)))
            # Whether a file exists outside the folder must not show in the answer either.
            is_inside = parts.netloc in ("", "localhost") and path.is_relative_to(self.folder)
            # Before Python 3.13, realpath stops at a loop of links and leaves those after it unresolved.
            is_inside = is_inside and os.path.realpath(path) == str(path)
        except (ValueError, OSError):
            is_inside = False
        if not is_inside:
            raise RequestError(
                "is not under --allowed-local-media-path; give file:// and an absolute path there"
            )
        try:
            # Opening a pipe would otherwise wait for a writer.
            with open(
                path, "rb", opener=lambda p, how: os.open(p, how | os.O_NONBLOCK | os.O_NOFOLLOW)
            ) as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode):
                    raise RequestError("is not a regular file")
                if status.st_size > MAX_BYTES:
                    raise _too_large()
                return file.read(MAX_BYTES + 1)
        except OSError as error:
            raise RequestError(f"cannot be read: {error.strerror}") from None


def _too_large() -> RequestError:
    return RequestError(f"has more than {MAX_BYTES} bytes; scale it down or compress it")


def _inline(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if header.lower().startswith("data:video/"):
        raise RequestError("is a video, and video is not supported; send some of its frames as images")
    if not (comma and header.lower().endswith(";base64")):
        raise RequestError("is a data URL without base64; write it as data:image/png;base64,...")
    if len(payload) > 2 * MAX_BYTES:
        raise _too_large()
    try:
        # Encoders differ in line breaks, padding and two letters of the alphabet.
        letters = unquote_to_bytes(payload).translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n=")
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
    except ValueError:
        raise RequestError("is a data URL whose content is not valid base64") from None
