"""Where other stores, or AWS itself, differ from the test server. The proxy plays their part."""

import os
import urllib.request
from urllib.parse import parse_qs

import botocore.config
import pytest

import shardtool
from shardtool.storage import Storage, s3_upload
from tests.support.cases import sampled
from tests.support.cluster import read_back
from tests.support.data import contents, id_of, make_source
from tests.support.journeys import journeys  # noqa: F401
from tests.support.proxy import ACCESS_DENIED, Document, S3Error
from tests.support.tls import https_front, make_certificate

moto_only = pytest.mark.skipif(os.environ.get("SHARDTOOL_TEST_S3") == "minio", reason="MinIO refuses these names")
PUBLISHED = ["annotations/origins/00000.annotation", "index.json", "manifest.json", "shards/shard-00000.parquet"]


@pytest.fixture
def bucket(s3, tmp_path):
    """Holds 14 samples in `raw`."""
    url = s3.new_bucket()
    s3.upload(make_source(tmp_path / "raw", (5, 9)), f"{url}/raw")
    return url


def reshard_within(bucket):
    return shardtool.reshard(f"{bucket}/raw", f"{bucket}/even", world_size=1, shards=1, jobs=1)


def prefix_of(request):
    return parse_qs(request.query).get("prefix", [""])[0]


@pytest.fixture
def https_without_trailers(proxy, tmp_path, monkeypatch):
    certificate = make_certificate(tmp_path)
    proxy.fault = lambda request: S3Error(400, "InvalidArgument") if "x-amz-trailer" in request.headers else None
    with https_front(proxy.endpoint, certificate) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
        yield


def test_a_store_that_rejects_checksum_trailers_is_written_over_https(s3, bucket, https_without_trailers):
    reshard_within(bucket)
    assert sorted(s3.contents(f"{bucket}/even")) == PUBLISHED


