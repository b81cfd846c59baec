"""As much of the Hugging Face Hub's API as reading one dataset takes."""

import hashlib
import json
import posixpath
import re
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote

HUB_PORT = 9025
PAGE_ENTRIES = 1000
DROPPED = "no answer"


class Repository:
    def __init__(self):
        self.name = f"tests/{uuid.uuid4().hex}"
        self.url = f"hf://datasets/{self.name}"
        self.commits, self.branches = {}, {}
        self.api_calls, self.downloads = [], []  # the paths of the first, and the sizes of the second
        self.after_download = lambda: None
        self.fault = lambda path: None  # for a call to the API: a status and headers, or DROPPED

    def commit(self, files, branch="main"):
        commit = hashlib.sha1(uuid.uuid4().bytes).hexdigest()
        self.commits[commit] = {**self.commits.get(self.branches.get(branch), {}), **files}
        self.branches[branch] = commit
        return commit


@contextmanager
def hub_server(repositories):
    with ThreadingHTTPServer(("127.0.0.1", HUB_PORT), _Handler) as server:
        server.repositories = repositories
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def _tree(files, folder, recursive):
    found = {}
    for path, data in files.items():
        found[path] = {"type": "file", "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        while path := posixpath.dirname(path):
            found[path] = {"type": "directory", "size": 0, "oid": "0" * 40}
    below = {path: each for path, each in found.items() if not folder or path.startswith(f"{folder}/")}
    return [{"path": path, **each} for path, each in below.items() if recursive or posixpath.dirname(path) == folder]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        address, _, query = self.path.partition("?")
        route = re.fullmatch(r"(/api)?/datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", address)
        if not (repository := route and self.server.repositories.get(route[2])):
            return self._refuse("RepoNotFound")
        revision, path = unquote(route[4] or "main"), unquote(route[5] or "")
        commit = repository.branches.get(revision, revision)
        if route[1]:
            repository.api_calls.append(self.path)
            if fault := repository.fault(self.path):
                self.close_connection = True
                return None if fault == DROPPED else self._send(fault[0], b"{}", {**fault[1], "Connection": "close"})
        if (files := repository.commits.get(commit)) is None:
            return self._refuse("RevisionNotFound")
        if route[3] == "resolve":
            return self._download(repository, files[path]) if path in files else self._refuse("EntryNotFound")
        if route[3] == "tree":
            tree = _tree(files, path, parse_qs(query).get("recursive", [""])[0].lower() == "true")
            return (
                self._list(tree, int(parse_qs(query).get("cursor", [0])[0])) if tree else self._refuse("EntryNotFound")
            )
        return self._send(200, json.dumps({"id": repository.name, "sha": commit}).encode())

    def _list(self, tree, first):
        stop = first + PAGE_ENTRIES
        link = {"Link": f'<http://127.0.0.1:{HUB_PORT}{self.path.partition("&cursor")[0]}&cursor={stop}>; rel="next"'}
        self._send(200, json.dumps(tree[first:stop]).encode(), link if stop < len(tree) else {})

    def _download(self, repository, data):
        first, last = map(int, re.findall(r"\d+", self.headers["Range"] or f"0-{len(data)}"))
        body = data[first : last + 1]
        repository.downloads.append(len(body))
        repository.after_download()
        self._send(206, body, {"Content-Range": f"bytes {first}-{first + len(body) - 1}/{len(data)}"})

    def _refuse(self, code):
        self._send(404, json.dumps({"error": code}).encode(), {"X-Error-Code": code})

    def _send(self, status, body, headers=()):
        self.send_response(status)
        for name, value in dict(headers, **{"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
