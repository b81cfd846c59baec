"""`--pack`: cutting documents to a row's length, and fitting them into rows."""

import bisect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardtool.core import arrays
from shardtool.core.runs import Indices, running_totals, spans
from shardtool.core.samples import INPUT_IDS, LOSS_MASK, SEQ_LENGTHS
from shardtool.formats.base import BATCH_BYTES
from shardtool.sources.samples import Samples
from shardtool.steps.base import Log, Row


@dataclass(frozen=True)
class Pack:
    """As a step, it only cuts. The pieces are shuffled, and then `packs` joins those that have come together."""

    length: int
    padding_id: int
    rank_column: str | None  # It has to outlive this step.
    name = "pack"

    @property
    def settings(self) -> dict[str, str]:
        return {"length": str(self.length)}

    @property
    def identity(self) -> object:
        return self.length, self.padding_id

    def apply(self, rows: Iterator[Row], log: Log) -> Iterator[Row]:
        for row in rows:
            number, sample = row
            if not (columns := self._tokens(row, log)):
                continue
            log.counts["documents"] += len(columns[INPUT_IDS]) > 0
            log.counts["tokens"] += len(columns[INPUT_IDS])
            kept = {self.rank_column: sample.get(self.rank_column)} if self.rank_column else {}
            for first in range(0, len(columns[INPUT_IDS]), self.length):
                yield number, kept | {name: each[first : first + self.length] for name, each in columns.items()}

    def _tokens(self, row: Row, log: Log) -> dict[str, NDArray[Any]] | None:
        sample = row[1]
        ids, mask = _whole_numbers(sample.get(INPUT_IDS), 2**31), _whole_numbers(sample.get(LOSS_MASK), 2)
        if INPUT_IDS not in sample:
            reason = f"it has no {INPUT_IDS!r} among {list(sample)!r:.200}, so it needs --tokenizer"
        elif SEQ_LENGTHS in sample:
            reason = "it is packed already, and its padding would be taken for tokens"
        elif ids is None:
            reason = f"its {INPUT_IDS!r} is not a list of token ids"
        elif sample.get(LOSS_MASK) is None:
            return {INPUT_IDS: ids.astype(np.int32, copy=False)}
        elif mask is None or len(mask) != len(ids):
            reason = f"its {LOSS_MASK!r} does not have a 0 or a 1 for each token"
        elif len(ids) > self.length:
            reason = f"it is a chat of {len(ids):,} tokens, longer than --pack {self.length}, and a chat is never cut"
        else:
            return {INPUT_IDS: ids.astype(np.int32, copy=False), LOSS_MASK: mask.astype(np.bool_, copy=False)}
        log.bad_sample(row, reason)
        return None

    def documents(self, samples: Samples) -> Samples:
        """Without the column of ranks, once that has been read."""
        if self.rank_column is None:
            return samples
        records = [{name: each[name] for name in (INPUT_IDS, LOSS_MASK) if name in each} for each in samples.records()]
        return samples.rewritten(samples.rows, samples.parts, records)

    def packs(self, documents: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        """Rows that hold all of these documents."""
        offsets, items = arrays.list_items(documents[INPUT_IDS])
        lengths, tokens = np.diff(offsets), arrays.to_numpy(items)
        masks = _masks(documents[LOSS_MASK], offsets) if LOSS_MASK in documents.schema.names else None
        rows, at_once = best_fit(lengths, self.length), max(1, BATCH_BYTES // 8 // self.length)
        for first in range(0, len(rows), at_once):
            some = rows[first : first + at_once]
            members, bounds = np.concatenate(some), running_totals(list(map(len, some)))
            filled = np.diff(running_totals(lengths[members])[bounds])
            origins, is_filled = spans(offsets[members], lengths[members]), np.arange(self.length) < filled[:, None]
            columns = {
                INPUT_IDS: _padded(tokens[origins], is_filled, self.padding_id),
                SEQ_LENGTHS: _lists(bounds, lengths[members].astype(np.int32)),
            }
            yield arrays.record_batch(
                columns | ({} if masks is None else {LOSS_MASK: _padded(masks[origins], is_filled, 0)})
            )


def best_fit(lengths: Indices, room: int) -> list[list[int]]:
    """Best-fit decreasing. Rows, and the documents of each, come in the order in which the documents were given."""
    rows: list[list[int]] = []
    by_gap: dict[int, list[list[int]]] = defaultdict(list)
    gaps: list[int] = []  # those that some row has, in rising order
    order = np.argsort(-lengths, kind="stable")
    for document, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        place = bisect.bisect_left(gaps, length)
        if place == len(gaps):
            gap = room
            rows.append(row := [])
        else:
            gap = gaps[place]
            row = by_gap[gap].pop()
            if not by_gap[gap]:
                del gaps[place]
        row.append(document)
        if gap := gap - length:
            if not by_gap[gap]:
                bisect.insort(gaps, gap)
            by_gap[gap].append(row)
    return sorted(map(sorted, rows))


def _whole_numbers(value: Any, limit: int) -> NDArray[Any] | None:
    if not isinstance(value, list | np.ndarray):
        return None
    try:
        numbers = np.asarray(value) if len(value) else np.empty(0, np.int32)
    except ValueError:
        return None
    is_whole = numbers.ndim == 1 and numbers.dtype.kind in "iub"
    return numbers if is_whole and 0 <= int(numbers.min(initial=0)) <= int(numbers.max(initial=0)) < limit else None


def _masks(column: pa.Array, offsets: Indices) -> NDArray[np.bool_]:
    """Plain text among chats has none, and all of it is trained on."""
    masks, has_mask = np.ones(offsets[-1], np.bool_), arrays.to_numpy(column.is_valid())
    masks[np.repeat(has_mask, np.diff(offsets))] = arrays.to_numpy(column.flatten())
    return masks


def _padded(values: NDArray[Any], is_filled: NDArray[np.bool_], padding: int) -> pa.Array:
    matrix = np.full(is_filled.shape, padding, values.dtype)
    matrix[is_filled] = values
    return _lists(np.arange(len(matrix) + 1) * matrix.shape[1], matrix.ravel())


def _lists(bounds: Indices, items: NDArray[Any]) -> pa.Array:
    return pa.ListArray.from_arrays(arrays.from_numpy(bounds.astype(np.int32)), arrays.from_numpy(items))
