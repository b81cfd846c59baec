"""From one output's scattered samples to its published dataset."""

import itertools
from collections import Counter
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa

from shardtool.core.errors import BadInput
from shardtool.core.progress import Meter
from shardtool.core.samples import printable
from shardtool.documents.dataset import Dataset
from shardtool.documents.index import Index, Resharding, Skipped
from shardtool.documents.manifest import Manifest
from shardtool.formats import KINDS
from shardtool.formats.base import Findings, ShardSchema
from shardtool.formats.tables import schemas
from shardtool.formats.tables.casting import Categories
from shardtool.operations.mapping import RELABELLED
from shardtool.operations.recipe import Counts, add_counts
from shardtool.partitioning.cuts import even_cuts
from shardtool.partitioning.dealing import deal, planned_nodes
from shardtool.resharding import census, cutting, ordering
from shardtool.resharding.buckets import Sorter, split_until_small
from shardtool.resharding.claim import Claim, WrittenShard
from shardtool.resharding.gather import GatherJob, gather, shard_paths
from shardtool.resharding.inputs import Input
from shardtool.resharding.options import Options, TooFew
from shardtool.resharding.packs import pack_documents
from shardtool.resharding.publication import Publication
from shardtool.resharding.scatter import SpilledInput, check_writable
from shardtool.resharding.scatterer import ScatterJob, ScatterResult, unpack_array
from shardtool.resharding.spill import into_buckets
from shardtool.resharding.work import Output, Work
from shardtool.sources.indexing import fields_of, schema_text
from shardtool.sources.keys import key_digest
from shardtool.sources.meaning import inherited_from
from shardtool.sources.source import accepted_among


@dataclass
class Outcome:
    index: Index
    findings: Findings
    rounds: int = 0
    reused_shards: int = 0


def manifest_of(index: Index, options: Options) -> Manifest:
    partitions = deal([index.dataset], options.topology.world_size, options.seed)
    nodes = planned_nodes(options.topology)
    return Manifest(
        order="feistel-1", seed=options.seed, nodes=nodes, partitions=partitions, datasets=[index.described()]
    )


