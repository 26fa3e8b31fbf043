"""Decodes a request's pictures, the same way for every engine. Call it on a thread."""

import io
import warnings
from collections.abc import Iterable
from typing import Any

from slotwise.common.errors import RequestError
from slotwise.common.turns import give_way
from slotwise.protocol.chat import MediaPart

# Pillow knows many more, and hands some of those to other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_WHITE = (255, 255, 255, 255)
_NARROW = 4  # its long edge over its short one
_SCALED_EDGE = 1024  # some processors scale the short edge up, to at most this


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
    rgb = image if image.mode == "RGB" else image.convert("RGB")
    rgb.load()
    rgb.info.clear()  # vLLM would take an id in the metadata for the picture's hash
    return rgb


def _cost(image: Any) -> int:
    """Count a narrow picture at the size that a processor may scale it up to."""
    short, long = sorted(image.size)
    scale = max(_SCALED_EDGE / max(short, 1), 1)
    return int(short * long * scale * scale)


def open_pictures(parts: Iterable[MediaPart], max_pixels: int) -> int:
    """Read only the headers, so that nothing is decoded for a request that is too large.

    Return the pixels of the pictures together.
    """
    from PIL import Image

    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # the bound here replaces it
    pixels = 0
    for part in parts:
        try:
            image = part.image = Image.open(io.BytesIO(part.data), formats=_FORMATS)
            is_animated = image.format != "MPO" and getattr(image, "is_animated", False)
        except Image.DecompressionBombError:
            pixels = max_pixels + 1
        except Exception as error:
            raise _broken(part, error) from None
        else:
            if is_animated:
                message = f"{part.where} is animated, and only its first frame would be read"
                raise RequestError(message, param="prompt")
            is_narrow = max(image.size) > _NARROW * min(image.size)
            pixels += _cost(image) if is_narrow else image.width * image.height
        if pixels > max_pixels:
            raise RequestError(
                f"{part.where} is too large or too narrow: the request's pictures together may "
                f"have {max_pixels} pixels (option.max_media_pixels)",
                param="prompt",
            )
    return pixels


def decode_pictures(parts: Iterable[MediaPart]) -> None:
    for part in parts:
        try:
            part.image, part.data = _upright_rgb(part.image), b""
        except Exception as error:  # each of Pillow's decoders raises what it likes
            raise _broken(part, error) from None
        give_way()
