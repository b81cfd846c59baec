"""One process's fetching, in the background. Processes that want the same shard leave it to the first."""

import contextlib
import itertools
import math
import multiprocessing.util
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import Any

from shardtool.cache.files import TURN_NAME
from shardtool.cache.locks import LockFile, is_cleaners_work
from shardtool.cache.pool import Pool, Urgency
from shardtool.cache.users import User
from shardtool.core.arguments import format_size
from shardtool.core.errors import Error, explaining_os_errors
from shardtool.core.progress import Meter
from shardtool.documents.staged_shards import MOST_COPIES, report_repair
from shardtool.folder.fetching import BadCopy, Fetcher, NeededShard, Tally
from shardtool.folder.turns import TAKEOVER_SECONDS
from shardtool.partitioning.residency import FILES_AT_REST, FILES_IN_PASSING, passing_bytes, resting_bytes
from shardtool.storage import Storage
from shardtool.storage.retries import usual_delay

_POLL_SECONDS = 0.02  # Other processes cannot wake this one, so whatever waits for them polls.
_PATIENCE_SECONDS = 2.0  # before a shard that is not needed yet takes the place of a kept one
_SECONDS_TO_FINISH = 2.0  # DataLoader gives a worker five seconds to end.
_GROWTH_BYTES = 4096
_WAITS_FOR_ALL = 3  # After these, a reader takes the shards that are there, or a busy cleaner could starve it.
_LOSSES_IN_A_ROW = 100  # of one shard's unfinished files


class _Daemons(Executor):
    """An executor of daemon threads. With ThreadPoolExecutor, Python would finish a whole block before it exits."""

    def __init__(self, count: int) -> None:
        self._slots = threading.Semaphore(count)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> "Future[Any]":
        future: Future[Any] = Future()

        def run() -> None:
            with self._slots:
                try:
                    future.set_result(function(*arguments, **options))
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=run, name="shardtool-download", daemon=True).start()
        return future


class _Outgrown(Exception):
    """A shard is larger than its manifest says, and there is no more room for it just now."""


