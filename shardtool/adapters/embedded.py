"""Files that a table holds as `{bytes, path}`, as `datasets` stores images and audio."""

import re
from collections.abc import Iterator
from typing import Any

_FIELDS = {"bytes", "path"}
# How files begin, by their usual extension. The first that fits is taken.
_SIGNATURES = {
    "jpg": rb"\xff\xd8\xff",
    "png": rb"\x89PNG\r\n",
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF....WEBP",
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "bmp": rb"BM....\0\0\0\0",
    "pnm": rb"P[1-6]\s+(?:#|\d+\s+\d)",
    "jp2": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "wav": rb"(?:RIFF|RF64)....WAVE",
    "flac": rb"fLaC",
    "ogg": rb"OggS",
    "mp3": rb"ID3[\x02-\x04]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
    "avif": rb"....ftypavi[fs]",
    "heic": rb"....ftyp(?:hei[cx]|mif1)",
    "m4a": rb"....ftypM4A ",
    "mp4": rb"....ftyp",
    "avi": rb"RIFF....AVI ",
    "webm": rb"\x1a\x45\xdf\xa3",
    "pdf": rb"%PDF-",
    "npy": rb"\x93NUMPY",
}
_SIGNATURE = re.compile(b"|".join(b"(?P<%s>%s)" % (end.encode(), start) for end, start in _SIGNATURES.items()), re.S)


def is_embedded(value: dict[Any, Any]) -> bool:
    return (
        value.keys() == _FIELDS and isinstance(value["bytes"], bytes | None) and isinstance(value["path"], str | None)
    )


def file_name(path: str | None) -> str:
    """In lower case, like a tar's fields. It is empty if the name has no extension."""
    path = path or ""
    if "://" in path:  # `datasets` names a member of an archive as zip://a.jpg::https://host/all.zip
        path = re.split(r"::|\?", path)[0]
    name = re.split(r"[/\\]", path)[-1].lower()
    return name if "." in name else ""


def names_to_try(column: str, path: str | None, data: bytes) -> Iterator[str]:
    """Handlers go by extension. The path tells it best, then the first bytes, and without either the column."""
    if name := file_name(path):
        yield name
    if signature := _SIGNATURE.match(data):
        yield str(signature.lastgroup)
    elif not name:
        yield column.lower()
