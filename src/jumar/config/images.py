"""What a model asks of images, and what the options say about them."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jumar.config.declarations import brief
from jumar.config.environment import seconds_from_environment
from jumar.config.reader import ConfigReader
from jumar.errors import ConfigError

MOST_ASPECT = 200
"""The processor's limit on the ratio of an image's longer side to its shorter."""

_IMAGES_A_PROMPT = 999
_WITHOUT_EFFECT = ("use_fast", "fps")  # the choice of an implementation, and a setting for video

_HOST = re.compile(r"[\w-]+(\.[\w-]+)*|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*", re.ASCII)


class PixelRange(NamedTuple):
    """An image is scaled up or down until its area lies in this range."""

    least: int
    most: int

    def changed(self, given: Any, origin: str, error: Callable[[str], Exception]) -> "PixelRange":
        """This range with the bounds that `mm_processor_kwargs`, or a processor's config, gives."""
        if not isinstance(given, Mapping) or not isinstance(size := given.get("size") or {}, Mapping):
            raise error(f'{origin} must be a dict such as {{"max_pixels": 1003520}}, got {brief(given)}')
        for key in given.keys() - {"min_pixels", "max_pixels", "size", *_WITHOUT_EFFECT}:
            raise error(f"{origin} takes min_pixels, max_pixels and size, not {brief(key)}")

        def bound(name: str, edge: str) -> int | None:
            for values, key in ((given, name), (size, edge), (size, name)):
                if values.get(key) is not None:
                    return ConfigReader(dict(values), origin, "", error).size(key)
            return None

        most = bound("max_pixels", "longest_edge") or self.most
        least = bound("min_pixels", "shortest_edge") or min(self.least, most)
        if least > most:
            raise error(f"{origin} has min_pixels={least}, which is above max_pixels={most}")
        return PixelRange(least, most)

    def most_tokens(self, token_side: int) -> int:
        """The most tokens of one image. Sides are whole tokens, so a narrow image can end up above `most`."""
        least, most = self.least / token_side**2, self.most / token_side**2
        # Scaling up rounds both sides up. Scaling down rounds them down, but to no less than one token.
        raised = (math.sqrt(least * MOST_ASPECT) + 1) * (math.sqrt(least / MOST_ASPECT) + 1)
        return max(math.ceil(most), int(raised), int(math.sqrt(most * MOST_ASPECT)))


@dataclass(frozen=True)
class ImageSettings:
    """How a model's images become patches and tokens."""

    token_id: int
    """Stands for a whole image in a caller's prompt, and for each of its tokens once that is expanded."""
    video_token_id: int
    marker: str
    """How a prompt's text asks for an image."""
    patch_size: int
    merge_size: int
    """A token is a square of this many patches a side."""
    pixels: PixelRange
    resample: int
    gain: tuple[float, ...]
    offset: tuple[float, ...]
    """The tower reads level * gain + offset, by channel."""
    most_tokens: int
    """The most tokens of one image, for which workers keep memory free."""


def image_limit(limit_mm_per_prompt: Mapping[str, Any] | None) -> int:
    """The most images in a prompt. Limits on other media are accepted, as none of those is ever taken."""
    counts = {}
    for kind, limit in (limit_mm_per_prompt or {}).items():
        count = limit.get("count", _IMAGES_A_PROMPT) if isinstance(limit, Mapping) else limit
        if kind not in ("image", "video", "audio") or type(count) is not int or count < 0:
            raise ConfigError(
                f'limit_mm_per_prompt takes counts such as {{"image": 4}}, got {brief(limit_mm_per_prompt)}'
            )
        counts[kind] = count
    return counts.get("image", _IMAGES_A_PROMPT)


class MediaRules:
    """The hosts and the folder from which requests may have images fetched, and the limits of a fetch."""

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
