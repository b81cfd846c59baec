"""A real store as it is usually run: over https, and for a role that may do little."""

import random
import shutil

import pytest

import shardtool
from shardtool.storage import Storage
from tests.support.data import contents, id_of, make_source, write_tar
from tests.support.journeys import journeys  # noqa: F401
from tests.support.s3 import minio_server

pytestmark = [pytest.mark.s3, pytest.mark.skipif(not shutil.which("minio"), reason="minio is not on PATH")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with minio_server(tmp_path_factory.mktemp("minio"), https=True) as running:
        yield running


@pytest.fixture
def bucket(server, monkeypatch, tmp_path):
    """Holds 14 samples in `raw`."""
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    url = server.new_bucket()
    server.upload(make_source(tmp_path / "raw", (5, 9)), f"{url}/raw")
    return url


@pytest.fixture
def limit(server, bucket, monkeypatch):
    """Makes this process and its children a role that may read, write and list only below these folders."""

    def assume(read, write=(), listed=()):
        arn = bucket.replace("s3://", "arn:aws:s3:::")
        allowed = [{"Action": ["s3:GetObject"], "Resource": [f"{arn}/{name}/*" for name in read]}]
        if write:
            allowed += [{"Action": ["s3:PutObject", "s3:DeleteObject"], "Resource": [f"{arn}/{n}/*" for n in write]}]
        if listed:
            prefixes = {"StringLike": {"s3:prefix": [f"{name}/*" for name in listed]}}
            allowed += [{"Action": ["s3:ListBucket"], "Resource": [arn], "Condition": prefixes}]
        for name, value in server.role(*allowed).items():
            monkeypatch.setenv(name, value)

    return assume


def ids_staged(manifest, folder):
    shardtool.stage(manifest, to=folder)
    reader = shardtool.Reader(manifest, local=folder, batch_size=4, remainder="keep")
    return sorted(id_of(sample) for batch in reader for sample in batch)


def test_shards_of_several_parts_go_over_https_with_the_bytes_of_a_local_run(server, bucket, tmp_path, go):
    payload = random.Random(0).randbytes(2**20)
    members = [member for n in range(20) for member in ((f"{n}.id", b"%d" % n), (f"{n}.bin", payload))]
    source = write_tar(tmp_path / "large.tar", members)
    Storage().write(f"{bucket}/large/all.tar", source.read_bytes())
    result = shardtool.reshard(f"{bucket}/large", f"{bucket}/even", world_size=1, shards=2, jobs=2)
    assert server.contents(f"{bucket}/even/shards") == contents(go.reshard(source, shards=2, shuffle=True) / "shards")
    assert ids_staged(result.manifest, tmp_path / "local") == list(range(20))
    assert not server.contents(f"{bucket}/even/.spill") and not server.open_uploads(bucket)


def test_an_unknown_certificate_is_refused_at_once_and_can_be_named_in_an_option(server, bucket, monkeypatch, go):
    monkeypatch.delenv("AWS_CA_BUNDLE")
    message = go.refusal(f"{bucket}/raw")
    assert "Cannot trust" in message and "AWS_CA_BUNDLE" in message
    options = {"client_kwargs": {"verify": str(server.certificate)}}
    assert shardtool.inspect(f"{bucket}/raw", storage_options=options).samples == 14


@pytest.mark.parametrize("source", ["raw", "raw/*.parquet", "raw/**/*.parquet", "raw/part-{0,1}.parquet"])
def test_a_role_limited_to_one_folder_reads_it(bucket, limit, go, source):
    limit(read=["raw"], listed=["raw"])
    assert list(map(id_of, go.both(f"{bucket}/{source}"))) == list(range(14))


def test_a_role_limited_to_two_folders_reshards_from_one_into_the_other(server, bucket, limit, tmp_path):
    limit(read=["raw", "even"], write=["even"], listed=["raw", "even"])
    for seed in 1, 2:
        options = {"world_size": 1, "shards": 2, "jobs": 1, "seed": seed, "overwrite": True}
        result = shardtool.reshard(f"{bucket}/raw", f"{bucket}/even", **options)
    assert ids_staged(result.manifest, tmp_path / "local") == list(range(14))
    assert not shardtool.verify(f"{bucket}/even", against=f"{bucket}/raw", jobs=1).problems
    assert not server.contents(f"{bucket}/even/.spill")


def test_a_role_that_cannot_list_stages_a_dataset_and_reads_named_files(bucket, limit, tmp_path, go):
    shardtool.reshard(f"{bucket}/raw", f"{bucket}/even", world_size=1, jobs=1)
    limit(read=["raw", "even"])
    assert shardtool.inspect(f"{bucket}/even").samples == 14
    assert ids_staged(f"{bucket}/even/manifest.json", tmp_path / "by-file") == list(range(14))
    assert ids_staged(f"{bucket}/even", tmp_path / "by-folder") == list(range(14))
    assert len(go.resharded(f"{bucket}/raw/part-{{0,1}}.parquet")) == 14
    assert "s3:ListBucket" in go.refusal(f"{bucket}/raw")


def test_what_a_role_may_not_do_is_denied_and_not_taken_for_missing(server, bucket, limit, go):
    limit(read=["other"], listed=["raw"])
    assert "Access was denied" in go.refusal(f"{bucket}/raw/part-0.parquet")
    limit(read=["raw", "even"], listed=["raw", "even"])
    with pytest.raises(shardtool.Error, match="Access was denied"):
        shardtool.reshard(f"{bucket}/raw", f"{bucket}/even", world_size=1, jobs=1)
    assert not server.contents(f"{bucket}/even")
