"""The operations of one command, from its options, and what the index says of them."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardtool.core import limits
from shardtool.core.arguments import whole_number
from shardtool.core.errors import UsageError
from shardtool.core.samples import INPUT_IDS, Sample
from shardtool.documents.index import Index, OperationRecord
from shardtool.formats.base import Findings, batched
from shardtool.formats.records import rough_size
from shardtool.operations.base import Log, Operation, Row
from shardtool.operations.functions import UserFunction
from shardtool.operations.mapping import Map
from shardtool.operations.packing import TOKEN_COLUMNS, Pack
from shardtool.operations.ranking import Ranker
from shardtool.operations.splitting import Splitter, whole_fractions
from shardtool.operations.tokenizer import Tokenizer
from shardtool.operations.tokenizing import Tokenize
from shardtool.sources.meaning import recorded_key, split_depth
from shardtool.sources.samples import Samples

Counts = dict[str, dict[str, int]]  # for each operation: "in", "out" and perhaps "documents" and "tokens"
_Result = tuple[int, int, Sample]  # a row of the source, the number of a sample that came from it, and that sample


class Tally(NamedTuple):
    """Where operations report."""

    counts: Counts
    findings: Findings


@dataclass(frozen=True)
class Recipe:
    splitter: Splitter | None = None
    operations: tuple[Operation, ...] = ()  # those that rewrite samples
    ranker: Ranker | None = None

    @classmethod
    def checked(
        cls,
        given: Mapping[str, Any],
        world_size: int,
        seed: int,
        key_column: str | None,
        shuffle: bool,
        sources: Sequence[Index],
    ) -> "Recipe":
        """`given` has the arguments of `reshard` that concern operations. The slow ones are loaded last."""
        _refuse_senseless(given, key_column, shuffle)
        fractions = None if given["split"] is None else whole_fractions(given["split"])
        length = None if given["pack"] is None else whole_number("--pack", given["pack"], most=limits.PACK_TOKENS)
        rank_by = given["rank_by"]
        ranker = Ranker(rank_by, _parse_alpha(given["dirichlet"]), world_size, seed) if rank_by else None
        operations: list[Operation] = [] if given["map"] is None else [Map(UserFunction(given["map"]))]
        tokenizer = None if given["tokenizer"] is None else Tokenizer.load(given["tokenizer"])
        if tokenizer:
            operations.append(tokenize := Tokenize(tokenizer, given["text_column"]))
        if length:
            operations.append(Pack(length, tokenizer.padding_id if tokenizer else 0, rank_by))
        if fractions is None:
            return cls(None, tuple(operations), ranker)
        text_columns = tokenize.columns if tokenizer else (INPUT_IDS,) if length else ()
        column = given["split_by"] or key_column or recorded_key(sources)
        splitter = Splitter(fractions, seed, column, text_columns, split_depth(sources))
        return cls(splitter, tuple(operations), ranker)

    @property
    def _before_split(self) -> tuple[Operation, ...]:
        """A map may make samples equal, or make the key."""
        return tuple(operation for operation in self.operations if isinstance(operation, Map) and self.splitter)

    @property
    def pack(self) -> Pack | None:
        return next((operation for operation in self.operations if isinstance(operation, Pack)), None)

    @property
    def makes_tokens(self) -> bool:
        return any(isinstance(operation, Tokenize | Pack) for operation in self.operations)

    def running(self) -> contextlib.AbstractContextManager[None]:
        maps = (operation.function.importable() for operation in self.operations if isinstance(operation, Map))
        return next(maps, contextlib.nullcontext())

    def identity(self, split: str) -> tuple[Any, ...]:
        """Empty if there is nothing to do, so that a plain job keeps its hash."""
        parts: list[Any] = [(operation.name, operation.identity) for operation in self.operations]
        if self.splitter:
            fractions = sorted(self.splitter.text.split(","))  # The order in which they were given changes nothing.
            parts.append(("split", split, fractions, self.splitter.settings | {"fractions": ""}))
        if self.ranker:
            parts.append(("rank", self.ranker.column, self.ranker.alpha))
        return tuple(parts)

    def apply(self, samples: Samples, shared: Tally, own: Mapping[str, Tally]) -> Iterator[tuple[str, Samples]]:
        """The results for each split in `own`, in batches of bounded size however many one sample gives."""
        operations = self.operations[len(self._before_split) :]
        for split, part in self._divided(samples, shared):
            if split not in own:
                continue
            add_counts(own[split].counts, {"split": {"out": len(part)}})
            if not self.operations:
                yield split, part
                continue
            records = part.records(TOKEN_COLUMNS if isinstance(self.operations[0], Pack) else ())
            for group in batched(_through(operations, part, records, own[split]), _size):
                yield split, _rewritten(samples, group)

    def _divided(self, samples: Samples, shared: Tally) -> Iterator[tuple[str, Samples]]:
        splitter = self.splitter
        if not (splitter and self._before_split):
            add_counts(shared.counts, {"split": {"in": len(samples)}})
            yield from splitter.divide(samples) if splitter else [("", samples)]
            return
        records = samples.records()
        # The keys are taken first, since the function may change the dict that it is given.
        source_keys = {
            row: each.get(splitter.key_column or "") for row, each in zip(samples.rows.tolist(), records, strict=True)
        }
        mapped = _through(self._before_split, samples, records, shared)
        by_row = (list(own) for _, own in itertools.groupby(mapped, lambda each: each[0]))
        for group in batched(by_row, lambda own: sum(map(_size, own))):
            results = _rewritten(samples, itertools.chain.from_iterable(group))
            add_counts(shared.counts, {"split": {"in": len(results)}})
            yield from splitter.divide(results, splitter.hashes_of_results(results, source_keys))

    def records(self, counts: Counts, split: str, samples: int) -> list[OperationRecord]:
        """For a dataset that has come to that many samples."""
        records = [_record(operation.name, operation.settings, counts) for operation in self.operations]
        if self.splitter:
            records.insert(len(self._before_split), _record("split", {"name": split} | self.splitter.settings, counts))
        if self.pack:
            records[-1].samples_out = samples
        if ranker := self.ranker:
            settings = {"column": ranker.column} | ({"dirichlet": repr(ranker.alpha)} if ranker.alpha else {})
            records.append(OperationRecord(name="rank", settings=settings, samples_in=samples, samples_out=samples))
        return records


def add_counts(total: Counts, more: Mapping[str, Mapping[str, int]]) -> None:
    for operation, counts in more.items():
        own = total.setdefault(operation, {})
        own.update({name: own.get(name, 0) + count for name, count in counts.items()})


def _record(name: str, settings: dict[str, str], counts: Counts) -> OperationRecord:
    own = Counter(counts.get(name, {}))
    tokens = {"documents": own["documents"], "tokens": own["tokens"]}
    return OperationRecord(name=name, settings=settings, samples_in=own["in"], samples_out=own["out"], **tokens)


def _through(
    operations: Sequence[Operation], samples: Samples, records: list[Sample], tally: Tally
) -> Iterator[_Result]:
    rows: Iterator[Row] = zip(samples.rows.tolist(), records, strict=True)
    logs = {operation.name: Log(samples.file, Counter(), tally.findings) for operation in operations}
    for operation in operations:
        log = logs[operation.name]
        rows = _counted(operation.apply(_counted(rows, log, "in"), log), log, "out")
    yield from _with_parts(rows)
    add_counts(tally.counts, {name: log.counts for name, log in logs.items()})


def _size(result: _Result) -> int:
    return rough_size(result[2])


def _rewritten(samples: Samples, results: Iterable[_Result]) -> Samples:
    rows, parts, records = zip(*results, strict=True)
    return samples.rewritten(np.array(rows), np.array(parts), list(records))


def _counted(rows: Iterator[Row], log: Log, name: str) -> Iterator[Row]:
    count = 0
    for row in rows:
        count += 1
        yield row
    log.counts[name] += count


def _with_parts(rows: Iterator[Row]) -> Iterator[_Result]:
    """Numbers the samples that came from one row of the source."""
    previous, part = -1, 0
    for number, sample in rows:
        previous, part = number, part + 1 if number == previous else 0
        yield number, part, sample


def _parse_alpha(given: Any) -> float | None:
    if given is None:
        return None
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(given) < math.inf and not isinstance(given, bool):
            return float(given)
    raise UsageError(f"--dirichlet takes a number above 0, such as 0.5, not {given!r}.")


def _refuse_senseless(given: Mapping[str, Any], key_column: str | None, shuffle: bool) -> None:
    for flag, column in ("--split-by", given["split_by"]), ("--rank-by", given["rank_by"]):
        if not (isinstance(column, str) and column) and column is not None:
            raise UsageError(f"{flag} takes the name of one column, not {column!r}.")
    for is_senseless, reason in (
        (given["text_column"] != "text" and given["tokenizer"] is None, "--text-column needs --tokenizer."),
        (given["split_by"] and given["split"] is None, "--split-by needs --split, to give the fractions."),
        (
            given["split_by"] not in (None, key_column) and given["only_keys"],
            "With --only-keys, the keys decide the splits. Leave --split-by out.",
        ),
        (given["dirichlet"] is not None and not given["rank_by"], "--dirichlet needs --rank-by, to name the labels."),
        (
            given["rank_by"] and (key_column or not shuffle),
            "--rank-by places the samples itself. Leave out --align-by, --group-by and --no-shuffle.",
        ),
        (
            given["pack"] is not None and key_column,
            "--pack joins documents of any keys in one row, which --align-by and --group-by cannot place. To keep a "
            "key's documents in one split, pass --split-by in their place.",
        ),
    ):
        if is_senseless:
            raise UsageError(reason)
