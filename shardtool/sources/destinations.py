"""Suggesting a DST for `reshard`. It lies outside the source's tree, so that no later listing takes it for data."""

import os
import posixpath
import re
from collections.abc import Sequence

from shardtool.core import urls
from shardtool.sources.split_names import is_plain_split, split_word

_PATTERN_OR_FILE = re.compile(r"/?[^/]*[*?\[{].*|/?[^/]+\.[a-zA-Z]\w*$")
_READ_ONLY = ("http", "https", "hf")


def folder_beside(locations: Sequence[str], name: str = "even") -> str:
    """A folder for the result, which is relative if the locations are."""
    location = locations[0]
    if urls.scheme(location) in _READ_ONLY:
        return name
    if re.fullmatch(r"\w+://[^/]*", location):  # Nothing lies beside a whole bucket.
        return "DST"
    folders = [_PATTERN_OR_FILE.sub("", each) for each in locations]
    folder = folders[0]
    # Several folders side by side are parts of one tree, and so is a split.
    shared = posixpath.commonprefix([f"{each}/" for each in folders]).rpartition("/")[0]
    if shared.strip("./") and not shared.endswith(":/"):
        folder = shared
    folder, splits = _above_split(folder)
    rest = location[len(folder) :].lstrip("/")
    takes_folders = not re.fullmatch(r"[^/]+\.\w+", rest) or "**" in rest
    if not folder.strip("./"):  # It is the working folder, or one above it.
        return posixpath.normpath(posixpath.join(folder, ".." if takes_folders else "", name))
    # Few users may create a bucket or a folder at the top of a disk, so the result goes inside.
    if _is_top(folder) and not takes_folders:
        return f"{folder}/{name}"
    return "DST" if re.fullmatch(r"\w+://[^/]*", folder) else f"{folder}-{name}{splits}"


def _above_split(folder: str) -> tuple[str, str]:
    """Cut `data/train` into `data` and `/train`. Only the last two names count, since `dev` is also a usual folder."""
    parts = folder.split("/")
    for place in range(max(1, len(parts) - 2), len(parts)):
        parent, name = "/".join(parts[:place]), parts[place]
        is_split = is_plain_split(name) and (place == len(parts) - 1 or split_word(name) == "train")
        has_room_beside = parent.strip("./~") and not _is_top(parent) and parent != os.path.expanduser("~")
        if is_split and has_room_beside and not parent.endswith(":/"):
            return parent, folder[len(parent) :]
    return folder, ""


def _is_top(folder: str) -> bool:
    return bool(re.fullmatch(r"\w+://[^/]*|/[^/]+", folder))
