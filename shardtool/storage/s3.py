"""S3 and compatible stores.

s3fs is used a request at a time. Its files buffer 50 MiB for each read, and publish a truncated object when a write is
interrupted.
"""

import asyncio
import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import aiohttp
from botocore import exceptions as boto

from shardtool.core.errors import Error, without_login
from shardtool.core.urls import Entry
from shardtool.storage.backend import (
    PIECE_BYTES,
    Bytes,
    Denied,
    GaveUp,
    Missing,
    NameFilter,
    Sink,
    Transient,
    changed,
    missing,
    retrying,
)
from shardtool.storage.generic import GenericBackend
from shardtool.storage.s3_client import S3Client, UploadStalled
from shardtool.storage.s3_upload import S3Upload

_PASSING_CODES = {
    "XAmzContentSHA256Mismatch",
    "SlowDown",
    "RequestTimeout",
    "InternalError",
    "IncompleteBody",
    "BadDigest",
    "OperationAborted",
}
_BROKEN_CONNECTION = (
    aiohttp.ClientError,
    asyncio.TimeoutError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    boto.ConnectionError,
    ConnectionError,
    TimeoutError,
)
_DELETIONS_AT_ONCE = 16
_LARGEST_COPY_BYTES = 5 * 10**9


def _is_express(url: str) -> bool:
    """Whether it is an S3 Express bucket, which lists only prefixes that end in a slash."""
    return _bucket_and_key(url)[0].endswith("--x-s3")


def _bucket_and_key(url: str) -> tuple[str, str]:
    bucket, _, key = without_login(url).partition("://")[2].partition("/")
    return bucket.rpartition("@")[2], key


def _check_range(url: str, response: Mapping[str, Any], start: int, stop: int) -> None:
    """Refuse a response that is not the requested range. A short one is fine, since the caller asks for the rest."""
    stated = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.get("ContentRange", ""))
    if stated and int(stated[2]) < stop:
        raise changed(url)
    if (int(stated[1]) if stated else 0) != start or response.get("ContentLength", 0) > stop - start:
        raise Error(f"The server of {url} ignores byte ranges. Check the endpoint, or copy the file first.")


