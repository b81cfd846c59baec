"""Results in words, for both the screen and the page. It imports little, since the command line loads it at once."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from shardtool.core.arguments import counted, format_size

if TYPE_CHECKING:
    from shardtool.documents.index import OperationRecord
    from shardtool.inspection.results import (
        Inspection,
        Origin,
        ShownSample,
        StagedCache,
        StagedManifest,
        Staging,
        Steps,
        ValueSpread,
    )
    from shardtool.partitioning.overview import (
        BucketShares,
        Change,
        DatasetShare,
        LengthBuckets,
        PhaseShares,
        ValueBuckets,
    )

_LABEL_COLUMNS = 3
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MOST_NODES = 4
_MOST_VALUES = 6
_ADVISED_BATCH = 32
_FIGURES = {"samples": "samples", "steps": "steps", "fields": "fields", "class_samples": "classes"}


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


def about(result: Inspection, name: str, count: int) -> str:
    """A figure of the result's field `name`. An estimate keeps three digits."""
    return f"about {float(f'{count:.3g}'):,.0f}" if name in result.estimated else f"{count:,}"


def samples(result: Inspection) -> str:
    return f"{about(result, 'samples', result.samples)} {'sample' if result.samples == 1 else 'samples'}"


def marked(result: Inspection, name: str, title: str) -> str:
    return f"{title} (estimated)" if name in result.estimated else title


def basis(result: Inspection) -> dict[str, str]:
    """Where the figures come from, unless every file was counted: some sentences, by their labels."""
    found = {}
    if published := result.published_counts:
        others = f" and {len(published.origins) - 1:,} more" * (len(published.origins) > 1)
        agreeing = f" Checked by counting: {published.checked:,}." * (published.checked > 0)
        found["Published counts"] = (
            f"for {counted(published.shards, 'shard')}, in {published.origins[0]}{others}.{agreeing}"
        )
    if coverage := result.coverage:
        what = ", ".join(_FIGURES[name] for name in result.estimated if name in _FIGURES)
        starts = "the starts of " * (coverage.whole_files < coverage.files)
        counts = ", and --counts FILE takes published counts" * (
            result.format == "tar" and "samples" in result.estimated
        )
        found["Estimated"] = (
            f"{what}, from {counted(coverage.samples, 'sample')} in {starts}{coverage.files:,} of the "
            f"{result.shards:,} files ({format_size(coverage.bytes)} read). --full reads everything{counts}."
        )
    return found


def no_problems(result: Inspection) -> str:
    return f"No problems in {'the part that was read' if result.coverage else 'the files'}."


def sizes_title(result: Inspection) -> tuple[str, str]:
    """The title of the histogram, and how many samples a shard holds if that is known."""
    if result.format == "files":
        return "Sample sizes", ""
    counts = result.shard_samples
    held = span(f"{counts.least:,}", f"{counts.most:,}") + (" sample" if counts.most == 1 else " samples")
    held = "about " * ("shard_samples" in result.estimated) + held
    return "Shard sizes", "" if result.staging else held


def class_names(classes: Sequence[str], most: int) -> str:
    more = f" and {len(classes) - most:,} more" if len(classes) > most else ""
    return ", ".join(cut(name, 40) for name in classes[:most]) + more


