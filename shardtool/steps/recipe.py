"""The steps of one command, from its options, and what the index says of them."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardtool.core import limits
from shardtool.core.arguments import whole_number
from shardtool.core.errors import UsageError
from shardtool.core.samples import INPUT_IDS, LOSS_MASK
from shardtool.documents.index import StepRecord
from shardtool.formats.base import Findings, batched
from shardtool.formats.records import rough_size
from shardtool.sources.samples import Samples
from shardtool.steps.base import Log, Row, Step
from shardtool.steps.functions import UserFunction
from shardtool.steps.mapping import Map
from shardtool.steps.packing import Pack
from shardtool.steps.ranking import Ranker
from shardtool.steps.splitting import Splitter, parse_fractions
from shardtool.steps.tokenizer import Tokenizer
from shardtool.steps.tokenizing import Tokenize

Counts = dict[str, dict[str, int]]  # for each step: "in", "out" and perhaps "documents" and "tokens"


@dataclass(frozen=True)
class Recipe:
    splitter: Splitter | None = None
    steps: tuple[Step, ...] = ()  # those that rewrite samples
    ranker: Ranker | None = None

    @classmethod
    def checked(
        cls, given: Mapping[str, Any], world_size: int, seed: int, key_column: str | None, shuffle: bool
    ) -> "Recipe":
        """`given` has the arguments of `reshard` that concern steps. The slow ones are loaded last."""
        _refuse_senseless(given, key_column, shuffle)
        splitter = None if given["split"] is None else Splitter(parse_fractions(given["split"]), seed, key_column)
        length = None if given["pack"] is None else whole_number("--pack", given["pack"], most=limits.PACK_TOKENS)
        rank_by = given["rank_by"]
        ranker = Ranker(rank_by, _parse_alpha(given["dirichlet"]), world_size, seed) if rank_by else None
        steps: list[Step] = [] if given["map"] is None else [Map(UserFunction(given["map"]))]
        tokenizer = None if given["tokenizer"] is None else Tokenizer.load(given["tokenizer"])
        if tokenizer:
            steps.append(Tokenize(tokenizer, given["text_column"]))
        if length:
            steps.append(Pack(length, tokenizer.padding_id if tokenizer else 0, rank_by))
        return cls(splitter, tuple(steps), ranker)

    @property
    def pack(self) -> Pack | None:
        return next((step for step in self.steps if isinstance(step, Pack)), None)

    @property
    def makes_tokens(self) -> bool:
        return any(isinstance(step, Tokenize | Pack) for step in self.steps)

    def running(self) -> contextlib.AbstractContextManager[None]:
        maps = (step.function.importable() for step in self.steps if isinstance(step, Map))
        return next(maps, contextlib.nullcontext())

    def identity(self, split: str) -> tuple[Any, ...]:
        """Empty if there is nothing to do, so that a plain job keeps its hash."""
        parts: list[Any] = [(step.name, step.identity) for step in self.steps]
        if self.splitter:
            parts.append(("split", split, sorted(self.splitter.text.split(","))))
        if self.ranker:
            parts.append(("rank", self.ranker.column, self.ranker.alpha))
        return tuple(parts)

    def rewrite(self, samples: Samples, counts: Counts, findings: Findings) -> Iterator[Samples]:
        """The results come in batches of bounded size, however much a step makes of one sample."""
        if not self.steps:
            yield samples
            return
        as_arrays = (INPUT_IDS, LOSS_MASK) if isinstance(self.steps[0], Pack) else ()
        rows: Iterator[Row] = zip(samples.rows.tolist(), samples.records(as_arrays), strict=True)
        logs = {step.name: Log(samples.file, Counter(), findings) for step in self.steps}
        for step in self.steps:
            log = logs[step.name]
            rows = _counted(step.apply(_counted(rows, log, "in"), log), log, "out")
        for group in batched(_with_parts(rows), lambda each: rough_size(each[2])):
            numbers, parts, records = zip(*group, strict=True)
            yield samples.rewritten(np.array(numbers), np.array(parts), list(records))
        add_counts(counts, {name: log.counts for name, log in logs.items()})

    def records(self, counts: Counts, split: str, samples: int) -> list[StepRecord]:
        """For a dataset that has come to that many samples."""
        records = []
        if self.splitter:
            records.append(_record("split", {"name": split, "fractions": self.splitter.text}, counts))
        records += [_record(step.name, step.settings, counts) for step in self.steps]
        if self.pack:
            records[-1].samples_out = samples
        if ranker := self.ranker:
            settings = {"column": ranker.column} | ({"dirichlet": repr(ranker.alpha)} if ranker.alpha else {})
            records.append(StepRecord(name="rank", settings=settings, samples_in=samples, samples_out=samples))
        return records


def add_counts(total: Counts, more: Mapping[str, Mapping[str, int]]) -> None:
    for step, counts in more.items():
        own = total.setdefault(step, {})
        own.update({name: own.get(name, 0) + count for name, count in counts.items()})


def _record(name: str, settings: dict[str, str], counts: Counts) -> StepRecord:
    own = Counter(counts.get(name, {}))
    tokens = {"documents": own["documents"], "tokens": own["tokens"]}
    return StepRecord(name=name, settings=settings, samples_in=own["in"], samples_out=own["out"], **tokens)


def _counted(rows: Iterator[Row], log: Log, name: str) -> Iterator[Row]:
    count = 0
    for row in rows:
        count += 1
        yield row
    log.counts[name] += count


def _with_parts(rows: Iterator[Row]) -> Iterator[tuple[int, int, dict[str, Any]]]:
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
    for flag, column in ("--text-column", given["text_column"]), ("--rank-by", given["rank_by"]):
        if not (isinstance(column, str) and column) and (column is not None or flag == "--text-column"):
            raise UsageError(f"{flag} takes the name of one column, not {column!r}.")
    for is_senseless, reason in (
        (given["text_column"] != "text" and given["tokenizer"] is None, "--text-column needs --tokenizer."),
        (given["dirichlet"] is not None and not given["rank_by"], "--dirichlet needs --rank-by, to name the labels."),
        (
            given["rank_by"] and (key_column or not shuffle),
            "--rank-by places the samples itself. Leave out --align-by, --group-by and --no-shuffle.",
        ),
        (
            given["pack"] is not None and key_column,
            "--pack joins documents of any keys in one row, which --align-by and --group-by cannot place. Split the "
            "documents by their keys first, and pack the result.",
        ),
    ):
        if is_senseless:
            raise UsageError(reason)
