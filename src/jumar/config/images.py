"""What a model asks of images, and what the options say about them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from jumar.config.declarations import brief
from jumar.errors import ConfigError

MOST_ASPECT = 200
"""Of an image's longer side to its shorter: the processor's limit."""

_IMAGES_A_PROMPT = 999
_WITHOUT_EFFECT = ("use_fast", "fps")  # the choice of an implementation, and a setting for video


class PixelRange(NamedTuple):
    """An image is scaled up or down until its area lies in this range."""

    least: int
    most: int

    def changed(self, given: Any, error: Callable[[str], Exception]) -> "PixelRange":
        """With the choices of `mm_processor_kwargs`, or of the like-named keys of a processor's config."""
        if not isinstance(given, Mapping) or not isinstance(size := given.get("size") or {}, Mapping):
            raise error(f'must be a dict such as {{"max_pixels": 1003520}}, got {brief(given)}')
        for key in given.keys() - {"min_pixels", "max_pixels", "size", *_WITHOUT_EFFECT}:
            raise error(f"takes min_pixels, max_pixels and size, not {brief(key)}")

        def bound(name: str, edge: str) -> int | None:
            for value in (given.get(name), size.get(edge), size.get(name)):
                if value is not None:
                    if type(value) is not int or not 0 < value < 2**31:
                        raise error(
                            f"needs a whole number from 1 to 2**31 - 1 for {name}, got {brief(value)}"
                        )
                    return value
            return None

        most = bound("max_pixels", "longest_edge") or self.most
        least = bound("min_pixels", "shortest_edge") or min(self.least, most)
        if least > most:
            raise error(f"has min_pixels={least}, which is above max_pixels={most}")
        return PixelRange(least, most)

    def most_tokens(self, token_side: int) -> int:
        """Sides are whole tokens, so an image can end up above `most`. The narrowest gains the most."""
        least, most = self.least / token_side**2, self.most / token_side**2
        # Scaling up rounds both sides up. Scaling down rounds them down, but to no less than one token.
        raised = (math.sqrt(least * MOST_ASPECT) + 1) * (math.sqrt(least / MOST_ASPECT) + 1)
        return max(math.ceil(most), int(raised), int(math.sqrt(most * MOST_ASPECT)))


@dataclass(frozen=True)
class ImageSettings:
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
    """Of one image. Workers keep memory free for that many."""


def image_limit(limit_mm_per_prompt: Mapping[str, Any] | None) -> int:
    """Limits on other media are accepted, as none of those is ever taken."""
    counts = {}
    for kind, limit in (limit_mm_per_prompt or {}).items():
        count = limit.get("count", _IMAGES_A_PROMPT) if isinstance(limit, Mapping) else limit
        if kind not in ("image", "video", "audio") or type(count) is not int or count < 0:
            raise ConfigError(
                f'limit_mm_per_prompt takes counts such as {{"image": 4}}, got {brief(limit_mm_per_prompt)}'
            )
        counts[kind] = count
    return counts.get("image", _IMAGES_A_PROMPT)
