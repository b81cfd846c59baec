"""Local files appear whole or not at all, and durably."""

import errno
import multiprocessing
import os
import time

import pytest

import shardtool
from shardtool.storage import Storage
from shardtool.storage.local import opened_folder, try_lock
from tests.support.data import contents


def test_an_interrupted_write_keeps_the_old_file_and_leaves_nothing_else(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), Storage().create(f"{tmp_path}/a") as write:
        write(b"new")
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"a": b"old"}


def test_what_a_killed_writer_left_is_taken_over(tmp_path):
    (tmp_path / ".a.partial").write_bytes(b"a longer file")
    Storage().write(f"{tmp_path}/a", b"new")
    assert contents(tmp_path) == {"a": b"new"}


def test_data_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, os.listdir(tmp_path)))
    )
    Storage().write(f"{tmp_path}/a", b"new")
    assert synced == [((tmp_path / "a").stat().st_ino, [".a.partial"]), (tmp_path.stat().st_ino, ["a"])]


def test_a_file_that_changed_since_it_was_listed_is_not_read(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    (entry,) = Storage().walk(str(tmp_path))
    os.utime(tmp_path / "a", (1, 1))
    with pytest.raises(shardtool.Error, match="changed while it was being read"):
        Storage().read(entry)


def test_a_link_to_a_folder_above_is_refused(tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    with pytest.raises(shardtool.Error, match="loop is a link to a folder that contains it"):
        Storage().walk(str(tmp_path))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_process_that_the_caller_forked_does_not_keep_the_lock(tmp_path):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,), daemon=True)
    with opened_folder(str(tmp_path)) as first, opened_folder(str(tmp_path)) as second:
        assert try_lock(first) and not try_lock(second)
        child.start()
    try:
        with opened_folder(str(tmp_path)) as later:
            assert try_lock(later)
    finally:
        child.kill()
        child.join()


def test_a_name_that_nfs_has_cached_never_truncates_a_published_file(tmp_path):
    """To this machine, the temporary name still leads to the file that another machine has just renamed."""
    published = tmp_path / "a"
    published.write_bytes(b"finished")
    os.link(published, tmp_path / ".a.partial")
    with pytest.raises(KeyboardInterrupt), Storage().create(str(published)) as write:
        write(b"half")
        raise KeyboardInterrupt
    assert published.read_bytes() == b"finished"


def refusing(number):
    def refuse(*arguments):
        raise OSError(number, os.strerror(number))

    return refuse


def test_a_cluster_file_system_without_locks_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", refusing(524))
    Storage().write(str(tmp_path / "a"), b"data")
    assert (tmp_path / "a").read_bytes() == b"data"


def test_a_mounted_bucket_that_cannot_rename_is_named_as_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "replace", refusing(errno.ENOSYS))
    with pytest.raises(shardtool.Error, match=r"cannot rename files.*such as s3://"):
        Storage().write(str(tmp_path / "a"), b"data")
    assert not list(tmp_path.iterdir())


def test_a_file_that_is_not_synced_gets_writes_of_any_size_whole(tmp_path):
    parts = [os.urandom(size) for size in (0, 5, 2**16 - 5, 2**16, 1, 0, 200_000, 7)]
    with Storage().create(f"{tmp_path}/a", durable=False) as write:
        for part in parts:
            write(part)
    assert contents(tmp_path) == {"a": b"".join(parts)}
