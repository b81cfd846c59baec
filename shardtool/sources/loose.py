"""Grouping loose files into samples."""

import posixpath
import re
from collections.abc import Sequence

from shardtool.core import urls
from shardtool.formats.base import DataFile, LooseSample, batched
from shardtool.formats.files import LABEL
from shardtool.sources.listing import Listed
from shardtool.storage import Entry

_NO_EXTENSION = "bin"
_LEAST_COST = 16_384  # a tiny file still takes a request, so bundles are not left to grow


def key_and_field(path: str) -> tuple[str, str]:
    """Only the last extension names the field. Other dots are percent-encoded, so `unquote` recovers the name."""
    folder, name = posixpath.split(path.replace("%", "%25"))
    stem, dot, field = name.rpartition(".")
    if not (stem and dot and field):
        stem, field = name, _NO_EXTENSION
    key = posixpath.join(folder, stem.replace(".", "%2E"))
    return re.sub(r"^_(?=_)", "%5F", key), field  # webdataset skips names that begin like `__meta__`


def bundle(files: Sequence[Listed], root: str) -> tuple[list[DataFile], list[str]]:
    """Bundles of samples, and the classes that folders stand for."""
    samples: dict[str, list[tuple[str, Entry]]] = {}
    for file in files:
        key, field = key_and_field(urls.relative(file.entry.url, root) or file.path)
        samples.setdefault(key, []).append((field, file.entry))
    folders = {key: posixpath.dirname(urls.relative(members[0][1].url, root) or "") for key, members in samples.items()}
    labelled = any(field.lower() == LABEL for members in samples.values() for field, _ in members)
    # In the order of torchvision's ImageFolder, so that its checkpoints keep their meaning.
    classes = [] if labelled or not any(folders.values()) else sorted(set(folders.values()))
    numbers = {name: number for number, name in enumerate(classes)}
    loose = (LooseSample(key, tuple(members), numbers.get(folders[key])) for key, members in samples.items())
    bundles = [
        DataFile(Entry(root, sum(map(_size, group))), "files", loose=tuple(group))
        for group in batched(loose, lambda sample: max(_LEAST_COST, _size(sample)))
    ]
    return bundles, [name.encode(errors="backslashreplace").decode() for name in classes]


def _size(sample: LooseSample) -> int:
    return sum(entry.size for _, entry in sample.files)
