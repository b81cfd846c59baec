"""Arithmetic on locations: absolute local paths, or URLs with a scheme."""

import os
import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote, unquote

from shardtool.core.errors import redact

_URL = re.compile(r"([a-zA-Z][\w+.:-]*)://([^/]*)(.*)", re.DOTALL)
_WEB = ("http", "https")
_WEB_SECRET = re.compile(r"://[^/?]*@|\?.*")
_BUCKETS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss")
# In a bucket, `a//b` is another key than `a/b`. This stands for the name between the slashes, which posixpath drops.
_EMPTY_NAME = "\0"


class Url(str):
    """A remote location that shows no login or signed query when it is printed or formatted.

    It still compares and hashes as the whole text. Results and documents take `str(url)`, and a store `exact(url)`.
    The methods of `str` return plain text with the secrets in it, so new locations are made by this module.
    """

    __slots__ = ()

    def __new__(cls, text: str) -> "Url":
        text = exact(text)
        if " " in text and is_web(text):  # In a message, a space would seem to end the secret.
            text = _WEB_SECRET.sub(lambda match: match[0].replace(" ", "%20"), text)
        return super().__new__(cls, text)

    def __str__(self) -> str:
        text = exact(self)
        return redact(text.partition("?")[0] if "?" in text and is_web(text) else text)

    def __format__(self, specification: str) -> str:
        return format(str(self), specification)

    def __repr__(self) -> str:
        return repr(str(self))

    def __reduce__(self) -> tuple[type["Url"], tuple[str]]:
        return Url, (exact(self),)


def location(text: str | os.PathLike[str]) -> str:
    """The location as it was spelled: a `Url` if it is remote, and plain text if it is a path, which has no secret."""
    text = os.fspath(text)
    return Url(text) if scheme(text) else text


def exact(url: str) -> str:
    """Plain text with any secrets in it."""
    return str.__str__(url)


class Member(NamedTuple):
    """Where a file lies within a zip archive."""

    archive: "Entry"
    start: int  # of its header
    stop: int
    packed_size: int
    method: int
    checksum: int


class Entry(NamedTuple):
    """A file as it was when listed."""

    url: str
    size: int
    version: str = ""  # an ETag or modification time; reads fail once it differs
    member: Member | None = None

    @property
    def holder(self) -> str:
        """The file that its bytes lie in."""
        return self.member.archive.url if self.member else self.url

    @property
    def is_on_disk(self) -> bool:
        """Whether `url` is a path that can be opened."""
        return self.member is None and is_local(self.url)


def normalize(spelled: str | os.PathLike[str]) -> str:
    text = os.fspath(spelled).removeprefix("file://")
    if scheme(text):
        return Url(text.rstrip("/"))
    return os.path.abspath(text if os.path.lexists(text) else os.path.expanduser(text))


def scheme(url: str) -> str:
    """The URL's scheme in lower case, or "" for a local path."""
    match = _URL.match(url) if url[:1] != "/" else None
    return match[1].lower() if match else ""


def is_local(url: str) -> bool:
    return not scheme(url)


def is_web(url: str) -> bool:
    return scheme(url) in _WEB


def _keeping_empty_names(path: str, url: str) -> str:
    return re.sub("(?<=/)(?=/)", _EMPTY_NAME, path) if "//" in path and scheme(url) in _BUCKETS else path


def _split(url: str) -> tuple[str, str, str]:
    """Three parts: the scheme with the host, the path, and the query."""
    match = _URL.match(url) if url[:1] != "/" else None
    if not match:
        return "", url, ""
    host = f"{match[1]}://{match[2]}"
    if not is_web(url):
        return host, _keeping_empty_names(match[3], url) or "/", ""
    path, mark, query = match[3].partition("?")
    return host, unquote(path) or "/", mark + query


def _assemble(host: str, path: str, query: str) -> str:
    if not host:
        return path
    path = quote(path, safe="/=") if is_web(host) else path.replace(_EMPTY_NAME, "")
    return Url(host + path.rstrip("/") + query)


def join(url: str, *paths: str) -> str:
    """A location relative to the folder `url`. A signed query carries over, as a SAS token must."""
    host, path, query = _split(url)
    path = posixpath.join(path, *(_keeping_empty_names(each, url) for each in paths))
    return _assemble(host, posixpath.normpath(path), query)


def parent(url: str) -> str:
    return join(url, "..")


def name(url: str) -> str:
    return _split(url)[1].rpartition("/")[2]


def relative(url: str, folder: str) -> str | None:
    """The path from `folder` to `url`, or None if they are in different stores."""
    (host, path, _), (folder_host, folder_path, _) = _split(url), _split(folder)
    if host != folder_host and redact(host) != redact(folder_host):
        return None
    is_below = path.startswith(folder_path + "/")
    path = path[len(folder_path) + 1 :] if is_below else posixpath.relpath(path, folder_path)
    return path.replace(_EMPTY_NAME, "")


def reference(url: str, folder: str) -> str | None:
    """Like `relative`, for a document: it never begins with a slash, so `join` leads back to `url`."""
    path = relative(url, folder)
    return f"./{path}" if path and path.startswith("/") else path


def contains(folder: str, url: str) -> bool:
    path = relative(url, folder)
    return path is not None and path != ".." and not path.startswith("../")


def stays_inside(path: str) -> bool:
    """Whether a path from an untrusted document names something within the folder that it is relative to."""
    return bool(path.strip("./")) and not path.startswith("/") and "\0" not in path and ".." not in path.split("/")


def resolved(url: str) -> str:
    """One spelling for all the names of a place."""
    return os.path.realpath(url) if is_local(url) else redact(url).replace("s3a://", "s3://", 1)


def common_folder(folders: Iterable[str]) -> str | None:
    parts = [_split(folder) for folder in dict.fromkeys(folders)]
    if len({host for host, _, _ in parts}) != 1:
        return None
    return _assemble(parts[0][0], posixpath.commonpath([path for _, path, _ in parts]), parts[0][2])
