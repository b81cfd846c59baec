"""The right to write into DST, and the receipts that show which shards are finished."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import msgspec

from shardtool.core import urls
from shardtool.core.errors import BadInput, Error
from shardtool.documents import codec
from shardtool.documents.dataset import Shard
from shardtool.documents.index import JOB_NAME, WORK_FOLDER, Field
from shardtool.storage import Entry, Storage
from shardtool.storage.backend import Bytes, Missing


class Job(codec.Document):
    """Says that an unfinished run owns DST."""

    KIND: ClassVar[str] = "job"
    VERSION: ClassVar[int] = 1

    job: str
    owner: str
    spill: str
    replacing: bool = False  # --overwrite of the same job, so the index in DST may be the old one


class WrittenShard(msgspec.Struct):
    shard: Shard
    fields: dict[str, Field]
    renamed_keys: int


class Superseded(Error):
    pass


@dataclass(frozen=True)
class Claim:
    """A later run can take it away, since object stores have no locks."""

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
        return f"{WORK_FOLDER}/{self.job}.aside.{urls.name('/' + path)}.new" if self.aside else path

    def create(self, path: str) -> contextlib.AbstractContextManager[Callable[[Bytes], None]]:
        scratch = urls.join(self.root, WORK_FOLDER)
        return self.storage.create(urls.join(self.root, self.place_of(path)), scratch=scratch, fence=self.check)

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
