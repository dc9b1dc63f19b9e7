"""From the images of a prompt or a conversation to patches, each at its place among the tokens."""

import hashlib
import struct
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any

from jumar.config.declarations import brief
from jumar.config.images import ImageSettings, PixelRange, image_limit
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.errors import RequestError
from jumar.frontend.chat.messages import IMAGE_PARTS, TEXT_PARTS, content_parts, part_type
from jumar.frontend.images.media import MediaReader
from jumar.loading.image_config import takes_images
from jumar.steps import PlacedImage

if TYPE_CHECKING:
    from jumar.frontend.images.pictures import Picture

# For all the images of one prompt. A small max_pixels would otherwise let it take minutes to read.
MAX_PROMPT_PIXELS = 2**31
MAX_FETCH_SECONDS = 120

_DECODERS = 2  # the largest image takes about a gigabyte on its way
_NO_VIDEO = "video is not supported; send some of its frames as images"


@dataclass(frozen=True, slots=True)
class _Url:
    text: str


class ImageInputs:
    """Reads and places images. Cheap checks come first: counts, then bytes, then pixels and tokens."""

    def __init__(
        self,
        options: EngineOptions,
        model: ModelConfig,
        max_model_len: int,
        too_long: Callable[[str], RequestError],
    ) -> None:
        self._model = model
        self._max_model_len = max_model_len
        self._too_long = too_long
        self._limit = image_limit(options.limit_mm_per_prompt)
        self._media = MediaReader(options.allowed_media_domains, options.allowed_local_media_path)
        self._decoders = threading.Semaphore(_DECODERS)

    def of_prompt(self, data: Any) -> list[Any]:
        """The images in a prompt's `multi_modal_data`."""
        if data is None:
            return []
        if not isinstance(data, Mapping):
            raise RequestError(
                f'multi_modal_data must be a dict such as {{"image": image}}, got {brief(data)}', "prompt"
            )
        for kind, items in data.items():
            if kind != "image" and _as_list(items):
                problem = _NO_VIDEO if kind == "video" else f"only image is supported, not {brief(kind)}"
                raise RequestError(f"multi_modal_data: {problem}", "prompt")
        if images := _as_list(data.get("image")):
            self._settings("multi_modal_data has an image", "prompt")
        return images

    def of_chat(self, messages: Any) -> tuple[Any, list[Any]]:
        """The messages with a marker for each image, and the images. Other faults are left for the template."""
        images: list[Any] = []

        def marked(part: Any, where: str) -> Any:
            kind = part_type(part)
            if not isinstance(kind, str) or kind in TEXT_PARTS:
                return part
            if kind in ("video", "video_url"):
                raise RequestError(f"{where} has type {kind!r}, but {_NO_VIDEO}", "messages")
            settings = self._settings(f"{where} has type {brief(kind)}", "messages")
            images.append(_image_of(part, where))
            # A template that knows images writes its own marker. Any other sees only the text.
            return {"type": "image", "text": settings.marker}

        conversation = []
        for index, message in enumerate(messages):
            if parts := content_parts(message):
                content = [marked(part, f"messages[{index}].content[{i}]") for i, part in enumerate(parts)]
                message = {**message, "content": content}
            conversation.append(message)
        return conversation, images

    def place(
        self, token_ids: list[int], images: Sequence[Any], processor_kwargs: Any = None
    ) -> tuple[list[int], tuple[PlacedImage, ...]]:
        """Gives each image's placeholder the length that the image needs."""
        settings = self._model.images
        assert settings
        if len(images) > self._limit:
            raise RequestError(
                f"the prompt has {len(images)} images, but may have {self._limit} (--limit-mm-per-prompt)",
                "prompt",
            )
        spans = _placeholders(token_ids, len(images), settings)
        pixels = _pixel_range(settings, processor_kwargs)
        length = len(token_ids) - sum(map(len, spans))
        expanded: list[int] = []
        placed, taken, decoded, fetching = [], 0, 0, 0.0
        for number, (image, span) in enumerate(zip(images, spans, strict=True), start=1):
            with _blaming(f"image {number}"):
                if isinstance(image, _Url):
                    started = time.monotonic()
                    image = self._media.read(image.text)
                    fetching += time.monotonic() - started
                with self._decoders:
                    picture = _picture(image, settings, pixels)
                decoded += picture.pixels
                _check_within_prompt(picture.tokens, len(span), decoded, fetching)
            length += picture.tokens
            if length > self._max_model_len:
                raise self._too_long(
                    f"at least {length} (image {number} takes {picture.tokens}; see max_pixels)"
                )
            if picture.tokens > settings.most_tokens:
                raise RequestError(
                    f"image {number} takes {picture.tokens} tokens once it is scaled up to min_pixels, but the "
                    f"engine keeps memory for {settings.most_tokens}; lower min_pixels, or start the engine with "
                    "it (--mm-processor-kwargs)",
                    "mm_processor_kwargs",
                )
            with _blaming(f"image {number}"), self._decoders:
                rows, columns, patches = picture.decode()
            digest = hashlib.sha256(struct.pack("<2q", rows, columns))
            digest.update(patches.data)
            expanded += token_ids[taken : span.start]
            placed.append(PlacedImage(len(expanded), rows, columns, digest.digest(), patches))
            expanded += [settings.token_id] * (rows * columns)
            taken = span.stop
        return expanded + token_ids[taken:], tuple(placed)

    def _settings(self, finding: str, field: str) -> ImageSettings:
        if self._model.images:
            return self._model.images
        if takes_images(self._model):
            raise RequestError(f"{finding}, but --limit-mm-per-prompt allows no images", field)
        if self._model.is_gguf:
            raise RequestError(
                f"{finding}, but a GGUF model takes only text, as Jumar reads no mmproj file. For images, use "
                "a vision model's safetensors release",
                field,
            )
        if self._model.text_type:
            kind = self._model.hf["model_type"]
            raise RequestError(f"{finding}, but Jumar lacks the towers of {kind}. Send only text", field)
        raise RequestError(f"{finding}, but {self._model.name} takes only text", field)


