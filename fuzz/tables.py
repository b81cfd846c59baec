"""What the targets for sources of tables share."""

import contextlib
import dataclasses
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa

from shardtool.core.errors import BadInput
from shardtool.formats import format_named, ranges
from shardtool.formats.base import Findings, ReadSettings
from shardtool.formats.opening import OpenFile
from shardtool.storage import Storage


@contextlib.contextmanager
def written(contents):
    """Yields the entries of these files, by name."""
    with tempfile.TemporaryDirectory() as folder:
        for name, data in contents.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(data)
        yield {name: Storage().entry(f"{folder}/{name}") for name in contents}


def described(format, companion, entries):
    return format_named(format).described_by(entries[companion], {e.url: e for e in entries.values()}, Storage())


def _table(parts, reading):
    batches = []
    for part in parts:
        with OpenFile(part, reading) as source:
            batches += filter(len, format_named(part.format).batches(source, Findings()))
    table = pa.Table.from_batches(batches, reading.schema)
    table.validate(full=True)
    return table


def _same(first, second):
    """NaN is not equal to itself, so the bytes decide then."""
    if first.equals(second):
        return True
    batches = [table.take(np.arange(len(table))).combine_chunks().to_batches()[0] for table in (first, second)]
    return batches[0].serialize() == batches[1].serialize()


def read(file, part_bytes=16, **csv_options):
    """The file's table, having checked that its description and its parts, made tiny, agree with it."""
    reading = ReadSettings(Storage(), csv_options)
    with mock.patch.multiple(ranges, PART_BYTES=part_bytes, READ_BYTES=4 * part_bytes, MOST_ROWS=7):
        with OpenFile(file, reading) as source:
            description = format_named(file.format).describe(source, Findings())
        reading = dataclasses.replace(reading, schema=description.schema)
        whole = _table([file], reading)
        assert len(whole) == description.rows
        groups, parts, row = description.row_groups, [], 0
        step = 1 + len(groups) // 6
        for first in range(0, len(groups), step):
            parts.append(dataclasses.replace(file, row_groups=range(len(groups))[first : first + step], first_row=row))
            row += sum(rows for rows, _ in groups[first : first + step])
        tables = [_table([part], reading) for part in parts]
        for part, table in zip(parts, tables, strict=True):
            assert len(table) == sum(groups[number][0] for number in part.row_groups)
        assert not parts or _same(pa.concat_tables(tables), whole)
    return whole


def read_or_none(file, **options):
    """None if it is refused."""
    with contextlib.suppress(BadInput):
        return read(file, **options)
    return None
