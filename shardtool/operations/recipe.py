"""The operations of one command, from its options, and what the index says of them."""

import contextlib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from shardtool.core import arrays, limits
from shardtool.core.arguments import whole_number
from shardtool.core.errors import UsageError
from shardtool.core.samples import FILE, INPUT_IDS, ROW, TOKENS, Sample
from shardtool.documents.index import Index, OperationRecord
from shardtool.formats.base import Findings, batched
from shardtool.formats.records import rough_size
from shardtool.operations.fast_encoding import HELD_BYTES, IdsDiffer
from shardtool.operations.keeping import Keep, names_in, values_of
from shardtool.operations.log import Log, Row
from shardtool.operations.mapping import Map
from shardtool.operations.packing import TOKEN_COLUMNS, Pack
from shardtool.operations.ranking import Ranker
from shardtool.operations.splitting import Splitter, whole_fractions
from shardtool.operations.tokenizer import Tokenizer
from shardtool.operations.tokenizing import Tokenize
from shardtool.sources.meaning import recorded_key, split_depth
from shardtool.sources.samples import ANNOTATIONS, ORIGINS, Samples

Operation = Map | Tokenize | Pack  # those that rewrite samples. Each result depends on its own sample alone.
_Result = tuple[int, int, Sample]  # a row of the source, the number of a sample that came from it, and that sample
_ROWS_TRIED = 256  # of a batch, to learn which names --map gives


