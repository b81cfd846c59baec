"""What the tests of the three stores share."""

import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress

import shardtool
from tests.support.data import contents, flat, ids_of


@contextmanager
def running(command, port):
    """The namespace is ours alone, so a fixed port is free."""
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while not _is_listening(port):
                assert process.poll() is None, (log.seek(0), log.read().decode())
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def _is_listening(port):
    with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def ids_on_two_nodes(manifest, folder, options=None):
    seen = []
    for node in range(2):
        local, place = folder / f"node-{node}", {"node": node, "local_rank": 0, "ranks_per_node": 1}
        shardtool.stage(manifest, to=local, node=node, storage_options=options)
        seen += shardtool.Reader(
            manifest, local=local, batch_size=9, remainder="keep", storage_options=options, **place
        )
    return sorted(flat(ids_of(seen)))


def check_whole_journey(bucket, source, folder, jobs):
    """Within the bucket, a source of 14 samples gives the bytes of a local run, and every sample reaches a rank."""
    for path, data in contents(source).items():
        bucket.put(f"raw/{path}", data)
    raw, even, options = f"{bucket.url}/raw", f"{bucket.url}/even", bucket.options
    assert shardtool.inspect(raw, storage_options=options).samples == 14

    result = shardtool.reshard(raw, even, nodes=2, shards=2, jobs=jobs, storage_options=options)

    shardtool.reshard(source, folder / "even", nodes=2, shards=2, jobs=1)
    shards = contents(folder / "even/shards")
    assert bucket.names("even/") == [
        "even/annotations/origins/00000.annotation",
        "even/annotations/origins/00001.annotation",
        "even/index.json",
        "even/manifest.json",
        *sorted(f"even/shards/{n}" for n in shards),
    ]
    assert {name: bucket.get(f"even/shards/{name}") for name in shards} == shards
    assert not shardtool.verify(even, against=f"{raw}/part-*", jobs=1, storage_options=options).problems
    assert ids_on_two_nodes(result.manifest, folder / "resharded", options) == list(range(14))
    shardtool.plan(f"{raw}/**/part-*", output=f"{bucket.url}/plan.json", nodes=2, storage_options=options)
    assert ids_on_two_nodes(f"{bucket.url}/plan.json", folder / "planned", options) == list(range(14))
