"""The index: what a dataset holds, so that nothing has to be counted twice."""

import json
from collections.abc import Iterable
from typing import ClassVar

import msgspec

from shardtool.core.checksums import checksum
from shardtool.documents.codec import Count, Document, Record, fingerprint
from shardtool.documents.dataset import Dataset

INDEX_NAME = "index.json"
WORK_FOLDER = ".spill"
JOB_NAME = f"{WORK_FOLDER}/job.json"


class Field(Record, kw_only=True):
    """A column, a tar field or a JSON key."""

    type: str = ""
    samples: Count = 0
    bytes: Count = 0


class Skipped(Record, kw_only=True):
    file: str
    place: str  # such as "line 7"; empty for the whole file
    reason: str


class OperationRecord(Record, kw_only=True):
    """What an operation of `reshard` did. It names a function or a tokenizer, and holds neither."""

    name: str  # split, map, tokenize, pack or rank
    settings: dict[str, str] = {}
    samples_in: Count = 0
    samples_out: Count = 0
    documents: Count = 0
    tokens: Count = 0


class Resharding(Record, kw_only=True):
    """How `reshard` made a dataset."""

    job: str  # a hash of the inputs and options
    seed: int
    source_format: str
    csv_options: dict[str, str] = {}
    key_column: str = ""
    order_column: str = ""
    key_digest: str = ""
    only_keys: bool = False
    renamed_keys: Count = 0
    skipped: list[Skipped] = []
    read_as: str = ""
    embed: list[str] = []
    keep: list[str] = []  # The origins have those that the shards lack.
    split: str = ""  # its name, if the source had several
    classes_given: bool = False  # by --classes or by the other splits
    steps: list[OperationRecord] = []


class Meaning(Record, kw_only=True):
    """What decides whether datasets may be put together, and how one may be split. Unknown fields are empty."""

    tokenizer: str = ""
    tokenizer_hash: str = ""
    vocabulary: str = ""
    pack: Count = 0
    split: str = ""
    split_depth: Count = 0  # how often its samples have been through --split
    key_column: str = ""


def vocabulary_hash(tokens: Iterable[tuple[str, int]]) -> str:
    return checksum(json.dumps(sorted(tokens)).encode())


class Index(Document, kw_only=True):
    KIND: ClassVar[str] = "index"
    VERSION: ClassVar[int] = 3

    samples: Count
    fields: dict[str, Field] = {}
    classes: list[str] = []
    labels: dict[str, dict[str, Count]] = {}  # for columns of classes, the samples that have each value
    accepted: list[str] = []  # the codes of the doubts that were accepted
    inherited: Meaning | None = None  # from the datasets that it was made of
    resharding: Resharding | None = None
    dataset: Dataset
    scans: dict[str, bytes] = {}  # what was found in each version of a file, so that saving again need not read it

    def described(self) -> Dataset:
        """Its dataset, as a manifest holds it."""
        made = self.resharding
        alignment = fingerprint([made.key_digest, made.seed]) if made and made.key_digest else ""
        return msgspec.structs.replace(self.dataset, alignment=alignment, classes=self.classes if made else None)

    def has_shards_of(self, dataset: Dataset) -> bool:
        return [shard.hash for shard in self.dataset.shards] == [shard.hash for shard in dataset.shards]

    def check(self) -> None:
        self.dataset.check()
        if self.samples != self.dataset.rows:
            raise ValueError("the shards do not add up to the samples")
