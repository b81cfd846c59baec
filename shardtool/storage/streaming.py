"""What S3 and the web share: each is HTTP through aiohttp, on fsspec's event loop.

fsspec's own reads do not serve. Its files buffer up to 50 MiB, and `cat_file` neither notices that a file has changed,
nor that a server has ignored the range and sent all of it.
"""

import asyncio
import contextlib
import math
from abc import abstractmethod
from collections.abc import AsyncGenerator
from typing import Any

import aiohttp
from fsspec.asyn import sync

from shardtool.core import urls
from shardtool.core.errors import Error
from shardtool.core.urls import Entry
from shardtool.storage.backend import PIECE_BYTES, Bytes, Denied, Sink, Transient, Unreachable
from shardtool.storage.generic import GenericBackend


def may_pass(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


class StreamingBackend(GenericBackend):
    _authority_variable: str  # names a private certificate authority
    _broken_connection: tuple[type[Exception], ...] = (aiohttp.ClientError, asyncio.TimeoutError, ConnectionError)
    _no_connection: tuple[type[Exception], ...] = (aiohttp.ClientConnectorError, aiohttp.ServerTimeoutError)
    _has_answered = False

    @abstractmethod
    def _look_up(self, url: str) -> Entry | None:
        """Like `stat`, with one request."""

    @abstractmethod
    def _open(self, entry: Entry, start: int, stop: int) -> contextlib.AbstractAsyncContextManager[tuple[int, Any]]:
        """Ask for a range. Yields the offset at which the response really begins, and its body."""

    def _explain(self, url: str, error: Exception) -> Error:
        what = f"{url}: {self._describe(error)}."
        if "CERTIFICATE_VERIFY_FAILED" in what:
            return Error(f"Cannot trust {what} Check the address, or name its authority in {self._authority_variable}.")
        if isinstance(error, self._no_connection) and not self._has_answered:
            return Unreachable(what)
        if isinstance(error, self._broken_connection) and not isinstance(error, aiohttp.InvalidURL):
            return Transient(what)
        return super()._explain(url, error)

    def stat(self, url: str) -> Entry | None:
        try:
            return self._look_up(url)
        except Denied:
            if self._is_no_file(url):
                return None
            raise

    def _is_no_file(self, url: str) -> bool:
        """Whether a name that was denied is known not to be a file. An unlistable bucket denies a dataset's folder."""
        with contextlib.suppress(Denied):
            return self._look_up(urls.exact(urls.join(url, "index.json"))) is not None
        return False

    async def _pieces(self, entry: Entry, start: int, stop: int) -> AsyncGenerator[bytes, None]:
        with self._explaining(entry.url):
            async with self._open(entry, start, stop) as (position, body):
                # Reading on to the response's end frees its connection for the next request.
                while position <= stop and (piece := await body.read(PIECE_BYTES)):
                    if wanted := piece[max(0, start - position) : stop - position]:
                        yield wanted
                    position += len(piece)

    def receive(self, entry: Entry, start: int, stop: int, sink: Sink, any_thread: bool = False) -> None:
        loop, pieces = self._filesystem.loop, self._pieces(entry, start, stop)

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
                finally:  # What came before a fault need not be fetched again.
                    for piece in batch:
                        sink(piece)
        finally:
            if has_more:
                asyncio.run_coroutine_threadsafe(pieces.aclose(), loop)
