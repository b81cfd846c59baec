"""Other loaders' own code, in processes that see the folder which `make test` installs them into."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.data import flat, read_shards
from tests.support.trees import labels, tree

PEERS = Path(__file__).parents[2] / ".tools/peers"
pytestmark = [pytest.mark.frameworks, pytest.mark.skipif(not PEERS.is_dir(), reason=f"{PEERS} is absent")]

# torchvision's compiled operators fit only one build of torch, so its packages are entered without running them.
IMAGE_FOLDER = """
import json, os, sys, types
for name in "torchvision", "torchvision.datasets":
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [os.path.join(sys.argv[2], *name.split("."))]
from torchvision.datasets.folder import ImageFolder
samples = ImageFolder(sys.argv[1], allow_empty=True).samples
print(json.dumps({os.path.relpath(path, sys.argv[1]).removesuffix(".jpg"): label for path, label in samples}))
"""
WRITE_TFRECORDS = """
import sys, tfrecord
for part in range(2):
    writer = tfrecord.TFRecordWriter(f"{sys.argv[1]}/c4-train.tfrecord-{part:05}-of-00002")
    for number in 2 * part, 2 * part + 1:
        writer.write({"id": (number, "int"), "text": (b"text %d" % number, "byte")})
    writer.close()
"""
WRITE_LITDATA = """
import sys
sys.modules["torchvision"] = None
from litdata.streaming import Cache
cache = Cache(sys.argv[1], chunk_size=2)
for number in range(5):
    cache[number] = {"id": number, "text": f"text {number}"}
cache.done()
cache.merge()
"""


def python(code, *arguments):
    path = os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), str(PEERS)])
    environment = {**os.environ, "PYTHONPATH": path, "LITDATA_DISABLE_VERSION_CHECK": "1"}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def following_the_advice(go, source, writer):
    """The refusal is made in the process that follows it, since these libraries take long to import."""
    output = go.fresh() / "even"
    advice = f"""
import shardtool
(problem,) = shardtool.inspect(sys.argv[1]).problems
exec(problem.message.partition("Python: ")[2], {{"DST": {str(output)!r}, "W": 1}})
"""
    python(writer + advice, source)
    return sorted(flat(read_shards(output)), key=lambda sample: sample["id"])


@pytest.mark.slow
def test_labels_are_torchvisions(tmp_path, go):
    classes = ["10", "9", "Zebra", "ant", "ant hill", "ant-eater", "ant_1", "_other", "öl", "train"]
    tree(tmp_path, *(f"{name}/{below}{n}.jpg" for n, name in enumerate(classes) for below in ("", "deep/er/")))
    (tmp_path / "bee").mkdir()
    assert labels(go.resharded(tmp_path)) == json.loads(python(IMAGE_FOLDER, tmp_path, PEERS))


@pytest.mark.slow
def test_the_advice_for_tfrecords_gives_their_examples(tmp_path, go):
    samples = following_the_advice(go, tmp_path, WRITE_TFRECORDS)
    assert samples == [{"id": [number], "text": b"text %d" % number} for number in range(4)]


@pytest.mark.slow
def test_the_advice_for_litdata_gives_its_samples(tmp_path, go):
    samples = following_the_advice(go, tmp_path, WRITE_LITDATA)
    assert samples == [{"id": number, "text": f"text {number}"} for number in range(5)]
