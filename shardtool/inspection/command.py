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
from shardtool.formats.base import Problem, ReadSettings
from shardtool.formats.csv_options import check_options
from shardtool.inspection import page
from shardtool.inspection.advice import Adviser
from shardtool.inspection.estimating import Counting
from shardtool.inspection.manifests import inspect_manifest, sample_datasets, sample_step
from shardtool.inspection.results import Inspection
from shardtool.inspection.sampling import Sampler
from shardtool.inspection.saving import IndexFile
from shardtool.inspection.sources import Inspector, SourceInspector
from shardtool.inspection.staged import inspect_staged, staged_folder_at
from shardtool.inspection.stretches import Timeline
from shardtool.sources import finding
from shardtool.sources.counts import CountFinder, Counts
from shardtool.sources.finding.classes import given_classes
from shardtool.sources.listing import Listing, assume_formats, list_files, manifest_at
from shardtool.sources.source import SourceChoices, settled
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
    counts: Locations | None = None,
    full: bool = False,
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

    Of many remote tars or JSON files it reads a few, and `estimated` names the figures that rest on those. `full`,
    `strict` and `save_index` read all. Published `counts` give the number of samples without that.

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
    finder = CountFinder(counts, storage, locations)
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
        listing = list_files(locations, storage, ignored_index=save_to)
        if page_url:
            page.check_apart(page_url, listing)
        adviser = Adviser(locations, topology, storage_options or {})
        inspector = Inspector(adviser, topology, batch_size or 1, storage, sampler)
        index_file = IndexFile(save_to, storage) if save_to else None
        if is_read_as_found and (indexed := finding.sole_index(listing, locations)):
            index, root = indexed
            result = inspector.of_index(index, root, listing.problems, locations[0])
            sampler.of_dataset(index.dataset, root, count, index.classes)
            if index_file:
                index_file.save(index, root)
                result = dataclasses.replace(result, saved_index=str(save_to))
        else:
            choices = dataclasses.replace(choices, classes=given_classes(classes, storage))
            is_thorough = bool(full or strict or index_file)
            published = _published_counts(finder, listing, choices)
            earlier = index_file.recall(listing, choices) if index_file else None
            if not is_thorough:
                assume_formats(listing, storage)
            source = finding.find(locations, storage, listing, choices)
            reading = ReadSettings(storage, {**source.csv_options, **choices.csv_options}, thorough=is_thorough)
            flags = dataclasses.replace(choices, csv_options=reading.csv_options).words
            if isinstance(classes, str | os.PathLike):
                flags += ["--classes", str(urls.location(classes))]
            named = location_list("--counts", [counts]) if counts else []
            count_flags = [word for each in named for word in ("--counts", str(each))]
            counting = Counting(reading, engine, jobs, progress, published, earlier)
            result = SourceInspector(inspector, counting, choices, flags, count_flags).of_source(source, index_file)
    if result.kind != "files":
        finder.refuse_unused()

    known = {problem.file for problem in result.problems if problem.fatal}
    if damage := [each for each in sampler.problems if each.file not in known]:  # Counting the samples did not find it.
        result = dataclasses.replace(result, problems=damage + result.problems)
        result = dataclasses.replace(result, next_command=None, plan_command=None, advice="")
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


def _published_counts(finder: CountFinder, listing: Listing, choices: SourceChoices) -> Counts:
    """Their problems become notes, since `reshard` has no use for counts."""
    counts = finder.of(listing)
    finder.refuse_unused()
    for file in listing.files:  # A count does not tell whether its tar is compressed.
        file.sniffed = None
    counts.problems = [each for each in settled(counts.problems, choices.accept) if each.fatal]
    refused = "Until then, `plan` refuses it."
    listing.problems += [Problem(each.file, each.message, refused, False, each.code) for each in counts.problems]
    listing.problems += [Problem("", each, "Those counts are not used.", False, "invalid") for each in counts.set_aside]
    return counts
