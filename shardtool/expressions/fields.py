"""The fields of tars and the keys of JSON, whose names and types show only when the samples are read."""

import functools
import itertools
import json
import os
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardtool.core.errors import BadInput
from shardtool.core.samples import INPUT_IDS, KEY, SEQ_LENGTHS, TOKENS, Sample, decode_name, parse_json, printable
from shardtool.expressions.syntax import Path
from shardtool.formats import jsonl
from shardtool.formats.base import Findings, batched
from shardtool.formats.opening import OpenFile
from shardtool.formats.records import DECODED
from shardtool.formats.tar.samples import list_samples

Wanted = dict[str, "Wanted"]  # the keys to take from an object. If there are none, it is taken whole.

_TEXT, _LONG_INTEGER = pa.large_string(), pa.decimal128(38, 0)
_NUMBERS = [pa.int64(), _LONG_INTEGER, pa.float64()]  # Each type can hold the values of those before it.
_SIMPLE = {type(None): pa.null(), bool: pa.bool_(), float: pa.float64(), str: _TEXT, bytes: pa.large_binary()}
_MOST_KEYS = 1000  # Objects with more are mappings, and stay JSON text.


def wanted_of(paths: Collection[Path]) -> Wanted:
    tails = {path[0]: [each[1:] for each in paths if each[0] == path[0]] for path in paths}
    return {name: wanted_of(own) if all(own) else {} for name, own in tails.items()}


def read_fields(source: OpenFile, wanted: Wanted, seen: set[Path]) -> Iterator[list[Sample]]:
    """Batches of samples with only what is wanted. The names that could have been chosen are added to `seen`."""
    sized = _of_tar(source, wanted, seen) if source.file.format == "tar" else _of_jsonl(source, wanted)
    for batch in batched(sized, lambda pair: pair[1]):
        yield _narrowed([sample for sample, _ in batch], wanted, (), seen)


def _of_jsonl(source: OpenFile, wanted: Wanted) -> Iterator[tuple[Sample, int]]:
    for line, record, _ in jsonl.records(source, Findings()):
        if TOKENS in wanted and isinstance(ids := record.get(INPUT_IDS), list):
            record[TOKENS] = sum(record.get(SEQ_LENGTHS) or [len(ids)])
        yield record, len(line)


def _of_tar(source: OpenFile, wanted: Wanted, seen: set[Path]) -> Iterator[tuple[Sample, int]]:
    read_at = functools.partial(os.pread, source.seekable().fileno())
    listing = list_samples(read_at, source.size(), functools.partial(Findings().bad_sample, source.file))
    names = list(map(printable, listing.field_names))
    seen.update((name,) for name in names[:_MOST_KEYS])
    chosen = np.flatnonzero(np.array([name in wanted for name in names])[listing.fields])
    members = zip(*(each[chosen].tolist() for each in (listing.fields, listing.offsets, listing.sizes)), strict=True)
    for row, count in enumerate(np.bincount(listing.owners()[chosen], minlength=len(listing)).tolist()):
        key = printable(decode_name(listing.key(row)))
        sample, total = {KEY: key}, 0
        for field, offset, size in itertools.islice(members, count):
            try:
                sample[names[field]] = _decoded(names[field], read_at(size, offset))
            except (ValueError, RecursionError):
                raise BadInput(f"{source.file.name}: {key}.{names[field]} is not valid JSON. Mend it.") from None
            total += size
        yield sample, total


def _decoded(name: str, payload: bytes) -> Any:
    kind = DECODED.get(name.rpartition(".")[2])
    if kind is None:
        return payload
    if kind is object:
        return parse_json(payload.removeprefix(b"\xef\xbb\xbf"))
    text = payload.decode(errors="replace")
    if kind is int:
        try:
            return int(text)
        except ValueError:
            return text.strip() or None
    return text


def _narrowed(values: list[Any], wanted: Wanted, path: Path, seen: set[Path]) -> list[Any]:
    objects = [value if isinstance(value, dict) else {} for value in values]
    present = set().union(*objects)
    if len(seen) < _MOST_KEYS:
        seen.update((*path, printable(name)) for name in itertools.islice(present, _MOST_KEYS))
    narrowed: list[Sample] = [{} for _ in values]
    for name in filter(present.__contains__, wanted):
        column = [each.get(name) for each in objects]
        column = _narrowed(column, wanted[name], (*path, name), seen) if wanted[name] else column
        for sample, value in zip(narrowed, column, strict=True):
            sample[name] = value
    return narrowed


def type_of(values: list[Any]) -> pa.DataType:
    """A type that holds all the values. Those that have none in common become text."""
    found = []
    for kind in set(map(type, values)):
        own: list[Any] = [value for value in values if type(value) is kind]
        if kind is dict:
            names = dict.fromkeys(itertools.chain.from_iterable(own))
            children = ((printable(name), type_of([each.get(name) for each in own])) for name in names)
            found.append(_TEXT if len(names) > _MOST_KEYS else pa.struct(children) if names else pa.null())
        elif kind is list:
            found.append(pa.large_list(type_of(list(itertools.chain.from_iterable(own)))))
        elif kind is int:
            size = max(max(own), -1 - min(own))
            found.append(pa.int64() if size < 2**63 else _LONG_INTEGER if size < 10**37 else _TEXT)
        else:
            found.append(_SIMPLE[kind])
    return common_type(found)


def common_type(kinds: Iterable[pa.DataType]) -> pa.DataType:
    distinct = [kind for kind in dict.fromkeys(kinds) if not types.is_null(kind)]
    if len(distinct) < 2:
        return distinct[0] if distinct else pa.null()
    if all(kind in _NUMBERS for kind in distinct):
        return max(distinct, key=_NUMBERS.index)
    if all(map(types.is_large_list, distinct)):
        return pa.large_list(common_type(kind.value_type for kind in distinct))
    if all(map(types.is_struct, distinct)):
        children: dict[str, list[pa.DataType]] = {}
        for child in itertools.chain(*distinct):
            children.setdefault(child.name, []).append(child.type)
        if len(children) <= _MOST_KEYS:
            return pa.struct({name: common_type(own) for name, own in children.items()})
    return _TEXT


def to_array(values: list[Any], kind: pa.DataType) -> pa.Array:
    try:
        return pa.array(values, kind)
    except (pa.ArrowException, UnicodeError, OverflowError, TypeError):
        return pa.array([_fitted(value, kind) for value in values], kind)


def _fitted(value: Any, kind: pa.DataType) -> Any:
    if value is None or types.is_null(kind):
        return None
    if types.is_struct(kind):
        return {child.name: _fitted(value.get(child.name), child.type) for child in kind}
    if types.is_large_list(kind):
        return [_fitted(item, kind.value_type) for item in value]
    if kind == _TEXT:
        return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    return float(value) if types.is_floating(kind) else value
