"""What each partition draws in each phase of a run that has a budget."""

import numpy as np

from shardtool.core.runs import Indices, widened
from shardtool.documents.budget import Quotas


def phase_table(quotas: Quotas, partitions: range) -> Indices:
    """The draws by partition, phase and dataset.

    A dataset's draws lie end to end, partition after partition, and each phase takes an even part of those that are
    left. So a phase's total is exact, and a partition needs only the two ends of its own stretch.
    """
    dealt, samples = quotas.by_partition(), np.array(quotas.samples)
    ends = np.vstack([dealt[: partitions.start].sum(axis=0), dealt[partitions.start : partitions.stop]]).cumsum(axis=0)
    left, count = samples.sum(axis=0), samples.shape[1]
    table = np.empty((len(partitions), *samples.shape), np.int64)
    for phase, wanted in enumerate(samples):
        # Each dataset rounds at another point, or one partition would get the odd samples of them all.
        taken = (widened(ends, int(left.max())) * wanted + left * np.arange(count) // count) // np.maximum(1, left)
        table[:, phase] = np.diff(taken, axis=0)
        ends, left = ends - taken.astype(np.int64), left - wanted
    return table
