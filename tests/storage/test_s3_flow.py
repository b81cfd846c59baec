"""The whole job with nothing on local disk but the staged folder."""

import shardtool
from tests.support.cases import sampled
from tests.support.data import FORMATS, contents, flat, ids_of, make_source


@sampled("format", FORMATS, one_in=3)
def test_s3_to_s3_gives_the_bytes_of_a_local_run_and_every_sample(tmp_path, s3, format):
    source, bucket = make_source(tmp_path / "raw", format=format), s3.new_bucket()
    s3.upload(source, f"{bucket}/raw")
    shardtool.reshard(source, tmp_path / "even", nodes=2, jobs=1)

    result = shardtool.reshard(f"{bucket}/raw", f"{bucket}/even", nodes=2, jobs=2 if format == "tar" else 1)

    assert s3.contents(f"{bucket}/even/shards") == contents(tmp_path / "even" / "shards")
    assert {name.partition("/")[0] for name in s3.contents(f"{bucket}/even")} == {
        "annotations",
        "shards",
        "manifest.json",
        "index.json",
    }
    assert shardtool.verify(f"{bucket}/even", against=f"{bucket}/raw", jobs=1).problems == []
    seen = []
    for node in range(2):
        place = {"node": node, "local_rank": 0, "ranks_per_node": 1}
        shardtool.stage(result.manifest, to=tmp_path / f"{node}", node=node)
        seen += shardtool.Reader(result.manifest, local=tmp_path / f"{node}", batch_size=9, remainder="keep", **place)
    assert sorted(flat(ids_of(seen))) == list(range(1003))
