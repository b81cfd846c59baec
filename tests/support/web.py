"""A web server on loopback that counts what it sends."""

import base64
import contextlib
import functools
import io
import os
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


class Handler(SimpleHTTPRequestHandler):
    """Python's own file server, with the habits of others that `server.habits` names."""

    def log_message(self, *arguments):
        pass

    def copyfile(self, source, target):
        body = source.read()
        self.server.bodies.append(len(body))
        target.write(body)

    def send_head(self):
        habits, path = self.server.habits, self.translate_path(self.path)
        self.server.requests.append(self.path)
        if "login" in habits and self.headers["Authorization"] != "Basic " + base64.b64encode(b"me:hush").decode():
            return self.send_error(401)
        if "bucket" in habits and not os.path.isfile(path):
            return self.send_error(403)
        if "signed" in habits and not self.path.endswith("?sig=hush"):
            return self.send_error(403)
        if "failing" in habits and self.path.endswith("/b/"):
            return self.send_error(500)
        if "flaky" in habits and len(self.server.requests) % 3 == 0:
            return self.send_error(503)
        if "cuts pages" in habits and os.path.isdir(path):
            return io.BytesIO(super().send_head().read().partition(b"part-1")[0])
        if not os.path.isfile(path) or not habits & {"ranges", "sizeless"}:
            return super().send_head()
        with open(path, "rb") as file:
            data = file.read()
        if "sizeless" in habits:
            self.send_response(200)
            self.end_headers()
            return io.BytesIO(data)
        first, last = map(int, re.findall(r"\d+", self.headers["Range"] or f"0-{len(data)}"))
        if first >= len(data):
            return self.send_error(416)
        first -= first % 1000 if "aligned" in habits else 0
        body = data[first : last + 1]
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {first}-{first + len(body) - 1}/{len(data)}")
        self.send_header("Content-Length", str(len(body)))
        if "unversioned" not in habits:
            self.send_header("ETag", str(hash(data)))
        self.end_headers()
        return io.BytesIO(body[:3000] if "drops" in habits else body)


class Server(ThreadingHTTPServer):
    request_queue_size = 128  # A dropped connection costs a second.

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
        self.habits, self.requests, self.bodies = set(), [], []

    def handle_error(self, *_):
        """Clients hang up once they have their bytes."""

    def url(self, *habits):
        """It has these habits from now on."""
        self.habits = set(habits)
        return f"http://127.0.0.1:{self.server_port}"

    @property
    def sent_bytes(self):
        return sum(self.bodies)


@contextlib.contextmanager
def web_server(folder):
    with Server(folder) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
