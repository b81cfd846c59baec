"""`--map`: the user's own function of a sample."""

import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from shardtool.core.errors import BadInput
from shardtool.core.samples import printable
from shardtool.formats.records import copied
from shardtool.operations.base import Log, Row
from shardtool.operations.functions import UserFunction

RELABELLED = "relabelled"  # It counts the rows whose class number has changed, so that the names no longer hold.


@dataclass(frozen=True)
class Map:
    function: UserFunction
    name = "map"

    @property
    def settings(self) -> dict[str, str]:
        return {"function": self.function.name, "hash": self.function.identity}

    @property
    def identity(self) -> object:
        return self.function.identity

    def apply(self, rows: Iterator[Row], log: Log) -> Iterator[Row]:
        function = self.function.loaded()
        for number, sample in rows:
            label = _class_of(sample)  # The function may change the dict that it is given.
            try:
                result = function(sample)
                is_many = isinstance(result, list | tuple | Iterator)
                # They are copied as they come, since a function may fill the same dict or array again.
                results = [copied(each) for each in (result if is_many else [] if result is None else [result])]
            except MemoryError:
                raise
            except Exception as error:
                self._report(log, (number, sample), error)
                continue
            for each in results:
                if not isinstance(each, Mapping) or not each:
                    raise BadInput(
                        f"{log.file}, row {number}: {self.function.name} returned {each!r:.60}. It must return a "
                        "dict with at least one field, a list of those, or None to leave the sample out."
                    )
            if label and any(_class_of(each) not in (label, "") for each in results):
                log.counts[RELABELLED] += 1
            yield from ((number, each) for each in results)

    def _report(self, log: Log, row: tuple[int, Any], error: Exception) -> None:
        # The name of the function's file is lost on its way to a worker, so only the line is given.
        frames = traceback.extract_tb(error.__traceback__)
        place = f" at line {frames[1].lineno}" if len(frames) > 1 else ""
        text = printable(str(error).strip().rstrip("."))
        try:
            log.bad_sample(row, f"{self.function.name} raised {type(error).__name__}{place}: {text:.300}")
        except BadInput as refusal:
            raise refusal from error


def _class_of(sample: Mapping[str, Any]) -> str:
    label = sample.get("cls", "")
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label)
