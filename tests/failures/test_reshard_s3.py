"""`reshard` from S3 to S3, cut off at every request that changes the bucket."""

import contextlib
import itertools
import os
import random
import signal

import pytest

import shardtool
from tests.failures.stops import KILL, Forked
from tests.support.cases import sampled
from tests.support.data import make_source, write_tar
from tests.support.proxy import ACCESS_DENIED, INTERNAL_ERROR, SLOW_DOWN, LostResponse, Reset, S3Error, ShortBody
from tests.support.waiting import wait_until


@pytest.fixture
def bucket(s3, tmp_path):
    bucket = s3.new_bucket()
    s3.upload(make_source(tmp_path / "raw", (15, 9), "tar"), f"{bucket}/raw")
    return bucket


def reshard(bucket, name, **options):
    return shardtool.reshard(f"{bucket}/raw", f"{bucket}/{name}", **{"world_size": 2, "jobs": 1, **options})


def shards_sent(requests):
    return {each.path.rpartition("/")[2] for each in requests if each.method == "PUT" and "/shards/" in each.path}


def test_cut_off_at_every_write_and_removal(flaky, s3, bucket, thorough):
    """From some request on all are refused, cleaning up included. To the bucket that is the same as a kill."""
    reshard(bucket, "whole")
    whole = s3.contents(f"{bucket}/whole")
    steps = sum(request.method in ("PUT", "POST", "DELETE") for request in flaky.requests)
    assert steps > 10
    for step in range(0, steps, 1 if thorough else 4):
        writes = []

        def cut_off(request, writes=writes, step=step):
            writes += [request] * (request.method in ("PUT", "POST", "DELETE"))
            return ACCESS_DENIED if len(writes) > step else None

        flaky.fault = cut_off
        with pytest.raises(shardtool.Error, match="Access was denied"):
            reshard(bucket, step)
        left = {path: data for path, data in s3.contents(f"{bucket}/{step}").items() if ".spill/" not in path}
        assert left == whole if "index.json" in left else left.items() <= whole.items()
        flaky.fault, flaky.requests = None, []
        reshard(bucket, step)
        assert s3.contents(f"{bucket}/{step}") == whole, step
        assert not {f"shards/{name}" for name in shards_sent(flaky.requests)} & left.keys(), step


def test_a_real_kill_in_a_multipart_upload_leaves_none_open_after_the_rerun(flaky, s3, tmp_path):
    bucket = s3.new_bucket()
    source = write_tar(tmp_path / "a.tar", [(f"{n}.bin", bytes([n]) * 1_000_000) for n in range(12)])
    theirs = {"Bucket": bucket.removeprefix("s3://"), "Key": "backup.bin"}

    def run():
        return shardtool.reshard(source, bucket, world_size=2, jobs=1)

    def kill_at_second_part(request):
        if "shard-00001" in request.path and "partNumber=2" in request.query:
            running.process.kill()

    flaky.fault = kill_at_second_part
    running = Forked(run)
    assert running.outcome() == KILL
    assert s3.open_uploads(bucket) == ["shards/shard-00001.tar"]
    theirs["UploadId"] = s3.client.create_multipart_upload(**theirs)["UploadId"]
    flaky.fault = None
    assert run().reused_shards == 1
    assert s3.open_uploads(bucket) == ["backup.bin"]
    s3.client.abort_multipart_upload(**theirs)  # MinIO would list it for every other bucket too
    shardtool.reshard(source, tmp_path / "whole", world_size=2)
    assert s3.contents(bucket) == {
        str(path.relative_to(tmp_path / "whole")): path.read_bytes() for path in (tmp_path / "whole").rglob("*.*")
    }


@pytest.mark.slow
def test_ctrl_c_aborts_the_uploads_of_every_worker(flaky, s3, tmp_path):
    bucket = s3.new_bucket()
    source = write_tar(tmp_path / "a.tar", [(f"{n}.bin", bytes([n]) * 1_000_000) for n in range(20)])
    flaky.fault = lambda request: SLOW_DOWN if "partNumber" in request.query else None

    def run():
        os.environ["SHARDTOOL_ATTEMPTS"] = "1000000"
        return shardtool.reshard(source, bucket, world_size=2, jobs=2)

    running = Forked(run)
    wait_until(lambda: len(s3.open_uploads(bucket)) == 2)
    os.killpg(running.process.pid, signal.SIGINT)
    assert isinstance(running.outcome(), KeyboardInterrupt)
    assert s3.open_uploads(bucket) == []
    assert all(path.startswith(".spill/") for path in s3.contents(bucket))


