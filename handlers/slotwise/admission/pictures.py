"""Decodes a request's pictures, the same way for every engine. Call it on a thread."""

import io
import warnings
from collections.abc import Iterable
from typing import Any

from slotwise.common.errors import RequestError
from slotwise.protocol.chat import MediaPart

# Pillow knows many more, and hands some of those to other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_WHITE = (255, 255, 255, 255)


def _broken(part: MediaPart, error: Exception) -> RequestError:
    from PIL import UnidentifiedImageError

    if isinstance(error, UnidentifiedImageError):
        problem = "is not a PNG, JPEG, WebP, GIF or BMP picture"
    else:
        problem = f"is a broken picture: {error}"
    return RequestError(f"{part.where} {problem}", param="prompt")


def _upright_rgb(image: Any) -> Any:
    from PIL import Image, ImageOps

    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
        image = image.point(lambda value: value / 257).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, _WHITE), image.convert("RGBA"))
    rgb = image.convert("RGB")
    rgb.info.clear()  # vLLM would take an id in the metadata for the picture's hash
    return rgb


def decode_pictures(parts: Iterable[MediaPart], most_pixels: int) -> None:
    """Read every header first, so that nothing is decoded for a request that is too large."""
    from PIL import Image

    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # the bound here replaces it
    opened, pixels = [], 0
    for part in parts:
        try:
            image = Image.open(io.BytesIO(part.data), formats=_FORMATS)
        except Image.DecompressionBombError:
            pixels = most_pixels + 1
        except Exception as error:
            raise _broken(part, error) from None
        else:
            if image.format != "MPO" and getattr(image, "is_animated", False):
                message = f"{part.where} is animated, and only its first frame would be read"
                raise RequestError(message, param="prompt")
            opened.append((part, image))
            pixels += image.width * image.height
        if pixels > most_pixels:
            raise RequestError(
                f"{part.where} is too large: the request's pictures together may have "
                f"{most_pixels} pixels (option.max_media_pixels)",
                param="prompt",
            )
    for part, image in opened:
        try:
            part.image, part.data = _upright_rgb(image), b""
        except Exception as error:  # each of Pillow's decoders raises what it likes
            raise _broken(part, error) from None
