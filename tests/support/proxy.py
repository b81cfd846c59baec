"""An HTTP/1.1 proxy on loopback that logs the requests to an S3 server and breaks the ones a test picks.

with Proxy(server.endpoint) as proxy:
    proxy.fault = first(2, Reset(after=1000), when=lambda request: request.path.endswith(".tar"))
    ...  # run the client with AWS_ENDPOINT_URL=proxy.endpoint
    fetched = sum(request.response_bytes for request in proxy.requests)
"""

import itertools
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

PIECE_BYTES = 1 << 16
HOP_BY_HOP_HEADERS = {"connection", "keep-alive", "transfer-encoding"}


@dataclass(frozen=True)
class S3Error:
    """Answer with an S3 error document. The server never sees the request."""

    status: int
    code: str


@dataclass(frozen=True)
class Reset:
    """Send the headers and `after` bytes of the body, then reset the connection."""

    after: int = 0


@dataclass(frozen=True)
class Stall:
    """Send the headers and `after` bytes of the body, then nothing until the client leaves or the proxy stops."""

    after: int = 0


@dataclass(frozen=True)
class ShortBody:
    """Send the headers and `after` bytes of the body, then close the connection cleanly."""

    after: int = 0


@dataclass(frozen=True)
class LostResponse:
    """Let the server carry out the request, then close the connection without an answer."""


@dataclass(frozen=True)
class Document:
    """Answer with this XML, for a request that the server does not know."""

    xml: str


Fault = S3Error | Document | Reset | Stall | ShortBody | LostResponse

SLOW_DOWN = S3Error(503, "SlowDown")
INTERNAL_ERROR = S3Error(500, "InternalError")
ACCESS_DENIED = S3Error(403, "AccessDenied")


@dataclass
class Request:
    """One entry of the log. The last three fields are filled in as the request is answered."""

    method: str
    path: str  # /bucket/key, unquoted
    query: str
    range: str | None
    request_bytes: int  # of the body, without HTTP's chunk framing
    headers: dict[str, str] = field(default_factory=dict, repr=False)  # by their names in lower case
    fault: Fault | None = None
    status: int | None = None  # None if the client got no answer
    response_bytes: int = 0  # of the body, handed to the client's socket


def first(
    count: int, fault: Fault, when: Callable[[Request], bool] = lambda request: True
) -> Callable[[Request], Fault | None]:
    """A value for `Proxy.fault` that breaks only the first `count` matching requests."""
    seen = itertools.count()
    return lambda request: fault if when(request) and next(seen) < count else None


class Proxy:
    """`fault` is called once for each request, from one thread at a time, so it may keep state."""

    def __init__(self, endpoint: str) -> None:
        self.upstream = urlsplit(endpoint).netloc
        self.requests: list[Request] = []
        self.fault: Callable[[Request], Fault | None] | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> "Proxy":
        self._server = _Server(self)
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._server.shutdown()
        self._server.server_close()
        self.hang_up()

    def hang_up(self) -> None:
        for connection in self._server.clients.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _admit(self, request: Request) -> None:
        with self._lock:
            self.requests.append(request)
            request.fault = self.fault(request) if self.fault else None


