"""`--keep`: taking values from samples, to be stored with their origins whatever the operations drop."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.arguments import comma_list
from shardtool.core.errors import UsageError
from shardtool.core.samples import FILE, ROW, TOKENS, Sample, parse_json
from shardtool.formats.records import DECODED, copied
from shardtool.operations.log import Row
from shardtool.sources.samples import ANNOTATIONS, ORIGINS, Samples


class KeptRow(int):
    """A row's number, which every operation passes on, with the values that were kept of its sample."""

    values: Sample


@dataclass(frozen=True)
class Keep:
    names: tuple[str, ...]

    @classmethod
    def of(cls, given: str | Sequence[str]) -> "Keep":
        names = comma_list(given)
        if not all(isinstance(name, str) and name for name in names):
            raise UsageError(f"--keep takes the names of columns, such as id,url, not {given!r}.")
        for name in {FILE, ROW, TOKENS}.intersection(names):
            raise UsageError(f"{name} is always recorded. Leave it out of --keep.")
        return cls(tuple(dict.fromkeys(names)))

    def of_source(self, samples: Samples, rows: Iterable[Row]) -> Iterator[Row]:
        """The rows of `samples`, which may have such values from an earlier command."""
        earlier = {name: each.to_pylist() for name, each in samples.side(ORIGINS).items() if name in self.names}
        for place, (number, sample) in enumerate(rows):
            yield self._noted(number, {name: each[place] for name, each in earlier.items()}, sample)

    def of_results(self, rows: Iterable[Row]) -> Iterator[Row]:
        """A value that --map returns replaces that of the source."""
        return (self._noted(number, values_of(number), sample) for number, sample in rows)

    def _noted(self, number: int, earlier: Sample, sample: Sample) -> Row:
        row = KeptRow(number)
        row.values = earlier | {name: copied(value) for name in self.names for value in _look_up(sample, name)}
        return row, sample

    def columns(self, source: Samples, rows: Sequence[Row], is_final: bool) -> dict[str, pa.Array]:
        """The kept values of results that were made of `source`. A column keeps the type that it has there.

        A result that goes into its shard as it is needs no second copy of its own fields.
        """
        from shardtool.formats.conversion import from_records

        typed = source.side(ORIGINS) | source.side(ANNOTATIONS) | source.table_columns()
        known = pa.schema([(name, each.type) for name, each in typed.items()])
        records = [
            {name: None if is_final and name in sample else values_of(number).get(name) for name in self.names}
            for number, sample in rows
        ]
        numbers = np.array([number for number, _ in rows])
        return arrays.columns_of(from_records(records, "table", known, source.file, (), numbers))


def values_of(number: int) -> Sample:
    return number.values if isinstance(number, KeptRow) else {}


def _look_up(sample: Sample, name: str) -> list[Any]:
    """The value under a name or a path such as `json.url`, in a list that is empty if there is none."""
    if name in sample:
        return [_decoded(name, sample[name])]
    for place in (place for place, letter in enumerate(name) if letter == "."):
        if name[:place] in sample and (found := _look_up(_object_in(sample[name[:place]]), name[place + 1 :])):
            return found
    return []


def _decoded(name: str, value: Any) -> Any:
    """A tar holds only bytes. A class becomes a number, and other fields that hold text become text."""
    ending = name.rpartition(".")[2]
    with contextlib.suppress(ValueError):
        if isinstance(value, bytes) and ending in DECODED:
            return int(value) if ending == "cls" else value.decode()
    return value


def _object_in(value: Any) -> Sample:
    with contextlib.suppress(ValueError, RecursionError):
        value = (
            parse_json(value.encode() if isinstance(value, str) else value) if isinstance(value, str | bytes) else value
        )
    return value if isinstance(value, dict) else {}


def names_in(sample: Sample) -> list[str]:
    """What --keep can name, down to the keys of the objects in its fields."""
    return [path for name, value in sample.items() for path in (name, *(f"{name}.{key}" for key in _object_in(value)))]
