"""Keeping Ray on loopback. Start it only in a fresh process that has this environment from its first line."""

import functools
import os
import socketserver
import threading
from pathlib import Path

INIT_OPTIONS = {"address": "local", "include_dashboard": False, "num_gpus": 0, "resources": {"TPU": 0}}

usage_reports = []  # the first line of each one that Ray sent; there should be none


def loopback_environment(tmp_path):
    """A whole environment for a subprocess, which must pass `INIT_OPTIONS` to `ray.init`."""
    home = Path(tmp_path) / "ray-home"
    home.mkdir(parents=True, exist_ok=True)
    # Without this file Ray probes cloud metadata servers, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        **{name: value for name, value in os.environ.items() if name not in ("RAY_ADDRESS", "TPU_DEVICE_PLUGIN_ADDR")},
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": _report_stub(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: listen on loopback, and look for no other address
        "AWS_EC2_METADATA_DISABLED": "true",
        "GLOO_SOCKET_IFNAME": "lo",
    }


class _Recorder(socketserver.StreamRequestHandler):
    def handle(self):
        usage_reports.append(self.rfile.readline())
        self.wfile.write(b"HTTP/1.0 204 No Content\r\n\r\n")


@functools.cache
def _report_stub():
    server = socketserver.TCPServer(("127.0.0.1", 0), _Recorder)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_address[1]}/"
