"""Single S3 requests through s3fs, which supplies the credentials, the options and the connections."""

import asyncio
import inspect
import io
import os
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import fsspec
import fsspec.config
from fsspec.asyn import sync

from shardtool.storage.backend import PIECE_BYTES, Sink

_CONFIG = {
    "retries": {"total_max_attempts": 1},  # `Storage` retries, so botocore must not.
    "max_pool_connections": 256,
    "connect_timeout": 10,  # also how long a server may stop reading an upload
    "read_timeout": 15,
}
_SESSION_OPTIONS = ("profile",)
# These tune buffers and caches, so a dict that is shared with pandas or datasets may hold them.
_UNUSED = ("default_", "cache_", "listings_", "max_", "use_listings", "skip_instance", "fixed_upload", "version_aware")
_AWS_DOMAINS = (".amazonaws.com", ".amazonaws.com.cn", ".api.aws")
_CHECKSUMS = "request_checksum_calculation"


class UploadStalled(Exception):
    pass


class _WatchedBody(io.BytesIO):
    """Knows when it was last read, since aiohttp has no timeout for a server that stops taking an upload."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.read_at = time.monotonic()
        self.is_under_way = False
        self._size = len(data)

    def read(self, size: int | None = -1) -> bytes:
        piece = super().read(size)
        self.read_at, self.is_under_way = time.monotonic(), self.tell() < self._size
        return piece


class S3Client:
    def __init__(self, driver: Any, given: Mapping[str, Any]) -> None:
        options = {**fsspec.config.conf.get("s3", {}), **given}
        parameters = (inspect.signature(vars(each).get("__init__", object)).parameters for each in driver.__mro__[:-1])
        known = {name for each in parameters for name in each} - {"self", "args", "kwargs", "storage_options"}
        known.update(_SESSION_OPTIONS)
        for name in options:
            if name not in known and not name.startswith(_UNUSED):
                raise ValueError(f"{name} is not one of the options key, secret, endpoint_url and the others of s3fs")
        options = {name: value for name, value in options.items() if name in known}
        self._config = {**_CONFIG, **(options.get("config_kwargs") or {})}
        client_options = dict(options.get("client_kwargs") or {})
        if options.get("endpoint_url"):
            client_options.pop("endpoint_url", None)
        if os.environ.get("AWS_REGION") and "region_name" not in self._config:  # botocore knows only the older name
            client_options.setdefault("region_name", os.environ["AWS_REGION"])
        own = {"config_kwargs": self._config, "client_kwargs": client_options, "asynchronous": False}
        self._filesystem = driver(**{**options, **own, "skip_instance_cache": True})
        self._filesystem.retries = 1
        self._avoid_checksum_trailers()

    def _avoid_checksum_trailers(self) -> None:
        """Over https botocore appends a checksum to each upload, which many other stores reject."""
        client = self._filesystem.connect()
        is_aws = (urlsplit(client.meta.endpoint_url).hostname or "").endswith(_AWS_DOMAINS)
        is_chosen = _CHECKSUMS in self._config or f"AWS_{_CHECKSUMS.upper()}" in os.environ
        if hasattr(client.meta.config, _CHECKSUMS) and not (is_aws or is_chosen):
            setattr(client.meta.config, _CHECKSUMS, "when_required")
            self._filesystem.config_kwargs[_CHECKSUMS] = "when_required"  # for any client that it makes later

    def request(self, method: str, **arguments: Any) -> Any:
        """One attempt, which raises botocore's exceptions."""
        try:
            if "Body" in arguments:
                return sync(self._filesystem.loop, self._send, method, arguments)
            return self._filesystem.call_s3(method, **arguments)
        except Exception as error:
            # s3fs turns the server's answers into OSErrors, which no longer tell the status.
            raise (error.__cause__ if hasattr(error.__cause__, "response") else None) or error from None

    async def _send(self, method: str, arguments: dict[str, Any]) -> Any:
        body = _WatchedBody(arguments["Body"])
        sending = asyncio.ensure_future(self._filesystem._call_s3(method, **{**arguments, "Body": body}))
        stalling, answering = (self._config[name] or float("inf") for name in ("connect_timeout", "read_timeout"))
        while not (await asyncio.wait([sending], timeout=0.25))[0]:
            if time.monotonic() - body.read_at > (stalling if body.is_under_way else stalling + answering):
                sending.cancel()
                raise UploadStalled
        return sending.result()

    def feed(self, body: Any, sink: Sink, size: int) -> Exception | None:
        """Hand the next `size` bytes of a response to `sink`, on the event loop's thread. Returns any fault in them."""

        faults: list[Exception] = []  # kept apart from those of the sink, which are raised

        async def feed_pieces(room: int) -> None:
            while room > 0:
                try:
                    piece = await body.read(min(room, PIECE_BYTES))
                except Exception as error:
                    faults.append(error)
                    return
                if not piece:
                    return
                sink(piece)
                room -= len(piece)

        sync(self._filesystem.loop, feed_pieces, size)
        return faults[0] if faults else None

    def close(self, body: Any) -> None:
        self._filesystem.loop.call_soon_threadsafe(body.close)
