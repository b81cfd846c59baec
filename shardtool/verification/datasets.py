"""Checking a dataset's shards against its index, and its samples against its sources."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardtool.core import urls
from shardtool.core.errors import BadInput
from shardtool.core.progress import ProgressCallback
from shardtool.documents.dataset import Dataset, Shard
from shardtool.documents.groups import read_group_lengths
from shardtool.documents.index import Resharding
from shardtool.engines import Engine
from shardtool.formats import KINDS, unread
from shardtool.formats.base import Problem, ReadSettings
from shardtool.formats.tables import schemas
from shardtool.sources import keys
from shardtool.sources.listing import shard_entries, side_file_problems, side_files
from shardtool.sources.sniffing import shard_file
from shardtool.sources.source import Source, refuse_fatal
from shardtool.sources.stream import Stream, open_stream
from shardtool.storage import Storage
from shardtool.storage.backend import Missing
from shardtool.verification.digests import Digest, Digester, summed
from shardtool.verification.operations import of_own_split, operation_named, rewriting_operations


@dataclass(frozen=True)
class DatasetCheck:
    dataset: Dataset
    root: str
    made: Resharding
    source: Source | None  # to compare it with
    storage: Storage
    engine: Engine
    progress: ProgressCallback | None

    @property
    def _schema(self) -> pa.Schema | None:
        return schemas.decode_schema(self.dataset.schema) if KINDS[self.dataset.format] == "table" else None

    def _digester(self, stream: Stream, **choices: Any) -> Digester:
        hashes = self.source is not None and not rewriting_operations(self.made)
        return Digester(stream, hashes, self.source is not None and KINDS[self.source.format] != "tar", **choices)

    def of_shards(self) -> Digest:
        """The digest of the shards. Its faults say where they differ from the index."""
        dataset, problems = self.dataset, list[Problem]()
        entries = shard_entries(self.storage, dataset, self.root, problems)
        dropped = {urls.join(self.root, path) for path in dataset.dropped_tars}  # No node will fetch them.
        problems = [problem for problem in problems if problem.file not in dropped]
        is_raw, kind, files = dataset.arrangement == "source", KINDS[dataset.format], []
        key_column = self.made.key_column if self.made.only_keys else ""
        with_key = [each for each in dataset.annotations if key_column in each.columns]
        for number, (shard, entry) in enumerate(zip(dataset.shards, entries, strict=True)):
            if entry and entry.url not in dropped:
                file = shard_file(self.storage, dataset, shard, entry, checked=True)
                files.append(replace(file, annotations=side_files(with_key, self.root, number)))
        pack = operation_named(self.made, "pack")
        digester = self._digester(
            Stream(ReadSettings(self.storage, dataset.csv_options, self._schema), kind, kind, skip_bad=False),
            key_column=key_column,
            packed_length=int(pack.settings["length"]) if pack else 0,
        )
        digests = digester.digests(files, "Verifying", self.engine, self.progress)
        for file, digest in zip(files, digests, strict=True):
            if file.shard and not digest.faults:
                problems += self._count_problems(file.shard, file.name, digest.samples)
        total = summed(digests)
        total.faults += problems + ([] if is_raw else self._strays())
        total.faults += side_file_problems(self.storage, dataset, self.root, hashing=True)
        if pack and total.tokens != pack.tokens and not total.faults:
            counts = f"{total.tokens:,} tokens, but {pack.tokens:,} went in"
            total.faults.append(Problem(self.root, f"The packs of {self.root} hold {counts}."))
        return total

    def _count_problems(self, shard: Shard, name: str, rows: int) -> list[Problem]:
        if rows != shard.rows and shard.version:
            return [Problem(name, str(unread.miscounted(name, shard, rows)))]
        if rows != shard.rows:
            return [Problem(name, f"{name} has {rows:,} samples, but the index says {shard.rows:,}.")]
        try:
            if shard.groups_hash:
                read_group_lengths(self.storage, self.root, shard)
        except (BadInput, Missing) as error:
            return [Problem(name, str(error))]
        return []

    def _strays(self) -> list[Problem]:
        if urls.is_web(self.root):
            return []
        listed = {urls.join(self.root, shard.path) for shard in self.dataset.shards}
        strays = (entry.url for entry in self.storage.walk(urls.join(self.root, "shards")) if entry.url not in listed)
        return [
            Problem(name, f"{name} is not in the index, but other readers would take it for a shard. Remove it.")
            for name in strays
        ]

    def against(self, source: Source, own: Digest, csv_options: dict[str, str]) -> list[Problem]:
        refuse_fatal(source.findings.problems)
        made, name, choices = self.made, str(self.root), dict[str, Any]()
        if own.key_hashes:
            key_hashes = np.concatenate(own.key_hashes)
            if keys.key_digest([keys.sum_of(key_hashes)]) != made.key_digest:
                return [Problem(name, f"The keys of {name} are not those that its index records.")]
            choices |= {"key_column": made.key_column, "wanted": keys.KeySet(key_hashes)}
        # A map that came before the split took the whole source.
        if (split := operation_named(made, "split")) and made.steps[0].name != "map":
            choices["select"] = functools.partial(of_own_split, made, split)
        reading = ReadSettings(self.storage, self.dataset.csv_options | made.csv_options | csv_options)
        target = KINDS[source.format if rewriting_operations(made) else self.dataset.format]
        with open_stream(source, reading, target, bool(made.skipped), self.engine, self.progress) as (stream, _):
            digester = self._digester(stream, schema=self._schema and schemas.plain(self._schema), **choices)
            # Annotations are read only where they may have chosen the samples.
            files = [
                replace(each, origins=(), annotations=each.annotations if choices else ()) for each in source.files
            ]
            theirs = summed(digester.digests(files, "Reading the source", self.engine, self.progress))
        if not theirs.faults and (difference := self._difference(own, theirs)):
            return [Problem(name, difference)]
        return theirs.faults

    def _difference(self, own: Digest, theirs: Digest) -> str | None:
        name, skipped = self.root, len(self.made.skipped)
        if rewriting := rewriting_operations(self.made):
            taken = rewriting[0].samples_in
            counts = f"{taken:,} samples, but the source has {theirs.samples:,} for it"
            return None if taken == theirs.samples else f"{name} was made from {counts}."
        if theirs.skipped != skipped:
            return f"The source has {theirs.skipped:,} bad samples or files, but {name} lists {skipped:,} as skipped."
        if own.samples != theirs.samples:
            return f"{name} has {own.samples:,} samples, but the source has {theirs.samples:,}."
        if own.total != theirs.total:
            return f"{name} has as many samples as the source, but not the same ones: the digests differ."
        return None
