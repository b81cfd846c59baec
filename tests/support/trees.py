"""Folders laid out as people publish them, and following the advice that shardtool gives about them."""

import re
import zipfile

import shardtool
from tests.support.cluster import read_back
from tests.support.data import write_table
from tests.support.journeys import accept_flags


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def tree(folder, *names):
    """Each file holds its own name."""
    for name in names:
        put(folder / name, name)
    return folder


def tables(folder, *names):
    """Each has one row, whose `id` is its number among these names."""
    for number, name in enumerate(names):
        write_table(folder / name, {"id": [number]})
    return folder


def zipped(path, members, method=zipfile.ZIP_DEFLATED):
    """`members` are names, which each file then holds, or a dict of contents."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", method) as archive:
        for name in members:
            archive.writestr(name, members[name] if isinstance(members, dict) else "" if name[-1] == "/" else name)
    return path


def patterns_in(message):
    return re.findall(r"'(/[^']+)'", message)


def labels(samples):
    return {sample["__key__"]: int(sample["cls"]) if "cls" in sample else None for sample in samples}


def doubts(source, **options):
    """The codes of its problems, each with whether `reshard` refuses it."""
    return [(problem.code, problem.fatal) for problem in shardtool.inspect(source, **options).problems]


def doubted(go, source, code, **options):
    """The message of a doubt on which `inspect`, `reshard` and `plan` agree, and which its code settles."""
    message = go.refused(source, **options)
    assert accept_flags(message) == [code]
    assert not any(is_fatal for _, is_fatal in doubts(source, accept=code, **options))
    return message


def verified(go, source, **options):
    """The samples that a reader gets, having checked that `inspect` and `verify` agree on them."""
    samples = go.resharded(source, **options)
    assert shardtool.inspect(source, **options).samples == len(samples)
    assert shardtool.verify(go.result.dataset, against=source).problems == []
    return samples


def by_split(go, source, **options):
    """Likewise, for each split."""
    output = go.reshard(source, **options)
    samples = {path.name: read_back(path / "manifest.json", go.fresh()) for path in output.iterdir()}
    counts = {name: len(each) for name, each in samples.items()}
    for result in go.result, shardtool.inspect(source, **options), shardtool.verify(output, against=source):
        assert {name: split.samples for name, split in result.splits.items()} == counts
        assert result.samples == sum(counts.values())
    assert result.problems == [] and result.digest
    return samples
