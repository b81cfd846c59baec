"""Which samples count as the same one, and so must share a split.

It errs towards sameness, since two samples that share a split without need do no harm.
"""

import dataclasses
import re
from collections.abc import Collection
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardtool.core.hashing import Words
from shardtool.core.samples import Sample
from shardtool.formats.media import MEDIA
from shardtool.sources.content import hash_objects, hash_rows
from shardtool.sources.samples import ANNOTATIONS, Samples

# Keys and pandas' row numbers differ between copies, and a class gets another number as other classes come and go.
_NOT_CONTENT = re.compile(r"__\w+__|Unnamed: \d+|cls")
# One odd cell in a new CSV file makes text of a column of numbers, and of its gaps.
_NUMBER = re.compile(r"^[-+]?[0-9]{1,15}(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?$")
_GAPS = ("", "NA")


def content_hashes(samples: Samples, text_columns: Collection[str]) -> Words:
    """A hash for each sample: of its `text_columns` if it has any, and otherwise of all its content."""
    data, is_annotated = samples.data, not samples.side(ANNOTATIONS).keys().isdisjoint(text_columns)
    if not is_annotated:  # A sample keeps its split when it gets an annotation.
        samples = dataclasses.replace(samples, beside={})
    if is_annotated or isinstance(data, list) or samples.kind != "table" or any(map(_holds_objects, data.schema.types)):
        return hash_objects([_content(each, text_columns, samples.kind == "tar") for each in samples.records()])
    columns = [(name, each) for name in _deciding(data.schema.names, text_columns) for each in _typed(data[name])]
    return hash_rows(pa.RecordBatch.from_arrays([each for _, each in columns], [name for name, _ in columns]))


def _deciding(names: list[str], text_columns: Collection[str]) -> list[str]:
    row_numbers = () if "column_1" in names else ("column_0",)  # pandas gives them no name in a CSV file.
    content = [name for name in names if name not in row_numbers and not _NOT_CONTENT.fullmatch(name)]
    return [name for name in names if name in text_columns] or content or names


def _holds_objects(kind: pa.DataType) -> bool:
    children = (kind.field(number).type for number in range(kind.num_fields))
    return pa.types.is_struct(kind) or isinstance(kind, pa.JsonType) or any(map(_holds_objects, children))


def _typed(column: pa.Array) -> list[pa.Array]:
    """What `_value` does, for a whole column. Text becomes its numbers and its other values, each null elsewhere."""
    if column.type not in (pa.string(), pa.large_string()):
        return [column]
    is_number = pc.match_substring_regex(column, _NUMBER.pattern)
    is_not_text = pc.or_(is_number, pc.is_in(column, pa.array(_GAPS, column.type)))
    if not is_not_text.true_count:
        return [column]
    numbers = pc.utf8_ltrim(pc.if_else(is_number, column, None), "+").cast(pa.float64())
    return [pc.if_else(is_not_text, None, column), numbers]


def _content(sample: Sample, text_columns: Collection[str], is_tar: bool) -> Sample:
    names = _deciding(list(sample), text_columns)
    media = [name for name in names if name in MEDIA] if is_tar else []  # One picture may be a .jpg and a .jpeg.
    fields = {name: _value(sample[name]) for name in names if name not in media}
    return fields | {"": [sample[name] for name in media]} if media else fields


def _value(value: Any) -> Any:
    if isinstance(value, str):
        return None if value in _GAPS else float(value) if _NUMBER.fullmatch(value) else value
    return _without_paths(value)


def _without_paths(value: Any) -> Any:
    """A file that a table holds is the same under any name."""
    if isinstance(value, dict):
        return value["bytes"] if value.keys() == {"bytes", "path"} and value["bytes"] else value
    is_objects = isinstance(value, list) and value and isinstance(value[0], dict)
    return list(map(_without_paths, value)) if is_objects else value