class Prefetcher:
    def __init__(self, user: User, pool: Pool, storage: Storage, meter: Meter, connections: int) -> None:
        self.tally = Tally()
        self.repairs = 0
        self._pool = pool
        self._margins = (FILES_AT_REST + FILES_IN_PASSING) * pool.file_margin  # of a shard that is being fetched
        self._storage = storage
        self._fetcher = Fetcher(storage, _Daemons(connections), meter, thorough=False)
        self._at_once = connections
        self._user, self._leases = user, user.leases
        self._changed = threading.Condition()
        self._roots: dict[int, str] = {}
        self._expected: dict[str, NeededShard] = {}
        self._demanded: dict[str, NeededShard] = {}  # A reader is waiting for these.
        self._pending: dict[str, NeededShard] = {}
        self._running: set[str] = set()
        self._failures: dict[str, BaseException] = {}
        self._sizes: dict[str, int] = {}  # of shards that have outgrown their estimate
        self._losses: Counter[str] = Counter()
        self._bad_copies: Counter[str] = Counter()  # of each shard, since it was last whole
        self._starved_since: float | None = None
        self._turn: LockFile | None = None  # held by the one reader that may evict what others want
        self._is_dispatching = self._is_closed = False
        # Unlike `atexit`, this also runs in a DataLoader's workers.
        self.at_exit = multiprocessing.util.Finalize(None, self._close_at_exit, exitpriority=0)

    def expect(self, shards: Sequence[NeededShard]) -> None:
        """These are fetched in this order, and are spared from eviction as long as anything else can go."""
        with self._changed:
            before, self._expected = self._expected, {each.name: each for each in shards}
            self._pending |= {name: shard for name, shard in self._expected.items() if name not in before}
            self._let_go(before)
            self._wake()

    def _let_go(self, shards: dict[str, NeededShard]) -> None:
        """Tell the others what is wanted now, and drop those of these shards that no longer are."""
        self._user.want([*self._expected, *self._demanded])
        unwanted = [name for name in shards if name not in self._expected]
        for name in unwanted:
            self._pending.pop(name, None)
        self._pool.offer(unwanted)

    @contextlib.contextmanager
    def holding(self, shards: Sequence[NeededShard]) -> Iterator[Collection[str]]:
        """Wait until the shards are there, and keep them from being evicted during the block.

        It gives the names of those that it holds. They are fewer only if a cleaner keeps deleting the others.
        """
        named = {each.name: each for each in shards}
        holds: dict[str, LockFile] = {}
        try:
            self._user.want()
            for waits in itertools.count():
                for name, shard in named.items():
                    if name not in holds and (lock := self._hold(shard)):
                        holds[name] = lock
                if len(holds) == len(named) or (holds and waits >= _WAITS_FOR_ALL):
                    break
                missing = [name for name in named if name not in holds]
                while holds and not self._turn:  # Two readers that both held some while they waited could deadlock.
                    holds.popitem()[1].close()
                self._await(named, missing)
            for name in holds:
                self._bad_copies.pop(name, None)
            yield holds.keys()
        finally:
            for lock in holds.values():
                lock.close()
            if self._demanded:
                self._end_demand()

    def _hold(self, shard: NeededShard) -> LockFile | None:
        if (lock := self._pool.shard(shard.name).hold()) and not shard.files.is_whole():
            lock.close()
            return None
        return lock

    def _is_readable(self, shard: NeededShard) -> bool:
        if lock := self._hold(shard):
            lock.close()
        return lock is not None

    def _await(self, shards: dict[str, NeededShard], missing: list[str]) -> None:
        with self._changed:
            if self._is_closed:
                raise Error("This process is ending, so its cache fetches no more shards.")
            self._demanded = shards
            self._user.want([*self._expected, *shards])
            for name in missing:
                self._failures.pop(name, None)  # The store may be back since the prefetch failed.
            self._pending = {name: shards[name] for name in missing if name not in self._running} | self._pending
            self._wake()
            while not (failed := [name for name in self._failures if name in missing]):
                while missing and missing[-1] not in self._pending and missing[-1] not in self._running:
                    missing.pop()
                if not missing:
                    return
                # Readers that evict each other's shards would never finish, so they take turns.
                if self._starved_since is not None and not self._running and not self._turn and self._take_turn():
                    return
                self._changed.wait(_POLL_SECONDS)
            raise self._failures.pop(failed[0])

    def _take_turn(self) -> bool:
        try:
            self._turn = self._leases.try_take(f"{self._leases.folder}/{TURN_NAME}")
        except OSError as error:
            if not is_cleaners_work(error):
                raise
        return self._turn is not None

    def _end_demand(self) -> None:
        with self._changed:
            if self._turn:
                self._leases.release(self._turn)
            before, self._demanded, self._turn = self._demanded, {}, None
            self._let_go(before)

    def _wake(self) -> None:
        if self._pending and not self._is_dispatching and not self._is_closed:
            self._is_dispatching = True
            threading.Thread(target=self._dispatch, name="shardtool-prefetch", daemon=True).start()
        self._changed.notify_all()

    def _dispatch(self) -> None:
        with self._changed:
            while self._pending and not self._is_closed:
                is_starved = False
                for name in list(self._pending):  # Those that a reader is waiting for come first.
                    if len(self._running) >= self._at_once or (is_starved := not self._try(name)):
                        break
                self._starved_since = (self._starved_since or time.monotonic()) if is_starved else None
                self._changed.notify_all()
                if self._pending:
                    self._changed.wait(_POLL_SECONDS)
            self._is_dispatching, self._starved_since = False, None

    def _try(self, name: str) -> bool:
        """Try to start a fetch, and record any failure. Returns False only if there is no room for the shard."""
        try:
            with explaining_os_errors():
                return self._start(name, self._pending[name])
        except Exception as error:
            self._note_failure(self._pending.pop(name), error)
            return True

    def _note_failure(self, shard: NeededShard, failure: BaseException) -> None:
        name = shard.name
        if isinstance(failure, BadCopy) and self._bad_copies[name] < MOST_COPIES - 1:
            self._bad_copies[name] += 1
            self._pending = {name: shard} | self._pending
            return
        if is_cleaners_work(failure):
            self._losses[name] += 1
            if self._losses[name] < _LOSSES_IN_A_ROW:
                self._pending = {name: shard} | self._pending
                return
            del self._losses[name]
            failure = Error(
                f"The files of {shard.shard.path} were deleted {_LOSSES_IN_A_ROW} times before they were finished. "
                "Choose a folder that is cleaned less often."
            )
        self._failures[name] = failure

    def _start(self, name: str, shard: NeededShard) -> bool:
        files = self._pool.shard(name)
        if name not in self._running and self._is_readable(shard):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                os.utime(files.offsets)  # It now counts as lately used.
            del self._pending[name]
            return True
        if name in self._running or not (lease := self._leases.try_take(files.lease)):
            return True  # It stays pending, since whoever is fetching it may be killed or suspended.
        try:
            if os.path.lexists(files.offsets):
                self._pool.discard(name, unless=lambda: self._is_sound(shard))
                if os.path.lexists(files.offsets):
                    return True  # Another process has just finished it.
            files.disown_unfinished()
            planned = resting_bytes(shard.stored) + passing_bytes(shard.dataset, shard.shard)
            size = self._sizes.get(name, planned + self._margins)
            if self._turn and name in self._demanded:
                size = self._fitted(shard, size)
            if not self._pool.reserve(name, size, self._urgency(name), spared=self._demanded):
                return False
            threading.Thread(target=self._fetch, args=(shard, size, lease), name="shardtool-fetch", daemon=True).start()
            del self._pending[name]
            self._running.add(name)
            return True
        finally:
            if name not in self._running:
                self._leases.release(lease)

    def _is_sound(self, shard: NeededShard) -> bool:
        """Whether the shard may stay. If it is faulty and was not just evicted, this counts and reports a repair."""
        if (fault := shard.files.fault()) and os.path.lexists(shard.files.offsets):
            self._bad_copies[shard.name] += shard.files.version() is not None  # A missing file is a cleaner's work.
            if self._bad_copies[shard.name] > MOST_COPIES:
                del self._bad_copies[shard.name]
                raise Error(f"{fault}. It still failed after {MOST_COPIES} repairs, so check the disk.")
            self.repairs += 1
            report_repair(fault, shard.shard.path)
        return not fault and self._is_readable(shard)

    def _urgency(self, name: str) -> Urgency:
        starved = time.monotonic() - (self._starved_since or math.inf)
        if name in self._demanded and self._turn:
            return Urgency.READ if starved > TAKEOVER_SECONDS else Urgency.WANTED
        return Urgency.KEPT if name in self._demanded or starved > _PATIENCE_SECONDS else Urgency.SPARE

    def _fitted(self, shard: NeededShard, size: int) -> int:
        """`size`, cut to the room that the held shards leave. An estimate has margins, so the shard may yet fit."""
        held = (each.files.open() for each in self._demanded.values() if each.files.is_whole())
        taken = sum(each.data.size + each.offsets.size + FILES_AT_REST * self._pool.file_margin for each in held)
        if size + taken > self._pool.room and (shard.name in self._sizes or taken >= self._pool.room):
            raise Error(
                f"Staging {shard.shard.path} takes {format_size(size + taken)}, more than was planned and than the "
                f"cache's {format_size(self._pool.room)}. Run `shardtool plan --from` with a larger --cache."
            )
        return min(size, self._pool.room - taken)

    def _fetch(self, shard: NeededShard, reserved: int, lease: LockFile) -> None:
        name, used, tally, failure = shard.name, self._margins, Tally(), None

        def use(count: int) -> None:
            nonlocal used, reserved
            used += count
            if used > reserved:
                for reserved in (used + used // 8 + _GROWTH_BYTES, used):
                    if self._pool.reserve(name, reserved, Urgency.KEPT):
                        return
                raise _Outgrown

        try:
            with explaining_os_errors():
                try:
                    # The dataset is located only now, so that a reader with all its shards needs no network.
                    tally = self._fetcher.fetch_one(shard.located(self._storage, self._roots), use)
                finally:
                    self._pool.settle(name, has_lease=lease.is_in_place())
        except BaseException as error:
            failure = error
        if isinstance(failure, BadCopy) and self._bad_copies[name] < MOST_COPIES - 1:
            time.sleep(usual_delay(self._bad_copies[name]))
        with self._changed:
            with contextlib.suppress(OSError):  # The lease is unlocked even if its file cannot be removed.
                self._leases.release(lease)
            self._running.remove(name)
            self.tally += tally
            if isinstance(failure, _Outgrown):
                self._sizes[name], self._pending = used + used // 8, {name: shard} | self._pending
            elif failure:
                self._note_failure(shard, failure)
            else:
                self._losses.pop(name, None)
            self._wake()

    def abandon(self) -> None:
        """Close in the background. This does not wait, so the garbage collector may call it."""
        self._is_closed = True
        threading.Thread(target=self.close, name="shardtool-close", daemon=True).start()

    def _close_at_exit(self) -> None:
        # A worker lets its fetches finish, since the next epoch's workers will want those shards.
        if multiprocessing.parent_process() is None:
            self._fetcher.cancel()
        self.close()

    def close(self) -> None:
        """Stop fetching. Running fetches get a moment to finish, or the next epoch's workers would repeat them."""
        with self._changed:
            self._is_closed = True
            if not self._changed.wait_for(lambda: not self._running, _SECONDS_TO_FINISH):
                self._fetcher.cancel()
                self._changed.wait_for(lambda: not self._running, _SECONDS_TO_FINISH)
            self.at_exit.cancel()
            self._user.leave()
