"""Bringing a job's shards into DST without costing the dataset that is there. CONTRIBUTING.md has the order."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

import msgspec

from shardtool.core import urls
from shardtool.core.errors import BadInput, Error
from shardtool.documents import codec
from shardtool.documents.dataset import Annotation, Dataset, Shard
from shardtool.documents.index import INDEX_NAME, JOB_NAME, WORK_FOLDER, Field, Index
from shardtool.documents.loading import MANIFEST_NAME
from shardtool.documents.manifest import Manifest
from shardtool.engines import in_threads
from shardtool.formats.annotations import AnnotationFile
from shardtool.storage import Entry, Storage
from shardtool.storage.backend import Bytes, Missing

ORIGINS_FOLDER, INHERITED_FOLDER = "annotations/origins", "annotations/inherited"
OUTPUT = re.compile(
    rf"shards/shard-\d+\.(tar|parquet|arrow|jsonl)|groups/shard-\d+\.json|{MANIFEST_NAME}|{INDEX_NAME}"
    r"|annotations/(origins|inherited|[0-9a-f]{32})/\d+\.annotation"  # `annotate` names its folders by a hash.
)
RECEIPT = re.compile(rf"{WORK_FOLDER}/[0-9a-f]{{32}}\.shard-.*\.done")
ASIDE = re.compile(rf"{WORK_FOLDER}/[0-9a-f]{{32}}\.aside\..*\.(new|done)")  # a shard's files, or its receipt

Files = dict[str, Entry]  # by their paths within DST


def files_in(storage: Storage, root: str) -> Files:
    return {urls.relative(entry.url, root) or "": entry for entry in storage.walk(root)}


def is_published(files: Files) -> bool:
    return INDEX_NAME in files or MANIFEST_NAME in files


def side_path(folder: str, shard_path: str) -> str:
    return f"{folder}/{Annotation.file_name(int(re.sub(r'[^0-9]', '', shard_path)))}"


def remove_output(storage: Storage, files: Files, keep: Container[str] = ()) -> None:
    """What says that the dataset is whole goes before any shard does."""
    doomed = {path: entry.url for path, entry in files.items() if OUTPUT.fullmatch(path) and path not in keep}
    for name in (INDEX_NAME, MANIFEST_NAME):
        storage.remove([doomed.pop(name)] if name in doomed else [])
    storage.remove(list(doomed.values()))


class WrittenShard(msgspec.Struct):
    """A shard's receipt."""

    shard: Shard
    fields: dict[str, Field]
    renamed_keys: int
    beside: dict[str, AnnotationFile]  # by folder
    labels: str = "{}"  # its `LabelCounts` as JSON, which takes far less memory while all the receipts are held

    @property
    def side_files(self) -> dict[str, AnnotationFile]:
        return {side_path(folder, self.shard.path): each for folder, each in self.beside.items()}

    @property
    def paths(self) -> list[str]:
        return [self.shard.path, *self.side_files, *([self.shard.groups_path] if self.shard.groups_hash else [])]


def paths_of(written: Iterable[WrittenShard]) -> set[str]:
    return {path for each in written for path in each.paths}


def _own_sides(dataset: Dataset) -> dict[str, Annotation]:
    """What `reshard` wrote beside the shards, by folder."""
    sides = filter(None, [dataset.origins, *dataset.annotations])
    return {each.folder: each for each in sides if each.folder in (ORIGINS_FOLDER, INHERITED_FOLDER)}


def _in_place(storage: Storage, side_files: dict[str, AnnotationFile], files: Files) -> set[str]:
    """Those of the paths that hold the right bytes."""

    def has_hash(entry: Entry, expected: str) -> bool:
        with contextlib.suppress(BadInput, Missing):
            return storage.checksum(entry) == expected
        return False

    return {path for path, each in side_files.items() if path in files and has_hash(files[path], each.hash)}


def intact_shards(storage: Storage, dataset: Dataset, files: Files) -> dict[str, WrittenShard]:
    """A shard is too large to be read for this, so only its size counts. The files beside it are hashed."""

    def if_intact(number: int) -> WrittenShard | None:
        shard, sides = dataset.shards[number], _own_sides(dataset).items()
        beside = {
            at: AnnotationFile(own.hashes[number], own.sizes[number], own.staged_sizes[number]) for at, own in sides
        }
        written = WrittenShard(shard, {}, 0, beside)
        if not all(path in files for path in written.paths) or files[shard.path].size != shard.bytes:
            return None
        return written if len(_in_place(storage, written.side_files, files)) == len(beside) else None

    return {each.shard.path: each for each in in_threads(if_intact, range(len(dataset.shards))) if each}


