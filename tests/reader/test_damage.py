"""Whatever happens to a staged file that cannot be fetched again, the reader names the true cause.

Each case could crash, so each is a process.
"""

import errno
import functools
import itertools
import os
import random
import resource
import shutil
import signal
from pathlib import Path

import pyarrow as pa
import pytest

import shardtool
from shardtool.documents.staged_shards import StagedShard
from shardtool.reader import files
from tests.support.cases import sampled
from tests.support.cluster import Cluster
from tests.support.data import flat, make_source, write_table
from tests.support.schemas import random_source

SAMPLES = 6000  # enough for offsets files that are too large to be verified when they are opened
LAYOUTS = {"tar": "tar", "jsonl": "jsonl", "rows": "parquet", "arrow": "arrow"}


def outcome(action):
    """The message of the Error that `action` raises in a child process, or "" if it raises none."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            action()
        except BaseException as error:
            os.write(
                writing, (str(error) if isinstance(error, shardtool.Error) else f"CRASH {error!r}").encode()[:4000]
            )
        os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        message = pipe.read()
    status = os.waitpid(child, 0)[1]
    assert not status, signal.Signals(os.WTERMSIG(status))
    assert not message.startswith("CRASH"), message
    return message


pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def build(folder, layout):
    source = make_source(folder / "raw", [SAMPLES], LAYOUTS[layout], width=100)
    shardtool.reshard(source, folder / "even", nodes=1, shards=2, jobs=1)
    if layout != "arrow":  # Links are made for each copy.
        Cluster(folder / "even/manifest.json", folder)
    shutil.rmtree(source)
    return folder


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return functools.cache(lambda layout: build(tmp_path_factory.mktemp("damage"), layout))


@pytest.fixture(params=LAYOUTS)
def made(request, built):
    return built(request.param), request.param


@pytest.fixture
def cluster(made, tmp_path):
    shutil.copytree(made[0], tmp_path, dirs_exist_ok=True)
    cluster = Cluster(tmp_path / "even/manifest.json", tmp_path, link=made[1] == "arrow")
    if made[1] != "arrow":  # Damage to a linked file is damage to the original.
        shutil.rmtree(tmp_path / "even/shards")
    return cluster


def first_shard(cluster):
    offsets = min(cluster.folders[0].glob("shards/*.idx"))
    (data,) = set(offsets.parent.glob(f"{offsets.stem}.*")) - {offsets}
    return StagedShard(str(offsets.with_suffix("")), (data.suffix[1:],), SAMPLES // 2).open()


def overwrite(path, at, data):
    before = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(at)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("made", ["tar", "jsonl", "rows"], indirect=True)
@sampled("value", [-1, -(2**63), 2**63 - 1, 2**40, 0], one_in=3)
@pytest.mark.parametrize("batch_size", [8, 1000])
def test_a_damaged_offset_blames_the_offsets(cluster, value, batch_size):
    shard = first_shard(cluster)
    at = shard.array("samples" if shard.receipt.layout == "tar" else "starts")[0] + 16 * 700
    overwrite(shard.offsets.path, at, value.to_bytes(8, "little", signed=True) * 2)
    message = outcome(lambda: list(cluster.readers(batch_size)[0]))
    assert message.startswith(f"{shard.offsets.path} is damaged. It holds shards/shard-0000"), message
    assert "Then run: shardtool stage" in message


@pytest.mark.parametrize("made", ["tar"], indirect=True)
@pytest.mark.parametrize("column", range(3))
@sampled("value", [-1, 2**63 - 1, 2**40], one_in=3)
def test_a_damaged_member_blames_the_offsets(cluster, column, value):
    shard = first_shard(cluster)
    overwrite(
        shard.offsets.path, shard.array("members")[0] + 24 * 700 + 8 * column, value.to_bytes(8, "little", signed=True)
    )
    assert outcome(lambda: list(cluster.readers(1000)[0])).startswith(f"{shard.offsets.path} is damaged")


@pytest.mark.parametrize("made", ["jsonl", "rows", "arrow"], indirect=True)
def test_damaged_data_blames_the_data_file(cluster):
    shard = first_shard(cluster)
    overwrite(shard.data.path, shard.data.size // 2, b"\xff" * 300)
    message = outcome(lambda: list(cluster.readers(1000)[0]))
    assert message.startswith(f"{shard.data.path} is damaged") and message.endswith("--verify")


@pytest.mark.parametrize("batch_size", [4, 500])
@sampled("share", [0.999, 0, 0.5], one_in=3)
def test_a_file_that_is_cut_in_mid_epoch_gives_no_wrong_sample(cluster, batch_size, share):
    expected, data = flat(cluster.readers(batch_size)[0]), first_shard(cluster).data

    def read_on():
        for step, batch in enumerate(cluster.readers(batch_size)[0]):
            assert batch == expected[step * batch_size : (step + 1) * batch_size]
            if step == 5:
                os.truncate(data.path, int(data.size * share))

    assert outcome(read_on).startswith(f"{data.path} has {int(data.size * share):,} bytes, not {data.size:,}")


@pytest.mark.parametrize("batch_size", [4, 500])
@pytest.mark.parametrize("made", ["tar", "rows"], indirect=True)
@pytest.mark.parametrize("name", ["data", "offsets"])
def test_a_cut_is_no_crash(cluster, batch_size, name):
    victim = getattr(first_shard(cluster), name).path

    def read_on():
        for step, _ in enumerate(cluster.readers(batch_size)[0]):
            if step == 5:
                os.truncate(victim, 0)

    assert outcome(read_on).startswith(victim)


@pytest.mark.parametrize("made", ["tar", "rows", "arrow"], indirect=True)
def test_a_page_that_cannot_be_read_is_no_crash_while_reads_reach_the_disk(cluster, monkeypatch):
    monkeypatch.setattr(files, "_pages_from_disk", itertools.count(step=10**6).__next__)
    victim = first_shard(cluster).data

    def read_on():
        for step, _ in enumerate(cluster.readers(8)[0]):
            if step == 5:
                os.truncate(victim.path, victim.size // 2)

    assert outcome(read_on).startswith(victim.path)


@pytest.mark.parametrize("made", ["tar", "rows"], indirect=True)
def test_a_disk_that_fails_is_named(cluster, monkeypatch):
    victim, pread = first_shard(cluster).data.path, os.pread

    def failing(descriptor, size, start):
        if os.readlink(f"/proc/self/fd/{descriptor}") == victim:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return pread(descriptor, size, start)

    monkeypatch.setattr(os, "pread", failing)
    monkeypatch.setattr(files, "are_readable", lambda addresses: False)  # as the kernel answers for such a page
    assert outcome(lambda: list(cluster.readers(8)[0])).startswith(f"{victim} cannot be read (Input/output error)")


def test_running_out_of_descriptors_does_not_blame_the_files(cluster):
    def starved():
        (reader,) = cluster.readers(8)
        len(reader)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        list(reader)

    message = outcome(starved)
    assert "(Too many open files)" in message and "ulimit -n" in message and "shardtool stage" not in message


@pytest.mark.parametrize("made", ["rows"], indirect=True)
@pytest.mark.parametrize("name", ["data", "offsets"])
def test_a_file_without_permission_says_so(cluster, name):
    victim = Path(getattr(first_shard(cluster), name).path)
    list(cluster.readers(8)[0])  # so that the child has nothing left to import
    victim.chmod(0)

    def as_a_user():
        if not os.geteuid():
            os.chroot(cluster.folders[0].parent)  # pytest's folders are closed to other users
            os.chmod("/", 0o755)
            os.setuid(65534)
        root = Path("/") if os.path.exists("/node-0") else cluster.folders[0].parent
        list(shardtool.Reader(root / "even", local=root / "node-0", batch_size=8))

    message = outcome(as_a_user)
    assert f"{victim.name} cannot be read (Permission denied)" in message and message.endswith("Check its permissions.")


@pytest.mark.parametrize("made", ["tar", "rows"], indirect=True)
def test_an_offsets_file_from_a_newer_release_says_so(cluster):
    overwrite(first_shard(cluster).offsets.path, 7, b"9")
    with pytest.raises(shardtool.Error, match="has format version 9, from a newer shardtool"):
        len(cluster.readers(8)[0])


@sampled("seed", range(12), one_in=4)
def test_random_damage_to_records_is_an_error_and_no_crash(tmp_path, seed):
    (tmp_path / "raw").mkdir()
    random_source(seed, tmp_path / "raw")
    cluster = Cluster(shardtool.plan(tmp_path / "raw", output=tmp_path / "plan.json", nodes=1).manifest, tmp_path)
    victim, chance = min(cluster.folders[0].glob("shards/*.rows")), random.Random(seed)
    whole = victim.read_bytes()
    shutil.rmtree(tmp_path / "raw")
    for attempt in range(8):
        victim.write_bytes(whole)
        for _ in range(1 + attempt):
            overwrite(victim, chance.randrange(len(whole)), chance.choice([b"\xff", b"\x7f", b"\x00", b"\x01"]))
        options = {"batch_format": chance.choice(["samples", "numpy"])}
        message = outcome(lambda options=options: list(cluster.readers(300, **options)[0]))
        assert victim.read_bytes() == whole or message.startswith(f"{victim} is damaged")


def test_a_value_that_python_cannot_hold_names_its_shard_and_column(tmp_path):
    for name, days in ("a", 5), ("b", 10**9):
        write_table(tmp_path / f"raw/{name}.arrow", {"day": pa.array([1, days], pa.date32())})
    cluster = Cluster(shardtool.plan(tmp_path / "raw", output=tmp_path / "plan.json", nodes=1).manifest, tmp_path)
    with pytest.raises(shardtool.Error, match=r"b\.arrow: the column 'day' .* cannot hold.*plan --columns"):
        list(cluster.readers(4)[0])
