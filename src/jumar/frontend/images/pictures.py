"""From a file's bytes or a caller's image to patches. Importing this needs the `images` extra."""

import io
import re
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from jumar.config.images import MOST_ASPECT, ImageSettings, PixelRange
from jumar.errors import RequestError

MAX_PIXELS = 80_000_000
MAX_SCANS = 100
"""Of a JPEG. Each is a pass over all pixels, and may take only a few bytes. A progressive photo has about ten."""

# Pillow knows many more, among them EPS, for which it runs Ghostscript.
Image.init()
_FORMATS = [name for name in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF") if name in Image.OPEN]
# The marker, the header's length and the number of channels, which other data almost never spells.
_SCAN = re.compile(rb"\xff\xda\x00(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")


class Picture:
    """An image of which only the header has been read. Errors go on from its name, as in "image 2 is ..."."""

    def __init__(self, given: Any, settings: ImageSettings, pixels: PixelRange) -> None:
        self._image = _open(given) if isinstance(given, bytes) else _as_image(given)
        width, height = self._image.size
        self.pixels: int = width * height
        if self.pixels > MAX_PIXELS:
            raise _too_large()
        if not self.pixels or max(width, height) > MOST_ASPECT * min(width, height):
            raise RequestError(
                f"is {width} by {height} pixels; crop it so that no side is over {MOST_ASPECT} times the other"
            )
        # Patches travel as bytes, an eighth of what the tower reads: it scales them and repeats the frame.
        self._processor = Qwen2VLImageProcessorPil(
            size={"shortest_edge": pixels.least, "longest_edge": pixels.most},
            resample=Image.Resampling(settings.resample),
            patch_size=settings.patch_size,
            merge_size=settings.merge_size,
            temporal_patch_size=1,
            do_convert_rgb=False,
            do_rescale=False,
            do_normalize=False,
        )
        self._merge = settings.merge_size
        self.tokens: int = self._processor.get_number_of_image_patches(height, width) // self._merge**2

    def decode(self) -> tuple[int, int, NDArray[np.uint8]]:
        """The rows and columns of tokens, and `PlacedImage.patches`."""
        try:
            image = _as_seen(self._image)
        except Exception as error:  # A decoder can fail in any way.
            raise _damaged(error) from None
        features = self._processor([image])
        rows, columns = (int(patches) // self._merge for patches in features["image_grid_thw"][0][1:])
        patches = np.asarray(features["pixel_values"]).astype(np.uint8)
        return rows, columns, patches.reshape(rows * columns, self._merge**2, 3, -1)


def _too_large() -> RequestError:
    return RequestError(f"has more than {MAX_PIXELS} pixels; scale it down")


def _damaged(error: Exception) -> RequestError:
    return RequestError(f"is damaged or incomplete: {error}")


def _open(content: bytes) -> Any:
    if content.startswith(b"\xff\xd8") and any(islice(_SCAN.finditer(content), MAX_SCANS, None)):
        raise RequestError(f"is a JPEG with more than {MAX_SCANS} scans; save it again")
    try:
        return Image.open(io.BytesIO(content), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise _too_large() from None
    except Image.UnidentifiedImageError:
        raise RequestError(f"is in none of the formats {', '.join(_FORMATS)}; convert it") from None
    except Exception as error:
        raise _damaged(error) from None


def _as_image(given: Any) -> Any:
    if isinstance(given, Image.Image):
        return given
    with suppress(TypeError, ValueError, RuntimeError):
        array = np.asarray(given) if hasattr(given, "shape") else np.empty(0)
        if array.dtype == np.uint8 and array.ndim in (2, 3):
            if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
                array = array.transpose(1, 2, 0)
            return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
    raise RequestError(
        f"must be a PIL image, or a uint8 array with 1, 3 or 4 channels; got this {type(given).__name__}"
    )


def _as_seen(image: Any) -> Any:
    """Upright and in 8-bit RGB, on white. The caller's image stays as it is."""
    image.load()
    with suppress(Exception):  # Viewers show a photo whose EXIF data is broken, too.
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips at 255, which leaves a 16-bit scan white.
        levels = np.nan_to_num(np.asarray(image, np.float32))
        peak = levels.max()
        white = 65535 if ";16" in image.mode or peak > 255 else 1 if image.mode == "F" and peak <= 1 else 255
        image = Image.fromarray((levels * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
