"""From one output's scattered samples to its shards and its index."""

import itertools
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.core.samples import KEY, printable
from shardtool.documents.dataset import Dataset
from shardtool.documents.index import Index, Resharding, Skipped
from shardtool.formats import KINDS
from shardtool.formats.annotations import annotation_of
from shardtool.formats.base import Findings, ShardSchema
from shardtool.formats.labels import LABEL, complete
from shardtool.formats.tables import schemas
from shardtool.formats.tables.labels import label_columns
from shardtool.operations.log import tokenized_in
from shardtool.operations.mapping import RELABELLED
from shardtool.partitioning.cuts import even_cuts
from shardtool.resharding import census, cutting, ordering
from shardtool.resharding.buckets import Sorter, respill_until_small
from shardtool.resharding.destination import Destination
from shardtool.resharding.gather import GatherJob, gather
from shardtool.resharding.inputs import Input
from shardtool.resharding.options import Options
from shardtool.resharding.origins import side_schemas
from shardtool.resharding.packs import pack_documents
from shardtool.resharding.publication import ORIGINS_FOLDER, Claim, Publication, WrittenShard
from shardtool.resharding.results import Resharded, manifest_of, result_of
from shardtool.resharding.scatter import Scattered, ScatterJob, ScatterResult, categories_of, check_writable
from shardtool.resharding.spill import Spill, into_buckets, merged
from shardtool.resharding.work import Work
from shardtool.sources.indexing import fields_of
from shardtool.sources.keys import key_digest
from shardtool.sources.meaning import inherited_from
from shardtool.sources.scans import schema_text
from shardtool.sources.source import accepted_among


class EmptySplit(BadInput):
    """No sample has fallen into one of the fractions of --split."""


@dataclass(frozen=True)
class Output:
    """One dataset. With --split, one reading of the source feeds several."""

    source: Input
    options: Options
    split: str  # empty without --split
    destination: Destination
    job: str

    @property
    def name(self) -> str:
        """The name of its folder within DST, if there are splits of either kind."""
        return self.split or self.source.split

    @property
    def spill(self) -> Spill:
        return Spill(self.destination.storage, self.destination.spill_folder(self.job))

    def finished_as(self, index: Index, ignored: Mapping[str, int]) -> Resharded:
        """The result if an earlier run has written all of it."""
        manifest = manifest_of(index, self.options, self.destination.manifest())
        return result_of(index, manifest, self.destination.root, ignored)