@dataclass(frozen=True)
class Recipe:
    """The operations, in the order in which they run. A map comes first since it may make samples equal, or the key."""

    map: Map | None
    splitter: Splitter | None
    tokenize: Tokenize | None
    pack: Pack | None
    ranker: Ranker | None
    keep: Keep | None

    @property
    def operations(self) -> list[Operation]:
        return [each for each in (self.map, self.tokenize, self.pack) if each]

    @property
    def tries_gigatoken(self) -> bool:
        return bool(self.tokenize and not self.tokenize.tokenizer.obstacle)

    @property
    def held_bytes(self) -> int:
        """What each worker needs beyond the usual."""
        return HELD_BYTES if self.tries_gigatoken else 0

    def without_gigatoken(self, difference: IdsDiffer) -> "Recipe":
        assert self.tokenize
        tokenizer = replace(self.tokenize.tokenizer, obstacle=f"{difference.reason}, so all was done again")
        return replace(self, tokenize=replace(self.tokenize, tokenizer=tokenizer))

    def share(self, split: str) -> Fraction:
        return self.splitter.fractions[split] if self.splitter else Fraction(1)

    def running(self) -> contextlib.AbstractContextManager[None]:
        return self.map.importable() if self.map else contextlib.nullcontext()

    def identity(self, split: str) -> list[object]:
        """It differs whenever the results might. It is empty if there is nothing to do."""
        parts: list[object] = [(each.name, each.identity) for each in self.operations]
        if self.splitter:
            fractions = sorted(self.splitter.text.split(","))  # The order in which they were given changes nothing.
            parts.append(("split", split, fractions, self.splitter.settings | {"fractions": ""}))
        if self.ranker:
            parts.append(("rank", self.ranker.column, self.ranker.alpha))
        return parts + ([("keep", sorted(self.keep.names))] if self.keep else [])

    def apply(
        self, samples: Samples, shared: Log, own: Mapping[str, Log], in_columns: bool = False
    ) -> Iterator[tuple[str, Samples]]:
        """The results for each split in `own`, in batches of bounded size however many one sample gives.

        They are dicts, unless they may be `in_columns` and that is faster. Both forms must give the same shards.
        """
        rest = self.operations[1:] if self.map and self.splitter else self.operations
        for split, part in self._divided(samples, shared):
            if split not in own:
                continue
            own[split].counts["split out"] += len(part)
            if not self.operations:
                yield split, self._with_kept(part, part, list(self._rows(part, part.records()))) if self.keep else part
                continue
            is_table = isinstance(part.data, pa.RecordBatch) and part.kind == "table" and not part.side(ANNOTATIONS)
            as_arrays = () if self.map or self.tokenize else TOKEN_COLUMNS
            data = part.data if is_table else part.records(as_arrays)
            if in_columns and (made := self._tokenized_in_columns(part, data, own[split])):
                yield split, made
                continue
            records = part.records(as_arrays) if is_table else data
            for group in batched(self._through(rest, part, records, own[split]), _size):
                yield split, self._rewritten(samples, group, is_final=not self.pack)

    def _tokenized_in_columns(self, samples: Samples, data: pa.RecordBatch | list[Sample], log: Log) -> Samples | None:
        """The results for plain texts, with no object for each. None if the samples or the options need dicts."""
        if self.map or self.ranker or samples.are_packs or not self.tokenize:
            return None
        if (texts := self.tokenize.plain_texts(data)) is None:
            return None
        encoded = functools.partial(self.tokenize.of_plain_texts, texts, samples.rows, log.about(samples))
        if not self.pack:
            others = None if isinstance(data, list) else data.select(self.tokenize.others(data.schema.names))
            if others is None or self.keep or not all(map(_is_plain, others.columns)):
                return None
            columns = arrays.columns_of(others) | {INPUT_IDS: encoded().as_arrow()}
            return samples.rewritten(samples.rows, np.zeros_like(samples.rows), arrays.record_batch(columns))
        places, parts, pieces = self.pack.cut(encoded(), log)
        made = samples.rewritten(samples.rows[places], parts, arrays.record_batch({INPUT_IDS: pieces}))
        if not self.keep:
            return made
        rows = list(self._rows(samples, data if isinstance(data, list) else samples.records()))
        return self._with_kept(samples, made, [rows[place] for place in places.tolist()], is_final=False)

    def _divided(self, samples: Samples, shared: Log) -> Iterator[tuple[str, Samples]]:
        splitter = self.splitter
        if not (splitter and self.map):
            shared.counts["split in"] += len(samples)
            yield from splitter.divide(samples) if splitter else [("", samples)]
            return
        records, column = samples.records(), splitter.key_column or ""
        # The keys are taken first, since the function may change the dict that it is given.
        source_keys = {row: each.get(column) for row, each in zip(samples.rows.tolist(), records, strict=True)}
        mapped = self._through([self.map], samples, records, shared)
        by_row = (list(own) for _, own in itertools.groupby(mapped, lambda each: each[0]))
        for group in batched(by_row, lambda own: sum(map(_size, own))):
            results = self._rewritten(samples, itertools.chain.from_iterable(group), is_final=False)
            shared.counts["split in"] += len(results)
            yield from splitter.divide(results, splitter.hashes_of_results(results, source_keys))

    def _rows(self, samples: Samples, records: list[Sample]) -> Iterator[Row]:
        rows = zip(samples.rows.tolist(), records, strict=True)
        return self.keep.of_source(samples, rows) if self.keep else rows

    def _through(
        self, operations: Sequence[Operation], samples: Samples, records: list[Sample], log: Log
    ) -> Iterator[_Result]:
        """Take the records through the operations, and number the results that come from one row of the source."""
        rows, log = self._rows(samples, records), log.about(samples)
        for each in operations:
            rows = _counted(each.apply(_counted(rows, log, f"{each.name} in"), log), log, f"{each.name} out")
            rows = self.keep.of_results(rows) if self.keep and each is self.map else rows
        previous, part = -1, 0
        for number, sample in rows:
            previous, part = number, part + 1 if number == previous else 0
            yield number, part, sample

    def _rewritten(self, samples: Samples, results: Iterable[_Result], is_final: bool) -> Samples:
        rows, parts, records = zip(*results, strict=True)
        made = samples.rewritten(np.array(rows), np.array(parts), list(records))
        return self._with_kept(samples, made, list(zip(rows, records, strict=True)), is_final) if self.keep else made

    def _with_kept(self, source: Samples, made: Samples, rows: Sequence[Row], is_final: bool = True) -> Samples:
        assert self.keep
        if not source.are_packs:
            return made.beside_with(ORIGINS, self.keep.columns(source, rows, is_final))
        for name in sorted(set(self.keep.names) - source.side(ORIGINS).keys()):
            raise UsageError(f"{source.file} is packed already, so its documents have no {name!r} to keep.")
        return made

    def unknown_names(self, samples: Samples) -> tuple[set[str], list[str]]:
        """The names of --keep that none of these samples has, before or after --map, and some that they have."""
        assert self.keep
        unknown, known = set(self.keep.names), dict.fromkeys(samples.side(ORIGINS).keys() - {FILE, ROW, TOKENS})
        for operations in [[], [self.map]] if self.map else [[]]:
            part = samples[:_ROWS_TRIED] if operations else samples
            for number, _, sample in self._through(operations, part, part.records(), Log(Findings(tolerant=True))):
                unknown -= values_of(number).keys()
                if not unknown:
                    return unknown, []
                known |= dict.fromkeys(names_in(sample))
        return unknown, list(known)

    def records(self, counts: Counter[str], split: str, samples: int) -> list[OperationRecord]:
        """What the index says of the operations, for a dataset that has come to that many samples."""
        records = [_record(each.name, each.settings, counts) for each in self.operations]
        if self.splitter:
            records.insert(1 if self.map else 0, _record("split", {"name": split} | self.splitter.settings, counts))
        if self.pack:
            records[-1].samples_out = samples
        if ranker := self.ranker:
            settings = {"column": ranker.column} | ({"dirichlet": repr(ranker.alpha)} if ranker.alpha else {})
            records.append(OperationRecord(name="rank", settings=settings, samples_in=samples, samples_out=samples))
        return records