class _Server(ThreadingHTTPServer):
    request_queue_size = 512  # clients open many connections at once, and a dropped SYN costs a second

    def __init__(self, proxy: Proxy) -> None:
        self.proxy = proxy
        self.clients: set[socket.socket] = set()
        super().__init__(("127.0.0.1", 0), _Handler)

    def server_bind(self) -> None:
        # HTTPServer's own version looks the address up by name.
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # the base class then handles keep-alive and "Expect: 100-continue"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        self.server.clients.add(self.connection)
        try:
            with suppress(ConnectionError, HTTPException):  # tests kill clients and servers in mid-request
                super().handle()
        finally:
            self.server.clients.discard(self.connection)

    def log_message(self, format: str, *args: object) -> None:
        pass

    def _serve(self) -> None:
        body, size = self._read_body()
        path, _, query = self.path.partition("?")
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, unquote(path), query, self.headers["Range"], size, headers)
        self.server.proxy._admit(request)
        if isinstance(request.fault, S3Error):
            self._send_error(request, request.fault)
            return
        if isinstance(request.fault, Document):
            self._send_xml(request, 200, request.fault.xml)
            return
        with closing(HTTPConnection(self.server.proxy.upstream)) as upstream, self._forward(upstream, body) as response:
            if isinstance(request.fault, LostResponse):
                response.read()
                self.close_connection = True
            else:
                self._relay(request, response)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _read_body(self) -> tuple[bytes, int]:
        """The body as it came, framing included, since trailers carry checksums; and its size without framing."""
        if "chunked" not in self.headers.get("Transfer-Encoding", "").lower():
            size = int(self.headers.get("Content-Length", 0))
            return self._read_exactly(size), size
        pieces, size = [self._read_line()], 0
        while length := int(pieces[-1].split(b";")[0], 16):
            size += length
            pieces += [self._read_exactly(length + 2), self._read_line()]
        while pieces[-1].strip():
            pieces.append(self._read_line())
        return b"".join(pieces), size

    def _read_exactly(self, size: int) -> bytes:
        data = self.rfile.read(size)
        if len(data) < size:
            raise ConnectionAbortedError
        return data

    def _read_line(self) -> bytes:
        line = self.rfile.readline()
        if not line.endswith(b"\n"):
            raise ConnectionAbortedError
        return line

    def _forward(self, upstream: HTTPConnection, body: bytes) -> HTTPResponse:
        # The signature covers Host, so the client's goes through unchanged.
        upstream.putrequest(self.command, self.path, skip_host=True, skip_accept_encoding=True)
        for name, value in self.headers.items():
            if name.lower() != "expect":
                upstream.putheader(name, value)
        with suppress(BrokenPipeError, ConnectionResetError):  # a server may refuse before it has read the body
            upstream.endheaders(body)
        return upstream.getresponse()

    def _relay(self, request: Request, response: HTTPResponse) -> None:
        headers = [(name, value) for name, value in response.getheaders() if name.lower() not in HOP_BY_HOP_HEADERS]
        pieces: Iterable[bytes] = iter(lambda: response.read(PIECE_BYTES), b"")
        if response.length is None:  # chunked, so a listing or the like: small enough to hold
            body = response.read()
            headers.append(("Content-Length", str(len(body))))
            pieces = [body]
        self._send_head(request, response.status, headers)
        if isinstance(request.fault, Reset | Stall | ShortBody):
            for piece in pieces:
                self._send_body(request, piece[: request.fault.after - request.response_bytes])
                if request.response_bytes == request.fault.after:
                    break
            self._break_connection(request.fault)
        else:
            for piece in pieces:
                self._send_body(request, piece)
            if response.length:  # the server died in mid-body, and the client must not wait for the rest
                self.close_connection = True

    def _send_error(self, request: Request, error: S3Error) -> None:
        xml = f"<Error><Code>{error.code}</Code><Message>Injected by the test proxy.</Message></Error>"
        self._send_xml(request, error.status, xml)

    def _send_xml(self, request: Request, status: int, xml: str) -> None:
        body = f'<?xml version="1.0" encoding="UTF-8"?>\n{xml}'.encode()
        self._send_head(request, status, [("Content-Type", "application/xml"), ("Content-Length", str(len(body)))])
        if self.command != "HEAD":
            self._send_body(request, body)

    def _send_head(self, request: Request, status: int, headers: list[tuple[str, str]]) -> None:
        request.status = status
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

    def _send_body(self, request: Request, piece: bytes) -> None:
        # Counted first, so that the log is complete by the time the client has its last byte.
        request.response_bytes += len(piece)
        try:
            self.wfile.write(piece)
        except OSError:
            request.response_bytes -= len(piece)
            raise

    def _break_connection(self, fault: Reset | Stall | ShortBody) -> None:
        self.close_connection = True
        if isinstance(fault, Stall):
            poller = select.poll()
            poller.register(self.connection, select.POLLIN)
            poller.poll()
        elif isinstance(fault, Reset):
            time.sleep(0.05)  # a reset discards whatever the client has not taken yet
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            # Close here, or the server's orderly shutdown would send an end of file first.
            self.rfile.close()
            self.connection.close()
