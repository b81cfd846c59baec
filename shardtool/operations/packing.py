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
from shardtool.core.runs import Indices, numbers_in_runs, running_totals
from shardtool.core.samples import (
    ATTENTION_MASK,
    IGNORED,
    INPUT_IDS,
    LABELS,
    LOSS_MASK,
    LOSS_MASKS,
    MASKS,
    SEQ_LENGTHS,
    Sample,
)
from shardtool.formats.base import BATCH_BYTES
from shardtool.formats.tables.taking import take_values
from shardtool.operations.log import BadSample, Log, Row
from shardtool.operations.token_lists import TokenLists
from shardtool.sources.samples import Samples

_POSITIONS = "position_ids"
TOKEN_COLUMNS = (INPUT_IDS, LABELS, _POSITIONS, *MASKS)  # They have a value for each token.
_KNOWN_MASKS = (*MASKS, "special_tokens_mask")


@dataclass(frozen=True)
class Pack:
    """`apply` only cuts. The pieces are shuffled, and then `packs` joins those that have come together."""

    length: int
    padding_id: int
    rank_column: str | None  # The pieces keep it, since their ranks are chosen afterwards.
    largest_id: int = 2**31 - 1
    name = "pack"

    @property
    def _id_type(self) -> type[np.integer[Any]]:
        """Of the pieces. Where two bytes will do, there is half as much to spill and to sort."""
        return np.uint16 if self.largest_id < 2**16 else np.int32

    @property
    def settings(self) -> dict[str, str]:
        return {"length": str(self.length)} | ({"padding_id": str(self.padding_id)} if self.padding_id else {})

    @property
    def identity(self) -> object:
        return self.length, self.padding_id, TOKEN_COLUMNS

    def apply(self, rows: Iterator[Row], log: Log) -> Iterator[Row]:
        for row in rows:
            number, sample = row
            try:
                columns = self._tokens(sample)
            except BadSample as fault:
                log.bad_sample(row, *fault.args)
                continue
            log.counts["pack documents"] += len(columns[INPUT_IDS]) > 0
            log.counts["pack tokens"] += len(columns[INPUT_IDS])
            kept = {self.rank_column: sample.get(self.rank_column)} if self.rank_column else {}
            for first in range(0, len(columns[INPUT_IDS]), self.length):
                yield number, kept | {name: each[first : first + self.length] for name, each in columns.items()}

    def cut(self, documents: TokenLists, log: Log) -> tuple[Indices, Indices, pa.Array]:
        """As `apply`, for plain documents. It gives each piece's document, its number within that, and its ids."""
        counts = -(-documents.lengths // self.length)
        places, parts = np.repeat(np.arange(len(counts)), counts), numbers_in_runs(np.zeros_like(counts), counts)
        log.counts.update({"pack in": len(counts), "pack documents": len(counts), "pack out": len(places)})
        log.counts["pack tokens"] += len(documents.ids)
        lengths = np.minimum(documents.lengths[places] - parts * self.length, self.length)
        return places, parts, _lists(running_totals(lengths), documents.ids.astype(self._id_type, copy=False))

    def _tokens(self, sample: Sample) -> dict[str, NDArray[Any]]:
        """The sample's ids without filler, and one mask that combines its labels and all its masks."""
        if INPUT_IDS not in sample:
            raise BadSample(
                f"it has no {INPUT_IDS!r} among {list(sample)!r:.200}, so it needs --tokenizer",
                "If other samples have them, --skip-bad leaves this one out.",
            )
        if (ids := _whole_numbers(sample[INPUT_IDS], 0, 2**31)) is None:
            raise BadSample(f"its {INPUT_IDS!r} is not a list of token ids")
        attended = _mask(sample, ATTENTION_MASK, ids)
        real = slice(None) if attended is None else attended
        positions = _whole_numbers(sample.get(_POSITIONS), 0, 2**31)
        restarts = positions is not None and len(positions) == len(ids) and (np.diff(positions[real]) < 0).any()
        if SEQ_LENGTHS in sample or restarts:
            raise BadSample(
                "it is packed already, and its documents and filler would be taken for one document",
                "Leave out --pack, or pack the source that it was made of.",
            )
        for name in (name for name in sample if name.endswith(("mask", "masks")) and name not in _KNOWN_MASKS):
            if (other := _whole_numbers(sample[name], 0, 2)) is not None and len(other) == len(ids) and not other.all():
                raise BadSample(f"a pack would lose its {name!r}, so --map must drop it or name it {LOSS_MASK!r}")
        masks = [_trained_labels(sample, ids), *(_mask(sample, name, ids) for name in LOSS_MASKS)]
        masks = [each[real] for each in masks if each is not None]
        ids = ids[real].astype(self._id_type, copy=False)
        if sample.get(LOSS_MASK) is None and all(each.all() for each in masks):
            return {INPUT_IDS: ids}
        if len(ids) > self.length:
            raise BadSample(
                f"it is a chat of {len(ids):,} tokens, longer than --pack {self.length}, and a chat is never cut"
            )
        return {INPUT_IDS: ids, LOSS_MASK: np.logical_and.reduce(masks)}

    def documents(self, samples: Samples) -> Samples:
        """The samples without the column of ranks, which is of no use once it has been read."""
        if self.rank_column is None:
            return samples
        records = [{name: each[name] for name in (INPUT_IDS, LOSS_MASK) if name in each} for each in samples.records()]
        return samples.rewritten(samples.rows, samples.parts, records)

    def packs(self, documents: pa.RecordBatch) -> Iterator[tuple[pa.RecordBatch, Indices, Indices]]:
        """Rows that hold all of these documents, with the numbers of their documents, and where each row's begin."""
        offsets = arrays.list_items(tokens := documents[INPUT_IDS])[0]
        lengths = np.diff(offsets)
        masks = _lists(offsets, _masks(documents[LOSS_MASK], offsets)) if LOSS_MASK in documents.schema.names else None
        rows, at_once = best_fit(lengths, self.length), max(1, BATCH_BYTES // 8 // self.length)
        for first in range(0, len(rows), at_once):
            some = rows[first : first + at_once]
            members, bounds = np.concatenate(some), running_totals(list(map(len, some)))
            filled = np.diff(running_totals(lengths[members])[bounds])
            is_filled = np.arange(self.length) < filled[:, None]
            columns = {
                INPUT_IDS: _padded(take_values(tokens, members), is_filled, np.int32(self.padding_id)),
                SEQ_LENGTHS: _lists(bounds, lengths[members].astype(np.int32)),
            }
            columns |= {} if masks is None else {LOSS_MASK: _padded(take_values(masks, members), is_filled, np.False_)}
            yield arrays.record_batch(columns), members, bounds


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


def _mask(sample: Sample, name: str, ids: NDArray[Any]) -> Any:
    if sample.get(name) is None:
        return None
    mask = _whole_numbers(sample[name], 0, 2)
    if mask is None or len(mask) != len(ids):
        raise BadSample(f"its {name!r} does not have a 0 or a 1 for each token")
    return mask.astype(np.bool_, copy=False)


def _trained_labels(sample: Sample, ids: NDArray[Any]) -> Any:
    if not isinstance(sample.get(LABELS), list | np.ndarray):  # A single label is that of the whole document.
        return None
    labels = _whole_numbers(sample[LABELS], IGNORED, 2**31)
    if labels is None or len(labels) != len(ids) or ((labels != ids) & (labels != IGNORED)).any():
        raise BadSample(
            f"its {LABELS!r} are not its own ids or {IGNORED}, and a pack has no other targets, so --map must "
            f"drop them or make a {LOSS_MASK!r} of them"
        )
    return labels == ids


def _whole_numbers(value: Any, least: int, limit: int) -> NDArray[Any] | None:
    if not isinstance(value, list | np.ndarray):
        return None
    try:
        numbers = np.asarray(value) if len(value) else np.empty(0, np.int32)
    except ValueError:
        return None
    if numbers.dtype.kind == "f" and np.isin(numbers, (0, 1)).all():  # Masks are often kept as floats.
        numbers = numbers.astype(np.int32)
    is_whole = numbers.ndim == 1 and numbers.dtype.kind in "iub"
    return numbers if is_whole and least <= int(numbers.min(initial=0)) <= int(numbers.max(initial=0)) < limit else None


def _masks(column: pa.Array, offsets: Indices) -> NDArray[np.bool_]:
    """The mask of all documents together. Plain text among chats has none, so all of it is trained on."""
    masks, has_mask = np.ones(offsets[-1], np.bool_), arrays.to_numpy(column.is_valid())
    masks[np.repeat(has_mask, np.diff(offsets))] = arrays.to_numpy(column.flatten())
    return masks


def _padded(documents: pa.Array, is_filled: NDArray[np.bool_], filler: np.generic) -> pa.Array:
    matrix = np.full(is_filled.shape, filler)
    matrix[is_filled] = arrays.to_numpy(documents.values).astype(matrix.dtype, copy=False)
    return _lists(np.arange(len(matrix) + 1) * matrix.shape[1], matrix.ravel())


def _lists(bounds: Indices, items: NDArray[Any]) -> pa.Array:
    return pa.ListArray.from_arrays(arrays.from_numpy(bounds.astype(np.int32)), arrays.from_numpy(items))
