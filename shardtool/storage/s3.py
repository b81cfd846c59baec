"""S3 and compatible stores.

s3fs supplies the options, the credentials and the client, which is used a request at a time. Its file methods do not
serve: in 2026.9, `rm` deleted `a1.tar` for `a[1].tar` and passed over a denied deletion, `ls` took `a//` for `a/`, and
`info` made two requests for a missing name. Its files buffer 50 MiB for each read, and publish a truncated object when
a write is interrupted.
"""

import asyncio
import contextlib
import io
import math
import os
import re
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import fsspec
from botocore import exceptions as boto
from botocore.parsers import ResponseParserError
from fsspec.asyn import sync

from shardtool.core.errors import Error, without_login
from shardtool.core.threads import in_threads
from shardtool.core.urls import Entry, scheme
from shardtool.storage.backend import (
    PIECE_BYTES,
    Bytes,
    Denied,
    Fence,
    GaveUp,
    Missing,
    NameFilter,
    Sink,
    Transient,
    Write,
    changed,
    missing,
)
from shardtool.storage.retries import retrying
from shardtool.storage.s3_upload import S3Upload
from shardtool.storage.store import Store, may_pass

_CONFIG = {
    "retries": {"total_max_attempts": 1},  # `Storage` retries, so botocore must not.
    "max_pool_connections": 256,
    "connect_timeout": 10,  # also how long a server may stop reading an upload
    "read_timeout": 15,
}
_AWS_DOMAINS = (".amazonaws.com", ".amazonaws.com.cn", ".api.aws")
_CHECKSUMS = "request_checksum_calculation"
_PASSING_CODES = {"SlowDown", "RequestTimeout", "InternalError", "OperationAborted"}
_PASSING_ROLE_CODES = {"Throttling", "IDPCommunicationError"}  # from STS, which hands out the credentials of roles
_DAMAGED_UPLOAD_CODES = {"IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"}
_BROKEN_CONNECTION = (
    aiohttp.ClientError,
    asyncio.TimeoutError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    boto.ConnectionError,
    ResponseParserError,
)
_FAILED_LOOK_UP = (boto.NoCredentialsError, boto.CredentialRetrievalError)
_LARGEST_COPY_BYTES = 5 * 10**9


def _bucket(url: str) -> str:
    return without_login(url).split("/", 3)[2].rpartition("@")[2]


def _key(url: str) -> str:
    return without_login(url).partition("://")[2].partition("/")[2]


def _is_express(url: str) -> bool:
    """Whether it is an S3 Express bucket, which lists only prefixes that end in a slash."""
    return _bucket(url).endswith("--x-s3")


class _NoCredentials(Transient):
    """The metadata service may only be busy. It gets few attempts, since more often there are no credentials."""

    attempts = 4
    advice = (
        "Check the credentials (AWS_ACCESS_KEY_ID, AWS_PROFILE), or pass `--storage-option anon=true` for a public "
        "bucket."
    )


