"""Planning tars from their published counts, and checking each when it is fetched."""

import gzip
import json
import os
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

import shardtool
from tests.support import caches
from tests.support.cluster import Cluster
from tests.support.command_line import invoke
from tests.support.data import files_in, id_of, write_tar
from tests.support.web import web_server

ROWS, TARS = 40, 6
ALL = list(range(ROWS * TARS))


def write_part(folder, number, first=0, picture=15_000, salt=0, label=lambda n: n * 7 % 3, rows=ROWS):
    ids, noise = range(first + number * rows, first + (number + 1) * rows), random.Random(f"{first} {number} {salt}")
    fields = {"id": lambda n: b"%d" % n, "cls": lambda n: b"%d" % label(n), "jpg": lambda _: noise.randbytes(picture)}
    members = [(f"{n:07d}.{name}", value(n)) for n in ids for name, value in fields.items()]
    return write_tar(folder / f"{number:05d}.tar", members)


def write_tars(folder, tars=TARS, rows=ROWS, **options):
    sizes = {write_part(folder, number, rows=rows, **options).name: rows for number in range(tars)}
    (folder / "sizes.json").write_text(json.dumps(sizes))
    return folder


def recount(folder, **changes):
    sizes = json.loads((folder / "sizes.json").read_text())
    sizes |= {f"{int(name.removeprefix('tar')):05d}.tar": count for name, count in changes.items()}
    (folder / "sizes.json").write_text(json.dumps({name: n for name, n in sizes.items() if n is not None}))


@dataclass
class Store:
    """What is written to `folder` is at `url` after `publish`."""

    folder: Path
    url: str
    publish: object = lambda: None
    sent: object = lambda: 0


@pytest.fixture
def disk(tmp_path):
    return Store(tmp_path / "data", str(tmp_path / "data"))


@pytest.fixture
def bucket(tmp_path, s3, proxy):
    url = f"{s3.new_bucket()}/data"
    return Store(
        tmp_path / "data",
        url,
        lambda: s3.upload(tmp_path / "data", url),
        lambda: sum(each.response_bytes for each in proxy.requests),
    )


@pytest.fixture
def web(tmp_path):
    with web_server(tmp_path) as server:
        yield Store(tmp_path / "data", f"{server.url('ranges')}/data", sent=lambda: server.sent_bytes)


@pytest.fixture(
    params=[
        pytest.param("disk", marks=pytest.mark.thorough),
        pytest.param("web", marks=pytest.mark.thorough),
        pytest.param("bucket", marks=pytest.mark.s3),
    ]
)
def store(request):
    store = request.getfixturevalue(request.param)
    write_tars(store.folder)
    store.publish()
    return store


def plan(tmp_path, *datasets, name="plan.json", **options):
    return shardtool.plan(*datasets, output=tmp_path / name, **{"nodes": 2, **options})


def ids_read(readers):
    return sorted(id_of(sample) for reader in readers for batch in reader for sample in batch)


def faults(manifest, **options):
    return " ".join(each.message for each in shardtool.verify(manifest, **options).problems)


def staged_ids(planned, folder):
    return ids_read(Cluster(planned.manifest, folder).readers(4, remainder="keep"))


def size_of(folder):
    return sum(path.stat().st_size for path in files_in(folder))


def test_next_to_nothing_is_read_and_every_sample_arrives(store, tmp_path):
    planned = plan(tmp_path, store.url)
    assert store.sent() < size_of(store.folder) / 20
    assert (planned.samples, planned.unread_shards) == (len(ALL), TARS)
    assert staged_ids(planned, tmp_path) == ALL
    assert 0.98 < size_of(tmp_path / "node-0") / planned.nodes[0].disk_bytes < 1.02
    assert not faults(planned.manifest)
    assert not faults(planned.manifest, local=tmp_path / "node-1", node=1)
    assert plan(tmp_path, store.url) == planned


@pytest.mark.parametrize("habits", ["ranges bucket", "ranges unversioned", "no ranges"])
def test_web_servers_that_tell_less(tmp_path, habits):
    folder = write_tars(tmp_path / "data")
    (folder / "sizes.json").unlink()
    for number in range(TARS):
        (folder / f"{number:05d}_stats.json").write_text(json.dumps({"count": 50, "successes": ROWS}))
    with web_server(tmp_path) as server:
        planned = plan(tmp_path, server.url(*habits.split()) + "/data/{00000..00005}.tar")
        assert planned.unread_shards == TARS
        assert staged_ids(planned, tmp_path) == ALL
        os.utime(write_part(folder, 3, salt=1), (1e9, 1e9))
        with pytest.raises(shardtool.Error, match=r"00003.tar has changed since it was planned"):
            Cluster(planned.manifest, tmp_path / "later")