class S3Backend(GenericBackend):
    def __init__(self, url: str, options: Mapping[str, Any], driver: Any) -> None:
        self._driver = driver
        self._deletes_singly = False
        super().__init__(url, options)

    def _connect(self, url: str, options: Mapping[str, Any]) -> S3Client:
        return S3Client(self._driver, options)

    def _explain(self, url: str, error: Exception) -> Exception:
        what = f"{url}: {self._describe(error)}."
        denied = isinstance(error, boto.NoCredentialsError | boto.PartialCredentialsError)
        if isinstance(error, boto.ClientError):
            code = error.response.get("Error", {}).get("Code", "")
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            if status == 507 or "StorageFull" in code or "Quota" in code:
                return Error(f"The store is full. {what} Make room and run the command again.")
            if status in (408, 429) or (status >= 500 and status != 501) or code in _PASSING_CODES:
                return Transient(what)
            if status in (412, 416):
                return changed(url)
            if code == "NoSuchBucket":
                return Missing(f"The bucket of {url} does not exist. Check its name and the endpoint.")
            if status == 404:
                return missing(url)
            denied = status in (401, 403) or "Token" in code
        if denied:
            return Denied(
                f"Access was denied to {what} Check the credentials (AWS_ACCESS_KEY_ID, AWS_PROFILE), "
                "or pass `--storage-option anon=true` for a public bucket. Without s3:ListBucket, a name that does "
                "not exist is denied too."
            )
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return Error(f"Cannot trust {what} Check the endpoint, or name its authority in AWS_CA_BUNDLE.")
        if isinstance(error, boto.EndpointConnectionError | boto.ConnectTimeoutError):
            return self._unreachable(what)
        if isinstance(error, UploadStalled):
            return Transient(f"{url}: the upload stalled.")
        if isinstance(error, _BROKEN_CONNECTION) or type(error).__name__ == "ResponseParserError":
            return Transient(what)
        return super()._explain(url, error)

    def call(self, method: str, url: str, **arguments: Any) -> Any:
        """One request about the bucket of `url`."""
        with self.explaining(url):
            response = self.filesystem.request(method, Bucket=_bucket_and_key(url)[0], **arguments)
        self._has_answered = True
        return response

    def persist(self, method: str, url: str, **arguments: Any) -> Any:
        return retrying(lambda: self.call(method, url, **arguments))

    def stat(self, url: str) -> Entry | None:
        try:
            return self._head(url)
        except Denied:
            if self._is_no_file(url):
                return None
            raise

    def _head(self, url: str) -> Entry | None:
        if key := _bucket_and_key(url)[1]:
            with contextlib.suppress(Missing):
                head = self.call("head_object", url, Key=key)
                return Entry(url, head["ContentLength"], head.get("ETag", ""))
        return None

    def _is_no_file(self, url: str) -> bool:
        """Whether a name that was denied is known not to be a file.

        S3 denies the name `raw` to a role that is limited to `raw/*`, and denies every missing name to a role that may
        not list.
        """
        key = _bucket_and_key(url)[1]
        for prefix in [f"{key}/"] if _is_express(url) else [key, f"{key}/"]:
            with contextlib.suppress(Denied):
                listed = self.call("list_objects_v2", url, Prefix=prefix, MaxKeys=1).get("Contents", ())
                return all(item["Key"] != key for item in listed)
        with contextlib.suppress(Denied):
            return self._head(f"{url}/index.json") is not None
        return False

    def _list(self, folder: str, name_start: str = "", **request: str) -> Iterator[Entry | str]:
        """Files as entries and, given a Delimiter, folders as URLs. Each page is retried by itself."""
        prefix = _bucket_and_key(f"{folder}/")[1]
        # MinIO refuses a prefix whose last part is `.` or `..`.
        if _is_express(folder) or not name_start.strip(". "):
            name_start = ""
        while True:
            page = self.persist("list_objects_v2", folder, Prefix=prefix + name_start, **request)
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):
                    yield Entry(f"{folder}/{item['Key'][len(prefix) :]}", item["Size"], item.get("ETag", ""))
            for item in page.get("CommonPrefixes", ()):
                yield f"{folder}/{item['Prefix'][len(prefix) : -1]}"
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def walk(self, folder: str) -> list[Entry]:
        return [entry for entry in self._list(folder) if isinstance(entry, Entry)]

    def children(self, folder: str, wanted: NameFilter, name_start: str = "") -> list[Entry | str]:
        listed = self._list(folder, name_start, Delimiter="/")
        return [each for each in listed if wanted((each if isinstance(each, str) else each.url)[len(folder) + 1 :])]

    @contextlib.contextmanager
    def _body(self, entry: Entry, start: int, stop: int) -> Iterator[Any]:
        request = {"Key": _bucket_and_key(entry.url)[1], "Range": f"bytes={start}-{stop - 1}"}
        if entry.version:
            request["IfMatch"] = entry.version
        response = self.call("get_object", entry.url, **request)
        try:
            _check_range(entry.url, response, start, stop)
            yield response["Body"]
        finally:
            self.filesystem.close(response["Body"])

    def receive(self, entry: Entry, start: int, stop: int, sink: Sink) -> None:
        with self._body(entry, start, stop) as body:
            while True:
                pieces: list[Bytes] = []
                fault = self.filesystem.feed(body, pieces.append, PIECE_BYTES)
                for piece in pieces:
                    sink(piece)
                if fault:
                    raise self._explain(entry.url, fault)
                if not pieces:
                    return

    def receive_on_loop(self, entry: Entry, start: int, stop: int, sink: Sink) -> None:
        with self._body(entry, start, stop) as body:
            # Asking for one byte more reads to the response's end, which frees its connection for the next request.
            if fault := self.filesystem.feed(body, sink, stop - start + 1):
                raise self._explain(entry.url, fault)

    def upload(self, url: str, scratch: str | None, durable: bool) -> S3Upload:
        key = _bucket_and_key(url)[1]
        return S3Upload(lambda method, **arguments: self.call(method, url, Key=key, **arguments))

    def move(self, entry: Entry, url: str) -> bool:
        if entry.size > _LARGEST_COPY_BYTES:
            return False
        bucket, key = _bucket_and_key(entry.url)
        try:
            self.call("copy_object", url, Key=_bucket_and_key(url)[1], CopySource={"Bucket": bucket, "Key": key})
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
            if self._deletes_singly or not self._remove_together(some):
                self._deletes_singly = True
                with ThreadPoolExecutor(_DELETIONS_AT_ONCE) as pool:
                    list(pool.map(self._remove_one, some))

    def _remove_together(self, urls: Sequence[str]) -> bool:
        """False if the store refuses the request. GCS lacks it, and others want a checksum that botocore dropped."""
        objects = [{"Key": _bucket_and_key(url)[1]} for url in urls]
        try:
            response = self.persist("delete_objects", urls[0], Delete={"Objects": objects, "Quiet": True})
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
            self.persist("delete_object", url, Key=_bucket_and_key(url)[1])

    def abort_uploads(self, folder: str, is_own: Callable[[str], object]) -> None:
        key = _bucket_and_key(folder)[1]
        prefix = f"{key}/" if key else ""
        try:
            # MinIO lists uploads only by exact key or for the whole bucket.
            for upload in self._open_uploads(folder, Prefix=prefix) or self._open_uploads(folder):
                if upload["Key"].startswith(prefix) and is_own(upload["Key"][len(prefix) :]):
                    with contextlib.suppress(Missing):
                        self.persist("abort_multipart_upload", folder, Key=upload["Key"], UploadId=upload["UploadId"])
        except GaveUp:
            raise
        except Error:
            pass  # a role that may write objects is often not allowed to list or abort uploads

    def _open_uploads(self, url: str, **request: str) -> list[dict[str, str]]:
        uploads: list[dict[str, str]] = []
        while True:
            page = self.persist("list_multipart_uploads", url, **request)
            uploads += page.get("Uploads", ())
            if not page.get("IsTruncated"):
                return uploads
            request |= {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}
