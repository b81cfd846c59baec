"""How much of a budget each sample takes: its real tokens or else 1, and nothing of what is excluded."""

import functools
import tempfile
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.core.progress import Meter, ProgressCallback
from shardtool.core.runs import Indices, running_totals
from shardtool.core.samples import TOKENS
from shardtool.documents.budget import SampleSizes
from shardtool.documents.codec import fingerprint
from shardtool.documents.manifest import Numbering, Window
from shardtool.documents.parts import Parts
from shardtool.engines import in_threads
from shardtool.order.selection import ONCE, Amounts
from shardtool.planning.datasets import LocatedDataset
from shardtool.schedule.exclusions import WHOLE, decode_pairs

_SHARDS_AT_ONCE = 64


class Measurer:
    """It reads the data only when it must, and then once."""

    def __init__(
        self,
        located: list[LocatedDataset],
        unit: str,
        window: Window | None,
        parts: Parts,
        progress: ProgressCallback | None,
    ) -> None:
        self._located, self._unit, self._parts, self._progress = located, unit, parts, progress
        self._samples = [np.diff(Numbering(each.dataset, window).shard_starts()) for each in located]
        self.basis = fingerprint([[part.hash for part in each.dataset.parts] for each in located])

    @property
    def sizes(self) -> SampleSizes:
        count = len(self._located)
        if self._unit == "samples" and not any(each.dataset.excluded for each in self._located):
            return SampleSizes(basis=self.basis, means=[1.0] * count, deviations=[0.0] * count)
        entries, total, squares = self._measured[1].T
        means, squares = total / np.maximum(1, entries), squares / np.maximum(1, entries)
        deviations = np.sqrt(np.maximum(0, squares - means**2))
        return SampleSizes(basis=self.basis, means=means.tolist(), deviations=deviations.tolist())

    def of(self, ids: Indices) -> Indices:
        amounts: Indices = self._measured[0][ids].astype(np.int64)
        return amounts

    @functools.cached_property
    def _measured(self) -> tuple[np.ndarray, np.ndarray]:
        """Every sample's amount, which lies on the disk, and each dataset's sums of their powers 0, 1 and 2."""
        sums = np.zeros((len(self._located), 3))
        with tempfile.TemporaryFile() as file:
            for number, shard, amounts in self._shards():
                file.write(amounts.astype(np.uint32).data)
                repeats, amounts = self._repeats(number, shard), amounts.astype(float)
                sums[number] += repeats.sum(), (repeats * amounts).sum(), (repeats * amounts**2).sum()
            file.flush()
            return np.memmap(file, np.uint32, "r"), sums

    def _shards(self) -> Iterator[tuple[int, int, Indices]]:
        keys = [(number, shard) for number, own in enumerate(self._samples) for shard in range(len(own))]
        sizes = [self._located[number].dataset.shards[shard].bytes for number, shard in keys]
        meter = Meter(self._progress, f"Counting {self._unit}", sum(sizes))
        for first in range(0, len(keys), _SHARDS_AT_ONCE):
            some = keys[first : first + _SHARDS_AT_ONCE]
            yield from in_threads(lambda key: (*key, self._amounts(*key)), some)
            meter.advance(sum(sizes[first : first + _SHARDS_AT_ONCE]))
        meter.finish()

    def _repeats(self, number: int, shard: int) -> np.ndarray:
        """How often a pass reads each of a shard's samples, on average."""
        selection, samples = self._located[number].dataset.selection, int(self._samples[number][shard])
        repeats = np.full(samples, float(not selection))
        if selection and selection.entries[shard]:
            chosen = Amounts.decode(self._parts.piece(selection.part, shard), samples)
            repeats[chosen.are_kept] = chosen.repeats / ONCE if len(chosen.repeats) else 1
        return repeats

    def _amounts(self, number: int, shard: int) -> Indices:
        excluded, samples = self._located[number].dataset.excluded, int(self._samples[number][shard])
        pairs = decode_pairs(self._parts.piece(excluded.part, shard) if excluded else b"")
        amounts = np.ones(samples, np.int64)
        if self._unit == "tokens" and samples:
            starts, tokens = self._tokens(number, shard)
            documents = pairs[pairs[:, 1] != WHOLE]
            tokens[starts[documents[:, 0]] + documents[:, 1]] = 0
            amounts = np.diff(running_totals(tokens)[starts])
        amounts[pairs[pairs[:, 1] == WHOLE, 0]] = 0
        return amounts

    def _tokens(self, number: int, shard: int) -> tuple[Indices, Indices]:
        """Each sample's first document, and each document's tokens."""
        from shardtool.expressions import Queried, read_columns  # It loads DuckDB.

        located = self._located[number]
        queried = Queried(located.dataset, located.root, number, str(located.root))
        column = pa.concat_arrays(read_columns(located.storage, queried, shard, [TOKENS])[TOKENS].chunks)
        if pa.types.is_null(column.type):
            raise BadInput(
                f"{located.root} has no token ids for --tokens to count. Reshard it with --tokenizer, or give the "
                "length of the run with --samples."
            )
        starts, column = arrays.list_items(column) if queried.is_packed else (np.arange(len(column) + 1), column)
        return starts, arrays.to_numpy(column.fill_null(0) if column.null_count else column).astype(np.int64)
