"""Telling media files by their names, and noticing a table that names them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from shardtool.core import urls
from shardtool.core.errors import Error
from shardtool.formats.base import Findings, Problem
from shardtool.formats.opening import OpenFile

if TYPE_CHECKING:
    import pyarrow as pa

_EXTENSIONS = {
    "image": "jpg jpeg png gif bmp tif tiff webp avif heic jxl ppm pgm dcm nii exr",
    "audio": "wav mp3 flac ogg opus m4a aac aif aiff sph",
    "video": "mp4 mkv avi mov webm",
    "pdf": "pdf",
    "array": "npy npz pt pth",
}
MEDIA = {extension: kind for kind, extensions in _EXTENSIONS.items() for extension in extensions.split()}
_LONGEST_PATH = 1024


def media_kind(path: str) -> str | None:
    stem, _, extension = path.rpartition(".")
    return MEDIA.get(extension.lower()) if stem else None


def notice_paths(source: OpenFile, row: Mapping[str, Any], findings: Findings) -> None:
    """From one row of a table. Its shards would reach the nodes without the files that it names."""
    for column, value in row.items():
        path = value[0] if isinstance(value, list) and value else value
        if not (isinstance(path, str) and len(path) < _LONGEST_PATH and media_kind(path)) or "://" in path:
            continue
        name, message = source.file.name, f"The column {column!r} holds paths of media, such as {path!r:.60}."
        if not source.file.hash and _exists(source, path):  # An indexed dataset has been asked before.
            message += f" To put the files into the shards, reshard with --embed {column}."
            findings.path_columns[column] = Problem.doubt(name, message, "keep only the paths", "paths")
        elif re.search("path|file", column, re.IGNORECASE):
            message += f" With the files beside it, --embed {column} would put them into the shards."
            findings.path_columns.setdefault(column, Problem.note(name, message, "reshard keeps the paths.", "paths"))


def holds_bytes(schema: pa.Schema) -> bool:
    """Such a table has its media, so a path only says where they came from."""
    return "binary" in str(schema.types)


def _exists(source: OpenFile, path: str) -> bool:
    try:
        return bool(source.reading.storage.stat(urls.join(urls.parent(source.file.entry.url), path)))
    except (Error, OSError, ValueError):
        return False
