"""Describing the first samples of a remote tar or JSON file. They are copied to a file that the parser then reads."""

import dataclasses
from dataclasses import dataclass, field
from typing import IO

from shardtool.formats import format_named
from shardtool.formats.base import Damaged, Description, Findings
from shardtool.formats.jsonl.splitting import RecordFinder
from shardtool.formats.opening import OpenFile
from shardtool.formats.partial import LEAST_READ, PartlyFetched, Unpacking
from shardtool.formats.tar.headers import BLOCK, END_OF_ARCHIVE, HARD_LINK, SYMBOLIC_LINK, members
from shardtool.formats.tar.samples import split_name
from shardtool.sources.label_samples import with_labels

_LEAST_SAMPLES = 4
_NEARLY_ALL = 0.999
_MOST_UNPACKED = 2**24  # of a compressed tar, whose large members cannot be stepped over


@dataclass
class Head:
    """Its `describe` serves for one file, and fills in the rest."""

    budget: int  # about how many bytes to read
    labels: int  # how many to sample
    share: float = 1  # of the file's bytes, which the samples that were read take up
    fetched: int = 0
    _has_links: bool = field(default=False, init=False)

    @property
    def is_whole(self) -> bool:
        return self.share == 1

    def describe(self, source: OpenFile, findings: Findings) -> Description:
        file, describe = source.file, format_named(source.file.format).describe
        if file.entry.size <= LEAST_READ:
            self.fetched = file.entry.size
            return with_labels(describe, self.labels, source, findings)
        remote = PartlyFetched(file, source.reading, most=self.budget // 4)
        with remote, source.temporary() as copy:
            stream = remote.unpacking()
            covered = (self._copy_tar if file.format == "tar" else self._copy_lines)(remote, stream, copy)
            if covered is not None:
                self.share = min(_NEARLY_ALL, covered * stream.packed_share() / file.entry.size)
            self.fetched = remote.ranges.fetched
            part = dataclasses.replace(file, entry=file.entry._replace(size=copy.seek(0, 2)), compression="", hash="")
            with OpenFile(part, source.reading, copy=copy) as head:
                description = with_labels(describe, self.labels, head, findings)
        if self._has_links and not self.is_whole:  # Their targets may come later, so their samples are not bad.
            description.rows += len(findings.skipped)
            findings.skipped.clear()
        return description

    def _copy_tar(self, source: PartlyFetched, stream: Unpacking, copy: IO[bytes]) -> int | None:
        """Returns where the copied samples end, or None if they are all. Large members are left as holes."""
        read_at, total = source.random_access(stream)
        samples, key, stop, is_cut = 0, b"", 0, False
        for kind, name, _, _, data, size in members(read_at, total):
            if (parts := split_name(name)) and parts[0] != key:
                spent = stop if source.file.compression else min(stop, source.ranges.fetched)
                if is_cut := samples >= _LEAST_SAMPLES and spent >= self.budget:
                    break
                samples, key = samples + 1, parts[0]
            self._has_links |= kind in (HARD_LINK, SYMBOLIC_LINK)
            source.spool(copy, read_at(data - stop + size * (size <= LEAST_READ), stop), stop)
            stop = data + size + -size % BLOCK
            if is_cut := bool(source.file.compression) and stop > _MOST_UNPACKED + self.budget:
                break
        if is_cut and not source.file.compression and any(source.read(total - BLOCK, total)):
            raise Damaged("it is cut short, since it lacks the blocks that end an archive")
        source.spool(copy, END_OF_ARCHIVE, stop)
        return stop if is_cut else None

    def _copy_lines(self, source: PartlyFetched, stream: Unpacking, copy: IO[bytes]) -> int | None:
        """Like `_copy_tar`. Each record keeps the number of its line, for messages."""
        finder, samples, size, line = RecordFinder(stream), 0, 0, 1  # type: ignore[arg-type]
        for records, numbers in finder:
            text = bytearray()
            for record, number in zip(records, numbers, strict=True):
                text += b"\n" * (number - line) + record + b"\n"
                line = max(line, number) + 1
            source.spool(copy, text, size)
            samples, size = samples + len(records), size + len(text)
            is_at_end = not source.file.compression and stream.tell() == source.file.entry.size
            if samples >= _LEAST_SAMPLES and stream.tell() >= self.budget and not is_at_end:
                return size if finder.verbatim else stream.tell()
        return None
