"""Saving an index, maybe over an earlier one."""

from dataclasses import dataclass

from shardtool.core import urls
from shardtool.core.errors import BadInput
from shardtool.documents import codec
from shardtool.documents.index import Index
from shardtool.sources import scans
from shardtool.sources.listing import Listing
from shardtool.sources.source import Source, SourceChoices
from shardtool.sources.survey import Survey
from shardtool.storage import Storage


@dataclass(frozen=True)
class IndexFile:
    url: str
    storage: Storage

    def _present(self) -> Index | None:
        """The saved index that is there now. Any other file is refused."""
        storage, url = self.storage, self.url
        entry = storage.stat(url)
        index = codec.read(storage, entry, Index) if entry and codec.kind_of(storage, entry) == "index" else None
        if entry and entry.size and (index is None or index.resharding):
            raise BadInput(
                f"{url} exists and is not a saved index, so it is not overwritten. Choose another --save-index."
            )
        return index

    def recall(self, listing: Listing, choices: SourceChoices) -> dict[str, bytes]:
        """What it knows of the listed files that have not changed. Its annotations leave the listing."""
        if not (earlier := self._present()):
            return {}
        if annotations := earlier.dataset.annotations:
            root = earlier.dataset.locate(self.storage, self.url)
            folders = {urls.parent(each.located(root)) for each in annotations}
            listing.files = [
                file for file in listing.files if not any(urls.contains(each, file.entry.url) for each in folders)
            ]
        return scans.recall(listing, earlier.scans, choices)

    def save(self, index: Index, root: str) -> None:
        earlier = self._present()  # It is read again, since it may have been annotated during a long scan.
        if earlier and (old := earlier.dataset).annotations:
            shards = [[(each.hash, each.rows) for each in dataset.shards] for dataset in (old, index.dataset)]
            if (
                shards[0] != shards[1]
                or old.locate(self.storage, self.url) != root
                or index.dataset.annotations not in ([], old.annotations)
            ):
                raise BadInput(
                    f"{self.url} has annotations of other files, which would be lost. Choose another --save-index."
                )
            index.dataset.annotations = old.annotations
        index.dataset = index.dataset.seen_from(root, self.url)
        self.storage.write(self.url, codec.encode(index))


def scans_of(source: Source, surveyed: Survey, choices: SourceChoices) -> dict[str, bytes]:
    pairs = zip(source.files, surveyed.descriptions, strict=True)
    return scans.within_limit({scans.key_of(file.entry, choices): each.scan for file, each in pairs if each})
