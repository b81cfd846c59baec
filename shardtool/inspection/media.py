"""Telling media by their first bytes, with no library, and making thumbnails of images."""

import contextlib
import importlib
import io
import re
import struct
import warnings
from typing import NamedTuple

from shardtool.core.arguments import format_size

_MAGIC = {
    "JPEG image": rb"\xff\xd8\xff",
    "PNG image": rb"\x89PNG\r\n\x1a\n",
    "GIF image": rb"GIF8[79]a",
    "WebP image": rb"RIFF....WEBP",
    "BMP image": rb"BM....\0\0\0\0",
    "TIFF image": rb"II\*\0|MM\0\*",
    "AVIF image": rb"\0...ftypavi[fs]",
    "HEIC image": rb"\0...ftyp(hei[cx]|mif1)",
    "JPEG XL image": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "SVG image": rb"\s*(<\?xml[^>]*>\s*)?(<![^>]*>\s*)*<svg[\s>]",
    "DICOM image": rb".{128}DICM",
    "WAV audio": rb"RIFF....WAVE",
    "FLAC audio": rb"fLaC[\0\x80]",
    "Ogg audio": rb"OggS\0",
    "MP3 audio": rb"ID3[\x02-\x04]|\xff[\xfb\xf3\xf2]",
    "M4A audio": rb"\0...ftypM4A",
    "MP4 video": rb"\0...ftyp",
    "AVI video": rb"RIFF....AVI ",
    "Matroska or WebM video": rb"\x1aE\xdf\xa3",
    "PDF document": rb"%PDF-",
    "NumPy array": rb"\x93NUMPY",
    "zip archive": rb"PK\x03\x04",
    "gzip data": rb"\x1f\x8b\x08",
}
_HEAD_BYTES = 1024
# Browsers draw these, and none of them can hold a script.
_DRAWN = {"JPEG image": "jpeg", "PNG image": "png", "GIF image": "gif", "WebP image": "webp", "BMP image": "bmp"}
_DECODED = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF")
_THUMBNAIL_PIXELS = 256
_MOST_PIXELS = 50_000_000
_LARGEST_ORIGINAL = 2**16


class Thumbnail(NamedTuple):
    subtype: str  # of the media type "image"
    data: bytes


def media_type(data: bytes) -> str | None:
    head = data[:_HEAD_BYTES]
    return next((name for name, magic in _MAGIC.items() if re.match(magic, head, re.DOTALL)), None)


def described(data: bytes, kind: str) -> str:
    """Such as "JPEG image, 512x384, 41.0 kB"."""
    detail = ""
    with contextlib.suppress(struct.error, IndexError, ZeroDivisionError):  # The file may be cut short.
        detail = "{}x{}".format(*size) if (size := _pixels(data, kind)) else _detail(data, kind)
    return ", ".join(filter(None, (kind, detail, format_size(len(data)))))


def _pixels(data: bytes, kind: str) -> tuple[int, ...] | None:
    if kind == "PNG image":
        return struct.unpack_from(">II", data, 16)
    if kind == "GIF image":
        return struct.unpack_from("<HH", data, 6)
    if kind == "BMP image":
        return tuple(map(abs, struct.unpack_from("<HH" if data[14] == 12 else "<ii", data, 18)))
    if kind == "WebP image":
        return _webp_pixels(data)
    return _jpeg_pixels(data) if kind == "JPEG image" else None


def _jpeg_pixels(data: bytes) -> tuple[int, ...] | None:
    at = 2
    while data[at] == 0xFF:
        marker = data[at + 1]
        if 0xC0 <= marker <= 0xCF and marker not in (0xC4, 0xC8, 0xCC):  # A frame starts here.
            return struct.unpack_from(">HH", data, at + 5)[::-1]
        at += 1 if marker == 0xFF else 2 + struct.unpack_from(">H", data, at + 2)[0]
    return None


def _webp_pixels(data: bytes) -> tuple[int, ...]:
    if data[12:16] == b"VP8X":
        return tuple(1 + int.from_bytes(each, "little") for each in struct.unpack_from("3s3s", data, 24))
    if data[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return 1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF)
    return tuple(each & 0x3FFF for each in struct.unpack_from("<HH", data, 26))


def _detail(data: bytes, kind: str) -> str:
    head = data[:_HEAD_BYTES]
    if kind == "WAV audio" and (start := head.find(b"fmt ")) > 0 and (body := head.find(b"data", start)) > 0:
        rate, bytes_a_second = struct.unpack_from("<II", head, start + 12)
        return f"{(len(data) - body - 8) / bytes_a_second:.1f} s at {rate / 1000:g} kHz"
    if kind == "FLAC audio":
        (bits,) = struct.unpack_from(">Q", head, 18)
        return f"{(bits & (2**36 - 1)) / (bits >> 44):.1f} s at {(bits >> 44) / 1000:g} kHz"
    if kind == "NumPy array" and (match := re.search(rb"'descr': '([<>|]\w+)'.*'shape': (\([\d, ]*\))", head)):
        return f"{match[1].decode()} of shape {match[2].decode()}"
    return ""


def thumbnail(data: bytes) -> Thumbnail | None:
    """Without Pillow, only an image that is small already can be shown."""
    kind = media_type(data) or ""
    if kind not in _DRAWN and kind != "TIFF image":
        return None
    try:
        pillow = importlib.import_module("PIL.Image")
    except ImportError:
        with contextlib.suppress(struct.error, IndexError):  # A file that is cut short would show as a broken picture.
            if kind in _DRAWN and len(data) <= _LARGEST_ORIGINAL and _pixels(data, kind):
                return Thumbnail(_DRAWN[kind], data)
        return None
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
