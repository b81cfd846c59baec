"""Inspecting files and datasets."""

import re
import shlex
from collections.abc import Sequence

from shardtool.core import urls
from shardtool.core.arguments import Topology
from shardtool.core.errors import BadInput
from shardtool.core.progress import ProgressCallback
from shardtool.documents import codec
from shardtool.documents.index import MANIFEST_NAME, Index
from shardtool.engines import open_engine
from shardtool.formats.base import Problem, Reading
from shardtool.inspection.results import Inspection, Spread, Steps
from shardtool.sources.finding import Source
from shardtool.sources.indexing import check_indexable, fields_of, index_of
from shardtool.sources.survey import default_jobs, survey
from shardtool.storage import Storage

_ANY_TOPOLOGY = "--nodes N --ranks-per-node R"


def dealt_whole(counts: Sequence[int], topology: Topology | None, batch_size: int) -> Steps | None:
    """The steps of each rank if files are dealt in turn, as webdataset and `datasets` do."""
    if topology is None:
        return None
    ranks = topology.world_size
    steps = [-(-sum(counts[rank::ranks]) // batch_size) for rank in range(ranks)]
    return Steps(batch_size, steps, hangs=min(steps) != max(steps))


def _padded(counts: Sequence[int], ranks: int, batch_size: int) -> Steps:
    """The steps under a manifest that gives each rank a run of these shards."""
    run = len(counts) // ranks
    steps = -(-max(sum(counts[first : first + run]) for first in range(0, len(counts), run)) // batch_size)
    return Steps(batch_size, [steps] * ranks, False, planned=True, padding=steps * ranks * batch_size - sum(counts))


def _folder_beside(location: str) -> str:
    """A name for DST, which may not lie within the source."""
    folder = re.sub(r"/?[^/]*[*?\[{].*|/?[^/]+\.[a-zA-Z]\w*$", "", location)
    if not folder.strip("./"):
        return "../even" if folder else "even"
    # Few may create a bucket, or a folder at the top of a disk.
    is_top = re.fullmatch(r"\w+://[^/]*", folder) or (folder != location and re.fullmatch(r"/[^/]+", folder))
    return f"{folder}/even" if is_top else f"{folder}-even"


def _reshard_command(
    locations: Sequence[str], topology: Topology | None, problems: Sequence[Problem], csv_options: dict[str, str]
) -> str | None:
    if any(problem.fatal and problem.code != "damaged" for problem in problems):
        return None
    names = [str(location).rstrip("/") or "/" for location in locations]
    words = [*(names if len(names) <= 8 else [*names[:2], "..."]), _folder_beside(names[0])]
    words += [word for pair in csv_options.items() for word in ("--csv-option", "=".join(pair))]
    skip = " --skip-bad" * any(problem.fatal for problem in problems)
    return f"shardtool reshard {shlex.join(words)} {topology.flags if topology else _ANY_TOPOLOGY}{skip}"


def save(index: Index, root: str, url: str, storage: Storage) -> None:
    entry = storage.stat(url)
    if (
        entry
        and entry.size
        and (codec.kind_of(storage, entry) != "index" or codec.read(storage, entry, Index).resharding)
    ):
        raise BadInput(f"{url} exists and is not a saved index, so it is not overwritten. Choose another --save-index.")
    index.dataset = index.dataset.seen_from(root, url)
    storage.write(url, codec.encode(index))


def inspect_index(
    index: Index, root: str, problems: list[Problem], location: str, topology: Topology | None, batch_size: int
) -> Inspection:
    shards, made = index.dataset.shards, index.resharding
    steps = dealt_whole([shard.rows for shard in shards], topology, batch_size)
    if made and topology and len(shards) % topology.world_size == 0:
        steps = _padded([shard.rows for shard in shards], topology.world_size, batch_size)
    if problems:
        command = None
    elif made is None:
        command = _reshard_command([location], topology, [], {})
    elif topology:
        command = f"shardtool plan {shlex.quote(str(location))} -o manifest.json {topology.flags}"
    else:
        command = f"shardtool stage {shlex.quote(str(urls.join(root, MANIFEST_NAME)))} --to DIR"
    return Inspection(
        kind="dataset",
        format=index.dataset.format,
        arrangement=index.dataset.arrangement,
        shards=len(shards),
        samples=index.samples,
        bytes=sum(shard.bytes for shard in shards),
        shard_samples=Spread.of([shard.rows for shard in shards]),
        shard_bytes=Spread.of([shard.bytes for shard in shards]),
        problems=problems,
        next_command=command,
        fields=index.fields,
        classes=index.classes,
        key_digest=(made.key_digest or None) if made else None,
        skipped=made.skipped if made else [],
        topology=topology.flags if topology else None,
        steps=steps,
    )


def inspect_files(
    source: Source,
    locations: Sequence[str],
    reading: Reading,
    topology: Topology | None,
    batch_size: int,
    save_to: str | None,
    engine: str,
    jobs: int | None,
    progress: ProgressCallback | None,
) -> Inspection:
    root = check_indexable(source) if save_to else ""
    with open_engine(engine, default_jobs(jobs, source.bytes, locations) if engine == "local" else jobs) as running:
        surveyed = survey(source, reading, running, progress)
    problems = sorted(surveyed.findings.problems, key=lambda problem: not problem.fatal)
    counts = [description.rows if description else 0 for description in surveyed.descriptions]
    sizes = [file.entry.size for file in source.files]
    if source.format == "files":  # each sample stands alone
        counts = [1] * surveyed.rows
        sizes = [sum(entry.size for _, entry in sample.files) for file in source.files for sample in file.loose]
    if topology and 0 < surveyed.rows < topology.world_size:
        name = locations[0]
        problems.insert(
            0,
            Problem(
                name, f"{name} has only {surveyed.rows:,} samples for {topology.world_size:,} ranks. Use fewer ranks."
            ),
        )
    csv_options = dict(reading.csv_options)
    if save_to and any(problem.fatal for problem in surveyed.findings.problems):
        problems.append(Problem.warning(save_to, "The index was not saved, because of the problems above.", ""))
        save_to = None
    elif save_to:
        save(index_of(source, surveyed, csv_options), root, save_to, reading.storage)
    return Inspection(
        kind="files",
        format=source.format,
        shards=len(sizes),
        samples=surveyed.rows,
        bytes=source.bytes,
        shard_samples=Spread.of(counts),
        shard_bytes=Spread.of(sizes),
        problems=problems,
        next_command=_reshard_command(locations, topology, problems, csv_options),
        fields=fields_of(surveyed.findings, surveyed.schema, surveyed.rows),
        ignored=surveyed.findings.ignored,
        classes=source.classes,
        topology=topology.flags if topology else None,
        steps=dealt_whole(counts, topology, batch_size),
        saved_index=str(save_to) if save_to else None,
    )