def test_the_whole_job_survives_one_fault_in_five(flaky, s3, bucket, tmp_path):
    reshard(bucket, "whole")
    chance = random.Random(0)
    faults = [SLOW_DOWN, INTERNAL_ERROR, LostResponse(), Reset(after=50), ShortBody(after=50)]
    flaky.fault = lambda request: chance.choice(faults) if chance.random() < 0.2 else None
    manifest = reshard(bucket, "out").manifest
    assert shardtool.verify(f"{bucket}/out", against=f"{bucket}/raw/*.tar", jobs=1).problems == []
    shardtool.stage(manifest, to=tmp_path / "local")
    assert shardtool.verify(manifest, local=tmp_path / "local").problems == []
    assert s3.contents(f"{bucket}/out") == s3.contents(f"{bucket}/whole")
    assert sum(request.fault is not None for request in flaky.requests) > 5


@sampled(
    ("held", "seed"), [(".run", 1), ("/shards/", 0), ("/shards/", 1), ("/index.json", 1), (".tar.done", 1)], one_in=3
)
def test_a_write_that_lands_after_another_run_took_over_does_no_harm(flaky, s3, bucket, held, seed):
    """The first run is held inside one PUT, past its check of the claim, until the second has finished."""
    successors = []

    def hold(request):
        if request.method == "PUT" and held in request.path and not successors:
            direct = {"endpoint_url": s3.endpoint}
            successors.append(reshard(bucket, "out", seed=seed, overwrite=True, storage_options=direct))

    flaky.fault = hold
    with pytest.raises(shardtool.Error, match="Another reshard has taken over"):
        reshard(bucket, "out")
    flaky.fault = None
    reshard(bucket, "whole", seed=seed)
    assert successors and s3.contents(f"{bucket}/out") == s3.contents(f"{bucket}/whole")


def test_refused_credentials_leave_nothing_to_block_the_next_run(flaky, s3, bucket):
    flaky.fault = lambda request: ACCESS_DENIED if request.path.endswith(".run") else None
    with pytest.raises(shardtool.Error, match=r"Access was denied to s3://.*/out/.*AWS_ACCESS_KEY_ID"):
        reshard(bucket, "out")
    assert s3.contents(f"{bucket}/out") == {}


@pytest.mark.skipif(os.environ.get("SHARDTOOL_TEST_S3") != "minio", reason="moto accepts any key")
def test_a_wrong_secret_key_is_refused_by_a_real_server(s3, bucket):
    with pytest.raises(shardtool.Error, match="Access was denied") as refusal:
        reshard(bucket, "out", storage_options={"key": "testing", "secret": "not-the-secret"})
    assert "not-the-secret" not in str(refusal.value)


def test_overlap_a_foreign_object_and_a_missing_bucket_are_refused(s3, bucket, tmp_path):
    s3.upload(tmp_path / "raw" / "part-0.tar", f"{bucket}/taken/mine.tar")
    before = s3.contents(bucket)
    for target, message in {
        f"{bucket}/raw/": "overlaps the source",
        f"{bucket}/raw/even": "overlaps the source",
        bucket.replace("s3:", "s3a:"): "overlaps the source",
        f"{bucket}/taken": "already holds mine.tar",
        f"{bucket}-absent/even": "bucket of .* does not exist",
    }.items():
        with pytest.raises(shardtool.Error, match=message):
            shardtool.reshard(f"{bucket}/raw", target, world_size=2)
    assert s3.contents(bucket) == before


@sampled("can_copy", [True, False], one_in=2)
@pytest.mark.slow
def test_an_overwrite_that_is_cut_off_leaves_the_old_dataset_or_all_of_the_new(flaky, s3, bucket, can_copy, thorough):
    reshard(bucket, "new", seed=1)
    new = s3.contents(f"{bucket}/new")
    reshard(bucket, "old")
    old = s3.contents(f"{bucket}/old")
    for step in itertools.count(0, 2 if thorough else 9):
        writes = []
        for path, data in old.items():
            s3.client.put_object(Bucket=bucket.removeprefix("s3://"), Key=f"{step}/{path}", Body=data)

        def cut_off(request, writes=writes, step=step):
            writes += [request] * (request.method in ("PUT", "POST", "DELETE"))
            is_copy = request.method == "PUT" and "/shards/" in request.path and not request.request_bytes
            if len(writes) > step:
                return ACCESS_DENIED
            return S3Error(501, "NotImplemented") if is_copy and not can_copy else None

        flaky.fault = cut_off
        with contextlib.suppress(shardtool.Error):
            reshard(bucket, step, seed=1, overwrite=True)
        flaky.fault, left = None, s3.contents(f"{bucket}/{step}")
        if len(writes) <= step:
            break
        reused = reshard(bucket, step, seed=1, overwrite=True).reused_shards
        assert old.items() <= left.items() or new.items() <= left.items() or reused == 2, step
        assert s3.contents(f"{bucket}/{step}") == new, step
    assert left == new
    assert any(each.request_bytes for each in writes if "/shards/" in each.path) != can_copy
