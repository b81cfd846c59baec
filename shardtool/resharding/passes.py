"""From scattered samples to a published dataset."""

import itertools
from collections import Counter
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa

from shardtool.core.errors import BadInput
from shardtool.core.progress import Meter
from shardtool.documents.dataset import Dataset
from shardtool.documents.index import Index, Resharding
from shardtool.documents.manifest import Manifest
from shardtool.formats import KINDS
from shardtool.formats.base import Findings, ShardSchema
from shardtool.formats.tables import schemas
from shardtool.formats.tables.casting import Categories
from shardtool.partitioning.cuts import balanced_cuts, even_cuts
from shardtool.partitioning.dealing import deal, planned_nodes
from shardtool.resharding import census, ordering
from shardtool.resharding.buckets import Sorter, split_until_small
from shardtool.resharding.claim import Claim, Written
from shardtool.resharding.destination import Destination
from shardtool.resharding.gather import Gathering, gather, shard_paths
from shardtool.resharding.inputs import FileInput, Input, Intake, Setting, check_writable
from shardtool.resharding.key_file import KeyFile
from shardtool.resharding.options import Options
from shardtool.resharding.publication import Publication
from shardtool.resharding.scatter import unpack_array
from shardtool.resharding.spill import Bucket, into_buckets
from shardtool.sources.indexing import fields_of, schema_text
from shardtool.sources.keys import key_digest
from shardtool.sources.survey import field_problems, refuse_wrapped_table


@dataclass
class Outcome:
    index: Index
    findings: Findings
    rounds: int = 0
    reused_shards: int = 0


def manifest_of(index: Index, options: Options) -> Manifest:
    partitions = deal([index.dataset], options.topology.world_size, options.seed)
    nodes = planned_nodes(options.topology)
    return Manifest(order="feistel-1", seed=options.seed, nodes=nodes, partitions=partitions, datasets=[index.dataset])


