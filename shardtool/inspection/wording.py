"""Results in words, for both the screen and the page. It imports little, since the command line loads it at once."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from shardtool.core.arguments import counted, format_size

if TYPE_CHECKING:
    from shardtool.documents.index import OperationRecord
    from shardtool.inspection.results import Inspection, ShownSample, StagedManifest, Staging, Steps
    from shardtool.partitioning.overview import Change, DatasetShare

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MOST_NODES = 4


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def visible(text: str, keep: str = "") -> str:
    """The text with its control characters spelled out, since it may be a stranger's."""
    return _UNPRINTABLE.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def span(least: str, most: str) -> str:
    return least if least == most else f"{least} to {most}"


def rest(count: int, noun: str = "") -> str:
    return f"... and {count:,} more{noun and ' '}{noun}, which --json lists."


def arrangement(result: Inspection) -> str:
    return {"source": "", "sequential": ", not shuffled"}.get(result.arrangement, f", {result.arrangement}")


def sizes_title(result: Inspection) -> tuple[str, str]:
    """The title of the histogram, and how many samples a shard holds if that is known."""
    if result.format == "files":
        return "Sample sizes", ""
    counts = result.shard_samples
    held = span(f"{counts.least:,}", f"{counts.most:,}") + (" sample" if counts.most == 1 else " samples")
    return "Shard sizes", "" if result.staging else held


def steps_title(result: Inspection, steps: Steps) -> tuple[str, str]:
    """Whose steps they are, and how the data would be read."""
    subject = f"Steps of {next(iter(result.splits))}" if result.splits else "Steps"
    return subject, "with a manifest" if steps.planned else "if whole files are dealt out"


def verdict(steps: Steps) -> tuple[str, str]:
    """A few words, and the rest of their sentence."""
    fewest, most = min(steps.per_rank), max(steps.per_rank)
    if steps.hangs:
        first = steps.per_rank.index(fewest)
        return "DDP would hang", f" after step {fewest:,}: rank {first} runs out, and others have up to {most:,}."
    padding = f", with {counted(steps.padding, 'sample')} of padding" if steps.padding else ""
    advice = ' The default remainder would be refused, so pass remainder="mask" or "pad".' * steps.needs_remainder
    return "No hang", f": every rank takes {counted(most, 'step')}{padding}.{advice}"


def origin(sample: ShownSample, result: Inspection) -> str:
    parts = [] if sample.rank is None else [f"rank {sample.rank}"]
    parts += [sample.split] if sample.split and not sample.file.startswith(sample.split) else []
    parts += [result.datasets[sample.dataset].name] if sample.dataset is not None and len(result.datasets) > 1 else []
    parts.append(sample.file if sample.row is None else f"{sample.file} row {sample.row}")
    return ", ".join(parts) + " (padding)" * sample.padding


def operations(records: Sequence[OperationRecord]) -> Table:
    return Table("Made by", ["operation", "result"], [[each.name.capitalize(), _operation(each)] for each in records])


def _operation(operation: OperationRecord) -> str:
    settings, flow = operation.settings, f"{operation.samples_in:,} in, {operation.samples_out:,} out"
    tokens = f"{counted(operation.documents, 'document')} of {counted(operation.tokens, 'token')}"
    if operation.name == "split":
        name = f"{settings['name']} of " if "name" in settings else ""
        by = settings.get("column") or settings.get("text") or settings.get("by")
        return f"{name}{settings.get('fractions')}{f', by {by}' if by else ''}; {flow}"
    if operation.name == "pack":
        length = int(settings["length"])
        fill = operation.tokens / max(1, operation.samples_out * length)
        return f"{tokens} in {counted(operation.samples_out, 'row')} of {length:,}, {fill:.1%} full"
    if operation.name == "tokenize":
        return f"{settings.get('tokenizer')}; {operation.samples_in:,} in, {tokens} out"
    if operation.name == "rank":
        shared = f", shared with alpha {settings['dirichlet']}" if "dirichlet" in settings else ""
        return f"by {settings.get('column')}{shared}"
    return f"{settings.get('function')}; {flow}"


def datasets(shares: Sequence[DatasetShare]) -> Table:
    has_read = any(each.read is not None for each in shares)
    rows = []
    for each in shares:
        weight = f"{100 * each.weight:.3g}%" if each.weight else "paused"
        read = [] if each.read is None else [f"{each.read:,}", f"{each.read / max(1, each.samples):,.2f}"]
        rows.append([each.name, weight, f"{each.samples:,}", f"{each.passes:,.2f}", *read])
    header = ["dataset", "weight", "samples", "passes an epoch", *(["read", "passes read"] if has_read else [])]
    return Table("Datasets", header, rows)


def history(changes: Sequence[Change]) -> Table:
    rows = []
    for each in changes:
        when = f"in epoch {each.epoch}, after {counted(sum(each.read), 'sample')}" if each.read else "with no state"
        rows.append([str(each.number), when, "; ".join(each.changes)])
    return Table("History", ["change", "when", "what"], rows)


def staged(staging: Staging) -> list[Table]:
    manifests = list(map(_manifest_row, staging.manifests))
    caches = [
        [each.name[:8], f"{each.shards:,}", format_size(each.bytes), "in use" if each.in_use else "idle"]
        for each in staging.caches
    ]
    return [
        Table("Manifests", ["manifest", "data", "nodes", "shards", "size", "state"], manifests),
        Table("Caches", ["cache", "shards", "size", "state"], caches),
    ]


def _manifest_row(manifest: StagedManifest) -> list[str]:
    data = "unknown" if manifest.samples is None else counted(manifest.samples, f"{manifest.format} sample")
    nodes = ",".join(map(str, manifest.nodes[:_MOST_NODES])) or "none"
    if len(manifest.nodes) > _MOST_NODES:
        nodes += f" and {len(manifest.nodes) - _MOST_NODES:,} more"
    state = ["in use" if manifest.in_use else "idle"]
    state += [f"cache {manifest.cache[:8]}"] if manifest.cache else []
    state += ["replaced"] if manifest.copy is None else []
    name = cut(", ".join(manifest.datasets), 24) or data
    return [manifest.name, name, nodes, f"{manifest.shards:,}", format_size(manifest.bytes), ", ".join(state)]


def freeing(staging: Staging) -> str:
    size = format_size(staging.freeable_bytes)
    if not staging.freeable_bytes:
        return f"Nothing could be freed{f' while {staging.kept} is kept' if staging.kept else ''}."
    if staging.kept:
        return f"{size} could be freed by keeping only {staging.kept} and what is in use."
    return f"Up to {size} could be freed. Pruning keeps what the manifest that you name needs."
