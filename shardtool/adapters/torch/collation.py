"""Turning a batch into tensors, with an error that names the field where torch would fail or lose something."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from shardtool.core.errors import Error
from shardtool.core.samples import Column, Columns
from shardtool.reader.columns import is_masked

Path = tuple[Any, ...]  # the keys and list positions that lead from a sample to one of its values

_INT64 = range(-(2**63), 2**63)
_LEAVES = {int, float, bool, str, bytes}
_IMAGES = ("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "ppm", "pgm", "jfif")
_AS_THEY_ARE = "or give the Loader collate_fn=list to get the samples as they are."


def without_masks(batch: Columns, origins: Collection[str]) -> Columns:
    """torch would drop a mask in silence, and train on whatever lies under it. Nobody trains on `origins`."""
    if set(map(type, batch.values())) == {np.ndarray}:
        return batch
    return {name: _as_lists(each) if name in origins else _unmasked(name, each) for name, each in batch.items()}


def _as_lists(column: Column) -> Column:
    """Only what is masked, so that it has None for its nulls."""
    if isinstance(column, list):
        return list(map(_as_lists, column))
    return column.tolist() if is_masked(column) else column


def _unmasked(name: str, column: Column) -> Column:
    if isinstance(column, list):
        return [_unmasked(name, row) for row in column] if any(map(is_masked, column)) else column
    if not is_masked(column):
        return column
    if np.ma.is_masked(column):
        raise Error(
            f"The column {name!r} has nulls, which a tensor cannot hold. Fill them in the Reader's transform, as with "
            f"batch[{name!r}] = np.ma.filled(batch[{name!r}], 0), or leave the column out with `plan --columns`."
        )
    return column.data


def _tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.from_numpy(value if value.flags.carray else value.copy())
    if isinstance(value, list) and np.ndarray in set(map(type, value)):
        return list(map(_tensor, value))
    return value


def to_tensors(batch: Columns) -> Columns:
    return dict(zip(batch, map(_tensor, batch.values()), strict=True))


def collate_samples(samples: Any, origins: Collection[str]) -> Any:
    """The columns among `origins` that are not plain numbers stay lists. torch would refuse them, or transpose them."""
    if not origins or not all(type(each) is dict for each in samples):
        return _collated(samples)
    found = {name: [each.get(name) for each in samples] for name in origins if any(name in each for each in samples)}
    listed = {name: values for name, values in found.items() if not _are_numbers(values)}
    rest = [{name: value for name, value in each.items() if name not in listed} for each in samples]
    return {**_collated(rest), **listed}


def _are_numbers(values: list[Any]) -> bool:
    kinds = set(map(type, values))
    return kinds in ({float}, {bool}) or (kinds == {int} and all(value in _INT64 for value in values))


def _collated(samples: Any) -> Any:
    try:
        batch = default_collate(samples)
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if fault := _fault(samples, ()):
            raise Error(fault) from error
        raise
    if isinstance(samples, list) and _lost_a_field(samples, batch) and (fault := _fault(samples, ())):
        raise Error(fault)
    return batch


def _lost_a_field(values: Sequence[Any], collated: Any) -> bool:
    """torch takes the fields of the first sample, so any other that is longer has lost one."""
    first = values[0]
    if isinstance(first, Mapping) and isinstance(collated, Mapping):
        try:
            if max(map(len, values)) > len(first):
                return True
        except TypeError:  # torch does not look at the values that follow an empty dict
            return True
        keys = [key for key, value in first.items() if _holds_fields(value) and key in collated]
    elif isinstance(first, list | tuple) and isinstance(collated, list | tuple) and len(first) == len(collated):
        keys = [place for place, value in enumerate(first) if _holds_fields(value)]
    else:
        return False
    return any(_lost_a_field([value[key] for value in values], collated[key]) for key in keys)


def _holds_fields(value: Any) -> bool:
    if type(value) in _LEAVES:
        return False
    if isinstance(value, list | tuple):
        return not _LEAVES.issuperset(map(type, value)) and any(map(_holds_fields, value))
    return isinstance(value, Mapping)


def _fault(values: Sequence[Any], path: Path) -> str | None:
    """Why the values that the samples have at `path` cannot be collated, if they cannot."""
    keys: Sequence[Any]
    if all(isinstance(value, Mapping) for value in values):
        keys = list(dict.fromkeys(key for value in values for key in value))
        if partial := [key for key in keys if not all(key in value for value in values)]:
            return _differing_fields(values, path, partial)
    elif all(isinstance(value, list | tuple) for value in values):
        if len(lengths := sorted(set(map(len, values)))) > 1:
            return _differing_sizes(path, f"lists of {lengths[0]:,} and of {lengths[-1]:,} items")
        keys = range(lengths[0])
    else:
        return _fault_of_leaves(values, path)
    return next(filter(None, (_fault([value[key] for value in values], (*path, key)) for key in keys)), None)


def _fault_of_leaves(values: Sequence[Any], path: Path) -> str | None:
    try:
        default_collate(list(values))
        if not isinstance(values[0], Mapping):
            return None
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        pass
    if any(value is None for value in values):
        return _null(values, path)
    if huge := [value for value in values if type(value) is int and value not in _INT64]:
        return (
            f"{_subject(path)} holds an integer of {huge[0].bit_length()} bits, which does not fit a tensor of int64. "
            f"Convert it in the Reader's transform{_example(path, '{0} = str({0})')}, {_AS_THEY_ARE}"
        )
    if len(kinds := sorted({type(value).__name__ for value in values})) > 1:
        return (
            f"{_subject(path)} has values of different types in one batch: {', '.join(kinds)}. "
            f"Give them one type in the Reader's transform, {_AS_THEY_ARE}"
        )
    if len(shapes := sorted({tuple(getattr(value, "shape", ())) for value in values})) > 1:
        return _differing_sizes(path, f"arrays of the shapes {shapes[0]} and {shapes[-1]}")
    if type(values[0]).__module__.startswith("torch"):
        return None  # tensors of one shape fail for other causes, such as a lack of shared memory
    if getattr(getattr(values[0], "dtype", None), "kind", "O") in "biufc":
        return None
    return (
        f"{_subject(path)} holds values of the type {kinds[0]}, of which torch makes no tensor. "
        f"Turn them into numbers, arrays or text in the Reader's transform, {_AS_THEY_ARE}"
    )


def _differing_fields(values: Sequence[Mapping[Any, Any]], path: Path, partial: list[Any]) -> str:
    one = partial[0]
    count = sum(one in value for value in values)
    other = next((key for key in partial if all((key in value) != (one in value) for value in values)), None)
    if other is None:
        instead, code = "", f"{_code(path)}.pop({one!r}, None)"
    else:
        instead, holder = f", and the rest have {_name((*path, other))!r}", _code(path)
        code = f"{holder}['data'] = {holder}.pop({one!r} if {one!r} in {holder} else {other!r})"
    example = "" if _is_in_a_list(path) else f", as with `{code}`"
    if not path and len(images := [key for key in partial if key in _IMAGES]) > 1:
        names = ";".join(dict.fromkeys([*images, *_IMAGES[:4]]))  # Later batches may have others.
        example = f', as with `shardtool.decode("torchrgb", image="{names}")`'
    return (
        f"{_subject((*path, one))} is in only {count:,} of a batch's {len(values):,} samples{instead}. "
        f"Give all samples the same fields in the Reader's transform{example}, {_AS_THEY_ARE}"
    )


def _differing_sizes(path: Path, found: str) -> str:
    return (
        f"{_subject(path)} has {found} in one batch, which cannot be stacked. "
        f"Bring them to one size in the Reader's transform or in a collate_fn of your own, {_AS_THEY_ARE}"
    )


def _null(values: Sequence[Any], path: Path) -> str:
    kind = next((type(value) for value in values if value is not None), None)
    example = _example(path, f"if {{0}} is None: {{0}} = {kind()!r}") if kind and kind in _LEAVES else ""
    return (
        f"{_subject(path)} has nulls, which a tensor cannot hold. Fill them in the Reader's transform{example}, "
        f"return None from it to skip such samples, {_AS_THEY_ARE}"
    )


def _is_in_a_list(path: Path) -> bool:
    return not all(isinstance(key, str) for key in path)


def _name(path: Path) -> str:
    return "".join(f".{key}" if isinstance(key, str) else f"[{key!r}]" for key in path).removeprefix(".")


def _subject(path: Path) -> str:
    return f"The field {_name(path)!r}" if path else "What the transform returns"


def _code(path: Path) -> str:
    return "sample" + "".join(f"[{key!r}]" for key in path)


def _example(path: Path, template: str) -> str:
    """There is none for an item of a list, since mending that one position would not mend the others."""
    return f", as with `{template.format(_code(path))}`" if path and not _is_in_a_list(path) else ""
