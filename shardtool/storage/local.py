"""The local file system."""

import contextlib
import ctypes
import errno
import fcntl
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from shardtool.core.errors import Error, explaining_os_errors
from shardtool.core.urls import Entry, is_local
from shardtool.storage.backend import (
    PIECE_BYTES,
    Backend,
    Bytes,
    Fence,
    NameFilter,
    Sink,
    Write,
    changed,
    link_loop,
    missing,
)

PARTIAL_SUFFIX = ".partial"
USUAL_MODE = 0o666  # less the umask
_ENOTSUPP = 524  # the kernel's own number, which some cluster file systems let through
_WRITEBACK_BYTES = 8 * 2**20
_CACHED_WRITE_BYTES = 2**16
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)


def partial_path(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}{PARTIAL_SUFFIX}")


def entry_of(path: str, status: os.stat_result) -> Entry:
    return Entry(path, status.st_size, str(status.st_mtime_ns))


def check_unchanged(entry: Entry, descriptor: int) -> None:
    if entry.version and entry_of(entry.url, os.fstat(descriptor)) != entry:
        raise changed(entry.url)


def mode_within(models: Iterable[str], folder: str) -> int:
    """A mode for a new file in `folder`. It grants nobody an access that one of the local files `models` denies."""
    while not os.path.exists(folder):
        folder = os.path.dirname(folder) or "."
    parent, mode = os.stat(folder), USUAL_MODE
    group = parent.st_gid if parent.st_mode & stat.S_ISGID else os.getegid()
    for path in filter(is_local, models):
        with contextlib.suppress(OSError):
            model = os.stat(path)
            # If the model has another group, the new file's group gets only what the model grants to others.
            mode &= model.st_mode & (0o077 if model.st_gid == group else 0o007 | (model.st_mode & 0o007) << 3)
    return mode | 0o600


def remove_file(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def try_lock(descriptor: int, *, shared: bool = False, if_unsupported: bool = True) -> bool:
    """Take a lock that the kernel releases when its holder dies."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        # Some cluster file systems are mounted without locks, and NFS cannot lock a folder.
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EBADF, _ENOTSUPP):
            raise
        return if_unsupported
    return True


def is_at(descriptor: int, path: str) -> bool:
    """Whether an open file still has that name."""
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


def wait_for_lock(descriptor: int, while_waiting: Callable[[], object] = lambda: None, *, shared: bool = False) -> None:
    # Polling, since a thread blocked in flock could not be cancelled.
    while not try_lock(descriptor, shared=shared):
        while_waiting()
        time.sleep(0.05)


@contextlib.contextmanager
def opened_folder(folder: str) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        _unlock_and_close(descriptor)


def _unlock_and_close(descriptor: int) -> None:
    # Closing alone would leave the lock with any process that the caller has forked meanwhile.
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def sync_folder(folder: str) -> None:
    """Make renames durable. Not every file system can."""
    with opened_folder(folder) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise


def write_at(descriptor: int, data: Bytes, offset: int, *, write_back: bool = False) -> None:
    view = memoryview(data).cast("B")
    start = offset
    while view:
        written = os.pwrite(descriptor, view, offset)
        view, offset = view[written:], offset + written
    first, last = start // _WRITEBACK_BYTES, offset // _WRITEBACK_BYTES
    if write_back and last > first and _sync_file_range:
        # The disk starts now and works beside the CPU, so the final fsync has little left to wait for.
        span = ctypes.c_int64(first * _WRITEBACK_BYTES), ctypes.c_int64((last - first) * _WRITEBACK_BYTES)
        _sync_file_range(descriptor, *span, 2)


def _rename(source: str, target: str) -> None:
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP, _ENOTSUPP):
            raise
        raise Error(
            f"Cannot write {target}: its file system cannot rename files, so none could appear whole. If it is a "
            "mounted bucket, name the bucket by its URL, such as s3://. Otherwise choose another folder."
        ) from None


class LocalUpload:
    """Writes under a temporary name, then renames.

    The temporary name is fixed and locked. So writers of one file take turns. The next one removes
    whatever a killed writer left or, with `resume`, carries on in it.
    """

    def __init__(
        self,
        path: str,
        scratch: str | None = None,
        durable: bool = True,
        while_waiting: Callable[[], object] = lambda: None,
        resume: bool = False,
        mode: int = USUAL_MODE,
    ) -> None:
        self._path = path
        self._durable = durable
        self._size = 0
        folder, name = os.path.split(path)
        self.temporary = partial_path(os.path.join(scratch or folder, name))
        os.makedirs(folder, exist_ok=True)
        os.makedirs(scratch or folder, exist_ok=True)
        self._mode = mode & mode_within([path], scratch or folder)
        self.descriptor = self._open_locked(while_waiting, resume)

    def _open_locked(self, while_waiting: Callable[[], object], resume: bool) -> int:
        while True:
            with contextlib.ExitStack() as on_failure:
                descriptor, is_new = self._open()
                on_failure.callback(os.close, descriptor)
                wait_for_lock(descriptor, while_waiting)
                # The previous holder may have renamed or removed the file that we locked.
                if is_at(descriptor, self.temporary):
                    if is_new or resume:
                        on_failure.pop_all()
                        return descriptor
                    # It is never truncated: NFS may have cached this name for a file that is published by now.
                    remove_file(self.temporary)

    def _open(self) -> tuple[int, bool]:
        """The temporary file, and whether this call made it."""
        flags = os.O_RDWR | os.O_NOFOLLOW
        while True:
            with contextlib.suppress(FileExistsError):
                return os.open(self.temporary, flags | os.O_CREAT | os.O_EXCL, self._mode), True
            with contextlib.suppress(FileNotFoundError):
                return os.open(self.temporary, flags), False

    def write(self, data: Bytes) -> None:
        self.write_at(data, self._size)
        self._size += memoryview(data).nbytes

    def write_at(self, data: Bytes, offset: int) -> None:
        with explaining_os_errors(self._path):
            write_at(self.descriptor, data, offset, write_back=self._durable)

    def check_in_place(self) -> None:
        """A cleaner or a successor may have deleted the temporary file. Its name may then be another writer's."""
        if not is_at(self.descriptor, self.temporary):
            raise FileNotFoundError(errno.ENOENT, "It was deleted while it was being written", self.temporary)

    def commit(self, path: str | None = None) -> None:
        with explaining_os_errors(self._path):
            if self._durable:
                os.fsync(self.descriptor)
            self.check_in_place()
            _rename(self.temporary, path or self._path)
            self.close()
            if self._durable:
                sync_folder(os.path.dirname(self._path))

    def abort(self) -> None:
        if self.descriptor >= 0:
            with contextlib.suppress(OSError):
                if is_at(self.descriptor, self.temporary):
                    os.unlink(self.temporary)
                    os.ftruncate(self.descriptor, 0)  # A process that was forked meanwhile still has it open.
            self.close()

    def close(self) -> None:
        """Without `commit` or `abort`, this leaves the unfinished file for a writer that resumes."""
        descriptor, self.descriptor = self.descriptor, -1
        _unlock_and_close(descriptor)


class _UncachedUpload(LocalUpload):
    """Frees each page once it is on the disk. A dataset would otherwise push its own sources out of the page cache."""

    def write(self, data: Bytes) -> None:
        before = self._size
        super().write(data)
        if self._size // _WRITEBACK_BYTES > before // _WRITEBACK_BYTES:
            self._free_pages(before - before % _WRITEBACK_BYTES)

    def close(self) -> None:
        self._free_pages(self._size)
        super().close()

    def _free_pages(self, stop: int) -> None:
        """Drop the pages before `stop` from the page cache. The kernel skips those that it is still writing."""
        if stop >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):
                os.posix_fadvise(self.descriptor, 0, stop, os.POSIX_FADV_DONTNEED)


