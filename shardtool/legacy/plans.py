"""Running `plan` again over a manifest of version 1 or 2."""

from msgspec.structs import replace

from shardtool.documents.manifest import Manifest


def is_same_plan(old: Manifest, new: Manifest) -> bool:
    """Whether `new` differs only in what those releases did not record, or only estimated.

    Then `old` must stay as it is. CSV dialects would rename its staged files. A history, which plain changes lacked,
    would reorder the plans that were made from it, and their states would no longer load.
    """

    def bare(manifest: Manifest) -> Manifest:
        datasets = [
            replace(each, shards=[replace(shard, dialect=None, labels=None, staged_bytes=0) for shard in each.shards])
            for each in manifest.datasets
        ]
        return replace(manifest, datasets=datasets, accepted=[], history=manifest.history if old.history else [])

    return bare(old) == bare(new)
