"""What the reader does when a shard cannot be read: it fetches a new copy, or else says why that cannot help."""

import contextlib
import errno
import functools
import os
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from shardtool.core.errors import Error, explaining_os_errors
from shardtool.core.runs import find_run
from shardtool.documents.shard_files import ShardFile
from shardtool.documents.staged_shards import MOST_COPIES, LocalShare, StagedShard, report_repair
from shardtool.order.numbering import RowFinder
from shardtool.reader.layouts.base import Unrepresentable

T = TypeVar("T")

_CONNECTIONS = 8
_MOST_REOPENINGS = 100  # for one read, after a file went missing that is back by now
# Failures that say nothing against the file.
_ADVICE = {
    errno.EMFILE: "This process has too many files open. Close some, or raise `ulimit -n`.",
    errno.ENFILE: "This machine has too many files open. Close some, or raise fs.file-max.",
    errno.ENOMEM: "This process is out of memory or of memory maps. Free some, or raise vm.max_map_count.",
    errno.EACCES: "Check its permissions.",
    errno.EPERM: "Check its permissions.",
}


class Faults(Exception):
    """These shards could not be read. `Mender.persist` catches it."""

    def __init__(self, by_shard: dict[int, Exception]) -> None:
        # Tracebacks would keep the reader, and so its lock on the folder, until Python collects cycles.
        self.by_shard = {shard: failure.with_traceback(None) for shard, failure in by_shard.items()}


class Mender:
    """Other processes may be mending the same shards, and only the first fetches each."""

    def __init__(self, share: LocalShare, finder: RowFinder, storage_options: Mapping[str, Any] | None) -> None:
        self._share = share
        self._finder = finder
        self._storage_options = storage_options
        self._repairs: Counter[int] = Counter()  # by process, so that a forked worker does not report its parent's

    def newly_repaired(self) -> int:
        return self._repairs.pop(os.getpid(), 0) if self._repairs else 0  # which saves each batch a system call

    def persist(self, read: Callable[[], T], forget: Callable[[int], None]) -> T:
        """What `read` returns. Whenever it raises Faults, those shards are mended and forgotten, and it is repeated."""
        rounds: Counter[tuple[str, str]] = Counter()  # of each staged file, by what came of them
        discarded = None  # what was wrong with a shard that the cache is to fetch again
        while True:
            try:
                return read()
            except Faults as faults:
                failures = faults.by_shard
            except Error as error:
                if not discarded:
                    raise
                raise self._unmended(discarded, error) from error
            for shard, failure in failures.items():
                found = self._mend(shard, failure, rounds)
                discarded = found if self._share.manifest.cache else None
                forget(shard)

    def _mend(self, shard: int, failure: Exception, rounds: Counter[tuple[str, str]]) -> str | None:
        """Returns what it has found wrong. If the files are sound by now, it is enough to open them again."""
        stored, files, version, fault = self._examined(shard)
        original = stored.shard.path
        # Another process may have mended the shard since this one failed, and that must not use up its repairs.
        kind = "repaired" if fault else "back" if isinstance(failure, FileNotFoundError) else "unexplained"
        rounds[files.stem, kind] += 1
        is_over = rounds[files.stem, kind] > (_MOST_REOPENINGS if kind == "back" else MOST_COPIES)
        if is_over or (not fault and getattr(failure, "errno", 0) in _ADVICE):
            raise self._explained(files, original, fault, failure)
        if not fault:
            return None
        found, is_cached = f"{fault}. It holds {original}.", bool(self._share.manifest.cache)
        if not is_cached and not self._was_staged(files):
            raise Error(f"{found} Run: {self._share.stage_command()}")
        try:
            with explaining_os_errors(self._share.folder.path):
                is_first = _discard(files, version) if is_cached else self._fetch(stored, files)
        except Error as error:
            raise self._unmended(found, error) from error
        if is_first:
            self._repairs[os.getpid()] += 1
            report_repair(fault, original)
        return found

    def _examined(self, shard: int) -> tuple[ShardFile, StagedShard, object, str | None]:
        """One of the shard's files that is at fault, with its version and that fault, or else the first of them."""
        for stored, files in reversed(self._share.files(*find_run(self._finder.first_shards, shard))):
            try:
                version, fault = files.version(), files.fault(thorough=True)
            except OSError as error:
                raise self._explained(files, stored.shard.path, None, error) from None
            if fault:
                break
        return stored, files, version, fault

    def _was_staged(self, files: StagedShard) -> bool:
        """Manifests that stage different files may share a marker. If it is empty or gone, it rules nothing out."""
        folder, names = self._share.folder, []
        marker = folder.marker_path(folder.identity(self._share.manifest), self._share.node)
        with contextlib.suppress(OSError), open(marker, errors="replace") as file:
            names = file.read().split()
        return not names or os.path.basename(files.stem) in names

    def _fetch(self, stored: ShardFile, files: StagedShard) -> bool:
        """False if another process was first."""
        from shardtool.cache.locks import is_cleaners_work
        from shardtool.core.progress import Meter
        from shardtool.folder.fetching import BadCopy, NeededShard, Tally, fetch_all  # It loads the parsers.
        from shardtool.storage import Storage
        from shardtool.storage.retries import usual_delay

        storage = Storage(self._storage_options).patient()
        located = NeededShard(stored, self._share.url, files, self._has_links).located(storage, {})
        fetch = functools.partial(fetch_all, [located], storage, _CONNECTIONS, 1, Meter(None, "", 0))
        for failures in range(MOST_COPIES - 1):
            try:
                return fetch() != Tally()
            except (Error, OSError) as error:
                if isinstance(error, BadCopy):
                    time.sleep(usual_delay(failures))
                elif not is_cleaners_work(error):
                    raise
        return fetch() != Tally()

    @functools.cached_property
    def _has_links(self) -> bool:
        return self._share.has_links()

    def _unmended(self, found: str, error: Error) -> Error:
        return Error(f"{found} Fetching it again failed: {error} Then run: {self._share.stage_command()} --verify")

    def _explained(self, files: StagedShard, original: str, fault: str | None, failure: Exception) -> Error:
        if isinstance(failure, Unrepresentable) and not fault:
            return Error(f"{original}: {failure}. Leave it out with `plan --columns`.")
        is_missing = fault.endswith(" is missing") if fault else isinstance(failure, FileNotFoundError)
        suspects = "the disk, and whether a cleaner deletes files there" if is_missing else "the disk"
        check = f"{suspects}. Then run: {self._share.stage_command()} --verify"
        if fault:
            return Error(f"{fault}. It holds {original}. It still failed after {MOST_COPIES} repairs, so check {check}")
        path = getattr(failure, "filename", None) or next(filter(os.path.exists, files.data_paths), files.offsets)
        cause = getattr(failure, "strerror", None) or failure
        advice = _ADVICE.get(getattr(failure, "errno", 0), f"Check {check}")
        return Error(f"{path} cannot be read ({cause}). It holds {original}. {advice}")


def _discard(files: StagedShard, version: object) -> bool:
    """Without its offsets file, a cache fetches the shard again. False if it was evicted or replaced meanwhile."""
    with contextlib.suppress(FileNotFoundError):
        if files.version() == version:
            os.unlink(files.offsets)
            return True
    return False
