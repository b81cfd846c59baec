"""Keeping what `reshard` writes and removes apart from what it reads."""

import os
from collections.abc import Sequence

from shardtool.core import urls
from shardtool.core.errors import BadInput, UsageError
from shardtool.documents.index import WORK_FOLDER

OUTPUT_FOLDERS = ("shards", "groups")


def refuse_overlap(root: str, spill: str | None, folders: Sequence[str], files: Sequence[str]) -> None:
    """`folders` are read with all that is in them, and `files` one by one."""
    # A folder of DST may be a link into the source.
    places = [root, *(urls.join(root, name) for name in (*OUTPUT_FOLDERS, WORK_FOLDER))]
    targets = list(dict.fromkeys(map(urls.resolved, places)))
    for folder in folders:
        if any(urls.contains(urls.resolved(folder), target) for target in targets):
            raise _overlap("DST", root, folder)
        if spill and urls.contains(urls.resolved(folder), urls.resolved(spill)):
            raise _overlap("--spill", spill, folder)
    prefixes = tuple(target.rstrip("/") + "/" for target in targets)
    parents: dict[str, str] = {}
    for file in files:
        parent, _, name = file.rpartition("/")
        if parent not in parents:
            parents[parent] = urls.resolved(parent or "/").rstrip("/")
        # Both a link and what it leads to are the user's.
        spellings = [f"{parents[parent]}/{name}", *([urls.resolved(file)] if os.path.islink(file) else [])]
        if any(f"{spelling}/".startswith(prefixes) for spelling in spellings):
            raise _overlap("DST", root, file)
    if spill and any(urls.contains(urls.join(root, name), spill) for name in OUTPUT_FOLDERS):
        raise UsageError(f"--spill may not lie among the shards of {root}. Choose another folder.")


def _overlap(role: str, place: str, source: str) -> BadInput:
    return BadInput(f"{role} {place} overlaps the source {source}. Choose a separate folder.")
