"""S3 servers on loopback, and a way to fill and look into them that does not go through shardtool."""

import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path
from typing import Any

import botocore.session
from botocore.config import Config

from tests.support.tls import make_certificate

ACCESS_KEY = "testing"
SECRET_KEY = "testing123"
REGION = "us-east-1"
STARTUP_SECONDS = 60


class S3Server:
    def __init__(self, endpoint: str, certificate: Path | None = None) -> None:
        self.endpoint = endpoint
        self.certificate = certificate

    @property
    def environment(self) -> dict[str, str]:
        """The variables that point a client at this server and keep it from looking for real credentials."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
            **({"AWS_CA_BUNDLE": str(self.certificate)} if self.certificate else {}),
        }

    @cached_property
    def client(self) -> Any:
        return self._client_of("s3")

    def _client_of(self, service: str) -> Any:
        return botocore.session.Session().create_client(
            service,
            verify=self.certificate and str(self.certificate),
            endpoint_url=self.endpoint,
            region_name=REGION,
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            config=Config(proxies={}, s3={"addressing_style": "path"}),
        )

    def role(self, *allowed: dict[str, Any]) -> dict[str, str]:
        """The variables of a session that may do only what these policy statements name. Only MinIO enforces them."""
        policy = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **each} for each in allowed]}
        keys = self._client_of("sts").assume_role(
            RoleArn="arn:aws:iam::000000000000:role/limited", RoleSessionName="test", Policy=json.dumps(policy)
        )["Credentials"]
        return {
            "AWS_ACCESS_KEY_ID": keys["AccessKeyId"],
            "AWS_SECRET_ACCESS_KEY": keys["SecretAccessKey"],
            "AWS_SESSION_TOKEN": keys["SessionToken"],
        }

    def new_bucket(self) -> str:
        name = f"bucket-{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name)
        return f"s3://{name}"

    def upload(self, local: str | Path, url: str) -> None:
        """Copy a folder's files under `url`, or a file to `url` (into it, if it is a bucket or ends in a slash)."""
        local = Path(local)
        bucket, key = _split(url)
        prefix = _as_folder(key)
        if local.is_dir():
            files = {prefix + p.relative_to(local).as_posix(): p for p in sorted(local.rglob("*")) if p.is_file()}
        else:
            files = {prefix + local.name if key == prefix else key: local}
        for name, path in files.items():
            with path.open("rb") as body:
                self.client.put_object(Bucket=bucket, Key=name, Body=body)

    def contents(self, url: str) -> dict[str, bytes]:
        """Every object under the folder `url`, by its key relative to that folder."""
        bucket, key = _split(url)
        prefix = _as_folder(key)
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        keys = [entry["Key"] for page in pages for entry in page.get("Contents", [])]
        return {k.removeprefix(prefix): self.client.get_object(Bucket=bucket, Key=k)["Body"].read() for k in keys}

    def open_uploads(self, url: str) -> list[str]:
        """The full key of each unfinished multipart upload at or under `url`."""
        bucket, key = _split(url)
        # MinIO takes a prefix for an exact key, so list the whole bucket and filter here.
        pages = self.client.get_paginator("list_multipart_uploads").paginate(Bucket=bucket)
        keys = [entry["Key"] for page in pages for entry in page.get("Uploads", [])]
        return sorted(k for k in keys if k == key or k.startswith(_as_folder(key)))


@contextmanager
def moto_server() -> Iterator[S3Server]:
    """A subprocess, so that the server shares neither the interpreter lock nor a fork with the code under test."""
    (port,) = _free_ports(1)
    command = [sys.executable, str(Path(__file__).parent / "programs/moto_s3.py"), str(port)]
    with _serving(command, {}, port, health_path="/") as server:
        yield server


@contextmanager
def minio_server(directory: str | Path, *, https: bool = False) -> Iterator[S3Server]:
    """MinIO from PATH, with its objects in `directory`. Unlike moto, it checks signatures and is fast."""
    binary = shutil.which("minio")
    if binary is None:
        raise FileNotFoundError("minio is not on PATH.")
    Path(directory).mkdir(parents=True, exist_ok=True)
    port, console_port = _free_ports(2)
    settings = {
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    with tempfile.TemporaryDirectory() as certificates:  # otherwise it makes a folder in HOME
        command = [binary, "server", "--certs-dir", certificates, "--address", f"127.0.0.1:{port}"]
        command += ["--console-address", f"127.0.0.1:{console_port}", str(directory)]
        certificate = make_certificate(certificates) if https else None
        with _serving(command, settings, port, "/minio/health/cluster", certificate) as server:
            yield server


@contextmanager
def _serving(
    command: list[str], settings: dict[str, str], port: int, health_path: str, certificate: Path | None = None
) -> Iterator[S3Server]:
    server = S3Server(f"{'https' if certificate else 'http'}://127.0.0.1:{port}", certificate)
    environment = {**os.environ, **server.environment, **settings}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + STARTUP_SECONDS
            while not _is_healthy(port, health_path, certificate):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{' '.join(command)} did not start:\n{log.read().decode(errors='replace')}")
                time.sleep(0.05)
            yield server
        finally:
            process.kill()


def _is_healthy(port: int, path: str, certificate: Path | None) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    if certificate:
        context = ssl.create_default_context(cafile=certificate)
        connection = HTTPSConnection("127.0.0.1", port, timeout=5, context=context)
    try:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


def _free_ports(count: int) -> list[int]:
    with ExitStack() as held:  # all open at once, so that they differ
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


def _as_folder(key: str) -> str:
    return key if not key or key.endswith("/") else key + "/"