class Superseded(Error):
    """Another run has taken the claim."""


@dataclass(frozen=True)
class Claim:
    """The right to write into DST. A later run can take it away, since object stores have no locks."""

    storage: Storage
    root: str
    job: str
    record_text: bytes
    aside: bool = False  # its files wait in the work folder, because DST still holds a dataset

    def check(self) -> None:
        try:
            current = self.storage.read(Entry(urls.join(self.root, JOB_NAME), len(self.record_text)))
        except (Missing, BadInput):
            current = b""
        if current != self.record_text:
            unseen = not current and urls.is_local(self.root)
            hint = " With Ray, DST must be a folder or store that every worker sees." if unseen else ""
            raise Superseded(
                f"Another reshard has taken over {self.root}, so this one stops. Let that one finish.{hint}"
            )

    def place_of(self, path: str) -> str:
        name = path.split("/", 1)[-1].replace("/", ".")
        return f"{WORK_FOLDER}/{self.job}.aside.{name}.new" if self.aside else path

    def create(
        self, path: str, before: Callable[[], None] = lambda: None
    ) -> contextlib.AbstractContextManager[Callable[[Bytes], None]]:
        """`before` is called when all the bytes have been sent, and the file is about to appear."""

        def fence() -> None:
            before()
            self.check()

        # A shard's origins and annotations have one name, so they are built in different folders.
        scratch = urls.join(self.root, WORK_FOLDER, *path.split("/")[1:-1])
        return self.storage.create(urls.join(self.root, self.place_of(path)), scratch=scratch, fence=fence)

    def write(self, path: str, data: Bytes) -> None:
        with self.create(path) as write:
            write(data)

    def receipt_path(self, path: str) -> str:
        owner = f"{self.job}.aside" if self.aside else self.job
        return f"{WORK_FOLDER}/{owner}.{urls.name('/' + path)}.done"

    def record(self, written: WrittenShard) -> None:
        """Called before the shard is published, so that no visible shard is ever written again."""
        self.storage.write(urls.join(self.root, self.receipt_path(written.shard.path)), msgspec.json.encode(written))

    def finished(self, path: str) -> WrittenShard | None:
        """The receipt of a shard that has been published, perhaps by a worker that died afterwards."""
        shard = self.storage.stat(urls.join(self.root, self.place_of(path)))
        receipt = shard and self.storage.stat(urls.join(self.root, self.receipt_path(path)))
        return self.read_receipt(shard, receipt)

    def read_receipt(self, shard: Entry | None, receipt: Entry | None) -> WrittenShard | None:
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, BadInput, Missing):
            if shard and receipt:
                written = msgspec.json.decode(self.storage.read(receipt), type=WrittenShard)
                return written if written.shard.bytes == shard.size else None
        return None


