"""Which tokens of a tokenized sample are trained on."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtool.core.errors import Error
from shardtool.core.samples import ATTENTION_MASK, IGNORED, INPUT_IDS, LABELS, MASKS, PADDING, SEQ_LENGTHS

Tokenized = Mapping[str, Any]


def is_row(value: Any) -> bool:
    """Whether it is a list or an array of single numbers."""
    if isinstance(value, list | tuple):
        return not value or isinstance(value[0], int | float | np.generic)
    return getattr(value, "ndim", None) == 1


def is_tokenized(sample: Any) -> bool:
    return isinstance(sample, Mapping) and is_row(sample.get(INPUT_IDS))


def is_pack(sample: Tokenized) -> bool:
    return sample.get(SEQ_LENGTHS) is not None


def per_token(sample: Tokenized, name: str) -> NDArray[np.int64] | None:
    """A column that must have a value for each token, or None if the sample lacks it."""
    if sample.get(name) is None:
        return None
    values, length = np.asarray(sample[name], np.int64), len(sample[INPUT_IDS])
    if values.shape != (length,):
        raise Error(
            f"A sample has {length:,} {INPUT_IDS} but {values.size:,} values in {name!r}. "
            "Give it one for each token, and cut both alike in any transform."
        )
    return values


def labels_of(sample: Tokenized) -> NDArray[np.int64]:
    """Its labels or else its ids, with IGNORED wherever any of its masks says so, and on filler or padding."""
    given = per_token(sample, LABELS)
    labels = np.array(sample[INPUT_IDS] if given is None else given, np.int64)
    for name in MASKS:
        if (mask := per_token(sample, name)) is not None:
            labels[mask == 0] = IGNORED
    labels[0 if sample.get(PADDING) else _filled(sample) :] = IGNORED
    return labels


def _filled(sample: Tokenized) -> int:
    return int(np.asarray(sample[SEQ_LENGTHS]).sum()) if is_pack(sample) else len(sample[INPUT_IDS])


def attention_of(sample: Tokenized) -> NDArray[np.int64]:
    given = per_token(sample, ATTENTION_MASK)
    return np.ones(len(sample[INPUT_IDS]), np.int64) if given is None else given


def padded(rows: list[Any], filler: int) -> NDArray[Any]:
    """The rows as one array, each filled up at its end."""
    arrays = list(map(np.asarray, rows))
    kind = np.result_type(*arrays)
    table = np.full((len(arrays), max(map(len, arrays))), filler, np.int64 if kind.kind in "iu" else kind)
    for place, row in zip(table, arrays, strict=True):
        place[: len(row)] = row
    return table


def hidden_by(name: str, sample: Tokenized) -> NDArray[np.bool_]:
    """For each token, whether that column keeps it out of the loss. The first is no target in any case."""
    values, length = sample.get(name), len(sample[INPUT_IDS])
    hidden = np.zeros(length, np.bool_)
    if name == SEQ_LENGTHS:
        hidden[_filled(sample) :] = True
    elif is_row(values) and np.size(np.asarray(values)) == length:
        hidden = np.asarray(values) == (IGNORED if name == LABELS else 0)
        # Labels that differ from the ids are other targets, such as tags or a translation.
        if name == LABELS and (np.asarray(values) != np.asarray(sample[INPUT_IDS]))[~hidden].any():
            hidden[:] = False
    hidden[:1] = False
    return hidden


def trains_on_hidden(name: str, samples: Sequence[Tokenized], batch_ids: Any, labels: Any) -> bool:
    """Whether a batch's labels hold a token that the column hides. Counting each id works for any layout of rows."""
    ids = np.concatenate([np.asarray(each[INPUT_IDS]) for each in samples])
    hidden = np.concatenate([hidden_by(name, each) for each in samples])
    added = _counts(batch_ids) - _counts(ids)  # by the collator, such as an end token
    excess = _counts(labels) - _counts(ids[~hidden]) - added
    return not excess.keys().isdisjoint(ids[hidden].tolist())


def _counts(ids: Any) -> Counter[int]:
    return Counter(np.asarray(ids).ravel().tolist())
