"""Reading chosen rows of a staged tar or JSONL shard."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtool.core.runs import Indices, running_totals, spans
from shardtool.documents.staged import StagedShard, read_receipt
from shardtool.formats.parsing.json_records import parse
from shardtool.formats.parsing.tar_headers import decode_name
from shardtool.formats.parsing.tar_samples import KEY
from shardtool.formats.staged.mapping import WORTH_WARMING, DiskWatch, Mapped

Sample = dict[str, Any]

_disk = DiskWatch()
# Freeing one large block teaches glibc to keep freed memory of that order. Otherwise it hands each batch's
# pages back to the kernel and faults them in again, which costs half as much as copying the samples.
bytes(16 * 2**20)


class Unrepresentable(Exception):
    """A stored value that Python's types cannot hold."""


class StagedRows:
    """Raises ValueError or IndexError if the files are damaged."""

    def __init__(self, shard: StagedShard) -> None:
        self.receipt, self._arrays_start = read_receipt(shard.offsets)
        self._shard = shard
        self._check_whole()
        self._index = Mapped.open(shard.offsets)
        self._data = Mapped.open(shard.data)

    def _check_whole(self) -> None:
        """Touching a mapped page past the end of a file that was cut would kill the process."""
        if fault := self._shard.data_fault(self.receipt):
            raise ValueError(fault)

    def _check_index(self) -> None:
        if os.stat(self._shard.offsets).st_size < len(self._index.bytes):
            raise ValueError("its offset index is cut short")

    def array(self, name: str, dtype: str = "<i8") -> NDArray[Any]:
        offset, size = self.receipt.arrays[name]
        return np.frombuffer(self._index.bytes, dtype, size // np.dtype(dtype).itemsize, self._arrays_start + offset)

    def _chunks(self, starts: Indices, stops: Indices, size: int) -> Iterator[slice]:
        """Slices of the rows, each fetched from the disk while the one before is being used."""
        asked = 0
        for first in range(0, len(starts), size):
            if asked < len(starts) and _disk.is_cold():
                ahead = slice(max(asked, first), first + 2 * size)
                self._data.prefetch(zip(starts[ahead].tolist(), stops[ahead].tolist(), strict=True))
                asked = ahead.stop
            self._check_whole()
            yield slice(first, first + size)

    def take(self, rows: Indices, chunk_size: int) -> Iterator[list[Sample]]:
        """The rows in the order given. Payloads are copied only when their chunk is asked for."""
        raise NotImplementedError

    def columns(self, rows: Indices) -> dict[str, Any]:
        """The rows as one sequence for each column."""
        samples = next(self.take(rows, len(rows)))
        names = dict.fromkeys(name for sample in samples for name in sample)
        return {name: [sample.get(name) for sample in samples] for name in names}


class TarRows(StagedRows):
    def __init__(self, shard: StagedShard) -> None:
        super().__init__(shard)
        self._data.expect_random_access()
        self._samples = self.array("samples").reshape(-1, 2)  # first member, start of key
        self._members = self.array("members").reshape(-1, 3)  # field, start, stop
        self._keys = self.array("keys", "u1")
        self._names = np.array(list(map(decode_name, self.receipt.fields)), object)

    def take(self, rows: Indices, chunk_size: int) -> Iterator[list[Sample]]:
        self._check_index()
        first, after = self._samples.take(rows, axis=0), self._samples.take(rows + 1, axis=0)
        counts = after[:, 0] - first[:, 0]
        if counts.max() > len(self._names):
            raise ValueError("a sample has more members than there are fields")
        fields, starts, stops = self._members.take(spans(first[:, 0], counts), axis=0).T
        bounds = running_totals(counts)
        owners = np.repeat(np.arange(len(rows)) % chunk_size, counts)
        members = zip(owners.tolist(), self._names[fields].tolist(), starts.tolist(), stops.tolist(), strict=True)
        keys = iter(self._decoded_keys(first[:, 1], after[:, 1]))
        data, edges = self._data.bytes, bounds.tolist()
        # With --columns a sample may have no member, hence the spare entry.
        for part in self._chunks(np.append(starts, 0)[bounds[:-1]], np.append(stops, 0)[bounds[1:] - 1], chunk_size):
            samples: list[Sample] = [{KEY: key} for key in itertools.islice(keys, chunk_size)]
            low, high = edges[part.start], edges[part.start + len(samples)]
            if high - low >= WORTH_WARMING:
                self._data.warm(starts[low:high], stops[low:high])
            for owner, name, start, stop in itertools.islice(members, high - low):
                samples[owner][name] = data[start:stop]
            yield samples

    def _decoded_keys(self, starts: Indices, stops: Indices) -> list[str]:
        """All in one call, joined by zero bytes."""
        if not 0 < (stops - starts).min() <= (stops - starts).max() <= len(self._keys):
            raise ValueError("a key lies outside the index")
        joined = self._keys.take(spans(starts, stops - starts + 1), mode="clip")
        joined[np.cumsum(stops - starts + 1) - 1] = 0
        keys = decode_name(joined[:-1].tobytes()).split("\0")
        if len(keys) == len(starts):
            return keys
        return [decode_name(self._keys[a:b].tobytes()) for a, b in zip(starts, stops, strict=True)]  # one has a zero


class LineRows(StagedRows):
    def __init__(self, shard: StagedShard, as_numpy: bool) -> None:
        super().__init__(shard)
        self._as_numpy = as_numpy
        self._data.expect_random_access()
        self._starts = self.array("starts")

    def take(self, rows: Indices, chunk_size: int) -> Iterator[list[Sample]]:
        self._check_index()
        starts, stops, data = self._starts[rows], self._starts[rows + 1] - 1, self._data.bytes
        for part in self._chunks(starts, stops, chunk_size):
            self._data.warm(starts[part], stops[part])
            samples = [parse(data[a:b]) for a, b in zip(starts[part].tolist(), stops[part].tolist(), strict=True)]
            yield list(map(_with_arrays, samples)) if self._as_numpy else samples

    def columns(self, rows: Indices) -> dict[str, Any]:
        return _with_arrays(super().columns(rows)) if self._as_numpy else super().columns(rows)


def _with_arrays(sample: Sample) -> Sample:
    for name, value in sample.items():
        if isinstance(value, list) and value and set(map(type, value)) <= {int, float}:
            array = np.array(value)
            # Beside a fraction, a large integer would be rounded.
            if array.dtype.kind == "i" or all(type(number) is float or abs(number) <= 2**53 for number in value):
                sample[name] = array
    return sample