class Publication:
    """While DST holds a dataset, new shards are written aside. They take their places once all of them exist."""

    def __init__(self, claim: Claim, paths: list[str], counts: list[int], earlier: Index | None) -> None:
        """The shards are to have those paths and counts of samples. `earlier` is this job's own index, for a repair."""
        self._claim = claim
        self._aside = dataclasses.replace(claim, aside=True)
        self._storage = claim.storage
        files, shards = self._files(), list(zip(paths, counts, strict=True))
        is_same = earlier and [(shard.path, shard.rows) for shard in earlier.dataset.shards] == shards
        self._repaired = earlier if is_same else None
        if self._repaired:
            self._placed = intact_shards(self._storage, self._repaired.dataset, files)
        else:
            self._placed = _with_receipts(claim, paths, files)
        waiting = _with_receipts(self._aside, [path for path in paths if path not in self._placed], files)
        self.finished = self._placed | waiting
        self.writing = self._aside if is_published(files) or waiting else claim  # for the shards that are left
        claim.check()
        self._remove_stale(files, waiting)

    @property
    def repairs(self) -> bool:
        return self._repaired is not None

    def has(self, folder: str) -> bool:
        """A repair writes only what the index names. That of an earlier release has no origins."""
        return self._repaired is None or folder in _own_sides(self._repaired.dataset)

    def _files(self) -> Files:
        return files_in(self._storage, self._claim.root)

    def _remove_stale(self, files: Files, waiting: dict[str, WrittenShard]) -> None:
        if not self.writing.aside:
            remove_output(self._storage, files, keep=paths_of(self._placed.values()))
        kept = {*map(self._claim.receipt_path, self._placed), *map(self._aside.receipt_path, waiting)}
        kept |= set(map(self._aside.place_of, paths_of(waiting.values())))
        stale = (path for path in files if (RECEIPT.fullmatch(path) or ASIDE.fullmatch(path)) and path not in kept)
        self._storage.remove([files[path].url for path in stale])

    def complete(self, written: Sequence[WrittenShard], index: Index) -> Index:
        """Check that every shard is written, and return the index that is to be published."""
        if self._repaired:  # A repair has not measured the shards that it kept, so the rest of its index stays.
            index = msgspec.structs.replace(self._repaired, dataset=_mended(self._repaired.dataset, index.dataset))
        self._written, self._index, self._listed = written, index, self._files()
        self._claim.check()
        self._check(index, self._listed)
        return index

    def withdraw_earlier(self) -> None:
        """From here on, the dataset that was there no longer opens."""
        self._claim.check()
        for name in () if self._repaired else (INDEX_NAME, MANIFEST_NAME):
            if entry := self._listed.pop(name, None):
                self._storage.remove([entry.url])

    def publish(self, manifest: Manifest) -> None:
        written, index, files = self._written, self._index, self._listed
        if self.writing.aside:
            self._move_in([each for each in written if each.shard.path not in self._placed], files)
        else:
            remove_output(self._storage, files, keep=paths_of(written))  # late writes of another run
        if index != self._repaired or MANIFEST_NAME not in files:
            self._claim.write(MANIFEST_NAME, codec.encode(manifest))
        if index != self._repaired:
            self._claim.write(INDEX_NAME, codec.encode(index))

    def _check(self, index: Index, files: Files) -> None:
        root = self._claim.root
        for written in self._written:
            claim = self._claim if written.shard.path in self._placed else self.writing
            if not _is_whole(claim, written, files):
                raise Error(
                    f"{root}/{claim.place_of(written.shard.path)} is not as it was written. If workers ran on other "
                    "machines, DST must be a store that all of them share. Run the command again."
                )
        if index.dataset.rows != index.samples:
            raise BadInput(
                f"The shards in {root} hold {index.dataset.rows:,} samples, not {index.samples:,}, so an earlier "
                "run read other data. Run the command again; it will start afresh."
            )

    def _move_in(self, waiting: list[WrittenShard], files: Files) -> None:
        claim = self._claim
        sides = {path: file for each in waiting for path, file in each.side_files.items()}
        if not self._repaired:
            sides = {path: file for path, file in sides.items() if self._aside.place_of(path) not in files}
        there = _in_place(self._storage, sides, files)  # moved in by a killed run, or in no need of repair
        if not self._repaired:
            remove_output(self._storage, files, keep=paths_of(self._placed.values()) | there)

        def move(written: WrittenShard) -> None:
            if not self._repaired:  # whose index vouches for the shard
                claim.record(written)
            shard = written.shard
            if shard.groups_hash:  # They are copied, so that the shard has them whichever side it is on.
                claim.write(shard.groups_path, self._storage.read(files[self._aside.place_of(shard.groups_path)]))
            for path in (*sorted(written.side_files.keys() - there), shard.path):
                self._storage.move(files[self._aside.place_of(path)], urls.join(claim.root, path), claim.check)

        if urls.is_local(claim.root):
            for each in waiting:
                move(each)
        else:
            in_threads(move, waiting)


def _mended(old: Dataset, new: Dataset) -> Dataset:
    """`new`, with whatever `annotate` has done since `old` was first written."""
    written = _own_sides(new)

    def current(each: Annotation) -> Annotation:
        return msgspec.structs.replace(written.get(each.folder, each), columns=each.columns)

    origins, annotations = old.origins and current(old.origins), list(map(current, old.annotations))
    return msgspec.structs.replace(new, origins=origins, annotations=annotations)


def _with_receipts(claim: Claim, paths: Sequence[str], files: Files) -> dict[str, WrittenShard]:
    """The shards that lie where `claim` writes them, with their receipts."""
    present = [path for path in paths if claim.place_of(path) in files]
    receipts = in_threads(
        lambda path: claim.read_receipt(files[claim.place_of(path)], files.get(claim.receipt_path(path))), present
    )
    return {path: each for path, each in zip(present, receipts, strict=True) if each and _is_whole(claim, each, files)}


def _is_whole(claim: Claim, written: WrittenShard, files: Files) -> bool:
    """Whether a shard lies where `claim` writes it, with its other files. Those beside it may have moved in already."""
    absent = {path for path in written.paths if claim.place_of(path) not in files}
    moved = _in_place(claim.storage, {path: each for path, each in written.side_files.items() if path in absent}, files)
    return absent == moved and files[claim.place_of(written.shard.path)].size == written.shard.bytes
