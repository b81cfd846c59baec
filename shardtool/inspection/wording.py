"""The words that the screen and the page share."""

from shardtool.core.arguments import counted, format_size
from shardtool.inspection.results import Inspection, ShownSample, StagedCache, StagedManifest, Staging, Steps
from shardtool.inspection.shortening import cut

MANIFEST_HEADER = ["manifest", "data", "nodes", "shards", "size", "state"]
CACHE_HEADER = ["cache", "shards", "size", "state"]
_MOST_NODES = 4


def arrangement(result: Inspection) -> str:
    return {"source": "", "sequential": ", not shuffled"}.get(result.arrangement, f", {result.arrangement}")


def verdict(steps: Steps) -> tuple[str, str]:
    """A few words, and the rest of their sentence."""
    fewest, most = min(steps.per_rank), max(steps.per_rank)
    if steps.hangs:
        first = steps.per_rank.index(fewest)
        return "DDP would hang", f" after step {fewest:,}: rank {first} runs out, and others have up to {most:,}."
    padding = f", with {counted(steps.padding, 'sample')} of padding" if steps.padding else ""
    return "No hang", f": every rank takes {counted(most, 'step')}{padding}."


def origin(sample: ShownSample, result: Inspection) -> str:
    parts = [] if sample.rank is None else [f"rank {sample.rank}"]
    parts += [sample.split] if sample.split and not sample.file.startswith(sample.split) else []
    parts += [result.datasets[sample.dataset].name] if sample.dataset is not None and len(result.datasets) > 1 else []
    parts.append(sample.file if sample.row is None else f"{sample.file} row {sample.row}")
    return ", ".join(parts) + " (padding)" * sample.padding


def manifest_row(manifest: StagedManifest) -> list[str]:
    data = "unknown" if manifest.samples is None else counted(manifest.samples, f"{manifest.format} sample")
    nodes = ",".join(map(str, manifest.nodes[:_MOST_NODES])) or "none"
    if len(manifest.nodes) > _MOST_NODES:
        nodes += f" and {len(manifest.nodes) - _MOST_NODES:,} more"
    state = ["in use" if manifest.in_use else "idle"]
    state += [f"cache {manifest.cache[:8]}"] if manifest.cache else []
    state += ["replaced"] if manifest.copy is None else []
    name = cut(", ".join(manifest.datasets), 24) or data
    return [manifest.name, name, nodes, f"{manifest.shards:,}", format_size(manifest.bytes), ", ".join(state)]


def cache_row(cache: StagedCache) -> list[str]:
    return [cache.name[:8], f"{cache.shards:,}", format_size(cache.bytes), "in use" if cache.in_use else "idle"]


def freeing(staging: Staging) -> str:
    size = format_size(staging.freeable_bytes)
    if not staging.freeable_bytes:
        return f"Nothing could be freed{f' while {staging.kept} is kept' if staging.kept else ''}."
    if staging.kept:
        return f"{size} could be freed by keeping only {staging.kept} and what is in use."
    return f"Up to {size} could be freed. Pruning keeps what the manifest that you name needs."