def class_samples(result: Inspection, most: int) -> dict[str, tuple[str, list[int]]]:
    """Under a title for each column, the largest and the smallest classes in words, and the counts of all."""
    found, split = {}, f" of {next(iter(result.splits))}" if result.splits else ""
    for column, counts in itertools.islice(result.class_samples.items(), _LABEL_COLUMNS):
        words = [f"{cut(name, 40)} ({count:,})" for name, count in counts.items()]
        if len(words) > most + 1:
            words[most // 2 : -most // 2] = [f"{len(words) - most:,} others"]
        title = marked(result, "class_samples", f"Samples{split} by {cut(column, 40)}")
        found[title] = ", ".join(words), list(counts.values())
    return found


def number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def values(spread: ValueSpread, samples: int) -> str:
    """`samples` are those of the dataset."""
    nulls = f", {counted(spread.nulls, 'null')}" if spread.nulls else ""
    part = f" (of {counted(spread.samples, 'sample')})" if spread.samples < samples else ""
    return f"{span(number(spread.least), number(spread.most))}, median {number(spread.median)}{nulls}{part}"


def steps_title(result: Inspection, steps: Steps) -> tuple[str, str]:
    """Whose steps they are, and how the data would be read."""
    subject = f"Steps of {next(iter(result.splits))}" if result.splits else "Steps"
    return marked(result, "steps", subject), "with a manifest" if steps.planned else "if whole files are dealt out"


def pace(batch_size: int | None, budget: float | None) -> str:
    limits = [f"batch size {batch_size:,}"] if batch_size else []
    return " and ".join([*limits, *([f"a budget of {budget:,.12g}"] if budget else [])])


def reader_call(
    manifest: str,
    local: str,
    buckets: BucketShares | None = None,
    batch_size: int | None = None,
    budget: float | None = None,
) -> str:
    """Unless told otherwise it advises batches of 32, which with lengths are about that many of the usual sample."""
    if buckets and (lengths := buckets.lengths) and not (batch_size or budget):
        total = sum(edge * samples for edge, samples in zip(lengths.edges, lengths.samples, strict=True))
        budget = max(math.ceil(lengths.edges[-1]), float(f"{_ADVISED_BATCH * total / sum(lengths.samples):.1g}"))
    limits = f", batch_size={batch_size or _ADVISED_BATCH}" if batch_size or not budget else ""
    limits += f", batch_budget={budget:.17g}" if budget else ""
    return f"shardtool.Reader({manifest!r}, local={local!r}{limits})"


def length_buckets(buckets: LengthBuckets) -> str:
    return (
        f"{counted(len(buckets.edges), 'bucket')} by the length {cut(buckets.sql, 60)}, which is at most "
        f"{number(buckets.edges[-1])}. In batches of 32, {buckets.filler:.1%} is filler, and without buckets "
        f"{buckets.filler_without:.1%}."
    )


def value_buckets(buckets: ValueBuckets) -> str:
    pairs = zip(buckets.values[:_MOST_VALUES], buckets.samples, strict=False)
    listed = ", ".join(f"{cut(value, 30)} ({samples:,})" for value, samples in pairs)
    more = len(buckets.values) - _MOST_VALUES
    rarest = f" and {more:,} more, of which the rarest has {counted(buckets.samples[-1], 'sample')}" if more > 0 else ""
    return f"Each batch has one value of {cut(buckets.sql, 60)}: {listed}{rarest}."


def verdict(result: Inspection, steps: Steps) -> tuple[str, str]:
    """A few words, and the rest of their sentence."""
    fewest, most = min(steps.per_rank), max(steps.per_rank)
    if "steps" in result.estimated and len(steps.per_rank) > 1:
        counts = span(f"{fewest:,}", f"{most:,}")
        return "DDP may hang", f": ranks take about {counts} steps, and only exact counts tell whether they differ."
    if steps.hangs:
        first = steps.per_rank.index(fewest)
        return "DDP would hang", f" after step {fewest:,}: rank {first} runs out, and others have up to {most:,}."
    padding = f", with {counted(steps.padding, 'sample')} of padding" if steps.padding else ""
    advice = ' The default remainder would be refused, so pass remainder="mask" or "pad".' * steps.needs_remainder
    return (
        "No hang",
        f": every rank takes {'about ' * ('steps' in result.estimated)}{counted(most, 'step')}{padding}.{advice}",
    )


def origin(sample: ShownSample, result: Inspection) -> str:
    parts = [] if sample.rank is None else [f"rank {sample.rank}"]
    parts += [sample.split] if sample.split and not sample.file.startswith(sample.split) else []
    parts += [result.datasets[sample.dataset].name] if sample.dataset is not None and len(result.datasets) > 1 else []
    parts.append(sample.file if sample.row is None else f"{sample.file} row {sample.row}")
    return ", ".join(parts) + " (padding)" * sample.padding


def source(origin: Origin) -> str:
    tokens = [] if origin.tokens is None else [counted(origin.tokens, "token")]
    kept = (f"{name}={cut(str(value), 200)}" for name, value in origin.kept.items())
    return ", ".join([f"from {origin.file} row {origin.row}", *tokens, *kept])


def shown_fields(sample: ShownSample) -> list[tuple[str, str]]:
    """Its fields, and then the origin and the text of each of its documents."""
    fields = list(sample.fields.items())
    origins = [each for each in sample.origins or () if (each.file, each.row) != (sample.file, sample.row)]
    for place, (origin, text) in enumerate(itertools.zip_longest(origins, sample.texts)):
        number = origin.document if origin else place if len(sample.texts) > 1 else None
        fields += [("origin" if number is None else f"document {number}", source(origin))] if origin else []
        fields += [] if text is None else [("text" if number is None else f"text {number}", text)]
    return fields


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


def phases(shares: Sequence[PhaseShares]) -> Table:
    has_tokens, rows = any(phase.unit == "tokens" for phase in shares), []
    for phase in shares:
        for place, each in enumerate(each for each in phase.datasets if each.samples):
            tokens = [f"{each.tokens:,}"] if has_tokens else []
            counts = [f"{100 * each.share:.3g}%", *tokens, f"{each.samples:,}", f"{each.passes:,.2f}"]
            rows.append(["" if place else f"{phase.start:,}", each.name, *counts])
    return Table("Phases", ["phase from", "dataset", "share", *["tokens"] * has_tokens, "samples", "passes"], rows)


def selections(shares: Sequence[DatasetShare]) -> list[str]:
    """A sentence for each dataset that has a selection, and one for each that has exclusions."""
    lines = []
    for each in shares:
        (least, most), of = each.repeats, f" of {each.name}" if len(shares) > 1 else ""
        if each.kept_samples < each.stored_samples or each.repeats != (1, 1):
            part = f"{each.kept_samples:,} of {each.stored_samples:,}"
            times = f"{least:,.3g}" if least == most else f"{least:,.3g} to {most:,.3g}"
            mean = f", {each.samples / max(1, each.kept_samples):,.3g} on average" * (least != most)
            repeats = (
                f" Each is read {times} times in a pass{mean}." if each.kept_samples and each.repeats != (1, 1) else ""
            )
            lines.append(f"Kept {part} samples{of} ({each.kept_samples / each.stored_samples:.1%}).{repeats}")
        counts = (each.excluded_samples, "sample"), (each.excluded_documents, "packed document")
        if gone := " and ".join(counted(*pair) for pair in counts if pair[0]):
            lines.append(f"Excluded {gone}{of}. The bytes remain in the shards, and on the nodes' disks.")
    return lines


def history(changes: Sequence[Change]) -> Table:
    rows = []
    for each in changes:
        when = f"in epoch {each.epoch}, after {counted(sum(each.read), 'sample')}" if each.read else "with no state"
        rows.append([str(each.number), when, "; ".join(each.changes)])
    return Table("History", ["change", "when", "what"], rows)


def staged(staging: Staging) -> list[Table]:
    """A cache has a row of its own only if no staged manifest stands for it."""
    listed = {each.cache for each in staging.manifests}
    caches = [
        [_first_of(each.origins) or "not recorded", f"{each.shards:,}", format_size(each.bytes), _last_use(each)]
        for each in staging.caches
        if each.name not in listed and (each.bytes or each.in_use)
    ]
    return [
        Table("Manifests", ["manifest", "nodes", "shards", "size", "last used"], list(map(_row, staging.manifests))),
        Table("Caches", ["cache of", "shards", "size", "last used"], caches),
    ]


def _first_of(origins: Sequence[str]) -> str:
    return "".join(origins[:1]) + f" and {len(origins) - 1:,} more" * (len(origins) > 1)


def _last_use(held: StagedManifest | StagedCache) -> str:
    return "in use" if held.in_use else f"{datetime.fromisoformat(held.last_used).astimezone():%Y-%m-%d %H:%M}"


def staged_name(manifest: StagedManifest) -> str:
    if manifest.copy is None:
        return f"an earlier {_first_of(manifest.origins) or 'manifest'}"
    data = cut(", ".join(manifest.datasets), 40) or counted(manifest.samples or 0, f"{manifest.format} sample")
    return _first_of(manifest.origins) or f"a manifest of {data}"


def _row(manifest: StagedManifest) -> list[str]:
    nodes = ",".join(map(str, manifest.nodes[:_MOST_NODES])) or "none"
    if len(manifest.nodes) > _MOST_NODES:
        nodes += f" and {len(manifest.nodes) - _MOST_NODES:,} more"
    name = staged_name(manifest) + " (cache)" * bool(manifest.cache)
    return [name, nodes, f"{manifest.shards:,}", format_size(manifest.bytes), _last_use(manifest)]


def freeing(staging: Staging) -> str:
    if not staging.freeable_bytes:
        return f"Nothing could be freed{' while its manifest is kept' if staging.idle_bytes else ''}."
    return (
        f"Up to {format_size(staging.freeable_bytes)} could be freed. Name every manifest that you still need: "
        "pruning removes all else that is not in use."
    )
