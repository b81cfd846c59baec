"""Taking the annotators of one command from their jobs to the index, and cleaning up after them."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from shardtool.annotating.annotator import Annotator, Pairs
from shardtool.annotating.mapping import Mapper
from shardtool.annotating.publishing import TURNS, publish
from shardtool.annotating.spill import PLACE, Dealt, Spill, common_schema
from shardtool.annotating.target import WORK, Target
from shardtool.annotating.work import RECEIPT, Receipts, Work
from shardtool.annotating.writing import JOB_DIGITS, written
from shardtool.core import urls
from shardtool.core.doubts import Accepted
from shardtool.core.errors import BadInput, Error, UsageError
from shardtool.core.progress import ProgressCallback
from shardtool.documents.codec import fingerprint
from shardtool.documents.dataset import Annotation
from shardtool.engines import Engine
from shardtool.engines.budget import Budget
from shardtool.formats.tables.schemas import decode_schema


class _Undecided(BadInput):
    """Only the user knows whether the work of an earlier run may be kept."""


@dataclass
class Run:
    target: Target  # with the annotations so far
    accept: Accepted
    columns: Pairs
    engine: Engine
    budget: Budget
    progress: ProgressCallback | None
    annotations: list[Annotation] = dataclasses.field(default_factory=list)
    dealt: list[Dealt] = dataclasses.field(default_factory=list)  # by the jobs that had not been done before
    _jobs: list[str] = dataclasses.field(default_factory=list)
    _damaged: list[Annotation] = dataclasses.field(default_factory=list)

    def add(self, annotators: Sequence[Annotator]) -> None:
        """The index gets the columns of all the annotators, or of none."""
        try:
            for each in annotators:
                self.annotations.append(self._annotation_of(each))
                self.target = self.target.with_annotation(self.annotations[-1])
            if self.dealt:
                publish(self.target, self.annotations, self._damaged, self._jobs[0])
        except _Undecided:
            raise
        except (BadInput, UsageError):  # No rerun could succeed with this work.
            with contextlib.suppress(Error, OSError):
                self._clean_up()
            raise
        self._clean_up()

    def _annotation_of(self, annotator: Annotator) -> Annotation:
        shards = [(shard.hash, shard.rows) for shard in self.target.dataset.shards]
        job = fingerprint([shards, annotator.identity(self.target), "missing" in self.accept])
        self._jobs.append(job)
        storage, overwrite, folder = self.target.storage, self.target.overwrite, self.target.folder(WORK, job)
        # No hash sees all that a function reads, so its earlier results may be stale.
        is_trusted = not isinstance(annotator, Mapper) or "same-map" in self.accept
        if not is_trusted and Receipts(storage, folder).earlier:
            if not overwrite:
                raise _Undecided(
                    f"{folder} holds the results of an earlier run of this --map, but the function, or something that "
                    "it reads, may have changed since. Pass --overwrite to start afresh, or --accept same-map to keep "
                    "them."
                )
            self._remove_work(job)
        if (is_trusted or overwrite) and (done := _made_by(job, self.target)):
            if not self.target.is_intact(done):
                self._damaged.append(done)
                self.target = self.target.without([done])
            elif not overwrite:
                return done
        self.target.check_free([new for new, _ in self.columns])
        spill = Spill(storage, folder, self.budget.run_bytes)
        work = Work(spill, Receipts(storage, folder), self.engine, self.budget, self.progress)
        self.dealt.append(dealt := annotator.rows(self.target, work))
        return written(self.target, work, job, dealt.pieces, self._schema_of(dealt))

    def _schema_of(self, dealt: Dealt) -> pa.Schema:
        found = common_schema((name, decode_schema(schema)) for schema, name in dealt.schemas.items())
        schema = pa.schema([field for field in found if field.name != PLACE])
        for new, old in self.columns:
            if new not in schema.names:
                raise BadInput(
                    f"No sample got a value for {old!r}. --columns takes whole columns, such as: "
                    f"{', '.join(dealt.offered):.500}."
                )
        if not schema.names:
            raise BadInput(
                "No sample got a value, so there is no column to add.",
                "To mark the samples that a table of keys alone lists, pass --columns NAME=KEY.",
            )
        return schema

    def _remove_work(self, job: str) -> None:
        """The receipts go first, so that a rerun finds none whose files are gone."""
        storage, folder = self.target.storage, self.target.folder(WORK, job)
        files = [entry.url for entry in storage.walk(folder)]
        storage.remove([url for url in files if url.endswith(RECEIPT)])
        storage.remove([*(url for url in files if not url.endswith(RECEIPT)), self.target.folder(WORK, TURNS, job)])
        storage.abort_uploads(folder, bool)
        storage.tidy(folder)

    def _clean_up(self) -> None:
        for job in self._jobs:
            self._remove_work(job)


def _made_by(job: str, target: Target) -> Annotation | None:
    """The annotation of that job, if all its columns are still in use."""
    for each in target.dataset.annotations:
        is_whole = each.columns == decode_schema(each.schema).names
        if is_whole and urls.name("/" + each.folder).startswith(job[:JOB_DIGITS]):
            return each
    return None
