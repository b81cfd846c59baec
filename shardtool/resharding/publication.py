"""Bringing a job's shards into DST without costing the dataset that is there. CONTRIBUTING.md has the order."""

import dataclasses
import re
from collections.abc import Container, Iterable, Sequence

import msgspec

from shardtool.core import urls
from shardtool.core.errors import BadInput, Error
from shardtool.documents import codec
from shardtool.documents.dataset import Shard
from shardtool.documents.index import INDEX_NAME, MANIFEST_NAME, WORK_FOLDER, Index
from shardtool.documents.manifest import Manifest
from shardtool.engines import in_threads
from shardtool.resharding.claim import Claim, WrittenShard
from shardtool.storage import Entry, Storage

OUTPUT = re.compile(rf"shards/shard-\d+\.(tar|parquet|arrow|jsonl)|groups/shard-\d+\.json|{MANIFEST_NAME}|{INDEX_NAME}")
RECEIPT = re.compile(rf"{WORK_FOLDER}/[0-9a-f]{{32}}\.shard-.*\.done")
ASIDE = re.compile(rf"{WORK_FOLDER}/[0-9a-f]{{32}}\.aside\.shard-.*\.(new|done)")  # a shard, or its receipt

Files = dict[str, Entry]  # by their paths within DST


def files_in(storage: Storage, root: str) -> Files:
    return {urls.relative(entry.url, root) or "": entry for entry in storage.walk(root)}


def is_published(files: Files) -> bool:
    return INDEX_NAME in files or MANIFEST_NAME in files


def paths_of(shards: Iterable[Shard]) -> set[str]:
    return {path for shard in shards for path in (shard.path, *([shard.groups_path] if shard.groups_hash else []))}


def is_intact(shard: Shard, files: Files) -> bool:
    return files.keys() >= paths_of([shard]) and files[shard.path].size == shard.bytes


def remove_output(storage: Storage, files: Files, keep: Container[str] = ()) -> None:
    """What says that the dataset is whole goes before any shard does."""
    doomed = {path: entry.url for path, entry in files.items() if OUTPUT.fullmatch(path) and path not in keep}
    for name in (INDEX_NAME, MANIFEST_NAME):
        storage.remove([doomed.pop(name)] if name in doomed else [])
    storage.remove(list(doomed.values()))


class Publication:
    """While DST holds a dataset, new shards are written aside. They take their places once all of them exist."""

    def __init__(self, claim: Claim, shards: Sequence[tuple[str, int]], earlier: Index | None) -> None:
        """`shards` has each one's path and samples. `earlier` is this job's own index, if it is being repaired."""
        self._claim = claim
        self._aside = dataclasses.replace(claim, aside=True)
        self._storage = claim.storage
        files, paths = self._files(), [path for path, _ in shards]
        is_same = earlier and [(shard.path, shard.rows) for shard in earlier.dataset.shards] == list(shards)
        self._repaired = earlier if is_same else None
        if self._repaired:
            intact = (shard for shard in self._repaired.dataset.shards if is_intact(shard, files))
            self._placed = {shard.path: WrittenShard(shard, {}, 0) for shard in intact}
        else:
            self._placed = _with_receipts(claim, paths, files)
        waiting = _with_receipts(self._aside, [path for path in paths if path not in self._placed], files)
        self.finished = self._placed | waiting
        self.writing = self._aside if is_published(files) or waiting else claim  # for the shards that are left
        claim.check()
        self._remove_stale(files, waiting)

    def _files(self) -> Files:
        return files_in(self._storage, self._claim.root)

    def _remove_stale(self, files: Files, waiting: dict[str, WrittenShard]) -> None:
        if not self.writing.aside:
            remove_output(self._storage, files, keep=_paths_of_written(self._placed))
        kept = {*map(self._claim.receipt_path, self._placed), *map(self._aside.receipt_path, waiting)}
        kept |= set(map(self._aside.place_of, _paths_of_written(waiting)))
        stale = (path for path in files if (RECEIPT.fullmatch(path) or ASIDE.fullmatch(path)) and path not in kept)
        self._storage.remove([files[path].url for path in stale])

    def completed(self, index: Index) -> Index:
        """A repair has not measured the shards that it kept, so all else in its index stays as it was."""
        return msgspec.structs.replace(self._repaired, dataset=index.dataset) if self._repaired else index

    def complete(self, written: Sequence[WrittenShard], index: Index, manifest: Manifest) -> None:
        """Check that every shard is written. Nothing is published yet."""
        self._written, self._index, self._manifest, self._listed = written, index, manifest, self._files()
        self._claim.check()
        self._check(index, self._listed)

    def withdraw_earlier(self) -> None:
        """From here on, the dataset that was there no longer opens."""
        self._claim.check()
        for name in () if self._repaired else (INDEX_NAME, MANIFEST_NAME):
            if entry := self._listed.pop(name, None):
                self._storage.remove([entry.url])

    def publish(self) -> None:
        written, index, manifest, files = self._written, self._index, self._manifest, self._listed
        if self.writing.aside:
            self._move_in([each for each in written if each.shard.path not in self._placed], files)
        else:
            remove_output(self._storage, files, keep=paths_of(index.dataset.shards))  # late writes of another run
        if index != self._repaired or MANIFEST_NAME not in files:
            self._claim.write(MANIFEST_NAME, codec.encode(manifest))
        if index != self._repaired:
            self._claim.write(INDEX_NAME, codec.encode(index))

    def _check(self, index: Index, files: Files) -> None:
        root = self._claim.root
        for shard in index.dataset.shards:
            path = shard.path if shard.path in self._placed else self.writing.place_of(shard.path)
            if path not in files or files[path].size != shard.bytes:
                raise Error(
                    f"{root}/{path} is not as it was written. If workers ran on other machines, DST must be a store "
                    "that all of them share. Run the command again."
                )
        if index.dataset.rows != index.samples:
            raise BadInput(
                f"The shards in {root} hold {index.dataset.rows:,} samples, not {index.samples:,}, so an earlier "
                "run read other data. Run the command again; it will start afresh."
            )

    def _move_in(self, waiting: list[WrittenShard], files: Files) -> None:
        claim = self._claim
        if not self._repaired:
            remove_output(self._storage, files, keep=_paths_of_written(self._placed))

        def move(written: WrittenShard) -> None:
            if not self._repaired:  # whose index vouches for the shard
                claim.record(written)
            shard = written.shard
            if shard.groups_hash:  # They are copied, so that the shard has them whichever side it is on.
                claim.write(shard.groups_path, self._storage.read(files[self._aside.place_of(shard.groups_path)]))
            self._storage.move(files[self._aside.place_of(shard.path)], urls.join(claim.root, shard.path), claim.check)

        if urls.is_local(claim.root):
            for each in waiting:
                move(each)
        else:
            in_threads(move, waiting)


def _paths_of_written(written: dict[str, WrittenShard]) -> set[str]:
    return paths_of(each.shard for each in written.values())


def _with_receipts(claim: Claim, paths: Sequence[str], files: Files) -> dict[str, WrittenShard]:
    """The shards that lie where `claim` writes them, with their receipts."""
    present = [path for path in paths if claim.place_of(path) in files]
    receipts = in_threads(
        lambda path: claim.read_receipt(files[claim.place_of(path)], files.get(claim.receipt_path(path))), present
    )
    return {
        path: each
        for path, each in zip(present, receipts, strict=True)
        if each and files.keys() >= set(map(claim.place_of, paths_of([each.shard])))
    }
