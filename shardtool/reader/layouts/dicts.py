"""Tar and JSONL shards, whose samples need not have the same fields."""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardtool.core.runs import Indices, running_totals
from shardtool.core.samples import KEY, Columns, Sample, decode_name, parse_json
from shardtool.documents.checks import hashes, of_tar_samples, with_hashes
from shardtool.documents.staged_shards import OpenShard
from shardtool.reader.files import Files, Ranges
from shardtool.reader.layouts.base import Checks, Form, Rows

_SAMPLE_ENTRY_BYTES, _MEMBER_ENTRY_BYTES = 16, 24


class _Dicts:
    def __init__(self, samples: list[Sample], form: Form) -> None:
        self._samples = list(map(_with_arrays, samples)) if form is Form.LISTS else samples
        self._form = form

    def samples(self) -> list[Sample]:
        return self._samples

    def columns(self, start: int, stop: int) -> Columns:
        samples = self._samples[start:stop]
        names = dict.fromkeys(itertools.chain.from_iterable(samples))
        columns = {name: [sample.get(name) for sample in samples] for name in names}
        if self._form is Form.NUMPY:
            from shardtool.reader.columns import column_of  # Plain samples need none of that module.

            return {name: column_of(values) for name, values in columns.items()}
        return _with_arrays(columns) if self._form is Form.LISTS else columns


def _with_arrays(sample: Sample) -> Sample:
    for name, value in sample.items():
        if isinstance(value, list) and value and set(map(type, value)) <= {int, float}:
            array = np.array(value)
            # Beside a fraction, a large integer would be rounded.
            if array.dtype.kind == "i" or all(type(number) is float or abs(number) <= 2**53 for number in value):
                sample[name] = array
    return sample


class LineLayout:
    def note(self, number: int, shard: OpenShard) -> tuple[int, ...]:
        return (shard.array("starts")[0],)

    def locate(self, files: Files, rows: Rows) -> "_Lines":
        starts, stops = rows.offset_entries(files, rows.notes[:, 0] + 8 * rows.numbers, 2).T
        return _Lines(files, rows.in_data(starts, stops - starts - 1), rows.checks(files))


class _Lines:
    def __init__(self, files: Files, lines: Ranges, checks: Checks) -> None:
        self.sizes = lines.sizes
        self._files = files
        self._lines = lines
        self._checks = checks

    def prefetch(self, part: slice) -> None:
        self._files.prefetch(self._lines.part(part))

    def read(self, part: slice, form: Form) -> _Dicts:
        lines, found = self._files.read_each(self._lines.part(part), with_hashes)
        self._checks.confirm(found, part)
        samples = list(map(parse_json, lines))
        if set(map(type, samples)) != {dict}:
            raise ValueError("a line is not a JSON object")
        return _Dicts(samples, form)


class TarLayout:
    def __init__(self) -> None:
        self._names: list[str] = []  # the fields of all shards, in a run for each different list of them
        self._first_names: dict[tuple[bytes, ...], int] = {}

    def note(self, number: int, shard: OpenShard) -> tuple[int, ...]:
        fields = tuple(shard.receipt.fields)
        if fields not in self._first_names:
            self._first_names[fields] = len(self._names)
            self._names += map(decode_name, fields)
        samples, members, keys = (shard.array(name) for name in ("samples", "members", "keys"))
        return (
            samples[0],
            members[0],
            members[1] // _MEMBER_ENTRY_BYTES,
            keys[0],
            self._first_names[fields],
            len(fields),
        )

    def locate(self, files: Files, rows: Rows) -> "_TarSamples":
        samples_at, members_at, member_count, keys_at, first_name, field_count = rows.notes.T
        entries = rows.offset_entries(files, samples_at + _SAMPLE_ENTRY_BYTES * rows.numbers, 4)
        first_member, key_start, after_members, key_stop = entries.T
        counts = after_members - first_member
        is_sound = (first_member >= 0) & (after_members <= member_count) & (counts <= field_count)
        if not (is_sound & (key_start >= 0) & (key_start < key_stop)).all():
            raise ValueError("a sample's entry in the offsets file is impossible")
        listed = rows.in_offsets(members_at + _MEMBER_ENTRY_BYTES * first_member, _MEMBER_ENTRY_BYTES * counts)
        keys = rows.in_offsets(keys_at + key_start, key_stop - key_start)
        files.prefetch(keys)
        fields, starts, stops = np.frombuffer(files.fetch(listed), "<i8").reshape(-1, 3).T
        owners = np.repeat(np.arange(len(counts)), counts)
        if ((fields < 0) | (fields >= field_count[owners])).any():
            raise ValueError("a member has no field")
        payloads = Ranges(2 * rows.shards[owners], starts, stops - starts)
        members = _Members(
            running_totals(counts), fields, np.array(self._names, object)[first_name[owners] + fields], payloads
        )
        return _TarSamples(files, files.read_each(keys, list), members, rows.checks(files))


def _decoded_keys(keys: list[bytes]) -> list[str]:
    try:
        return list(map(bytes.decode, keys))  # several times quicker
    except UnicodeDecodeError:
        return list(map(decode_name, keys))


class _Members(NamedTuple):
    firsts: Indices  # of each sample, and then the number of members
    fields: Indices
    names: NDArray[np.object_]
    payloads: Ranges


class _TarSamples:
    def __init__(self, files: Files, keys: list[bytes], members: _Members, checks: Checks) -> None:
        self.sizes = np.diff(running_totals(members.payloads.sizes)[members.firsts])
        self._files = files
        self._keys = keys
        self._members = members
        self._checks = checks

    def _members_of(self, part: slice) -> slice:
        return slice(self._members.firsts[part.start], self._members.firsts[part.stop])

    def prefetch(self, part: slice) -> None:
        self._files.prefetch(self._members.payloads.part(self._members_of(part)))

    def read(self, part: slice, form: Form) -> _Dicts:
        members, own, keys = self._members, self._members_of(part), self._keys[part]
        values, found = self._files.read_each(members.payloads.part(own), with_hashes)
        firsts = members.firsts[part.start : part.stop + 1] - own.start
        self._checks.confirm(of_tar_samples(hashes(keys), firsts, members.fields[own], found), part)
        samples: list[Sample] = [{KEY: key} for key in _decoded_keys(keys)]
        owners = np.fromiter(samples, object, len(samples)).repeat(firsts[1:] - firsts[:-1])
        for sample, name, value in zip(owners, members.names[own], values, strict=True):
            sample[name] = value
        return _Dicts(samples, Form.PYTHON)  # bytes are the same in every form
