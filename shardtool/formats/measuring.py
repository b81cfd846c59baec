"""Telling media by their first bytes, and reading their sizes with Pillow and PyAV."""

import io
import re
import warnings
from typing import Any

from shardtool.core.errors import require

MEASURED = ("image", "audio", "video")
QUANTITIES = ("duration", "width", "height")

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
    "AAC audio": rb"\xff[\xf1\xf9]",
    "AIFF audio": rb"FORM....AIF[FC]",
    "NIST audio": rb"NIST_1A",
    "M4A audio": rb"\0...ftypM4A",
    "MP4 video": rb"\0...ftyp",
    "AVI video": rb"RIFF....AVI ",
    "Matroska or WebM video": rb"\x1aE\xdf\xa3",
    "PDF document": rb"%PDF-",
    "NumPy array": rb"\x93NUMPY",
    "zip archive": rb"PK\x03\x04",
    "gzip data": rb"\x1f\x8b\x08",
}
HEAD_BYTES = 1024
_MOST_PIXELS = 180_000_000  # that are decoded. Pillow takes more for an attack on memory.
_EXTRA = "'shardtool[media]'"
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)  # of EXIF
# FFmpeg also reads playlists, which could name other files or URLs.
_CONTAINERS = "wav,w64,flac,ogg,mp3,aac,aiff,nistsphere,mov,avi,matroska"
# These may state no length, and FFmpeg then guesses one from the first frames.
_STREAMED = ("mp3", "aac")


class Unmeasurable(Exception):
    """The message says why."""


def media_type(data: bytes) -> str | None:
    head = data[:HEAD_BYTES]
    return next((name for name, magic in _MAGIC.items() if re.match(magic, head, re.DOTALL)), None)


def kind_of(data: bytes) -> str | None:
    """One of MEASURED, if the first bytes tell."""
    kind = (media_type(data) or "").rpartition(" ")[2]
    return kind if kind in MEASURED else None


def measure(data: bytes, kind: str) -> dict[str, Any]:
    """The seconds and pixels that the file has, the right way up."""
    library = require("PIL.Image" if kind == "image" else "av", _EXTRA)
    try:
        return _of_image(library, data) if kind == "image" else _of_recording(library, data)
    except (MemoryError, Unmeasurable):
        raise
    except Exception as error:  # Decoders complain of damage in many ways.
        raise Unmeasurable(complaint(error)) from None


def complaint(error: Exception) -> str:
    """A decoder's words, without the address of the buffer that it was given."""
    return f"{getattr(error, 'strerror', None) or str(error).partition(' <_io')[0]:.200}".rstrip(".")


def _of_image(pillow: Any, data: bytes) -> dict[str, Any]:
    """Only decoding tells whether an image is whole, since a sound one may go on after its end marker."""
    limit, pillow.MAX_IMAGE_PIXELS = pillow.MAX_IMAGE_PIXELS, None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = pillow.open(io.BytesIO(data))
            width, height = image.size
            image.draft(None, (1, 1))  # A JPEG is still read to its end, but gives a 64th of its pixels.
            if image.width * image.height <= _MOST_PIXELS:
                image.load()
            if image.format != "TIFF" and _is_sideways(pillow, image):  # Pillow has turned a TIFF already.
                width, height = height, width
    finally:
        pillow.MAX_IMAGE_PIXELS = limit
    return {"width": width, "height": height}


def _is_sideways(pillow: Any, image: Any) -> bool:
    try:
        return pillow.Image.getexif(image).get(_ORIENTATION) in _SIDEWAYS  # A PNG's own method would decode it.
    except Exception:  # Viewers show a picture with damaged EXIF as it is stored.
        return False


def _of_recording(av: Any, data: bytes) -> dict[str, Any]:
    options = {"format_whitelist": _CONTAINERS}
    with av.open(io.BytesIO(data), container_options=options, metadata_errors="replace") as file:
        videos = [each for each in file.streams.video if not each.disposition & av.stream.Disposition.attached_pic]
        if not (streams := [*videos, *file.streams.audio]):
            raise Unmeasurable("it has no sound and no picture")
        stream, found = streams[0], {}
        packets = (packet for packet in file.demux(stream) if packet.size)
        if file.format.name in _STREAMED and not re.search(b"Xing|Info|VBRI", data[: _first_frame_end(data)]):
            duration = sum(packet.duration for packet in packets) * stream.time_base
        elif stream.duration or file.duration:
            duration = stream.duration * stream.time_base if stream.duration else file.duration / av.time_base
        else:  # A live recording has no length in its header.
            duration = max((each.pts + (each.duration or 0) for each in packets), default=0) * stream.time_base
            if videos:
                file.seek(0)
        if videos:  # Only a frame tells how a phone was held.
            frame = next(file.decode(stream))
            size = (frame.height, frame.width) if frame.rotation % 180 == 90 else (frame.width, frame.height)
            found = {"width": size[0], "height": size[1]}
    return {"duration": float(duration), **found}


def _first_frame_end(data: bytes) -> int:
    """An MP3's length, if it has one, is in its first frame, which follows its tags."""
    tags = sum(byte << 7 * (3 - place) for place, byte in enumerate(data[6:10])) if data[:3] == b"ID3" else 0
    return tags + 64
