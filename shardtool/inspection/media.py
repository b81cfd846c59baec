"""Describing media in a few words, and making thumbnails of images."""

import contextlib
import importlib
import io
import re
import warnings
from typing import NamedTuple

from shardtool.core.arguments import format_size
from shardtool.core.errors import Error
from shardtool.formats.measuring import HEAD_BYTES, Unmeasurable, kind_of, measure, media_type

# Browsers draw these, and none of them can hold a script.
_DRAWN = {"JPEG image": "jpeg", "PNG image": "png", "GIF image": "gif", "WebP image": "webp", "BMP image": "bmp"}
_DECODED = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF")
_THUMBNAIL_PIXELS = 256
_MOST_PIXELS = 50_000_000
_ORIGINAL_BYTES = range(26, 2**16 + 1)  # Anything shorter is only the start of a header.
_ARRAY = re.compile(rb"'descr': '([<>|]\w+)'.*'shape': (\([\d, ]*\))")


class Thumbnail(NamedTuple):
    subtype: str  # of the media type "image"
    data: bytes


def described(data: bytes, kind: str) -> str:
    """Such as "JPEG image, 512x384, 41.0 kB". Without the libraries for media, it has no pixels or seconds."""
    details = []
    with contextlib.suppress(Error, Unmeasurable):
        found = measure(data, measured) if (measured := kind_of(data)) else {}
        details += ["{width}x{height}".format(**found)] if "width" in found else []
        details += ["{duration:.1f} s".format(**found)] if "duration" in found else []
    if kind == "NumPy array" and (match := _ARRAY.search(data[:HEAD_BYTES])):
        details.append(f"{match[1].decode()} of shape {match[2].decode()}")
    return ", ".join([kind, *details, format_size(len(data))])


def thumbnail(data: bytes) -> Thumbnail | None:
    """Without Pillow, only an image that is small already can be shown."""
    kind = media_type(data) or ""
    if kind not in _DRAWN and kind != "TIFF image":
        return None
    try:
        pillow = importlib.import_module("PIL.Image")
    except ImportError:
        return Thumbnail(_DRAWN[kind], data) if kind in _DRAWN and len(data) in _ORIGINAL_BYTES else None
    # Decoders complain of damage in many ways, and the page does without the picture then.
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        image = pillow.open(io.BytesIO(data), formats=_DECODED)
        if image.width * image.height <= _MOST_PIXELS:
            image.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
            image, page, packed = image.convert("RGBA"), pillow.new("RGB", image.size, "white"), io.BytesIO()
            page.paste(image, mask=image)
            page.save(packed, "JPEG", quality=80)
            return Thumbnail("jpeg", packed.getvalue())
    return None
