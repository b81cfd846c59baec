"""The `inspect` function."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from shardtool.core import urls
from shardtool.core.arguments import Location, positive_number, whole_number
from shardtool.core.errors import BadInput, UsageError, explaining_os_errors
from shardtool.core.flags import Locations, RanksPerNode, location_list, optional_topology
from shardtool.core.progress import ProgressCallback
from shardtool.engines import check_engine
from shardtool.formats.base import ReadSettings
from shardtool.formats.csv_options import check_options
from shardtool.inspection import page
from shardtool.inspection.manifests import inspect_manifest, sample_datasets, sample_step
from shardtool.inspection.results import Inspection
from shardtool.inspection.sampling import Sampler
from shardtool.inspection.sources import Inspector, save
from shardtool.inspection.staged import inspect_staged, staged_folder_at
from shardtool.inspection.stretches import Timeline
from shardtool.sources import finding
from shardtool.sources.finding.classes import given_classes
from shardtool.sources.listing import list_files, manifest_at
from shardtool.sources.source import SourceChoices
from shardtool.storage import Storage

_MOST_SHOWN = 10_000
_DRAWN_BY_DEFAULT = 24


@explaining_os_errors()
def inspect(
    *sources: Locations,
    nodes: int | None = None,
    ranks_per_node: RanksPerNode | None = None,
    world_size: int | None = None,
    batch_size: int | None = None,
    batch_budget: float | None = None,
    read_as: str | None = None,
    embed: str | Sequence[str] | None = None,
    classes: Location | Sequence[str] | None = None,
    accept: str | Sequence[str] | None = None,
    save_index: Location | None = None,
    strict: bool = False,
    epoch: int | None = None,
    step: int | None = None,
    find: str | None = None,
    show: int | None = None,
    html: Location | None = None,
    jobs: int | None = None,
    engine: str = "local",
    storage_options: Mapping[str, Any] | None = None,
    csv_options: Mapping[str, Any] | None = None,
    progress: ProgressCallback | None = None,
) -> Inspection:
    """Describe files, a dataset, a manifest or a staging folder.

    Faults in the data are returned as `problems`, unless `strict`. `show` puts that many samples into `shown`, and
    `html` names a file for a page of the result. `find` is SQL, and `found` then says when its matches are read.
    """
    locations = location_list("SRC", sources)
    topology = optional_topology(nodes, ranks_per_node, world_size)
    batch_size = None if batch_size is None else whole_number("--batch-size", batch_size)
    batch_budget = None if batch_budget is None else positive_number("--batch-budget", batch_budget)
    epoch = None if epoch is None else whole_number("--epoch", epoch, least=0)
    step = None if step is None else whole_number("--step", step, least=0)
    jobs = None if jobs is None else whole_number("--jobs", jobs)
    show = None if show is None else whole_number("--show", show, least=0, most=_MOST_SHOWN)
    choices = SourceChoices.checked(read_as, embed, check_options(csv_options), accept)
    check_engine(engine)
    storage, url = Storage(storage_options), urls.normalize(locations[0])
    save_to = None if save_index is None else urls.normalize(save_index)
    page_url = None if html is None else urls.normalize(location_list("--html", [html])[0])
    if page_url and page_url == save_to:
        raise UsageError("--html and --save-index name the same file. Give each its own.")
    if page_url:
        page.check_target(page_url, storage)
    count = show if show is not None else _DRAWN_BY_DEFAULT if page_url else 0
    sampler = Sampler(count, storage, with_thumbnails=bool(page_url), with_texts=bool(show))
    is_read_as_found = not (choices.read_as or choices.embed or classes)

    if manifest := len(locations) == 1 and manifest_at(storage, url):
        if save_to or topology not in (None, manifest.topology):
            raise UsageError(
                f"{url} is a manifest for {manifest.topology.flags}, so it takes no other topology and no --save-index."
            )
        is_paced = bool(batch_size or batch_budget)
        flag = "--batch-size or --batch-budget" if manifest.sql and manifest.sql.length else "--batch-size"
        if find is not None and (step is not None or not is_paced):
            raise UsageError(f"--find needs the run's {flag}, and searches a whole --epoch, so it takes no --step.")
        if find is None and (epoch, step) != (None, None) and (step is None or not is_paced):
            raise UsageError(f"To list the samples of a step, give both --step and {flag}.")
        timeline = Timeline.of(manifest, url, storage, batch_size, batch_budget)
        # The page has a chart of steps. With buckets, those of single samples would say nothing.
        charted = (
            timeline if is_paced or manifest.buckets or not page_url else dataclasses.replace(timeline, batch_size=1)
        )
        workers = {"progress": progress, "engine": engine, "jobs": jobs}
        result = inspect_manifest(charted, locations[0], storage, epoch, step, find, **workers)
        if count and (show or (step, find) != (None, None)):
            sample_step(timeline, storage, result, sampler)
            sampler.caption = f"{'Found in' if find else f'From step {step or 0:,} of'} epoch {epoch or 0:,}."
        elif count:
            sample_datasets(manifest, url, storage, sampler)
            sampler.caption = f"The first of each dataset. To see those of a step, pass --step and {flag}."
    elif batch_budget:
        raise UsageError(f"--batch-budget needs a manifest that was planned with --length, which {url} is not.")
    elif (epoch, step, find) != (None, None, None):
        raise UsageError(f"--find, --epoch and --step need a manifest, which {url} is not. Name its manifest.json.")
    elif folder := len(locations) == 1 and is_read_as_found and staged_folder_at(url):
        if show or save_to or topology or batch_size:
            raise UsageError(
                f"{url} is a staging folder, so it takes no --show, --save-index, --batch-size or topology. For "
                "those, name a manifest or a dataset."
            )
        result = inspect_staged(folder, locations[0] if os.path.isdir(locations[0]) else url)
    else:
        listing = list_files(locations, storage)
        if page_url:
            page.check_apart(page_url, listing)
        inspector = Inspector(locations, topology, batch_size or 1, storage, sampler, engine, jobs, progress)
        if is_read_as_found and (indexed := finding.sole_index(listing, locations)):
            index, root = indexed
            result = inspector.of_index(index, root, listing.problems, locations[0])
            sampler.of_dataset(index.dataset, root, count, index.classes)
            if save_to:
                save(index, root, save_to, storage)
                result = dataclasses.replace(result, saved_index=str(save_to))
        else:
            choices = dataclasses.replace(choices, classes=given_classes(classes, storage))
            source = finding.find(locations, storage, listing, choices)
            reading = ReadSettings(storage, {**source.csv_options, **choices.csv_options}, thorough=save_to is not None)
            flags = dataclasses.replace(choices, csv_options=reading.csv_options).words
            if isinstance(classes, str | os.PathLike):
                flags += ["--classes", str(urls.location(classes))]
            result = inspector.of_source(source, reading, flags, save_to)

    known = {problem.file for problem in result.problems if problem.fatal}
    if damage := [each for each in sampler.problems if each.file not in known]:  # Counting the samples did not find it.
        result = dataclasses.replace(result, problems=damage + result.problems, next_command=None)
    if show is not None:
        shown = [sample for sample, _ in sampler.found]
        result = dataclasses.replace(result, shown=shown, problems=result.problems + sampler.notes)
    if page_url:
        text = page.page_of(result, " ".join(map(str, locations)), sampler)
        shown_from = (entry.holder for file in sampler.files for entry in file.entries)
        storage.granting(shown_from, urls.parent(page_url)).write(page_url, text)
        result = dataclasses.replace(result, html=str(page_url))
    if strict and (objection := result.objection):
        raise BadInput(objection)
    return result