class _CachedUpload(LocalUpload):
    """A file that stays in the page cache. Small writes let the kernel fill the gaps in its memory.

    A large write takes a large free block. Virtual machines hand those back to their host, and getting them again
    can take ten times as long as the write.
    """

    def write(self, data: Bytes) -> None:
        view = memoryview(data).cast("B")
        for start in range(-(self._size % _CACHED_WRITE_BYTES), len(view), _CACHED_WRITE_BYTES):
            super().write(view[max(0, start) : start + _CACHED_WRITE_BYTES])


@contextlib.contextmanager
def create(path: str, fence: Fence | None, scratch: str | None, durable: bool, mode: int) -> Iterator[Write]:
    upload = (_UncachedUpload if durable else _CachedUpload)(path, scratch, durable, mode=mode)
    try:
        yield upload.write
        if fence:
            fence()
        upload.commit()
    except BaseException:
        upload.abort()
        raise


def remove_empty_folders(folder: str) -> None:
    for path, _, _ in os.walk(folder, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(path)


class LocalBackend(Backend):
    def stat(self, url: str) -> Entry | None:
        try:
            status = os.stat(url)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                return None
            raise
        return entry_of(url, status) if stat.S_ISREG(status.st_mode) else None

    def walk(self, folder: str) -> list[Entry]:
        return list(self._walk(folder, ())) if os.path.isdir(folder) else []

    def _walk(self, folder: str, above: tuple[str, ...]) -> Iterator[Entry]:
        real = os.path.realpath(folder)
        if real in above:
            raise link_loop(folder)
        for child in self.children(folder, bool):
            if isinstance(child, str):
                yield from self._walk(child, (*above, real))
            else:
                yield child

    def children(self, folder: str, wanted: NameFilter, name_start: str = "") -> list[Entry | str]:
        try:
            with os.scandir(folder) as listing:
                chosen = [child for child in listing if wanted(child.name)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        found: list[Entry | str] = []
        for child in chosen:
            with contextlib.suppress(FileNotFoundError):
                # Pipes, sockets and devices are left out, since opening one could block for ever.
                # A broken link is listed as itself, so that reading it fails by name and no sample is lost in silence.
                if child.is_dir():
                    found.append(child.path)
                elif child.is_file() or not os.path.exists(child.path):
                    found.append(entry_of(child.path, child.stat(follow_symlinks=child.is_file())))
        return found

    def receive(
        self, entry: Entry, start: int, stop: int, sink: Sink, any_thread: bool = False, piece_bytes: int = PIECE_BYTES
    ) -> None:
        try:
            descriptor = os.open(entry.url, os.O_RDONLY)
        except FileNotFoundError:
            raise missing(entry.url) from None
        try:
            while start < stop:
                piece = os.pread(descriptor, min(piece_bytes, stop - start), start)
                if not piece:
                    raise changed(entry.url)
                sink(piece)
                start += len(piece)
            check_unchanged(entry, descriptor)
        finally:
            os.close(descriptor)

    def move(self, entry: Entry, url: str) -> bool:
        os.makedirs(os.path.dirname(url), exist_ok=True)
        _rename(entry.url, url)
        sync_folder(os.path.dirname(url))
        return True

    def remove(self, urls: Sequence[str]) -> None:
        for url in urls:
            remove_file(url)
