"""The places from which requests may have images fetched, and the limits of a fetch."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from jumar.config.deadlines import seconds_from_environment
from jumar.config.declarations import brief
from jumar.errors import ConfigError

_HOST = re.compile(r"[\w-]+(\.[\w-]+)*|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*", re.ASCII)


class MediaRules:
    def __init__(self, domains: Sequence[str] | None, folder: str | None) -> None:
        self.domains = frozenset(domain.lower().strip("[]") for domain in domains or ())
        for domain in self.domains:
            if not _HOST.fullmatch(domain):
                raise ConfigError(
                    f"allowed_media_domains takes whole host names such as example.com, with no scheme, port "
                    f"or wildcard; got {brief(domain)}"
                )
        self.folder = Path(os.path.realpath(os.path.expanduser(folder))) if folder else None
        if self.folder and not self.folder.is_dir():
            raise ConfigError(f"allowed_local_media_path must be a folder, and {folder} is none")
        self.seconds = seconds_from_environment("VLLM_IMAGE_FETCH_TIMEOUT", 5)
        self.follows_redirects = os.environ.get("VLLM_MEDIA_URL_ALLOW_REDIRECTS") != "0"