@pytest.mark.skipif(
    "request_checksum_calculation" not in botocore.config.Config.OPTION_DEFAULTS, reason="this botocore sends none"
)
def test_trailers_are_sent_if_the_user_asks_for_them(bucket, https_without_trailers, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    with pytest.raises(shardtool.Error, match="InvalidArgument"):
        reshard_within(bucket)


@pytest.mark.parametrize("refusal", [S3Error(501, "NotImplemented"), S3Error(400, "MissingContentMD5")], ids=repr)
def test_a_store_that_refuses_to_delete_many_objects_at_once_keeps_no_spill(s3, proxy, bucket, refusal):
    proxy.fault = lambda request: refusal if request.query.startswith("delete") else None
    reshard_within(bucket)
    assert sorted(s3.contents(f"{bucket}/even")) == PUBLISHED
    assert sum(request.fault is refusal for request in proxy.requests) == 1


def test_a_store_that_denies_every_name_that_is_not_a_file_is_read(proxy, bucket, go):
    """AWS answers so to a role that may list only `raw/*`."""

    def deny(request):
        if request.method == "HEAD":
            return None if request.path.endswith(("/part-0.parquet", "/part-1.parquet")) else ACCESS_DENIED
        return ACCESS_DENIED if "list-type" in request.query and not prefix_of(request).startswith("raw/") else None

    proxy.fault = deny
    for source in "raw", "raw/*.parquet", "raw/part-{0,1}.parquet":
        assert len(go.both(f"{bucket}/{source}")) == 14


def test_a_store_that_denies_all_listing_and_every_missing_name_is_read(proxy, bucket, go, tmp_path):
    """AWS answers so to a role without s3:ListBucket."""
    reshard_within(bucket)

    def deny(request):
        is_file = request.path.endswith((*PUBLISHED, "/part-0.parquet", "/part-1.parquet"))
        return None if is_file else ACCESS_DENIED

    proxy.fault = deny
    assert shardtool.stage(f"{bucket}/even", to=tmp_path / "local").shards == 1
    assert len(go.resharded(f"{bucket}/even")) == 14
    assert len(go.resharded(f"{bucket}/raw/part-{{0,1}}.parquet")) == 14
    assert "s3:ListBucket" in go.refusal(f"{bucket}/raw")


@moto_only
def test_an_express_bucket_is_asked_only_for_prefixes_that_end_in_a_slash(s3, proxy, tmp_path, go):
    name = "data--use1-az4--x-s3"
    files = {f"/raw/{path}": data for path, data in contents(make_source(tmp_path / "raw", (5, 9))).items()}
    for key, data in {"": b"", **files}.items():  # not by botocore, which would ask the server for a session
        headers = {"Content-Type": "application/octet-stream"}
        urllib.request.urlopen(
            urllib.request.Request(f"{s3.endpoint}/{name}{key}", data, headers, method="PUT")
        ).close()

    def express(request):
        if request.query.startswith("session"):
            keys = "<AccessKeyId>a</AccessKeyId><SecretAccessKey>b</SecretAccessKey><SessionToken>c</SessionToken>"
            keys += "<Expiration>2999-01-01T00:00:00Z</Expiration>"
            return Document(f"<CreateSessionResult><Credentials>{keys}</Credentials></CreateSessionResult>")
        return S3Error(400, "InvalidRequest") if prefix_of(request)[-1:] not in ("", "/") else None

    proxy.fault = express
    assert len(go.resharded(f"s3://{name}/raw/part-*.parquet")) == 14
    assert reshard_within(f"s3://{name}").samples == 14


def test_thousands_of_parts_have_one_size_as_r2_demands(monkeypatch):
    monkeypatch.setattr(s3_upload, "PART_BYTES", 4)
    sizes = {}

    def store(method, **arguments):
        if method == "upload_part":
            sizes[arguments["PartNumber"]] = len(arguments["Body"])
        return {"UploadId": "1", "ETag": "1"}

    upload = s3_upload.S3Upload(store)
    upload.write(bytes(4 * 9000 + 1))
    upload.commit()
    assert [sizes[number] for number in sorted(sizes)] == [4] * 9000 + [1]


def test_ten_thousand_parts_hold_most_of_a_tebibyte_and_none_is_over_the_limit():
    sizes = list(map(s3_upload.part_bytes, range(10_000)))
    assert sum(sizes) > 800 * 2**30 and max(sizes) <= 5 * 2**30


@pytest.mark.parametrize(
    ("options", "region"),
    [
        ({}, "eu-north-1"),
        ({"client_kwargs": {"region_name": "eu-west-3"}}, "eu-west-3"),
        ({"config_kwargs": {"region_name": "eu-west-3"}}, "eu-west-3"),
    ],
)
def test_requests_are_signed_for_aws_region_unless_an_option_names_another(proxy, bucket, monkeypatch, options, region):
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    assert shardtool.inspect(f"{bucket}/raw", storage_options=options).samples == 14
    assert {request.headers["authorization"].split("/")[2] for request in proxy.requests} == {region}


@moto_only
@sampled(
    ("folder", "source"),
    [
        ("data/a//b/", "data"),
        ("data//", "data"),
        ("data//b/", "data"),
        ("data//b/", "data//b"),
        ("data//", "data//*.parquet"),
        ("data//b/", "data/**/*.parquet"),
        ("data//", "data//part-{0,1}.parquet"),
        ("/", "/*.parquet"),
    ],
    one_in=4,
)
def test_a_key_with_two_slashes_in_a_row_is_planned_and_staged(s3, tmp_path, go, folder, source):
    bucket = s3.new_bucket()
    for name, data in contents(make_source(tmp_path / "raw", (5, 9))).items():
        s3.client.put_object(Bucket=bucket.removeprefix("s3://"), Key=folder + name, Body=data)
    assert list(map(id_of, go.both(f"{bucket}/{source}"))) == list(range(14))
    for place in "plan.json", "data/plan.json", "plans//a/plan.json":
        shardtool.plan(f"{bucket}/{source}", output=f"{bucket}/{place}", world_size=1)
        assert shardtool.stage(f"{bucket}/{place}", to=go.fresh()).shards == 2
        Storage().remove([f"{bucket}/{place}"])


@moto_only
def test_a_destination_with_two_slashes_in_a_row_is_written_under_that_name(s3, bucket, tmp_path):
    shardtool.reshard(f"{bucket}/raw", f"{bucket}/out//even", world_size=1, shards=1, jobs=1)
    assert sorted(s3.contents(f"{bucket}/out")) == [f"/even/{name}" for name in PUBLISHED]
    shardtool.plan(f"{bucket}/out//even", output=tmp_path / "plan.json", world_size=1)
    assert len(read_back(tmp_path / "plan.json", tmp_path)) == 14
