"""Running `plan` again over a manifest of an earlier order."""

from msgspec.structs import replace

from shardtool.documents.manifest import Manifest


def is_same_plan(old: Manifest, new: Manifest) -> bool:
    """Whether `new` differs only in its order, and in what those releases did not record or only estimated.

    Then `old` must stay as it is, or its states would no longer load. CSV dialects would also rename its staged files.
    """
    if old.rest_name or new.start:
        # The same change of the same run, which releases cut up in different ways.
        return (
            old.topology == new.topology and len(old.history) == len(new.history) > 0 and _change(old) == _change(new)
        )

    def bare(manifest: Manifest) -> Manifest:
        datasets = [
            replace(each, shards=[replace(shard, dialect=None, labels=None, staged_bytes=0) for shard in each.shards])
            for each in manifest.datasets
        ]
        datasets = [replace(each, pattern="", shared_fields=[]) for each in datasets]
        history = [replace(each, copy="") for each in manifest.history] if old.history else []
        cache = manifest.cache and replace(manifest.cache, blocks=[])  # Those releases chose narrower blocks.
        return replace(manifest, order=old.order, datasets=datasets, accepted=[], history=history, cache=cache)

    return bare(old) == bare(new)


def _change(manifest: Manifest) -> object:
    latest, cache = manifest.history[-1], manifest.cache and manifest.cache.bytes
    return manifest.data_identity(), cache, latest.plan, latest.state, latest.lost, latest.skipped
