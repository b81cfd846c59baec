"""A store's address that comes and goes."""

import select
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class Gate:
    """Passes connections on to a server while it is open, and refuses them while it is shut. It starts shut."""

    def __init__(self, endpoint: str = "") -> None:
        self._upstream = urlsplit(endpoint)
        self._sockets: list[socket.socket] = []
        self._reservation = _bound(0)  # It never listens, but keeps the port from going to another program.
        self._port = self._reservation.getsockname()[1]
        self.endpoint = f"http://127.0.0.1:{self._port}"

    def __enter__(self) -> "Gate":
        return self

    def __exit__(self, *exception: object) -> None:
        self.shut()
        self._reservation.close()

    def open(self) -> None:
        listener = _bound(self._port)
        listener.listen(512)
        self._sockets.append(listener)
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def shut(self) -> None:
        while self._sockets:
            with suppress(OSError):
                self._sockets.pop(0).shutdown(socket.SHUT_RDWR)

    def _accept(self, listener: socket.socket) -> None:
        with listener, suppress(OSError):
            while True:
                client = listener.accept()[0]
                self._sockets.append(client)
                threading.Thread(target=self._relay, args=[client], daemon=True).start()

    def _relay(self, client: socket.socket) -> None:
        address = self._upstream.hostname, self._upstream.port
        with client, suppress(OSError), socket.create_connection(address) as server:
            other, poller = {client.fileno(): (client, server), server.fileno(): (server, client)}, select.poll()
            for descriptor in other:
                poller.register(descriptor, select.POLLIN)
            while True:
                source, target = other[poller.poll()[0][0]]
                if not (piece := source.recv(2**16)):
                    return
                target.sendall(piece)


def _bound(port: int) -> socket.socket:
    bound = socket.socket()
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.bind(("127.0.0.1", port))
    return bound
