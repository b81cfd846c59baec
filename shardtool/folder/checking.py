"""Working out the checks of a staged shard's samples, from its data file and its offsets."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash

from shardtool.core.mapping import Mapped
from shardtool.core.runs import Indices, by_value
from shardtool.documents import checks
from shardtool.documents.staged_shards import Arrays, Damage, StagedReceipt, StagedShard, encode_offsets
from shardtool.storage.local import LocalUpload

_PIECE_BYTES = 2**20
_ROWS_AT_ONCE = 2**16

RangeChecks = Callable[[Any, Indices, Indices], Indices]


def with_checks(receipt: StagedReceipt, arrays: Arrays, descriptor: int) -> Arrays:
    """Compare the file's own hash afterwards, if it may have been damaged since it was last compared."""
    more = {}
    if receipt.layout == "tar":
        first_members, key_starts = arrays["samples"].reshape(-1, 2).T
        fields, starts, stops = arrays["members"].reshape(-1, 3).T
        keys = checks.hashes_in(arrays["keys"].data, key_starts[:-1], np.diff(key_starts))
        payloads = _of_ranges(descriptor, starts, stops - starts, checks.hashes_in)
        found = checks.of_tar_samples(keys, first_members, fields, payloads)
    elif receipt.layout == "jsonl":
        found = _of_ranges(descriptor, arrays["starts"][:-1], np.diff(arrays["starts"]) - 1, checks.hashes_in)
    elif receipt.layout == "rows":
        found = _of_records(receipt, arrays, descriptor)
    else:
        starts = np.arange(0, receipt.data_bytes, checks.BLOCK_BYTES)
        found = _of_ranges(descriptor, starts, np.diff(starts, append=receipt.data_bytes), checks.sums_in)
        more["headers"] = _header_blocks(descriptor, len(starts))
    return {**arrays, **more, "checks": found.astype(checks.CHECK, copy=False)}


def _of_records(receipt: StagedReceipt, arrays: Arrays, descriptor: int) -> Any:
    import pyarrow as pa

    from shardtool.documents.records import RecordLayout

    varies = RecordLayout(pa.ipc.read_schema(pa.py_buffer(arrays["schema"]))).varies
    found = np.empty(receipt.rows, checks.CHECK)
    for first in range(0, receipt.rows, _ROWS_AT_ONCE):  # A shard may have very many rows, and no list of them.
        rows = np.arange(first, min(first + _ROWS_AT_ONCE, receipt.rows) + 1)
        entries = arrays["starts"][rows] if "starts" in arrays else 2 * rows * (receipt.data_bytes // receipt.rows)
        starts = entries >> 1
        contents = _of_ranges(descriptor, starts[:-1], np.diff(starts), checks.hashes_in if varies else checks.sums_in)
        found[rows[:-1]] = checks.of_records(contents, entries[:-1] & 1)
    return found


def _header_blocks(descriptor: int, count: int) -> Indices:
    """The blocks of an Arrow file that hold anything but the bodies of its record batches."""
    mapped, is_header = Mapped(descriptor), np.ones(count, np.bool_)
    for batch in mapped.batches():
        buffers = [each for column in batch.columns for each in column.buffers() if each is not None and each.size]
        start = min((each.address - mapped.address for each in buffers), default=0)
        stop = max((each.address + each.size - mapped.address for each in buffers), default=0)
        is_header[-(-start // checks.BLOCK_BYTES) : stop // checks.BLOCK_BYTES] = False
    return np.flatnonzero(is_header)


def _of_ranges(descriptor: int, starts: Indices, sizes: Indices, of_buffer: RangeChecks) -> Indices:
    """The file is read a piece at a time, so neither it nor a giant sample has to fit in memory."""
    found, is_long = np.empty(len(starts), np.int64), sizes > _PIECE_BYTES
    buffer = memoryview(bytearray(2 * _PIECE_BYTES))

    def read(start: int, stop: int) -> memoryview:
        os.preadv(descriptor, [buffer[: stop - start]], start)  # A file that is cut fails its own hash.
        return buffer[: stop - start]

    for piece, places in by_value(np.where(is_long, -1, starts // _PIECE_BYTES)):
        if piece >= 0:
            first, stop = int(starts[places].min()), int((starts[places] + sizes[places]).max())
            found[places] = of_buffer(read(first, stop), starts[places] - first, sizes[places])
    for place in np.flatnonzero(is_long).tolist():
        digest, stop = xxhash.xxh3_64(), int(starts[place] + sizes[place])
        for start in range(starts[place], stop, _PIECE_BYTES):
            digest.update(read(start, min(start + _PIECE_BYTES, stop)))
        found[place] = digest.intdigest() % 2**32
    return found


def add_checks(files: StagedShard, mode: int) -> str | None:
    """Give checks to a shard that an earlier release staged. If it is not sound, return what is wrong instead."""
    with contextlib.ExitStack() as held:
        offsets = LocalUpload(files.offsets, mode=mode)  # which locks the shard
        held.callback(offsets.abort)
        if fault := files.fault(thorough=True):
            return fault
        try:
            shard = files.open()
            if shard.receipt.has_checks:
                return None  # Another process was first.
            data = held.enter_context(open(shard.data.path, "rb", buffering=0))
            arrays = with_checks(shard.receipt, shard.read_arrays(), data.fileno())
        except (Damage, FileNotFoundError) as error:  # A cache has evicted it meanwhile.
            return str(error)
        if fault := files.fault(thorough=True):  # Damage in between would otherwise pass for sound from now on.
            return fault
        for block in encode_offsets(shard.receipt, arrays):
            offsets.write(block)
        offsets.commit()
    return None
