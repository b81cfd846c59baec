"""The file of agreed keys that --only-keys names."""

import io
import json
from collections.abc import Iterator

import numpy as np

from shardtool.core import urls
from shardtool.core.arguments import Location
from shardtool.core.errors import BadInput
from shardtool.core.flags import location_list
from shardtool.core.runs import Indices
from shardtool.formats.base import DataFile, ReadSettings, batched
from shardtool.formats.opening import OpenFile
from shardtool.sources import keys
from shardtool.sources.sniffing import sniff
from shardtool.storage import Storage


class KeyFile:
    def __init__(self, storage: Storage, location: Location) -> None:
        entry = storage.entry(urls.normalize(location_list("--only-keys", [location])[0]))
        self._file = DataFile(entry, "", sniff(storage, entry).compression)
        self._reading = ReadSettings(storage)
        hashes = list(map(keys.hash_keys, self._batches()))
        if not hashes:
            raise BadInput(f"{self._file.name} has no keys. Write one key a line.")
        self.keys = keys.KeySet(np.concatenate(hashes))

    def _batches(self) -> Iterator[list[bytes]]:
        with OpenFile(self._file, self._reading) as source:
            encoding = json.detect_encoding(source.stream().read(4))
            lines = (line.rstrip("\n") for line in io.TextIOWrapper(source.stream(), encoding, "surrogateescape"))
            yield from batched((line.encode(errors="surrogateescape") for line in lines if line.strip()), len)

    def missing(self, found: Indices, column: str) -> BadInput:
        absent = np.ones(len(self.keys), np.bool_)
        absent[found] = False
        examples: list[str] = []
        for batch in self._batches():
            lacking = np.flatnonzero(absent[self.keys.places(keys.hash_keys(batch))])
            examples += [repr(batch[n][:80].decode(errors="replace")) for n in lacking[: 3 - len(examples)]]
        return BadInput(
            f"{absent.sum():,} of the keys in {self._file.name} are missing from {column!r} in the data, such as "
            f"{', '.join(examples)}. Both parties must hold every agreed key: correct the file or the data."
        )
