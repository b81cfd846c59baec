"""An S3 object that appears whole or not at all."""

import contextlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from shardtool.core.errors import Error
from shardtool.core.threads import result_of
from shardtool.storage.backend import Bytes, Fence, GaveUp, Missing
from shardtool.storage.retries import retrying

PART_BYTES = 8 * 2**20
_PARTS_IN_FLIGHT = 2
_SECONDS_TO_SETTLE = 2


def part_bytes(number: int) -> int:
    """R2 needs parts of one size, but an object may have only 10,000. So they grow only for the last thousand."""
    return PART_BYTES << max(0, (number - 9000) // 100)


class S3Upload:
    """One PUT for a small object, and parts sent in the background for a large one."""

    def __init__(self, request: Callable[..., Any]) -> None:
        """`request(method, **arguments)` makes one attempt at a request about the object."""
        self._request = request
        self._upload: dict[str, str] = {}
        self._buffer = bytearray()
        self._size = 0
        self._parts: list[dict[str, Any]] = []
        self._in_flight: deque[Future[None]] = deque()
        self._senders = ThreadPoolExecutor(_PARTS_IN_FLIGHT)

    def write(self, data: Bytes) -> None:
        view = memoryview(data).cast("B")
        self._size += len(view)
        while view:
            room = part_bytes(len(self._parts)) - len(self._buffer)
            if not room:
                self._send_part()
            self._buffer += view[:room]
            view = view[room:]

    def _persist(self, method: str, **arguments: Any) -> Any:
        return retrying(lambda: self._request(method, **self._upload, **arguments))

    def _send_part(self) -> None:
        if not self._parts:
            self._upload["UploadId"] = self._persist("create_multipart_upload")["UploadId"]
        if len(self._in_flight) == _PARTS_IN_FLIGHT:
            result_of(self._in_flight.popleft())
        part: dict[str, Any] = {"PartNumber": len(self._parts) + 1}
        body, self._buffer = bytes(self._buffer), bytearray()
        self._parts.append(part)
        self._in_flight.append(
            self._senders.submit(lambda: part.update(ETag=self._persist("upload_part", Body=body, **part)["ETag"]))
        )

    def commit(self, fence: Fence | None = None) -> None:
        if self._parts and self._buffer:
            self._send_part()
        for sending in self._in_flight:
            result_of(sending)
        self._senders.shutdown()
        if fence:
            fence()
            try:
                # A request can land long after the fence was passed. It must not replace a successor's file then.
                self._complete(IfNoneMatch="*")
                return
            except GaveUp:
                raise
            except Error:  # The object exists, or the store has no conditional writes. Any other fault will show again.
                fence()
        self._complete()

    def _complete(self, **condition: str) -> None:
        if not self._parts:
            self._persist("put_object", Body=bytes(self._buffer), **condition)
            return
        try:
            self._persist("complete_multipart_upload", MultipartUpload={"Parts": self._parts}, **condition)
        except Missing:
            # The first attempt may have succeeded and only its answer been lost.
            if retrying(lambda: self._request("head_object"))["ContentLength"] != self._size:
                raise

    def abort(self) -> None:
        self._senders.shutdown(wait=False, cancel_futures=True)
        if self._upload:
            # S3 may keep a part that arrives after the abort.
            wait([sending for sending in self._in_flight if sending.running()], _SECONDS_TO_SETTLE)
            with contextlib.suppress(Error):
                self._request("abort_multipart_upload", **self._upload)
