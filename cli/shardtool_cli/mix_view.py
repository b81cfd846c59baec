"""The datasets and the history of a manifest, for `plan` and `inspect`."""

from collections.abc import Sequence

from shardtool.core.arguments import counted
from shardtool.partitioning.overview import Change, DatasetShare
from shardtool_cli.output import Screen

_DATASETS_SHOWN = 20
_CHANGES_SHOWN = 10


def render(screen: Screen, datasets: Sequence[DatasetShare], history: Sequence[Change]) -> None:
    """One dataset that has no past needs no table."""
    has_read = any(each.read is not None for each in datasets)
    if len(datasets) > 1 or has_read:
        header = ["dataset", "weight", "samples", "passes an epoch", *(["read", "passes read"] if has_read else [])]
        screen.table(header, list(map(_row, datasets[:_DATASETS_SHOWN])))
    if len(datasets) > _DATASETS_SHOWN:
        screen.line((f"... and {len(datasets) - _DATASETS_SHOWN:,} more datasets, which --json lists.", "dim"))
    if len(history) > _CHANGES_SHOWN:
        screen.line((f"{counted(len(history) - _CHANGES_SHOWN, 'earlier change')}, which --json lists.", "dim"))
    for number, change in list(enumerate(history, 1))[-_CHANGES_SHOWN:]:
        when = (
            f"in epoch {change.epoch}, after {counted(sum(change.read), 'sample')}" if change.read else "with no state"
        )
        screen.line((f"Change {number}", "bold"), f", {when}: {'; '.join(change.changes)}.")


def _row(dataset: DatasetShare) -> list[str]:
    weight = f"{100 * dataset.weight:.3g}%" if dataset.weight else "paused"
    cells = [dataset.name, weight, f"{dataset.samples:,}", f"{dataset.passes:,.2f}"]
    if dataset.read is not None:
        cells += [f"{dataset.read:,}", f"{dataset.read / max(1, dataset.samples):,.2f}"]
    return cells