class DatasetBuilder:
    """`prepare` makes every refusal that the samples can cause. Only `write` touches the destination."""

    def __init__(self, source: Input, spilled: SpilledInput, work: Work, output: Output) -> None:
        self._source = source
        self._spilled = spilled
        self._work = work
        self._output = output
        self._options = work.options
        self._name = f"The split {output.split} of {source.name}" if output.split else source.name
        self._parts = spilled.parts[output.split]
        self.rows_read = sum(part.rows_read for part in self._parts)
        self._findings = Findings()
        self._findings.add(spilled.findings)
        self._categories = Categories()
        self._step_counts: Counts = {}
        for part in self._parts:
            self._findings.add(part.findings)
            add_counts(self._step_counts, part.step_counts)
            for path, packed in part.categories.items():
                self._categories.note(path, unpack_array(packed))
        self._rounds = 0
        self._rank_shards: list[int] = []
        self.units = 0  # the samples, or the groups, that `prepare` has found

    @property
    def _rows(self) -> int:
        return sum(count for part in self._parts for count in part.rows.values())

    @property
    def _bytes(self) -> int:
        return sum(part.size for part in self._parts)

    def _rank_rows(self) -> list[int]:
        counts = sum((Counter(part.rank_rows) for part in self._parts), Counter[int]())
        return [counts[rank] for rank in range(self._options.topology.world_size)]

    def prepare(self) -> None:
        if self._work.recipe.operations:  # The user's function may well have read the files that a column names.
            self._findings.path_columns = {}
        self._source.review(self._findings)
        self._sort_into_buckets()
        if self._work.recipe.pack:
            self._parts = self._packs()
            self._sort_into_buckets()
        self._cuts = self._find_cuts()
        self._schema = self._shard_schema()

    def _sort_into_buckets(self) -> None:
        self._sorter = Sorter(self._output.spill, self._spill_schema(), self._spilled.budget)
        pieces = [piece for part in self._parts for piece in part.pieces]
        buckets = into_buckets(pieces) if self._options.shuffle else [[piece] for piece in pieces]
        self._buckets, rounds = split_until_small(self._sorter, buckets, self._work.engine, self._work.progress)
        self._rounds += rounds

    def _packs(self) -> list[ScatterResult]:
        budget, target = self._spilled.budget, KINDS[self._spilled.format]
        fan_out = budget.fan_out(self._bytes) if self._options.shuffle else 1
        job = ScatterJob(self._options, None, self._output.spill, target, budget.run_bytes, fan_out)
        sections = self._rank_rows() if self._work.recipe.ranker else [self._rows]
        tokens = self._step_counts["pack"]["tokens"]
        return pack_documents(self._sorter, self._buckets, sections, tokens, job, self._work)

    def write(self, claim: Claim) -> tuple[Publication, Outcome]:
        """Write the shards. They are still to be published."""
        work, format_name, cuts = self._work, self._spilled.format, self._cuts
        paths = shard_paths(len(cuts) - 1, format_name)
        shards = list(zip(paths, np.diff(cuts).tolist(), strict=True))
        publication = Publication(claim, shards, self._output.destination.repairable(claim.job))
        done = dict(publication.finished)
        todo = [number for number, path in enumerate(paths) if path not in done]
        reused = len(done)
        categories = {path: values for path, values in self._categories.values.items() if values is not None}
        giant_columns = frozenset(name for part in self._parts for name in part.giant_columns)
        shard = ShardSchema(self._schema, categories, giant_columns)
        is_grouped = bool(self._options.group_by)
        gathering = GatherJob(self._sorter, publication.writing, format_name, shard, is_grouped, self._source.entries)
        meter = Meter(work.progress, "Writing", self._bytes)
        meter.advance(self._bytes * reused // len(paths))
        done |= {each.shard.path: each for each in gather(gathering, self._buckets, cuts, todo, work.engine, meter)}
        meter.finish()

        written = [done[path] for path in paths]
        index = publication.completed(self._index(written, claim.job))
        publication.complete(written, index, manifest_of(index, self._options))
        return publication, Outcome(index, self._findings, self._rounds, reused)

    def _spill_schema(self) -> pa.Schema:
        found = [schemas.decode_schema(text) for text in dict.fromkeys(part.schema for part in self._parts) if text]
        if not found:
            raise self._no_samples()
        try:
            while len(found) > 1:
                found[:2] = [schemas.merge(*found[:2])]
        except schemas.Conflict as error:
            raise BadInput(
                f"{self._name}: {error.column!r} has {error.first} and then {error.second}. Give it one type."
            ) from None
        if not self._work.recipe.operations or KINDS[self._spilled.format] != "table" or self._work.recipe.pack:
            return found[0]
        return schemas.with_known_types(found[0], self._spilled.schema)

    def _no_samples(self) -> BadInput:
        if self.rows_read and (missing := self._missing_keys()):
            return missing
        skipped, taken = self._findings.skipped, self._step_counts.get("split", {}).get("out", 0)
        if self._output.split and self.rows_read and not skipped:
            return TooFew(f"{self._name} has no samples.", "Give it a larger fraction.")
        reason = f" once the bad ones are left out ({skipped[0].file}: {skipped[0].reason})" if skipped else ""
        if taken and self._work.recipe.operations and not skipped:
            return BadInput(
                f"The operations leave nothing of the {taken:,} samples of {self._name}. Check what --map returns."
            )
        return BadInput(f"{self._name} has no samples{reason}. Check the source.")

    def _missing_keys(self) -> BadInput | None:
        key_file, splitter = self._work.key_file, self._work.recipe.splitter
        if key_file is None:
            return None
        everywhere = np.ones(len(key_file.keys), np.bool_)
        expected = splitter.holds(self._output.split, key_file.keys.hashes) if splitter else everywhere
        if self._rows >= expected.sum():
            return None
        found = np.flatnonzero(~expected)
        if self._rows:
            found = np.append(found, census.found_keys(self._sorter, self._buckets, key_file.keys, self._work.engine))
        return key_file.missing(found, self._options.align_by or "")

    def _shard_schema(self) -> pa.Schema | None:
        if KINDS[self._spilled.format] != "table":
            return None
        declared, spilled = self._spilled.schema, self._sorter.schema
        schema = pa.schema(map(spilled.field, ordering.payload(spilled)))
        if declared is not None:
            schema = schemas.with_known_metadata(schema, declared) if self._work.recipe.operations else declared
        schema = self._categories.fitted(schema)
        check_writable(self._spilled.format, schema)
        return schema

    def _find_cuts(self) -> list[int]:
        options, work, source, size = self._options, self._work, self._source, self._bytes
        self.units = rows = self._rows
        if source.source_format == self._spilled.format == "parquet" and not work.recipe.operations:
            size = source.bytes * rows // self.rows_read  # It will compress about as well as it did.
        if options.align_by:
            census.refuse_repeated_keys(self._sorter, self._buckets, source.names, work.engine, work.progress)
            if missing := self._missing_keys():
                raise missing
        if options.group_by:
            boundaries = census.group_boundaries(self._sorter, self._buckets, work.engine, work.progress)
            self.units = len(boundaries) - 1
            shards = options.shard_count(size, self.units, self._name)
            return cutting.cuts_between_groups(boundaries, shards, options.topology.world_size)
        shards = options.shard_count(size, rows, self._name)
        if work.recipe.ranker is None:
            return even_cuts(rows, shards)
        cutting.refuse_empty_ranks(rank_rows := self._rank_rows(), work.recipe.ranker, self._name)
        self._rank_shards = cutting.shards_by_rank(rank_rows, shards)
        return cutting.cuts_within_ranks(rank_rows, self._rank_shards)

    def _index(self, written: list[WrittenShard], job: str) -> Index:
        options, source, recipe, format_name = self._options, self._source, self._work.recipe, self._spilled.format
        measured = Findings()
        for each in written:
            measured.add(Findings(fields=each.fields))
        is_whole_source = not (options.only_keys or recipe.operations or recipe.splitter)
        if self._schema is None and KINDS.get(source.source_format) == KINDS[format_name] and is_whole_source:
            measured = self._findings
        dataset = Dataset(
            root=".",
            format=format_name,  # type: ignore[arg-type]
            arrangement="assigned" if recipe.ranker else options.arrangement,
            schema=schema_text(self._schema),
            # Neighbours in a split or among packs were no neighbours in the source.
            sequences=[] if options.shuffle or recipe.splitter or recipe.pack else self._sequences(),
            rank_shards=self._rank_shards,
            shards=[each.shard for each in written],
        )
        resharding = Resharding(
            job=job,
            seed=options.seed,
            source_format=source.source_format,
            csv_options=options.csv_options if source.source_format in ("csv", "lines", "embedded") else {},
            key_column=options.key_column or "",
            order_column=options.order_by or "",
            key_digest=key_digest(s for part in self._parts for s in part.key_sums) if options.align_by else "",
            only_keys=bool(options.only_keys),
            renamed_keys=sum(each.renamed_keys for each in written),
            skipped=self._skipped(),
            read_as=options.read_as or "",
            embed=list(options.embed),
            split=source.split,
            classes_given=options.classes is not None,
            steps=recipe.records(self._step_counts, self._output.split, self._rows),
        )
        return Index(
            samples=self._rows,
            fields=fields_of(measured, self._schema, self._rows),
            classes=[] if self._step_counts.get("map", {}).get(RELABELLED) else source.classes,
            accepted=accepted_among(self._findings.problems),
            inherited=inherited_from(source.indexes, source.locations),
            resharding=resharding,
            dataset=dataset,
        )

    def _skipped(self) -> list[Skipped]:
        """With operations, the order in which they are found depends on the tasks."""
        skipped = self._findings.skipped
        if self._work.recipe.operations:
            skipped = sorted(skipped, key=lambda each: (each.file, len(each.place.partition(" (")[0]), each.place))
        return [msgspec.structs.replace(each, file=printable(each.file)) for each in skipped]

    def _sequences(self) -> list[int]:
        """The runs of rows that a window may not cross: the source files, or those of an earlier reshard."""
        rows = sum((Counter(part.rows) for part in self._parts), Counter[int]())
        earlier = [index.dataset for index in self._source.indexes]
        if len(earlier) == 1 and earlier[0].sequences and self._work.recipe.operations:
            return []  # Their files are shards, and the operations may have moved the ends of their sequences.
        if len(earlier) == 1 and sum(earlier[0].sequences) == rows.total():
            return earlier[0].sequences
        if any(dataset.arrangement not in ("source", "sequential") for dataset in earlier):
            return []  # shuffled before, so neighbours are unrelated
        if self._source.source_format == "embedded":  # The bundles of one table are one run.
            tables = itertools.groupby(sorted(rows), self._source.names.__getitem__)
            return [sum(rows[number] for number in numbers) for _, numbers in tables]
        return [rows[number] for number in sorted(rows)]