class DatasetBuilder:
    """`prepare` makes every refusal that the samples can cause. Only then do `write` and `publish` touch DST."""

    def __init__(self, output: Output, claim: Claim, scattered: Scattered, work: Work) -> None:
        self.output, self._source, self._options = output, output.source, output.options
        self._claim = claim
        self._format, self._opened = scattered.format, scattered.opened
        self._parts = parts = scattered.results[output.split]
        self._work = work
        self._name = f"The split {output.split} of {output.source.name}" if output.split else output.source.name
        self.rows_read = sum(part.rows_read for part in parts)
        self._categories = categories_of(parts)
        self._findings = Findings()
        self._findings.add(self._opened.findings)
        self._counts = Counter[str]()
        for part in parts:
            self._findings.add(part.findings)
            self._counts.update(part.counts)
        self._paths = arrays.from_texts(list(self._source.paths))
        self._rounds = 0
        self._rank_shards: list[int] = []
        self.units = 0  # the samples, or the groups, that `prepare` has found

    @property
    def _rows(self) -> int:
        return sum(count for part in self._parts for count in part.rows.values())

    @property
    def _bytes(self) -> int:
        return sum(part.size for part in self._parts)

    @property
    def _is_whole_source(self) -> bool:
        return not (self._options.only_keys or self._work.recipe.operations or self._work.recipe.splitter)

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
        self._beside = self._side_schemas()

    def _sort_into_buckets(self) -> None:
        self._sorter = Sorter(self.output.spill, self._spill_schema(), self._opened.budget)
        pieces = [piece for part in self._parts for piece in part.pieces]
        buckets = into_buckets(pieces) if self._options.shuffle else [[piece] for piece in pieces]
        self._buckets, rounds = respill_until_small(self._sorter, buckets, self._work)
        self._rounds += rounds

    def _packs(self) -> list[ScatterResult]:
        tokens = self._counts["pack tokens"]
        size = max(self._bytes, 4 * tokens)  # Ids take four bytes in a pack, but perhaps two in a document.
        job = ScatterJob(self._options, self.output.spill, KINDS[self._format], self._opened.budget, size)
        sections = self._rank_rows() if self._work.recipe.ranker else [self._rows]
        return pack_documents(self._sorter, self._buckets, sections, tokens, self._paths, job, self._work)

    def write(self) -> Publication:
        """Write the shards. They are still to be published."""
        counts = np.diff(self._cuts).tolist()
        digits = max(5, len(str(len(counts) - 1)))
        paths = [f"shards/shard-{number:0{digits}d}.{self._format}" for number in range(len(counts))]
        publication = Publication(self._claim, paths, counts, self.output.destination.repairable(self._claim.job))
        categories = {path: values for path, values in self._categories.values.items() if values is not None}
        giant_columns = frozenset(name for part in self._parts for name in part.giant_columns)
        schema = ShardSchema(self._schema, categories, giant_columns)
        is_grouped = bool(self._options.group_by)
        beside = {folder: each for folder, each in self._beside.items() if publication.has(folder)}
        sources = self._source.entries, self._paths
        # Taking tars apart is slow. So it is done only for named classes, if the source's counts will not do.
        are_tars_counted = self._format == "tar" and self._source.classes and not self._is_whole_source
        labels = label_columns(self._schema) if self._schema else [LABEL] if are_tars_counted else []
        job = GatherJob(self._sorter, publication.writing, self._format, schema, is_grouped, *sources, beside, labels)
        new = gather(job, self._buckets, paths, self._cuts, publication.finished, self._bytes, self._work)
        by_path = publication.finished | {each.shard.path: each for each in new}
        written = [by_path[path] for path in paths]
        self._completed = publication.complete(written, self._index(written, beside))
        self._dropped = self.output.destination.annotated_columns().difference(
            *(each.names for each in beside.values())
        )
        return publication

    def publish(self, publication: Publication) -> Resharded:
        destination = self.output.destination
        manifest = manifest_of(self._completed, self._options, destination.manifest() if publication.repairs else None)
        publication.publish(manifest)
        result = result_of(self._completed, manifest, destination.root, self._findings.ignored)
        result = replace(result, dropped_annotations=sorted(self._dropped), tokenized=tokenized_in(self._counts))
        warnings = list(self._work.resources.warnings)
        return replace(result, reused_shards=len(publication.finished), rounds=self._rounds, warnings=warnings)

    def _spill_schema(self) -> pa.Schema:
        schema, recipe = None, self._work.recipe
        for text in dict.fromkeys(part.schema for part in self._parts if part.schema):
            schema = merged(schema, schemas.decode_schema(text), self._name)
        if schema is None:
            raise self._no_samples()
        if recipe.operations and not recipe.pack and KINDS[self._format] == "table":
            return schemas.with_known_types(schema, self._opened.schema)
        return schema

    def _no_samples(self) -> BadInput:
        if self.rows_read and (missing := self._missing_keys()):
            return missing
        skipped, taken = self._findings.skipped, self._counts["split out"]
        if self.output.split and self.rows_read and not skipped:
            return EmptySplit(f"{self._name} has no samples.", "Give it a larger fraction.")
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
        expected = np.ones(len(key_file.keys), np.bool_)
        if splitter:
            expected = splitter.holds(self.output.split, splitter.hashes_of_keys(key_file.keys.hashes))
        if self._rows >= expected.sum():
            return None
        found = census.found_keys(self._sorter, self._buckets, key_file.keys, self._work) if self._rows else []
        return key_file.missing(np.concatenate([np.flatnonzero(~expected), *found]), self._options.align_by or "")

    def _shard_schema(self) -> pa.Schema | None:
        if KINDS[self._format] != "table":
            return None
        declared, spilled = self._opened.schema, self._sorter.schema
        schema = pa.schema(map(spilled.field, ordering.payload(spilled)))
        if declared is not None:
            schema = schemas.with_known_metadata(schema, declared) if self._work.recipe.operations else declared
        schema = self._categories.fitted(schema)
        check_writable(self._format, schema)
        return schema

    def _side_schemas(self) -> dict[str, pa.Schema]:
        own = {name for part in self._parts for name in part.own_fields}
        own.update(
            self._schema.names if self._schema else () if self._work.recipe.operations else self._findings.fields
        )
        own.update([KEY] if self._format == "tar" else [])
        filled = {name for part in self._parts for name in part.filled_beside}
        found = side_schemas(self._sorter.schema, own, filled, self._name)
        try:
            for schema in found.values():
                check_writable("parquet", schema)
        except BadInput as error:
            raise BadInput(error.fault, "Kept columns are always Parquet, so leave it out of --keep.") from None
        return found

    def _find_cuts(self) -> list[int]:
        options, work, source, size = self._options, self._work, self._source, self._bytes
        self.units = rows = self._rows
        if source.source_format == self._format == "parquet" and not work.recipe.operations:
            size = source.bytes * rows // self.rows_read  # It will compress about as well as it did.
        if options.align_by:
            census.refuse_repeated_keys(self._sorter, self._buckets, source.names, work)
            if missing := self._missing_keys():
                raise missing
        if options.group_by:
            boundaries = census.group_boundaries(self._sorter, self._buckets, work)
            self.units = len(boundaries) - 1
            shards = options.shard_count(size, self.units)
            return cutting.cuts_between_groups(boundaries, shards, min(shards, options.topology.world_size))
        shards = options.shard_count(size, rows)
        if work.recipe.ranker is None:
            return even_cuts(rows, shards)
        rank_rows = self._rank_rows()
        cutting.refuse_empty_ranks(rank_rows, work.recipe.ranker, self._name, bool(self.output.split))
        self._rank_shards = cutting.shards_by_rank(rank_rows, shards)
        return cutting.cuts_within_ranks(rank_rows, self._rank_shards)

    def _index(self, written: list[WrittenShard], beside: Mapping[str, pa.Schema]) -> Index:
        options, source, recipe, format_name = self._options, self._source, self._work.recipe, self._format
        measured = Findings()
        for each in written:
            measured.add(Findings(fields=each.fields, labels=json.loads(each.labels)))
        labels = measured.labels or (self._findings.labels if self._is_whole_source else {})
        if self._schema is None and KINDS.get(source.source_format) == KINDS[format_name] and self._is_whole_source:
            measured = self._findings
        sides = {
            folder: annotation_of(folder, schema, [each.beside[folder] for each in written])
            for folder, schema in beside.items()
        }
        dataset = Dataset(
            root=".",
            format=format_name,  # type: ignore[arg-type]
            arrangement="assigned" if recipe.ranker else options.arrangement,
            schema=schema_text(self._schema),
            # Neighbours in a split or among packs were no neighbours in the source.
            sequences=[] if options.shuffle or recipe.splitter or recipe.pack else self._sequences(),
            rank_shards=self._rank_shards,
            origins=sides.pop(ORIGINS_FOLDER, None),
            annotations=list(sides.values()),
            shards=[each.shard for each in written],
        )
        resharding = Resharding(
            job=self._claim.job,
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
            keep=list(recipe.keep.names) if recipe.keep else [],
            split=source.split,
            classes_given=options.classes is not None,
            steps=recipe.records(self._counts, self.output.split, self._rows),
        )
        return Index(
            samples=self._rows,
            fields=fields_of(measured, self._schema, self._rows),
            classes=[] if self._counts[RELABELLED] else list(source.classes),
            labels=complete(labels, self._rows),
            accepted=accepted_among(self._findings.problems),
            inherited=inherited_from(source.indexes, source.locations),
            resharding=resharding,
            dataset=dataset,
        )

    def _skipped(self) -> list[Skipped]:
        skipped = self._findings.skipped
        if self._work.recipe.operations:  # The order in which they were found then depends on the tasks.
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
