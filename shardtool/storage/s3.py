"""S3 and compatible stores.

s3fs supplies the client, so its options and the AWS variables work. The requests are made here,
because s3fs buffers 50 MiB a read and publishes a truncated object when a write is interrupted.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import aiohttp
from botocore import exceptions as boto
from fsspec.asyn import sync

from shardtool.errors import Error, redact
from shardtool.storage import urls
from shardtool.storage.backend import (
    PIECE_BYTES,
    Bytes,
    Entry,
    Missing,
    Sink,
    Transient,
    Unreachable,
    changed,
    missing,
    retrying,
)
from shardtool.storage.generic import GenericBackend

_PART_BYTES = 8 * 2**20
_PARTS_IN_FLIGHT = 2
_PASSING_CODES = {"SlowDown", "RequestTimeout", "InternalError", "IncompleteBody", "BadDigest", "OperationAborted"}
_BROKEN_CONNECTION = (
    aiohttp.ClientError,
    asyncio.TimeoutError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    boto.ConnectionError,
    ConnectionError,
    TimeoutError,
)


def _bucket_and_key(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket.rpartition("@")[2], key


class S3Backend(GenericBackend):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self.filesystem.retries = 1  # one layer retries, and it is ours

    def _arguments(self, url: str, options: Mapping[str, Any]) -> dict[str, Any]:
        config = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 256}
        return {
            "use_listings_cache": False,
            "skip_instance_cache": True,
            **options,
            "config_kwargs": {**config, **options.get("config_kwargs", {})},
        }

    def _explain(self, url: str, error: Exception) -> Exception:
        cause = error.__cause__ if isinstance(error, OSError) and error.__cause__ else error
        what = f"{redact(url)}: {self._describe(cause)}."
        if isinstance(cause, boto.ClientError):
            code = cause.response.get("Error", {}).get("Code", "")
            status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            if status == 507 or "StorageFull" in code or "Quota" in code:
                return Error(f"The store is full. {what} Make room and run the command again.")
            if status in (408, 429) or (status >= 500 and status != 501) or code in _PASSING_CODES:
                return Transient(what)
            if status in (412, 416):
                return changed(url)
            if code == "NoSuchBucket":
                return Missing(f"The bucket of {redact(url)} does not exist. Check its name and the endpoint.")
            if status == 404:
                return missing(url)
        if isinstance(error, PermissionError) or isinstance(cause, boto.NoCredentialsError):
            return Error(
                f"Access was denied to {what} Check the credentials (AWS_ACCESS_KEY_ID, AWS_PROFILE), "
                "or pass `--storage-option anon=true` for a public bucket."
            )
        if isinstance(cause, boto.EndpointConnectionError | boto.ConnectTimeoutError):
            return Unreachable(what)
        if isinstance(cause, _BROKEN_CONNECTION) or type(cause).__name__ == "ResponseParserError":
            return Transient(what)
        return super()._explain(url, error)

    def call(self, method: str, url: str, **arguments: Any) -> Any:
        """One request about the bucket of `url`."""
        with self.explaining(url):
            return self.filesystem.call_s3(method, self.filesystem.req_kw, Bucket=_bucket_and_key(url)[0], **arguments)

    def persist(self, method: str, url: str, **arguments: Any) -> Any:
        return retrying(lambda: self.call(method, url, **arguments))

    def stat(self, url: str) -> Entry | None:
        if key := _bucket_and_key(url)[1]:
            with contextlib.suppress(Missing):
                head = self.call("head_object", url, Key=key)
                return Entry(url, head["ContentLength"], head.get("ETag", ""))
        return None

    def walk(self, folder: str) -> list[Entry]:
        key = _bucket_and_key(folder)[1]
        prefix = f"{key}/" if key else ""
        entries: list[Entry] = []
        after: dict[str, str] = {}
        while True:
            page = self.persist("list_objects_v2", folder, Prefix=prefix, **after)
            entries += (
                Entry(f"{folder}/{item['Key'][len(prefix) :]}", item["Size"], item.get("ETag", ""))
                for item in page.get("Contents", ())
                if not item["Key"].endswith("/")
            )
            if not page.get("IsTruncated"):
                return entries
            after = {"ContinuationToken": page["NextContinuationToken"]}

    def receive(self, entry: Entry, start: int, stop: int, sink: Sink) -> None:
        request = {"Key": _bucket_and_key(entry.url)[1], "Range": f"bytes={start}-{stop - 1}"}
        if entry.version:
            request["IfMatch"] = entry.version
        response = self.call("get_object", entry.url, **request)
        sync(self.filesystem.loop, self._pump, entry.url, response, stop - start, sink)

    async def _pump(self, url: str, response: Any, length: int, sink: Sink) -> None:
        body = response["Body"]
        try:
            if response.get("ContentLength", length) != length:
                raise changed(url)
            while True:
                with self.explaining(url):
                    piece = await body.read(PIECE_BYTES)
                if not piece:
                    return
                sink(piece)
        finally:
            body.close()

    def upload(self, url: str, scratch: str | None, durable: bool) -> "_Upload":
        return _Upload(self, url)

    def remove(self, urls: Sequence[str]) -> None:
        for start in range(0, len(urls), 1000):
            objects = [{"Key": _bucket_and_key(url)[1]} for url in urls[start : start + 1000]]
            response = self.persist("delete_objects", urls[start], Delete={"Objects": objects, "Quiet": True})
            for failure in response.get("Errors", ()):
                if failure.get("Code") in _PASSING_CODES:
                    raise Transient(f"Cannot delete {failure.get('Key')}: {failure.get('Code')}.")
                if failure.get("Code") != "NoSuchKey":
                    raise Error(f"Cannot delete {failure.get('Key')}: {failure.get('Message')}. Allow s3:DeleteObject.")

    def tidy(self, folder: str) -> None:
        prefix = _bucket_and_key(urls.join(folder, "_"))[1][:-1]
        # A role that may write objects is often not allowed to list uploads.
        with contextlib.suppress(Error):
            # MinIO lists uploads only by exact key or for the whole bucket.
            for upload in self._open_uploads(folder, Prefix=prefix) or self._open_uploads(folder):
                if upload["Key"].startswith(prefix):
                    with contextlib.suppress(Missing):
                        self.persist("abort_multipart_upload", folder, Key=upload["Key"], UploadId=upload["UploadId"])

    def _open_uploads(self, url: str, **request: str) -> list[dict[str, str]]:
        uploads: list[dict[str, str]] = []
        while True:
            page = self.persist("list_multipart_uploads", url, **request)
            uploads += page.get("Uploads", ())
            if not page.get("IsTruncated"):
                return uploads
            request |= {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}


class _Upload:
    """One PUT for a small object, and parts sent in the background for a large one."""

    def __init__(self, backend: S3Backend, url: str) -> None:
        self._backend = backend
        self._url = url
        self._target = {"Key": _bucket_and_key(url)[1]}
        self._buffer = bytearray()
        self._size = 0
        self._parts: list[dict[str, Any]] = []
        self._in_flight: deque[Future[None]] = deque()
        self._senders = ThreadPoolExecutor(_PARTS_IN_FLIGHT)

    def write(self, data: Bytes) -> None:
        view = memoryview(data).cast("B")
        self._size += len(view)
        while view:
            # Parts grow, since an object may have only 10,000.
            room = (_PART_BYTES << (len(self._parts) // 1000)) - len(self._buffer)
            if not room:
                self._send_part()
            self._buffer += view[:room]
            view = view[room:]

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._backend.persist(method, self._url, **self._target, **arguments)

    def _send_part(self) -> None:
        if not self._parts:
            self._target["UploadId"] = self._call("create_multipart_upload")["UploadId"]
        if len(self._in_flight) == _PARTS_IN_FLIGHT:
            self._in_flight.popleft().result()
        part: dict[str, Any] = {"PartNumber": len(self._parts) + 1}
        body, self._buffer = bytes(self._buffer), bytearray()
        self._parts.append(part)
        self._in_flight.append(
            self._senders.submit(lambda: part.update(ETag=self._call("upload_part", Body=body, **part)["ETag"]))
        )

    def commit(self) -> None:
        if not self._parts:
            self._call("put_object", Body=bytes(self._buffer))
            return
        self._send_part()
        for sending in self._in_flight:
            sending.result()
        self._senders.shutdown()
        try:
            self._call("complete_multipart_upload", MultipartUpload={"Parts": self._parts})
        except Missing:
            # The first attempt may have succeeded and only its answer been lost.
            published = retrying(lambda: self._backend.stat(self._url))
            if published is None or published.size != self._size:
                raise

    def abort(self) -> None:
        self._senders.shutdown(wait=False, cancel_futures=True)
        if "UploadId" in self._target:
            with contextlib.suppress(Error):
                self._backend.call("abort_multipart_upload", self._url, **self._target)
