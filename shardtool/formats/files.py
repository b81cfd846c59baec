"""Loose files, such as an ImageNet tree, read as if they had been packed into tars."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from shardtool.core import arrays, limits, urls
from shardtool.core.errors import Unreadable
from shardtool.core.samples import printable
from shardtool.engines import in_threads
from shardtool.formats import tar
from shardtool.formats.base import Description, Findings, LooseSample
from shardtool.formats.labels import LABEL, add_labels
from shardtool.formats.opening import OpenFile
from shardtool.formats.tar.building import new_member
from shardtool.formats.tar.headers import BLOCK
from shardtool.storage import Entry
from shardtool.storage.backend import Missing

if TYPE_CHECKING:
    import pyarrow as pa


def _sizes(sample: LooseSample) -> list[tuple[str, int]]:
    label = [] if sample.label is None else [(LABEL, len(str(sample.label)))]
    return [(field.lower(), entry.size) for field, entry in sample.files] + label


def _fault(sample: LooseSample) -> str | None:
    sizes = _sizes(sample)
    if len(dict(sizes)) < len(sizes):
        return f"{' and '.join(urls.name(entry.url) for _, entry in sample.files)} hold one field twice"
    if sum(size for _, size in sizes) > limits.SAMPLE_BYTES:
        return f"it is over the limit of {limits.SAMPLE_BYTES:,} bytes"
    for _, entry in sample.files:
        if entry.is_on_disk and not os.access(entry.url, os.R_OK):
            return (
                f"{entry.url} cannot be read ({'permission denied' if os.path.exists(entry.url) else 'a broken link'})"
            )
    return None


def _accept(row: int, fault: str | None, source: OpenFile, findings: Findings) -> bool:
    sample = source.file.loose[row]
    if fault:
        findings.bad_sample(source.file, f"sample {urls.name(str(sample.files[0][1].url))}", fault, row)
        return False
    for field, size in _sizes(sample):
        findings.count_field(printable(field), 1, size)
    if sample.label is not None or LABEL not in dict(sample.files):
        add_labels(findings.labels, LABEL, {sample.label: 1})
    return True


def describe(source: OpenFile, findings: Findings) -> Description:
    good = [each for row, each in enumerate(source.file.loose) if _accept(row, _fault(each), source, findings)]
    return Description(len(good), sum(BLOCK + size + -size % BLOCK for each in good for _, size in _sizes(each)))


def batches(source: OpenFile, findings: Findings) -> Iterator[pa.RecordBatch]:
    def read(entry: Entry) -> bytes:
        try:
            return source.reading.storage.read(entry)
        except (Missing, PermissionError) as error:
            raise Unreadable(entry.url, getattr(error, "strerror", None) or "it is gone or is a broken link") from None

    def pack(sample: LooseSample) -> bytes | str:
        """The sample's members, or what is wrong with it."""
        try:
            if fault := _fault(sample):
                return fault
            contents = [(field, read(entry)) for field, entry in sample.files]
        except Unreadable as error:
            return f"{error.url} cannot be read ({error.cause})"
        if sample.label is not None:
            contents.append((LABEL, b"%d" % sample.label))
        return b"".join(new_member(_encoded(f"{sample.key}.{field}"), data) for field, data in contents)

    samples = source.file.loose
    packed = map(pack, samples) if urls.is_local(source.file.entry.url) else in_threads(pack, samples)
    keys, contents, counts = [], [], []
    for row, (sample, outcome) in enumerate(zip(samples, packed, strict=True)):
        fault = outcome if isinstance(outcome, str) else None
        if _accept(row, fault, source, findings) and isinstance(outcome, bytes):
            keys.append(_encoded(sample.key))
            contents.append(outcome)
            counts.append(len(_sizes(sample)))
    if keys:
        yield tar.batch_of(arrays.from_bytes(keys), arrays.from_bytes(contents), np.array(counts))


def _encoded(name: str) -> bytes:
    return name.encode(errors="surrogateescape")
