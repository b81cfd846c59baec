"""What `reshard` makes of a source, for the tests of formats that are only read."""

import shardtool


def verified_as(go, source, format, **options):
    """The samples that a reader gets from shards of this format, having checked them with `verify`."""
    samples = go.resharded(source, format=format, **options)
    assert shardtool.inspect(source, **options).samples == len(samples)
    assert shardtool.verify(go.result.dataset, against=source).problems == []
    return samples


def shards_of(go, source, **options):
    """The bytes of a shuffled dataset. The number of jobs decides how a large file is divided."""
    shards = [path.read_bytes() for path in sorted(go.reshard(source, shuffle=True, **options).rglob("*.parquet"))]
    assert shards
    return shards
