"""The `inspect` function."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from shardtool.core import urls
from shardtool.core.arguments import Location, Locations, RanksPerNode, location_list, optional_topology, whole_number
from shardtool.core.errors import BadInput, UsageError, explaining_os_errors
from shardtool.core.progress import ProgressCallback
from shardtool.engines import check_engine
from shardtool.formats.base import Reading
from shardtool.formats.parsing.csv_dialect import check_options
from shardtool.inspection.manifests import inspect_manifest
from shardtool.inspection.results import Inspection
from shardtool.inspection.sources import FileInspector, inspect_index, save
from shardtool.sources.finding import find, sole_index
from shardtool.sources.listing import list_files, manifest_at
from shardtool.sources.loose.classes import given_classes
from shardtool.sources.source import Choices
from shardtool.storage import Storage


@explaining_os_errors()
def inspect(
    *sources: Locations,
    nodes: int | None = None,
    ranks_per_node: RanksPerNode | None = None,
    world_size: int | None = None,
    batch_size: int | None = None,
    read_as: str | None = None,
    embed: str | Sequence[str] | None = None,
    classes: Location | Sequence[str] | None = None,
    save_index: Location | None = None,
    strict: bool = False,
    epoch: int | None = None,
    step: int | None = None,
    jobs: int | None = None,
    engine: str = "local",
    storage_options: Mapping[str, Any] | None = None,
    csv_options: Mapping[str, Any] | None = None,
    progress: ProgressCallback | None = None,
) -> Inspection:
    """Describe files, a dataset or a manifest. Faults in the data are returned as `problems`, unless `strict`."""
    locations = location_list("SRC", sources)
    topology = optional_topology(nodes, ranks_per_node, world_size)
    batch_size = None if batch_size is None else whole_number("--batch-size", batch_size)
    epoch = None if epoch is None else whole_number("--epoch", epoch, least=0)
    step = None if step is None else whole_number("--step", step, least=0)
    jobs = None if jobs is None else whole_number("--jobs", jobs)
    choices = Choices.checked(read_as, embed, check_options(csv_options))
    check_engine(engine)
    storage, url = Storage(storage_options), urls.normalize(locations[0])
    save_to = None if save_index is None else urls.normalize(save_index)

    if manifest := len(locations) == 1 and manifest_at(storage, url):
        if save_to or topology not in (None, manifest.topology):
            raise UsageError(
                f"{url} is a manifest for {manifest.topology.flags}, so it takes no other topology and no --save-index."
            )
        if (epoch, step) != (None, None) and None in (step, batch_size):
            raise UsageError("To list the samples of a step, give both --step and --batch-size.")
        return inspect_manifest(manifest, locations[0], url, storage, batch_size, epoch, step)
    if (epoch, step) != (None, None):
        raise UsageError(f"--epoch and --step need a manifest, which {url} is not. Name its manifest.json.")
    listing = list_files(locations, storage)
    if not (choices.read_as or choices.embed or classes) and (indexed := sole_index(listing, locations)):
        result = inspect_index(*indexed, listing.problems, locations[0], topology, batch_size or 1)
        if save_to:
            save(*indexed, save_to, storage)
            result = dataclasses.replace(result, saved_index=str(save_to))
    else:
        source = find(
            locations, storage, listing, dataclasses.replace(choices, classes=given_classes(classes, storage))
        )
        reading = Reading(storage, {**source.csv_options, **choices.csv_options}, thorough=save_to is not None)
        flags = dataclasses.replace(choices, csv_options=reading.csv_options).words
        if isinstance(classes, str | os.PathLike):
            flags += ["--classes", str(urls.location(classes))]
        inspector = FileInspector(locations, flags, reading, topology, batch_size or 1, engine, jobs, progress)
        result = inspector.inspect(source, save_to)
    if strict and (objection := result.objection):
        raise BadInput(objection)
    return result
