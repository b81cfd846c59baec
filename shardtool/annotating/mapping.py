"""`--map`: columns that the user's function computes from each sample."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from shardtool.annotating.annotator import Pairs, ShardByShard
from shardtool.annotating.spill import Dealt
from shardtool.annotating.target import Target
from shardtool.annotating.work import Work
from shardtool.core.errors import BadInput
from shardtool.core.samples import Sample
from shardtool.engines import Report
from shardtool.formats.base import Findings
from shardtool.formats.records import copied
from shardtool.operations.log import Log
from shardtool.operations.mapping import Map


@dataclass(frozen=True)
class Mapper:
    map: Map
    columns: Pairs

    def identity(self, target: Target) -> Any:
        return "map", self.map.identity, self.columns

    def rows(self, target: Target, work: Work) -> Dealt:
        with self.map.importable():
            return ShardByShard("Computing", self._results, self.columns).rows(target, work)

    def _results(self, target: Target, shard: int, report: Report) -> Iterator[Sample]:
        function, name = self.map.function, str(target.entries[shard].url)
        own = (record for samples in target.samples(shard, report, annotated=True) for record in samples.records())
        for row, sample in enumerate(own):
            try:
                result = copied(function(sample))  # The function may fill the same dict or array again.
            except MemoryError:
                raise
            except Exception as error:
                try:
                    self.map.report(Log(Findings(), file=name), (row, sample), error)
                except BadInput as refusal:
                    raise BadInput(refusal.fault, "Let it return None for such a sample, which gives nulls.") from error
            if not isinstance(result, Mapping | None):
                raise BadInput(
                    f"{name}, row {row}: {self.map.settings['function']} returned {result!r:.60}. It must return one "
                    "dict of the new columns, such as {'score': 0.5}, or None for nulls."
                )
            yield dict(result or {})
