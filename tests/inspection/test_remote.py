"""`inspect` of files in a bucket, with the bytes that the server sends counted."""

import bz2
import gzip
import json
import lzma
import random
import shlex

import pyarrow as pa
import pytest

import shardtool
from shardtool.storage import Storage
from tests.inspection.screens import screen_of
from tests.support.annotations import add_annotation
from tests.support.command_line import invoke, invoke_json
from tests.support.data import make_source, write_tar

MANY = 70
COMPRESSORS = {
    "": bytes,
    ".gz": lambda data: gzip.compress(data, 1),
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    ".xz": lambda data: lzma.compress(data, preset=0),
    ".bz2": lambda data: bz2.compress(data, 1),
}


def upload(s3, folder):
    url = f"{s3.new_bucket()}/raw"
    s3.upload(folder, url)
    return url


def sent(proxy):
    """The bytes of each data file since the last call."""
    totals = {}
    for request in proxy.requests:
        if request.method == "GET" and "/part-" in request.path:
            name = request.path.rpartition("/")[2]
            totals[name] = totals.get(name, 0) + request.response_bytes
    proxy.requests = []
    return totals


def photos(path, first, count, size, label=lambda n: n % 2):
    draw = random.Random(first)
    fields = {
        "jpg": lambda n: draw.randbytes(draw.randint(size // 2, 3 * size // 2)),
        "cls": lambda n: b"%d" % label(n),
    }
    ids = range(first, first + count)
    return write_tar(path, [(f"{n:07d}.{name}", value(n)) for n in ids for name, value in fields.items()])


@pytest.fixture(scope="module")
def many(s3_server, tmp_path_factory):
    """Tars of 100 to 169 samples, with their URL and their counts."""
    folder = tmp_path_factory.mktemp("many")
    counts = {f"part-{n}.tar": 100 + n for n in range(MANY)}
    for n, (name, count) in enumerate(counts.items()):
        photos(folder / name, 1000 * n, count, 2000)
    return upload(s3_server, folder), counts, sum(path.stat().st_size for path in folder.iterdir())


def test_many_tars_are_estimated_from_a_few_and_every_output_says_so(many, proxy, tmp_path):
    url, counts, size = many
    result = shardtool.inspect(url, show=1, world_size=2, html=tmp_path / "page.html")
    fetched = sent(proxy)
    assert len(fetched) <= 17 and sum(fetched.values()) < size / 10
    assert (result.shards, result.bytes, result.problems) == (MANY, size, [])
    assert result.samples == pytest.approx(sum(counts.values()), rel=0.05)
    assert result.estimated == ["samples", "shard_samples", "steps", "fields", "class_samples"]
    assert {name: each.samples for name, each in result.fields.items()} == dict.fromkeys(["cls", "jpg"], result.samples)
    assert [(each.file, each.row) for each in result.shown] == [("part-0.tar", 0)]
    for text in screen_of(result), (tmp_path / "page.html").read_text():
        assert all(words in text for words in ("bout 9,", "Estimated", "--full", "DDP may hang", "part that was read"))
        assert "would hang" not in text.lower() and result.plan_command in text


@pytest.mark.parametrize(
    "flag", ["--strict", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("--full", "--save-index"))]
)
def test_some_flags_read_everything(many, proxy, tmp_path, flag):
    url, counts, size = many
    result = invoke_json("inspect", url, flag, *[tmp_path / "index.json"] * (flag == "--save-index"), "--jobs", 1)
    assert (result["samples"], result["estimated"], result["coverage"]) == (sum(counts.values()), [], None)
    assert size <= sum(sent(proxy).values()) < 1.01 * size


def test_published_counts_are_exact_and_lead_to_a_plan(many, proxy, tmp_path, monkeypatch):
    url, counts, size = many
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sizes.json").write_text(json.dumps(counts))
    result = invoke_json("inspect", url, "--counts", "sizes.json", "--world-size", 2)
    assert (result["samples"], result["estimated"]) == (sum(counts.values()), ["fields", "class_samples"])
    assert result["steps"]["per_rank"] == [sum(list(counts.values())[rank::2]) for rank in range(2)]
    assert invoke_json(*shlex.split(result["plan_command"])[1:])["samples"] == result["samples"]
    assert sum(sent(proxy).values()) < size / 5

    (tmp_path / "sizes.json").write_text(json.dumps(dict.fromkeys(counts, 10_000)))
    wrong = shardtool.inspect(url, counts="sizes.json")
    assert "but" in wrong.problems[0].message and "says 10,000" in wrong.problems[0].message
    assert "-o manifest-2.json --counts none" in wrong.plan_command

    (tmp_path / "sizes.json").write_text('{"other.tar": 1}')
    with pytest.raises(shardtool.Error, match="none of the tars"):
        shardtool.inspect(url, counts="sizes.json")


@pytest.mark.thorough
def test_splits_with_counts_beside_one_and_a_damaged_tar(s3, proxy, tmp_path):
    train, _ = (
        make_source(tmp_path / "raw" / name, [3] * n, "tar", n * 100) for name, n in [("train", MANY), ("test", 2)]
    )
    (train / "sizes.json").write_text(json.dumps({path.name: 3 for path in train.iterdir()}))
    url = upload(s3, tmp_path / "raw")
    result = shardtool.inspect(url, world_size=2, show=2)
    assert (result.samples, result.estimated, result.splits["test"].estimated) == (3 * MANY + 6, ["fields"], [])
    assert result.published_counts.origins == [f"{url}/train/sizes.json"] and len(result.shown) == 2
    assert result.plan_command.startswith(f"shardtool plan {url}/train -o")
    (train / "part-33.tar").write_bytes((train / "part-33.tar").read_bytes()[:700])
    s3.upload(train / "part-33.tar", f"{url}/train/")
    damaged = shardtool.inspect(url)
    assert "part-33.tar cannot be read" in damaged.problems[0].message and damaged.plan_command is None


@pytest.mark.parametrize("format", ["tar", "jsonl"])
@pytest.mark.parametrize(
    "ending", ["", *(pytest.param(each, marks=pytest.mark.thorough) for each in COMPRESSORS if each)]
)
def test_of_large_files_only_the_starts_are_fetched(s3, proxy, tmp_path, format, ending):
    """The files are copies, so comparing them must not fetch them either."""
    draw, count, path = random.Random(0), 1000, tmp_path / "part"
    if format == "tar":
        photos(path, 0, count, 4000)
    else:
        path.write_text("".join(json.dumps({"text": draw.randbytes(4000).hex()}) + "\n" for _ in range(count)))
    data, bucket = COMPRESSORS[ending](path.read_bytes()), s3.new_bucket()
    files = 2**25 // len(data) + 1
    for n in range(files):
        s3.client.put_object(Bucket=bucket.removeprefix("s3://"), Key=f"part-{n}.{format}{ending}", Body=data)
    result = shardtool.inspect(bucket, show=1)
    assert sum(sent(proxy).values()) < result.bytes / 4
    assert result.samples == pytest.approx(files * count, rel=0.15) and len(result.shown) == 1
    assert {each.code for each in result.problems} == {"repeated"}


@pytest.mark.thorough
def test_large_members_are_stepped_over_and_a_cut_end_is_found(s3, proxy, tmp_path):
    path = write_tar(tmp_path / "raw/part-0.tar", [(f"{n}.mp4", bytes([n + 1]) * 2**20) for n in range(40)])
    url = upload(s3, tmp_path / "raw")
    result = shardtool.inspect(url)
    assert (result.samples, result.problems) == (40, []) and sum(sent(proxy).values()) < 2**22
    shardtool.inspect(url, save_index=tmp_path / "index.json")
    sent(proxy)
    assert shardtool.inspect(tmp_path / "index.json", show=1).shown and sum(sent(proxy).values()) < 2**22
    path.write_bytes(path.read_bytes()[: 39 * 2**20])
    s3.upload(path, f"{url}/")
    assert "cut short" in shardtool.inspect(url).problems[0].message


@pytest.mark.thorough
def test_a_tar_whose_samples_lie_apart_casts_doubt_on_its_estimate(s3, tmp_path):
    members = [(f"{n}.{field}", bytes(2000)) for n in range(100) for field in ("jpg", "txt")]
    for n in range(MANY):
        write_tar(
            tmp_path / f"raw/part-{n}.tar",
            [(f"{n}-{name}", data) for name, data in random.Random(n).sample(members, 200)],
        )
    (problem,) = shardtool.inspect(upload(s3, tmp_path / "raw")).problems[-1:]
    assert "seem to lie apart" in problem.message and "--full" in problem.remedy


def test_a_few_small_files_are_counted(s3, tmp_path):
    result = shardtool.inspect(upload(s3, make_source(tmp_path / "raw", format="jsonl")))
    assert (result.samples, result.estimated, result.coverage) == (1003, [], None)


@pytest.mark.parametrize("format", ["tar", "jsonl", "parquet"])
@pytest.mark.parametrize("is_inside", [False, True])
def test_saving_again_reads_only_new_and_changed_files(s3, proxy, tmp_path, format, is_inside):
    url = upload(s3, make_source(tmp_path / "raw", [5, 6, 7, 8], format))
    index = f"{url}/index.json" if is_inside else tmp_path / "index.json"
    shardtool.inspect(url, save_index=index)
    assert len(sent(proxy)) == 4
    assert (shardtool.inspect(url, save_index=index).samples, sent(proxy)) == (26, {})
    later = make_source(tmp_path / "later", [1, 6, 1, 1, 9], format, first=100)
    for n in (1, 4):
        s3.upload(later / f"part-{n}.{format}", f"{url}/")
    s3.client.delete_object(Bucket=url.split("/")[2], Key=f"raw/part-0.{format}")
    again = shardtool.inspect(url, save_index=index)
    assert (again.samples, sorted(sent(proxy))) == (30, [f"part-1.{format}", f"part-4.{format}"])
    shardtool.plan(index, output=tmp_path / "again-plan.json", world_size=2)
    Storage().remove([str(index)])
    fresh = shardtool.inspect(url, save_index=index)
    assert (again.fields, again.problems, len(sent(proxy))) == (fresh.fields, fresh.problems, 4)
    shardtool.plan(index, output=tmp_path / "fresh-plan.json", world_size=2)
    assert (tmp_path / "again-plan.json").read_bytes() == (tmp_path / "fresh-plan.json").read_bytes()


def test_an_index_among_its_files_keeps_its_annotations_when_it_is_saved_again(tmp_path):
    source = make_source(tmp_path / "raw", [5, 6], "jsonl")
    shardtool.inspect(source, save_index=source / "index.json")
    add_annotation(source, lambda sample: {"double": 2 * sample["id"]})
    assert shardtool.inspect(source, save_index=source / "index.json").saved_index
    assert list(shardtool.inspect(source).annotations) == ["double"]


@pytest.mark.parametrize("is_sorted", [False, True])
def test_plan_is_offered_unless_it_would_refuse(tmp_path, monkeypatch, is_sorted):
    monkeypatch.chdir(tmp_path)
    for n in range(4):
        photos(f"raw/part-{n}.tar", 100 * n, 100, 10, lambda n: n // 100 if is_sorted else n % 4)
    for result in (
        shardtool.inspect("raw", nodes=2),
        shardtool.inspect("raw", nodes=2, save_index="saved.json"),
        shardtool.inspect("saved.json", nodes=2),
    ):
        assert result.next_command.startswith("shardtool reshard")
        if is_sorted:
            assert result.plan_command is None and "sorted by their labels" in screen_of(result)
        else:
            assert result.plan_command in screen_of(result)
            invoke(*shlex.split(result.plan_command)[1:])
    assert shardtool.inspect("raw", nodes=8).plan_command is None
