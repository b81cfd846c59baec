"""Where the manifests of a staged folder came from. Only `inspect` reads this, so failing to record it is no error."""

import contextlib
import os

from shardtool.core import urls
from shardtool.documents.staged import StagedFolder
from shardtool.documents.staged_shards import LocalShare
from shardtool.storage.local import mode_within

ORIGINS_ENDING = "-staged.from"
_MOST_BYTES = 2**16


def manifest_record(folder: StagedFolder, identity: str) -> str:
    return f"{folder.manifests}/{identity}{ORIGINS_ENDING}"


def cache_record(cache: str) -> str:
    return f"{cache}/from"


def origins_in(record: str) -> list[str]:
    """The latest comes first."""
    with contextlib.suppress(OSError), open(record, "rb") as file:
        lines = file.read(_MOST_BYTES).split(b"\n")[:-1]
        return [os.fsdecode(line) for line in reversed(dict.fromkeys(lines)) if line and b"\0" not in line]
    return []


def _models(share: LocalShare) -> list[str]:
    """Whoever may not read the manifest or its data need not learn where they lie."""
    models = [share.url]
    for dataset in share.manifest.datasets:
        roots = filter(None, [dataset.root, dataset.absolute_root])
        models += [urls.join(share.url, "..", root, dataset.shards[0].path) for root in roots]
    return models


def note_origin(record: str, share: LocalShare) -> None:
    """It appends, so that processes which start together need no lock."""
    origin, folder = str(share.url), share.folder
    if "\n" in origin or origin in origins_in(record) or urls.contains(folder.manifests, share.url):
        return
    with contextlib.suppress(OSError):
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        with open(os.open(record, flags, mode_within(_models(share), folder.path)), "ab") as file:
            file.write(os.fsencode(origin) + b"\n")