def _as_list(items: Any) -> list[Any]:
    is_batch = isinstance(items, list | tuple) or getattr(items, "ndim", 0) == 4
    return list(items) if is_batch else [] if items is None else [items]


def _image_of(part: dict[str, Any], where: str) -> Any:
    kind = part["type"]
    if kind not in IMAGE_PARTS:
        raise RequestError(f"{where} has type {brief(kind)}; use text, image_url or image_pil", "messages")
    value = part.get(kind)
    if kind == "image_pil":
        return value
    url = value.get("url") if isinstance(value, dict) else value
    if not isinstance(url, str):
        raise RequestError(f'{where}.image_url must be an object such as {{"url": "data:..."}}', "messages")
    return _Url(url)


def _placeholders(token_ids: list[int], images: int, settings: ImageSettings) -> list[range]:
    """One token for each image, or else one run, as in a prompt that has been expanded before."""
    if settings.video_token_id in token_ids:
        raise RequestError(f"the prompt has a placeholder for a video, but {_NO_VIDEO}", "prompt")
    found = [position for position, token in enumerate(token_ids) if token == settings.token_id]
    if len(found) == images:
        return [range(position, position + 1) for position in found]
    runs = [list(run) for _, run in groupby(enumerate(found), lambda pair: pair[1] - pair[0])]
    if len(runs) != images:
        raise RequestError(
            f"the number of images is {images}, but the number of placeholders in the prompt is {len(found)}; "
            f"a prompt has {settings.marker} once for each image, and a system or assistant message's text never",
            "prompt",
        )
    return [range(run[0][1], run[-1][1] + 1) for run in runs]


def _pixel_range(settings: ImageSettings, given: Any) -> PixelRange:
    def error(message: str) -> RequestError:
        return RequestError(message, "mm_processor_kwargs")

    pixels = (
        settings.pixels if given is None else settings.pixels.changed(given, "mm_processor_kwargs", error)
    )
    if pixels.most > settings.pixels.most:
        raise error(
            f"mm_processor_kwargs has max_pixels={pixels.most}, but the engine keeps memory for "
            f"{settings.pixels.most}; ask for fewer, or start it with more (--mm-processor-kwargs)"
        )
    return pixels


def _check_within_prompt(tokens: int, placeholders: int, pixels: int, fetch_seconds: float) -> None:
    if placeholders not in (1, tokens):
        raise RequestError(f"takes {tokens} tokens, but has {placeholders} placeholders; give it just one")
    if pixels > MAX_PROMPT_PIXELS:
        raise RequestError(f"takes the prompt past {MAX_PROMPT_PIXELS} pixels in all; scale the images down")
    if fetch_seconds > MAX_FETCH_SECONDS:
        raise RequestError(f"takes the prompt's downloads past {MAX_FETCH_SECONDS} s; send data URLs")


def _picture(image: Any, settings: ImageSettings, pixels: PixelRange) -> "Picture":
    try:
        from jumar.frontend.images.pictures import Picture
    except ImportError as error:
        raise RequestError(
            f"cannot be read without Pillow and transformers: pip install '.[images]' ({error})"
        ) from None
    return Picture(image, settings, pixels)


@contextmanager
def _blaming(image: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{image} {error}", "prompt") from None