class Passes:
    def __init__(self, source: Input, intake: Intake, setting: Setting, key_file: KeyFile | None) -> None:
        self._source = source
        self._intake = intake
        self._setting = setting
        self._options = setting.options
        self._key_file = key_file
        self._findings = Findings()
        self._findings.add(intake.findings)
        self._rows: Counter[int] = Counter()
        self._categories = Categories()
        for part in intake.parts:
            self._findings.add(part.findings)
            self._rows.update(part.rows)
            for path, packed in part.categories.items():
                self._categories.note(path, unpack_array(packed))
        self._bytes = sum(part.size for part in intake.parts)

    def write(self, destination: Destination, claim: Claim, job: str) -> Outcome:
        setting, source = self._setting, self._source
        if isinstance(source, FileInput):
            refuse_wrapped_table(source.source, self._findings)
            self._findings.problems += field_problems(source.source, self._findings)
        sorter = Sorter(setting.spill, self._spill_schema(), self._intake.budget)
        pieces = [piece for part in self._intake.parts for piece in part.pieces]
        buckets = into_buckets(pieces) if self._options.shuffle else [[piece] for piece in pieces]
        buckets, rounds = split_until_small(sorter, buckets, setting.engine, setting.progress)
        cuts = self._cuts(sorter, buckets)
        schema = self._shard_schema(sorter.schema)

        paths = shard_paths(len(cuts) - 1, source.format)
        shards = list(zip(paths, np.diff(cuts).tolist(), strict=True))
        publication = Publication(claim, shards, destination.repairable(job))
        done = dict(publication.finished)
        todo = [number for number, path in enumerate(paths) if path not in done]
        reused = len(done)
        categories = {path: values for path, values in self._categories.values.items() if values is not None}
        giant_columns = frozenset(name for part in self._intake.parts for name in part.giant_columns)
        shard = ShardSchema(schema, categories, giant_columns)
        gathering = Gathering(
            sorter, publication.writing, source.format, shard, bool(self._options.group_by), source.entries
        )
        meter = Meter(setting.progress, "Writing", self._bytes)
        meter.advance(self._bytes * reused // len(paths))
        done |= {each.shard.path: each for each in gather(gathering, buckets, cuts, todo, setting.engine, meter)}
        meter.finish()

        written = [done[path] for path in paths]
        index = publication.completed(self._index(written, schema, job))
        publication.publish(written, index, manifest_of(index, self._options))
        return Outcome(index, self._findings, rounds, reused)

    def _spill_schema(self) -> pa.Schema:
        found = [
            schemas.decode_schema(text) for text in dict.fromkeys(part.schema for part in self._intake.parts) if text
        ]
        if not found:
            if self._key_file and any(part.rows_read for part in self._intake.parts):
                raise self._key_file.missing(np.empty(0, np.int64), self._options.align_by or "")
            skipped = self._findings.skipped
            reason = f" once the bad ones are left out ({skipped[0].file}: {skipped[0].reason})" if skipped else ""
            raise BadInput(f"{self._source.name} has no samples{reason}. Check the source.")
        while len(found) > 1:
            found[:2] = [schemas.merge(*found[:2])]
        return found[0]

    def _shard_schema(self, spilled: pa.Schema) -> pa.Schema | None:
        if KINDS[self._source.format] != "table":
            return None
        declared = self._intake.schema
        schema = self._categories.fitted(
            pa.schema(map(spilled.field, ordering.payload(spilled))) if declared is None else declared
        )
        check_writable(self._source.format, schema)
        return schema

    def _cuts(self, sorter: Sorter, buckets: list[Bucket]) -> list[int]:
        options, engine, progress, source = self._options, self._setting.engine, self._setting.progress, self._source
        rows = self._rows.total()
        size = self._bytes
        if source.source_format == source.format == "parquet":  # it will compress about as well as it did
            size = source.bytes * rows // sum(part.rows_read for part in self._intake.parts)
        if options.align_by:
            census.refuse_repeated_keys(sorter, buckets, source.names, engine, progress)
            if self._key_file and rows < len(self._key_file.keys):
                raise self._key_file.missing(
                    census.found_keys(sorter, buckets, self._key_file.keys, engine), options.align_by
                )
        if not options.group_by:
            return even_cuts(rows, options.shard_count(size, rows, source.name))
        boundaries = census.group_boundaries(sorter, buckets, engine, progress)
        world = options.topology.world_size
        per_rank = options.shard_count(size, len(boundaries) - 1, source.name) // world
        # Partitions are balanced first, because their differences are what costs padding.
        ranks = balanced_cuts(boundaries, [1] * world, least=per_rank)
        cuts = [0]
        for first, last in itertools.pairwise(ranks):
            own = boundaries[first : last + 1]
            cuts += own[balanced_cuts(own, [1] * per_rank)[1:]].tolist()
        return cuts

    def _index(self, written: list[Written], schema: pa.Schema | None, job: str) -> Index:
        options, source, rows = self._options, self._source, self._rows.total()
        measured = Findings()
        for each in written:
            measured.add(Findings(fields=each.fields))
        if schema is None and KINDS.get(source.source_format) == KINDS[source.format] and not options.only_keys:
            measured = self._findings
        dataset = Dataset(
            root=".",
            format=source.format,  # type: ignore[arg-type]
            arrangement=options.arrangement,
            schema=schema_text(schema),
            sequences=[] if options.shuffle else self._sequences(),
            shards=[each.shard for each in written],
        )
        resharding = Resharding(
            job=job,
            seed=options.seed,
            source_format=source.source_format,
            csv_options=options.csv_options if source.source_format in ("csv", "lines", "embedded") else {},
            key_column=options.key_column or "",
            order_column=options.order_by or "",
            key_digest=key_digest(s for part in self._intake.parts for s in part.key_sums) if options.align_by else "",
            only_keys=bool(options.only_keys),
            renamed_keys=sum(each.renamed_keys for each in written),
            skipped=[
                msgspec.structs.replace(each, file=each.file.encode(errors="backslashreplace").decode())
                for each in self._findings.skipped
            ],
            read_as=options.read_as or "",
            embed=list(options.embed),
            split=source.split,
            classes_given=options.classes is not None,
        )
        return Index(
            samples=rows,
            fields=fields_of(measured, schema, rows),
            classes=source.classes,
            resharding=resharding,
            dataset=dataset,
        )

    def _sequences(self) -> list[int]:
        """The runs of rows that a window may not cross: the source files, or those of an earlier reshard."""
        indexes = self._source.source.listing.indexes if isinstance(self._source, FileInput) else []
        if len(indexes) == 1 and sum(indexes[0][0].dataset.sequences) == self._rows.total():
            return indexes[0][0].dataset.sequences
        if any(index.dataset.arrangement not in ("source", "sequential") for index, _ in indexes):
            return []  # shuffled before, so neighbours are unrelated
        if self._source.source_format == "embedded":  # The bundles of one table are one run.
            tables = itertools.groupby(sorted(self._rows), self._source.names.__getitem__)
            return [sum(self._rows[number] for number in numbers) for _, numbers in tables]
        return [self._rows[number] for number in sorted(self._rows)]
