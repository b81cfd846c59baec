"""Parsing the flags that several commands share: topologies, locations and sizes."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from shardtool.core import limits, urls
from shardtool.core.arguments import Location, Topology, comma_list, whole_number
from shardtool.core.errors import UsageError

Locations = Location | Sequence[Location]
RanksPerNode = int | str | Sequence[int]

_SIZE = re.compile(r"\s*(\d+(?:\.\d*)?)\s*(?:([kmgtp])(i?))?b?\s*", re.IGNORECASE)


def topology(nodes: int | None, ranks_per_node: RanksPerNode | None, world_size: int | None) -> Topology:
    if given := optional_topology(nodes, ranks_per_node, world_size):
        return given
    raise UsageError("Say what you will train on: --nodes N --ranks-per-node R, or --world-size W for one node.")


def optional_topology(
    nodes: int | None, ranks_per_node: RanksPerNode | None, world_size: int | None
) -> Topology | None:
    if nodes is None and ranks_per_node is None and world_size is None:
        return None
    if nodes is not None:
        nodes = whole_number("--nodes", nodes, most=limits.RANKS)
    if world_size is not None:
        world_size = whole_number("--world-size", world_size, most=limits.RANKS)
    if ranks_per_node is None:
        counts = [max(1, world_size // (nodes or 1)) if world_size else 1]
    else:
        counts = [whole_number("--ranks-per-node", count) for count in comma_list(ranks_per_node)]
    if len(counts) == 1:
        counts *= nodes or max(1, (world_size or 0) // counts[0])
    if not counts or (nodes is not None and len(counts) != nodes):
        raise UsageError(f"--ranks-per-node lists {len(counts)} nodes, but --nodes is {nodes}. Give one count each.")
    if world_size is not None and sum(counts) != world_size:
        raise UsageError(
            f"--world-size is {world_size}, but {Topology(tuple(counts)).flags} makes {sum(counts)} ranks. "
            "Give --nodes and --ranks-per-node alone."
        )
    whole_number("The number of ranks", sum(counts), most=limits.RANKS)
    return Topology(tuple(counts))


def location_list(name: str, values: Iterable[Any]) -> list[str]:
    """Paths and URLs, given one by one or in lists."""
    found = [each for value in values for each in (value if isinstance(value, list | tuple) else [value])]
    for each in found:
        if not isinstance(each, str | os.PathLike) or not os.fspath(each):
            raise UsageError(f"{name} must be a path or URL, not {each!r:.60}.")
    if not found:
        raise UsageError(f"Name at least one {name}.")
    return list(map(urls.location, found))


def parse_size(name: str, value: int | str) -> int:
    """Bytes from `256MB` (powers of 1,000), `1GiB` (powers of 1,024) or a number."""
    match = _SIZE.fullmatch(str(value))
    if match:
        power = "kmgtp".index(match[2].lower()) + 1 if match[2] else 0
        if size := int(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return size
    raise UsageError(f"{name} must be a size such as 256MB or 2GiB, not {value!r}.")
