"""One process's fetching, in the background. Processes that want the same shard leave it to the first."""

import contextlib
import dataclasses
import multiprocessing.util
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import Any

from shardtool.cache.files import Lock, Locks
from shardtool.cache.pool import Pool, Urgency
from shardtool.core.arguments import format_size
from shardtool.core.errors import Error, explaining_os_errors
from shardtool.core.progress import Meter
from shardtool.folder.fetching import Fetcher, NeededShard, Tally
from shardtool.partitioning.residency import FILES_AT_REST, FILES_IN_PASSING, passing_bytes, resting_bytes
from shardtool.storage import Storage

_POLL_SECONDS = 0.02  # Other processes cannot wake this one, so whatever waits for them polls.
_PATIENCE_SECONDS = 2.0  # before a shard that is not needed yet takes the place of a kept one
_SECONDS_TO_FINISH = 2.0  # DataLoader gives a worker five seconds to end.
_GROWTH_BYTES = 4096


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
    def __init__(self, folder: str, pool: Pool, storage: Storage, meter: Meter, connections: int) -> None:
        self.tally = Tally()
        self._pool = pool
        self._margins = (FILES_AT_REST + FILES_IN_PASSING) * pool.file_margin  # of a shard that is being fetched
        self._storage = storage
        self._fetcher = Fetcher(storage, _Daemons(connections), meter, thorough=False)
        self._at_once = connections
        self._locks = Locks(folder)
        self._changed = threading.Condition()
        self._roots: dict[int, str] = {}
        self._expected: dict[str, NeededShard] = {}
        self._demanded: dict[str, NeededShard] = {}  # A reader is waiting for these.
        self._pending: dict[str, NeededShard] = {}
        self._running: set[str] = set()
        self._failures: dict[str, BaseException] = {}
        self._sizes: dict[str, int] = {}  # of shards that have outgrown their estimate
        self._starved_since: float | None = None
        self._has_turn = self._is_dispatching = self._is_closed = False
        # Unlike `atexit`, this also runs in a DataLoader's workers.
        self.at_exit = multiprocessing.util.Finalize(None, self._close_at_exit, exitpriority=0)

    def expect(self, shards: Sequence[NeededShard]) -> None:
        """These are fetched in this order, and are spared from eviction as long as anything else can go."""
        with self._changed:
            before, self._expected = self._expected, {each.name: each for each in shards}
            for name in before.keys() - self._expected.keys():
                self._locks.release(Lock.WANTED, name)
                self._pending.pop(name, None)
            for name, shard in self._expected.items():
                if name not in before:
                    self._locks.share(Lock.WANTED, name)
                    self._pending[name] = shard
            self._wake()

    @contextlib.contextmanager
    def holding(self, shards: Sequence[NeededShard]) -> Iterator[None]:
        """Wait until the shards are there, and keep them from being evicted during the block.

        To avoid deadlock it locks none of them while it waits, unless it holds the TURN lock.
        """
        named = {each.name: each for each in shards}
        try:
            while missing := self._hold(named):
                self._await(named, missing)
            yield
        finally:
            for name in named:
                self._locks.release(Lock.READING, name)
            if self._demanded:
                self._end_demand()

    def _hold(self, shards: dict[str, NeededShard]) -> list[str]:
        for name in shards:
            self._locks.share(Lock.READING, name)
        missing = [name for name, shard in shards.items() if not shard.files.is_whole()]
        for name in missing if self._has_turn or not missing else shards:
            self._locks.release(Lock.READING, name)
        return missing

    def _await(self, shards: dict[str, NeededShard], missing: list[str]) -> None:
        with self._changed:
            if self._is_closed:
                raise Error("This process is ending, so its cache fetches no more shards.")
            self._demanded = shards
            for name in shards:
                self._locks.share(Lock.WANTED, name)
            for name in missing:
                self._failures.pop(name, None)  # The store may be back since the prefetch failed.
            self._pending = {name: shards[name] for name in missing if name not in self._running} | self._pending
            self._wake()
            while not (failed := [name for name in missing if name in self._failures]):
                if not any(name in self._pending or name in self._running for name in missing):
                    return
                is_starved = self._starved_since is not None and not self._running
                # Readers that evict each other's shards would never finish, so they take turns.
                if is_starved and not self._has_turn and self._locks.try_take(Lock.TURN):
                    self._has_turn = True
                    return
                self._changed.wait(_POLL_SECONDS)
            raise self._failures.pop(failed[0])

    def _end_demand(self) -> None:
        with self._changed:
            for name in self._demanded.keys() - self._expected.keys():
                self._locks.release(Lock.WANTED, name)
                self._pending.pop(name, None)
            self._locks.release(Lock.TURN)
            self._demanded, self._has_turn = {}, False

    def _wake(self) -> None:
        if self._pending and not self._is_dispatching and not self._is_closed:
            self._is_dispatching = True
            threading.Thread(target=self._dispatch, name="shardtool-prefetch", daemon=True).start()
        self._changed.notify_all()

    def _dispatch(self) -> None:
        with self._changed:
            while self._pending and not self._is_closed:
                is_starved = False
                for name in sorted(self._pending, key=lambda name: name not in self._demanded):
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
            self._failures[name] = error
            self._pending.pop(name, None)
            return True

    def _start(self, name: str, shard: NeededShard) -> bool:
        if name in self._running or not self._locks.try_take(Lock.FETCHING, name):
            return True  # It stays pending, since whoever is fetching it may be killed.
        try:
            if shard.files.is_whole():
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    os.utime(shard.files.offsets)  # It now counts as lately used.
                del self._pending[name]
                return True
            if os.path.lexists(shard.files.offsets):
                self._pool.discard(name)
            planned = resting_bytes(shard.dataset, shard.shard) + passing_bytes(shard.dataset, shard.shard)
            size = self._sizes.get(name, planned + self._margins)
            if self._has_turn and name in self._demanded:
                self._refuse_if_too_large(shard, size)
            if not self._pool.reserve(name, size, self._urgency(name)):
                return False
            del self._pending[name]
            self._running.add(name)
            threading.Thread(target=self._fetch, args=(name, shard, size), name="shardtool-fetch", daemon=True).start()
            return True
        finally:
            if name not in self._running:
                self._locks.release(Lock.FETCHING, name)

    def _urgency(self, name: str) -> Urgency:
        if name in self._demanded:
            return Urgency.WANTED if self._has_turn else Urgency.KEPT
        has_waited = self._starved_since is not None and time.monotonic() - self._starved_since > _PATIENCE_SECONDS
        return Urgency.KEPT if has_waited else Urgency.SPARE

    def _refuse_if_too_large(self, shard: NeededShard, size: int) -> None:
        held = (each.files.open() for each in self._demanded.values() if each.files.is_whole())
        needed = size + sum(
            each.data.size + each.offsets.size + FILES_AT_REST * self._pool.file_margin for each in held
        )
        if needed > self._pool.room:
            raise Error(
                f"Staging {shard.shard.path} takes {format_size(needed)}, more than was planned and than the cache's "
                f"{format_size(self._pool.room)}. Run `shardtool plan --from` with a larger --cache."
            )

    def _fetch(self, name: str, shard: NeededShard, reserved: int) -> None:
        used, tally, failure = self._margins, Tally(), None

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
                    tally = self._fetcher.fetch_one(self._located(shard), use)
                finally:
                    self._pool.settle(name)
        except BaseException as error:
            failure = error
        with self._changed:
            self._locks.release(Lock.FETCHING, name)
            self._running.remove(name)
            self.tally += tally
            if isinstance(failure, _Outgrown):
                self._sizes[name], self._pending[name] = used + used // 8, shard
            elif failure:
                self._failures[name] = failure
            self._wake()

    def _located(self, shard: NeededShard) -> NeededShard:
        """Locate the shard's dataset. This is put off so that a reader with all its shards needs no network."""
        if id(shard.dataset) not in self._roots:
            self._roots[id(shard.dataset)] = shard.dataset.locate(self._storage, shard.manifest_url)
        return dataclasses.replace(shard, root=self._roots[id(shard.dataset)])

    def abandon(self) -> None:
        """Close in the background. This does not wait, so the garbage collector may call it."""
        self._is_closed = True
        threading.Thread(target=self.close, name="shardtool-close", daemon=True).start()

    def _close_at_exit(self) -> None:
        # Only a worker has a successor that would want what is being fetched.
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
