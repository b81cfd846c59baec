"""Tars that were planned from published counts, unread: checking them, and the ways on if one is not as planned."""

from shardtool.core import urls
from shardtool.core.errors import BadInput
from shardtool.documents.dataset import Shard
from shardtool.storage import Entry, Storage


def check_version(storage: Storage, entry: Entry, shard: Shard) -> None:
    if shard.version and (version := storage.version(entry)) != shard.version:
        how = f"its version in the store is {version}, not {shard.version}"
        raise changed(entry.url, shard, how if entry.size == shard.bytes else "its size differs")


def changed(url: str, shard: Shard, how: str) -> BadInput:
    # A copy that is put back seldom has the old version, so restoring the file is no way on.
    remedy = "Plan afresh, with --counts none if the files may be touched or copied later."
    return BadInput(f"{url} has changed since it was planned: {how}.", advice(url, shard, remedy))


def miscounted(url: str, shard: Shard, rows: int | None) -> BadInput:
    """`rows` is None if the file was not read to its end."""
    found, number = ("another number of", "COUNT") if rows is None else (f"{rows:,}", rows)
    remedy = f'Plan afresh with --counts FILE, where FILE holds {{"{shard.path}": {number}}}, or with --counts none.'
    fault = f"{url} has {found} samples, but was planned with the published count of {shard.rows:,}."
    return BadInput(fault, advice(url, shard, remedy))


def damaged(url: str, shard: Shard, error: BadInput) -> BadInput:
    return BadInput(error.fault, advice(url, shard, "Replace the file or leave it out, and plan afresh."))


def advice(url: str, shard: Shard, remedy: str) -> str:
    """A file of another dataset of the mix may have the same path."""
    dataset = urls.name(urls.join(url, *[".."] * (shard.path.count("/") + 1)))
    file, dataset = (name.replace("'", "''") for name in (shard.path, dataset))
    return (
        f"{remedy} A run that is under way can go on without this file: give `plan --from` its state with --resume, "
        f"and add this to its --where: NOT (__file__ = '{file}' AND __dataset__ = '{dataset}')"
    )
