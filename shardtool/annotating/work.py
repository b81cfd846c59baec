"""Running the tasks of one annotation, each of which leaves a receipt so that a rerun does not repeat it."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from shardtool.annotating.spill import Dealt, Piece, Spill, even_bounds, ranges_of, size_of
from shardtool.core import urls
from shardtool.core.errors import BadInput
from shardtool.core.progress import Meter, ProgressCallback
from shardtool.documents.codec import fingerprint
from shardtool.engines import Engine, Report, Result, Task
from shardtool.engines.budget import Budget
from shardtool.sources.survey import in_batches
from shardtool.storage import Storage
from shardtool.storage.backend import Missing

RECEIPT = ".done"
_RUNS_IN_A_TASK = 8


class Receipts:
    """Only those that were there at the start are used, so two commands that run at once never mix their results."""

    def __init__(self, storage: Storage, folder: str) -> None:
        self._storage, self._folder = storage, folder
        self.earlier = {urls.name(each.url): each for each in storage.walk(folder) if each.url.endswith(RECEIPT)}

    def once(self, task: Any, kind: type[Result], work: Callable[[], Result]) -> Result:
        """`task` must hold all that the result depends on, apart from the job."""
        name = fingerprint(task) + RECEIPT
        with contextlib.suppress(KeyError, msgspec.DecodeError, UnicodeDecodeError, BadInput, Missing):
            return msgspec.json.decode(self._storage.read(self.earlier[name]), type=kind)
        result = work()
        self._storage.write(urls.join(self._folder, name), msgspec.json.encode(result), durable=False)
        return result


@dataclass(frozen=True)
class Work:
    spill: Spill
    receipts: Receipts
    engine: Engine
    budget: Budget
    progress: ProgressCallback | None

    def map(
        self, phase: str, size: int, function: Callable[[Task, Report], Result], tasks: Sequence[Task]
    ) -> list[Result]:
        meter = Meter(self.progress, phase, size)
        results = self.engine.map(function, tasks, meter.advance)
        meter.finish()
        return results

    def deal(
        self, phase: str, size: int, function: Callable[[Task, Report], Dealt], tasks: Sequence[Task], settings: Any
    ) -> Dealt:
        """Run tasks that spill rows. `settings` and the job must decide what the tasks are and what they give."""
        receipts, name = self.receipts, fingerprint([phase, settings])

        def once(numbered: tuple[int, Task], report: Report) -> Dealt:
            number, task = numbered
            return receipts.once([name, number], Dealt, lambda: function(task, report))

        return Dealt.total(self.map(phase, size, once, list(enumerate(tasks))))

    def fitting_ranges(self, pieces: list[Piece]) -> list[list[Piece]]:
        """Deals again whichever range is too large for memory, until none is. They come in order."""
        spill, most = self.spill, self.spill.run_bytes

        def deal_again(task: tuple[list[Piece], list[int]], report: Report) -> Dealt:
            own, bounds = task
            dealt = spill.deal(spill.read(own), bounds, "The table", own[0].is_streamed)
            report(size_of(own))
            return dealt

        while True:
            fitting, tasks = [], []
            for own in ranges_of(pieces):
                held, streamed = ([each for each in own if each.is_streamed == side] for side in (False, True))
                places = {place for each in held for place in (each.least, each.most)}
                if size_of(held) <= 2 * most or len(places) == 1:
                    fitting += own
                    continue
                bounds = even_bounds(*own[0].span, max(2, self.budget.fan_out(size_of(held))))
                parts = (in_batches(side, [p.size for p in side], _RUNS_IN_A_TASK * most) for side in (held, streamed))
                tasks += [(part, bounds) for part in itertools.chain(*parts)]
            if not tasks:
                return ranges_of(fitting)
            size = sum(size_of(part) for part, _ in tasks)
            pieces = fitting + self.deal("Sorting", size, deal_again, tasks, tasks).pieces