@pytest.mark.parametrize("count", [ROWS - 1, ROWS + 1])
def test_a_wrong_count_is_refused_and_its_advice_mends_it(disk, tmp_path, count):
    recount(write_tars(disk.folder), tar2=count)
    planned, fault = plan(tmp_path, disk.url, nodes=1), f"00002.tar has {ROWS} samples, but was planned with"
    for link in False, True:
        with pytest.raises(shardtool.Error, match=fault) as caught:
            shardtool.stage(planned.manifest, to=tmp_path / "local", link=link)
    with pytest.raises(shardtool.Error, match=r"stage"):
        next(iter(shardtool.Reader(planned.manifest, local=tmp_path / "local", batch_size=1)))
    assert fault in faults(planned.manifest)
    with pytest.raises(shardtool.Error, match=r"00002.tar has .* samples, but was planned with"):
        plan(tmp_path, disk.url, name="chosen.json", where="cls = 1")
    (tmp_path / "right.json").write_text(str(caught.value).partition("FILE holds ")[2].partition(", or")[0])
    mended = plan(tmp_path, disk.url, name="mended.json", counts=tmp_path / "right.json")
    assert staged_ids(mended, tmp_path) == ALL


def test_a_cache_delivers_nothing_of_a_miscounted_tar_and_the_run_can_go_on(store, tmp_path):
    recount(store.folder, tar2=ROWS - 1)
    store.publish()
    planned = plan(tmp_path, store.url, nodes=1, cache=size_of(store.folder) * 3 // 4)
    (reader,) = caches.readers(planned, tmp_path, 1)
    seen, state = [], reader.state_dict()
    with pytest.raises(shardtool.Error, match=r"00002.tar has 40 samples, but .* count of 39") as caught:
        for batch in reader:
            seen, state = seen + list(map(id_of, batch)), reader.state_dict()
    where = str(caught.value).partition("--where: ")[2]
    changed = shardtool.plan(previous=planned.manifest, output=tmp_path / "on.json", resume=state, where=where)
    (reader,) = caches.readers(changed, tmp_path, 1)
    reader.load_state_dict(state)
    assert sorted(seen + ids_read([reader])) == [n for n in ALL if n // ROWS != 2]


@pytest.mark.thorough
def test_a_tar_that_changed_but_kept_its_size_and_count_is_refused(store, tmp_path):
    staged = plan(tmp_path, store.url, nodes=1)
    cached = plan(tmp_path, store.url, name="cached.json", nodes=1, cache=size_of(store.folder) * 3 // 4)
    os.utime(write_part(store.folder, 4, salt=1), (1e9, 1e9))
    store.publish()
    fault = "00004.tar has changed since it was planned"
    with pytest.raises(shardtool.Error, match=fault):
        shardtool.stage(staged.manifest, to=tmp_path / "local")
    assert fault in faults(staged.manifest)
    with pytest.raises(shardtool.Error, match=fault):
        plan(tmp_path, previous=staged.manifest, name="chosen.json", where="cls = 1")
    with pytest.raises(shardtool.Error, match=fault):
        ids_read(caches.readers(cached, tmp_path, 4))


def damage(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 - 20_000 : len(data) // 2 + 20_000] = bytes(40_000)
    path.write_bytes(data)


def test_a_damaged_copy_is_repaired_while_it_is_read(store, tmp_path):
    cluster = Cluster(plan(tmp_path, store.url, nodes=1).manifest, tmp_path)
    damage(next(path for path in files_in(tmp_path / "node-0") if path.suffix == ".tar"))
    assert faults(cluster.manifest, local=tmp_path / "node-0")
    assert ids_read(cluster.readers(4)) == ALL
    assert not faults(cluster.manifest, local=tmp_path / "node-0")


def test_a_repair_takes_only_the_bytes_that_were_first_staged(disk, tmp_path):
    planned = plan(tmp_path, write_tars(disk.folder, tars=1), nodes=1)
    cluster, before = Cluster(planned.manifest, tmp_path), (disk.folder / "00000.tar").stat()
    os.utime(write_part(disk.folder, 0, salt=1), ns=(before.st_atime_ns, before.st_mtime_ns))
    next(path for path in files_in(tmp_path / "node-0") if path.suffix == ".tar").unlink()
    for _ in range(2):
        with pytest.raises(shardtool.Error, match=r"00000.tar has changed since it was planned: its checksum"):
            shardtool.stage(cluster.manifest, to=tmp_path / "node-0")


def test_a_mix_is_changed_and_added_to_without_reading(web, tmp_path):
    for name, first in ("a", 0), ("b", 1000), ("c", 2000):
        write_tars(web.folder / name, first=first)
    mixed = plan(tmp_path, f"{web.url}/a", f"{web.url}/b")
    grown = plan(tmp_path, previous=mixed.manifest, name="grown.json", nodes=3, add=f"{web.url}/c", weights="1,1,1")
    assert web.sent() < size_of(web.folder) / 10
    assert staged_ids(grown, tmp_path) == [first + n for first in (0, 1000, 2000) for n in ALL]


def test_a_copy_of_a_dataset_is_doubted(disk, tmp_path):
    shutil.copytree(write_tars(disk.folder), tmp_path / "copy")
    with pytest.raises(shardtool.Error, match=r"is a copy of a shard of"):
        plan(tmp_path, disk.url, tmp_path / "copy")
    with pytest.raises(shardtool.Error, match=r"is a copy of a shard of"):
        plan(tmp_path, previous=plan(tmp_path, disk.url).manifest, name="more.json", add=tmp_path / "copy")


def test_a_selection_reads_tars_only_if_it_needs_their_values(web, tmp_path):
    write_tars(web.folder)
    by_file = plan(tmp_path, web.url, where="__file__ < '00002'")
    assert web.sent() < size_of(web.folder) / 10
    assert staged_ids(by_file, tmp_path / "by-file") == ALL[: 2 * ROWS]
    by_value = plan(tmp_path, web.url, name="by-value.json", where="cls = 1", columns="id")
    assert staged_ids(by_value, tmp_path / "by-value") == [n for n in ALL if n * 7 % 3 == 1]
    assert size_of(tmp_path / "by-value") < size_of(web.folder) / 2


def test_compressed_tars_are_sized_by_what_they_unpack_to(web, tmp_path):
    for path in write_tars(web.folder, picture=0).glob("*.tar"):
        path.with_suffix(".tar.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    (web.folder / "sizes.json").write_text(json.dumps({f"{n:05d}.tar.gz": ROWS for n in range(TARS)}))
    planned = plan(tmp_path, web.url)
    assert planned.unread_shards == TARS
    assert staged_ids(planned, tmp_path) == ALL
    assert 0.7 < size_of(tmp_path / "node-0") / planned.nodes[0].disk_bytes < 1.1


def test_tars_that_are_sorted_by_label_are_still_doubted(web, tmp_path):
    write_tars(web.folder, label=lambda n: n // 30)
    with pytest.raises(shardtool.Error, match=r"never shuffled.*--accept skewed"):
        plan(tmp_path, web.url)


def test_a_scan_says_first_how_much_it_reads_and_reads_only_what_has_no_count(web, tmp_path):
    recount(write_tars(web.folder), tar1=None)
    notices = []
    planned = plan(tmp_path, web.url, progress=lambda each: each.notice and notices.append((each.notice, web.sent())))
    ((notice, sent_before),) = notices
    assert "to count the samples of 1 file" in notice and "cover the other 5" in notice
    one = (web.folder / "00001.tar").stat().st_size
    assert sent_before < one / 2 and one < web.sent() < 1.5 * one
    assert staged_ids(planned, tmp_path) == ALL


def test_counts_none_scans_with_any_jobs_and_a_repeated_command_keeps_that_plan(disk, tmp_path):
    write_tars(disk.folder)
    done = invoke("plan", disk.url, "-o", tmp_path / "two.json", "--nodes", 2, "--counts", "none", "--jobs", 2)
    assert "to count the samples of 6 files" in done.stderr
    done = invoke("plan", disk.url, "-o", tmp_path / "unread.json", "--nodes", 2)
    assert "Published counts were used for 6 tars" in done.stdout and "Scanning" not in done.stderr
    assert not plan(tmp_path, disk.url, counts="none", jobs=1).unread_shards
    assert not plan(tmp_path, disk.url).unread_shards
    assert (tmp_path / "two.json").read_bytes() == (tmp_path / "plan.json").read_bytes()


@pytest.mark.parametrize(
    ("counts", "fault"),
    [({"other.tar": 5}, "counts none of the tars"), ({"00001.tar": 10**6}, r"00001.tar has .* bytes, too few for")],
)
def test_counts_that_cannot_be_right_are_refused_before_any_scan(disk, tmp_path, counts, fault):
    (write_tars(disk.folder) / "sizes.json").unlink()
    (tmp_path / "mine.json").write_text(json.dumps(counts))
    reports = []
    with pytest.raises(shardtool.Error, match=fault):
        plan(tmp_path, disk.url, counts=tmp_path / "mine.json", progress=reports.append)
    assert not reports


def test_energons_splits_are_doubted_until_one_is_named(disk, tmp_path):
    meta = write_tars(disk.folder / "shards").parent / ".nv-meta"
    (disk.folder / "shards/sizes.json").unlink()
    meta.mkdir()
    (meta / ".info.json").write_text(json.dumps({"shard_counts": {f"shards/{n:05d}.tar": ROWS for n in range(TARS)}}))
    splits = "split_parts:\n  train:\n  - shards/{00000..00004}.tar\n  val:\n  - shards/00005.tar\n  test: []\n"
    (meta / "split.yaml").write_text(f"exclude: []\n{splits}")
    for location in disk.folder, disk.folder / "shards":
        with pytest.raises(shardtool.Error, match=r"divides the shards into splits"):
            plan(tmp_path, location)
    train = disk.folder / "shards/{00000..00004}.tar"
    assert plan(tmp_path, train).unread_shards == 5
    for excluded in "shards/00001.tar", "shards/00001.tar/0000042":
        (meta / "split.yaml").write_text(f"exclude:\n- {excluded}\n{splits}")
        with pytest.raises(shardtool.Error, match=f"excludes {excluded}"):
            plan(tmp_path, train)
        assert plan(tmp_path, disk.folder / "shards/{00002..00004}.tar", name="rest.json").samples == 3 * ROWS


def test_a_damaged_tar_is_named_when_it_is_fetched(disk, tmp_path):
    os.truncate(write_tars(disk.folder) / "00002.tar", 300_000)
    planned = plan(tmp_path, disk.url, nodes=1)
    with pytest.raises(shardtool.Error, match=r"00002.tar .*cut short.*Replace the file"):
        shardtool.stage(planned.manifest, to=tmp_path / "local")


def test_tars_of_one_size_are_not_read_to_tell_them_apart_but_a_copy_is_doubted(web, tmp_path):
    write_tars(web.folder, tars=40, rows=10)
    with web_server(tmp_path) as server:
        url = server.url("ranges", "unversioned") + "/data"
        assert plan(tmp_path, url).unread_shards == 40
        assert server.sent_bytes < size_of(web.folder) / 10
    shutil.copy(web.folder / "00001.tar", web.folder / "00007.tar")
    with pytest.raises(shardtool.Error, match=r"00007.tar: It is a copy of .*00001.tar"):
        plan(tmp_path, web.url, name="other.json")


def test_a_tar_that_ends_in_many_zeros_is_not_walked_to_its_end(web, tmp_path):
    os.truncate(write_tars(web.folder, tars=1, rows=2) / "00000.tar", 2**20)
    plan(tmp_path, web.url, nodes=1)
    assert web.sent() < 2**20 / 20


@pytest.mark.parametrize("name", ["sizes.json", "00000_stats.json", "any.json"])
def test_a_file_of_counts_is_not_taken_for_one_sample(disk, tmp_path, name):
    shards = [{"url": f"{number:05d}.tar", "nsamples": ROWS} for number in range(2)]
    write_tars(disk.folder, tars=2, picture=0)
    (disk.folder / "any.json").write_text(json.dumps({"wids_version": 1, "shardlist": shards}))
    (disk.folder / "00000_stats.json").write_text(json.dumps({"count": 50, "successes": ROWS}))
    (tmp_path / "apart").mkdir()
    for source in disk.folder / name, Path(shutil.copy(disk.folder / name, tmp_path / "apart")).parent:
        with pytest.raises(shardtool.Error, match=r"counts the samples of tars such as .*00000.tar"):
            plan(tmp_path, source, nodes=1)
    assert plan(tmp_path, disk.folder, counts=disk.folder / name).samples == 2 * ROWS
    (tmp_path / "apart" / name).write_text(json.dumps({"width": 3, "height": 4}))
    assert plan(tmp_path, tmp_path / "apart", name="data.json", nodes=1).samples == 1


@pytest.mark.parametrize("has_stats", [False, True])
def test_a_wildcard_does_not_hide_that_the_last_tar_is_missing(web, tmp_path, has_stats):
    (write_tars(web.folder, tars=3, picture=0) / "00002.tar").unlink()
    if has_stats:
        (web.folder / "sizes.json").unlink()
        for number in range(3):
            (web.folder / f"{number:05d}_stats.json").write_text(json.dumps({"successes": ROWS}))
    for pattern in web.folder / "*.tar", tmp_path / "**/0*.tar", f"{web.url}/*.tar":
        with pytest.raises(shardtool.Error, match=r"00002.tar: It is listed in .* but is missing"):
            plan(tmp_path, pattern)
    assert plan(tmp_path, web.folder / "*[01].tar").samples == 2 * ROWS


@pytest.mark.parametrize("fault", ["touched", "gone", "miscounted"])
def test_a_run_that_has_left_a_tar_can_still_select_verify_and_grow(disk, tmp_path, fault):
    bad = write_tars(disk.folder, tars=3, picture=0) / "00001.tar"
    recount(disk.folder, tar1=ROWS - (fault == "miscounted"))
    manifest = plan(tmp_path, disk.url, nodes=1).manifest
    if fault != "miscounted":
        bad.unlink() if fault == "gone" else os.utime(bad, (1e9, 1e9))
    with pytest.raises(shardtool.Error, match=r"00001.tar") as caught:
        if fault == "miscounted":
            shardtool.stage(manifest, to=tmp_path / "first")
        shardtool.plan(previous=manifest, output=manifest, refresh=True)
    term = str(caught.value).partition("--where: ")[2]
    for options in {"where": f"cls = 1 OR {term}"}, {"where": term, "exclude": "cls = 0"}:  # These need its values.
        with pytest.raises(shardtool.Error, match=r"00001.tar"):
            shardtool.plan(previous=manifest, output=manifest, **options)
    shardtool.plan(previous=manifest, output=manifest, where=f"cls > 0 AND ({term} AND cls < 2)", bucket_by="cls")
    checked = shardtool.verify(manifest)
    assert (checked.samples, checked.shards) == (2 * ROWS, 2)
    assert (checked.problems, checked.unchecked) == ([], ["1 tar of which the plan selects nothing."])
    write_part(disk.folder, 3, picture=0)
    recount(disk.folder, tar3=ROWS)
    accept = "missing" if fault == "gone" else None
    grown = shardtool.plan(previous=manifest, output=manifest, refresh=True, accept=accept)
    wanted = [n for n in range(4 * ROWS) if n * 7 % 3 == 1 and n // ROWS != 1]
    assert ids_read(Cluster(grown.manifest, tmp_path).readers(4)) == wanted


def test_counts_cannot_correct_an_old_plan(disk, tmp_path):
    planned = plan(tmp_path, write_tars(disk.folder, tars=2, picture=0))
    for counts in "none", disk.folder / "sizes.json":
        with pytest.raises(shardtool.Error, match="plan afresh, without --from"):
            plan(tmp_path, previous=planned.manifest, counts=counts)


@pytest.mark.parametrize("command", [("verify", "plan.json"), ("inspect", "data", "--strict")])
def test_the_report_and_the_error_each_name_a_miscounted_tar(disk, tmp_path, command):
    recount(write_tars(disk.folder, tars=2, picture=0), tar1=ROWS - 1)
    plan(tmp_path, disk.url)
    arguments = command[0], tmp_path / command[1], *command[2:]
    done = invoke(*arguments, expect=1)
    assert done.stdout.count("has 40 samples") == 1
    assert "00001.tar" in done.stderr and "has 40 samples" in done.stderr
    assert "has 40 samples" in invoke(*arguments, "--json", expect=1).stderr


def test_the_advice_after_a_scan_names_what_can_be_annotated(disk, tmp_path):
    (warning,) = plan(tmp_path, write_tars(disk.folder, tars=2, picture=0), where="cls = 1").warnings
    assert "annotate INDEX --map" in warning and "inspect --save-index" in warning