def _record(name: str, settings: dict[str, str], counts: Counter[str]) -> OperationRecord:
    taken, given, documents, tokens = (counts[f"{name} {what}"] for what in ("in", "out", "documents", "tokens"))
    return OperationRecord(
        name=name, settings=settings, samples_in=taken, samples_out=given, documents=documents, tokens=tokens
    )


def _counted(rows: Iterator[Row], log: Log, name: str) -> Iterator[Row]:
    count = 0
    for row in rows:
        count += 1
        yield row
    log.counts[name] += count


def _is_plain(column: pa.Array) -> bool:
    """Whether it would come back from Python's values just as it is."""
    if not arrays.is_byteslike(column.type):
        return arrays.is_number(column.type) and not pa.types.is_float16(column.type)
    with contextlib.suppress(pa.ArrowInvalid):
        column.validate(full=True)
        return True
    return False


def _size(result: _Result) -> int:
    return rough_size(result[2])


@dataclass(frozen=True)
class Request:
    """The arguments of `reshard` that concern operations, as the user gave them."""

    map: str | Callable[..., Any] | None
    split: str | Mapping[str, float] | None
    split_by: str | None
    tokenizer: Any
    text_column: str | Sequence[str]
    pack: int | None
    rank_by: str | None
    dirichlet: float | None
    keep: str | Sequence[str] | None

    def __post_init__(self) -> None:
        for flag, column in ("--split-by", self.split_by), ("--rank-by", self.rank_by):
            if column is not None and not (isinstance(column, str) and column):
                raise UsageError(f"{flag} takes the name of one column, not {column!r}.")
        if self.text_column != "text" and self.tokenizer is None:
            raise UsageError("--text-column needs --tokenizer.")
        if self.split_by and self.split is None:
            raise UsageError("--split-by needs --split, to give the fractions.")
        if self.dirichlet is not None and not self.rank_by:
            raise UsageError("--dirichlet needs --rank-by, to name the labels.")

    def recipe(self, world_size: int, seed: int, key_column: str | None, sources: Sequence[Index]) -> Recipe:
        """The function and the tokenizer may be slow to load, so the other arguments are checked first."""
        fractions = None if self.split is None else whole_fractions(self.split)
        length = None if self.pack is None else whole_number("--pack", self.pack, most=limits.PACK_TOKENS)
        ranker = Ranker(self.rank_by, _parse_alpha(self.dirichlet), world_size, seed) if self.rank_by else None
        keep = Keep.of(self.keep) if self.keep not in (None, [], ()) else None
        mapper = None if self.map is None else Map(self.map)
        tokenize = None if self.tokenizer is None else Tokenize(Tokenizer.load(self.tokenizer), self.text_column)
        pack = Pack(length, 0, self.rank_by) if length else None
        if pack and tokenize:
            pack = replace(pack, padding_id=tokenize.tokenizer.padding_id, largest_id=tokenize.tokenizer.largest_id)
        splitter = None
        if fractions:
            text_columns = tokenize.columns if tokenize else (INPUT_IDS,) if pack else ()
            column = self.split_by or key_column or recorded_key(sources)
            splitter = Splitter(fractions, seed, column, text_columns, split_depth(sources))
        return Recipe(mapper, splitter, tokenize, pack, ranker, keep)


def _parse_alpha(given: Any) -> float | None:
    if given is None:
        return None
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(given) < math.inf and not isinstance(given, bool):
            return float(given)
    raise UsageError(f"--dirichlet takes a number above 0, such as 0.5, not {given!r}.")
