"""Make a server on loopback look distant: throttle PORT DELAY_SECONDS BYTES_PER_SECOND [COUNTER].

It prints its own port, and keeps the number of bytes that it has sent in the file COUNTER.
It shares the cores with the contenders, so it parses nothing and moves responses with splice, inside the kernel.
"""

import fcntl
import os
import select
import socket
import sys
import threading
import time
from contextlib import suppress

from benchmarks.programs.sent_bytes import SentBytes

PIECE_BYTES = 1 << 19  # small, because an ordinary user's pipes may hold 64 MiB in all


def relay(client: socket.socket, port: int, delay: float, bytes_per_second: float, sent: SentBytes | None) -> None:
    with client, socket.create_connection(("127.0.0.1", port)) as server, suppress(ConnectionError):
        poller = select.poll()
        for side in client, server:
            side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            poller.register(side, select.POLLIN)
        outlet, inlet = os.pipe()
        with open(outlet, "rb", 0), open(inlet, "wb", 0):  # only to close them
            with suppress(PermissionError):
                fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, PIECE_BYTES)
            answered, due = True, 0.0
            while True:
                if client.fileno() in dict(poller.poll()):
                    if not (data := client.recv(PIECE_BYTES)):
                        return
                    if answered:  # the first bytes after a response begin a new request
                        time.sleep(delay)
                    server.sendall(data)
                    answered = False
                    continue
                if not (size := os.splice(server.fileno(), inlet, PIECE_BYTES)):
                    return
                # Catch up on late wake-ups, but never by more than a piece, or a pause would buy a burst.
                now = time.monotonic()
                due = max(due, now - PIECE_BYTES / bytes_per_second) if answered else now
                due += size / bytes_per_second
                time.sleep(max(0.0, due - now))
                if sent:
                    sent.add(size)
                while size:
                    size -= os.splice(outlet, client.fileno(), size)
                answered = True


def main(port: str, delay: str, bytes_per_second: str, counter: str = "") -> None:
    sent = SentBytes(counter) if counter else None
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        print(listener.getsockname()[1], flush=True)
        while True:
            arguments = (listener.accept()[0], int(port), float(delay), float(bytes_per_second), sent)
            threading.Thread(target=relay, args=arguments, daemon=True).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
