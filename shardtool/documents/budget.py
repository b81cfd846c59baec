"""A run of --tokens or --samples: what was asked for, and the whole numbers of samples that `plan` has made of it."""

import zlib
from typing import Literal

import numpy as np

from shardtool.core import limits
from shardtool.core.runs import Indices
from shardtool.documents.codec import Count, Positive, Record


class Phase(Record, kw_only=True):
    start: Count  # in the budget's unit
    weights: list[float]
    is_improvised: bool = False  # It began wherever the run stood, so a run that goes back before it drops it.


class Budget(Record, kw_only=True):
    unit: Literal["tokens", "samples"]
    total: Positive
    phases: list[Phase]
    max_passes: list[float | None]  # for each dataset


class SampleSizes(Record, kw_only=True):
    """How much of the budget a sample of each dataset takes. It is kept so that a lost node needs no data."""

    basis: str  # a hash of the selections and exclusions that they were measured under
    means: list[float]
    deviations: list[float]


class Quotas(Record, kw_only=True):
    """The first two have a row for each phase, and a column for each dataset."""

    samples: list[list[Count]]
    amounts: list[list[float]]  # in the budget's unit
    dealt: bytes
    sizes: SampleSizes | None = None

    def by_partition(self) -> Indices:
        """What each partition draws from each dataset in all phases together."""
        data = zlib.decompressobj().decompress(self.dealt, limits.DOCUMENT_BYTES)
        return np.frombuffer(data, "<i8").reshape(-1, len(self.samples[0]))

    def check(self, phases: int, partitions: int, datasets: int) -> None:
        try:
            dealt = self.by_partition()
        except (zlib.error, IndexError):
            raise ValueError("its quotas cannot be unpacked") from None
        shapes = np.shape(self.samples), np.shape(self.amounts), dealt.shape
        if shapes != ((phases, datasets), (phases, datasets), (partitions, datasets)):
            raise ValueError("the quotas do not fit the phases")
        if dealt.min() < 0 or (dealt.sum(axis=0) != np.sum(self.samples, axis=0)).any():
            raise ValueError("the quotas do not add up")