class _WatchedBody(io.BytesIO):
    """aiohttp has no timeout for a server that stops taking an upload."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._size, self._read_at, self._is_under_way = len(data), time.monotonic(), False

    def read(self, size: int | None = -1) -> bytes:
        piece = super().read(size)
        self._read_at, self._is_under_way = time.monotonic(), self.tell() < self._size
        return piece

    async def watch(self, request: Awaitable[Any], config: Any) -> Any:
        sending = asyncio.ensure_future(request)
        stalling, answering = config.connect_timeout or math.inf, config.read_timeout or math.inf
        while not (await asyncio.wait([sending], timeout=0.25))[0]:
            if time.monotonic() - self._read_at > (stalling if self._is_under_way else stalling + answering):
                sending.cancel()
                raise ConnectionError("the upload stalled")
        return sending.result()


class S3Backend(Store):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._deleting_singly: set[str] = set()  # the buckets that have refused to delete many objects at once
        self._without_credentials: Any = None  # the last driver that had none
        self._renewing = threading.Lock()

    def _connect(self, url: str, options: Mapping[str, Any]) -> Any:
        filesystem = fsspec.filesystem(scheme(url), **{**options, "asynchronous": False, "skip_instance_cache": True})
        if odd := filesystem.kwargs.keys() - {"profile"}:  # s3fs would hand them to botocore's session.
            raise ValueError(f"{min(odd)} is not one of the options key, secret, endpoint_url and the others of s3fs")
        filesystem.config_kwargs = config = {**_CONFIG, **filesystem.config_kwargs}
        filesystem.client_kwargs = client_options = dict(filesystem.client_kwargs)
        if filesystem.endpoint_url:
            client_options.pop("endpoint_url", None)
        if os.environ.get("AWS_REGION") and "region_name" not in config:  # botocore knows only the older name
            client_options.setdefault("region_name", os.environ["AWS_REGION"])

        try:
            meta = filesystem.connect().meta
        except _FAILED_LOOK_UP as error:
            raise self._explain(url, error) from None

        # Over https botocore appends a checksum to each upload, which many other stores reject.
        is_aws = (urlsplit(meta.endpoint_url).hostname or "").endswith(_AWS_DOMAINS)
        is_chosen = _CHECKSUMS in config or f"AWS_{_CHECKSUMS.upper()}" in os.environ
        if hasattr(meta.config, _CHECKSUMS) and not (is_aws or is_chosen):
            setattr(meta.config, _CHECKSUMS, "when_required")
            config[_CHECKSUMS] = "when_required"  # for any client that s3fs makes later
        return filesystem

    def _explain(self, url: str, error: Exception) -> Error:
        what = f"{url}: {self._describe(error)}."
        if isinstance(error, _FAILED_LOOK_UP) or "refreshed credentials are still expired" in what:
            return _NoCredentials(what)
        is_denied = isinstance(error, boto.PartialCredentialsError)
        if isinstance(error, boto.ClientError):
            code = error.response.get("Error", {}).get("Code") or ""
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            if status == 507 or "StorageFull" in code or "Quota" in code:
                return Error(f"The store is full. {what} Make room and run the command again.")
            if may_pass(status) or code in _PASSING_CODES | _PASSING_ROLE_CODES | _DAMAGED_UPLOAD_CODES:
                return Transient(what)
            if status in (412, 416):
                return changed(url)
            if code == "NoSuchBucket":
                return Missing(f"The bucket of {url} does not exist. Check its name and the endpoint.")
            if status == 404:
                return missing(url)
            is_denied = status in (401, 403) or "Token" in code
        if is_denied:
            return Denied(
                f"Access was denied to {what} Check the credentials (AWS_ACCESS_KEY_ID, AWS_PROFILE), "
                "or pass `--storage-option anon=true` for a public bucket. Without s3:ListBucket, a name that does "
                "not exist is denied too."
            )
        if "CERTIFICATE_VERIFY_FAILED" in what:
            return Error(f"Cannot trust {what} Check the endpoint, or name its authority in AWS_CA_BUNDLE.")
        if isinstance(error, boto.EndpointConnectionError | boto.ConnectTimeoutError):
            return self._unreachable(what)
        return Transient(what) if isinstance(error, _BROKEN_CONNECTION) else super()._explain(url, error)

    def _renew(self, url: str) -> None:
        """A client looks for credentials only when it is made, so one that found none has to be replaced."""
        with self._renewing:
            if self._driver is self._without_credentials:
                self._driver = self._new_driver(url)

    async def _request(self, method: str, url: str, arguments: Mapping[str, Any]) -> Any:
        driver = self._driver
        try:
            response = await self._send(driver, method, url, arguments)
        except boto.NoCredentialsError:
            self._without_credentials = driver
            raise
        self.answered.set()
        return response

    @staticmethod
    async def _send(driver: Any, method: str, url: str, arguments: Mapping[str, Any]) -> Any:
        await driver.set_session()
        client = await driver.get_s3(_bucket(url))
        # `requester_pays` and `s3_additional_kwargs` apply to each kind of request that can take them.
        accepted = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[method]).input_shape
        options = {**driver.s3_additional_kwargs, **driver.req_kw}
        request = {name: value for name, value in options.items() if name in accepted.members}
        request.update(arguments, Bucket=_bucket(url))
        if "Body" in request:
            request["Body"] = body = _WatchedBody(request["Body"])
            return await body.watch(getattr(client, method)(**request), client.meta.config)
        return await getattr(client, method)(**request)

    def _call(self, method: str, url: str, **arguments: Any) -> Any:
        """One attempt at a request about the bucket of `url`."""
        self._renew(url)
        with self._explaining(url):
            return sync(self._driver.loop, self._request, method, url, arguments)

    def _persist(self, method: str, url: str, **arguments: Any) -> Any:
        return retrying(lambda: self._call(method, url, **arguments))

    def _pages(self, method: str, url: str, markers: Sequence[str], **arguments: str) -> Iterator[Any]:
        """Each page is retried by itself."""
        while True:
            yield (page := self._persist(method, url, **arguments))
            if not page.get("IsTruncated"):
                return
            arguments |= {name: page[f"Next{name}"] for name in markers}

    def _look_up(self, url: str) -> Entry | None:
        if _key(url):
            with contextlib.suppress(Missing):
                head = self._call("head_object", url, Key=_key(url))
                return Entry(url, head["ContentLength"], head.get("ETag", ""))
        return None

    def _is_no_file(self, url: str) -> bool:
        """S3 denies the name `raw` to a role that is limited to `raw/*`, which may still list the folder."""
        key = _key(url)
        for prefix in [f"{key}/"] if _is_express(url) else [key, f"{key}/"]:
            with contextlib.suppress(Denied):
                listed = self._call("list_objects_v2", url, Prefix=prefix, MaxKeys=1).get("Contents", ())
                return all(item["Key"] != key for item in listed)
        return super()._is_no_file(url)

    def _list(self, folder: str, name_start: str = "", **arguments: str) -> Iterator[Entry | str]:
        """Files as entries and, given a Delimiter, folders as URLs."""
        prefix = _key(f"{folder}/")
        # MinIO refuses a prefix whose last part is `.` or `..`.
        if _is_express(folder) or not name_start.strip(". "):
            name_start = ""
        for page in self._pages(
            "list_objects_v2", folder, ["ContinuationToken"], Prefix=prefix + name_start, **arguments
        ):
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):
                    yield Entry(f"{folder}/{item['Key'][len(prefix) :]}", item["Size"], item.get("ETag", ""))
            for item in page.get("CommonPrefixes", ()):
                yield f"{folder}/{item['Prefix'][len(prefix) : -1]}"

    def walk(self, folder: str) -> list[Entry]:
        return [entry for entry in self._list(folder) if isinstance(entry, Entry)]

    def children(self, folder: str, wanted: NameFilter, name_start: str = "") -> list[Entry | str]:
        listed = self._list(folder, name_start, Delimiter="/")
        return [each for each in listed if wanted((each if isinstance(each, str) else each.url)[len(folder) + 1 :])]

    async def _pieces(self, entry: Entry, start: int, stop: int) -> AsyncGenerator[bytes, None]:
        """The pieces may end before `stop`. `Storage` then asks for the rest."""
        condition = {"IfMatch": entry.version} if entry.version else {}
        arguments = {"Key": _key(entry.url), "Range": f"bytes={start}-{stop - 1}", **condition}
        with self._explaining(entry.url):
            response = await self._request("get_object", entry.url, arguments)
            with contextlib.closing(response["Body"]) as body:
                stated = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.get("ContentRange", ""))
                if stated and int(stated[2]) < stop:
                    raise changed(entry.url)
                if (int(stated[1]) if stated else 0) != start or response.get("ContentLength", 0) > stop - start:
                    raise Error(f"The server of {entry.url} ignores byte ranges. Check the endpoint, or copy the file.")
                while piece := await body.read(PIECE_BYTES):
                    yield piece[: max(0, stop - start)]
                    start += len(piece)

    def receive(self, entry: Entry, start: int, stop: int, sink: Sink, any_thread: bool = False) -> None:
        self._renew(entry.url)
        loop, pieces = self._driver.loop, self._pieces(entry, start, stop)

        async def feed(sink: Sink, room: float) -> bool:
            """Whether there may be more."""
            async for piece in pieces:
                sink(piece)
                if (room := room - len(piece)) <= 0:
                    return True
            return False

        has_more = True
        try:
            if any_thread:  # This saves handing each piece from the loop's thread to another.
                has_more = sync(loop, feed, sink, math.inf)
            while has_more:
                batch: list[Bytes] = []
                try:
                    has_more = sync(loop, feed, batch.append, PIECE_BYTES)
                except Transient:  # What came before the fault need not be fetched again.
                    for piece in batch:
                        sink(piece)
                    raise
                for piece in batch:
                    sink(piece)
        finally:
            if has_more:
                asyncio.run_coroutine_threadsafe(pieces.aclose(), loop)

    @contextlib.contextmanager
    def create(self, url: str, fence: Fence | None) -> Iterator[Write]:
        upload = S3Upload(lambda method, **arguments: self._call(method, url, Key=_key(url), **arguments))
        try:
            yield upload.write
            upload.commit(fence)
        except BaseException:
            upload.abort()
            raise

    def move(self, entry: Entry, url: str) -> bool:
        if entry.size > _LARGEST_COPY_BYTES:
            return False
        try:
            source = {"Bucket": _bucket(entry.url), "Key": _key(entry.url)}
            self._call("copy_object", url, Key=_key(url), CopySource=source)
        except Transient:
            raise
        except Error:
            # The caller copies the bytes itself. If the fault was not a lack of copying, it will show again then.
            return False
        self.remove([entry.url])
        return True

    def remove(self, urls: Sequence[str]) -> None:
        for start in range(0, len(urls), 1000):
            some = urls[start : start + 1000]
            if _bucket(some[0]) in self._deleting_singly or not self._remove_together(some):
                self._deleting_singly.add(_bucket(some[0]))
                in_threads(self._remove_one, some)

    def _remove_together(self, urls: Sequence[str]) -> bool:
        """False if the store refuses the request. GCS lacks it, and others want a checksum that botocore dropped."""
        objects = [{"Key": _key(url)} for url in urls]
        try:
            response = self._persist("delete_objects", urls[0], Delete={"Objects": objects, "Quiet": True})
        except (GaveUp, Denied):
            raise
        except Error:
            return False
        for failure in response.get("Errors", ()):
            if failure.get("Code") in _PASSING_CODES:
                raise Transient(f"Cannot delete {failure.get('Key')}: {failure.get('Code')}.")
            if failure.get("Code") != "NoSuchKey":
                raise Error(f"Cannot delete {failure.get('Key')}: {failure.get('Message')}. Allow s3:DeleteObject.")
        return True

    def _remove_one(self, url: str) -> None:
        with contextlib.suppress(Missing):
            self._persist("delete_object", url, Key=_key(url))

    def abort_uploads(self, folder: str, is_own: NameFilter) -> None:
        def open_uploads(**arguments: str) -> list[dict[str, str]]:
            pages = self._pages("list_multipart_uploads", folder, ["KeyMarker", "UploadIdMarker"], **arguments)
            return [upload for page in pages for upload in page.get("Uploads", ())]

        prefix = _key(f"{folder}/")
        try:
            # MinIO lists uploads only by exact key or for the whole bucket.
            for upload in open_uploads(Prefix=prefix) or open_uploads():
                if upload["Key"].startswith(prefix) and is_own(upload["Key"][len(prefix) :]):
                    with contextlib.suppress(Missing):
                        self._persist("abort_multipart_upload", folder, Key=upload["Key"], UploadId=upload["UploadId"])
        except GaveUp:
            raise
        except Error:
            pass  # A role that may write objects is often not allowed to list or abort uploads.
